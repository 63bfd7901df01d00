"""Dense layers: a mark, its bias, the layers that share its input, the pieces of its output, its residual."""

from typing import Any

from torch.fx import Node

from ..._functional.recipes import precision_of
from ..._ops.description import MAX_PARTS
from ..._plan.nodes import Dense, Mlp, Projections
from ...recipe import Recipe
from .. import marks
from ..choices import BROADCAST, GATE, WITHOUT_FP8
from ..editor import Editor, maker_of, outputs_of, step_of
from ..graphs import call, is_plain, is_same, name_of, number_of, operands, piece_of, value_of, width_of
from .broadcasts import is_broadcast
from .layouts import like_original
from .routers import is_gate


def recipe_of(editor: Editor, label: Any, weight: Node) -> Recipe:
    editor.labels.setdefault(weight, []).append(label)
    return editor.trace.marked[label].recipe


def layer(editor: Editor, node: Node) -> None:
    """Every mark becomes a step, even if nothing is fused with it."""
    if node.target is not marks.linear:
        return
    x, weight, bias, history, label, _ = arguments = list[Any](node.args)
    is_transposed = name_of(weight) == "t" and weight.meta["segment"] == node.meta["segment"]
    weight = weight.args[0] if is_transposed else weight
    marked = editor.trace.marked[label]
    if marked.recipe._choice not in ("", *WITHOUT_FP8) and is_plain(weight):
        recipe = BROADCAST if is_broadcast(node) else GATE if is_gate(node) else marked.recipe
        editor.trace.marked[label] = marked._replace(recipe=recipe)
    precision = precision_of(recipe_of(editor, label, weight), history, value_of(node).dtype)
    step = Projections(x, (Dense(weight, bias, None, is_transposed),), (), precision, history=history)
    if not editor.replace([node], step):
        raise RuntimeError(f"the layer that takes {arguments} has no plan")


def lone_layer(node: object) -> Any:
    """The step of one bare layer, if this is its whole output."""
    step = step_of(maker_of(node, Projections))
    is_bare = step is not None and step.norm is step.residual is step.widths is None
    return step if is_bare and len(step.layers) == 1 else None


def with_layer(step: Projections, **changes: Any) -> Projections:
    return step._replace(layers=(step.layers[0]._replace(**changes),))


def scaled_by(node: Any) -> tuple[Any, float] | None:
    """The tensor and the factor, if the node multiplies or divides by a number."""
    y, divisor = call(node, "div", "input", "other") or (None, None)
    if number := number_of(divisor):
        return y, 1 / number
    return next(((y, factor) for y, factor in operands(node, "mul") if number_of(factor) is not None), None)


def times_one(editor: Editor, node: Node) -> None:
    """Drops a multiplication by one of a layer's output that nothing else reads."""
    y, factor = scaled_by(node) or (node, None)
    if factor == 1 and lone_layer(y) and len(y.users) == 1 and y.meta["segment"] == node.meta["segment"]:
        editor.take_over([node], [y])


def bias(editor: Editor, node: Node) -> None:
    for y, vector in operands(node, "add"):
        step = lone_layer(y)
        if step is None or step.layers[0].bias is not None or not is_plain(vector, y):
            continue
        if (
            is_same(value_of(vector).shape, value_of(y).shape[-1:])
            and value_of(vector).dtype == value_of(y).dtype
        ):
            editor.replace([node], with_layer(step, bias=vector))
            return


def pieces(editor: Editor, node: Node) -> None:
    """A layer whose output is only cut up, as that of joined queries, keys and values is."""
    if (step := lone_layer(node)) is None:
        return
    users = [
        reader
        for user in node.users
        for reader in (user.users if name_of(user) in ("chunk", "split") else [user])
    ]
    found = {user: piece[1] for user in users if (piece := piece_of(user)) and piece[0] is node}
    ordered = sorted(found, key=lambda user: found[user].start)
    channels = [channel for user in ordered for channel in found[user]]
    tiles = len(found) == len(users) and all(found.values()) and channels == list(range(width_of(node)))
    if tiles and 1 < len(found) <= MAX_PARTS:
        editor.replace(ordered, step._replace(widths=tuple(len(found[user]) for user in ordered)))


def can_share_gemm(a: Projections, b: Projections) -> bool:
    origins = [getattr(value_of(step.layers[0].weight), "origin", None) for step in (a, b)]
    return a.x is b.x and a.precision == b.precision and origins[0] == origins[1]


def _meet_again(editor: Editor, a: Node, b: Node) -> bool:
    """Whether two outputs get gradients from a common result. If not, their layers stay separate.

    What follows a graph break is not known. There the plan itself keeps their gradients apart.
    """
    if not (value_of(a).requires_grad and value_of(b).requires_grad):
        return True
    first, second = editor.gradient_roots(a), editor.gradient_roots(b)
    return bool(first & second or (editor.ends_in_break and first and second))


def siblings(editor: Editor, node: Node) -> None:
    """Layers on one input, as one GEMM."""
    if (step := lone_layer(node)) is None:
        return
    results = [outputs_of(user)[0] for user in sorted(step.x.users) if step_of(user, Projections)]
    others = [
        output
        for output in results
        if output > node and lone_layer(output) and can_share_gemm(step, lone_layer(output))
    ]
    others = [output for output in others if output.meta["segment"] == node.meta["segment"]]
    group = [node, *[output for output in others if _meet_again(editor, node, output)]][:MAX_PARTS]
    if len(group) == 1:
        return
    merged = step._replace(layers=tuple(lone_layer(output).layers[0] for output in group))
    if outputs := editor.replace(group, merged, [value_of(output) for output in group]):
        restored = [
            like_original(editor, node, *pair, is_strided=True) for pair in zip(outputs, group, strict=True)
        ]
        editor.take_over(group, restored)


def is_residual(residual: Any, y: Node, total: Node) -> bool:
    if residual is y or not is_plain(residual, y) or not value_of(total).is_contiguous():
        return False
    return bool(value_of(residual).shape == value_of(y).shape)  # The sum has guarded on this already.


def residual(editor: Editor, node: Node) -> None:
    """A sum with the output of a layer or an MLP. Of two such outputs, the later one takes the other."""
    pairs = [pair for pair in operands(node, "add") if maker_of(pair[0], Projections, Mlp)]
    for y, other in sorted(pairs, reverse=True):
        step, is_whole = step_of(maker_of(y)), len(outputs_of(maker_of(y))) == 1
        if is_whole and step.residual is None and is_residual(other, y, node):  # noqa: SIM102
            if editor.replace([node], step._replace(residual=other)):
                return
