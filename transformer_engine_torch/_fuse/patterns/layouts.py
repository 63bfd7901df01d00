"""Heads as views of a layer's output, and giving a result its original's strides and dtype."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from .. import marks
from ..editor import Editor, step_of
from ..graphs import call, is_same, name_of, value_of

_VIEWS = ("transpose", "permute", "unsqueeze", "expand", "getitem", "reshape", "chunk", "split", "unflatten")
_GEMMS = ("scaled_dot_product_attention", "matmul", "bmm", "baddbmm", "einsum")


def unswapped(node: Any) -> Any:
    """What it is a view of, if it exchanges the axes of heads and of tokens. Else None."""
    if name_of(node) not in ("transpose", "permute") or value_of(node).dim() != 4 or node.kwargs:
        return None
    source, *dims = node.args
    dims = list(dims[0]) if isinstance(dims[0], (tuple, list)) else dims
    order = [dim % 4 if isinstance(dim, int) else None for dim in dims]
    return source if order in ([1, 2], [2, 1], [0, 2, 1, 3]) else None


def uncut(node: Any) -> Any:
    """The tensor whose last axis alone it cuts in two, or None."""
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
    if value_of(result).dtype != value_of(original).dtype:
        result = editor.add(before, "to", result, value_of(original).dtype)
    return editor.add(before, "contiguous", result) if is_strided else result


def _all_ends(user: Node, accepts: Callable[[Node], bool], passes: Callable[[Node], bool]) -> bool:
    if accepts(user):
        return True
    return passes(user) and all(_all_ends(each, accepts, passes) for each in user.users)


def _ignores_strides(user: Node) -> bool:
    def accepts(node: Node) -> bool:
        is_copied = name_of(node) in ("cat", "contiguous", "size") or node.target is marks.in_any_layout
        return is_copied or name_of(node) in _GEMMS or step_of(node) is not None

    return _all_ends(user, accepts, lambda node: name_of(node) in _VIEWS or uncut(node) is not None)


def _casts_back(user: Node, dtype: torch.dtype) -> bool:
    """Whether it only leads to GEMMs to which autocast gives that dtype."""
    return _all_ends(
        user,
        lambda node: name_of(node) in _GEMMS and value_of(node).dtype == dtype,
        lambda node: name_of(node) in (*_VIEWS, "view", "contiguous"),
    )


def needless_copy(editor: Editor, node: Node) -> None:
    if not node.meta.get("is_added") or name_of(node) not in ("to", "contiguous"):
        return
    source: Any = node.args[0]
    for user in list(node.users):
        if (
            _ignores_strides(user)
            if name_of(node) == "contiguous"
            else _casts_back(user, value_of(source).dtype)
        ):
            user.replace_input_with(node, source)
