"""Changing a graph without changing its meaning. Every pattern goes through `Editor.replace`.

A step is a node of a plan, in the graph: it has the graph's nodes where a plan has slots, and no outputs.
Barriers cut the graph into segments. Within one, no tensor is written and no mode changes, so a value is the
same wherever it is computed. A step takes in nodes of one segment only.
"""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node
from torch.fx.node import map_arg

from .._base.torch_internals import python_dispatcher
from .._plan.steps import has_dropout
from . import marks
from .graphs import is_barrier, is_random, needs_gradient, value_of, walk


def run_step(step: Any) -> tuple[Tensor, ...]:
    """The target of a step's node, until that is emitted."""
    raise NotImplementedError


def step_of(node: object, *kinds: type) -> Any:
    """The step that this node is, if it is of one of these kinds, or of any."""
    if not isinstance(node, Node) or node.target is not run_step:
        return None
    return node.args[0] if not kinds or type(node.args[0]) in kinds else None


def maker_of(node: object, *kinds: type) -> Any:
    """The node of the step whose output this is."""
    if not isinstance(node, Node) or node.target is not operator.getitem:
        return None
    return node.args[0] if step_of(node.args[0], *kinds) else None


def outputs_of(node: Node) -> list[Node]:
    return node.meta["outputs"]


def nodes_in(arguments: Any) -> list[Node]:
    found: list[Node] = []
    map_arg(arguments, found.append)  # type: ignore[arg-type]
    return found


