"""Rehearsing every module of a model, and keeping what each layer would run as."""

import itertools
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

from torch import nn

from ..hub_functions import hub_function
from ..proofs.activations import Activation
from ..proofs.meanings import function_rotary
from ..proofs.norms import NormForm
from ..proofs.rotaries import RotaryForm
from . import operations
from .callees import Dense
from .deferred import Deferred, Normed, computed, settle
from .heads import rotated
from .operations import DECLINED, Live
from .placeholder import Fusion, Placeholder
from .products import Gated
from .program import Program
from .rehearsal import Rehearsal

Stack = tuple[nn.Module, ...]
Code = tuple[FunctionType, Program]
PASSES_INPUT = object()


@dataclass
class Outcome:
    function: str = "linear"
    features: list[str] = field(default_factory=list)
    parts: list[Any] = field(default_factory=list)  # The modules and functions that are fused with the layer.
    parents: list[nn.Module] = field(default_factory=list)  # Those whose code has to be rewritten for that.

    def __str__(self) -> str:
        """Empty for a layer that runs alone."""
        if self.features:
            return f"{self.function} with {', '.join(self.features)}"
        return "" if self.function == "linear" else self.function


class Survey(ABC):
    """A subclass says what each callee is."""

    def __init__(self, model: nn.Module, widths: dict[int, int]) -> None:
        self.widths = widths
        self.outcomes: defaultdict[int, Outcome] = defaultdict(Outcome)
        self.merged: dict[int, tuple[int, ...]] = {}  # By layer id, those of the layers in its product.
        self.stack: Stack = ()
        self._calls: dict[int, tuple[Any, Any, Stack]] = {}  # A layer or a deferred value, its callee, where.
        self._entered: set[int] = set()
        for module in model.modules():
            if (
                id(module) not in self._entered
                and self.holds_layers(module)
                and (code := self.code_of(module))
            ):
                computed(self._enter(module, code, self._unknown()))

    @abstractmethod
    def code_of(self, module: nn.Module) -> Code | None:
        """What runs when the module is called with tensors, if that defers anything."""

    @abstractmethod
    def role_of(self, module: nn.Module) -> object:
        """A `Dense`, an `Activation`, a `NormForm`, PASSES_INPUT, the `Code` to enter, or None."""

    def rotary_of(self, function: Any, keywords: dict[str, Any]) -> RotaryForm | None:
        return function_rotary(function, keywords, 3) or function_rotary(function, keywords, 2)

    def reaches(self, module: nn.Module) -> bool:
        """Whether calling a module that has a `hub_function` runs that function."""
        return True

    def holds_layers(self, module: nn.Module) -> bool:
        return any(id(each) in self.widths and each is not module for each in module.modules())

    def merged_widths(self) -> dict[int, int]:
        return {layer: sum(self.widths[each] for each in product) for layer, product in self.merged.items()}

    def modules_around(self, layers: set[int]) -> list[nn.Module]:
        return [
            module for layer in layers if layer in self.outcomes for module in self.outcomes[layer].parents
        ]

    def _unknown(self) -> Placeholder:
        return Placeholder(self._record)

    def _enter(self, module: nn.Module, code: Code, /, *args: Any, **kwargs: Any) -> Any:
        self._entered.add(id(module))
        self.stack += (module,)
        result = Rehearsal(code[0], self._perform, self._unknown).run(code[1], module, *args, **kwargs)
        self.stack = self.stack[:-1]
        return result

    def _perform(self, name: str, live: Live, /, *args: Any, **kwargs: Any) -> Any:
        result = (self._call if name == "call" else getattr(operations, name))(live, *args, **kwargs)
        if isinstance(result, Deferred):
            self._calls.setdefault(id(result), (result, args[0] if name == "call" else None, self.stack))
        return result

    def _call(self, live: Live, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(callee, nn.Module):
            return self._call_function(live, callee, args, kwargs)
        if len(args) == 4 and (function := hub_function(callee)) is not None:
            return self._call_function(live, function, args, kwargs) if self.reaches(callee) else DECLINED
        role = None if callee in self.stack else self.role_of(callee)
        if type(role) is tuple:
            given = [*args[1:], *(each for name, each in kwargs.items() if name != role[1].input_name)]
            if any(isinstance(each, Deferred) for each in given):
                return DECLINED
            settle(*live)
            return self._enter(callee, role, *args, **kwargs)
        if len(args) != 1 or kwargs:
            return DECLINED
        if isinstance(role, Dense):
            self._calls[id(role.layer)] = role.layer, callee, self.stack
            return operations.project(live, role, args[0])
        if isinstance(role, Activation):
            return operations.activate(live, role, callee, args[0])
        if isinstance(role, NormForm):
            return Normed(args[0], callee, role)
        return args[0] if role is PASSES_INPUT else DECLINED

    def _call_function(self, live: Live, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (
            len(args) == 4
            and isinstance(function, FunctionType)
            and (form := self.rotary_of(function, kwargs))
        ):
            return rotated(form, *args) or DECLINED
        return operations.call_function(live, function, args, kwargs)

    def _calls_in(self, fusion: Fusion) -> Iterator[tuple[Any, Stack]]:
        gates = [each.source for each in fusion.absorbed if isinstance(each, Gated)]
        for each in (*fusion.layers, *fusion.absorbed, *gates):
            if id(each) in self._calls:
                yield self._calls[id(each)][1:]
        if {"residual", "rotary"} & set(fusion.features):
            yield None, self.stack

    def _record(self, fusion: Fusion) -> None:
        calls = list(self._calls_in(fusion))
        levels = zip(*[map(id, stack) for _, stack in calls], strict=False)
        shared = len(list(itertools.takewhile(lambda level: len(set(level)) == 1, levels)))
        for layer in fusion.layers:
            outcome = self.outcomes[id(layer)]
            outcome.function = fusion.function or outcome.function
            outcome.features += [each for each in fusion.features if each not in outcome.features]
            if str(outcome):
                outcome.parts += [callee for callee, _ in calls if callee is not None]
                outcome.parents += [each for _, stack in calls for each in stack[shared - 1 :]]
        merged = fusion.layers if fusion.function == "multi_linear" else []
        merged = fusion.layers[:-1] if fusion.function == "gated_mlp" else merged
        self.merged.update(dict.fromkeys(map(id, merged), tuple(map(id, merged))))
