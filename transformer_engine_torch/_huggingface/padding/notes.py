"""Saying what became of a call's padding, for `report`."""

from ..._plan.varlen import kernel_of, skip_reason_of
from .masks import Masks
from .ragged import Flat, Packed

NO_PADDING = "none in the last batch"


def _kernel_note(batch: Packed) -> str:
    reason = next(filter(None, map(skip_reason_of, batch.sequences)), "")
    kernels = " and ".join(sorted(set(map(kernel_of, batch.sequences))))
    return f"one at a time, since {reason}" if reason else f"in {kernels}"


def note_of(masks: Masks) -> str:
    batch = masks.batch
    reason = masks.skip_reason or (batch.skip_reason if batch else "")
    if masks.has_padding and (reason or not isinstance(batch, Flat)):
        return f"not skipped: {reason}"
    if batch is None or reason:
        return NO_PADDING + (f", which had a dense mask: {reason}" if reason else "")
    (rows, length), (*starts, tokens) = batch.layout.shape, batch.layout.numbers
    what = f"skipped: {tokens} of {rows * length} positions ran" if masks.has_padding else NO_PADDING
    return f"{what}; {len(starts)} sequences attended {_kernel_note(batch)}"
