"""Cuts a checked graph into stages, and describes each native one to the core."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._ops import description as ops
from .._ops.plan import Program, new_program
from .._weights.scaled import origin_in_gemm
from .checks import Value, Values, wants_gradient, weight_of
from .nodes import Attention, Dense, GatedResidual, Norm, Projections, Rotary, Slot
from .stages import RECORDS, AttentionStage, NativeStage, Stage
from .steps import ATTENTION, Step, other_reads, token_reads

_SMALL_WEIGHT = 1 << 16
_SMALL_RANK = 16  # A node that recomputes still saves x A^T if x is at least this many times as wide.


def _codes(weight: Any) -> Tensor:
    return weight.codes


def _scale(weight: Any) -> Tensor:
    return weight.scale


def _transposed(weight: Tensor) -> Tensor:
    return weight.mT


def _dropout_mask(tokens: Tensor, width: int, dropout: float) -> Tensor:
    return tokens.new_empty((math.prod(tokens.shape[:-1]), width), dtype=torch.bool).bernoulli_(1 - dropout)


def _form(step: Step, is_output: bool = False) -> str:
    """The te_slot_form of its tokens."""
    if step.kind != ops.ROTARY:
        return "matrices" if step.kind == ops.BATCHED_LINEAR else "rows"
    return "heads" if not step.head_dim else "heads first" if is_output else "rows"


def _is_column_major(weight: Any, is_transposed: bool) -> bool:
    """Whether the weight is column-major. Its gradient must then be too, or autograd would copy it."""
    if isinstance(weight, Value):
        return is_transposed
    rows, columns = (-1, -2) if is_transposed else (-2, -1)
    return bool(weight.stride(rows) == 1 and weight.stride(columns) != 1)


def _measures_again(step: Step, values: Values) -> bool:
    """Whether backward should recompute the weights' amaxes, which for small ones beats saving them.

    Only a weight with one scale has an amax, so only then must a compiler know whether it is small.
    """
    if step.kind > ops.EXPERTS or step.precision.casts[1].rows or step.precision.casts[1].columns:
        return False
    return bool(math.prod(values[(step.down or step.layers[0]).weight].shape) <= _SMALL_WEIGHT)


class _Encoder:
    """Gives native slots to the steps of one stage. Each read of a parameter gets its own."""

    def __init__(self, values: Values, exported: Sequence[Slot], replayed: Sequence[Slot] | None) -> None:
        self.values, self.exported, self.replayed = values, exported, replayed
        self.codes, self.slots, self.rows = [0], [0], [0]  # For each native slot.
        self.tokens: dict[tuple[Slot, str], int] = {}
        self.roots: dict[Slot, Slot] = {}  # For a slot that the stage writes, an input with its tokens.
        self.preparations: list[tuple[int, Callable[..., Tensor], tuple[Any, ...]]] = []
        self.transposed: list[int] = []
        self.nodes: list[ops.NodeCode] = []
        self.numbers: list[float] = []

    def new(self, slot: Slot | None, is_differentiable: bool = True, flags: int = 0, rows: int = 0) -> int:
        if slot is None:
            return 0
        if is_differentiable:
            flags += ops.DTYPES.index(self.values[slot].dtype)
            flags += ops.WANTS_GRADIENT if wants_gradient(self.values, [slot]) else 0
        self.codes.append(flags)
        self.slots.append(slot)
        self.rows.append(rows)
        return len(self.slots) - 1

    def read(self, slot: Slot | None, form: str) -> int:
        if slot is None:
            return 0
        if (slot, form) not in self.tokens:
            self.tokens[slot, form] = self.new(slot)
        return self.tokens[slot, form]

    def write(self, slot: Slot, step: Step) -> int:
        self.roots[slot] = self.roots.get(step.tokens[0], step.tokens[0])
        flags = ops.IS_OUTPUT if slot in self.exported else 0
        flags += ops.IS_REPLAYED if self.replayed is not None and slot in self.replayed else 0
        self.tokens[slot, _form(step, True)] = self.new(slot, flags=flags)
        return len(self.slots) - 1

    def mask(self, step: Step, width: int, scaling: float, dropout: float) -> int:
        """Adds dropout's scale factor, and returns the slot of its mask, or 0 without dropout."""
        mask = self.new(self.roots.get(step.tokens[0], step.tokens[0]), False) if dropout > 0 else 0
        if mask:
            self.preparations.append((mask, _dropout_mask, (width, dropout)))
        self.numbers.append(scaling / (1 - dropout) if dropout < 1 else 0.0)
        return mask

    def layer(self, layer: Dense, step: Step, is_alone: bool, is_fp8: bool) -> ops.DenseCode:
        shape = weight_of(self.values, layer).shape
        keeps_layout = is_alone and (step.kind != ops.EXPERTS or layer.is_transposed)
        is_column_major = keeps_layout and _is_column_major(self.values[layer.weight], layer.is_transposed)
        weight = self.new(layer.weight, flags=ops.COLUMN_MAJOR if is_column_major else 0, rows=shape[-2])
        scale = self.new(layer.weight, False) if is_fp8 else 0
        if is_fp8:
            self.preparations.extend([(weight, _codes, ()), (scale, _scale, ())])
        if layer.is_transposed:
            self.preparations.extend([(own, _transposed, ()) for own in (weight, scale) if own])
            self.transposed.append(weight)
        if layer.lora is None:
            self.numbers.append(0.0)
            return ops.DenseCode(weight, scale, self.new(layer.bias))
        a, b, scaling, dropout = layer.lora
        mask = self.mask(step, shape[-1], scaling, dropout)
        return ops.DenseCode(weight, scale, self.new(layer.bias), self.new(a), self.new(b), mask)

    def gemm(
        self, step: Step, layers: Sequence[Dense], room: int, history: Slot | None
    ) -> tuple[Any, list[ops.DenseCode]]:
        weights = [self.values[layer.weight] for layer in layers]
        origin = origin_in_gemm(weights, step.precision.casts) if layers else None
        codes = [self.layer(layer, step, len(layers) == 1, origin is not None) for layer in layers]
        self.numbers.extend([0.0] * (room - len(layers)))
        ranks = [self.values[layer.lora.a].shape[-2] for layer in layers if layer.lora is not None]
        rank = sum([(rank + ops.RANK_STEP - 1) // ops.RANK_STEP * ops.RANK_STEP for rank in ranks])
        unused = [ops.DenseCode()] * (room - len(layers))
        return (self.new(history, False), rank, 1 if origin else 0), codes + unused

    def norm(self, norm: Norm | None) -> tuple[int, int, int]:
        self.numbers.extend([0.0, 0.0] if norm is None else [norm.eps, norm.weight_offset])
        return (
            (0, 0, 0)
            if norm is None
            else (ops.NORM_KINDS.index(norm.kind), self.new(norm.weight), self.new(norm.bias))
        )

    def level(self, step: Step, rank: int) -> int:
        """The step's te_recompute."""
        if self.replayed is None:
            saves_x = isinstance(step.node, Projections) and step.node.saves_x
            return ops.RECOMPUTE_CAST if saves_x else ops.RECOMPUTE_NONE
        rank *= self.values[step.tokens[1]].shape[-1] if step.kind == ops.EXPERTS else 1
        is_small = rank * _SMALL_RANK <= self.values[step.tokens[0]].shape[-1]
        return ops.RECOMPUTE_GEMMS if is_small else ops.RECOMPUTE_LORA

    def add(self, step: Step) -> None:
        node, form, (casts, dtype, delayed) = step.node, _form(step), step.precision
        x, second = [self.read(slot, form) for slot in (*step.tokens, None)[:2]]
        first_gemm, layers = self.gemm(step, step.layers, ops.MAX_PARTS, step.histories[0])
        down_gemm, down = self.gemm(step, [] if step.down is None else [step.down], 1, step.histories[1])
        norms = [self.norm(norm) for norm in (*step.norms, None)[:2]]
        indices, cos, sin = [self.new(slot, False) for slot in step.tables]
        residual = self.read(step.residual, form)
        factors = (node.scaling, node.dropout) if isinstance(node, GatedResidual) else (0.0, 0.0)
        gate, mask = self.new(step.gate), self.mask(step, self.values[step.tokens[0]].shape[-1], *factors)
        widths = node.widths if isinstance(node, Projections) and node.widths else (0, 0, 0)
        outputs = [(self.write(slot, step), widths[index]) for index, slot in enumerate(step.outputs)]
        code = ops.NodeCode(
            kind=step.kind,
            x=x,
            k=second if step.kind == ops.ROTARY else 0,
            probs=second if step.kind == ops.EXPERTS else 0,
            residual=residual,
            indices=indices,
            cos=cos,
            sin=sin,
            margin=0 if delayed is None else delayed[0],
            most_recent=1 if delayed is not None and delayed[1] else 0,
            dtype=ops.DTYPES.index(dtype),
            activation=ops.ACTIVATIONS.index(step.activation),
            measures_again=1 if self.replayed is None and _measures_again(step, self.values) else 0,
            recompute=self.level(step, first_gemm[1] + down_gemm[1]),
            interleaved=1 if isinstance(node, Rotary) and node.interleaved else 0,
            head_dim=step.head_dim,
            gate=gate,
            mask=mask,
            outputs=outputs + [(0, 0)] * (ops.MAX_PARTS - len(outputs)),
            gemms=(first_gemm, down_gemm),
            layers=layers + down,
            norms=norms,
            casts=ops.cast_codes(casts, dtype) if step.layers and dtype else [0] * 6,
        )
        self.nodes.append(code)

    def _stage(self, program: Program) -> NativeStage:
        """A replay also takes the records that forward gave, which are the first of backward's buffers."""
        slots, layout = self.slots, program.layout()
        results, exported = (
            (layout.replay, ops.IS_REPLAYED) if program.is_replay else (layout.forward, ops.IS_OUTPUT)
        )
        records = [RECORDS] * layout.forward.buffer_count if program.is_replay else []
        order, cuts = [*layout.inputs, *[0] * len(records)], []  # The native slot at each position.
        first = len(order)
        order += [value[0] if len(value) == 1 else 0 for value in results.values] + [0] * results.buffer_count
        buffers = [*range(len(layout.inputs), first), *range(len(order) - results.buffer_count, len(order))]
        for index, value in enumerate(results.values):
            if len(value) > 1:
                cuts.append((first + index, [self.values[slots[own]].shape[-1] for own in value]))
                order.extend(value)
        has_backward = program.is_replay or self.replayed is None
        saved = layout.saved if has_backward else ()
        shaped = [own for own in layout.inputs if has_backward and own not in (*saved, *layout.histories)]
        receivers = [own for own in sorted(self.tokens.values()) if self.codes[own] & ops.WANTS_GRADIENT]
        return NativeStage(
            program=program,
            inputs=(*[slots[own] for own in layout.inputs], *records),
            preparations=tuple(
                [(order.index(own), how, arguments) for own, how, arguments in self.preparations]
            ),
            cuts=tuple(cuts),
            outputs=tuple([(slots[own], order.index(own)) for own in order if self.codes[own] & exported]),
            saved=(*[order.index(own) for own in saved], *buffers),
            saved_slots=tuple([slots[own] for own in saved]),
            freed=tuple([len(saved) + index for index in layout.freed_buffers]),
            shaped=tuple([order.index(own) for own in shaped]),
            histories=tuple([slots[own] for own in layout.histories]),
            receivers=tuple([(1 << own, slots[own]) for own in receivers]),
            slots=tuple(slots),
            rows=tuple(self.rows),
            transposed=tuple(self.transposed),
        )

    def finish(self) -> NativeStage:
        has_gemm = any([node.layers[0].weight > 0 for node in self.nodes])  # noqa: C419
        program = new_program(ops.encode(self.codes, self.nodes), self.numbers, has_gemm)
        stage = self._stage(program)
        if self.replayed is None:
            return stage
        return stage._replace(replay=self._stage(program._replace(is_replay=True)))


def _count_slots(step: Step) -> int:
    """An upper bound on the step's native slots, counting FP8 scales and dropout masks."""
    extras = 2 * (len(step.layers) + (step.down is not None)) + (step.kind == ops.GATED_RESIDUAL)
    return len(token_reads(step)) + len(other_reads(step)) + len(step.outputs) + extras


def _joins(step: Step, stage: Sequence[Step]) -> bool:
    """Whether the step fits in the stage's native call, where a slot has one form and weights are inputs."""
    if step.kind == ATTENTION or stage[0].kind == ATTENTION or len(stage) == ops.MAX_NODES:
        return False
    written = {slot: _form(earlier, True) for earlier in stage for slot in earlier.outputs}
    if any(written.get(slot, _form(step)) != _form(step) for slot in token_reads(step)):
        return False
    has_room = sum([_count_slots(member) for member in (*stage, step)]) < ops.MAX_SLOTS
    return has_room and not any(slot in written for slot in other_reads(step))


def _stage_of(
    steps: Sequence[Step], values: Values, exported: Sequence[Slot], replayed: Sequence[Slot] | None
) -> Stage:
    node = steps[0].node
    if isinstance(node, Attention):
        wanted = tuple([wants_gradient(values, [slot]) for slot in node[:3]])
        return AttentionStage(
            node, wanted, tuple([len(values[slot].shape) == 3 for slot in node[:3]]), node[:4]
        )
    encoder = _Encoder(values, exported, replayed)
    for step in steps:
        encoder.add(step)
    return encoder.finish()


def encode_stages(
    steps: Sequence[Step], values: Values, outputs: Sequence[Slot], replayed: Sequence[Slot] | None
) -> list[tuple[Stage, list[Slot]]]:
    """Each stage, with the slots that nothing needs after it.

    Unless `replayed` is None the stages recompute, and their replay gives those outputs.
    """
    groups: list[list[Step]] = []
    for step in steps:
        if groups and _joins(step, groups[-1]):
            groups[-1].append(step)
        else:
            groups.append([step])
    written = [slot for step in steps for slot in step.outputs]
    stages, needed = [], list(outputs)
    for group in groups[::-1]:
        reads = [slot for step in group for slot in token_reads(step) + other_reads(step)]
        dead = [slot for slot in reads if slot in written and slot not in needed]
        stages.append((_stage_of(group, values, needed, replayed), dead))
        needed, replayed = needed + reads, None if replayed is None else [*replayed, *reads]
    return stages[::-1]
