"""Checkpointing a block's captured graph, in place of the block.

A graph that is one plan recomputes itself. Any other runs under torch's checkpoint, with its plans on a tape.
A call that is no whole graph is refused before any of it has run.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, fx
from torch.autograd.graph import saved_tensors_hooks
from torch.fx import Node
from torch.utils.checkpoint import checkpoint

from .._base.torch_internals import saving_hooks
from .._plan.steps import parameters, step_of, token_reads
from .._plan.tape import taped
from .graphs import cast_source, is_barrier, memory_of, name_of, needs_gradient, number_of, operands, value_of
from .records import Record

IN_PLAN = "recomputed in its plan"
AS_GRAPH = "recomputed as a graph"

# Autograd saves no tensor for these.
_LINEAR = {"add", "sub", "neg", "getitem", "view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"}
_LINEAR |= {"t", "transpose", "permute", "expand", "contiguous", "clone", "split", "chunk"}


class _Current(threading.local):
    wanted: Record | None = None  # Of the block whose graph is to be checkpointed.


current = _Current()


class NotWhole(BaseException):
    """The call cannot be checkpointed as one graph. No decorator of a `forward` may catch this."""


def refuse_unless_whole() -> None:
    """Raises if the block is being checkpointed as a graph. Call it before any of it runs as plain Python."""
    if current.wanted is not None:
        raise NotWhole


def _is_plan(node: Node) -> bool:
    return hasattr(node.target, "graph")


def _saves_nothing(node: Node) -> bool:
    if is_barrier(node):
        return False
    if node.op in ("placeholder", "output") or not needs_gradient(node):
        return True
    if name_of(node) == "getitem" and any(
        isinstance(value_of(index), Tensor) for index in node.all_input_nodes[1:]
    ):
        return False
    is_scaled = any(number_of(factor) is not None for _, factor in operands(node, "mul"))
    return name_of(node) in _LINEAR or is_scaled or cast_source(node) is not None


def _is_alone(call: Any, nodes: Sequence[Node]) -> bool:
    """Whether the plan's inputs are all that backward needs, and hold no more than the graph's own."""
    graph, given = call.target.graph, {memory_of(node) for node in nodes if node.op == "placeholder"}
    large = {slot for step in map(step_of, graph.nodes) for slot in token_reads(step) + parameters(step)}
    return (
        all(_saves_nothing(node) for node in nodes if node is not call)
        and all(memory_of(source) in given for slot, source in enumerate(call.args) if slot in large)
        and sum(value.requires_grad for value in value_of(call)) <= 1  # Or it may have to run node by node.
    )


def _run_to_its_end(forward: Callable[..., Any], *tensors: Any) -> Any:
    """Runs a graph that may switch a mode, such as autocast, which an exception would leave switched.

    A checkpoint stops its recomputation by raising from its packing hook, so that waits for the graph's end.
    """
    if (hooks := saving_hooks()) is None:
        return forward(*tensors)
    raised: list[Exception] = []

    def pack(tensor: Tensor) -> Any:
        try:
            return None if raised else hooks[0](tensor)
        except Exception as error:
            raised.append(error)

    with saved_tensors_hooks(pack, hooks[1]):
        result = forward(*tensors)
    if raised:
        raise raised.pop()
    return result


def checkpointable(graph: fx.Graph, forward: Callable[..., Any]) -> Callable[..., Any]:
    """The graph's `forward`, which is checkpointed whenever that is `wanted`."""
    nodes = list(graph.nodes)
    calls = list(filter(_is_plan, nodes))
    is_one_plan = len(calls) == 1 and _is_alone(calls[0], nodes)
    if any(is_barrier(node) and not name_of(node) for node in nodes if node not in calls):
        forward = functools.partial(_run_to_its_end, forward)

    def run(*tensors: Any) -> Any:
        if (record := current.wanted) is None:
            return forward(*tensors)
        record.checkpointing = IN_PLAN if is_one_plan else AS_GRAPH
        if is_one_plan:
            return taped(forward)(*tensors)
        return checkpoint(taped(forward), *tensors, use_reentrant=False)

    return run
