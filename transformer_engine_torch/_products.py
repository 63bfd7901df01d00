"""The three products of an FP8 layer, for every autograd function to share.

    y = Q(x) Q(w)^T        dx = Q(dy) Q(w^T)^T        dw = Q(dy^T) Q(x^T)^T

Backward quantizes the weight afresh, so that no FP8 copy can go stale or outlive a sharded weight.
"""

from typing import Any

import torch
from torch import Tensor

from . import _settings
from ._formats import TILE, Cast
from ._gemm_ops import gemm
from ._group_plan import Groups
from ._quantize_ops import Operand, quantize
from .recipe import Recipe


def wanted_gradients(*tensors: Tensor | None) -> tuple[bool, ...]:
    """Unlike `ctx.needs_input_grad`, this knows about `no_grad`."""
    enabled = torch.is_grad_enabled()
    return tuple([enabled and tensor is not None and tensor.requires_grad for tensor in tensors])


def distinct(*tensors: Tensor) -> list[Tensor]:
    """Dynamo drops a gradient when an autograd function gets one tensor twice, so a repeat becomes a view."""
    return [
        each.view_as(each) if any(each is other for other in tensors[:i]) else each
        for i, each in enumerate(tensors)
    ]


def refuse_double_backward() -> None:
    if torch.is_grad_enabled():
        raise RuntimeError("FP8 layers are differentiable once; create_graph=True is not supported")


def take_saved(ctx: Any) -> tuple[Any, ...]:
    """The saved tensors. Unless the graph is retained, each is then freed when backward lets go of it."""
    saved: tuple[Any, ...] = ctx.saved_tensors
    if not torch.compiler.is_compiling():
        ctx.maybe_clear_saved_tensors()
    return saved


def as_rows(x: Tensor) -> Tensor:
    """[..., K] as [tokens, K]."""
    return x if x.dim() == 2 else x.unsqueeze(0).flatten(0, -2)


def like_input(y: Tensor, x: Tensor) -> Tensor:
    """Undoes `as_rows` on a result."""
    return y if x.dim() == 2 else y.view(*x.shape[:-1], y.shape[-1])


def keeps_amax(elements: int, cast: Cast) -> bool:
    """Whether keeping the weight's amax saves backward a pass. A single tile is measured as it is cast."""
    return not cast.rows and not cast.columns and elements > TILE * TILE


def is_column_major(strides: tuple[int, ...]) -> bool:
    """Such a weight gets its gradient in the same layout, or autograd would copy it."""
    return strides[-2] == 1 and strides[-1] != 1


def forward_product(
    x: Operand,
    weight: Tensor,
    recipe: Recipe,
    dtype: torch.dtype,
    bias: Tensor | None = None,
    groups: Groups | None = None,
    history: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The output, and the weight's amax record if it is kept."""
    keeps = history is not None or keeps_amax(weight.numel(), recipe._weight)
    casted = quantize(weight, recipe._weight, True, False, keeps_amax=keeps, amax=history)
    return gemm(x, casted.rows, dtype, _settings.fast_forward, bias, groups), casted.extra


def transposed_weight(weight: Tensor, amax: Tensor | None, recipe: Recipe, dy: Operand) -> Operand:
    """Tied to `dy`, or a compiler would move it into the forward pass and keep the result."""
    return quantize(
        weight, recipe._weight, False, True, amax=amax, trusts_amax=amax is not None, after=dy.data
    ).columns


def input_gradient(
    dy: Operand,
    weight: Tensor,
    amax: Tensor | None,
    recipe: Recipe,
    dtype: torch.dtype,
    groups: Groups | None = None,
) -> Tensor:
    return gemm(
        dy, transposed_weight(weight, amax, recipe, dy), dtype, _settings.fast_elsewhere, None, groups
    )


def weight_gradient(dy_t: Operand, x_t: Operand, dtype: torch.dtype, groups: Groups | None = None) -> Tensor:
    return gemm(dy_t, x_t, dtype, _settings.fast_elsewhere, None, groups)
