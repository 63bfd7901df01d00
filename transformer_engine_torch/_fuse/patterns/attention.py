"""Attention between two steps, so that a block can be one autograd node; and attention within sequences."""

from typing import Any

from torch.fx import Node

from ..._plan import varlen
from ..._plan.nodes import Attention, Projections
from ..editor import Editor, maker_of, step_of
from ..graphs import call, cast_source, is_plain, is_same, name_of, number_of, operands, value_of, width_of
from ..sequences import is_stand_in, sequences_of
from .layouts import uncopied, uncut, unswapped

_LAYOUTS = ("view", "reshape", "unflatten", "transpose", "permute", "contiguous")
_OPTIONS = {"attn_mask": None, "dropout_p": 0.0, "is_causal": False, "scale": None, "enable_gqa": False}


def _arguments(node: Any) -> list[Any] | None:
    return call(node, "scaled_dot_product_attention", "query", "key", "value", **_OPTIONS)


def _unrepeated(node: Any) -> Any:
    """The heads of which this repeats each in turn, for grouped queries. Else None."""
    expanded = node.args[0] if name_of(node) in ("reshape", "view", "flatten") else None
    spread = expanded.args[0] if expanded is not None and name_of(expanded) == "expand" else None
    if spread is None or name_of(spread) not in ("getitem", "unsqueeze") or value_of(node).dim() != 4:
        return None
    source = spread.args[0]
    if not is_plain(source) or value_of(source).dim() != 4 or value_of(expanded).dim() != 5:
        return None
    (batch, heads, *rest), repeats = value_of(source).shape, value_of(expanded).shape[2]
    is_spread = is_same(value_of(spread).shape, (batch, heads, 1, *rest))
    return source if is_spread and is_same(value_of(node).shape, (batch, heads * repeats, *rest)) else None


def repeated_keys(editor: Editor, node: Node) -> None:
    """Drops the repetition of keys and values: unlike masked attention, ours takes grouped queries."""
    found = _arguments(node)
    if found is None or not is_stand_in(found[3]):
        return
    k, v = _unrepeated(found[1]), _unrepeated(found[2])
    if k is None or v is None or not is_same(value_of(k).shape[1], value_of(v).shape[1]):
        return
    if k.meta["segment"] == v.meta["segment"] == node.meta["segment"]:
        node.args = found[0], k, v
        node.kwargs = dict(zip(_OPTIONS, found[3:], strict=True)) | {"enable_gqa": True}
        editor.erase(found[1:3])


def _factor_behind(heads: Any) -> tuple[Any, Any] | None:
    """The product of a layer's output and a positive number, and both, if only these heads read either."""
    while len(heads.users) == 1 and name_of(heads) in _LAYOUTS and heads.args:
        heads = heads.args[0]
    for x, factor in operands(heads, "mul") if len(heads.users) == 1 else ():
        if (number_of(factor) or 0) > 0 and maker_of(uncopied(x)) and len(x.users) == 1:
            return (heads, (x, factor)) if is_same(value_of(x).stride(), value_of(heads).stride()) else None
    return None


def scaled_queries(editor: Editor, node: Node) -> None:
    """Folds a constant factor of the queries into attention's own scale."""
    found = _arguments(node)
    if found is None or any(found[0] is other for other in found[1:4]) or found[6] != number_of(found[6]):
        return
    if (scaled := _factor_behind(found[0])) and scaled[0].meta["segment"] == node.meta["segment"]:
        product, (x, factor) = scaled
        scale = factor * (width_of(found[0]) ** -0.5 if found[6] is None else found[6])
        node.args, node.kwargs = (
            tuple(found[:3]),
            dict(zip(_OPTIONS, found[3:], strict=True)) | {"scale": scale},
        )
        editor.take_over([product], [x])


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


def _is_within_sequences(arguments: list[Any]) -> bool:
    """Whether its mask stands for sequences, and its queries and keys are all the tokens of those."""
    *heads, mask, _, is_causal, _, is_grouped = arguments
    if not is_stand_in(mask) or is_causal is not False or not all(map(is_plain, heads)):
        return False
    q, k, v = shapes = [value_of(x).shape for x in heads]
    tokens = mask.meta["tokens"]
    fits = all(len(shape) == 4 and is_same(shape[::2], tokens) for shape in shapes)
    return fits and is_same(k[1], v[1]) and (is_grouped or is_same(q[1], k[1]))


def attention(editor: Editor, node: Node) -> None:
    """Makes attention a step, except under the user's compiler, which may have kernels of its own."""
    result: Any = _attention_behind(node) if editor.trace.is_ours else None
    found = _arguments(result)
    if found is None or not value_of(node).is_contiguous():
        return
    *heads, mask, dropout, is_causal, scale, is_grouped = found
    q, k, v = shapes = [value_of(x).shape for x in heads]
    if dropout != 0 or not isinstance(is_causal, bool) or scale != number_of(scale):
        return
    if mask is not None and not _is_within_sequences(found):
        return
    fits = {*map(len, shapes)} == {4} and is_same(k, v) and is_same(q[::3], k[::3])
    if not fits or not (is_grouped or is_same(q[1], k[1])):
        return
    sources = [_output_behind(x, result) for x in heads]
    if None not in sources:
        sequences: Any = mask and sequences_of(mask)
        editor.replace([node], Attention(*sources, -1, width_of(result), is_causal, scale, sequences))  # type: ignore[call-arg]


def within_sequences(editor: Editor, node: Node) -> None:
    """Attention that no plan has taken, since it has dropout or torch's own operators around it."""
    found = _arguments(node)
    if found is None or not _is_within_sequences(found):
        return
    dtype = value_of(node).dtype  # Autocast may have cast the heads.
    heads = [x if value_of(x).dtype == dtype else editor.add(node, "to", x, dtype) for x in found[:3]]
    node.target, node.args, node.kwargs = (
        varlen.attention,
        (*heads, *sequences_of(found[3]), found[6], found[4]),
        {},
    )


def output_projection(editor: Editor, node: Node) -> None:
    """Attention saves its output, so the layer after it need not save an FP8 copy too."""
    step = step_of(node, Projections)
    if step and step.norm is None and (maker_of(step.x, Attention) or _attention_behind(step.x)):
        node.args = (step._replace(saves_x=not editor.barriers_after(node)),)
