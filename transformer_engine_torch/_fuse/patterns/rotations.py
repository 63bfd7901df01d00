"""Recognising a rotary embedding, `x * cos + rotate(x) * sin`, in each of its spellings."""

from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ..graphs import (
    Casts,
    call,
    is_last_axis,
    is_plain,
    is_same,
    memory_of,
    name_of,
    operands,
    piece_of,
    value_of,
    width_of,
)
from .layouts import uncopied, uncut

Channels = list[tuple[int, int]]  # For each channel, the sign and the channel of x that it holds.


class Rotation(NamedTuple):
    x: Any
    cos: Any
    sin: Any
    interleaved: bool
    is_halved: bool = False  # Whether the tables have a channel for each pair. Complex ones are both tables.


def joined(node: Any, name: str = "cat") -> list[Any]:
    """The parts of a `cat` or `stack` along the last axis, or an empty list."""
    found = call(node, name, "tensors", dim=0)
    return (
        list(found[0])
        if found and isinstance(found[0], (list, tuple)) and is_last_axis(found[1], node)
        else []
    )


def _unpaired(node: Any) -> Any:
    """The tensor whose last two axes this makes one, or None."""
    if name_of(node) not in ("flatten", "reshape", "view"):
        return None
    pairs, result = value_of(node.args[0]), value_of(node)
    return (
        node.args[0]
        if pairs.dtype == result.dtype and is_same(pairs.shape[:-2], result.shape[:-1]) and pairs.dim() > 1
        else None
    )


def _interleaved(node: Any) -> list[Any]:
    """The two tensors whose channels the node interleaves, or an empty list."""
    parts = joined(_unpaired(node), "stack")
    return parts if len(parts) == 2 else []


