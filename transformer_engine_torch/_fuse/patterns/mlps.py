"""Two layers with an activation between them: dense ones, and experts."""

import functools
from typing import Any

from torch.fx import Node
from torch.nn import functional

from ..._functional.grouped_mlp import project_down, project_up
from ..._functional.recipes import precision_of
from ..._plan.nodes import Dense, Experts, Lora, Mlp
from .. import marks
from ..editor import Editor, maker_of
from ..graphs import Casts, is_same, name_of, piece_of, value_of, walk, width_of
from .activations import Activated, activated
from .dense import can_share_gemm, lone_layer, recipe_of
from .layouts import like_original

_APPROXIMATIONS = {"gelu": "none", "gelu_tanh": "tanh"}


def _joined(hidden: Activated) -> Node | None:
    """The tensor whose first half is the gate, and whose second half is up."""
    gate, up = piece_of(hidden.gate), piece_of(hidden.up)
    if gate is None or up is None or gate[0] is not up[0]:
        return None
    half, odd = divmod(width_of(gate[0]), 2)
    return gate[0] if not odd and (gate[1], up[1]) == (range(half), range(half, 2 * half)) else None


def _first_layers(hidden: Activated) -> list[Any]:
    """The steps of the layers that feed the activation, the gate's first, or an empty list."""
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


def written_out_gelu(editor: Editor, node: Node) -> None:
    """Replaces a spelled-out GELU with torch's one kernel, where a dropout keeps it out of an MLP."""
    x = Casts()(getattr(lone_layer(node), "x", None))
    result: Any = x.all_input_nodes[0] if name_of(x) == "dropout" and editor.trace.is_ours else None
    hidden = result and activated(result)
    if not hidden or hidden.activation not in _APPROXIMATIONS:
        return
    inputs = [x for x in hidden[1:] if x is not None]
    inside = list(walk([result], lambda inner: [x for x in inner.all_input_nodes if x not in inputs]))
    is_alike = all(maker_of(x) and is_same(value_of(x).stride(), value_of(result).stride()) for x in inputs)
    if (
        is_alike
        and "gelu" not in map(name_of, inside)
        and min(inside).meta["segment"] == node.meta["segment"]
    ):
        y = editor.add(result, functional.gelu, hidden.gate, approximate=_APPROXIMATIONS[hidden.activation])
        y = y if hidden.up is None else editor.add(result, "mul", y, hidden.up)
        editor.take_over([result], [like_original(editor, result, y, result, is_strided=False)])


def _stack(weight: Any, lora: Any) -> Dense:
    return Dense(weight, lora=None if lora is None else Lora(*lora))


def experts(editor: Editor, node: Node) -> None:
    """Fuses the experts' two marks. With an activation that no kernel has, they run as two grouped layers."""
    if node.target is not marks.experts_down:
        return
    rows, index, probs, down, down_lora, label = list[Any](node.args)
    up: Any = next(
        other for other in editor.graph.nodes if other.target is marks.experts_up and other.args[4] == label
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
