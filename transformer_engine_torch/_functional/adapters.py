"""A layer's low-rank adapters, as one list with a slot for each weight: each A, each B, each mask."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base.checks import FLOATS, check_same_device, check_shape, check_tensor
from .._ops.layers import ADAPTERS_A, ADAPTERS_B, MAX_PARTS, RANK_STEP, SLOTS
from .layer_call import gradient_types, joint_type

# For the A and then for the B: the place in the list, the shape, and whether it is wanted, of each gradient.
Layout = list[list[tuple[int, torch.Size, bool]]]


class Adapter(NamedTuple):
    """It adds `scaling * linear(linear(dropout(x), a), b)` to its layer's output.

    Experts have a stack of each matrix.
    """

    a: Tensor
    b: Tensor
    scaling: float
    dropout: float


def adapter_operands(x: Tensor, adapters: Sequence[Adapter | None]) -> tuple[list[Any], list[float]]:
    """Given one or None for each slot: the list, with fresh masks, and each adapter's factor."""
    tensors: list[Any] = [None] * (3 * SLOTS)
    factors = [0.0] * SLOTS
    for slot, adapter in enumerate(adapters):
        if adapter is None:
            continue
        tensors[slot], tensors[SLOTS + slot], scaling, dropout = adapter
        factors[slot] = scaling / (1 - dropout) if dropout < 1 else 0.0
        if dropout > 0:
            shape = math.prod(x.shape[:-1]), adapter.a.shape[1]
            tensors[2 * SLOTS + slot] = x.new_empty(shape, dtype=torch.bool).bernoulli_(1 - dropout)
    return tensors, factors


def check_adapters(x: Tensor, weights: Sequence[Any], tensors: Sequence[Any]) -> list[int]:
    """Returns the sum of the padded ranks for each of the layer's two GEMMs."""
    ranks = [0, 0]
    for slot, (a, b) in enumerate(zip(tensors[:SLOTS], tensors[SLOTS:], strict=False)):
        if a is None:
            continue
        *experts, features, width = weights[slot].shape
        check_tensor("an adapter's A", a, FLOATS, axes=len(experts) + 2)
        check_tensor("an adapter's B", b, FLOATS)
        check_shape("an adapter's A", a, (*experts, a.shape[-2], width))
        check_shape("an adapter's B", b, (*experts, features, a.shape[-2]))
        check_same_device("x", x, **{"an adapter's A": a, "an adapter's B": b})
        ranks[slot // MAX_PARTS] += -(-int(a.shape[-2]) // RANK_STEP) * RANK_STEP
    return ranks


def adapter_gradient_types(tensors: Sequence[Any]) -> list[torch.dtype | None]:
    """Of the vector with every A's gradient, and of that with every B's."""
    return [joint_type(gradient_types(*tensors[kind * SLOTS :][:SLOTS])) for kind in (0, 1)]


def adapter_layout(tensors: Sequence[Any]) -> Layout:
    places = [range(kind * SLOTS, (kind + 1) * SLOTS) for kind in (0, 1) if tensors]
    return [
        [(i, tensors[i].shape, tensors[i].requires_grad) for i in each if tensors[i] is not None]
        for each in places
    ]


def adapter_gradients(layout: Layout, results: Sequence[Any]) -> list[Tensor | None]:
    """One for each entry of the list. They share the memory of the core's two vectors."""
    gradients: list[Tensor | None] = [None] * (3 * SLOTS)
    for vector, members in zip((results[ADAPTERS_A], results[ADAPTERS_B]), layout, strict=True):
        if vector is None:
            continue
        pieces = vector.unsafe_split_with_sizes([math.prod(shape) for _, shape, _ in members])
        for piece, (place, shape, is_wanted) in zip(pieces, members, strict=True):
            gradients[place] = piece.view(shape) if is_wanted else None
    return gradients
