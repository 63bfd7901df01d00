"""Building a plan from a graph, and calling it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._base.pipelines import SUMMING_SCHEDULES
from .._base.torch_internals import refuse_transforms
from .._ops.registry import apply_function
from .accumulation import is_worthwhile
from .checks import Values, check_step, wants_gradient, weight_of
from .encoding import encode_stages
from .function import Accumulator, FusedLayers, Path, Schedule
from .nodes import Graph, Node, Projections, Rotary, Slot
from .steps import Step, norm_parameters, other_reads, parameters, present, sources, step_of, token_reads

Outputs = tuple[Tensor, ...]


def _paths(steps: Sequence[Step], values: Values, outputs: Sequence[Slot]) -> tuple[Path, ...]:
    """Each layer and each rotation is an operation of its own, and so is a norm that several layers share."""
    paths = [Path(0, 1 << slot) for slot in range(len(values))]
    for number, step in enumerate(steps):
        is_shared = len(step.tokens) == 1 and step.norms[0] is not None
        is_shared = is_shared and wants_gradient(values, [step.tokens[0], *norm_parameters(step.norms[0])])
        for index, slot in enumerate(step.outputs):
            own = 0 if len(step.layers) == 1 else index
            operations = (
                wants_gradient(values, sources(step, index)) << 4 * number + own | is_shared << 4 * number + 3
            )
            slots = 1 << slot
            for source in present([*sources(step, index), step.residual, *step.tables]):
                operations, slots = operations | paths[source].operations, slots | paths[source].slots
            paths[slot] = Path(operations, slots)
    return tuple(paths[slot] for slot in outputs)


def _large_weights(steps: Sequence[Step], tensors: Sequence[Any]) -> tuple[tuple[Slot, int], ...]:
    """Each trained weight and its place among the tensors, if any is large. Small ones may share its GEMM."""
    slots = [layer.weight for step in steps for layer in (*step.layers, step.down) if layer is not None]
    trained = [slot for slot in slots if slot < len(tensors) and tensors[slot].requires_grad]
    if not any([is_worthwhile(tensors[slot]) for slot in trained]):  # noqa: C419
        return ()
    return tuple((slot, sum(isinstance(value, Tensor) for value in tensors[:slot])) for slot in trained)


def _blank_values(steps: Sequence[Step], tensors: Sequence[Any]) -> Values:
    count = max([len(tensors)] + [slot + 1 for step in steps for slot in step.outputs])
    return [*tensors, *[None] * (count - len(tensors))]


class Plan:
    """Runs a graph as one autograd node, on tensors like those that it was built on."""

    def __init__(self, graph: Graph, tensors: Sequence[Any], replayed: Sequence[Slot] | None = None) -> None:
        steps = [step_of(node) for node in graph.nodes]
        values = _blank_values(steps, tensors)
        steps = [check_step(step, values) for step in steps]
        written = [slot for step in steps for slot in step.outputs]
        outputs: list[Slot] = []  # An input that wants no gradient goes round the function.
        for slot in graph.outputs:
            if slot not in outputs and (slot in written or wants_gradient(values, [slot])):
                outputs.append(slot)
        constant = [index for index, slot in enumerate(outputs) if not wants_gradient(values, [slot])]
        records = len(constant) < len(outputs)
        stages = encode_stages(steps, values, outputs, replayed if records else None)
        has_paths = records and len(outputs) > 1 and not torch.compiler.is_compiling()
        self.schedule = Schedule(
            stages=tuple(stages),
            blanks=[None] * (len(values) - len(tensors)),
            outputs=tuple(outputs),
            constant_outputs=tuple(constant),
            paths=_paths(steps, values, outputs) if has_paths else (),
            records=records,
            frees_early=len(stages) > 1 or any(step.down is not None for step in steps),
            takes_absent_gradients=not torch.compiler.is_dynamo_compiling(),
            has_histories=any([step.histories[0] is not None for step in steps]),  # noqa: C419
            weight=steps[0].layers[0].weight if steps and steps[0].layers else 0,
            large_weights=_large_weights(steps, tensors),
        )
        self.returned = None if tuple(outputs) == tuple(graph.outputs) else graph.outputs
        trains = wants_gradient(values, [slot for step in steps for slot in parameters(step)])
        self.unfused = NodeByNode(graph) if trains and len(outputs) - len(constant) > 1 else None

    def __call__(self, *tensors: Any, accumulator: Accumulator | None = None) -> Outputs:
        """An `accumulator` is for a graph of one linear layer."""
        if self.unfused is not None and hasattr(*SUMMING_SCHEDULES):
            return self.unfused(*tensors)
        outputs = apply_function(FusedLayers, self.schedule.records, self.schedule, accumulator, *tensors)
        return outputs if self.returned is None else self._arranged(outputs, tensors, self.returned)

    def _arranged(self, outputs: Outputs, tensors: Sequence[Any], returned: Sequence[Slot]) -> Outputs:
        own = self.schedule.outputs
        return tuple([outputs[own.index(slot)] if slot in own else tensors[slot] for slot in returned])


class NodeByNode:
    """Runs each node as a plan of its own, and cuts the outputs of projections apart outside it.

    Dynamo allows no aliases among an autograd function's inputs and outputs. And some pipeline schedules
    need a node with parameters to have one differentiable output.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.plans: dict[tuple[int, ...], Plan] = {}  # By the slots that they write.

    def _run(self, node: Node, values: Values) -> None:
        step = step_of(node)
        reads = token_reads(step) + other_reads(step)
        tensors = [value if slot in reads else None for slot, value in enumerate(values)]
        is_cut = len(step.outputs) > 1 and isinstance(node, Projections)
        if step.outputs not in self.plans:
            whole = node._replace(outputs=step.outputs[:1], widths=None) if is_cut else node  # type: ignore[call-arg]
            self.plans[step.outputs] = Plan(Graph((whole,), step_of(whole).outputs), tensors)
        outputs: Sequence[Tensor] = self.plans[step.outputs](*tensors)
        if is_cut and isinstance(node, Projections):
            rows = [weight_of(values, layer).shape[0] for layer in node.layers]
            outputs = outputs[0].unsafe_split_with_sizes(node.widths or rows, -1)
        for slot, output in zip(step.outputs, outputs, strict=True):
            values[slot] = output

    def __call__(self, *tensors: Any) -> Outputs:
        values = _blank_values([step_of(node) for node in self.graph.nodes], tensors)
        for node in self.graph.nodes:
            if isinstance(node, Rotary) and hasattr(*SUMMING_SCHEDULES):
                for heads in node.heads:
                    self._run(node._replace(heads=(heads,)), values)
            else:
                self._run(node, values)
        return tuple([values[slot] for slot in self.graph.outputs])


def build(graph: Graph, tensors: Sequence[Any]) -> Callable[..., Outputs]:
    """Checks a graph against its inputs. The plan holds no tensor, and takes any tokens."""
    refuse_transforms(())
    if torch.compiler.is_dynamo_compiling() and (len(graph.nodes) > 1 or len(graph.outputs) > 1):
        return NodeByNode(graph)
    return Plan(graph, tensors)
