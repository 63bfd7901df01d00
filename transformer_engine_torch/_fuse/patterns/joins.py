"""Tensors that are put together only to be read once. These patterns leave plainer nodes for the others."""

import operator
from typing import Any

import torch
from torch.fx import Node

from .. import marks
from ..editor import Editor
from ..graphs import call, is_barrier, is_plain, is_same, name_of, value_of, width_of
from .activations import activated
from .rotations import joined


def _written_channels(write: Node, target: Node) -> range | None:
    """If this is `target[..., channels] = value`, with a value of just that shape."""
    found, shape = call(write, "setitem", "input", "index", "value"), value_of(target).shape
    if (
        not found
        or found[0] is not target
        or not isinstance(found[1], tuple)
        or not is_plain(found[2], target)
    ):
        return None
    *leading, last = found[1] or (None,)
    if leading not in ([Ellipsis], [slice(None)] * (len(shape) - 1)) or not isinstance(last, slice):
        return None
    if not all(isinstance(bound, int | None) for bound in (last.start, last.stop, last.step)):
        return None
    channels, value = range(width_of(target))[last], value_of(found[2])
    return channels if is_same(value.shape[:-1], shape[:-1]) and width_of(found[2]) == len(channels) else None


def interleaved_writes(editor: Editor, node: Node) -> None:
    """A new tensor whose even and odd channels are assigned becomes a stack. Those writes were barriers."""
    if (
        name_of(node) not in ("empty_like", "zeros_like")
        or not is_plain(node)
        or not value_of(node).is_contiguous()
    ):
        return
    writes = sorted(node.users)[:2]
    values = {_written_channels(write, node): write.args[-1] for write in writes}
    if None in values or len(values) < 2:
        return
    even, odd = [values.get(range(first, width_of(node), 2)) for first in (0, 1)]
    between = [other for other in editor.graph.nodes if node < other < writes[1] and other is not writes[0]]
    if even is None or odd is None or width_of(node) % 2 or any(map(is_barrier, between)):
        return
    result = editor.add(writes[1], "flatten", editor.add(writes[1], torch.stack, [even, odd], -1), -2)
    if value_of(result).dtype != value_of(node).dtype:
        result = editor.add(writes[1], "to", result, value_of(node).dtype)
    editor.keep(result)
    for write in writes:
        editor.graph.erase_node(write)
    editor.erased.update(writes)
    editor.count_segments()
    editor.take_over([node], [result])


def _ends_an_mlp(part: Any) -> bool:
    hidden = activated(part)
    return hidden is not None and getattr(hidden.gate, "target", None) is marks.linear


def _layer_on(editor: Editor, mark: Node, x: Node, weight: Node, bias: Any) -> Node:
    with editor.graph.inserting_before(mark):
        layer = editor.graph.node_copy(mark)
    layer.args, layer.meta["example_value"] = (x, weight, bias, *mark.args[3:]), value_of(mark).clone()
    return layer


def parallel_branches(editor: Editor, node: Node) -> None:
    """`linear(cat([a, activation(b)]))` becomes a sum of two layers, so that the second can end an MLP."""
    if node.target is not marks.linear:
        return
    x, weight, bias, history, *_ = list[Any](node.args)
    parts = joined(x)
    if len(parts) != 2 or len(x.users) > 1 or history is not None or weight.op != "placeholder":
        return
    are_alike = all(value_of(part).dtype == value_of(x).dtype for part in parts)
    if (
        not (are_alike and is_plain(weight) and any(map(_ends_an_mlp, parts)))
        or x.meta["segment"] != node.meta["segment"]
    ):
        return
    columns = editor.add(node, "split", weight, [width_of(part) for part in parts], 1)
    layers = [
        _layer_on(
            editor, node, part, editor.add(node, operator.getitem, columns, index), None if index else bias
        )
        for index, part in enumerate(parts)
    ]
    editor.take_over([node], [editor.keep(editor.add(node, operator.add, *layers))])
