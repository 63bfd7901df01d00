"""Removing from a graph what would only hide its patterns."""

from typing import Any

import torch
from torch import fx
from torch.fx import Node
from torch.fx.node import map_arg

from .graphs import call, cast_source, draws, dropout_arguments, is_barrier, name_of, value_of
from .writes import remove_writes


def _is_size(node: Node) -> bool:
    is_query = name_of(node) in ("size", "getitem") or node.target is getattr
    return is_query and isinstance(value_of(node), (torch.SymInt, torch.Size, int))


def _replace_by_number(size: Node, number: int) -> None:
    """Replaces a symbolic size that a guard has fixed, as adding a table of positions does."""
    for user in [user for user in size.users if user.op != "output"]:
        user.args, user.kwargs = map_arg(
            (user.args, user.kwargs), lambda node: number if node is size else node
        )


def _spell_out(shape: Node, symbols: dict[object, Node]) -> None:
    """Replaces a whole shape with its sizes, as in `y.reshape(x.shape)`."""
    exprs = [size if isinstance(size, int) else size.node.expr for size in value_of(shape)]
    sizes = [int(expr) if isinstance(expr, int) or expr.is_number else symbols.get(expr) for expr in exprs]
    for user in list(shape.users) if None not in sizes else ():
        if name_of(user) in ("view", "reshape") and user.args[1:] == (shape,):
            user.update_arg(1, tuple(sizes))


def _read_sizes_from_inputs(graph: fx.Graph) -> None:
    """Takes each size from its first source. A node that is asked for its size could not be fused away."""
    symbols: dict[object, Node] = {}
    for node in graph.nodes:
        if isinstance(size := value_of(node), torch.SymInt):
            first = symbols.setdefault(size.node.expr, node)
            if _is_size(node) and size.node.expr.is_number:
                _replace_by_number(node, int(size))
            elif _is_size(node) and first is not node:
                node.replace_all_uses_with(first)
        elif isinstance(size, torch.Size) and _is_size(node):
            _spell_out(node, symbols)
    for node in reversed(graph.nodes):
        if not node.users and _is_size(node):
            graph.erase_node(node)


def _unchanged_source(node: Node) -> Node | None:
    """The input of a cast or a dropout that returns that input itself, or None."""
    if (source := cast_source(node)) is not None:
        is_copy = node.kwargs.get("copy") or True in node.args[1:]
        return source if value_of(source).dtype == value_of(node).dtype and not is_copy else None
    dropout = dropout_arguments(node)
    return dropout[0] if dropout is not None and (dropout[1] == 0 or dropout[2] is False) else None


def _draw_early(mask: Node) -> None:
    """Drop path draws its mask after the branch, which would cut a plan in two. Draws keep their order."""
    empty: Any = mask.args[0] if mask.target is torch.bernoulli and mask.args else None
    if (found := call(empty, "new_empty", "input", "size")) and len(empty.users) == 1:
        like = value_of(empty)
        empty.op, empty.target, empty.args = "call_function", torch.empty, (found[1],)
        empty.kwargs = {"dtype": like.dtype, "device": like.device}
    elif mask.target is not torch.rand or is_barrier(mask):
        return
    moved = [mask] if empty is None else [empty, mask]
    needed, last = {source for node in moved for source in node.all_input_nodes}, mask.prev
    while last is empty or not (
        last.op in ("root", "placeholder") or last in needed or draws(last) or is_barrier(last)
    ):
        last = last.prev
    for node in reversed(moved):
        last.append(node)


def simplify(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        if (source := _unchanged_source(node)) is not None:
            node.replace_all_uses_with(source)
            graph.erase_node(node)
        elif name_of(node) == "type_as" and cast_source(node) is not None:
            node.target, node.args, node.kwargs = "to", (node.args[0], value_of(node).dtype), {}
        elif getattr(node.target, "__name__", "") == "_log_api_usage_once":  # The forward has made a module.
            graph.erase_node(node)
    _read_sizes_from_inputs(graph)
    remove_writes(graph)
    for node in list(graph.nodes):
        _draw_early(node)
