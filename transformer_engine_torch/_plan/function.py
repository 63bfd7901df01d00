"""The autograd function that runs a plan's stages each way."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from .._base.torch_internals import retains_graph, take_saved, version_of
from .._base.transforms import refuse_double_backward
from .accumulation import grads_to_add_to, placeholder_for
from .nodes import Slot
from .stages import Pass, Stage


class Accumulator(Protocol):
    def begin(self) -> tuple[Tensor | None, Tensor | None]:
        """Where this pass adds the weight's gradient, if anywhere, and what autograd then gets for it."""


class Path(NamedTuple):
    """The operations and slots that one output depends on, as bit masks."""

    operations: int  # Those that plain modules would save tensors for.
    slots: int


class Schedule(NamedTuple):
    stages: tuple[tuple[Stage, list[Slot]], ...]  # Each with the slots that nothing needs after it.
    blanks: list[None]  # One for each slot that is no input.
    outputs: tuple[Slot, ...]
    constant_outputs: tuple[int, ...]  # The positions of those that depend on nothing that wants a gradient.
    paths: tuple[Path, ...]  # Of each output, if there are several.
    records: bool  # Whether any output wants a gradient.
    frees_early: bool  # Whether backward can free some of what was saved before it returns.
    takes_absent_gradients: bool  # Dynamo cannot trace that.
    has_histories: bool
    weight: Slot  # The one whose gradient an accumulator takes.
    large_weights: tuple[tuple[Slot, int], ...]  # For `grads_to_add_to`.


class _Kept(NamedTuple):
    """What a backward pass through only some outputs leaves for a pass through the others."""

    finished: int  # The operations that have run.
    tensors: list[Any]
    versions: list[int]


def _check_unchanged(ctx: Any, slots: int, owners: Sequence[Slot | None]) -> None:
    """As autograd checks what it saves itself, but only for the slots that this pass needs."""
    for slot, tensor, version in zip(owners, ctx.kept.tensors, ctx.kept.versions, strict=False):
        if slot is not None and slots >> slot & 1 and version_of(tensor) != version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace "
                f"operation: a tensor of shape {list(tensor.shape)}, since a backward through other outputs"
            )


def saved_for(
    ctx: Any, paths: Sequence[Path], dys: Sequence[Tensor | None], owners: Callable[[], Sequence[Slot | None]]
) -> tuple[list[Any], bool]:
    """The saved tensors of a node with several outputs, and whether this is their last use.

    Autograd frees them all after any pass. Plain modules would keep those behind an output that shares no
    operation with the pass, so in that case they stay on `ctx`.
    """
    used = slots = 0
    for path, dy in zip(paths, dys, strict=True):
        if dy is not None:
            used, slots = used | path.operations, slots | path.slots
    kept = getattr(ctx, "kept", None)
    if kept is not None and not used & kept.finished:
        _check_unchanged(ctx, slots, owners())
        saved, is_last, used = list(kept.tensors), not retains_graph(), used | kept.finished
    else:
        saved, is_last = take_saved(ctx)
    if retains_graph():
        return saved, False
    if not any(path.operations and not path.operations & used for path in paths):
        ctx.kept = _Kept(used, [], [])
        return saved, is_last
    tensors = [None if tensor is None else tensor.detach() for tensor in saved]  # An output would hold `ctx`.
    ctx.kept = _Kept(used, tensors, [0 if tensor is None else version_of(tensor) for tensor in tensors])
    return saved, False


def _histories_for_pass(ctx: Any) -> list[list[Tensor]]:
    """The amax histories that a backward pass reads and adds to.

    A later pass over the same call, such as a zero-bubble schedule's, gets copies of what the first found.
    So it uses the same scales, and the call adds one entry.
    """

    def copies(histories: list[list[Tensor]]) -> list[list[Tensor]]:
        return [[history.clone() for history in of_stage] for of_stage in histories]

    if hasattr(ctx, "first_histories"):
        return copies(ctx.first_histories)
    if retains_graph() or (hasattr(ctx, "kept") and ctx.kept.tensors):
        ctx.first_histories = copies(ctx.histories)
    return ctx.histories


States = list[tuple[int, Any]]  # For each stage: where its saved tensors begin, and its own state.


def finish_forward(ctx: Any, schedule: Schedule, values: list[Any], outputs: tuple[Any, ...]) -> None:
    if schedule.has_histories:  # Other calls add to them before backward, so they cannot be saved.
        ctx.histories = [[values[slot] for slot in stage.histories] for stage, _ in schedule.stages]
    if schedule.constant_outputs:
        ctx.mark_non_differentiable(*[outputs[index] for index in schedule.constant_outputs])
    if schedule.takes_absent_gradients:
        ctx.set_materialize_grads(False)


def run_backward(
    ctx: Any,
    schedule: Schedule,
    gradients: list[Any],
    saved: list[Any],
    states: States,
    is_last: bool,
    main_grad: Tensor | None = None,
) -> None:
    """Empties `saved`, so that each stage's tensors are freed as the next begins."""
    histories = _histories_for_pass(ctx) if schedule.has_histories else None
    sums = {} if main_grad is None else {schedule.weight: main_grad}
    if schedule.large_weights and main_grad is None:
        sums = grads_to_add_to(ctx, schedule.large_weights)
    summed: list[Slot] = []
    for index in range(len(states) - 1, -1, -1):
        start, state = states[index]
        own, saved[start:] = saved[start:], []
        run = Pass(is_last, [] if histories is None else histories[index], sums, summed)
        schedule.stages[index][0].backward(gradients, own, state, run)
    for slot in summed if main_grad is None else ():
        if gradients[slot] is None:
            gradients[slot] = placeholder_for(sums[slot])


def _owners(schedule: Schedule, states: States) -> list[Slot | None]:
    """The slot of each saved tensor that has one."""
    owners: list[Slot | None] = []
    for (stage, _), (start, _) in zip(schedule.stages, states, strict=True):
        owners = [*owners, *[None] * start][:start] + list(stage.saved_slots)
    return owners


class FusedLayers(torch.autograd.Function):
    """Without a `ctx`, forward saves nothing."""

    @staticmethod
    def forward(ctx: Any, schedule: Schedule, accumulator: Accumulator | None, *tensors: Any) -> Any:
        values, states = [*tensors, *schedule.blanks], []
        saved: list[Any] = []
        for stage, dead in schedule.stages:
            states.append((len(saved), stage.forward(values, saved if schedule.records else None)))
            for slot in dead:
                values[slot] = None
        outputs = tuple([values[slot] for slot in schedule.outputs])
        if schedule.records:
            ctx.save_for_backward(*saved)
            ctx.call = schedule, states, accumulator, len(tensors)
            finish_forward(ctx, schedule, values, outputs)
        return outputs

    @staticmethod
    def backward(ctx: Any, *dys: Tensor | None) -> Any:
        refuse_double_backward()
        schedule, states, accumulator, count = ctx.call
        gradients: list[Any] = [None] * count + schedule.blanks
        for index, slot in enumerate(schedule.outputs):
            gradients[slot] = dys[index]
        if schedule.paths:
            saved, is_last = saved_for(ctx, schedule.paths, dys, lambda: _owners(schedule, states))
        else:
            saved, is_last = take_saved(ctx) if schedule.frees_early else (list(ctx.saved_tensors), False)
        main_grad, placeholder = (
            (None, None) if accumulator is None or dys[0] is None else accumulator.begin()
        )
        run_backward(ctx, schedule, gradients, saved, states, is_last, main_grad)
        if main_grad is not None:
            gradients[schedule.weight] = placeholder
        return None, None, *gradients[:count]
