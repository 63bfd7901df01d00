"""Finding the layers that `convert` could change, and the reasons to leave one alone."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from .._base.checks import FLOATS, PLAIN
from .._base.torch_internals import FakeTensor
from .._distributed.tensor_parallel import local
from .._functional.recipes import resolve
from .._fuse.choices import is_narrow, on_device
from .._fuse.records import find, forward_id
from .._modules.detours import is_foreign
from .._modules.linear import CONVERTED
from ..recipe import Recipe
from .class_swap import PINNED_BY, reaches, subclass_skip_reason
from .conventions import adapted_layer, is_adapter
from .rule import LayerRule
from .table import LAYER_RULES

NOTE = "_te_note"  # The attribute in which `convert` leaves `report` what the layer itself does not show.
TOO_SMALL = "smaller side"  # How the reason begins for a layer that is under `min_features`.
_LEAST_SHARE = 1 / 16  # Of `min_features`. A layer with fewer outputs is narrower than a head of attention.


@dataclass
class Candidate:
    """A layer that is registered in several places has several names, and ancestors for each."""

    layer: nn.Module
    rule: LayerRule
    names: list[str] = field(default_factory=list)
    ancestors: list[list[nn.Module]] = field(default_factory=list)

    @property
    def listed(self) -> nn.Module:
        """The module that has these names."""
        return self.layer.get_submodule(self.rule.listed_as)

    def matrix_names(self) -> list[str]:
        return [name for name in self.rule.weight_names if not name.endswith("bias")]

    @property
    def converted(self) -> bool:
        """To FP8. The rule is also applied to the layers of a narrow block, only to fuse them."""
        return self.rule.is_applied(self.layer) and not is_narrow(self.layer)


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; it must be a torch.nn.Module")


def candidates(model: nn.Module) -> list[Candidate]:
    modules = dict(model.named_modules(remove_duplicate=False))
    found: dict[int, Candidate] = {}
    stand_ins: set[int] = set()
    for name, module in modules.items():
        if id(module) in stand_ins:
            continue
        if rule := next((rule for rule in LAYER_RULES if rule.matches(module)), None):
            candidate = found.setdefault(id(module), Candidate(module, rule))
            path = name.split(".") if name else []
            candidate.names.append(".".join(filter(None, (name, rule.listed_as))))
            candidate.ancestors.append([modules[".".join(path[:end])] for end in range(len(path))])
            stand_ins.update(map(id, candidate.listed.modules() if rule.listed_as else ()))
    return list(found.values())


def stored_tensors(layer: nn.Module, names: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    """Evaluates no parametrization, since some of them update their state."""
    for name in names:
        path, _, last = name.rpartition(".")
        owner: Any = layer.get_submodule(path)
        if parametrize.is_parametrized(owner, last):
            yield from ((name, source) for source in owner.parametrizations[last].parameters(recurse=False))
        elif isinstance(tensor := getattr(owner, last, None), torch.Tensor):
            yield name, tensor


def _tensor_skip_reason(name: str, tensor: Any) -> str:
    if nn.parameter.is_lazy(tensor):
        return "lazy: run it once, then convert"
    if (cls := type(local(tensor))) not in (*PLAIN, FakeTensor):
        return f"{name} is a {cls.__name__}, not a plain tensor"
    if tensor.dtype not in FLOATS:
        return f"{name} is {tensor.dtype}"
    return "" if tensor.layout == torch.strided else f"{name} is sparse"


def _skip_reasons(candidate: Candidate) -> Iterator[str]:
    layer, rule = candidate.layer, candidate.rule
    yield "an adapter, whose GEMMs stay in high precision" if any(map(is_adapter, candidate.names)) else ""
    yield rule.skip_reason(layer)
    if PINNED_BY in vars(layer):
        yield f"it {subclass_skip_reason(layer)}"
    for name, tensor in stored_tensors(layer, rule.weight_names):
        yield _tensor_skip_reason(name, tensor)
    if hasattr(layer, "recipe") and CONVERTED not in vars(layer):
        yield "it has its own attribute `recipe`"


def skip_reason(candidate: Candidate) -> str:
    """Why a layer cannot be converted safely, whatever the caller asks, or ""."""
    is_applied = candidate.rule.is_applied(candidate.layer)
    return "" if is_applied else next(filter(None, _skip_reasons(candidate)), "")


def training_recipe(candidate: Candidate) -> Recipe:
    """Of a converted layer, on the device where its weights are now."""
    layer, rule = candidate.layer, candidate.rule
    recipe = resolve(getattr(layer, "recipe", None), rule.default_recipe)
    weight = next(layer.parameters(), None)
    return recipe if weight is None else on_device(recipe, weight.device, rule.sides(layer) is None)


def _fp8_skip_reasons(candidate: Candidate, has_run: bool) -> Iterator[str]:
    layer, rule = candidate.layer, candidate.rule
    has_run = has_run or getattr(find(layer), "forward", None) == forward_id(layer)
    if not has_run and not reaches(layer, lambda function: rule.is_fp8_forward(layer, function)):
        yield "its forward was replaced" if "forward" in vars(layer) else "its class is patched or replaced"
    yield rule.fp8_skip_reason(layer)
    for name, tensor in stored_tensors(layer, rule.weight_names):
        if is_foreign(tensor):
            yield f"{name} is a {type(tensor).__name__}, not a plain tensor"


def fp8_skip_reason(candidate: Candidate, has_run: bool = False) -> str:
    """Why a converted layer does not run in FP8 now, or "". Behind an opaque wrapper, it must have run."""
    return next(filter(None, _fp8_skip_reasons(candidate, has_run)), "")


def memory_of(weight: Any) -> object:
    """Equal for tied weights, be they one parameter or two over the same memory."""
    has_address = type(weight) in PLAIN and weight.layout == torch.strided and weight.data_ptr()
    return (weight.device, weight.data_ptr()) if has_address else id(weight)


def count_holders(model: nn.Module) -> Counter[object]:
    """By `memory_of`, how many modules hold each tensor."""
    return Counter(
        memory_of(tensor)
        for module in model.modules()
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False))
    )


def parent_of(candidate: Candidate) -> nn.Module | None:
    """The module whose code calls the layer, outside any adapters."""
    return next(
        (module for module in reversed(candidate.ancestors[0]) if adapted_layer(module) is None), None
    )


def sibling_groups(layers: Iterable[Candidate]) -> list[list[Candidate]]:
    """Dense layers of one parent that have as many inputs, and so may be called on one tensor."""
    groups: dict[object, list[Candidate]] = {}
    for candidate in layers:
        parent, sides = parent_of(candidate), candidate.rule.sides(candidate.layer)
        is_alone = parent is None or isinstance(parent, nn.Sequential) or candidate.rule.listed_as
        if sides is not None:
            groups.setdefault(id(candidate) if is_alone else (id(parent), sides[0]), []).append(candidate)
    return list(groups.values())


def size_reasons(layers: list[Candidate], min_features: int, fuse: bool) -> dict[int, str]:
    """By layer id, why it is too small. Siblings are as wide as they all are together, but for gates."""
    reasons = {}
    for group in sibling_groups(layers):
        sides: list[Any] = [candidate.rule.sides(candidate.layer) for candidate in group]
        for candidate, (inputs, outputs) in zip(group, sides, strict=True):
            is_merged = fuse and outputs >= _LEAST_SHARE * min_features
            side = min(inputs, sum(own[1] for own in sides) if is_merged else outputs)
            if side < min_features:
                reasons[id(candidate.layer)] = f"{TOO_SMALL} {side} is under min_features={min_features}"
    return reasons
