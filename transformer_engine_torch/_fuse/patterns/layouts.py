"""Heads as views of a layer's output, and giving a result its original's strides and dtype."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from .. import marks
from ..editor import Editor, step_of
from ..graphs import call, is_elementwise, is_same, memory_of, name_of, piece_of, value_of

_VIEWS = ("transpose", "permute", "unsqueeze", "expand", "getitem", "reshape", "chunk", "split", "unflatten")
_GEMMS = ("scaled_dot_product_attention", "matmul", "bmm", "baddbmm", "einsum")


def unswapped(node: Any) -> Any:
    """The source of a view that swaps the axes of heads and tokens, or None."""
    if name_of(node) not in ("transpose", "permute") or value_of(node).dim() != 4 or node.kwargs:
        return None
    source, *dims = node.args
    dims = list(dims[0]) if isinstance(dims[0], (tuple, list)) else dims
    order = [dim % 4 if isinstance(dim, int) else None for dim in dims]
    return source if order in ([1, 2], [2, 1], [0, 2, 1, 3]) else None


def uncut(node: Any) -> Any:
    """The source of a view that only splits the last axis in two, as into heads, or None."""
    if name_of(node) not in ("view", "reshape", "unflatten"):
        return None
    source, heads = value_of(node.args[0]), value_of(node)
    return (
        node.args[0] if source.dtype == heads.dtype and is_same(source.shape[:-1], heads.shape[:-2]) else None
    )


def _keeps_shape(node: Any) -> bool:
    return (
        name_of(node) == "reshape"
        and bool(node.args)
        and is_same(value_of(node.args[0]).shape, value_of(node).shape)
    )


def uncopied(node: Any) -> Any:
    """Looks past calls that change at most the strides."""
    while call(node, "contiguous", "input") or _keeps_shape(node):
        node = node.all_input_nodes[0]
    return node


def like_original(editor: Editor, before: Node, result: Node, original: Node, is_strided: bool) -> Node:
    """The result with the original's dtype and, if it `is_strided` otherwise, contiguous as that was.

    `needless_copy` takes both away again from each user that cannot tell.
    """
    copy = result
    if value_of(result).dtype != value_of(original).dtype:
        copy = editor.add(before, "to", copy, value_of(original).dtype)
    copy = editor.add(before, "contiguous", copy) if is_strided else copy
    if copy is not result:  # So that the original's views are known as views of the copy.
        copy.meta["example_value"] = value_of(original)
    return copy


def _all_ends(user: Node, accepts: Callable[[Node], bool], passes: Callable[[Node], bool]) -> bool:
    if accepts(user):
        return True
    return passes(user) and all(_all_ends(later, accepts, passes) for later in user.users)


def only_adds_axes(node: Any) -> bool:
    """Whether it is a view that at most adds or drops axes of size one, which any strides allow."""
    if name_of(node) not in ("view", "reshape", "unsqueeze", "squeeze") or not node.args:
        return False
    old, new = value_of(node.args[0]), value_of(node)
    sizes = [[size for size in x.shape if not is_same(size, 1)] for x in (old, new)]
    return old.dtype == new.dtype and is_same(*sizes)


def _ignores_strides(user: Node, has_only_gaps: bool) -> bool:
    """Gaps between rows do not show in an elementwise result, but another order of the axes would."""

    def accepts(node: Node) -> bool:
        is_copied = name_of(node) in ("cat", "contiguous", "size") or node.target is marks.in_any_layout
        is_computed = name_of(node) in _GEMMS or step_of(node) is not None
        return is_copied or is_computed or (has_only_gaps and is_elementwise(node))

    def passes(node: Node) -> bool:
        return name_of(node) in _VIEWS or uncut(node) is not None or only_adds_axes(node)

    return _all_ends(user, accepts, passes)


def _casts_back(user: Node, dtype: torch.dtype) -> bool:
    """Whether it only leads to GEMMs to which autocast gives that dtype."""
    return _all_ends(
        user,
        lambda node: name_of(node) in _GEMMS and value_of(node).dtype == dtype,
        lambda node: name_of(node) in (*_VIEWS, "view", "contiguous"),
    )


def needless_copy(editor: Editor, node: Node) -> None:
    """Bypasses a cast or copy from `like_original` for each user that cannot tell the difference."""
    if not node.meta.get("is_added") or name_of(node) not in ("to", "contiguous"):
        return
    source: Any = node.args[0]
    if any(memory_of(node) in map(memory_of, write.all_input_nodes) for write in editor.barriers_after(node)):
        return
    for user in list(node.users):
        if (
            _ignores_strides(user, value_of(source).is_contiguous())
            if name_of(node) == "contiguous"
            else _casts_back(user, value_of(source).dtype)
        ):
            user.replace_input_with(node, source)


def copy_before_sigmoid(editor: Editor, node: Node) -> None:
    """Moves the reshape of a per-head gate after its sigmoid, where it needs no copy."""
    found = call(node, "sigmoid", "input")
    joined: Any = found and found[0]
    if name_of(joined) not in ("reshape", "flatten") or len(joined.users) > 1 or joined.kwargs:
        return
    gate, *sizes = joined.args
    is_copied = memory_of(gate) != memory_of(joined) and piece_of(gate)
    if is_copied and joined.meta["segment"] == node.meta["segment"]:
        result = editor.add(node, name_of(joined), editor.add(node, "sigmoid", gate), *sizes)
        if value_of(result).is_contiguous():
            editor.take_over([node], [result])


def copy_for_cache(editor: Editor, node: Node) -> None:
    """Drops a `contiguous` ahead of a key-value cache, which copies its inputs anyway."""
    copy: Any = node.args[0] if node.target is marks.in_any_layout else None
    if call(copy, "contiguous", "input") and len(copy.users) == 1 and not editor.barriers_after(copy):
        editor.take_over([copy], [copy.args[0]])
