"""Quantizing and dequantizing tensors of two or three axes.

E8M0 scales are uint8 here, since the 2.10 stable ABI cannot carry their dtype.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base.extension import extension
from .._base.formats import E8M0, Cast, block_count
from .registry import native_op, traceable

_quantize_native = native_op("quantize")
_dequantize_native = native_op("dequantize")


class Operand(NamedTuple):
    """One operand of a GEMM: its data, and its scales in the core's terms."""

    data: Tensor
    scale: Tensor | None = None
    rows: int = 0
    columns: int = 0
    kind: int = 0


def scale_layout(across: int, block_rows: int, block_columns: int) -> tuple[bool, int]:
    """Whether the core prefers column-major scales, and else the padded length of a row of this many."""
    column_major, multiple = extension.scale_layout(block_rows, block_columns)
    return column_major, block_count(across, multiple) * multiple


def _new_scale(data: Tensor, block_rows: int, block_columns: int, kind: int) -> Tensor:
    """Allocates scales for `data`, with the strides that the core prefers."""
    *batch, rows, columns = data.shape
    down, across = block_count(rows, block_rows), block_count(columns, block_columns)
    column_major, pitch = scale_layout(across, block_rows, block_columns)
    strides = (down * pitch, 1, down) if column_major else (down * pitch, pitch, 1)
    dtype = torch.uint8 if kind == E8M0 else torch.float32
    return data.new_empty_strided((*batch, down, across), strides[1 - len(batch) :], dtype=dtype)


@traceable(
    "(Tensor x, bool pair, ScalarType dtype, int rows, int columns, int kind)"
    " -> (Tensor, Tensor, Tensor, Tensor)"
)
def quantize(x: Tensor, pair: bool, dtype: torch.dtype, *block: int) -> tuple[Any, ...]:
    """The data and scale of Q(x), then of Q(x^T) if `pair`. Per tensor, the first scale serves both."""
    data = x.new_empty(x.shape, dtype=dtype)
    data_t = x.new_empty((*x.shape[:-2], x.shape[-1], x.shape[-2]), dtype=dtype) if pair else None
    scale_t = _new_scale(data_t, *block) if data_t is not None and any(block[:2]) else None
    results = data, _new_scale(data, *block), data_t, scale_t
    _quantize_native(x, *block, *results, None)
    return results


def quantize_into(data: Tensor, scale: Tensor, x: Tensor, cast: Cast, amax: Tensor | None) -> None:
    """With `amax`, the one scale comes from that, and the amax of x is not computed."""
    _quantize_native(x, *cast[1:], data, scale, None, None, amax)


@traceable("(ScalarType dtype, Tensor data, Tensor? scale, int rows, int columns, int kind) -> Tensor")
def dequantize(dtype: torch.dtype, data: Tensor, *scaling: Any) -> Tensor:
    out = data.new_empty(data.shape, dtype=dtype)
    _dequantize_native(data, *scaling, out)
    return out
