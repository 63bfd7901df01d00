"""Queries, keys and values that are cut from one layer's output as heads, by whatever views."""

import operator

import torch
from torch.fx import Node

from ..._ops.description import MAX_PARTS
from ..editor import Editor
from ..graphs import is_same, memory_of, name_of, piece_of, value_of, walk, width_of
from .dense import lone_layer

_VIEWS = {"view", "reshape", "unflatten", "permute", "transpose", "movedim", "squeeze"}
_VIEWS |= {"unbind", "chunk", "split", "getitem", "select"}


def _is_view(node: Node, whole: Node) -> bool:
    return name_of(node) in _VIEWS and node.meta["segment"] == whole.meta["segment"]


def _channels(view: Node, whole: Node) -> tuple[range, int] | None:
    """From the view's strides: the channels of [B, S, width] that it holds as heads, and its head axis."""
    x, y = value_of(view), value_of(whole)
    if (
        not isinstance(x, torch.Tensor)
        or x.dim() != 4
        or x.dtype != y.dtype
        or memory_of(view) != memory_of(whole)
    ):
        return None
    for axis in (2, 1):
        heads = x if axis == 2 else x.transpose(1, 2)
        strides = zip(heads.shape, heads.stride(), (*y.stride()[:2], heads.shape[3], 1), strict=True)
        if is_same(heads.shape[:2], y.shape[:2]) and all(
            is_same(size, 1) or is_same(stride, wanted) for size, stride, wanted in strides
        ):
            start, width = x.storage_offset(), heads.shape[2] * heads.shape[3]
            return None if is_same(width, y.shape[2]) else (range(int(start), int(start + width)), axis)
    return None


def unbound(editor: Editor, node: Node) -> None:
    """Spells `qkv.view(B, S, 3, heads, -1).unbind(2)` and its like as slices, for `dense.pieces`."""
    if lone_layer(node) is None or value_of(node).dim() != 3 or any(map(piece_of, node.users)):
        return

    def users(view: Node) -> list[Node]:
        return list(view.users) if _is_view(view, node) and not _channels(view, node) else []

    views = list(walk(node.users, users))
    if not all(_is_view(view, node) for view in views):
        return
    found = {view: held for view in views if (held := _channels(view, node))}
    tiled = sorted(channel for channels, _ in found.values() for channel in channels)
    if len(found) > MAX_PARTS or tiled != list(range(width_of(node))):
        return
    for view, (channels, axis) in found.items():
        piece = editor.add(view, operator.getitem, node, (Ellipsis, slice(channels.start, channels.stop)))
        heads = editor.add(view, "unflatten", piece, -1, (-1, width_of(view)))
        editor.take_over([view], [heads if axis == 2 else editor.add(view, "transpose", heads, 1, 2)])
