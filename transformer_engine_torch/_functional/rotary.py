"""Rotary embedding of queries and keys in one pass, with their norms."""

import math
from typing import Any

import torch
from torch import Tensor

from .._base.checks import FLOATS, check_same_device, check_shape, check_tensor, shape_text
from .._base.pipelines import SUMMING_SCHEDULES
from .._base.transforms import refuse_double_backward
from .._ops import norm as ops
from .layer_call import Call, checked_call, gradient_types, run_layer
from .norm import NO_NORM, Norm, NormSpec, check_affine, check_spec


class _Rotary(torch.autograd.Function):
    """Saves q or k only to differentiate its norm."""

    @staticmethod
    def forward(
        ctx: Any,
        call: Call,
        q: Tensor,
        k: Tensor,
        cos: Tensor,
        sin: Tensor,
        layout: tuple[bool, int],
        q_gain: Tensor | None,
        q_shift: Tensor | None,
        q_numbers: tuple[Any, ...],
        k_gain: Tensor | None,
        k_shift: Tensor | None,
        k_numbers: tuple[Any, ...],
    ) -> tuple[Tensor, Tensor]:
        outputs = ops.rotate(
            q, k, cos, sin, *layout, q_gain, q_shift, *q_numbers, k_gain, k_shift, *k_numbers
        )
        wants_q, wants_k = True in call.wanted[:3], True in call.wanted[3:]
        if wants_q or wants_k:
            inputs = q if wants_q and q_numbers[0] else None, k if wants_k and k_numbers[0] else None
            ctx.save_for_backward(*inputs, cos, sin, q_gain, q_shift, k_gain, k_shift)
            ctx.others = layout, call.wanted, q_numbers, k_numbers
        if wants_q != wants_k:
            ctx.mark_non_differentiable(outputs[1] if wants_q else outputs[0])
        return outputs

    @staticmethod
    def backward(ctx: Any, dq: Tensor, dk: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        saved = ctx.saved_tensors
        layout, wanted, q_numbers, k_numbers = ctx.others
        given = dq if True in wanted[:3] else None, dk if True in wanted[3:] else None
        norms = *saved[4:6], *q_numbers, *saved[6:], *k_numbers
        of = ops.rotate_gradient(*given, *saved[:4], *layout, wanted, *norms)
        return None, of[0], of[3], None, None, None, of[1], of[2], None, of[4], of[5], None


def _check_tables(q: Tensor, cos: Tensor, sin: Tensor) -> None:
    for name, table in (("cos", cos), ("sin", sin)):
        check_tensor(name, table, FLOATS)
        if table.requires_grad and torch.is_grad_enabled():
            raise ValueError(f"{name} requires a gradient, which te.rotary does not compute; detach it")
    check_shape("sin", sin, cos.shape)
    leading = list(zip(cos.shape[-2::-1], q.shape[-3::-1], strict=False))
    if not 2 <= cos.dim() < q.dim() or any(own != wanted and own != 1 for own, wanted in leading):
        raise ValueError(
            f"cos has shape {shape_text(cos.shape)} and q {shape_text(q.shape)}; they must be [..., S, R] "
            "and [..., S, heads, D], with leading axes that broadcast to those of q"
        )
    if cos.shape[-1] % 2 or cos.shape[-1] > q.shape[-1]:
        raise ValueError(
            f"cos has {int(cos.shape[-1])} channels; they must be even, and at most the "
            f"{int(q.shape[-1])} of q"
        )


def _repeats_over_tokens(q: Tensor, cos: Tensor) -> bool:
    """Whether the tokens go through the table's rows in order, as the operator reads it."""
    if cos.dim() > 3 or cos.shape[-2] != q.shape[-3]:
        return False
    return cos.dim() == 2 or bool(cos.shape[0] == 1) or bool(cos.shape[0] == q.shape[-4])


def _check(
    layout: tuple[object, int], q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *affine: Tensor | None
) -> Call:
    interleaved, channels = layout
    if channels:
        q, k = [each.unflatten(-1, (each.shape[-1] // channels, channels)) for each in (q, k)]
    if not isinstance(interleaved, bool):
        raise TypeError(f"interleaved is {interleaved!r}; it must be True or False")
    for name, heads in (("q", q), ("k", k)):
        check_tensor(name, heads, FLOATS)
        if heads.dim() < 3:
            raise ValueError(f"{name} has shape {shape_text(heads.shape)}; it must be [..., S, heads, D]")
    check_shape("k", k, (*q.shape[:-2], k.shape[-2], q.shape[-1]))
    _check_tables(q, cos, sin)
    check_same_device("q", q, k=k, cos=cos, sin=sin)
    check_affine("q_norm", "q", q, affine[0], affine[1])
    check_affine("k_norm", "k", k, affine[2], affine[3])
    wanted = tuple([each is not None for each in gradient_types(q, *affine[:2], k, *affine[2:])])
    return Call((), wanted, _repeats_over_tokens(q, cos))


def run_rotary(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    q_norm: Norm,
    k_norm: Norm,
    interleaved: bool,
    channels: int = 0,
) -> tuple[Tensor, Tensor]:
    """With `channels`, it takes projections [B, S, H * channels] to heads [B, H, S, channels].

    That saves the host four views each way. The tables must then be [S, R], [1, S, R] or [B, S, R].
    """
    layout = interleaved, channels
    call = checked_call(_check, layout, q, k, cos, sin, q_norm[0], q_norm[1], k_norm[0], k_norm[1])
    if hasattr(*SUMMING_SCHEDULES) and True in call.wanted[3:] and True in call.wanted[1:3] + call.wanted[4:]:
        no_heads = q.detach().narrow(-1 if channels else -2, 0, 0)
        q = run_rotary(q, no_heads, cos, sin, q_norm, NO_NORM, *layout)[0]
        return q, run_rotary(k, no_heads, cos, sin, k_norm, NO_NORM, *layout)[0]
    if not call.plan:
        shape = math.prod(q.shape[:-3]), q.shape[-3], cos.shape[-1]
        cos, sin = [each.expand(*q.shape[:-2], -1).reshape(shape) for each in (cos, sin)]
    norms = q_norm[0], q_norm[1], q_norm[2:], k_norm[0], k_norm[1], k_norm[2:]
    return run_layer(_Rotary, call, q, k, cos, sin, layout, *norms)


def rotary(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    q_norm: NormSpec | None = None,
    k_norm: NormSpec | None = None,
    interleaved: bool = False,
) -> tuple[Tensor, Tensor]:
    """Rotates `q` [..., S, Hq, D] and `k` [..., S, Hk, D] by `cos` and `sin` [..., S, R], after their norms.

    The first R channels become `x * cos + rotate(x) * sin`, where `rotate` takes each pair `(a, b)` to
    `(-b, a)`. Pairs are `(i, i + R/2)`, or `(2i, 2i + 1)` if `interleaved`. The results are contiguous, and
    keep their dtypes.
    """
    return run_rotary(q, k, cos, sin, check_spec("q_norm", q_norm), check_spec("k_norm", k_norm), interleaved)
