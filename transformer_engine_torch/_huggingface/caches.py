"""A stand-in for transformers' key-value cache, so that all layers share one captured graph.

Traced, the real cache would be indexed by each layer's own number. The stand-in holds that layer's keys and
values, and only notes what it is given. The real cache gets that when the block returns.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._fuse import marks, tracing
from .._fuse.capture import Retry
from .._fuse.records import Record

_HOME = "transformers.cache_utils"


class _Misjudged(Exception):
    """The block has asked for a layer of the cache other than its own."""


def _past(cache: Any, index: int) -> tuple[Tensor, ...] | None:
    """What `update` puts ahead of the new keys and values, if anything. None if it does more than that."""
    home = sys.modules[_HOME]
    if index >= len(cache.layers):
        return () if cache.layer_class_to_replicate is home.DynamicLayer else None
    layer = cache.layers[index]
    if type(layer) not in (home.DynamicLayer, home.DynamicSlidingWindowLayer):
        return None
    if not layer.is_initialized or not layer.keys.numel():
        return ()
    return (
        None
        if layer.is_sliding and layer.keys.shape[-2] >= layer.sliding_window
        else (layer.keys, layer.values)
    )


class _StandIn:
    """Any use but a traced `update` is a graph break, and goes to the real cache."""

    _cache: Any
    _past: tuple[Tensor, ...] | None  # None once the real cache is in use.
    _updates: list[tuple[Any, ...]]

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling() or self._past is None or not tracing.is_our_capture():
            return _real(self).update(keys, values, layer_idx, *args, **kwargs)
        joined = keys, values
        if self._past:
            joined = torch.cat([self._past[0], keys], -2), torch.cat([self._past[1], values], -2)
        self._updates.append(
            (layer_idx, marks.in_any_layout(keys), marks.in_any_layout(values), *joined[: len(self._past)])
        )
        return joined

    def __getattr__(self, name: str) -> Any:
        return getattr(_real(self), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(_real(self), name, value)


def _real(stand_in: _StandIn) -> Any:
    """The cache, once it has all updates."""
    if torch.compiler.is_dynamo_compiling():
        tracing.leave_graph("it uses its key-value cache for more than an update")
    cache, past, updates = stand_in._cache, stand_in._past, stand_in._updates
    vars(stand_in).update(_past=None, _updates=[])
    found = [_past(cache, update[0]) for update in updates]
    is_right = all(each is not None and list(map(id, each)) == list(map(id, past or ())) for each in found)
    if not is_right or len({update[0] for update in updates}) < len(updates):
        raise _Misjudged
    for index, keys, values, *joined in updates:
        if joined and not cache.layers[index].is_sliding:
            cache.layers[index].keys, cache.layers[index].values = joined
        else:
            cache.update(keys, values, index)
    return cache


@functools.cache
def _stand_in_class(cache_class: type) -> type:
    return type(cache_class.__name__, (_StandIn, cache_class), {})


class _Detour:
    def __init__(self, block: nn.Module) -> None:
        indices = {getattr(module, "layer_idx", None) for module in block.modules()}
        self.indices = [index for index in indices if isinstance(index, int)]
        self.cache_class = sys.modules[_HOME].DynamicCache

    def _stand_in(self, cache: Any) -> Any:
        pasts = [_past(cache, index) for index in self.indices]
        if cache.offloading or not pasts or None in pasts or (len(pasts) > 1 and any(pasts)):
            return cache
        stand_in: Any = object.__new__(_stand_in_class(self.cache_class))
        vars(stand_in).update(_cache=cache, _past=pasts[0], _updates=[])
        return stand_in

    def __call__(self, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        caches = [each for each in (*args, *kwargs.values()) if type(each) is self.cache_class]
        if not caches or (stand_in := self._stand_in(cache := caches[0])) is cache:
            return call(args, kwargs)
        try:
            result = call(
                tuple([stand_in if each is cache else each for each in args]),
                {name: stand_in if each is cache else each for name, each in kwargs.items()},
            )
            _real(stand_in)
        except _Misjudged:
            self.indices = []
            return call(args, kwargs)
        return result


def inspect(block: nn.Module, record: Record, arguments: list[Any]) -> str:
    cache_class = getattr(sys.modules.get(_HOME), "Cache", ())
    caches = [each for each in arguments if isinstance(each, cache_class) and not isinstance(each, _StandIn)]
    if caches and _HOME not in record.detours:
        record.detours[_HOME] = _Detour(block)
        raise Retry
    return f"its {type(caches[0]).__name__} does more than append keys and values" if caches else ""
