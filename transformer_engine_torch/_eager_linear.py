"""The short path for the commonest layer: dense and eager, in one native call each way.

It gives the bytes that `_linear_function` gives, with a third of the calls and allocations, which are what
limit a small layer. It also saves the same tensors in the same order, since a checkpoint may recompute by the
other path.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C._functorch import is_functorch_wrapped_tensor
from torch.autograd import forward_ad

from . import _settings
from ._delayed import recording_options
from ._formats import Cast
from ._layer_checks import autocast_dtype, check_layer
from ._native import native_op
from ._products import is_column_major, keeps_amax, refuse_double_backward
from ._quantize_ops import Layout, padded, scale_layout
from .recipe import DelayedScaling, Recipe

_forward_native = native_op("linear_forward")
_backward_native = native_op("linear_backward")

_ELEMENTS = {torch.float8_e4m3fn: 4, torch.float8_e5m2: 5}  # te_dtype
_AMAX: Layout = ((2,), (1,), torch.float32)
_MOST_PLANS = 4096

_plans: dict[object, "_Plan"] = {}


def _pack(cast: Cast) -> int:
    return int.from_bytes(bytes([_ELEMENTS[cast.dtype], cast.kind, cast.rows, cast.columns]), "little")


class _Plan(NamedTuple):
    """All that follows from a call's recipe, shapes and types. Layouts are sizes, strides and a dtype."""

    forward_options: tuple[int, int]
    backward_options: tuple[int, int, int, int, bool]
    keeps_amax: bool
    tokens: int | None  # None where x is a matrix already.
    y: Layout
    x_t: Layout
    x_t_scale: Layout
    dx: Layout
    dw: Layout


def _dense(shape: tuple[int, ...], dtype: torch.dtype) -> Layout:
    return shape, torch.empty(shape, device="meta").stride(), dtype


def _make_plan(x: Tensor, weight: Tensor, bias: Tensor | None, recipe: Recipe) -> _Plan:
    dtype = check_layer(x, weight, bias, 2)
    (features, width), tokens, cast = weight.shape, math.prod(x.shape[:-1]), recipe._input
    dw_strides = (1, features) if is_column_major(weight.stride()) else (width, 1)
    casts = (_pack(cast), _pack(recipe._weight))
    recording = recording_options(recipe) if isinstance(recipe, DelayedScaling) else (0, False)
    return _Plan(
        casts,
        (*casts, _pack(recipe._gradient), *recording),
        isinstance(recipe, DelayedScaling) or keeps_amax(features * width, recipe._weight),
        None if x.dim() == 2 else tokens,
        _dense((*x.shape[:-1], features), dtype),
        ((width, padded(tokens)), (padded(tokens), 1), cast.dtype),
        scale_layout((), width, tokens, cast[1:]),
        _dense(tuple(x.shape), x.dtype),
        ((features, width), dw_strides, weight.dtype),
    )


def _find_plan(x: Tensor, weight: Tensor, bias: Tensor | None, recipe: Recipe) -> _Plan:
    """A call like one that passed the checks is not checked again."""
    try:
        key = (  # All that checks and plans read.
            recipe,
            (x.shape, x.dtype, x.device, x.layout),
            (weight.shape, weight.dtype, weight.device, weight.layout, weight.stride()),
            bias is None or (bias.shape, bias.dtype, bias.device, bias.layout),
            autocast_dtype(x),
        )
    except RuntimeError:  # Nested and sparse tensors may lack a shape or strides. The checks refuse them.
        return _make_plan(x, weight, bias, recipe)
    plan = _plans.get(key)
    if plan is None:
        if len(_plans) >= _MOST_PLANS:
            _plans.clear()
        plan = _plans[key] = _make_plan(x, weight, bias, recipe)
    return plan


def _new(like: Tensor, layout: Layout) -> Tensor:
    return like.new_empty_strided(layout[0], layout[1], dtype=layout[2])


def _as_matrix(t: Tensor, tokens: int) -> Tensor:
    return t.reshape(tokens, t.shape[-1])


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
        db = None if bias_dtype is None else dy.new_empty(dy.shape[-1], dtype=bias_dtype)
        dx_rows = dx
        if plan.tokens is not None:
            dy, dx_rows = _as_matrix(dy, plan.tokens), None if dx is None else _as_matrix(dx, plan.tokens)
        tensors = (dy, weight, x_t, x_t_scale, weight_amax, x_amax, history, dx_rows, dw, db)
        _backward_native(*tensors, *plan.backward_options, _settings.fast_elsewhere, _settings.engine)
        return dx, dw, db, None, None


def _forward(x: Tensor, weight: Tensor, bias: Tensor | None, plan: _Plan, *others: Tensor | None) -> Tensor:
    y = y_rows = _new(x, plan.y)
    if plan.tokens is not None:
        x, y_rows = _as_matrix(x, plan.tokens), _as_matrix(y, plan.tokens)
    tensors = (x, weight, bias, y_rows, *others)
    _forward_native(*tensors, *plan.forward_options, _settings.fast_forward, _settings.engine)
    return y


# In some versions of torch, `Function.apply` is a slow Python wrapper around this, needed only by torch.func.
_bare_apply = super(torch.autograd.Function, _EagerLinear).apply  # type: ignore[misc]


def _involves_torch_func(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether a transform is running, or an operand has outlived one."""
    return (
        torch._C._are_functorch_transforms_active()
        or is_functorch_wrapped_tensor(x)
        or is_functorch_wrapped_tensor(weight)
        or (bias is not None and is_functorch_wrapped_tensor(bias))
    )


def eager_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, recipe: Recipe, history: Tensor | None
) -> Tensor:
    """Checks its operands itself. `DelayedScaling` needs its `history`."""
    plan = _find_plan(x, weight, bias, recipe)
    trains = x.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad)
    # Under forward-mode AD the function raises, where a bare call would drop the tangent.
    if (trains and torch.is_grad_enabled()) or forward_ad._current_level >= 0:
        apply = _EagerLinear.apply if _involves_torch_func(x, weight, bias) else _bare_apply
        return apply(x, weight, bias, history, plan)
    return _forward(x, weight, bias, plan, None, None, None, None, history)
