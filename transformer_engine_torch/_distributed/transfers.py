"""Moving tensors between the ranks of a group while the caller computes.

At step `s`, each rank sends to the rank `s` after it and receives from the rank `s` before it. A step is an
all-to-all with one peer, not a send and a receive: gloo can send no CUDA tensor, and a send could be matched
with one that a pipeline has under way.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, distributed

from .._base.formats import block_count

_ALIGNMENT = 16  # In bytes. The fast engines would copy an operand that had less.


class Transfer:
    """One step, under way. `sent` is contiguous, and has the same shape on every rank."""

    def __init__(self, sent: Tensor, step: int, group: Any) -> None:
        rank, ranks = group.rank(), group.size()
        incoming, outgoing = [0] * ranks, [0] * ranks
        incoming[(rank - step) % ranks] = outgoing[(rank + step) % ranks] = sent.shape[0]
        self._sent, self._received = sent, torch.empty_like(sent)  # `sent` must outlive the transfer.
        self._work: Any = distributed.all_to_all_single(
            self._received, sent, incoming, outgoing, group=group, async_op=True
        )

    def received(self) -> Tensor:
        """On a GPU the stream waits, and the host does not."""
        self._work.wait()
        return self._received


def _byte_count(tensor: Tensor) -> int:
    """From its first element to its last, rounded up."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return block_count((last + 1) * tensor.itemsize, _ALIGNMENT) * _ALIGNMENT if tensor.numel() else 0


def _views(message: Tensor, tensors: Sequence[Tensor], sizes: list[int]) -> list[Tensor]:
    """With the tensors' own strides, which for scales are those that the GEMMs prefer."""
    return [
        part.view(like.dtype).as_strided(like.shape, like.stride())
        for part, like in zip(message.split(sizes), tensors, strict=True)
    ]


def from_each_rank(own: Sequence[Tensor], group: Any) -> Iterator[tuple[int, Sequence[Tensor]]]:
    """Each rank and its tensors, this rank first. The next rank's are in transit while the caller has these.

    The tensors travel as one message, so their shapes, strides and types must be the same on every rank.
    """
    rank, ranks = group.rank(), group.size()
    arrived = own
    if ranks > 1:
        sizes = [_byte_count(tensor) for tensor in own]
        message = own[0].new_empty(sum(sizes), dtype=torch.uint8)
        for view, tensor in zip(_views(message, own, sizes), own, strict=True):
            view.copy_(tensor)
    for step in range(1, ranks):
        transfer = Transfer(message, step, group)
        yield (rank - step + 1) % ranks, arrived
        arrived = _views(transfer.received(), own, sizes)
    yield (rank + 1) % ranks, arrived
