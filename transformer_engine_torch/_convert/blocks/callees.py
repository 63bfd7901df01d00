"""Whether calling a module may be deferred now. Hooks, patches and adapters can come after converting."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..._base.checks import PARTITIONED, PLAIN
from ..._base.patches import as_it_is
from ..._base.torch_internals import forward_hooks, is_hooked, weight_and_bias
from ..._distributed.tensor_parallel import is_distributed
from ..._functional.adapters import Adapter
from ..._modules.linear import STOCK_FORWARD, Linear, follows_patch
from ..._weights.frozen import FrozenWeight
from ..._weights.scaled import ScaledWeight
from ...recipe import DelayedScaling, Recipe
from ..conv1d import transposed_forward
from ..conventions import only_captures
from .program import Program, Proven

# As they are before anyone patches them.
_DROPOUT_LAYER, _IDENTITY_LAYER = as_it_is(nn.Dropout), as_it_is(nn.Identity)
DROPOUT = functional.dropout

_WEIGHTS = (*PLAIN, FrozenWeight, ScaledWeight)


class Dense(NamedTuple):
    """A dense layer as it is at one call."""

    layer: Any
    recipe: Any
    width: int
    weight: Any = None  # [out, in]
    bias: Tensor | None = None
    adapter: Adapter | None = None
    wrapper: Any = None  # With an adapter, the module whose call adds it.


@dataclass(frozen=True)
class Block(Proven):
    """With what runs in its place."""

    program: Program
    closed: Callable[..., Any]  # Takes and returns tensors.
    opened: (
        Callable[..., Any] | None
    )  # May take and return deferred values. None if a decorator would see them.


def weight_obstacle(weight: object) -> str:
    if weight is None or type(weight) in _WEIGHTS:
        return ""
    return "is sharded" if is_distributed(weight) else f"has a parameter that is a {type(weight).__name__}"


def as_dense(layer: Any, will_be_gathered: bool = False) -> Dense | str:
    """A `DenseLayer` as a fused kernel takes it, or why it must be called by itself."""
    cls, recipe = type(layer), layer.recipe
    if is_hooked(layer):
        return "is hooked"
    if cls is not Linear and "_te_kind" not in cls.__dict__:
        return "is subclassed or parametrized"
    if cls.forward is not STOCK_FORWARD and cls.forward is not transposed_forward:
        return "is patched"
    replaced, forward, code = cls._te_replaces  # In line, as in `run_dense`.
    if (replaced.forward is not forward or forward.__code__ is not code) and follows_patch(layer):
        return "is patched"
    if layer.fuse_wgrad_accumulation:
        return "has fuse_wgrad_accumulation"
    if not isinstance(recipe, Recipe) or type(recipe) is Recipe:
        return "has no recipe of its own"
    if isinstance(recipe, DelayedScaling) and torch.compiler.is_compiling():
        return "is compiled under DelayedScaling"
    weight, bias = weight_and_bias(layer) if cls is Linear else (layer.weight, layer.bias)
    is_transposed = cls.forward is transposed_forward
    if is_transposed and hasattr(weight, PARTITIONED):
        return "is transposed and partitioned by ZeRO-3"
    if type(weight) in _WEIGHTS and (bias is None or type(bias) in PLAIN):
        weight = weight.t() if is_transposed else weight
        return Dense(layer, recipe, weight.shape[0], weight, bias)
    if will_be_gathered and is_distributed(weight):
        return Dense(layer, recipe, weight.shape[is_transposed])
    return weight_obstacle(weight) or weight_obstacle(bias) or "has no weight"


def dropout_rate(module: Any) -> float | None:
    """What its `forward` now drops, if it does nothing else. At 0 it returns its very argument."""
    forward = type(module).forward
    if (
        forward is _DROPOUT_LAYER.forward
        and forward.__code__ is _DROPOUT_LAYER.code
        and functional.dropout is DROPOUT
    ):
        rate = module.p if module.training else 0
        return None if rate != 0 and (module.inplace or not 0 < rate <= 1) else rate
    return 0 if forward is _IDENTITY_LAYER.forward and forward.__code__ is _IDENTITY_LAYER.code else None


def block_obstacle(module: Any, block: Block) -> str:
    """Why a rewritten module must be called by itself, with tensors, or ""."""
    cls = type(module)
    if cls.forward is not cls._te_forward or not block.is_current():
        return "is patched"
    if block.opened is None:
        return "has a decorated forward"
    if not is_hooked(module):
        return ""
    if torch.compiler.is_compiling() or is_hooked(module, by_forward_hooks=False):
        return "is hooked"
    return "" if all(map(only_captures, forward_hooks(module))) else "is hooked"
