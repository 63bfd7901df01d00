"""The autograd function behind every linear layer: dense, batched or grouped, under any recipe."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _main_grad
from ._delayed import NO_HISTORIES, Histories, record_step
from ._formats import Cast
from ._group_plan import Groups
from ._products import (
    distinct,
    forward_product,
    input_gradient,
    is_column_major,
    refuse_double_backward,
    wanted_gradients,
    weight_gradient,
)
from ._quantize_ops import Casted, operand_of, quantize, quantize_fused
from .recipe import Recipe


class _Call(NamedTuple):
    recipe: Recipe
    dtype: torch.dtype
    wanted: tuple[bool, ...]  # Gradients of x, weight and bias.
    groups: int


def _quantize_tokens(
    x: Tensor,
    cast: Cast,
    rows: bool,
    columns: bool,
    sums_dtype: torch.dtype | None,
    groups: Groups | None,
    history: Tensor | None,
) -> Casted:
    if groups is not None:
        return quantize_fused(x, cast, rows, columns, sums_dtype=sums_dtype, groups=groups)
    return quantize(
        x, cast, rows, columns, sums_dtype=sums_dtype, keeps_amax=history is not None, amax=history
    )


class _LinearFunction(torch.autograd.Function):
    """Saves Q(x^T) if the weight needs a gradient, and the weight itself if x does."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        plan: Tensor | None,
        main_grad: Tensor | None,
        histories: Histories,
        call: _Call,
        xq: Casted | None,
    ) -> Tensor:
        groups = None if plan is None else Groups(plan, call.groups)
        if xq is None:
            xq = _quantize_tokens(x, call.recipe._input, True, call.wanted[1], None, groups, histories.input)
        y, weight_amax = forward_product(
            xq.rows, weight, call.recipe, call.dtype, bias, groups, histories.weight
        )
        x_t, x_t_scale = xq.columns[:2] if call.wanted[1] else (None, None)
        ctx.save_for_backward(x_t, x_t_scale, weight if call.wanted[0] else None, weight_amax, xq.extra, plan)
        ctx.call, ctx.histories, ctx.main_grad = call, histories, main_grad
        ctx.dtypes = (x.dtype, weight.dtype, bias.dtype if bias is not None and call.wanted[2] else None)
        ctx.column_major = is_column_major(weight.stride())
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        x_t, x_t_scale, weight, weight_amax, x_amax, plan = ctx.saved_tensors
        recipe, _, (wants_x, wants_weight, _), number = ctx.call
        groups = None if plan is None else Groups(plan, number)
        history = ctx.histories.gradient
        dyq = _quantize_tokens(
            dy, recipe._gradient, wants_x or not wants_weight, wants_weight, ctx.dtypes[2], groups, history
        )
        dx = input_gradient(dyq.rows, weight, weight_amax, recipe, ctx.dtypes[0], groups) if wants_x else None
        dw = None
        if wants_weight:
            saved = operand_of(x_t, x_t_scale, recipe._input)
            if ctx.main_grad is not None:
                _main_grad.accumulate(ctx.main_grad, dyq.columns, saved)
            elif ctx.column_major:
                dw = weight_gradient(saved, dyq.columns, ctx.dtypes[1], groups).mT
            else:
                dw = weight_gradient(dyq.columns, saved, ctx.dtypes[1], groups)
        if history is not None:
            record_step(ctx.histories, recipe, (x_amax, weight_amax, dyq.extra))
        return dx, dw, dyq.sums, None, None, None, None, None


def apply_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    recipe: Recipe,
    dtype: torch.dtype,
    groups: Groups | None = None,
    histories: Histories = NO_HISTORIES,
    main_grad: Tensor | None = None,
    xq: Casted | None = None,
) -> Tensor:
    """[M, K] by [N, K]; [B, M, K] by [B, N, K]; or, with groups, [M, K] by [G, N, K].

    `xq` is Q(x) if the caller has it, with Q(x^T) if the weight needs a gradient.
    """
    plan, number = (None, 0) if groups is None else groups
    call = _Call(recipe, dtype, wanted_gradients(x, weight, bias), number)
    return _LinearFunction.apply(*distinct(x, weight), bias, plan, main_grad, histories, call, xq)
