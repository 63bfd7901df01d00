"""Steps that rotate queries and keys, with the norm of each head that may come first or alone."""

import operator
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ..._plan.nodes import Heads, Rotary
from ..editor import Editor, maker_of, outputs_of, step_of
from ..graphs import Casts, call, is_plain, is_same, name_of, value_of, width_of
from .layouts import like_original, uncopied, uncut, unswapped
from .normalize import kept_for_backward
from .norms import norm_of
from .rotations import Rotation, rotation_of, tail_of

_NORMED_HEADS = range(16, 513, 16)  # The widths that the kernel normalises at full speed.


class _Source(NamedTuple):
    x: Any
    axis: int  # Of its heads: 1 or 2.
    norm: Any = None


# ---- Tables ----


def _head_axis(x: Node, table: Node) -> int | None:
    """1 or 2, for a table that has a row for each token and is shared by the heads."""
    shape = (1, 1, 1, *value_of(table).shape)[-4:]
    for axis in (1, 2):
        if is_same(shape[axis], 1) and is_same(shape[3 - axis], value_of(x).shape[3 - axis]):
            return axis
    return None


def _earliest(table: Any) -> Any:
    """The first node that makes the same view or copy. Code often makes it once for q, and again for k."""
    if name_of(table) not in ("getitem", "chunk", "unsqueeze", "view", "reshape", "to", "float"):
        return table
    source = _earliest(table.args[0])
    spelling = table.target, (source, *table.args[1:]), table.kwargs, table.meta["segment"]
    alike = [
        user
        for user in source.users
        if (user.target, user.args, user.kwargs, user.meta["segment"]) == spelling
    ]
    return min(alike, default=table)


def _without_heads(editor: Editor, before: Node, table: Any, axis: int) -> Any:
    """The table without its axis of heads: [B or 1, S, R] or [S, R]."""
    found, axes = call(table, "unsqueeze", "input", "dim"), value_of(table).dim()
    if found and found[1] in (axis - 4, axis - 4 + axes):
        return found[0]
    return editor.add(before, "squeeze", table, axis - 4) if axes >= 4 - axis else table


def _tables(editor: Editor, before: Node, rotation: Rotation, axis: int) -> list[Any]:
    """cos and sin as the kernel takes them."""
    tables = [
        _without_heads(editor, before, _earliest(table), axis) for table in (rotation.cos, rotation.sin)
    ]
    if value_of(rotation.cos).is_complex():
        parts = [editor.add(before, part, tables[0]) for part in (torch.real, torch.imag)]
        tables = [editor.add(before, "float", part) for part in parts]
    if rotation.is_halved and rotation.interleaved:
        return [editor.add(before, "repeat_interleave", table, 2, -1) for table in tables]
    return (
        [editor.add(before, torch.cat, [table] * 2, -1) for table in tables] if rotation.is_halved else tables
    )


def _suits_kernel(node: Node, rotation: Rotation, rotated: int) -> bool:
    x, cos, sin = map(value_of, rotation[:3])
    is_complex = rotation.cos is rotation.sin and isinstance(cos, torch.Tensor) and cos.is_complex()
    if not all(is_plain(operand, node) for operand in rotation[: 1 if is_complex else 3]):
        return False
    if x.dim() != 4 or not 2 <= cos.dim() <= 4 or cos.requires_grad or sin.requires_grad:
        return False
    widths = {width_of(table) * (1 + rotation.is_halved) for table in rotation[1:3]}
    fits = widths == {rotated} and is_same(cos.shape[:-1], sin.shape[:-1])
    return fits and rotated > 0 and rotated % 2 == 0 and is_same(x.shape, value_of(node).shape)


# ---- Steps ----


def _source(editor: Editor, x: Any, axis: int) -> _Source:
    """Looks through swaps and one norm."""
    norm = None
    while True:
        x = uncopied(x)
        if (source := unswapped(x)) is not None:
            x, axis = source, 3 - axis
        elif norm is None and (normed := norm_of(x)):
            x, norm = kept_for_backward(editor, normed, x), normed.norm
        else:
            return _Source(x, axis, norm)


def _rotated(editor: Editor, node: Node, source: _Source, step: Any, axis: int) -> Node | None:
    """Adds a step like this one ahead of the node, on the source. Its result has its heads on `axis`."""
    x = source.x if source.axis == 2 else editor.add(node, "transpose", source.x, 1, 2)
    flat, like = uncut(x), value_of(x).clone(memory_format=torch.contiguous_format)
    like = like.detach().requires_grad_(value_of(node).requires_grad)
    heads = Heads(x if flat is None else uncopied(flat), -1, source.norm)  # type: ignore[arg-type]
    step = step._replace(heads=(heads,), head_dim=None if flat is None else width_of(x))
    outputs = editor.replace([node], step, [like if flat is None else like.transpose(1, 2)])
    if not outputs or (flat is None) == (axis == 2):
        return outputs[0] if outputs else None
    return editor.add(node, "transpose", outputs[0], 1, 2)


def _take_over(editor: Editor, node: Node, y: Node | None, axis: int) -> bool:
    if y is not None:
        is_strided = axis == 1 and value_of(node).is_contiguous()
        editor.take_over([node], [like_original(editor, node, y, node, is_strided)])
    return y is not None


def _is_dense(node: Node, axis: int) -> bool:
    return bool(
        value_of(node).is_contiguous() or (axis == 1 and value_of(node).transpose(1, 2).is_contiguous())
    )


def _rotate(editor: Editor, node: Node, x: Node, step: Rotary, axis: int) -> None:
    """Fuses the rotation with the views and norm before it, or alone if a barrier lies between them."""
    if not _take_over(editor, node, _rotated(editor, node, _source(editor, x, axis), step, axis), axis):
        _take_over(editor, node, _rotated(editor, node, _Source(x, axis), step, axis), axis)


