"""What could be fused in a model, what is fused now, and why the two differ."""

from collections import defaultdict
from typing import Any

from torch import nn

from ..._base.torch_internals import is_hooked
from ..._distributed.fsdp import gathered_modules
from ..._functional.rotary import rotary
from ..._modules.linear import DenseLayer
from ..class_swap import follows_class, original_class, own_class, plain_forward, subclass_obstacle
from ..conventions import adapted_layer, passes_values_on
from ..frozen_state import is_frozen
from ..hub_functions import hub_function, is_replaced_in
from ..lora import LORA_MODULE, active_parts
from ..proofs.activations import Activation
from ..proofs.meanings import module_meaning
from ..proofs.norms import NormForm
from ..proofs.rotaries import RotaryForm
from .adapted import as_adapted
from .callees import Dense, as_dense, block_obstacle, dropout_rate, weight_obstacle
from .program import decorators_of, program_of
from .survey import PASSES_INPUT, Code, Outcome, Survey

_SOME_ACTIVATION, _SOME_NORM = Activation("silu", False), NormForm(None, None, 1, 0.0, 0.0, None)
_SOME_ROTARY = RotaryForm(True, False, False)
_SOME_ADAPTER: Any = ()


def _is_lora(module: nn.Module) -> bool:
    return type(module).__module__ == LORA_MODULE


def _adds_adapter(module: nn.Module) -> bool:
    found = active_parts(module) if _is_lora(module) else (module, None)
    return isinstance(found, str) or found[1] is not None


class _Possible(Survey):
    """As if every layer were converted, nothing hooked, patched or wrapped, and every formula known."""

    def layer_in(self, module: nn.Module) -> nn.Module:
        return adapted_layer(module) or module

    def code_of(self, module: nn.Module) -> Code | None:
        if block := getattr(type(module), "_te_block", None):
            return block.function, block.program
        forward = plain_forward(original_class(module))
        program, chain = program_of(forward), decorators_of(forward)
        return None if isinstance(program, str) or chain is None else (chain[-1], program)

    def role_of(self, module: nn.Module) -> object:
        layer = self.layer_in(module)
        if id(layer) in self.widths:
            adapter = _SOME_ADAPTER if _adds_adapter(module) else None
            return Dense(layer, None, self.widths[id(layer)], adapter=adapter)
        if isinstance(module, (nn.Dropout, nn.Identity)):
            return PASSES_INPUT if not module.training or getattr(module, "p", 0) == 0 else None
        if meaning := module_meaning(module):
            return meaning
        chain = decorators_of(plain_forward(original_class(module)))
        if self.holds_layers(module) or (chain and {"chunk", "split"} & set(chain[-1].__code__.co_names)):
            is_direct = type(module).__call__ is nn.Module.__call__
            opens = is_direct and chain and all(map(passes_values_on, chain[:-1]))
            return self.code_of(module) if opens else None
        ranks = {0 if nn.parameter.is_lazy(each) else each.dim() for each in module.parameters()}
        return _SOME_NORM if ranks == {1} else None if ranks else _SOME_ACTIVATION

    def rotary_of(self, function: Any, keywords: dict[str, Any]) -> RotaryForm | None:
        takes_tables = {"cos", "sin"} <= set(function.__code__.co_varnames) or "rot" in function.__name__
        return super().rotary_of(function, keywords) or (
            _SOME_ROTARY if takes_tables and function is not rotary else None
        )


def _wrapped_layer(module: nn.Module) -> nn.Module | None:
    """The layer inside an adapter, or the only child of a module that was not rewritten."""
    children = list(module.children())
    return adapted_layer(module) or (
        children[0] if len(children) == 1 and not hasattr(module, "_te_block") else None
    )


class _Unwrapped(_Possible):
    """As if any wrapper of one layer were gone too."""

    def layer_in(self, module: nn.Module) -> nn.Module:
        inner = _wrapped_layer(module)
        return (
            inner
            if inner is not None and id(inner) in self.widths and id(module) not in self.widths
            else module
        )


