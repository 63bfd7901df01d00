"""The stages of a plan: native calls, and attention between them.

Forward reads and writes `values`, and backward `gradients`, both lists by the graph's slots. Forward adds
to `saved`, unless that is None, and returns a state. Backward gets both back.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .._ops.plan import Program
from . import varlen
from .attention import State, attend, attend_backward
from .nodes import Attention, Slot
from .varlen import Sequences

Positions = tuple[int, ...]

RECORDS = -1  # The slot from which a replay reads the buffer that its forward saved.


class Pass(NamedTuple):
    """What a backward pass tells a stage."""

    is_last: bool
    histories: Sequence[Tensor]
    sums: dict[Slot, Tensor]  # To which these weights' gradients are added in place.
    summed: list[Slot]  # The stage adds those that a gradient has reached.


class NativeStage(NamedTuple):
    """A position counts the operator's inputs, then its results, then the parts that are cut from those."""

    program: Program
    inputs: tuple[Slot, ...]
    preparations: tuple[tuple[int, Callable[..., Tensor], tuple[Any, ...]], ...]  # What an input becomes.
    cuts: tuple[tuple[int, list[int]], ...]
    outputs: tuple[tuple[Slot, int], ...]
    saved: Positions
    saved_slots: tuple[Slot, ...]  # Of the first of those. The rest are buffers.
    freed: Positions  # Among the saved.
    shaped: Positions  # The inputs of which backward needs only the shape.
    histories: tuple[Slot, ...]
    receivers: tuple[tuple[int, Slot], ...]  # The native bit of each slot that may be given a gradient.
    slots: tuple[Slot, ...]  # For each native slot.
    rows: tuple[int, ...]  # For each native slot that is a weight.
    transposed: tuple[int, ...]  # The native slots of weights that came as [in, out].
    replay: Any = None  # If it recomputes, the stage that saves all the rest and runs backward.

    def forward(self, values: list[Any], saved: list[Any] | None) -> list[int]:
        tensors = [values[slot] for slot in self.inputs]
        for position, prepare, arguments in self.preparations:
            tensors[position] = prepare(tensors[position], *arguments)
        tensors = [*tensors, *self.program.forward(tensors)]
        for position, widths in self.cuts:
            tensors.extend(tensors[position].unsafe_split_with_sizes(widths, -1))
        for slot, position in self.outputs:
            values[slot] = tensors[position]
        sizes: list[int] = []
        if saved is not None:
            saved.extend([tensors[position] for position in self.saved])
            for position in self.shaped:
                sizes.extend((tensors[position].ndim, *tensors[position].shape))
        return sizes

    def backward(self, gradients: list[Any], saved: list[Any], sizes: list[int], run: Pass) -> None:
        frees_saved, written, given, accumulated, found = run.is_last, [*run.histories], 0, 0, []
        for bit, slot in self.receivers:
            if gradients[slot] is not None:
                given += bit
                found.append(gradients[slot])
                gradients[slot] = None
        for own, _ in self.program.routes(given, 0)[2] if run.sums else ():
            if self.rows[own] and (slot := self.slots[own]) in run.sums:
                accumulated += 1 << own
                written.append(run.sums[slot].mT if own in self.transposed else run.sums[slot])
                run.summed.append(slot)
        runs, cuts, places = self.program.routes(given, accumulated)
        # The core frees a buffer by emptying it. Pass an alias, in case a saving hook holds it.
        for position in self.freed if frees_saved and runs else ():
            saved[position] = saved[position].data
        if runs:
            found = (
                self.program.backward(saved + found, written, sizes, given, accumulated, frees_saved) + found
            )
        for position, weights in cuts:
            found.extend(found[position].unsafe_split_with_sizes([self.rows[weight] for weight in weights]))
        for own, position in places:
            slot = self.slots[own]
            gradient = found[position].mT if own in self.transposed else found[position]
            gradients[slot] = gradient if gradients[slot] is None else gradients[slot] + gradient


def _split_heads(x: Tensor, head_dim: int) -> Tensor:
    """As [B, heads, S, head_dim]. One `as_strided` costs the host less than two views."""
    if x.dim() == 4:
        return x
    (rows, length, width), (row, token, channel) = x.shape, x.stride()
    return x.as_strided(
        (rows, width // head_dim, length, head_dim), (row, head_dim * channel, token, channel)
    )


def _merge_heads(x: Tensor) -> Tensor:
    rows, heads, length, head_dim = x.shape
    width = heads * head_dim
    if x.stride() == (length * width, head_dim, width, 1):
        return x.as_strided((rows, length, width), (length * width, width, 1))
    return x.transpose(1, 2).flatten(2)


class AttentionStage(NamedTuple):
    """Runs attention over whole rows, or within the node's sequences."""

    node: Attention
    wanted: tuple[bool, ...]  # Whether each of q, k and v wants a gradient.
    are_merged: tuple[bool, ...]  # Whether each comes as [B, S, heads * head_dim].
    saved_slots: tuple[Slot, ...]
    histories: tuple[Slot, ...] = ()

    def forward(self, values: list[Any], saved: list[Any] | None) -> State | Sequences:
        node, saved = self.node, saved if True in self.wanted else None
        if node.sequences is not None:
            return self._forward_within(Sequences(*[values[slot] for slot in node.sequences]), values, saved)
        q, k, v = [_split_heads(values[slot], node.head_dim) for slot in node[:3]]
        out, others, state = attend(q, k, v, node.is_causal, node.scale, saved is not None)
        values[node.output] = _merge_heads(out).detach()  # A returned view could not be written to.
        if saved is not None:
            saved.extend((q, k, v, out if state.kernel else None, *others))
        return state

    def _forward_within(self, sequences: Sequences, values: list[Any], saved: list[Any] | None) -> Sequences:
        node = self.node
        heads = [values[slot] for slot in node[:3]]
        results = varlen.forward(heads, node.head_dim, sequences, node.scale)
        values[node.output] = results[0]
        if saved is not None:
            saved.extend((*heads, *results))
        return sequences

    def _gradients(self, d_out: Tensor, saved: list[Any], state: State | Sequences) -> Sequence[Tensor]:
        """Of q, k and v, each in the form in which it came."""
        head_dim = self.node.head_dim
        if isinstance(state, Sequences):
            return varlen.backward(d_out, saved, head_dim, state, self.node.scale)
        q, k, v, out, *others = saved
        results = attend_backward(_split_heads(d_out, head_dim), q, k, v, out, tuple(others), state)
        return [
            _merge_heads(x) if is_merged else x for x, is_merged in zip(results, self.are_merged, strict=True)
        ]

    def backward(self, gradients: list[Any], saved: list[Any], state: State | Sequences, run: Pass) -> None:
        node = self.node
        d_out, gradients[node.output] = gradients[node.output], None
        if d_out is None or True not in self.wanted:
            return
        results = self._gradients(
            d_out if d_out.dtype == saved[0].dtype else d_out.to(saved[0].dtype), saved, state
        )
        for slot, gradient, is_wanted in zip(node[:3], results, self.wanted, strict=True):
            if is_wanted:
                gradients[slot] = gradient if gradients[slot] is None else gradients[slot] + gradient


Stage = NativeStage | AttentionStage
