"""Recipes: the format of each operand of a layer. A recipe lives on a layer or is passed to a call."""

from dataclasses import dataclass
from typing import ClassVar

import torch

from ._checks import check_count
from ._formats import Cast, Format, cast_of

__all__ = [
    "DelayedScaling",
    "Float8BlockScaling",
    "Float8CurrentScaling",
    "Float8RowScaling",
    "MXFP8BlockScaling",
    "Recipe",
]


class Recipe:
    """The base of the five recipes, for annotations and `isinstance`."""

    _input: ClassVar[Cast]
    _weight: ClassVar[Cast]
    _gradient: ClassVar[Cast]


@dataclass(frozen=True)
class Float8CurrentScaling(Recipe):
    """One scale per tensor, from its own largest magnitude. Gradients are E5M2."""

    _input = _weight = cast_of(Format())
    _gradient = cast_of(Format(torch.float8_e5m2))


@dataclass(frozen=True)
class DelayedScaling(Recipe):
    """One scale per tensor, from earlier steps, which saves a pass: `FMAX / amax / 2**margin`.

    `amax` is the `"max"` or the `"most_recent"` of the last `amax_history_len` steps.
    """

    margin: int = 0
    amax_history_len: int = 1024
    amax_compute_algo: str = "max"

    _input = _weight = Float8CurrentScaling._input
    _gradient = Float8CurrentScaling._gradient

    def __post_init__(self) -> None:
        for name, lowest, highest in (("margin", 0, 126), ("amax_history_len", 1, 2**24)):
            object.__setattr__(self, name, check_count(name, getattr(self, name), lowest, highest))
        if self.amax_compute_algo not in ("max", "most_recent"):
            raise ValueError(
                f"amax_compute_algo is {self.amax_compute_algo!r}; it must be 'max' or 'most_recent'"
            )


@dataclass(frozen=True)
class Float8RowScaling(Recipe):
    """A power-of-two scale for each row along the contracted axis."""

    _input = _weight = _gradient = cast_of(Format(block=(1, None), scale="pow2"))


@dataclass(frozen=True)
class Float8BlockScaling(Recipe):
    """Power-of-two scales for 1x128 blocks of activations and gradients, and 128x128 blocks of weights."""

    _input = _gradient = cast_of(Format(block=(1, 128), scale="pow2"))
    _weight = cast_of(Format(block=(128, 128), scale="pow2"))


@dataclass(frozen=True)
class MXFP8BlockScaling(Recipe):
    """An E8M0 scale for each 1x32 block."""

    _input = _weight = _gradient = cast_of(Format(block=(1, 32), scale="e8m0"))
