"""The output head and its loss; te_loss in csrc/core/plan/loss.h is their contract."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._base import settings
from .._base.formats import block_count
from .registry import native_op, traceable

REDUCTIONS = ("none", "sum", "mean")  # te_reduction
_ROW_ALIGNMENT = 16

_forward = native_op("loss_forward")
_backward = native_op("loss_backward")
_wgrad = native_op("loss_backward_wgrad")
_embedding_backward = native_op("embedding_backward")


def _new_gradient(operand: Any, is_wanted: bool, is_sum: bool) -> Tensor | None:
    """Allocates a gradient. Sums are float32, as is float16, which underflows before `GradScaler` applies."""
    if not is_wanted:
        return None
    is_wide = is_sum or operand.dtype == torch.float16
    return operand.new_empty(operand.shape, dtype=torch.float32 if is_wide else operand.dtype)


def _new_wgrad_operands(weight: Tensor, tokens: int) -> list[Tensor]:
    """The data and the scale of each operand in te_wgrad_operands."""
    depth, operands = block_count(tokens, _ROW_ALIGNMENT) * _ROW_ALIGNMENT, []
    for rows, dtype in zip(weight.shape, (torch.float8_e5m2, torch.float8_e4m3fn), strict=True):
        operands += [weight.new_empty(rows, depth, dtype=dtype), weight.new_empty(1, 1, dtype=torch.float32)]
    return operands


@traceable(
    "(Tensor x, Tensor weight, Tensor? bias, Tensor target, Tensor? upstream, bool[] wanted, bool in_chunks, "
    "bool defers, float scale, float softcap, float smoothing, int ignore_index, int reduction, "
    "SymInt chunk_tokens, int[] options) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)"
)
def loss_forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    upstream: Tensor | None,
    wanted: tuple[bool, ...],
    in_chunks: bool,
    defers: bool,
    *form: Any,
) -> tuple[Any, ...]:
    """The loss, and the wanted gradients of x, the weight and the bias, each in its dtype or in float32.

    If it `defers`, the last four results are operands that `loss_backward_wgrad` takes.
    """
    loss = x.new_empty(target.shape if REDUCTIONS[form[4]] == "none" else (), dtype=torch.float32)
    gradients = [
        _new_gradient(x, wanted[0], False),
        _new_gradient(weight, wanted[1] and not defers, in_chunks),
        _new_gradient(bias, wanted[2], in_chunks),
        *(_new_wgrad_operands(weight, target.numel()) if defers else [None] * 4),
    ]
    tensors = x, weight, bias, target.reshape(-1), None if upstream is None else upstream.reshape(-1)
    _forward(loss.view(-1), *gradients, *tensors, *form, settings.fast_forward, settings.engine)
    return loss, *gradients


@traceable("(Tensor gradient, Tensor? upstream, ScalarType dtype, bool may_overwrite) -> Tensor")
def loss_backward(
    gradient: Tensor, upstream: Tensor | None, dtype: torch.dtype, may_overwrite: bool
) -> Tensor:
    """One of those gradients times `upstream`, in `dtype`. Traced code never lets it overwrite."""
    in_place = may_overwrite and gradient.dtype == dtype and gradient.is_contiguous()
    out = gradient if in_place else gradient.new_empty(gradient.shape, dtype=dtype)
    _backward(out, gradient, None if upstream is None else upstream.reshape(-1))
    return out


def add_gradient(total: Tensor, gradient: Tensor, upstream: Tensor | None) -> None:
    """Adds `gradient` times `upstream` to `total`. Only eager code may call this."""
    _backward(total, gradient, None if upstream is None else upstream.reshape(-1), True)


@traceable("(Tensor[] operands, Tensor upstream, ScalarType dtype) -> Tensor")
def loss_backward_wgrad(operands: Sequence[Tensor], upstream: Tensor, dtype: torch.dtype) -> Tensor:
    """The GEMM that `loss_forward` deferred, times `upstream`. Its FLOPs count as those of `loss_forward`."""
    dz_t, _, x_t, _ = operands
    dw = dz_t.new_empty(dz_t.shape[0], x_t.shape[0], dtype=dtype)
    _wgrad(dw, *operands, upstream.reshape(-1), False, settings.engine)
    return dw


def add_wgrad(total: Tensor, operands: Sequence[Tensor], upstream: Tensor) -> None:
    """Adds that to `total`. Only eager code may call this."""
    _wgrad(total, *operands, upstream.reshape(-1), True, settings.engine)


def add_embedding_gradient(total: Tensor, dy: Tensor, ids: Tensor, padding: int) -> None:
    """Adds each token's row of `dy` to its id's row of `total`. Only eager code may call this."""
    _embedding_backward(total, dy, *ids.flatten().int().sort(stable=True), padding)