def _piece(node: Any) -> tuple[Node, range] | None:
    """As `piece_of`, and also one of the two sides of a last axis that is cut into pairs, or into halves."""
    source, index = call(node, "getitem", "input", "index") or (None, None)
    if unbound := call(source, "unbind", "input", dim=0):
        source, axis = unbound
    elif isinstance(index, tuple) and len(index) == 2 and index[0] is Ellipsis:
        axis, index = -1, index[1]
    else:
        return piece_of(node)
    x = uncut(source)
    if x is None or type(index) is not int or type(axis) is not int:
        return piece_of(node)
    axis, width = axis % value_of(source).dim() - value_of(source).dim(), width_of(x)
    if axis < -2 or not is_same(value_of(source).shape[axis], 2):
        return None
    side = index % 2
    return x, range(side, width, 2) if axis == -1 else range(side * width // 2, (side + 1) * width // 2)


def _channels(node: Any, x: Node, casts: Casts) -> Channels:
    """Empty unless the node only moves and negates the channels of x."""
    node = casts(node)
    if node is x:
        return [(1, channel) for channel in range(width_of(x))]
    if found := call(node, "neg", "input"):
        return [(-sign, channel) for sign, channel in _channels(found[0], x, casts)]
    if piece := _piece(node):
        whole = _channels(piece[0], x, casts)
        return [whole[channel] for channel in piece[1]] if whole else []
    parts = [_channels(part, x, casts) for part in joined(node) or _interleaved(node)]
    if not all(parts):
        return []
    return [entry for part in (parts if joined(node) else zip(*parts, strict=True)) for entry in part]


def _rotated_channels(width: int, interleaved: bool) -> Channels:
    if interleaved:
        return [(1 if channel % 2 else -1, channel ^ 1) for channel in range(width)]
    half = width // 2
    return [(-1, channel + half) for channel in range(half)] + [(1, channel) for channel in range(half)]


def _whole_tables(node: Any, casts: Casts) -> Rotation | None:
    for first, second in operands(node, "add"):
        for x, cos in operands(casts(first), "mul"):
            for turned, sin in operands(casts(second), "mul") if is_plain(x) else ():
                channels = _channels(turned, casts(x), casts)
                for interleaved in (False, True) if channels else ():
                    if channels == _rotated_channels(width_of(x), interleaved):
                        return Rotation(casts(x), cos, sin, interleaved)
    return None


def _halved_tables(node: Any, casts: Casts) -> Rotation | None:
    """`a * cos - b * sin` and `b * cos + a * sin`, side by side or interleaved."""
    parts = joined(node) or _interleaved(node)
    first = call(casts(parts[0]), "sub", "input", "other") if len(parts) == 2 else None
    second = call(casts(parts[1]), "add", "input", "other") if first else None
    if not first or not second:
        return None
    products = {frozenset(call(term, "mul", "input", "other") or ()) for term in second}
    for a, cos in operands(first[0], "mul"):
        for b, sin in operands(first[1], "mul"):
            pieces = _piece(a), _piece(b)
            if pieces[0] and pieces[1] and products == {frozenset((b, cos)), frozenset((a, sin))}:
                x, width, interleaved = casts(pieces[0][0]), width_of(pieces[0][0]), not joined(node)
                halves = (
                    (range(0, width, 2), range(1, width, 2))
                    if interleaved
                    else (range(width // 2), range(width // 2, width))
                )
                if casts(pieces[1][0]) is x and (pieces[0][1], pieces[1][1]) == halves:
                    return Rotation(x, cos, sin, interleaved, is_halved=True)
    return None


def _complex_table(node: Any, casts: Casts) -> Rotation | None:
    """Each pair of channels is a complex number, which is multiplied by one of a table."""
    product = call(_unpaired(node), "view_as_real", "input")
    for numbers, table in operands(product[0], "mul") if product else ():
        pairs = call(numbers, "view_as_complex", "input")
        x = uncut(uncopied(pairs[0])) if pairs else None
        if x is not None and getattr(value_of(table), "dtype", torch.int8).is_complex:
            return Rotation(casts(x), table, table, interleaved=True, is_halved=True)
    return None


def _of_all_channels(node: Any, casts: Casts) -> Rotation | None:
    return _whole_tables(node, casts) or _halved_tables(node, casts) or _complex_table(node, casts)


def rotation_of(node: Any, casts: Casts) -> tuple[Rotation, int] | None:
    """The rotation that the node computes, and how many leading channels it rotates."""
    node = casts(node)
    if found := _of_all_channels(node, casts):
        return found, width_of(found.x)
    parts = [casts(part) for part in joined(node)]
    found = _of_all_channels(parts[0], casts) if len(parts) == 2 else None
    rotated, rest = (_piece(found.x), _piece(parts[1])) if found else (None, None)
    if not found or not rotated or not rest or casts(rotated[0]) is not casts(rest[0]):
        return None
    is_whole = [*rotated[1], *rest[1]] == list(range(width_of(rest[0])))
    return (found._replace(x=casts(rest[0])), len(rotated[1])) if is_whole else None


class Tail(NamedTuple):
    """`whole` is cut in two along an axis, and put together again with its second part rotated."""

    whole: Node
    axis: int
    start: Any  # A number or a symbol.
    part: Node  # After the rotation.
    rotation: tuple[Rotation, int]


def _cut_from(part: Any) -> Any:
    """The tensor of which this is a slice with the same strides, or None."""
    whole = part.args[0] if name_of(part) == "getitem" else None
    whole = whole.args[0] if whole is not None and name_of(whole) in ("split", "chunk") else whole
    is_view = is_plain(whole) and memory_of(whole) == memory_of(part)
    return whole if is_view and is_same(value_of(whole).stride(), value_of(part).stride()) else None


def tail_of(node: Any, casts: Casts) -> Tail | None:
    parts, dim = call(node, "cat", "tensors", dim=0) or [(), 0]
    is_pair = isinstance(parts, (list, tuple)) and len(parts) == 2 and type(dim) is int
    found = rotation_of(parts[1], casts) if is_pair and value_of(node).dim() == 4 and dim % 4 else None
    whole = found and _cut_from(found[0].x)
    if not found or not whole or _cut_from(casts(parts[0])) is not whole:
        return None
    x, first, second = value_of(whole), value_of(casts(parts[0])), value_of(found[0].x)
    offsets = x.storage_offset(), x.storage_offset() + first.shape[dim] * x.stride(dim)
    if is_same(x.shape, value_of(node).shape) and is_same(
        (first.storage_offset(), second.storage_offset()), offsets
    ):
        return Tail(whole, dim % 4, first.shape[dim], parts[1], found)
    return None
