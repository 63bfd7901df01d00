"""The short path for the commonest layer: dense, stateless and eager, in one native call each way.

It gives the bytes that `_linear_function` gives, with a third of the calls and allocations. Those are what limit a
small layer. A compiler does better with the separate operators, which it can share between layers.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from . import _settings
from ._formats import Cast
from ._native import native_op
from ._products import is_column_major, keeps_amax, refuse_double_backward
from ._quantize_ops import new_scale
from .recipe import Recipe

_forward_native = native_op("linear_forward")
_backward_native = native_op("linear_backward")

_ELEMENTS = {torch.float8_e4m3fn: 4, torch.float8_e5m2: 5}  # te_dtype


def _pack(cast: Cast) -> int:
    return int.from_bytes(bytes([_ELEMENTS[cast.dtype], cast.kind, cast.rows, cast.columns]), "little")


@functools.cache
def _packed_casts(recipe: type[Recipe]) -> tuple[int, int, int]:
    return _pack(recipe._input), _pack(recipe._weight), _pack(recipe._gradient)


class _EagerLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, call: tuple[type[Recipe], torch.dtype, bool]
    ) -> Tensor:
        recipe, dtype, trains = call
        wants_x, wants_weight = ctx.needs_input_grad[:2] if trains else (False, False)
        tokens, width = x.shape
        features = weight.shape[0]
        x_t = x_t_scale = weight_amax = None
        if wants_weight:
            x_t = x.new_empty(width, (tokens + 15) // 16 * 16, dtype=recipe._input.dtype)
            x_t_scale = new_scale(x, (), width, tokens, recipe._input[1:])
        if wants_x and keeps_amax(weight, recipe._weight):
            weight_amax = x.new_empty(2, dtype=torch.float32)
        y = x.new_empty(tokens, features, dtype=dtype)
        casts = _packed_casts(recipe)
        _forward_native(
            x,
            weight,
            bias,
            y,
            x_t,
            x_t_scale,
            weight_amax,
            casts[0],
            casts[1],
            _settings.fast_forward,
            _settings.engine,
        )
        ctx.save_for_backward(weight if wants_x else None, x_t, x_t_scale, weight_amax)
        ctx.call = (
            casts,
            width,
            is_column_major(weight),
            x.dtype,
            weight.dtype,
            None if bias is None else bias.dtype,
        )
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        casts, width, column_major, x_dtype, weight_dtype, bias_dtype = ctx.call
        wants_x, wants_weight, wants_bias, _ = ctx.needs_input_grad
        saved = ctx.saved_tensors
        tokens, features = dy.shape
        dx = dy.new_empty(tokens, width, dtype=x_dtype) if wants_x else None
        db = dy.new_empty(features, dtype=bias_dtype) if wants_bias else None
        dw = None
        if wants_weight and column_major:
            dw = dy.new_empty(width, features, dtype=weight_dtype).T
        elif wants_weight:
            dw = dy.new_empty(features, width, dtype=weight_dtype)
        _backward_native(dy, *saved, dx, dw, db, *casts, _settings.fast_elsewhere, _settings.engine)
        return dx, dw, db, None


def eager_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, recipe: Recipe, dtype: torch.dtype
) -> Tensor:
    """`x` is [M, K] and `weight` [N, K]."""
    return _EagerLinear.apply(x, weight, bias, (type(recipe), dtype, torch.is_grad_enabled()))
