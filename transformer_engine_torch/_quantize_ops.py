"""Raw quantize operators: they allocate and call the core, and neither check nor differentiate.

Tensors have two or three axes. E8M0 scales are uint8 here, since the 2.10 stable ABI cannot carry their
dtype.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._formats import E8M0, TILE, Cast, block_count
from ._group_plan import Groups, padded_rows
from ._native import native_op, traceable

_quantize_native = native_op("quantize")
_quantize_fused_native = native_op("quantize_fused")
_dequantize_native = native_op("dequantize")
record_amax = native_op("record_amax")

ACTIVATIONS = ("silu", "gelu_tanh")  # In the order of te_activation.

Layout = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]  # Sizes, strides, dtype.


class Operand(NamedTuple):
    """One side of a product: data, and its scales in the core's terms."""

    data: Tensor
    scale: Tensor | None = None
    rows: int = 0
    columns: int = 0
    kind: int = 0


class Casted(NamedTuple):
    """What one pass over a matrix gives. Whatever was not asked for is None."""

    rows: Operand  # Q(x)
    columns: Operand  # Q(x^T)
    sums: Tensor  # Of x's columns.
    extra: Tensor  # The amax record, or a gate's row weight gradient.


class Gate(NamedTuple):
    """See te_gate."""

    up: Tensor
    activation: int
    gradient: Tensor | None = None
    row_weight: Tensor | None = None
    joined: bool = False


def operand_of(data: Tensor, scale: Tensor, cast: Cast) -> Operand:
    return Operand(data, scale, cast.rows, cast.columns, cast.kind)


def padded(columns: int) -> int:
    """Padding rows to 16 bytes with zeros lets a product of any depth run without another copy."""
    return (columns + 15) // 16 * 16


def scale_layout(batch: tuple[int, ...], rows: int, columns: int, block: tuple[int, int, int]) -> Layout:
    """128-deep blocks get the strides that cuBLASLt reads."""
    down, across = block_count(rows, block[0]), block_count(columns, block[1])
    pitch = (across + 3) // 4 * 4 if block[:2] == (TILE, TILE) else across
    strides = (down * pitch, 1, down) if block[:2] == (1, TILE) else (down * pitch, pitch, 1)
    return (
        (*batch, down, across),
        strides[1 - len(batch) :],
        torch.uint8 if block[2] == E8M0 else torch.float32,
    )


def _new_data(
    x: Tensor, batch: tuple[int, ...], rows: int, columns: int, dtype: torch.dtype, pads: bool
) -> Tensor:
    return x.new_empty((*batch, rows, padded(columns) if pads else columns), dtype=dtype)


def _new_scale(
    x: Tensor, batch: tuple[int, ...], rows: int, columns: int, block: tuple[int, int, int]
) -> Tensor:
    sizes, strides, dtype = scale_layout(batch, rows, columns, block)
    return x.new_empty_strided(sizes, strides, dtype=dtype)


def _casted(results: tuple[Any, ...], cast: Cast) -> Casted:
    data, scale, data_t, scale_t, sums, extra = results
    rows = None if data is None else operand_of(data, scale, cast)
    columns = None if data_t is None else operand_of(data_t, scale if scale_t is None else scale_t, cast)
    return Casted(rows, columns, sums, extra)  # type: ignore[arg-type]


_COMMON = (
    "Tensor x, ScalarType dtype, int block_rows, int block_columns, int kind, bool wants_rows, "
    "bool wants_columns, ScalarType? sums_dtype"
)
_RESULTS = "(Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)"


@traceable(
    f"({_COMMON}, bool pads, bool keeps_amax, Tensor? amax, bool trusts_amax, Tensor? after) -> {_RESULTS}"
)
def _quantize(
    x: Tensor,
    dtype: torch.dtype,
    block_rows: int,
    block_columns: int,
    kind: int,
    wants_rows: bool,
    wants_columns: bool,
    sums_dtype: torch.dtype | None,
    pads: bool,
    keeps_amax: bool,
    amax: Tensor | None,
    trusts_amax: bool,
    after: Tensor | None,
) -> tuple[Any, ...]:
    shape = tuple(x.shape)
    batch, rows, columns = shape[:-2], shape[-2], shape[-1]
    block = (block_rows, block_columns, kind)
    data = scale = data_t = scale_t = None
    if wants_rows:
        data = _new_data(x, batch, rows, columns, dtype, pads)
        scale = _new_scale(x, batch, rows, columns, block)
    if wants_columns:
        data_t = _new_data(x, batch, columns, rows, dtype, pads)
        if not wants_rows or block_rows or block_columns:  # Otherwise one scale serves both.
            scale_t = _new_scale(x, batch, columns, rows, block)
    sums = None if sums_dtype is None else x.new_empty((*batch, columns), dtype=sums_dtype)
    record = x.new_empty((*batch, 2), dtype=torch.float32) if keeps_amax else None
    _quantize_native(x, *block, data, scale, data_t, scale_t, sums, record, amax, trusts_amax)
    return data, scale, data_t, scale_t, sums, record


