"""Recipes: the formats of the two operands of each of a layer's three GEMMs."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from ._base.checks import check_count
from ._base.formats import HIGH_PRECISION, Cast, Format, cast_of

__all__ = [
    "DelayedScaling",
    "Float8Backward",
    "Float8BlockScaling",
    "Float8CurrentScaling",
    "Float8RowScaling",
    "Float8TokenScaling",
    "FormatRecipe",
    "MXFP8BlockScaling",
    "Recipe",
]

_ROW, _VECTOR, _TILE = (Format(block=block, scale="pow2") for block in ((1, None), (1, 128), (128, 128)))
_MX = Format(block=(1, 32), scale="e8m0")


class Recipe:
    """The base of the recipes, for annotations and `isinstance`."""

    _casts: ClassVar[tuple[Cast, ...]]  # Of x and w; of dy and w^T; of dy^T and x^T.
    _key: Any = None  # With its class, tells it from any recipe that computes otherwise.
    _choice: str = ""  # Why `convert` chose it, unless the user named it. See _fuse/choices.py.
    _observe: Any = None  # In the stand-ins of `diagnose`, what runs a linear layer's GEMM.


def _by_role(input: Format, weight: Format, gradient: Format) -> tuple[Cast, ...]:
    """The six casts of a recipe in which a tensor has one format, whichever GEMM it is in."""
    return tuple(map(cast_of, (input, weight, gradient, weight, gradient, input)))


@dataclass(frozen=True)
class Float8CurrentScaling(Recipe):
    """One scale per tensor, from its own largest magnitude. Gradients are E5M2."""

    _casts = _by_role(Format(), Format(), Format(torch.float8_e5m2))


@dataclass(frozen=True)
class Float8TokenScaling(Recipe):
    """Forward has a scale for each token and each row of the weight, so no output depends on another token.

    The gradient GEMMs are those of `Float8CurrentScaling`.
    """

    _casts = (cast_of(_ROW), cast_of(_ROW), *Float8CurrentScaling._casts[2:])


@dataclass(frozen=True)
class Float8Backward(Recipe):
    """A forward in high precision, and the two gradient GEMMs of `Float8CurrentScaling`."""

    _casts = (HIGH_PRECISION, HIGH_PRECISION, *Float8CurrentScaling._casts[2:])


@dataclass(frozen=True)
class DelayedScaling(Recipe):
    """One scale per tensor, from earlier steps, which saves a pass: `FMAX / amax / 2**margin`.

    `amax` is the `"max"` or the `"most_recent"` of the last `amax_history_len` steps. That holds for the
    input and the output gradient; the weight is scaled as `Float8CurrentScaling` scales it.
    """

    margin: int = 0
    amax_history_len: int = 1024
    amax_compute_algo: str = "max"

    _casts = Float8CurrentScaling._casts

    @property
    def _key(self) -> tuple[int, str]:  # type: ignore[override]
        return self.margin, self.amax_compute_algo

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

    _casts = _by_role(_ROW, _ROW, _ROW)


@dataclass(frozen=True)
class Float8BlockScaling(Recipe):
    """Power-of-two scales for 1x128 blocks of activations and gradients, and 128x128 blocks of weights."""

    _casts = _by_role(_VECTOR, _TILE, _VECTOR)


@dataclass(frozen=True)
class MXFP8BlockScaling(Recipe):
    """An E8M0 scale for each 1x32 block."""

    _casts = _by_role(_MX, _MX, _MX)


_GEMMS = ("forward", "input_gradient", "weight_gradient")
_LONGEST_SIDE = 2**27 - 1  # A cast crosses into the core as one integer.


def _checked_pair(name: str, pair: Any) -> tuple[Format, Format]:
    if not isinstance(pair, (tuple, list)) or not all(isinstance(side, Format) for side in pair):
        raise TypeError(f"{name} is {pair!r}; it must be None or a pair of te.Format")
    if len(pair) != 2:
        raise ValueError(f"{name} has {len(pair)} formats; it must have two, one for each operand")
    for side in (*pair[0].block, *pair[1].block):
        check_count(f"a side of a block in {name}", side or 1, 1, _LONGEST_SIDE)
    return pair[0], pair[1]


@dataclass(frozen=True)
class FormatRecipe(Recipe):
    """Any formats for `(x, w)`, `(dy, w^T)` and `(dy^T, x^T)`. None keeps that GEMM in high precision."""

    forward: tuple[Format, Format] | None
    input_gradient: tuple[Format, Format] | None
    weight_gradient: tuple[Format, Format] | None

    def __post_init__(self) -> None:
        casts: list[Cast] = []
        for name in _GEMMS:
            pair = getattr(self, name)
            if pair is not None:
                object.__setattr__(self, name, _checked_pair(name, pair))
            casts += [HIGH_PRECISION] * 2 if pair is None else [cast_of(operand) for operand in pair]
        object.__setattr__(self, "_casts", tuple(casts))
        object.__setattr__(self, "_key", repr(casts))

    def __reduce__(self) -> tuple[Any, ...]:
        """Stores no cast, whose class is private."""
        state = {"_choice": self._choice} if self._choice else None
        return type(self), tuple(getattr(self, name) for name in _GEMMS), state
