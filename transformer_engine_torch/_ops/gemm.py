"""GEMMs: `a @ b.T` on matrices or batches of them."""

from typing import Any

import torch
from torch import Tensor

from .._base import settings
from .quantize import Operand
from .registry import native_op, traceable

_gemm_native = native_op("gemm")

_DENSE, _GROUPED_ROWS, _GROUPED_DEPTH = range(3)  # te_grouping

_OPERAND = "Tensor {0}, Tensor? {0}_scale, int {0}_rows, int {0}_columns, int {0}_kind"


@traceable(
    "(ScalarType dtype, bool fast, Tensor? bias, Tensor? group_sizes, "
    f"{_OPERAND.format('a')}, {_OPERAND.format('b')}) -> Tensor"
)
def gemm(dtype: torch.dtype, fast: bool, bias: Tensor | None, sizes: Tensor | None, *operands: Any) -> Tensor:
    """With `sizes`, a `b` of three axes groups the rows of `a`, and one of two axes groups K."""
    a, b = operands[0], operands[5]
    grouping = _DENSE if sizes is None else _GROUPED_ROWS if b.dim() == 3 else _GROUPED_DEPTH
    batch = sizes.shape if sizes is not None and grouping == _GROUPED_DEPTH else ()
    out = a.new_empty((*batch, *a.shape[:-1], b.shape[-2]), dtype=dtype)
    _gemm_native(out, *operands, bias, fast, False, settings.engine, sizes, grouping)
    return out


def gemm_into(out: Tensor, a: Operand, b: Operand, fast: bool, accumulate: bool, bias: Tensor | None) -> None:
    _gemm_native(out, *a, *b, bias, fast, accumulate, settings.engine, None, _DENSE)


@traceable(
    "(Tensor start, bool fast, bool accumulate, Tensor? bias, "
    f"{_OPERAND.format('a')}, {_OPERAND.format('b')}) -> Tensor"
)
def gemm_onto(start: Tensor, fast: bool, accumulate: bool, bias: Tensor | None, *operands: Any) -> Tensor:
    """`gemm_into` a copy of `start`."""
    out = start.clone(memory_format=torch.contiguous_format)
    _gemm_native(out, *operands, bias, fast, accumulate, settings.engine, None, _DENSE)
    return out
