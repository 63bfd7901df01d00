"""Running a model's blocks on a packed or a flat batch.

The model's own code makes the embeddings and positions, padded, and loops over its blocks. The first block
drops the hidden positions, and the last puts zeros back in their place. A block runs so only as a graph that
is proven to allow it (`_fuse/sequences.py`), and otherwise with the mask that transformers would have built.
"""

import copy
import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..._convert.blocks import LazyMask
from ..._fuse.capture import Capture, Declined
from ..._fuse.marks import FLAT, PACKED
from ..._fuse.sequences import stand_in
from ..._plan import varlen
from .host import version
from .layouts import FlatLayout, Layout

_CACHES = "transformers.cache_utils"
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Restart(Exception):
    """The model's call cannot go on, and must begin again with transformers' own masks."""


class Mask(LazyMask):
    def __init__(self, batch: "Packed", window: varlen.Window, build: Callable[[], Tensor | None]) -> None:
        self.batch, self.dense = batch, functools.cache(build)
        batch.sequences.append(varlen.describe(batch.layout.starts, batch.layout.numbers, window))
        self.sequences, self.stand_in = batch.sequences[-1], stand_in(batch.sequences[-1])
        self.twins: dict[torch.device, Mask] = {}

    def on(self, device: torch.device) -> "Mask":
        """As a `device_map`'s hook would have moved the dense mask."""
        if device == self.stand_in.device:
            return self
        if device not in self.twins:
            twin, build = copy.copy(self), self.dense
            twin.stand_in = stand_in(self.sequences._replace(starts=self.sequences.starts.to(device)))
            twin.dense = functools.cache(lambda: None if (mask := build()) is None else mask.to(device))
            twin.twins, self.twins[device] = {}, twin
        return self.twins[device]

    def run_block(
        self, captures: dict[str, Capture], block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        mask = self.on(args[0].device) if args and isinstance(args[0], Tensor) else self
        if mask is not self:
            args = tuple(mask if value is self else value for value in args)
            kwargs = {name: mask if value is self else value for name, value in kwargs.items()}
        return self.batch.run_block(captures, block, (args, kwargs))


class UnusedMask(LazyMask):
    """For a window of no tokens, which is how some configs say that no layer has a window."""

    def run_block(self, *arguments: Any) -> Any:
        raise Restart("a layer has a window of no tokens")


def _run(capture: Capture, block: nn.Module, arguments: Arguments, change: Callable[[Any], Any]) -> Any:
    args, kwargs = arguments
    return capture.run(block, (block, *map(change, args)), {name: change(x) for name, x in kwargs.items()})


def _with_dense_mask(value: Any) -> Any:
    return value.dense() if isinstance(value, Mask) else value


class Packed:
    """One call's batch. A checkpoint may run a block again later, and that must go the same way."""

    kind = PACKED

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.sequences: list[varlen.Sequences] = []  # Of each mask.
        self.is_open = True  # Until the model's call returns.
        self.ragged_blocks: set[int] = set()  # The ids of those that ran with no mask.
        self.skip_reason = ""  # Why the others did not.

    def _changed(self, value: Any) -> Any:
        return value.stand_in if isinstance(value, Mask) else value

    def _try_ragged(self, capture: Capture, block: nn.Module, arguments: Arguments) -> Any:
        return _run(capture, block, arguments, self._changed)

    def _run_masked(self, capture: Capture, block: nn.Module, arguments: Arguments) -> Any:
        return _run(capture, block, arguments, _with_dense_mask)

    def run_block(self, captures: dict[str, Capture], block: nn.Module, arguments: Arguments) -> Any:
        is_ragged = (not self.skip_reason) if self.is_open else id(block) in self.ragged_blocks
        if is_ragged:
            try:
                result = self._try_ragged(captures[self.kind], block, arguments)
                self.ragged_blocks.add(id(block))
                return result
            except Declined as declined:
                if not self.is_open:
                    raise RuntimeError(
                        f"a checkpointed block has changed since forward: {declined}"
                    ) from None
                self.skip_reason = f"of {type(block).__name__}, {declined}"
        return self._run_masked(captures[""], block, arguments)

    def close(self) -> None:
        self.is_open = False


class Flat(Packed):
    kind = FLAT
    layout: FlatLayout

    def __init__(self, layout: FlatLayout, blocks: list[nn.Module]) -> None:
        super().__init__(layout)
        self.places = {id(block): place for place, block in enumerate(blocks)}
        self.known: dict[int, tuple[Any, Any]] = {}  # By id: an argument of the blocks, and its flat form.
        self.handed_on: tuple[Tensor, int] | None = None  # Between two blocks: the flat hidden states.
        self.caches: tuple[Any, Any] | None = None  # The model's, and one for the flat keys and values.

    def _flat_cache(self, cache: Any) -> Any:
        home = sys.modules[_CACHES]
        kinds = home.DynamicLayer, home.DynamicSlidingWindowLayer
        if type(cache) is not home.DynamicCache or not all(type(layer) in kinds for layer in cache.layers):
            raise Declined(f"its {type(cache).__name__} does more than append keys and values")
        self.caches = self.caches or (cache, home.DynamicCache())
        return self.caches[1]

    def _fill_cache(self) -> None:
        if self.caches is None:
            return
        (cache, flat), self.caches = self.caches, None
        for index, layer in enumerate(flat.layers):
            if layer.is_initialized:
                heads = [
                    self.layout.pad(x.transpose(1, 2)).transpose(1, 2) for x in (layer.keys, layer.values)
                ]
                cache.update(*heads, index)

    def _changed(self, value: Any) -> Any:
        """Each block is given much the same, such as the rotary tables, so most answers are kept."""
        if (known := self.known.get(id(value))) is not None:
            return known[1]
        if type(value) is Mask:  # It holds this batch, which must not hold it.
            return value.stand_in
        if isinstance(value, Tensor):  # A reentrant checkpoint first runs a block without gradients.
            changed, lasts = self.layout.flatten(value), not value.requires_grad
        elif type(value) in (tuple, list):
            changed = type(value)(map(self._changed, value))
            lasts = type(value) is tuple and all(id(item) in self.known for item in value)
        elif isinstance(value, sys.modules[_CACHES].Cache):
            changed, lasts = self._flat_cache(value), False
        else:
            changed, lasts = value, True
        if lasts:
            self.known[id(value)] = value, changed
        return changed

    def _check_handed_on(self, place: int | None, x: Tensor) -> None:
        """FSDP2 may have cast it, a hook may have moved it, and a checkpoint may have made an alias."""
        if place != len(self.ragged_blocks):
            raise Restart("its blocks do not run once each, in order, with its masks")
        if self.handed_on is not None:
            last, last_version = self.handed_on
            is_same = x.data_ptr() == last.data_ptr() and version(last) == last_version
            if x.shape != last.shape or not (is_same or x.dtype != last.dtype or x.device != last.device):
                raise Restart("it changes its hidden states between blocks")

    def _try_ragged(self, capture: Capture, block: nn.Module, arguments: Arguments) -> Any:
        (args, kwargs), place = arguments, self.places.get(id(block))
        x = args[0] if args else None
        if not isinstance(x, Tensor) or (place == 0 and x.shape[:2] != self.layout.shape):
            raise Declined("its first argument is not the hidden states")
        if self.is_open:
            self._check_handed_on(place, x)
        flat = self.layout.flatten(x) if place == 0 else x
        changed = {name: self._changed(value) for name, value in kwargs.items()}
        result = capture.run(block, (block, flat, *map(self._changed, args[1:])), changed)
        y, *others = result if type(result) is tuple and result else (result,)
        if not isinstance(y, Tensor) or y.shape[:2] != flat.shape[:2] or any(x is not None for x in others):
            raise Restart("its blocks return more than hidden states")
        if place != len(self.places) - 1:
            self.handed_on = (y, version(y)) if self.is_open else None
            return result
        self._leave()
        return (self.layout.pad(y), *others) if type(result) is tuple else self.layout.pad(y)

    def _leave(self) -> None:
        self.handed_on = None
        self._fill_cache()

    def _run_masked(self, capture: Capture, block: nn.Module, arguments: Arguments) -> Any:
        args, kwargs = arguments
        self._leave()
        if self.places.get(id(block)) == len(self.ragged_blocks) > 0:  # The one before it ran flat.
            args = self.layout.pad(args[0]), *args[1:]
        return super()._run_masked(capture, block, (args, kwargs))

    def close(self) -> None:
        super().close()
        if self.handed_on is not None:
            raise Restart("its blocks do not run once each, in order, with its masks")
