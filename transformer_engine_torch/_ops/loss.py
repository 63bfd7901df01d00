"""The output head and its loss; te_loss in csrc/core/plan/loss.h is their contract."""

from typing import Any

import torch
from torch import Tensor

from .._base import settings
from .registry import native_op, traceable

REDUCTIONS = ("none", "sum", "mean")  # te_reduction

_forward = native_op("loss_forward")
_backward = native_op("loss_backward")


def _new_gradient(operand: Any, is_wanted: bool, is_sum: bool) -> Tensor | None:
    """Allocates a gradient. Sums are float32, as is float16, which underflows before `GradScaler` applies."""
    if not is_wanted:
        return None
    is_wide = is_sum or operand.dtype == torch.float16
    return operand.new_empty(operand.shape, dtype=torch.float32 if is_wide else operand.dtype)


@traceable(
    "(Tensor x, Tensor weight, Tensor? bias, Tensor target, Tensor? upstream, bool[] wanted, bool in_chunks, "
    "float scale, float softcap, float smoothing, int ignore_index, int reduction, SymInt chunk_tokens, "
    "int[] options) -> (Tensor, Tensor, Tensor, Tensor)"
)
def loss_forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    upstream: Tensor | None,
    wanted: tuple[bool, ...],
    in_chunks: bool,
    *form: Any,
) -> tuple[Any, ...]:
    """The loss, and the wanted gradients of x, the weight and the bias, each in its dtype or in float32."""
    loss = x.new_empty(target.shape if REDUCTIONS[form[4]] == "none" else (), dtype=torch.float32)
    gradients = tuple(map(_new_gradient, (x, weight, bias), wanted, (False, in_chunks, in_chunks)))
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