def quantize(
    x: Tensor,
    cast: Cast,
    rows: bool,
    columns: bool,
    *,
    sums_dtype: torch.dtype | None = None,
    pads: bool = True,
    keeps_amax: bool = False,
    amax: Tensor | None = None,
    trusts_amax: bool = False,
    after: Tensor | None = None,
) -> Casted:
    """See te_quantize_args. A compiler cannot move the call ahead of whatever computes `after`."""
    return _casted(
        _quantize(x, *cast, rows, columns, sums_dtype, pads, keeps_amax, amax, trusts_amax, after), cast
    )


@traceable(
    f"({_COMMON}, Tensor? plan, int groups, Tensor? gather, Tensor? up, int activation, Tensor? gradient, "
    f"Tensor? row_weight, bool joined, Tensor? after) -> {_RESULTS}"
)
def _quantize_fused(
    x: Tensor,
    dtype: torch.dtype,
    block_rows: int,
    block_columns: int,
    kind: int,
    wants_rows: bool,
    wants_columns: bool,
    sums_dtype: torch.dtype | None,
    plan: Tensor | None,
    groups: int,
    gather: Tensor | None,
    up: Tensor | None,
    activation: int,
    gradient: Tensor | None,
    row_weight: Tensor | None,
    joined: bool,
    after: Tensor | None,
) -> tuple[Any, ...]:
    batch = (2,) if gradient is not None and not joined else ()
    owners = batch if plan is None else (groups,)
    rows = x.shape[0] if gather is None else gather.shape[0]
    columns = x.shape[1] * (2 if joined else 1)
    depth = rows if plan is None else padded_rows(plan, groups)
    block = (block_rows, block_columns, kind)
    data = scale = data_t = scale_t = None
    if wants_rows:
        data = _new_data(x, batch, rows, columns, dtype, True)
        scale = _new_scale(x, batch if block_rows else owners, rows, columns, block)
    if wants_columns:
        data_t = _new_data(x, batch, columns, depth, dtype, True)
        scale_t = _new_scale(x, batch if block_columns else owners, columns, depth, block)
    sums = None if sums_dtype is None else x.new_empty((*owners, columns), dtype=sums_dtype)
    weight_gradient = None if gradient is None or row_weight is None else row_weight.new_empty((rows,))
    outputs = (data, scale, data_t, scale_t, sums, weight_gradient)
    _quantize_fused_native(
        x, *block, *outputs, plan, groups, gather, up, gradient, row_weight, activation, joined
    )
    return outputs


def quantize_fused(
    x: Tensor,
    cast: Cast,
    rows: bool,
    columns: bool,
    *,
    sums_dtype: torch.dtype | None = None,
    groups: Groups | None = None,
    gather: Tensor | None = None,
    gate: Gate | None = None,
    after: Tensor | None = None,
) -> Casted:
    """Quantizes one matrix in groups, through a gather or through a gate."""
    plan, number = (None, 0) if groups is None else groups
    fusions: tuple[Any, ...] = (plan, number, gather, *(gate or (None, 0, None, None, False)), after)
    return _casted(_quantize_fused(x, *cast, rows, columns, sums_dtype, *fusions), cast)


@traceable("(Tensor data, Tensor? scale, int rows, int columns, int kind, ScalarType dtype) -> Tensor")
def _dequantize(
    data: Tensor, scale: Tensor | None, rows: int, columns: int, kind: int, dtype: torch.dtype
) -> Tensor:
    out = data.new_empty(data.shape, dtype=dtype)
    _dequantize_native(data, scale, rows, columns, kind, out)
    return out


def dequantize(operand: Operand, dtype: torch.dtype) -> Tensor:
    return _dequantize(*operand, dtype)
