"""The short path for the commonest layer: dense and eager, in one native call each way.

It gives the bytes that `_linear_function` gives, with a third of the calls and allocations, which are what
limit a small layer. It also saves the same tensors in the same order, since a checkpoint may recompute by the
other path.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from . import _settings
from ._delayed import recording_options
from ._formats import Cast
from ._native import native_op
from ._products import is_column_major, keeps_amax, refuse_double_backward
from ._quantize_ops import Layout, padded, scale_layout
from .recipe import DelayedScaling, Recipe

_forward_native = native_op("linear_forward")
_backward_native = native_op("linear_backward")

_ELEMENTS = {torch.float8_e4m3fn: 4, torch.float8_e5m2: 5}  # te_dtype
_AMAX: Layout = ((2,), (1,), torch.float32)


def _pack(cast: Cast) -> int:
    return int.from_bytes(bytes([_ELEMENTS[cast.dtype], cast.kind, cast.rows, cast.columns]), "little")


class _Plan(NamedTuple):
    """All that follows from a call's recipe, shapes and types. Layouts are sizes, strides and a dtype."""

    forward_options: tuple[int, int]
    backward_options: tuple[int, int, int, int, bool]
    keeps_amax: bool
    y: Layout
    x_t: Layout
    x_t_scale: Layout
    dx: Layout
    dw: Layout


@functools.lru_cache(maxsize=4096)
def _plan(
    recipe: Recipe,
    x: tuple[torch.Size, torch.dtype],
    weight: tuple[torch.Size, tuple[int, ...], torch.dtype],
    dtype: torch.dtype,
) -> _Plan:
    (tokens, width), features, cast = x[0], weight[0][0], recipe._input
    dw_strides = (1, features) if is_column_major(weight[1]) else (width, 1)
    casts = (_pack(cast), _pack(recipe._weight))
    recording = recording_options(recipe) if isinstance(recipe, DelayedScaling) else (0, False)
    return _Plan(
        casts,
        (*casts, _pack(recipe._gradient), *recording),
        isinstance(recipe, DelayedScaling) or keeps_amax(features * width, recipe._weight),
        ((tokens, features), (features, 1), dtype),
        ((width, padded(tokens)), (padded(tokens), 1), cast.dtype),
        scale_layout((), width, tokens, cast[1:]),
        ((tokens, width), (width, 1), x[1]),
        ((features, width), dw_strides, weight[2]),
    )


def _new(like: Tensor, layout: Layout) -> Tensor:
    return like.new_empty_strided(layout[0], layout[1], dtype=layout[2])


class _EagerLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, history: Tensor | None, plan: _Plan
    ) -> Tensor:
        ctx.call = plan, history, bias.dtype if bias is not None and bias.requires_grad else None
        x_t = x_t_scale = None
        if weight.requires_grad:
            x_t, x_t_scale = _new(x, plan.x_t), _new(x, plan.x_t_scale)
        weight_amax = _new(x, _AMAX) if plan.keeps_amax else None
        x_amax = None if history is None else _new(x, _AMAX)
        ctx.save_for_backward(x_t, x_t_scale, weight if x.requires_grad else None, weight_amax, x_amax)
        return _forward(x, weight, bias, plan, x_t, x_t_scale, weight_amax, x_amax, history)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        plan, history, bias_dtype = ctx.call
        x_t, x_t_scale, weight, weight_amax, x_amax = ctx.saved_tensors
        dx = None if weight is None else _new(dy, plan.dx)
        dw = None if x_t is None else _new(dy, plan.dw)
        db = None if bias_dtype is None else dy.new_empty(dy.shape[1], dtype=bias_dtype)
        tensors = (dy, weight, x_t, x_t_scale, weight_amax, x_amax, history, dx, dw, db)
        _backward_native(*tensors, *plan.backward_options, _settings.fast_elsewhere, _settings.engine)
        return dx, dw, db, None, None


def _forward(x: Tensor, weight: Tensor, bias: Tensor | None, plan: _Plan, *others: Tensor | None) -> Tensor:
    y = _new(x, plan.y)
    _forward_native(
        x, weight, bias, y, *others, *plan.forward_options, _settings.fast_forward, _settings.engine
    )
    return y


def eager_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    recipe: Recipe,
    dtype: torch.dtype,
    history: Tensor | None = None,
) -> Tensor:
    """`x` is [M, K] and `weight` [N, K]. `DelayedScaling` needs its `history`."""
    plan = _plan(recipe, (x.shape, x.dtype), (weight.shape, weight.stride(), weight.dtype), dtype)
    trains = x.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad)
    # Under forward-mode AD the function raises, where a bare call would drop the tangent.
    if (trains and torch.is_grad_enabled()) or forward_ad._current_level >= 0:
        return _EagerLinear.apply(x, weight, bias, history, plan)
    return _forward(x, weight, bias, plan, None, None, None, None, history)
