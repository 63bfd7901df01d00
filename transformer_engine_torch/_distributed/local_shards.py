"""A rank's part of a DTensor: where it lies in the whole, and which ranks hold the other parts."""

import functools
import math
import operator
from typing import Any, NamedTuple

from torch import Tensor, distributed

from .._base.formats import block_count
from .._base.torch_internals import placements_of, specs_of
from .tensor_parallel import is_distributed


class Sharding(NamedTuple):
    """The axes of a mesh along which ranks hold different elements."""

    mesh: Any
    axes: tuple[int, ...]

    def summed(self, value: Tensor) -> Tensor:
        """Over those ranks, in place unless the value is offloaded from the mesh's kind of device."""
        if self.mesh.get_coordinate() is None:
            return value
        value = value.to(self.mesh.device_type) if value.is_cpu else value
        for axis in self.axes:
            distributed.all_reduce(value, group=self.mesh.get_group(axis))
        return value


def _split_axis(placement: Any) -> int | None:
    return getattr(placement, "dim", None)  # Torch's strided shards are no `Shard`, but have this too.


@functools.lru_cache(maxsize=4096)
def _layout(
    shape: tuple[int, ...], placements: tuple[Any, ...], ranks: tuple[int, ...], coordinate: tuple[int, ...]
) -> tuple[tuple[int, ...], int]:
    sizes, axes, first = list(shape), [], 0
    for mesh_axis, (axis, count, rank) in enumerate(
        zip(map(_split_axis, placements), ranks, coordinate, strict=False)
    ):
        if axis is not None and count > 1:
            chunk = block_count(sizes[axis], count)
            start = min(rank * chunk, sizes[axis])
            sizes[axis] = min(chunk, sizes[axis] - start)
            first += start * math.prod(shape[axis + 1 :])
            axes.append(mesh_axis)
    return tuple(axes), first


def _are_same(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def _located(tensor: Any) -> tuple[Sharding | None, int]:
    if not is_distributed(tensor):
        return None, 0
    mesh = tensor.device_mesh
    axes, first = _layout(tensor.shape, tensor.placements, mesh.shape, tuple(mesh.get_coordinate() or ()))
    return Sharding(mesh, axes), first


class Locator:
    """Keeps its last answer, which serves until a tensor is replaced by one that is placed otherwise."""

    def __init__(self) -> None:
        self._specs: list[Any] = []
        self._shardings: list[Sharding | None] = []
        self._firsts: list[int] = []

    def locate(self, tensors: list[Tensor]) -> tuple[list[Sharding | None], list[int]]:
        """Of each: its sharding, and the index of this rank's first element in the flattened whole."""
        specs = specs_of(tensors)
        if not _are_same(specs, self._specs):
            found, distinct = list(map(_located, tensors)), dict[Sharding | None, Sharding | None]()
            self._shardings = [distinct.setdefault(sharding, sharding) for sharding, _ in found]
            self._specs, self._firsts = specs, [first for _, first in found]
        return self._shardings, self._firsts


def placed_like(gradients: list[Any], weights: list[Any]) -> list[Tensor]:
    """Tensor parallelism can leave the gradient of a replicated weight as partial sums."""
    if placements_of(gradients) == placements_of(weights):
        return gradients
    return [
        gradient.redistribute(placements=weight.placements)
        if is_distributed(weight) and gradient.placements != weight.placements
        else gradient
        for gradient, weight in zip(gradients, weights, strict=True)
    ]
