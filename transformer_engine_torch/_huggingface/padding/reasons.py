"""Deciding whether one call may attend without a mask, and whether it may skip its padding."""

import functools
from typing import Any

from torch import nn

from ..._convert.blocks import hooked_part
from ..._distributed.fsdp import is_fully_sharded
from . import screens
from .host import Array
from .state import UNPAD, Call, State

_RIGHT_FIRST = "under FSDP2, unlike blocks must first run a batch that is padded on the right"


class Reasons:
    """Each method says why a call must not run so, or gives ""."""

    def __init__(self, model: Any, arguments: dict[str, Any], call: Call, state: State) -> None:
        self.model, self.arguments, self.call, self.state = model, arguments, call, state
        self.may_restart = True  # Under FSDP2 a rank cannot, since the others would not gather weights again.

    @functools.cached_property
    def blocks(self) -> list[nn.Module]:
        return screens.blocks_of(self.model)

    @functools.cached_property
    def _ragged_reason(self) -> str:
        return screens.ragged_reason(self.model)

    @functools.cached_property
    def _is_sharded(self) -> bool:
        return any(map(is_fully_sharded, set(map(type, self.blocks))))

    def look_ahead(self) -> None:
        """Fills the caches that walk the blocks before the host waits for the mask, while the GPU is busy."""
        _ = self.not_ragged(), self._is_sharded

    def not_ragged(self) -> str:
        return self.state.skip_reason or self._ragged_reason

    def _of_reader(self, is_shown: Array) -> str:
        unpad, labels = getattr(self.model, UNPAD, None), self.call.labels
        if unpad is False:
            return "unpad=False"
        if unpad is None and labels is None:
            return "the call has no labels for a fused loss, and unpad is not True"
        if unpad is None and labels is not None and labels.reader:
            return labels.reader
        if labels is None or getattr(labels.values, "shape", None) != is_shown.shape:
            return "" if unpad else "its labels and its mask differ in shape"
        scored = labels.scored(self.call.copies)
        return "a hidden position is scored" if scored is None or (scored & ~is_shown).any() else ""

    def _of_blocks(self, is_shown: Array) -> str:
        state, blocks = self.state, self.blocks
        if state.flat_skip_reason is None or (
            state.flat_skip_reason.endswith("is hooked") and not any(map(hooked_part, blocks))
        ):
            state.flat_skip_reason = screens.structure_reason(self.model)
        if state.flat_skip_reason or not self._is_sharded:
            return state.flat_skip_reason
        # Should a later block decline, it finds zeros at hidden positions. No earlier token can see those.
        self.may_restart = bool((is_shown[:, 1:] & ~is_shown[:, :-1]).any())
        is_risky = self.may_restart and not state.has_run_flat and not screens.are_blocks_alike(self.model)
        return _RIGHT_FIRST if is_risky else ""

    def not_flat(self, is_shown: Array) -> str:
        return (
            self._of_reader(is_shown)
            or ("the batch has fewer than two tokens" if is_shown.sum() < 2 else "")
            or self.not_ragged()
            or screens.arguments_reason(self.model, self.arguments)
            or self._of_blocks(is_shown)
        )