class _Actual(Survey):
    """As the operations would decide now, by the same tests."""

    def __init__(self, model: nn.Module, widths: dict[int, int]) -> None:
        self.causes: dict[int, str] = {}  # By the module that is in the way...
        self.causes_in: defaultdict[int, list[str]] = defaultdict(list)  # ...and by the one that calls it.
        self.gathered = gathered_modules(model)
        super().__init__(model, widths)

    def _refuse(self, callee: Any, why: str) -> None:
        caller = self.stack[-1] if self.stack else None
        names = [name for name, each in caller.named_modules() if each is callee] if caller else []
        name = names[0] if names else getattr(callee, "__name__", type(callee).__name__)
        self.causes_in[id(caller)].append(self.causes.setdefault(id(callee), f"{name} {why}"))

    def _unconverted_reason(self, module: nn.Module) -> str:
        program = program_of(plain_forward(original_class(module)))
        if isinstance(program, str):
            return f"has a forward that {program}"
        return subclass_obstacle(module) or "was not converted with fuse=True"

    def code_of(self, module: nn.Module) -> Code | None:
        cls = own_class(module)
        block = getattr(cls, "_te_block", None)
        if block is None:
            self._refuse(module, self._unconverted_reason(module))
        elif not follows_class(module) or cls.forward is not cls._te_forward or not block.is_current():
            self._refuse(module, "is patched")
        else:
            return block.function, block.program
        return None

    def _parameter_obstacle(self, module: nn.Module) -> str:
        obstacles = map(weight_obstacle, module.parameters(recurse=False))
        return "" if id(self.stack[-1]) in self.gathered else next(filter(None, obstacles), "")

    def _role(self, module: Any) -> tuple[object, str]:
        if isinstance(module, DenseLayer) and id(module) in self.widths:
            dense = as_dense(module, id(self.stack[-1]) in self.gathered)
            return dense, dense if isinstance(dense, str) else ""
        if id(module) in self.widths:
            return None, "is not converted"
        if _is_lora(module) and id(adapted_layer(module)) in self.widths:
            dense = as_adapted(module, id(self.stack[-1]) in self.gathered)
            return dense, dense if isinstance(dense, str) else ""
        if id(_wrapped_layer(module)) in self.widths:
            return None, "is wrapped by an adapter" if adapted_layer(module) else "is wrapped"
        if block := getattr(type(module), "_te_block", None):
            return (block.function, block.program), block_obstacle(module, block)
        if self.holds_layers(module):
            return None, self._unconverted_reason(module)
        if is_hooked(module):
            return None, "is hooked"
        if meaning := module_meaning(module):
            return meaning, self._parameter_obstacle(module)
        if isinstance(module, (nn.Dropout, nn.Identity)):
            return PASSES_INPUT, "" if dropout_rate(module) == 0 else "is active or patched"
        return None, "is not a known norm or activation"

    def role_of(self, module: nn.Module) -> object:
        role, why = self._role(module)
        if why:
            self._refuse(module, why)
        return None if why else role

    def rotary_of(self, function: Any, keywords: dict[str, Any]) -> RotaryForm | None:
        form = super().rotary_of(function, keywords)
        if form is None:
            self._refuse(function, "is not a known rotary embedding")
        return form

    def reaches(self, module: nn.Module) -> bool:
        if is_replaced := is_replaced_in(self.stack[-1], module):
            self._refuse(hub_function(module), "is hooked, or replaced by a kernel from the Hub")
        return not is_replaced

    def why_not(self, wanted: Outcome) -> str:
        causes = [
            self.causes[id(each)] for each in (*wanted.parts, *wanted.parents) if id(each) in self.causes
        ]
        inner = [adapted_layer(each) or each for each in wanted.parts if isinstance(each, nn.Module)]
        layers = [each for each in inner if isinstance(each, DenseLayer)]
        recipes = [each.recipe for each in layers]
        if any(each != recipes[0] for each in recipes):
            causes.append("the layers have different recipes")
        if len({is_frozen(each) for each in layers}) > 1:
            causes.append("only some of the weights are stored in FP8")
        nearby = (self.causes_in[id(each)] for each in reversed(wanted.parents))
        return ", ".join(
            dict.fromkeys(causes or next(filter(None, nearby), ["a module nearby is in the way"]))
        )


def possible_fusions(model: nn.Module, widths: dict[int, int]) -> Survey:
    """Of the dense layers whose `widths` are given by id. It changes nothing in the model."""
    return _Possible(model, widths)


def present_fusions(model: nn.Module, widths: dict[int, int]) -> Survey:
    return _Actual(model, widths)


def fusion_notes(model: nn.Module, widths: dict[int, int]) -> dict[int, str]:
    """By layer id, what it is fused with now, after what was given up and why."""
    possible, actual = _Unwrapped(model, widths), _Actual(model, widths)
    notes = {}
    for layer in widths:
        wanted, now = possible.outcomes[layer], str(actual.outcomes[layer])
        if str(wanted) in ("", now):
            notes[layer] = now and f"fused: {now}"
        else:
            notes[layer] = f"unfused: {actual.why_not(wanted)}" + (now and f"; runs as {now}")
    return notes
