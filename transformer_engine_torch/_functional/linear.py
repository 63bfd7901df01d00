"""The linear layer under any recipe: plain, batched or grouped."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._base.checks import FLOATS, PLAIN, check_tensor
from .._base.layer_checks import check_layer
from .._base.transforms import refuse_double_backward
from .._ops import layers as ops
from .._ops.group_sizes import GroupSizes, sizes_beside
from .._weights.scaled import origin_in_product, precast_bits
from ..recipe import Recipe
from . import main_grad
from .layer_call import (
    Call,
    Casts,
    Recording,
    check_grouping,
    checked_call,
    gradient_types,
    histories_for_pass,
    is_column_major,
    measures_again,
    new_call,
    run_layer,
)
from .norm import NormSpec, check_spec
from .recipes import DENSE_DEFAULT, GROUPED_DEFAULT, resolve_stateless
from .sublayer import run_sublayer

# How the layers above teach this one a tensor subclass: a test for it, and what then runs the layer. That
# gets x, the weight, the bias, and this layer as a function of three plain tensors.
UNWRAPPERS: list[tuple[Callable[[object], bool], Callable[..., Tensor]]] = []


class _Linear(torch.autograd.Function):
    """Saves Q(x^T) if the weight needs a gradient, and the weight itself if x does."""

    @staticmethod
    def forward(
        ctx: Any,
        call: Call,
        x: Tensor,
        weight: Any,
        bias: Tensor | None,
        group_sizes: Tensor | None,
        history: Tensor | None,
        accumulator: main_grad.Accumulator | None,
    ) -> Tensor:
        weight, scale = (weight.codes, weight.scale) if call.plan else (weight, None)
        y, records, x_t = ops.linear_forward(x, weight, scale, bias, group_sizes, history, call.options)
        if True in call.wanted:
            ctx.save_for_backward(*((weight, scale) if call.wanted[0] else (None, None)), records, x_t)
            shape = weight.shape
            ctx.others = history, accumulator, shape[0] if len(shape) == 3 else 1, shape[-1], call.options
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        history, accumulator, *others = ctx.others
        target, placeholder = (None, None) if accumulator is None else accumulator.begin()
        if history is not None:
            history, _ = histories_for_pass(ctx, history, None)
        backward = ops.LINEAR_BACKWARDS[history is not None, target is not None]
        dx, dw, db = backward(dy, *ctx.saved_tensors, history, target, *others)
        return None, dx, dw if target is None else placeholder, db, None, None, None


def _new_call(
    kind: int, dtype: torch.dtype, setting: tuple[Casts, Recording], x: Tensor, weight: Tensor, bias: Any
) -> Call:
    """Its plan is whether the core takes the weight's codes."""
    origin, again = origin_in_product([weight], setting[0]), measures_again(weight, setting[0])
    options = ops.Options(
        kind,
        dtype,
        gradient_types(x, weight, bias),
        measures_again=again,
        column_major=is_column_major(weight),
        precast=precast_bits(origin),
    )
    return new_call(options, *setting, origin is not None)


def _check_plain(setting: tuple[Casts, Recording], x: Tensor, weight: Tensor, bias: Tensor | None) -> Call:
    return _new_call(ops.LINEAR, check_layer(x, weight, bias, 2), setting, x, weight, bias)


def run_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    recipe: Any,
    history: Tensor | None = None,
    fuses_accumulation: bool = False,
) -> Tensor:
    """`DelayedScaling` needs its `history`."""
    if type(x) not in PLAIN or type(weight) not in PLAIN:
        for is_wrapped, run_wrapped in UNWRAPPERS:
            if is_wrapped(weight) or is_wrapped(x):
                if fuses_accumulation:
                    main_grad.refuse(weight)
                return run_wrapped(x, weight, bias, lambda a, w, b: run_linear(a, w, b, recipe, history))
    if recipe._observe is not None:
        return recipe._observe(x, weight, bias, history=history)
    recording = None if history is None else (recipe.margin, recipe.amax_compute_algo == "most_recent")
    call = checked_call(_check_plain, (recipe._casts, recording), x, weight, bias)
    accumulator = main_grad.accumulator_of(weight) if fuses_accumulation and call.wanted[1] else None
    return run_layer(_Linear, call, x, weight, bias, None, history, accumulator)


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    recipe: Recipe | None = None,
    norm: NormSpec | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """`residual + F.linear(norm(x), weight, bias)` with all three products in FP8.

    The default recipe is current scaling.
    """
    recipe = resolve_stateless(recipe, DENSE_DEFAULT, "te.linear")
    if norm is None and residual is None:
        return run_linear(x, weight, bias, recipe)
    return run_sublayer(recipe, x, check_spec("norm", norm), (weight,), (bias,), residual)[0]


def _check_batched(setting: tuple[Casts, torch.dtype], x: Tensor, weight: Tensor) -> Call:
    casts, dtype = setting
    return _new_call(ops.BATCHED_LINEAR, dtype, (casts, None), x, weight, None)


def batched_linear(x: Tensor, weight: Tensor, recipe: Recipe, dtype: torch.dtype) -> Tensor:
    """[B, M, K] by [B, N, K], which the caller has checked."""
    if recipe._observe is not None:
        return recipe._observe(x, weight, None, batched_dtype=dtype)
    call = checked_call(_check_batched, (recipe._casts, dtype), x, weight)
    return run_layer(_Linear, call, x, weight, None, None, None, None)


def _check_grouped(setting: tuple[Casts, torch.dtype | None], x: Tensor, weight: Tensor, bias: Any) -> Call:
    casts, chosen_dtype = setting
    check_grouping(casts)
    check_tensor("x", x, FLOATS, axes=2)
    dtype = check_layer(x, weight, bias, 3)
    return _new_call(ops.GROUPED_LINEAR, chosen_dtype or dtype, (casts, None), x, weight, bias)


def run_grouped(
    x: Tensor,
    weight: Tensor,
    group_sizes: GroupSizes,
    bias: Tensor | None,
    recipe: Recipe,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`dtype` is the output's, in place of the usual one."""
    if recipe._observe is not None:
        return recipe._observe(x, weight, bias, sizes=group_sizes)
    call = checked_call(_check_grouped, (recipe._casts, dtype), x, weight, bias)
    sizes = sizes_beside("x", x, group_sizes, weight.shape[0])
    return run_layer(_Linear, call, x, weight, bias, sizes, None, None)


def grouped_linear(
    x: Tensor,
    weight: Tensor,
    group_sizes: GroupSizes,
    bias: Tensor | None = None,
    *,
    recipe: Recipe | None = None,
) -> Tensor:
    """Applies `weight[g]` [out, in] and `bias[g]` to the `g`th group of the rows of `x` [M, in].

    No scale is shared by two groups. Rows past the last group give zeros and influence nothing. The default
    recipe is block scaling.
    """
    recipe = resolve_stateless(recipe, GROUPED_DEFAULT, "te.grouped_linear")
    return run_grouped(x, weight, group_sizes, bias, recipe)
