"""Raw product operators: `a @ b.T` on matrices or batches of them. They neither check nor differentiate."""

from typing import Any

import torch
from torch import Tensor

from . import _settings
from ._group_plan import Groups
from ._native import native_op, traceable
from ._quantize_ops import Operand

_gemm_native = native_op("gemm")

_DENSE, _GROUPED_ROWS, _GROUPED_DEPTH = range(3)  # te_grouping

_OPERAND = "Tensor {0}, Tensor? {0}_scale, int {0}_rows, int {0}_columns, int {0}_kind"


@traceable(
    "(ScalarType dtype, Tensor? bias, bool fast, Tensor? plan, int groups, int grouping, "
    f"{_OPERAND.format('a')}, {_OPERAND.format('b')}) -> Tensor"
)
def _gemm(
    dtype: torch.dtype,
    bias: Tensor | None,
    fast: bool,
    plan: Tensor | None,
    groups: int,
    grouping: int,
    *operands: Any,
) -> Tensor:
    a, b = operands[0], operands[5]
    batch = (groups,) if grouping == _GROUPED_DEPTH else ()
    out = a.new_empty((*batch, *a.shape[:-1], b.shape[-2]), dtype=dtype)
    _gemm_native(out, *operands, bias, fast, False, _settings.engine, plan, grouping)
    return out


def gemm(
    a: Operand,
    b: Operand,
    dtype: torch.dtype,
    fast: bool,
    bias: Tensor | None = None,
    groups: Groups | None = None,
) -> Tensor:
    """With groups, a `b` of three axes groups the rows of `a`, and one of two axes groups the depth."""
    if groups is None:
        return _gemm(dtype, bias, fast, None, 0, _DENSE, *a, *b)
    return _gemm(dtype, bias, fast, *groups, _GROUPED_ROWS if b.data.dim() == 3 else _GROUPED_DEPTH, *a, *b)


def gemm_into(
    out: Tensor, a: Operand, b: Operand, fast: bool, accumulate: bool, bias: Tensor | None = None
) -> None:
    _gemm_native(out, *a, *b, bias, fast, accumulate, _settings.engine, None, _DENSE)
