"""The linear layer under any recipe: plain, batched or grouped."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._base.checks import FLOATS, PLAIN, check_tensor
from .._base.layer_checks import check_layer
from .._base.torch_internals import is_traced
from .._ops import layers as ops
from .._ops.group_sizes import GroupSizes, sizes_beside
from ..recipe import Recipe
from . import main_grad, shared_input
from .layer_call import Call, checked_call, gradient_types, is_small, refuse_double_backward, run_layer
from .recipes import DENSE_DEFAULT, GROUPED_DEFAULT, resolve_stateless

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
        weight: Tensor,
        bias: Tensor | None,
        group_sizes: Tensor | None,
        history: Tensor | None,
        accumulator: Tensor | None,
        slot: shared_input.Slot | None,
    ) -> Tensor:
        sharing = (None, ops.SHARES_NOTHING) if slot is None else slot.sharing()
        y, records, x_t, rows = ops.linear_forward(
            x, weight, bias, group_sizes, history, *sharing, call.options
        )
        if slot is not None:
            x_t = slot.exchange(rows, x_t)
        if True in call.wanted:
            ctx.save_for_backward(
                weight if call.wanted[0] else None, records, x_t if call.wanted[1] else None
            )
            shape = weight.shape
            ctx.others = history, accumulator, shape[0] if len(shape) == 3 else 1, shape[-1], call.options
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        others = ctx.others
        backward = ops.LINEAR_BACKWARDS[others[0] is not None, others[1] is not None]
        return None, *backward(dy, *ctx.saved_tensors, *others), None, None, None, None


def _options(kind: int, dtype: torch.dtype, x: Tensor, weight: Tensor, bias: Tensor | None) -> ops.Options:
    """A column-major weight gets its gradient in the same layout, or autograd would copy it."""
    column_major = bool(weight.stride(-2) == 1 and weight.stride(-1) != 1)
    return ops.Options(kind, dtype, gradient_types(x, weight, bias), is_small(weight), 0, column_major)


def _check_plain(
    recording: tuple[int, bool] | None, x: Tensor, weight: Tensor, bias: Tensor | None
) -> ops.Options:
    options = _options(ops.LINEAR, check_layer(x, weight, bias, 2), x, weight, bias)
    return options if recording is None else ops.Options(*options[:6], True, *recording)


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
    recording = None if history is None else (recipe.margin, recipe.amax_compute_algo == "most_recent")
    call = checked_call(_check_plain, recipe, recording, x, weight, bias)
    accumulator = None
    if fuses_accumulation and call.wanted[1]:
        weight, accumulator = main_grad.prepare(weight)
    slot = None if history is not None or is_traced() else shared_input.slot_for(x, recipe, call.wanted[1])
    return run_layer(_Linear, call, x, weight, bias, None, history, accumulator, slot)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, recipe: Recipe | None = None) -> Tensor:
    """`torch.nn.functional.linear` with all three products in FP8. The default recipe is current scaling."""
    return run_linear(x, weight, bias, resolve_stateless(recipe, DENSE_DEFAULT, "te.linear"))


def _check_batched(dtype: torch.dtype, x: Tensor, weight: Tensor) -> ops.Options:
    return _options(ops.BATCHED_LINEAR, dtype, x, weight, None)


def batched_linear(x: Tensor, weight: Tensor, recipe: Recipe, dtype: torch.dtype) -> Tensor:
    """[B, M, K] by [B, N, K], which the caller has checked."""
    call = checked_call(_check_batched, recipe, dtype, x, weight)
    return run_layer(_Linear, call, x, weight, None, None, None, None, None)


def _check_grouped(_: None, x: Tensor, weight: Tensor, bias: Tensor | None) -> ops.Options:
    check_tensor("x", x, FLOATS, axes=2)
    return _options(ops.GROUPED_LINEAR, check_layer(x, weight, bias, 3), x, weight, bias)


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
    call = checked_call(_check_grouped, recipe, None, x, weight, bias)
    sizes = sizes_beside("x", x, group_sizes, weight.shape[0])
    return run_layer(_Linear, call, x, weight, bias, sizes, None, None, None)
