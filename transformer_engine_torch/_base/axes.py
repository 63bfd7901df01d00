"""Checking the axes that a caller contracts or batches."""

import math
import operator
from collections.abc import Sequence
from typing import Any, SupportsIndex

from torch import Tensor

from .checks import shape_text


def axis_pair(name: str, pair: Any, ranks: tuple[int, int]) -> tuple[list[int], list[int]]:
    """Two equally long lists of axes, made non-negative. A bare integer stands for a list of one."""
    if not isinstance(pair, (tuple, list)) or len(pair) != 2:
        raise TypeError(f"{name} is {pair!r}; it must be a pair of axis lists")
    first, second = _axes(name, pair[0], ranks[0]), _axes(name, pair[1], ranks[1])
    if len(first) != len(second):
        raise ValueError(f"{name} is {pair!r}; it must name as many axes of one operand as of the other")
    return first, second


def _axes(name: str, given: Any, rank: int) -> list[int]:
    listed = given if isinstance(given, (tuple, list)) else [given]
    if not all(isinstance(axis, (int, SupportsIndex)) for axis in listed):
        raise TypeError(f"{name} holds {given!r}; axes must be integers")
    axes = [operator.index(axis) for axis in listed]
    if not all(-rank <= axis < rank for axis in axes):
        raise ValueError(f"{name} holds {given!r}, but that operand has {rank} axes")
    return [axis % rank for axis in axes]


def free_axes(name: str, rank: int, used: list[int]) -> list[int]:
    if len(set(used)) != len(used):
        raise ValueError(f"{name} repeats an axis in {used}; each may be named once")
    return [axis for axis in range(rank) if axis not in used]


def merge_axes(tensor: Tensor, *runs: list[int]) -> Tensor:
    """Permutes and reshapes the tensor so that each run of axes becomes one axis."""
    order = [axis for run in runs for axis in run]
    return tensor.permute(order).reshape([math.prod([tensor.shape[axis] for axis in run]) for run in runs])


def check_paired_sizes(
    names: tuple[str, str], shapes: tuple[Sequence[int], Sequence[int]], axes: tuple[list[int], list[int]]
) -> None:
    for first, second in zip(*axes, strict=True):
        if shapes[0][first] != shapes[1][second]:
            raise ValueError(
                f"axis {first} of {names[0]} {shape_text(shapes[0])} is paired with axis {second} of "
                f"{names[1]} {shape_text(shapes[1])}; their sizes must be equal"
            )
