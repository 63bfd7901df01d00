"""Latent attention: a narrow projection whose pieces are normalised and projected again, or rotated."""

from typing import Any

import torch
from torch.fx import Node

from ..._plan.nodes import Projections
from ..editor import Editor, outputs_of, step_of
from ..graphs import call, cast_source, is_last_axis, is_same, name_of, piece_of, value_of, width_of
from .dense import lone_layer, siblings
from .layouts import only_adds_axes
from .norms import norm_of


def layer_on_view(editor: Editor, node: Node) -> None:
    """A view that adds an axis goes after the layer, so that the layer can take in the norm before it."""
    step = lone_layer(node)
    if (
        step is None
        or not only_adds_axes(step.x)
        or len(step.x.users) > 1
        or not norm_of(x := step.x.args[0])
    ):
        return
    shape, leading = value_of(step.x).shape, range(value_of(x).dim())
    axis = next((axis for axis in leading if is_same(value_of(x).unsqueeze(axis).shape, shape)), None)
    if axis is not None and (
        outputs := editor.replace([node], step._replace(x=x), [value_of(node).squeeze(axis)])
    ):
        editor.take_over([node], [editor.add(node, "unsqueeze", outputs[0], axis)])


def down_projections(editor: Editor, node: Node) -> None:
    """The layer that makes a latent joins its siblings, which it could not do once `dense.pieces` cut it."""
    step = step_of(node, Projections)
    normed = step and norm_of(step.x.args[0] if only_adds_axes(step.x) else step.x)
    piece = normed and piece_of(normed.x)
    if down := piece and lone_layer(piece[0]):
        layers = [outputs_of(user)[0] for user in down.x.users if step_of(user, Projections)]
        siblings(editor, min(filter(lone_layer, layers)))


def _last_part(node: Any) -> Any:
    """The second part, if the node is a `cat` of two tensors along the last axis."""
    found = call(node, "cat", "tensors", dim=0) if getattr(node, "args", ()) else None
    is_pair = found and isinstance(found[0], (list, tuple)) and len(found[0]) == 2
    return found[0][1] if found and is_pair and is_last_axis(found[1], node) else None


def _takes_pairs_apart(node: Any) -> bool:
    """Whether it joins two halves, of which the first is computed from every second channel of a tensor."""
    if _last_part(node) is None or len({*node.args[0]}) < 2 or len({*map(width_of, node.args[0])}) > 1:
        return False
    factors = [factor for term in node.args[0][0].all_input_nodes for factor in term.all_input_nodes]
    return any(piece[1].step == 2 for piece in map(piece_of, factors) if piece)


def _halves_behind(heads: Any) -> tuple[Node, Node] | None:
    """The de-interleaving `cat` that gives these heads their last channels, and its user on that path."""
    user, part = heads, _last_part(heads)
    if part is None or len(heads.users) > 1:
        return None
    while (name_of(part) == "expand" or cast_source(part)) and len(part.users) == 1:
        user, part = part, part.args[0]
    return (part, user) if _takes_pairs_apart(part) and heads.args[0][0] is not part else None


def channels_in_pairs(editor: Editor, node: Node) -> None:
    """Rotated pairs that are put in two halves stay pairs, as the kernel writes them.

    Attention cannot tell, if its queries and its keys have their channels in the same order.
    """
    if name_of(node) != "scaled_dot_product_attention" or len(node.args) < 3 or len({*node.args[:3]}) < 3:
        return
    q, k = map(_halves_behind, node.args[:2])
    if not q or not k or width_of(q[0]) != width_of(k[0]):
        return
    if any(halves.meta["segment"] != node.meta["segment"] for halves, _ in (q, k)):
        return
    for halves, user in q, k:
        pairs = editor.add(halves, torch.stack, halves.all_input_nodes, -1)
        user.replace_input_with(halves, editor.add(halves, "flatten", pairs, -2))
        editor.erase([halves])
