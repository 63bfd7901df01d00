"""Turning writes in place into calls that make a new tensor, since a write is a barrier to every pattern."""

import operator
from collections import Counter
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node
from torch.nn import functional

from .graphs import (
    call,
    is_barrier,
    is_in_place,
    is_plain,
    is_same,
    memory_of,
    name_of,
    number_of,
    piece_of,
    value_of,
    width_of,
)

_OUT_OF_PLACE = {
    "add_": operator.add,
    "mul_": operator.mul,
    "div_": operator.truediv,
    "itruediv": operator.truediv,
}
_ACTIVATIONS = {"relu": functional.relu, "relu_": functional.relu, "silu": functional.silu}


def _out_of_place(node: Node) -> tuple[object, tuple[object, ...]] | None:
    name = name_of(node)
    if name in _ACTIVATIONS and node.args:
        return _ACTIVATIONS[name], node.args[:1]
    if (draw := call(node, "bernoulli_", "input", "p")) and number_of(draw[1]) is not None:
        return (torch.bernoulli, tuple(draw)) if value_of(node).is_contiguous() else None
    found = call(node, name, "input", "other") if name in _OUT_OF_PLACE else None
    if found is None or not isinstance(target := value_of(found[0]), Tensor):
        return None
    other = value_of(found[1])
    keeps_dtype = isinstance(other, (Tensor, int, float)) and torch.result_type(target, other) == target.dtype
    return (_OUT_OF_PLACE[name], tuple(found)) if keeps_dtype else None


def _write_to_copies(graph: fx.Graph) -> None:
    """A write to a tensor that the graph has made, and that has no view, might as well make a new tensor."""
    holders = Counter(memory_of(node) for node in graph.nodes if not is_in_place(node))
    since_barrier: set[Node] = set()
    for node in graph.nodes:
        pure = _out_of_place(node) if is_in_place(node) else None
        target = node.args[0] if pure else None
        if pure and isinstance(target, Node) and target in since_barrier and holders[memory_of(target)] == 1:
            target.replace_all_uses_with(node, lambda user, write=node: user > write)  # type: ignore[misc]
            node.op, (node.target, node.args), node.kwargs = "call_function", pure, {}  # type: ignore[assignment]
        if is_barrier(node):
            since_barrier.clear()
        elif node.op in ("call_function", "call_method"):
            since_barrier.add(node)


def _filled_piece(user: Node) -> tuple[Node, range] | None:
    """The write, and the channels, if this slice is only there to be copied into."""
    piece, write = piece_of(user), next(iter(user.users), None)
    found = call(write, "copy_", "input", "src")
    if piece is None or write is None or found is None or len(user.users) > 1 or write.users:
        return None
    target, source = value_of(user), value_of(found[1])
    is_alike = is_plain(found[1], user) and is_same(source.shape, target.shape)
    return (write, piece[1]) if is_alike and memory_of(found[1]) != memory_of(user) else None


def _as_dtype(node: Any, dtype: torch.dtype) -> Node:
    if value_of(node).dtype == dtype:
        return node
    cast = node.graph.call_method("to", (node, dtype))
    cast.meta["example_value"] = value_of(node).to(dtype)
    return cast


def _join_pieces(graph: fx.Graph, empty: Node) -> None:
    """A new tensor that is filled piece by piece is a `cat`, whose backward copies nothing."""
    pieces = {user: piece for user in empty.users if (piece := _filled_piece(user))}
    ordered = sorted(pieces.values(), key=lambda piece: piece[1].start)
    if not pieces or [channel for piece in ordered for channel in piece[1]] != list(range(width_of(empty))):
        return
    writes = [write for write, _ in ordered]
    last, sources = max(writes), [write.args[1] for write in writes]
    between = [node for node in graph.nodes if empty < node < last and node not in writes]
    if any(is_barrier(node) or (node in empty.users and node not in pieces) for node in between):
        return
    dtype = value_of(empty).dtype
    if not all(x.is_contiguous() for x in (value_of(empty), torch.cat([*map(value_of, sources)], -1))):
        return
    with graph.inserting_before(last):
        cat = graph.call_function(torch.cat, ([_as_dtype(source, dtype) for source in sources], -1))
    cat.meta.update(empty.meta)
    for node in (*writes, *pieces):
        graph.erase_node(node)
    empty.replace_all_uses_with(cat)
    graph.erase_node(empty)


def remove_writes(graph: fx.Graph) -> None:
    for node in [node for node in graph.nodes if name_of(node) in ("new_empty", "empty")]:
        _join_pieces(graph, node)
    _write_to_copies(graph)
