"""Two layers with an activation between them: dense ones, and experts."""

import functools
from typing import Any

from torch.fx import Node

from ..._functional.grouped_mlp import project_down, project_up
from ..._functional.recipes import precision_of
from ..._plan.nodes import Dense, Experts, Lora, Mlp
from .. import marks
from ..editor import Editor
from ..graphs import is_same, piece_of, value_of, width_of
from .activations import Activated, activated
from .dense import can_share_gemm, lone_layer, recipe_of


def _joined(hidden: Activated) -> Node | None:
    """The tensor whose first half is the gate, and whose second half is up."""
    gate, up = piece_of(hidden.gate), piece_of(hidden.up)
    if gate is None or up is None or gate[0] is not up[0]:
        return None
    half, odd = divmod(width_of(gate[0]), 2)
    return gate[0] if not odd and (gate[1], up[1]) == (range(half), range(half, 2 * half)) else None


def _first_layers(hidden: Activated) -> list[Any]:
    """Their steps, the gate's first, or none."""
    if hidden.up is None or _joined(hidden):
        return list(filter(None, [lone_layer(_joined(hidden) or hidden.gate)]))
    gate, up = lone_layer(hidden.gate), lone_layer(hidden.up)
    are_alike = gate and up and is_same(value_of(hidden.gate).shape, value_of(hidden.up).shape)
    return [gate, up] if are_alike and can_share_gemm(gate, up) else []


def mlp(editor: Editor, node: Node) -> None:
    down = lone_layer(node)
    hidden = down and activated(down.x)
    first = _first_layers(hidden) if hidden else []
    if not hidden or not first or first[0].precision != down.precision:
        return
    layers = tuple(step.layers[0] for step in first)
    histories = None if down.history is None else (first[0].history, down.history)
    is_gated = hidden.up is not None
    step = Mlp(first[0].x, layers, hidden.activation, is_gated, down.layers[0], -1, down.precision)
    editor.replace([node], step._replace(histories=histories))


def _stack(weight: Any, lora: Any) -> Dense:
    return Dense(weight, lora=None if lora is None else Lora(*lora))


def experts(editor: Editor, node: Node) -> None:
    """Around an activation that no kernel has, they run as two grouped layers."""
    if node.target is not marks.experts_down:
        return
    rows, index, probs, down, down_lora, label = list[Any](node.args)
    up: Any = next(
        each for each in editor.graph.nodes if each.target is marks.experts_up and each.args[4] == label
    )
    x, _, gate_up, gate_up_lora, *_ = up.args
    recipe, hidden = recipe_of(editor, label, down), activated(rows)
    if hidden is not None and _joined(hidden) is up:
        weights = _stack(gate_up, gate_up_lora), hidden.activation, _stack(down, down_lora)
        step = Experts(x, index, probs, *weights, -1, precision_of(recipe, None, value_of(node).dtype))
        if editor.replace([node], step):
            return
    for mark, function, count in ((up, project_up, 4), (node, project_down, 5)):
        mark.target, mark.args = (
            functools.wraps(function)(functools.partial(function, recipe)),
            mark.args[:count],
        )
