"""The short path for the commonest layer: dense, stateless and eager, in one native call each way.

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
from ._formats import Cast
from ._native import native_op
from ._products import is_column_major, keeps_amax, refuse_double_backward
from ._quantize_ops import Layout, padded, scale_layout
from .recipe import Recipe

_forward_native = native_op("linear_forward")
_backward_native = native_op("linear_backward")

_ELEMENTS = {torch.float8_e4m3fn: 4, torch.float8_e5m2: 5}  # te_dtype


def _pack(cast: Cast) -> int:
    return int.from_bytes(bytes([_ELEMENTS[cast.dtype], cast.kind, cast.rows, cast.columns]), "little")


class _Plan(NamedTuple):
    """All that follows from a call's shapes and types. Layouts are sizes, strides and a dtype."""

    casts: tuple[int, int, int]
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
    return _Plan(
        (_pack(cast), _pack(recipe._weight), _pack(recipe._gradient)),
        keeps_amax(features * width, recipe._weight),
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
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, plan: _Plan) -> Tensor:
        ctx.plan, ctx.bias_dtype = plan, bias.dtype if bias is not None and bias.requires_grad else None
        x_t = x_t_scale = weight_amax = None
        if weight.requires_grad:
            x_t, x_t_scale = _new(x, plan.x_t), _new(x, plan.x_t_scale)
        if plan.keeps_amax:
            weight_amax = x.new_empty(2, dtype=torch.float32)
        ctx.save_for_backward(x_t, x_t_scale, weight if x.requires_grad else None, weight_amax)
        return _forward(x, weight, bias, plan, x_t, x_t_scale, weight_amax)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        plan = ctx.plan
        x_t, x_t_scale, weight, weight_amax = ctx.saved_tensors
        dx = None if weight is None else _new(dy, plan.dx)
        dw = None if x_t is None else _new(dy, plan.dw)
        db = None if ctx.bias_dtype is None else dy.new_empty(dy.shape[1], dtype=ctx.bias_dtype)
        _backward_native(
            dy,
            weight,
            x_t,
            x_t_scale,
            weight_amax,
            dx,
            dw,
            db,
            *plan.casts,
            _settings.fast_elsewhere,
            _settings.engine,
        )
        return dx, dw, db, None


def _forward(x: Tensor, weight: Tensor, bias: Tensor | None, plan: _Plan, *saved: Tensor | None) -> Tensor:
    y = _new(x, plan.y)
    _forward_native(x, weight, bias, y, *saved, *plan.casts[:2], _settings.fast_forward, _settings.engine)
    return y


def eager_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, recipe: Recipe, dtype: torch.dtype
) -> Tensor:
    """`x` is [M, K] and `weight` [N, K]."""
    plan = _plan(recipe, (x.shape, x.dtype), (weight.shape, weight.stride(), weight.dtype), dtype)
    trains = x.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad)
    # Under forward-mode AD the function raises, where a bare call would drop the tangent.
    if (trains and torch.is_grad_enabled()) or forward_ad._current_level >= 0:
        return _EagerLinear.apply(x, weight, bias, plan)
    return _forward(x, weight, bias, plan, None, None, None)
