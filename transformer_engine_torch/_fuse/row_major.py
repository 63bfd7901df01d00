"""Keeping a block's residual stream row-major inside the block.

Patches that come from a convolution have their features on the slowest axis, and every sum with them inherits
that. The kernels read and write rows. So such an input is copied once, and whatever could tell gets its own
strides back.
"""

import itertools
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from . import marks
from .graphs import (
    cast_source,
    is_barrier,
    is_elementwise,
    is_in_place,
    is_plain,
    is_same,
    memory_of,
    name_of,
    operands,
    value_of,
)

_ALONG_ROWS = ("layer_norm", "rms_norm", "mean", "var", "size")


def _is_row_major(x: Tensor) -> bool:
    """Whether the strides do not increase along the axes. Gaps and broadcast axes are allowed."""
    axes = zip(x.shape, x.stride(), strict=True)
    strides = [stride for size, stride in axes if not is_same(size, 1) and not is_same(stride, 0)]
    return all(statically_known_true(outer >= inner) for outer, inner in itertools.pairwise(strides))


def _has_tokens_last(node: Node) -> bool:
    x = value_of(node)
    return is_plain(node) and x.dim() == 3 and not _is_row_major(x) and x.mT.is_contiguous()


def _can_follow(node: Node, stream: set[Node]) -> bool:
    """Whether its result is row-major once the stream is."""
    is_cast = cast_source(node) is not None
    if not (is_elementwise(node) or is_cast or name_of(node) in _ALONG_ROWS or node.target is marks.linear):
        return False
    others = [value_of(source) for source in node.all_input_nodes if source not in stream]
    if node.target is not marks.linear and not all(_is_row_major(x) for x in others if isinstance(x, Tensor)):
        return False
    return (
        not isinstance(result := value_of(node), Tensor) or _has_tokens_last(node) or result.is_contiguous()
    )


def _followers(graph: fx.Graph, inputs: list[Node]) -> tuple[set[Node], set[Node]]:
    """The tensors whose layout changes, and the nodes that may read them so."""
    stream, readers = set(inputs), set()
    for node in graph.nodes:
        if not stream.isdisjoint(node.all_input_nodes) and _can_follow(node, stream):
            readers.add(node)
            stream.update([node] if _has_tokens_last(node) else [])
    return stream, readers


def _spares(barrier: Node, stream: set[Node]) -> bool:
    """Whether it is a write to some other tensor, and so no change of mode either."""
    touched = set(map(memory_of, barrier.all_input_nodes))
    return is_in_place(barrier) and touched.isdisjoint(map(memory_of, stream))


def _call_after(source: Node, last: Node, method: str, *args: Any) -> Node:
    with source.graph.inserting_after(last):
        node = source.graph.call_method(method, (source, *args))
    result = getattr(value_of(source), method)(*args)
    node.meta["example_value"] = result.detach().requires_grad_(value_of(source).requires_grad)
    return node


def _make_row_major(node: Node, readers: set[Node], last_input: Node) -> None:
    users, old = list(node.users), value_of(node)
    if node.op == "placeholder":
        twin, moved = _call_after(node, last_input, "contiguous"), readers.intersection(users)
    else:
        row_major = old.detach().clone(memory_format=torch.contiguous_format)
        node.meta["example_value"] = row_major.requires_grad_(old.requires_grad)
        twin, moved = node, set(users) - readers
        for method, *args in (("transpose", 1, 2), ("contiguous",), ("transpose", 1, 2)) if moved else ():
            twin = _call_after(twin, twin, method, *args)
    for user in moved:
        user.replace_input_with(node, twin)


def keep_row_major(graph: fx.Graph) -> None:
    placeholders = [node for node in graph.nodes if node.op == "placeholder"]
    inputs = [node for node in placeholders if _has_tokens_last(node)]
    stream, readers = _followers(graph, inputs)
    if any(operands(node, "add") for node in stream) and all(
        _spares(node, stream) for node in graph.nodes if is_barrier(node)
    ):
        for node in sorted(stream):
            _make_row_major(node, readers, placeholders[-1])
