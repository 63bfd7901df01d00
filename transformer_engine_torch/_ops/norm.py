"""Norms and rotary embeddings apart from any product; csrc/core/norm.h and rotary.h are their contract."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .registry import native_op, traceable

NORM_KINDS = (None, "rms", "layer")  # te_norm_kind

_DENSE = torch.contiguous_format

_normalize = native_op("normalize")
_normalize_gradient = native_op("normalize_gradient")
_rotate = native_op("rotate")


def _gradients(wanted: Sequence[bool], *tensors: Any) -> tuple[Tensor | None, ...]:
    """An empty one for each wanted tensor that is given."""
    gradients = []
    for is_wanted, each in zip(wanted, tensors, strict=False):
        gradients.append(
            torch.empty_like(each, memory_format=_DENSE) if is_wanted and each is not None else None
        )
    return tuple(gradients)


@traceable(
    "(Tensor x, Tensor? residual, Tensor? gain, Tensor? shift, int kind, float epsilon, float gain_offset, "
    "ScalarType dtype, bool saves) -> (Tensor, Tensor)"
)
def normalize(
    x: Tensor,
    residual: Tensor | None,
    gain: Tensor | None,
    shift: Tensor | None,
    kind: int,
    epsilon: float,
    gain_offset: float,
    dtype: torch.dtype,
    saves: bool,
) -> tuple[Tensor, Tensor | None]:
    """The result, and the rows' moments if it `saves`."""
    out = torch.empty_like(x, dtype=dtype, memory_format=_DENSE)
    moments = x.new_empty((math.prod(x.shape[:-1]), 2), dtype=torch.float32) if saves else None
    _normalize(out, moments, x, residual, gain, shift, kind, epsilon, gain_offset)
    return out, moments


@traceable(
    "(Tensor dy, Tensor x, Tensor moments, Tensor? gain, Tensor? shift, int kind, float gain_offset, "
    "bool[] wanted) -> (Tensor, Tensor, Tensor)"
)
def normalize_gradient(
    dy: Tensor,
    x: Tensor,
    moments: Tensor,
    gain: Tensor | None,
    shift: Tensor | None,
    kind: int,
    gain_offset: float,
    wanted: tuple[bool, ...],
) -> tuple[Tensor | None, ...]:
    """The wanted ones among the gradients of x, the gain and the shift."""
    gradients = _gradients(wanted, x, gain, shift)
    _normalize_gradient(*gradients, dy, x, moments, gain, kind, gain_offset)
    return gradients


_NORMS = ", ".join(
    f"Tensor? {name}_gain, Tensor? {name}_shift, int {name}_kind, float {name}_epsilon, float {name}_offset"
    for name in "qk"
)


_TABLES = "Tensor cos, Tensor sin, bool interleaved, int channels"


def _empty_rotated(x: Tensor, channels: int) -> Tensor:
    if not channels:
        return torch.empty_like(x, memory_format=_DENSE)
    batch, tokens, width = x.shape
    return x.new_empty_strided(
        (batch, width // channels, tokens, channels), (tokens * width, channels, width, 1)
    )


@traceable(f"(Tensor q, Tensor k, {_TABLES}, {_NORMS}) -> (Tensor, Tensor)")
def rotate(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, channels: int, *norms: Any
) -> tuple[Tensor, Tensor]:
    """If `channels` is not 0, it takes [B, S, H * channels] to a transposed [B, S, H, channels]."""
    q_out, k_out = _empty_rotated(q, channels), _empty_rotated(k, channels)
    queries, keys = (q_out, None, None, q, None, *norms[:5]), (k_out, None, None, k, None, *norms[5:])
    _rotate(cos, sin, interleaved, channels, False, *queries, *keys)
    return q_out, k_out


def _gradient_operands(
    dy: Tensor | None, channels: int, wanted: Sequence[bool], gain: Tensor | None, shift: Tensor | None
) -> tuple[Tensor | None, ...]:
    """The wanted gradients of the heads, the gain and the shift, and `dy` as the operator takes it."""
    if dy is None or not channels:
        return *_gradients(wanted, dy, gain, shift), dy
    (batch, heads, tokens, _), strides = dy.shape, dy.stride()
    if strides[0] != tokens * strides[2]:
        dy = dy.transpose(1, 2).contiguous().transpose(1, 2)
    dx = dy.new_empty(batch, tokens, heads * channels) if wanted[0] else None
    affine = _gradients(wanted[1:], gain, shift) if True in wanted[1:] else (None, None)
    return dx, *affine, dy


@traceable(
    f"(Tensor? dq, Tensor? dk, Tensor? q, Tensor? k, {_TABLES}, bool[] wanted, {_NORMS}) "
    f"-> ({', '.join(['Tensor'] * 6)})"
)
def rotate_gradient(
    dq: Tensor | None,
    dk: Tensor | None,
    q: Tensor | None,
    k: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool,
    channels: int,
    wanted: tuple[bool, ...],
    *norms: Any,
) -> tuple[Tensor | None, ...]:
    """The wanted ones among the gradients of q, its gain and its shift, and then of k and its own.

    q and k themselves are given only if they have a norm.
    """
    queries = _gradient_operands(dq, channels, wanted[:3], *norms[:2])
    keys = _gradient_operands(dk, channels, wanted[3:], *norms[5:7])
    _rotate(cos, sin, interleaved, channels, True, *queries, q, *norms[:5], *keys, k, *norms[5:])
    return queries[:3] + keys[:3]
