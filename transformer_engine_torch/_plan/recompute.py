"""A plan that saves only its inputs and its small records, and replays its stages for backward."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base.pipelines import SUMMING_SCHEDULES
from .._base.torch_internals import apply_eagerly, retains_graph, take_saved
from .._base.transforms import refuse_double_backward
from .function import Schedule, States, finish_forward, run_backward, saved_for
from .nodes import Graph
from .plan import Outputs, Plan
from .stages import RECORDS, NativeStage
from .steps import has_dropout, step_of


class Replay(NamedTuple):
    """What backward takes."""

    schedule: Schedule
    saved: list[Any]
    states: States


class Memo:
    """What one call's forward leaves for its replay. A checkpoint drops only saved tensors, so not this."""

    def __init__(self) -> None:
        self.records: list[Tensor | None] = []  # Each stage's saved amaxes and other small values.
        self.random_state: Tensor | None = None  # The generator's state ahead of dropout.
        self.replay: Replay | None = None  # If it has run ahead of backward.


def _generator(graph: Graph, tensors: Sequence[Tensor]) -> torch.Generator | None:
    """The generator that the graph draws from, if it has dropout."""
    if not any(map(has_dropout, graph.nodes)):
        return None
    device = tensors[step_of(graph.nodes[0]).tokens[0]].device
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


@contextlib.contextmanager
def _drawing_from(generator: torch.Generator, state: Tensor) -> Iterator[None]:
    before = generator.get_state()
    generator.set_state(state)
    try:
        yield
    finally:
        generator.set_state(before)


def _schedule_of_replay(plan: Plan) -> Schedule:
    stages = [(getattr(stage, "replay", None) or stage, dead) for stage, dead in plan.schedule.stages]
    return plan.schedule._replace(stages=tuple(stages))


def _run_forward(schedule: Schedule, memo: Memo, values: list[Any]) -> None:
    """Attention is asked to save as well, so that it takes the kernel which its replay will take."""
    for stage, dead in schedule.stages:
        saved: list[Any] = []
        stage.forward(values, saved)
        memo.records.append(saved[0] if saved and type(stage) is NativeStage else None)
        for slot in dead:
            values[slot] = None


def _run_replay(schedule: Schedule, memo: Memo, values: list[Any]) -> Replay:
    replay = Replay(schedule, [], [])
    values.append(None)
    for (stage, dead), records in zip(schedule.stages, memo.records, strict=True):
        values[RECORDS] = records
        replay.states.append((len(replay.saved), stage.forward(values, replay.saved)))
        for slot in dead:
            values[slot] = None
    return replay


class RecomputingPlan(Plan):
    """Backward replays it, short of the GEMMs that only its outputs need."""

    def __init__(self, graph: Graph, tensors: Sequence[Tensor]) -> None:
        super().__init__(graph, tensors, replayed=())
        self.graph, self.generator = graph, _generator(graph, tensors)
        self.histories = {slot for stage, _ in self.schedule.stages for slot in stage.histories}
        self.short_replay = _schedule_of_replay(self)
        self.whole_replay: Schedule | None = None  # It gives the outputs too.

    def _saves_as_usual(self) -> bool:
        return not self.schedule.records or (self.unfused is not None and hasattr(*SUMMING_SCHEDULES))

    def _apply(self, function: Any, memo: Memo, tensors: Sequence[Tensor]) -> Outputs:
        outputs = apply_eagerly(function, True, self, memo, *tensors)
        return outputs if self.returned is None else self._arranged(outputs, tensors, self.returned)

    def run(self, memo: Memo, tensors: Sequence[Tensor]) -> Outputs:
        return self(*tensors) if self._saves_as_usual() else self._apply(RecomputedLayers, memo, tensors)

    def run_again(self, memo: Memo, tensors: Sequence[Tensor]) -> Outputs:
        """As torch's checkpoint recomputes a call of `run`.

        That stops once the last tensor is saved again, so saving comes first. The outputs are then computed
        only if something after this plan has saved a tensor.
        """
        if self._saves_as_usual():
            return self(*tensors)
        apply_eagerly(_Saving, True, *self.saved_inputs(tensors))
        if self.whole_replay is None:
            self.whole_replay = _schedule_of_replay(Plan(self.graph, tensors, replayed=self.graph.outputs))
        return self._apply(_Replaying, memo, tensors)

    def saved_inputs(self, tensors: Sequence[Tensor]) -> Sequence[Any]:
        if not self.histories:
            return tensors
        return [None if slot in self.histories else tensor for slot, tensor in enumerate(tensors)]

    def replay_in_backward(self, ctx: Any, inputs: list[Any]) -> Replay:
        values = inputs + self.schedule.blanks
        for (stage, _), histories in zip(self.schedule.stages, getattr(ctx, "histories", ()), strict=False):
            for slot, history in zip(stage.histories, histories, strict=True):
                values[slot] = history
        if self.generator is None:
            return _run_replay(self.short_replay, ctx.memo, values)
        with _drawing_from(self.generator, ctx.memo.random_state):
            return _run_replay(self.short_replay, ctx.memo, values)


def _finish(ctx: Any, schedule: Schedule, values: list[Any]) -> Outputs:
    outputs = tuple([values[slot] for slot in schedule.outputs])
    finish_forward(ctx, schedule, values, outputs)
    return outputs


class _Saving(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *tensors: Any) -> Outputs:
        ctx.save_for_backward(*tensors)
        return ()


class _Replaying(torch.autograd.Function):
    """It has no backward, since a checkpoint drops the graph of its recomputation."""

    @staticmethod
    def forward(ctx: Any, plan: Any, memo: Memo, *tensors: Any) -> Outputs:
        values = [*tensors, *plan.schedule.blanks]
        memo.replay = _run_replay(plan.whole_replay, memo, values)
        return _finish(ctx, plan.schedule, values)


class RecomputedLayers(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: RecomputingPlan, memo: Memo, *tensors: Any) -> Outputs:
        values = [*tensors, *plan.schedule.blanks]
        memo.random_state = None if plan.generator is None else plan.generator.get_state()
        _run_forward(plan.schedule, memo, values)
        ctx.save_for_backward(*plan.saved_inputs(tensors))
        ctx.plan, ctx.memo = plan, memo
        return _finish(ctx, plan.schedule, values)

    @staticmethod
    def backward(ctx: Any, *dys: Tensor | None) -> Any:
        refuse_double_backward()
        plan, memo, count = ctx.plan, ctx.memo, len(ctx.needs_input_grad) - 2
        paths = plan.schedule.paths
        # Under torch's checkpoint, reading the saved tensors calls `run_again`.
        inputs, is_last = saved_for(ctx, paths, dys, lambda: range(count)) if paths else take_saved(ctx)
        schedule, saved, states = memo.replay or plan.replay_in_backward(ctx, inputs)
        del inputs
        if not paths or is_last or retains_graph():
            memo.replay, ctx.memo = None, None if is_last else memo
        frees_replay = memo.replay is None  # Or else a pass through other outputs will need it.
        gradients: list[Any] = [None] * count + schedule.blanks
        for index, slot in enumerate(schedule.outputs):
            gradients[slot] = dys[index]
        run_backward(ctx, schedule, gradients, saved if frees_replay else list(saved), states, frees_replay)
        return None, None, *gradients[:count]
