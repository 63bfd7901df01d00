"""Comparing a GEMM with its exact value, and counting the elements that its operands lose."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from .._base.formats import SCALE_KINDS, Cast, Format
from .._functional.quantize import quantize

_CHUNK_ELEMENTS = 1 << 24


class Operand(NamedTuple):
    """A matrix whose last axis is contracted, and how the GEMM quantizes it."""

    values: Tensor
    cast: Cast
    amax: float = 0.0  # From a history; 0 if it is measured.


@dataclass
class Share:
    """Two sums, to which several calls and experts add."""

    part: float = 0.0
    whole: float = 0.0

    def __float__(self) -> float:
        if self.whole == 0 and not math.isnan(self.part):
            return math.inf if self.part else 0.0
        return self.part / self.whole if self.whole else math.nan


def largest(values: Iterable[float]) -> float | None:
    """NaN if any is NaN, and None if there are none."""
    return max(values, key=lambda value: (math.isnan(value), value), default=None)


def _add_error(squares: Share, result: Tensor, a: Tensor, b: Tensor) -> None:
    """In float64, which neither autocast nor TF32 lowers, and in which no float32's square underflows."""
    rows, b_t = max(_CHUNK_ELEMENTS // max(*b.shape, 1), 1), b.double().mT
    for some, their_result in zip(a.split(rows), result.split(rows), strict=True):
        exact = some.double() @ b_t
        squares.part += (their_result.double() - exact).square().sum().item()
        squares.whole += exact.square().sum().item()


def _quantized(operand: Operand, dtype: torch.dtype) -> Tensor:
    values, (_, rows, columns, kind), amax = operand
    if not amax:
        return quantize(values, Format(dtype, (rows or None, columns or None), SCALE_KINDS[kind])).data
    limit = torch.finfo(dtype).max
    return (values.float() * min(limit / amax, 2.0**126)).clamp(-limit, limit).to(dtype)


def _add_underflow(counts: Share, operand: Operand) -> None:
    """Where an operand is not finite its data is unspecified; the GEMM's error shows that as NaN."""
    if operand.cast.dtype is not None and operand.values.isfinite().all():
        is_zero = (_quantized(operand, operand.cast.dtype).view(torch.uint8) & 0x7F) == 0
        counts.part += (is_zero & (operand.values != 0)).count_nonzero().item()
        counts.whole += operand.values.count_nonzero().item()


@dataclass
class Tally:
    """One of the three GEMMs of one weight, over all of its calls."""

    squares: Share = field(default_factory=Share)
    lost: tuple[Share, Share] = field(default_factory=lambda: (Share(), Share()))

    @property
    def error(self) -> float:
        return math.sqrt(float(self.squares))

    @property
    def underflow(self) -> float:
        return max(map(float, self.lost))

    def add(self, result: Tensor, a: Operand, b: Operand) -> None:
        """`result` is what the layer made of `a @ b.T`."""
        _add_error(self.squares, result, a.values, b.values)
        for counts, operand in zip(self.lost, (a, b), strict=True):
            _add_underflow(counts, operand)
