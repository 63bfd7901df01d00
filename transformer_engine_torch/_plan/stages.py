"""The stages of a plan: native calls, and attention between them.

Forward reads and writes `values`, and backward `gradients`, both lists by the graph's slots. Forward returns
the tensors to save and a state, which backward gets back.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .._ops.plan import Program
from .attention import attend, attend_backward
from .nodes import Attention, Slot

Positions = tuple[int, ...]


class Backward(NamedTuple):
    """What one backward pass tells its stages."""

    frees_saved: bool
    histories: Sequence[Sequence[Tensor]]  # Of each stage.
    main_grad: Tensor | None  # What a lone linear layer adds its weight's gradient to.


def add_gradient(gradients: list[Any], slot: Slot, gradient: Tensor) -> None:
    gradients[slot] = gradient if gradients[slot] is None else gradients[slot] + gradient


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
    weight_bit: int  # Of the first weight.

    def forward(self, values: list[Any], records: bool) -> Any:
        tensors = [values[slot] for slot in self.inputs]
        for position, prepare, arguments in self.preparations:
            tensors[position] = prepare(tensors[position], *arguments)
        tensors = [*tensors, *self.program.forward(tensors)]
        for position, widths in self.cuts:
            tensors.extend(tensors[position].unsafe_split_with_sizes(widths, -1))
        for slot, position in self.outputs:
            values[slot] = tensors[position]
        if not records:
            return None
        sizes: list[int] = []
        for position in self.shaped:
            shape = tensors[position].shape
            sizes.extend((len(shape), *shape))
        return [tensors[position] for position in self.saved], sizes

    def backward(
        self, gradients: list[Any], saved: list[Any], sizes: list[int], index: int, run: Backward
    ) -> None:
        given, found = 0, []
        for bit, slot in self.receivers:
            if gradients[slot] is not None:
                given += bit
                found.append(gradients[slot])
                gradients[slot] = None
        accumulated = 0 if run.main_grad is None else self.weight_bit
        runs, cuts, places = self.program.routes(given, accumulated)
        if runs:
            # The core frees a buffer by emptying it. An alias spares whatever a saving hook still holds.
            for position in self.freed if run.frees_saved else ():
                saved[position] = saved[position].data
            written = [*run.histories[index]] if run.histories else []
            if run.main_grad is not None:
                written.append(run.main_grad)
            found = (
                self.program.backward(saved + found, written, sizes, given, accumulated, run.frees_saved)
                + found
            )
        for position, weights in cuts:
            found.extend(found[position].unsafe_split_with_sizes([self.rows[weight] for weight in weights]))
        for own, position in places:
            add_gradient(
                gradients, self.slots[own], found[position].mT if own in self.transposed else found[position]
            )


def _split_heads(tensor: Tensor, head_dim: int) -> Tensor:
    if tensor.dim() == 4:
        return tensor
    batch, tokens, width = tensor.shape
    return tensor.view(batch, tokens, width // head_dim, head_dim).transpose(1, 2)


def _merge_heads(tensor: Tensor) -> Tensor:
    return tensor.transpose(1, 2).flatten(2)


class AttentionStage(NamedTuple):
    node: Attention
    wanted: tuple[bool, ...]  # Whether each of q, k and v wants a gradient.
    are_merged: tuple[bool, ...]  # Whether each comes as [B, S, heads * head_dim].
    saved_slots: tuple[Slot, ...]
    histories: tuple[Slot, ...] = ()

    def forward(self, values: list[Any], records: bool) -> Any:
        node, records = self.node, records and True in self.wanted
        q, k, v = [_split_heads(values[slot], node.head_dim) for slot in node[:3]]
        out, saved, state = attend(q, k, v, node.is_causal, node.scale, records)
        values[node.output] = _merge_heads(out)
        return ([q, k, v, out, *saved], state) if records else ([], None)

    def backward(self, gradients: list[Any], saved: list[Any], state: Any, index: int, run: Backward) -> None:
        node = self.node
        d_out, gradients[node.output] = gradients[node.output], None
        if d_out is None or True not in self.wanted:
            return
        q, k, v, out = saved[:4]
        d_out = _split_heads(d_out if d_out.dtype == out.dtype else d_out.to(out.dtype), node.head_dim)
        results = attend_backward(d_out, q, k, v, out, tuple(saved[4:]), state)
        for slot, gradient, is_wanted, is_merged in zip(
            node[:3], results, self.wanted, self.are_merged, strict=True
        ):
            if is_wanted:
                add_gradient(gradients, slot, _merge_heads(gradient) if is_merged else gradient)


Stage = NativeStage | AttentionStage