class Editor:
    def __init__(self, graph: fx.Graph, trace: marks.Trace, ends_in_break: bool) -> None:
        self.graph, self.trace, self.ends_in_break = graph, trace, ends_in_break
        self._made: dict[object, Node] = {}
        self.erased: set[Node] = set()
        self.labels: dict[Node, list[int]] = {}  # By weight, the labels of the layers that use it.
        self.count_segments()

    def count_segments(self) -> None:
        """Numbers each node's segment. A barrier is a segment of its own, with an odd number."""
        segment = 0
        for node in self.graph.nodes:
            node.meta["segment"] = segment + is_barrier(node)
            segment += 2 * is_barrier(node)

    def barriers_after(self, node: Node) -> list[Node]:
        return [other for other in self.graph.nodes if other > node and other.meta["segment"] % 2]

    def add(self, before: Node, function: Callable[..., Any] | str, *args: Any, **options: str) -> Node:
        """A pure call of a function or a method. Unless a step comes to use it, `prune` removes it again."""
        key = function, repr((args, options)), before.meta["segment"]
        made = self._made.get(key)
        if made is not None and made not in self.erased and self.hoist([made], before, set()):
            return made
        values: Any = map_arg(args, value_of)
        with self.graph.inserting_before(before), python_dispatcher():
            if isinstance(function, str):
                node = self.graph.call_method(function, args, {**options})
                value = getattr(values[0], function)(*values[1:], **options)
            else:
                node = self.graph.call_function(function, args, {**options})
                value = function(*values, **options)
        node.meta.update(example_value=value, segment=before.meta["segment"], is_added=True)
        self._made[key] = node
        return node

    def keep(self, node: Node) -> Node:
        """Makes an added node, and those that it reads, like any of the graph's own."""
        for added in list(walk([node], _adapted_from)):
            added.meta.pop("is_added", None)
        return node

    def draws_between(self, first: Node, last: Node) -> bool:
        """Whether a random draw lies between the nodes. Draws must keep their order."""
        between = [node for node in self.graph.nodes if first < node < last]
        return any(has_dropout(step_of(node)) if step_of(node) else is_random(node) for node in between)

    def erase(self, nodes: Iterable[Node]) -> None:
        """Erases the nodes that are unused, and then whatever only they used."""
        pending = [node for node in nodes if node not in self.erased]
        while pending:
            node = pending.pop()
            if node.users or node in self.erased or node.op == "placeholder" or node.meta["segment"] % 2:
                continue
            is_output = maker_of(node) is not None
            if is_output and any(member.users for member in outputs_of(maker_of(node))):
                continue
            dead = [*outputs_of(maker_of(node)), maker_of(node)] if is_output else [node]
            pending += dead[-1].all_input_nodes
            for member in dead:
                self.graph.erase_node(member)
                self.erased.add(member)

    def prune(self) -> None:
        self.erase([node for node in self.graph.nodes if node.meta.get("is_added")])

    def hoist(self, nodes: Iterable[Node], before: Node, avoiding: set[Node]) -> bool:
        """Moves these nodes, and what they need, ahead of another. False if that could change a value."""

        def late(candidates: Iterable[Node]) -> list[Node]:
            return [member for member in candidates if member >= before]

        moved = set(walk(late(nodes), lambda node: late(node.all_input_nodes)))
        moved.update(output for node in list(moved) if step_of(node) for output in outputs_of(node))
        if moved & avoiding or before in moved:
            return False
        if any(member.meta["segment"] != before.meta["segment"] or is_random(member) for member in moved):
            return False
        for node in sorted(moved):
            before.prepend(node)
        return True

    def replace(self, roots: Sequence[Node], step: Any, values: Sequence[Tensor] = ()) -> list[Node] | None:
        """Puts a step in place of all that lies between its inputs and these results. None if it cannot.

        It returns the step's outputs, which have taken over the results' users. With `values`, which are like
        the outputs where those are not like the results, that is left to the caller.
        """
        inputs = set(walk(nodes_in(step), _adapted_from))
        inside = set(walk(roots, lambda node: [source for source in _sources(node) if source not in inputs]))
        first = min(roots)
        if any(node.meta["segment"] != first.meta["segment"] for node in inside) or inputs & set(roots):
            return None
        if not _runs_once(inside, set(roots), inputs) or not self.hoist(inputs, first, inside):
            return None
        outputs = self._insert(first, step, values or [value_of(root) for root in roots])
        if not values:
            self.take_over(roots, outputs)
        return outputs

    def take_over(self, roots: Sequence[Node], outputs: Sequence[Node]) -> None:
        for root, output in zip(roots, outputs, strict=True):
            root.replace_all_uses_with(output)
        self.erase([*roots])

    def _insert(self, before: Node, step: Any, values: Sequence[Tensor]) -> list[Node]:
        with self.graph.inserting_before(before):
            node = self.graph.call_function(run_step, (step,))
            outputs = [self.graph.call_function(operator.getitem, (node, i)) for i in range(len(values))]
        shared: dict[str, Any] = {
            key: before.meta[key]
            for key in ("segment", "stack_trace", "nn_module_stack")
            if key in before.meta
        }
        node.meta.update(shared, example_value=tuple(values), outputs=outputs)
        for output, value in zip(outputs, values, strict=True):
            output.meta.update(shared, example_value=value)
        return outputs

    def gradient_roots(self, node: Node) -> frozenset[Node]:
        """The graph's results that would send this node a gradient."""

        def users(later: Node) -> list[Node]:
            return [
                user for user in later.users if _has_gradient(user) and user.target is not marks.in_any_layout
            ]

        reached = walk([node], users)
        return frozenset(
            later
            for later in reached
            if later.meta["segment"] % 2 or any(user.op == "output" for user in later.users)
        )


def _has_gradient(node: Node) -> bool:
    return bool(node.meta["segment"] % 2) or needs_gradient(node)


def _adapted_from(node: Node) -> list[Node]:
    """A step may read an added copy or view, where the nodes that it replaces read the original."""
    return node.all_input_nodes if "is_added" in node.meta else []


def _sources(node: Node) -> list[Node]:
    """The nodes that it is computed from, less the graph's inputs and any sizes."""
    computed = [source for source in node.all_input_nodes if source.op != "placeholder"]
    return [source for source in computed if not isinstance(value_of(source), (torch.SymInt, torch.Size))]


def _runs_once(inside: set[Node], roots: set[Node], inputs: set[Node]) -> bool:
    """Whether each GEMM and each random draw inside will be gone. Anything else may be computed twice."""
    costly = [node for node in inside if step_of(node) or is_random(node) or node.target is marks.experts_up]
    reached = walk(costly, lambda node: [] if node in roots or node not in inside else node.users)
    return all(
        node in inside or (maker_of(node) and not node.users and node not in inputs) for node in reached
    )
