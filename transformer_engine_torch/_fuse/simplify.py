"""Removing from a graph what would only hide its patterns."""

import operator
from collections import Counter

import torch
from torch import Tensor, fx
from torch.fx import Node
from torch.nn import functional

from .graphs import call, cast_source, is_barrier, is_in_place, memory_of, name_of, value_of

_OUT_OF_PLACE = {"add_": operator.add, "mul_": operator.mul}
_ACTIVATIONS = {"relu": functional.relu, "relu_": functional.relu, "silu": functional.silu}


def _is_size(node: Node) -> bool:
    is_query = name_of(node) in ("size", "getitem") or node.target is getattr
    return is_query and isinstance(value_of(node), (torch.SymInt, torch.Size, int))


def _read_sizes_from_inputs(graph: fx.Graph) -> None:
    """A node that is only asked for its size would count as used, and so could not be fused away."""
    symbols: dict[object, Node] = {}
    for node in graph.nodes:
        if isinstance(size := value_of(node), torch.SymInt):
            first = symbols.setdefault(size.node.expr, node)
            if _is_size(node) and first is not node:
                node.replace_all_uses_with(first)
    for node in reversed(graph.nodes):
        if not node.users and _is_size(node):
            graph.erase_node(node)


def _unchanged_source(node: Node) -> Node | None:
    """The very tensor that a call returns."""
    if (source := cast_source(node)) is not None:
        is_copy = node.kwargs.get("copy") or True in node.args[1:]
        return source if value_of(source).dtype == value_of(node).dtype and not is_copy else None
    dropout = call(node, "dropout", "input", p=0.5, training=True, inplace=False)
    return dropout[0] if dropout is not None and (dropout[1] == 0 or dropout[2] is False) else None


def _out_of_place(node: Node) -> tuple[object, tuple[object, ...]] | None:
    name = name_of(node)
    if name in _ACTIVATIONS and node.args:
        return _ACTIVATIONS[name], node.args[:1]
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


def simplify(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        if (source := _unchanged_source(node)) is not None:
            node.replace_all_uses_with(source)
            graph.erase_node(node)
        elif name_of(node) == "type_as" and cast_source(node) is not None:
            node.target, node.args, node.kwargs = "to", (node.args[0], value_of(node).dtype), {}
    _read_sizes_from_inputs(graph)
    _write_to_copies(graph)
