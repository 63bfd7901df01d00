"""Lets sibling layers (query, key, value) quantize and save their common input once.

A slot exists for one call of the siblings' parent, in one thread, and holds only the latest input's FP8
copies. Traced code has none.
"""

import threading
import weakref
from typing import Any

import torch
from torch import Tensor

from .._base.torch_internals import version_of
from .._ops.layers import GIVES_INPUT, TAKES_INPUT
from ..recipe import Recipe


class Slot:
    """`rows` and `x_t` are the buffers in which a layer's forward gave Q(x) and Q(x^T)."""

    source: "weakref.ref[Tensor] | None" = None
    key: tuple[Any, ...] = ()
    rows: Tensor | None = None
    x_t: Tensor | None = None

    def sharing(self) -> tuple[Tensor | None, int]:
        return self.rows, GIVES_INPUT if self.rows is None else TAKES_INPUT

    def exchange(self, rows: Tensor | None, x_t: Tensor | None) -> Tensor | None:
        """Keeps what a layer gave, and returns the Q(x^T) for it to save."""
        if rows is not None:
            self.rows, self.x_t = rows, x_t
        return self.x_t


class _Current(threading.local):
    slot: Slot | None = None


current = _Current()


def slot_for(x: Tensor, recipe: Recipe, needs_x_t: bool) -> Slot | None:
    """The open slot, emptied unless it suits this call. None if a write to `x` could go unnoticed."""
    slot = current.slot
    if slot is None or type(x) is not Tensor or x.is_inference():
        return None
    stream = torch.accelerator.current_stream(x.device) if x.is_cuda else None
    key = (version_of(x), recipe._casts, stream, torch.is_grad_enabled())
    if slot.source is None or slot.source() is not x or slot.key != key or (needs_x_t and slot.x_t is None):
        slot.source, slot.key, slot.rows, slot.x_t = weakref.ref(x), key, None, None
    return slot
