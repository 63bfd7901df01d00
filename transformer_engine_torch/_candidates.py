"""Finding the layers that `convert` could change, and the reasons to leave one alone."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch.nn.utils import parametrize

from . import _dense_layers, _experts
from ._checks import FLOATS
from ._class_swap import original_class
from ._forward_analysis import bypassed_children
from ._tensor_parallel import is_distributed

NOTE = "_te_note"  # The attribute in which `convert` leaves `report` what the layer itself does not show.

# What PEFT and torch's wrappers add to the name of a layer that they wrap.
_WRAPPER_SUFFIX = re.compile(
    r"(\.(base_layer|original_module|modules_to_save\.[^.]+|_orig_mod|_(checkpoint|fsdp)_wrapped_module))+$"
)


@dataclass
class Candidate:
    """A layer that is registered in several places has several names and parents."""

    layer: nn.Module
    dense: bool
    names: list[str] = field(default_factory=list)
    parents: list[tuple[nn.Module, str]] = field(default_factory=list)

    @property
    def converted(self) -> bool:
        return (_dense_layers if self.dense else _experts).is_converted(self.layer)


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; it must be a torch.nn.Module")


def candidates(model: nn.Module) -> list[Candidate]:
    modules = dict(model.named_modules(remove_duplicate=False))
    found: dict[int, Candidate] = {}
    for name, module in modules.items():
        dense = _dense_layers.is_dense(module)
        if dense or _experts.is_experts(module):
            candidate = found.setdefault(id(module), Candidate(module, dense))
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
    local = tensor._local_tensor if is_distributed(tensor) else tensor
    if type(local) not in (Tensor, nn.Parameter, FakeTensor):
        return f"{name} is a {type(local).__name__}, not a plain tensor"
    if tensor.dtype not in FLOATS:
        return f"{name} is {tensor.dtype}"
    return "" if tensor.layout == torch.strided else f"{name} is sparse"


def _obstacles(candidate: Candidate) -> Iterator[str]:
    layer = candidate.layer
    if candidate.dense:
        yield _dense_layers.class_obstacle(layer)
    else:
        yield _experts.dispatch_obstacle(layer)
    for parent, attribute in candidate.parents:
        if candidate.dense and attribute in bypassed_children(original_class(parent)):
            yield f"{type(parent).__name__} uses its weight without calling it"
    for name, tensor in _stored_tensors(layer, (_dense_layers if candidate.dense else _experts).WEIGHT_NAMES):
        yield _tensor_obstacle(name, tensor)
    if hasattr(layer, "recipe"):
        yield "it has its own attribute `recipe`"


def obstacle(candidate: Candidate) -> str:
    """Why a layer cannot be converted safely, whatever the caller asks, or ""."""
    return "" if candidate.converted else next(filter(None, _obstacles(candidate)), "")


def output_heads(model: nn.Module) -> set[int]:
    """Ids of the modules in each output head. The model may be wrapped, or hold several models."""
    heads: set[int] = set()
    for module in model.modules():
        if hasattr(type(module), "get_output_embeddings"):
            with contextlib.suppress(AttributeError, NotImplementedError):
                heads.update(map(id, module.get_output_embeddings().modules()))  # type: ignore[operator]
    return heads


def default_reason(candidate: Candidate, heads: set[int], min_features: int) -> str:
    """Why the default rules skip a layer, or ""."""
    if not candidate.dense:
        return ""
    names = {_WRAPPER_SUFFIX.sub("", name).rpartition(".")[2] for name in candidate.names}
    if id(candidate.layer) in heads or "lm_head" in names:
        return "output head"
    if names & {"router", "gate"}:
        return "router"
    side = _dense_layers.smaller_side(candidate.layer)
    return f"smaller side {side} is under min_features={min_features}" if side < min_features else ""