def rotation(editor: Editor, node: Node) -> None:
    casts = Casts()
    found = rotation_of(node, casts) if is_plain(node) else None
    if found is None or not _suits_kernel(node, *found) or not casts.are_within(node, found[0].x):
        return
    matched = found[0]
    axis = _head_axis(matched.x, matched.cos)
    if axis is None or not _is_dense(node, axis):
        return
    cos, sin = _tables(editor, node, matched, axis)
    _rotate(editor, node, matched.x, Rotary((), cos, sin, matched.interleaved), axis)


def _size_node(editor: Editor, size: Any, before: Node) -> Any:
    """A number, or a node that gives it. Asking a tensor for its size would keep that from being fused."""
    if not isinstance(size, torch.SymInt) or size.node.expr.is_number:
        return int(size)
    sizes = [
        node for node in editor.graph.nodes if node < before and isinstance(value_of(node), torch.SymInt)
    ]
    return next((node for node in sizes if name_of(node) != "size" and is_same(value_of(node), size)), None)


def rotated_tail(editor: Editor, node: Node) -> None:
    """Leading tokens, or leading pairs of channels, that are not rotated get angles of zero in the tables."""
    casts = Casts()
    tail = tail_of(node, casts) if is_plain(node) else None
    if tail is None or not _suits_kernel(tail.part, *tail.rotation) or not casts.are_within(node, tail.whole):
        return
    matched = tail.rotation[0]
    axis = _head_axis(matched.x, matched.cos)
    if axis is None or not _is_dense(node, axis) or tail.axis == axis:
        return
    start = _size_node(editor, tail.start, node)
    if start is not None and (tail.axis != 3 or (matched.interleaved and is_same(tail.start % 2, 0))):
        padding = (start, 0) if tail.axis == 3 else (0, 0, start, 0)
        tables: list[Any] = [
            editor.add(node, torch.constant_pad_nd, table, padding, value)
            for table, value in zip(_tables(editor, node, matched, axis), (1, 0), strict=True)
        ]
        _rotate(editor, node, tail.whole, Rotary((), tables[0], tables[1], matched.interleaved), axis)


def _streams(step: Any) -> tuple[list[Any], int]:
    """The tensors that are joined along their tokens only to be rotated, and their axis of heads."""
    x = step.heads[0].x
    whole, axis = (x, 2) if unswapped(x) is None else (unswapped(x), 1)
    found = call(whole, "cat", "tensors", dim=0)
    if step.head_dim or step.heads[0].norm or not found or len(x.users) > 1 or len(whole.users) > 1:
        return [], axis
    joins_tokens = found[1] in (3 - axis, -1 - axis) and isinstance(found[0], list | tuple)
    return list(found[0]) if joins_tokens else [], axis


def joined_streams(editor: Editor, node: Node) -> None:
    """Streams that have their own head norms are rotated in the same pass, and joined afterwards."""
    step = step_of(node, Rotary)
    streams, axis = _streams(step) if step else ([], 0)
    sources = [_source(editor, stream, axis) for stream in streams if value_of(stream).dim() == 4]
    if not streams or len(sources) < len(streams) or not all(source.norm for source in sources):
        return
    lengths = [_size_node(editor, value_of(stream).shape[3 - axis], min(streams)) for stream in streams]
    if None in lengths or any(len(stream.users) > 1 for stream in streams):
        return
    rows, parts = [editor.add(node, "split", table, lengths, -2) for table in (step.cos, step.sin)], []
    for index, (stream, source) in enumerate(zip(streams, sources, strict=True)):
        cos, sin = [editor.add(node, operator.getitem, table, index) for table in rows]
        parts.append(_rotated(editor, stream, source, step._replace(cos=cos, sin=sin), 2))
    if None in parts:
        editor.erase(filter(None, parts))
    else:
        _take_over(editor, outputs_of(node)[0], editor.add(node, torch.cat, parts, 1), 2)


def head_norm(editor: Editor, node: Node) -> None:
    """A norm over each head of a step's output, with no rotation after it."""
    if not editor.trace.is_ours or not is_plain(node) or value_of(node).dim() != 4 or not norm_of(node):
        return
    for axis in (1, 2):
        source = _source(editor, node, axis)
        follows_step = source.axis == 2 and maker_of(uncopied(uncut(source.x))) is not None
        if follows_step and width_of(node) in _NORMED_HEADS and _is_dense(node, axis):
            _take_over(editor, node, _rotated(editor, node, source, Rotary((), None, None), axis), axis)
            return


def _can_pair(step: Any, keys: Any) -> bool:
    """Whether two rotary steps have the same tables and tokens. Without tables, they must share a maker."""
    if keys is None or len(keys.heads) != 1 or keys[1:] != step[1:]:
        return False
    q, k = step.heads[0].x, keys.heads[0].x
    return is_same(value_of(q).shape[:2], value_of(k).shape[:2]) and (
        step.cos is not None or maker_of(q) is maker_of(k)
    )


def pair(editor: Editor, node: Node) -> None:
    """Queries and keys, in one pass."""
    step = step_of(node, Rotary)
    for other in list(editor.graph.nodes) if step and len(step.heads) == 1 else ():
        keys = step_of(other, Rotary)
        if other is node or not _can_pair(step, keys):
            continue
        q, k = outputs_of(node)[0], outputs_of(other)[0]
        is_joint = (
            editor.ends_in_break
            or not (roots := editor.gradient_roots(q))
            or roots & editor.gradient_roots(k)
        )
        is_alike = is_same(width_of(q), width_of(k))
        if is_alike and is_joint and editor.replace([q, k], step._replace(heads=step.heads + keys.heads)):
            return
