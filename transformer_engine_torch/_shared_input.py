"""Lets sibling layers (query, key, value) quantize and save their common input once.

A slot exists for one call of the siblings' parent, in one thread, and holds only the latest input's FP8
copies. Compiled code has no use for it, since the compiler merges equal calls.
"""

import threading
import weakref
from typing import Any

import torch
from torch import Tensor

from ._formats import Cast
from ._quantize_ops import Casted, quantize


class Slot:
    __slots__ = ("casted", "key", "source")

    def __init__(self) -> None:
        self.source: weakref.ref[Tensor] | None = None
        self.key: tuple[Any, ...] = ()
        self.casted: Casted | None = None

    def quantized(self, x: Tensor, rows: Tensor, cast: Cast, columns: bool) -> Casted:
        """Q(rows), where `rows` is `x` as a matrix."""
        stream = torch._C._cuda_getCurrentRawStream(x.get_device()) if x.is_cuda else None
        key = (x._version, cast, stream, torch.is_grad_enabled())
        same = self.source is not None and self.source() is x and self.key == key
        if not same or self.casted is None or (columns and self.casted.columns is None):
            self.casted = None  # Frees the old copies before the new are allocated.
            self.casted = quantize(rows, cast, True, columns)
            self.source, self.key = weakref.ref(x), key
        return self.casted


class _Current(threading.local):
    slot: Slot | None = None


current = _Current()


def slot_for(x: Tensor) -> Slot | None:
    """The open slot, unless a write to `x` could go unnoticed."""
    slot = current.slot
    return slot if slot is not None and type(x) is Tensor and not x.is_inference() else None
