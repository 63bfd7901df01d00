"""Formats, as users write them and as the operators take them."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from .checks import FP8, check_count, check_dtype

SCALE_KINDS = ("fp32", "pow2", "e8m0")  # In the order of te_scale_kind.
E8M0 = SCALE_KINDS.index("e8m0")


@dataclass(frozen=True)
class Format:
    """An FP8 element type, the block that shares a scale (`None` is a whole axis), and the kind of scale."""

    dtype: torch.dtype = torch.float8_e4m3fn
    block: tuple[int | None, int | None] = (None, None)
    scale: str = "fp32"

    def __post_init__(self) -> None:
        check_dtype("dtype", self.dtype, FP8)
        if not isinstance(self.block, (tuple, list)):
            raise TypeError(f"block is {self.block!r}; it must be a pair of integers or None")
        if len(self.block) != 2:
            raise ValueError(f"block is {self.block!r}; it must have two sides")
        sides = [None if side is None else check_count("a side of block", side, 1) for side in self.block]
        object.__setattr__(self, "block", tuple(sides))
        if self.scale not in SCALE_KINDS:
            raise ValueError(f"scale is {self.scale!r}; it must be one of {SCALE_KINDS}")


class Cast(NamedTuple):
    """A format in the core's terms: 0 is a whole axis, and `kind` indexes SCALE_KINDS."""

    dtype: torch.dtype | None  # None is high precision.
    rows: int
    columns: int
    kind: int


HIGH_PRECISION = Cast(None, 0, 0, 0)


def cast_of(format: Format) -> Cast:
    return Cast(format.dtype, format.block[0] or 0, format.block[1] or 0, SCALE_KINDS.index(format.scale))


def block_count(extent: int, side: int) -> int:
    return (extent + side - 1) // side if side else 1


_GROUPED_BLOCKS = ((0, 0), (1, 0), (1, 128), (1, 32))


def grouping_skip_reason(casts: tuple[Cast, ...]) -> str:
    """Why a grouped layer cannot take these casts, or "". The weight's may be any."""
    for cast in (casts[0], casts[2], *casts[4:]):
        # Not `in`: for symbolic sides, torch 2.16 takes minutes to put that into a guard's normal form.
        for rows, columns in _GROUPED_BLOCKS:
            if cast.rows == rows and cast.columns == columns:
                break
        else:
            return (
                f"recipe has the block {(cast.rows or None, cast.columns or None)} for an input or a "
                "gradient; grouped layers need (None, None), (1, None), (1, 128) or (1, 32) there"
            )
    return ""
