"""Finding the layers that `convert` could change, and the reasons to leave one alone."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from .._base.checks import FLOATS, PLAIN
from .._base.torch_internals import FakeTensor, local_shard
from .._distributed.tensor_parallel import is_distributed
from .bypassed import bypassed_children
from .class_swap import original_class
from .huggingface.conventions import ADAPTER_SUFFIX, HEAD_NAME
from .huggingface.lora import is_adapter
from .rule import LayerRule
from .table import LAYER_RULES

NOTE = "_te_note"  # The attribute in which `convert` leaves `report` what the layer itself does not show.

# What adapters and torch's wrappers add to the name of a layer that they wrap.
_WRAPPER_SUFFIX = re.compile(rf"({ADAPTER_SUFFIX}|\._orig_mod|\._(checkpoint|fsdp)_wrapped_module)+$")


@dataclass
class Candidate:
    """A layer that is registered in several places has several names and parents."""

    layer: nn.Module
    rule: LayerRule
    names: list[str] = field(default_factory=list)
    parents: list[tuple[nn.Module, str]] = field(default_factory=list)

    @property
    def converted(self) -> bool:
        return self.rule.is_applied(self.layer)


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; it must be a torch.nn.Module")


def candidates(model: nn.Module) -> list[Candidate]:
    modules = dict(model.named_modules(remove_duplicate=False))
    found: dict[int, Candidate] = {}
    for name, module in modules.items():
        if rule := next((each for each in LAYER_RULES if each.matches(module)), None):
            candidate = found.setdefault(id(module), Candidate(module, rule))
            candidate.names.append(name)
            path, _, attribute = name.rpartition(".")
            if name:
                candidate.parents.append((modules[path], attribute))
    return list(found.values())


def _stored_tensors(layer: Any, names: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    """Evaluates no parametrization, since some of them update their state."""
    for name in names:
        if parametrize.is_parametrized(layer, name):
            yield from ((name, each) for each in layer.parametrizations[name].parameters(recurse=False))
        elif getattr(layer, name, None) is not None:
            yield name, getattr(layer, name)


def _tensor_obstacle(name: str, tensor: Any) -> str:
    if nn.parameter.is_lazy(tensor):
        return "lazy: run it once, then convert"
    local = local_shard(tensor) if is_distributed(tensor) else tensor
    if type(local) not in (*PLAIN, FakeTensor):
        return f"{name} is a {type(local).__name__}, not a plain tensor"
    if tensor.dtype not in FLOATS:
        return f"{name} is {tensor.dtype}"
    return "" if tensor.layout == torch.strided else f"{name} is sparse"


def _obstacles(candidate: Candidate) -> Iterator[str]:
    layer, rule = candidate.layer, candidate.rule
    yield "an adapter, whose products stay in high precision" if any(map(is_adapter, candidate.names)) else ""
    yield rule.obstacle(layer)
    for parent, attribute in candidate.parents:
        if "weight" in rule.weight_names and attribute in bypassed_children(original_class(parent)):
            yield f"{type(parent).__name__} uses its weight without calling it"
    for name, tensor in _stored_tensors(layer, rule.weight_names):
        yield _tensor_obstacle(name, tensor)
    if hasattr(layer, "recipe"):
        yield "it has its own attribute `recipe`"


def obstacle(candidate: Candidate) -> str:
    """Why a layer cannot be converted safely, whatever the caller asks, or ""."""
    return "" if candidate.converted else next(filter(None, _obstacles(candidate)), "")


def role_of(candidate: Candidate, heads: set[int]) -> str:
    """The part in the model for which the default rules skip a layer, or ""."""
    if candidate.rule.sides(candidate.layer) is None:
        return ""
    names = {_WRAPPER_SUFFIX.sub("", name).rpartition(".")[2] for name in candidate.names}
    if id(candidate.layer) in heads or HEAD_NAME in names:
        return "output head"
    return "router" if names & {"router", "gate"} else ""


def widths_of(layers: Iterable[Candidate]) -> dict[int, int]:
    """By id, how many outputs each dense one has."""
    return {id(each.layer): sides[1] for each in layers if (sides := each.rule.sides(each.layer))}


def size_reason(candidate: Candidate, merged_widths: dict[int, int], min_features: int) -> str:
    """Why a layer is too small, or "". One that is merged with others is as wide as they all are."""
    sides = candidate.rule.sides(candidate.layer)
    side = min_features if sides is None else min(sides[0], merged_widths.get(id(candidate.layer), sides[1]))
    return f"smaller side {side} is under min_features={min_features}" if side < min_features else ""
