"""Attention between two steps, so that a block can be one autograd node."""

from typing import Any

from torch.fx import Node

from ..._plan.nodes import Attention, Projections
from ..editor import Editor, maker_of, step_of
from ..graphs import call, cast_source, is_plain, is_same, name_of, number_of, value_of, width_of
from .layouts import uncopied, uncut, unswapped

_OPTIONS = {"attn_mask": None, "dropout_p": 0.0, "is_causal": False, "scale": None, "enable_gqa": False}


def _attention_behind(node: Any) -> Any:
    """The call whose heads this node puts side by side again, or None."""
    node = uncopied(node)
    if name_of(node) not in ("view", "reshape", "flatten") or value_of(node).dim() != 3:
        return None
    heads = node.args[0]
    found = uncopied(unswapped(uncopied(heads)))
    is_joined = (
        is_same(value_of(heads).shape[:2], value_of(node).shape[:2])
        and value_of(heads).dtype == value_of(node).dtype
    )
    return found if is_joined and name_of(found) == "scaled_dot_product_attention" else None


def _output_behind(node: Any, result: Node) -> Any:
    """The output of a step that these heads come from, in a shape that the plan takes. Else None."""
    is_first = True
    while maker_of(node := uncopied(node)) is None:
        if (source := unswapped(node)) is not None:
            node, is_first = source, not is_first
        elif node.meta.get("is_added") and cast_source(node) is not None:
            node = cast_source(node)
        elif not is_first and maker_of(uncopied(uncut(node))) is not None:
            node, is_first = uncut(node), True
        else:
            return None
    return node if is_first and is_plain(node) and value_of(node).dtype == value_of(result).dtype else None


def attention(editor: Editor, node: Node) -> None:
    """The user's compiler has no use for this, and may have kernels of its own."""
    result: Any = _attention_behind(node) if editor.trace.is_ours else None
    found = call(result, "scaled_dot_product_attention", "query", "key", "value", **_OPTIONS)
    if found is None or not value_of(node).is_contiguous():
        return
    *heads, mask, dropout, is_causal, scale, is_grouped = found
    q, k, v = shapes = [value_of(each).shape for each in heads]
    if mask is not None or dropout != 0 or not isinstance(is_causal, bool) or scale != number_of(scale):
        return
    fits = {*map(len, shapes)} == {4} and is_same(k, v) and is_same(q[::3], k[::3])
    if not fits or not (is_grouped or is_same(q[1], k[1])):
        return
    sources = [_output_behind(each, result) for each in heads]
    if None not in sources:
        editor.replace([node], Attention(*sources, -1, width_of(result), is_causal, scale))  # type: ignore[call-arg]


def output_projection(editor: Editor, node: Node) -> None:
    """Attention saves its output, so the layer after it need not save an FP8 copy too."""
    step = step_of(node, Projections)
    if step and step.norm is None and (maker_of(step.x, Attention) or _attention_behind(step.x)):
        node.args = (step._replace(saves_x=not editor.barriers_after(node)),)
