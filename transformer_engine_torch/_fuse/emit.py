"""Turning a graph's steps into plans. Steps that follow from one another become one plan."""

import operator
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from .._base.torch_internals import is_traced
from .._plan.nodes import Experts, Graph, Projections, Rotary
from .._plan.plan import build
from .._plan.steps import has_dropout
from .._plan.tape import Plans, running
from .editor import Editor, maker_of, nodes_in, outputs_of, step_of
from .graphs import memory_of, value_of

_MAX_STEPS = 16  # A plan returns all its gradients at once, which delays their reduction among ranks.

Region = list[Node]


def _extends(editor: Editor, region: Region, node: Node, placed: set[Node]) -> bool:
    """Moves a step to the end of a region, if it leads to the same results. The `placed` steps stay."""
    first, last = region[0], region[-1]
    if len(region) >= _MAX_STEPS or node.meta["segment"] != first.meta["segment"]:
        return False
    if editor.gradient_roots(node) != (editor.gradient_roots(last) or editor.gradient_roots(node)):
        return False
    if has_dropout(step_of(node)) and editor.draws_between(last, node):
        return False
    outside = [member for member in node.all_input_nodes if maker_of(member) not in region]
    if not editor.hoist(outside, first, placed):
        return False
    for member in reversed([node, *outputs_of(node)]):
        outputs_of(last)[-1].append(member)
    return True


def _home(regions: list[Region], node: Node) -> Region | None:
    """The last region that the step continues. One that only feeds other steps may join its neighbour."""
    makers = set(map(maker_of, node.all_input_nodes))
    feeds_steps = all(step_of(user) for output in outputs_of(node) for user in output.users)
    neighbour = regions[-1] if regions and feeds_steps else None
    return next((region for region in reversed(regions) if not makers.isdisjoint(region)), neighbour)


def _regions(editor: Editor) -> list[Region]:
    """Groups the steps into plans. Under the user's compiler, which schedules them, each is its own plan."""
    regions: list[Region] = []
    placed: set[Node] = set()
    for node in [candidate for candidate in editor.graph.nodes if step_of(candidate)]:
        home = _home(regions, node) if editor.trace.is_ours else None
        if home and _extends(editor, home, node, placed):
            home.append(node)
        else:
            regions.append([node])
        placed.add(node)
    return regions


def _with_outputs(step: Any, slots: list[int]) -> Any:
    if isinstance(step, Rotary):
        return step._replace(
            heads=tuple(heads._replace(output=slot) for heads, slot in zip(step.heads, slots, strict=True))
        )
    return (
        step._replace(outputs=tuple(slots))
        if isinstance(step, Projections)
        else step._replace(output=slots[0])
    )


def _later_residuals(editor: Editor, region: Region) -> list[Node]:
    """Steps that add a norm's input to what follows from that norm. Their gradient can join the norm's."""
    step = step_of(region[0], Projections)
    if not editor.trace.is_ours or step is None or step.norm is None or not value_of(step.x).requires_grad:
        return []
    later = [
        user
        for user in step.x.users
        if user > region[-1] and getattr(step_of(user), "residual", None) is step.x
    ]
    roots = editor.gradient_roots(region[-1])
    return [
        user
        for user in later
        if user.meta["segment"] == region[0].meta["segment"] and editor.gradient_roots(user) <= roots
    ]


def _guard_saved_input(editor: Editor, node: Node) -> None:
    """Clones the input that LoRA or experts save, if it is written later. torch may have saved a copy."""
    step = step_of(node)
    has_lora = any(layer.lora is not None for layer in getattr(step, "layers", ()))
    if (has_lora or isinstance(step, Experts)) and getattr(step, "norm", None) is None:
        written = [
            memory_of(source) for barrier in editor.barriers_after(node) for source in barrier.all_input_nodes
        ]
        if memory_of(step.x) in written:
            node.args = (step._replace(x=editor.add(node, "clone", step.x)),)


def _runner(graph: Graph, is_ours: bool) -> Callable[..., tuple[Tensor, ...]]:
    """A function that runs the graph. Dynamo's guards make all calls alike, so it keeps the first plan."""
    kept: Any = None
    recomputing: Plans = {}

    def run_plan(*tensors: Tensor) -> tuple[Tensor, ...]:
        nonlocal kept
        if (tape := running.tape) is not None and is_ours and tape.takes_plans():
            return tape.run(graph, recomputing, tensors)
        if kept is not None:
            return kept(*tensors)
        plan = build(graph, tensors)
        kept = None if is_traced() else plan
        return plan(*tensors)

    vars(run_plan)["graph"] = graph
    # For calls in which other inputs need gradients.
    vars(run_plan)["anew"] = lambda: _runner(graph, is_ours)
    return run_plan


def _emit(editor: Editor, region: Region) -> None:
    made = [output for node in region for output in outputs_of(node)]
    inputs = [value for value in dict.fromkeys(nodes_in([node.args for node in region])) if value not in made]
    slots = {value: slot for slot, value in enumerate([*inputs, *made])}
    steps = [
        _with_outputs(map_arg(step_of(node), slots.__getitem__), [slots[value] for value in outputs_of(node)])  # type: ignore[arg-type]
        for node in region
    ]
    used = [value for value in made if set(value.users) - set(region)] or outputs_of(region[-1])
    residuals = _later_residuals(editor, region)
    returned = [*used, step_of(region[0]).x] if residuals else used
    graph = Graph(tuple(steps), tuple(slots[value] for value in returned))
    with editor.graph.inserting_before(region[0]):
        call = editor.graph.call_function(_runner(graph, editor.trace.is_ours), tuple(inputs))
        results = [editor.graph.call_function(operator.getitem, (call, i)) for i in range(len(returned))]
    call.meta.update(region[0].meta, example_value=tuple(map(value_of, returned)))
    for result, old in zip(results, returned, strict=True):
        result.meta.update(example_value=value_of(old), segment=call.meta["segment"])
    for user in residuals:
        user.args = (step_of(user)._replace(residual=results[-1]),)
    for old, result in zip(used, results, strict=False):
        old.replace_all_uses_with(result, lambda user: user not in region)
    for node in reversed(region):
        for value in (*outputs_of(node), node):
            editor.graph.erase_node(value)


def emit(editor: Editor) -> None:
    for node in [candidate for candidate in editor.graph.nodes if step_of(candidate)]:
        _guard_saved_input(editor, node)
    for region in _regions(editor):
        _emit(editor, region)
