"""Norms and rotary embeddings apart from any product; csrc/core/norm.h and rotary.h are their contract."""

import math
from typing import Any

import torch
from torch import Tensor

from .registry import native_op, traceable

NORM_KINDS = (None, "rms", "layer")  # te_norm_kind

_DENSE = torch.contiguous_format

_normalize = native_op("normalize")
_normalize_gradient = native_op("normalize_gradient")
_rotate = native_op("rotate")


def _gradients(wanted: tuple[bool, ...], *tensors: Any) -> tuple[Tensor | None, ...]:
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


@traceable(f"(Tensor q, Tensor k, Tensor cos, Tensor sin, bool interleaved, {_NORMS}) -> (Tensor, Tensor)")
def rotate(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, *norms: Any
) -> tuple[Tensor, Tensor]:
    q_out, k_out = torch.empty_like(q, memory_format=_DENSE), torch.empty_like(k, memory_format=_DENSE)
    queries, keys = (q_out, None, None, q, None, *norms[:5]), (k_out, None, None, k, None, *norms[5:])
    _rotate(cos, sin, interleaved, False, *queries, *keys)
    return q_out, k_out


@traceable(
    "(Tensor? dq, Tensor? dk, Tensor? q, Tensor? k, Tensor cos, Tensor sin, bool interleaved, bool[] wanted, "
    f"{_NORMS}) -> ({', '.join(['Tensor'] * 6)})"
)
def rotate_gradient(
    dq: Tensor | None,
    dk: Tensor | None,
    q: Tensor | None,
    k: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool,
    wanted: tuple[bool, ...],
    *norms: Any,
) -> tuple[Tensor | None, ...]:
    """The wanted ones among the gradients of q, its gain and its shift, and then of k and its own.

    q and k themselves are given only if they have a norm.
    """
    of = _gradients(wanted, dq, *norms[:2], dk, *norms[5:7])
    _rotate(cos, sin, interleaved, True, *of[:3], dq, q, *norms[:5], *of[3:], dk, k, *norms[5:])
    return of
