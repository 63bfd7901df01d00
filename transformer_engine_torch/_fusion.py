"""The parents of converted layers: a gated MLP runs as `gated_mlp`, and other siblings share their input.

Hooks, adapters and sharding can arrive after converting, so fusing is decided at each call, in code that
`torch.compile` can trace.
"""

import functools
from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules import module as torch_module

from . import _shared_input
from ._class_swap import BUILDERS, can_derive, follows_class, original_class, original_forward
from ._forward_analysis import GatedForward, gated_form
from ._gated_mlp import gated_mlp
from ._linear import Linear
from ._tensor_parallel import is_distributed
from .recipe import DelayedScaling

_TRANSFORMERS_ACTIVATIONS = {
    "SiLUActivation": "silu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
    "FastGELUActivation": "gelu_tanh",
    "AccurateGELUActivation": "gelu_tanh",
}


def activation_name(act: Any) -> str | None:
    """The fused kernels' name for a module or function, if they compute the same."""
    if not isinstance(act, nn.Module):
        return "silu" if act is functional.silu else None
    cls = type(act)
    if cls is nn.SiLU:
        return "silu"
    if cls is nn.GELU:
        return "gelu_tanh" if act.approximate == "tanh" else None  # type: ignore[comparison-overlap]
    if cls.__module__ == "transformers.activations":
        return _TRANSFORMERS_ACTIVATIONS.get(cls.__name__)
    return None


def is_hooked(child: Any) -> bool:
    """Whether calling `child` would run more than its class's `forward`."""
    if not isinstance(child, nn.Module):
        return False
    if child._forward_hooks or child._forward_pre_hooks or child._backward_hooks or child._backward_pre_hooks:
        return True
    if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
        return True
    if torch_module._global_backward_hooks or torch_module._global_backward_pre_hooks:
        return True
    return "forward" in child.__dict__


def activation_obstacle(act: Any) -> str:
    if activation_name(act) is None:
        return "the activation is not a known SiLU or tanh GELU"
    return "the activation is hooked" if is_hooked(act) else ""


def _layer_obstacle(layer: Any, gathered: bool) -> str:
    if type(layer) is not Linear:
        return "is not converted" if type(layer) is nn.Linear else "is wrapped or subclassed"
    if is_hooked(layer):
        return "is hooked"
    if layer.bias is not None:
        return "has a bias"
    if layer.fuse_wgrad_accumulation:
        return "has fuse_wgrad_accumulation"
    if isinstance(layer.recipe, DelayedScaling):
        return "uses DelayedScaling"
    return "is sharded" if not gathered and is_distributed(layer.weight) else ""


def mlp_obstacle(mlp: nn.Module, form: GatedForward, gathered: bool = False) -> str:
    """Why the MLP cannot run fused now, or "". `gathered` says that FSDP2 unshards its weights for a call."""
    gate, up, down = getattr(mlp, form.gate), getattr(mlp, form.up), getattr(mlp, form.down)
    for name, layer in ((form.gate, gate), (form.up, up), (form.down, down)):
        obstacle = _layer_obstacle(layer, gathered)
        if obstacle:
            return f"{name} {obstacle}"
    if type(gate.recipe) is not type(up.recipe) or type(gate.recipe) is not type(down.recipe):
        return "the MLP's layers have different recipes"
    if gate.out_features != up.out_features:
        return f"{form.gate} and {form.up} have different widths"
    return "" if form.act is None else activation_obstacle(getattr(mlp, form.act))


def _run_fused(mlp: nn.Module, form: GatedForward, x: Tensor) -> Tensor:
    gate, up, down = getattr(mlp, form.gate), getattr(mlp, form.up), getattr(mlp, form.down)
    activation = form.activation if form.act is None else activation_name(getattr(mlp, form.act))
    assert activation is not None
    return gated_mlp(x, gate.weight, up.weight, down.weight, activation=activation, recipe=gate.recipe)


def _build_parent(original: Any) -> tuple[tuple[type, ...], dict[str, Any]]:
    proven = original.forward
    form = gated_form(proven)
    keyword = None if form is None else proven.__code__.co_varnames[1]

    @functools.wraps(proven, updated=())
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if form is not None and original.forward is proven and len(args) + len(kwargs) == 1:
            x = args[0] if args else kwargs.get(keyword or "")
            if isinstance(x, Tensor) and not mlp_obstacle(self, form):
                return _run_fused(self, form, x)
        if torch.compiler.is_compiling():
            return original.forward(self, *args, **kwargs)
        current = _shared_input.current
        outer, current.slot = current.slot, _shared_input.Slot()
        try:
            return original.forward(self, *args, **kwargs)
        finally:
            current.slot = outer

    # torch.compile counts recompilations per code object, so each class gets its own.
    function: Any = forward
    function.__code__ = function.__code__.replace(co_name=f"{original.__name__}_forward")
    return (original,), {"forward": forward}


BUILDERS["parent"] = _build_parent


def mlp_form(module: nn.Module) -> GatedForward | None:
    """The roles of the module's children, if it is a gated MLP."""
    form = gated_form(original_forward(module))
    names = () if form is None else (form.gate, form.up, form.down, form.act)
    return form if all(name is None or hasattr(module, name) for name in names) else None


def direct_layers(parent: nn.Module) -> list[nn.Module]:
    """The children, with each PEFT adapter replaced by the layer that it wraps."""
    return [dict(child.named_children()).get("base_layer", child) for child in parent.children()]


def parent_obstacle(parent: nn.Module) -> str:
    if not follows_class(parent):
        return "the parent's forward was replaced"
    return "" if can_derive(original_class(parent)) else "the parent's class cannot be subclassed safely"


def gains_from_fusing(parent: nn.Module) -> bool:
    if isinstance(parent, (nn.Sequential, nn.ModuleList, nn.ModuleDict)):
        return False
    widths = Counter(layer.in_features for layer in direct_layers(parent) if isinstance(layer, Linear))
    return mlp_form(parent) is not None or any(count > 1 for count in widths.values())
