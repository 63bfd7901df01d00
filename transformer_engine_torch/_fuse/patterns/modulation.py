"""Recognising `norm(x) * (1 + scale) + shift`, with a scale and a shift for each sample or each token."""

from collections.abc import Iterator
from typing import Any

from torch.fx import Node

from ..._plan.checks import shares_rows
from ..._plan.nodes import Norm
from ..editor import Editor
from ..graphs import Casts, call, is_plain, is_same, operands, value_of
from .norms import Normed, less_offset, norm_of


def is_shared_by_rows(factor: Any, x: Node) -> bool:
    return is_plain(factor, x) and shares_rows(value_of(factor).shape, value_of(x).shape, is_same)


def is_per_token(factor: Node) -> bool:
    """Whether the factor has a row for each token, so that computing with it costs a full pass."""
    return value_of(factor).dim() > 1 and not is_same(value_of(factor).shape[-2], 1)


def _sums_of_products(node: Any, casts: Casts) -> Iterator[tuple[Any, Any, Any]]:
    """Each way to read the node as `a * b + c`."""
    for product, addend in operands(node, "add"):
        yield from [(a, b, addend) for a, b in operands(casts(product), "mul")]
    if (found := call(node, "addcmul", "input", "tensor1", "tensor2")) is not None:
        yield from [(found[1], found[2], found[0]), (found[2], found[1], found[0])]


def _folded(editor: Editor, before: Node, own: Any, outer: Any) -> Any:
    """One norm with the effect of a norm's own weight and bias, and then of its modulation."""

    def widened(node: Node, offset: float) -> Node:
        wide = editor.add(before, "float", node)
        return editor.add(before, "add", wide, offset) if offset else wide

    scale = widened(outer.weight, outer.weight_offset)
    weight = (
        scale
        if own.weight is None
        else editor.add(before, "mul", scale, widened(own.weight, own.weight_offset))
    )
    bias = outer.bias if own.bias is None else editor.add(before, "mul", scale, own.bias)
    if own.bias is not None and outer.bias is not None:
        bias = editor.add(before, "add", bias, outer.bias)
    return outer._replace(weight=weight, bias=bias, weight_offset=0.0)


def _modulated(editor: Editor, node: Node, y: Any, scale: Any, shift: Any, casts: Casts) -> Normed | None:
    if (normed := norm_of(casts(y))) is None:
        return None
    (scale, offset), shift, own = less_offset(scale, casts), casts(shift), normed.norm
    if not is_shared_by_rows(scale, normed.x) or not casts.are_within(normed.x, node):
        return None
    if shift is not None and not (
        is_plain(shift, node) and is_same(value_of(shift).shape, value_of(scale).shape)
    ):
        return None
    norm = Norm(own.kind, own.eps, scale, shift, offset, is_modulated=True)
    if own.weight is None and own.bias is None:
        return Normed(normed.x, norm)
    return None if is_per_token(scale) else Normed(normed.x, _folded(editor, node, own, norm))


def modulated_norm_of(editor: Editor, node: Any) -> Normed | None:
    """It may add small nodes to the graph, which are pruned unless a step takes the norm."""
    if not is_plain(node):
        return None
    casts = Casts()
    inner = casts(node)
    readings = [*_sums_of_products(inner, casts), *[(*pair, None) for pair in operands(inner, "mul")]]
    return next(filter(None, (_modulated(editor, node, *reading, casts) for reading in readings)), None)
