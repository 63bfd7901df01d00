"""Recognising a gated MLP, and running it as `gated_mlp`.

Hooks, adapters and sharding can arrive after converting, so fusing is decided at each call, in code that
`torch.compile` can trace.
"""

import itertools
from typing import Any, NamedTuple

from torch import Tensor, nn

from .._base.torch_internals import is_hooked
from .._distributed.tensor_parallel import is_distributed
from .._functional.fused import gated_mlp
from .._layers.linear import Linear
from ..recipe import DelayedScaling
from .activations import activation_name, activation_obstacle
from .class_swap import original_forward
from .tracer import INPUT, trace


class GatedForward(NamedTuple):
    """Attribute names in `down(act(gate(x)) * up(x))`."""

    gate: str
    up: str
    down: str
    act: str | None  # None where the code calls a torch function itself...
    activation: str | None  # ...which is then this one.


def _projection(terms: Any) -> str | None:
    """The attribute, if these are the terms of calling one on the input."""
    match terms:
        case ("call", argument, ("attribute", name)) if argument == INPUT:
            return name
    return None


def gated_form(forward: object) -> GatedForward | None:
    """The roles of a module's attributes, if this `forward` is exactly that of a gated MLP."""
    match trace(forward):
        case (("call", ("product", factors), ("attribute", down)), steps) if len(steps) == 5:
            for activated, linear in itertools.permutations(factors, 2):
                gate, up = _projection(activated[0] == "call" and activated[1]), _projection(linear)
                match activated:
                    case (_, _, ("attribute", act)) if gate and up:
                        return GatedForward(gate, up, down, act, None)
                    case (_, _, str(activation)) if gate and up:
                        return GatedForward(gate, up, down, None, activation)
    return None


def mlp_form(module: nn.Module) -> GatedForward | None:
    """The roles of the module's children, if it is a gated MLP."""
    form = gated_form(original_forward(module))
    return form if form and all(name is None or hasattr(module, name) for name in form[:4]) else None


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


def run_fused(mlp: nn.Module, form: GatedForward, x: Tensor) -> Tensor:
    gate, up, down = getattr(mlp, form.gate), getattr(mlp, form.up), getattr(mlp, form.down)
    activation = form.activation if form.act is None else activation_name(getattr(mlp, form.act))
    assert activation is not None
    return gated_mlp(x, gate.weight, up.weight, down.weight, activation=activation, recipe=gate.recipe)
