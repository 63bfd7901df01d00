"""Choosing, for one call of a model, what each of its masks becomes: nothing, sequences, or a dense mask."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._plan.varlen import CAUSAL, FULL, UNLIMITED, Window
from . import layouts
from .host import Array, HostCopies, upload
from .ragged import Flat, Mask, Packed, Restart, UnusedMask
from .reasons import Reasons
from .watch import MASK, POSITIONS, RANGE, Watch
from .windows import HOME, window_of

# cuDNN is faster on full rows, but slow to plan each new length. When batches vary in length, it gets only
# multiples of this.
_PLANNED_LENGTHS = 256


def _dense(options: dict[str, Any], is_first: Array | None = None) -> Tensor:
    """transformers' mask. It does not look whether it could do without, since that waits for the GPU."""
    home = sys.modules[HOME]
    options = options | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    if is_first is not None:
        sequences = home.packed_sequence_mask_function(upload(is_first.cumsum(1), _device(options)))
        options["mask_function"] = home.and_masks(options["mask_function"], sequences)
    return home.sdpa_mask(**options)


def _device(options: dict[str, Any]) -> torch.device:
    return torch.device(options["device"]) if "device" in options else options["cache_position"].device


def _shape(options: dict[str, Any]) -> tuple[int, int] | None:
    """Of the tokens, if they attend to themselves alone."""
    queries = options["q_length"] if "q_length" in options else len(options["cache_position"])
    is_square = queries == options["kv_length"] and not options.get("q_offset") and not options["kv_offset"]
    return (options["batch_size"], queries) if is_square and options["batch_size"] * queries else None


def _window(options: dict[str, Any], length: int) -> Window | None:
    """None if no window says what the mask does, or the model has asked for a real mask."""
    window = window_of(options["mask_function"], options.get("local_size"))
    if window is None:
        return None
    is_causal = window[1] == 0
    if not options.get("allow_is_causal_skip" if is_causal else "allow_is_bidirectional_skip"):
        return None
    return window if UNLIMITED < window[0] < length else CAUSAL if is_causal else FULL


def _has_holes(is_shown: Array) -> bool:
    return bool(((is_shown[:, 1:] & ~is_shown[:, :-1]).sum(1) + is_shown[:, 0] > 1).any())


class Masks:
    def __init__(self, model: Any, arguments: dict[str, Any], copies: HostCopies, reasons: Reasons) -> None:
        self.model, self.copies, self.reasons = model, copies, reasons
        self.mask: Any = arguments.get("attention_mask")
        self.positions: Any = arguments.get("position_ids")
        self.watch = Watch(model, reasons.call.head_weight)
        self.batch: Packed | None = None
        self.skip_reason = ""  # Why some mask is dense.
        self.has_padding = False
        self.ones: Tensor | None = None  # A mask that hides nothing, whose values cannot be read.
        self.is_first: Array | None = None  # From the check to the mask: where packed sequences begin.

    def answers(self, origin: str) -> bool:
        """Either they are not packed, or `build` is to separate their sequences."""
        positions = self.copies.find(self.positions) if origin == POSITIONS else None
        if positions is None or torch.is_floating_point(self.positions) or not positions.size:
            return origin == RANGE
        is_first = layouts.first_tokens(positions)
        if not is_first[:, 1:].any():
            return True
        self.skip_reason = self.skip_reason or self.reasons.not_ragged()
        self.is_first = is_first if self.watch.builds_masks and not self.skip_reason else None
        return self.is_first is not None

    def _shown(self, mask: Any, shape: tuple[int, int] | None) -> Array | bool | None:
        """On the host: which positions a builder's mask shows, or True for all. None if that is unknown."""
        is_callers = mask is not None and self.watch.origin_of(mask) == MASK and mask.shape == shape
        if mask is None or (is_callers and self.mask is self.ones):
            return True
        copy = self.copies.find(self.mask) if is_callers else None
        return None if copy is None else bool(copy.all()) or copy != 0

    def build(self, options: dict[str, Any]) -> Any:
        shape, is_first, self.is_first = _shape(options), self.is_first, None
        if options.get("local_size") == 0 and not self.reasons.not_ragged():
            return UnusedMask()
        window = None if shape is None else _window(options, shape[1])
        is_shown = self._shown(options["attention_mask"], shape)
        if shape is None or window is None or is_shown is None:
            reason = "its mask is more than padding and a window"
            if is_first is not None:
                raise Restart(reason)
            self.decline(reason)
            self.has_padding |= is_shown is not True
            is_known = isinstance(is_shown, np.ndarray)
            return _dense(options) if is_known else sys.modules[HOME].sdpa_mask(**options)
        if is_first is not None:
            is_first = np.broadcast_to(is_first, shape)
            self.batch = self.batch or Packed(layouts.packed_rows(is_first, _device(options)))
            return Mask(self.batch, window, functools.partial(_dense, options, is_first))
        if isinstance(is_shown, np.ndarray):
            return self._padded(options, window, is_shown)
        return self._full(options, window, shape)

    def decline(self, reason: str) -> None:
        """The blocks that have lazy masks already must be padded too."""
        self.skip_reason = self.skip_reason or reason
        if isinstance(self.batch, Flat):
            self.batch.skip_reason = self.batch.skip_reason or self.skip_reason

    def _padded(self, options: dict[str, Any], window: Window, is_shown: Array) -> Any:
        self.has_padding = True
        if window not in (CAUSAL, FULL) and _has_holes(is_shown):
            self.decline("the batch has holes under a sliding window")
        if self.batch is None and not self.skip_reason:
            self.skip_reason = self.reasons.not_flat(is_shown)
        if self.skip_reason:
            return _dense(options)
        self.batch = self.batch or Flat(layouts.FlatLayout(is_shown, _device(options)), self.reasons.blocks)
        return self._lazy(Flat, window, functools.partial(_dense, options))

    def _would_be_planned(self, length: int, device: torch.device) -> bool:
        """Whether cuDNN would probably meet a new length."""
        may_vary = self.copies.find(self.mask) is not None or self.copies.find(self.positions) is not None
        return device.type == "cuda" and self.model.training and may_vary and length % _PLANNED_LENGTHS > 0

    def _full(self, options: dict[str, Any], window: Window, shape: tuple[int, int]) -> Any:
        is_plain, device = window in (CAUSAL, FULL), _device(options)
        build = (lambda: None) if is_plain else functools.partial(_dense, options)
        if isinstance(self.batch, Flat):
            self.decline("only some of its masks have padding")
            return build()
        if is_plain and not self._would_be_planned(shape[1], device):
            return None
        if reason := self.reasons.not_ragged():
            self.decline("" if is_plain else reason)
            return build()
        self.batch = self.batch or Packed(layouts.full_rows(shape, device))
        return self._lazy(Packed, window, build)

    def _lazy(self, kind: type[Packed], window: Window, build: Callable[[], Tensor | None]) -> Mask:
        if self.batch is None or type(self.batch) is not kind:
            raise Restart("only some of its masks have padding")
        return Mask(self.batch, window, build)
