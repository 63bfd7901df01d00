"""Stand-ins for transformers' key-value caches, so that all layers share one captured graph.

Traced, a real cache would be indexed by each layer's own number. A stand-in holds that layer's keys and
values, and only notes what it is given. The real cache gets that when the block returns.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .._fuse import marks, tracing
from .._fuse.capture import Retry
from .._fuse.records import Record

_HOME = "transformers.cache_utils"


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
    is_full = layer.is_sliding and layer.keys.shape[-2] >= layer.sliding_window
    return None if is_full else (layer.keys, layer.values)


def _is_among(index: object, indices: list[int]) -> bool:
    """Only in our capture. There both are symbols, so the graph is guarded only on their being equal."""
    is_captured = torch.compiler.is_dynamo_compiling() and tracing.is_our_capture()
    return is_captured and isinstance(index, int) and any([index == own for own in indices])  # noqa: C419


class _StandIn:
    """Any use that a subclass does not define is a graph break, and goes to the real thing."""

    _target: Any

    def _settle(self) -> None:
        """Hands on what it has noted. From then on the real thing is in use."""
        raise NotImplementedError

    def __getattr__(self, name: str) -> Any:
        return getattr(_real(self), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(_real(self), name, value)


def _real(stand_in: _StandIn) -> Any:
    if torch.compiler.is_dynamo_compiling():
        tracing.leave_graph("it uses its key-value cache for more than an update")
    stand_in._settle()
    return stand_in._target


@functools.cache
def _disguised(kind: type, cls: Any) -> type:
    return type(cls.__name__, (kind, cls), {})


def _new(cls: type, target: Any, **state: Any) -> Any:
    stand_in: Any = object.__new__(cls)
    vars(stand_in).update(state, _target=target)
    return stand_in


class _Cache(_StandIn):
    """For a `DynamicCache`."""

    _indices: list[int]  # The block's layers. Empty once the real cache is in use.
    _past: tuple[Tensor, ...]
    _slides: bool  # Then it has seen more tokens than it holds.
    _has_layers: bool
    _updates: list[tuple[Any, ...]]

    def __bool__(self) -> bool:
        return self._has_layers or len(self._updates) > 0 if self._indices else bool(_real(self))

    def _is_untouched(self, index: object) -> bool:
        return _is_among(index, self._indices) and not _is_among(
            index, [update[0] for update in self._updates]
        )

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        if not self._is_untouched(layer_idx):
            return _real(self).update(keys, values, layer_idx, *args, **kwargs)
        joined = keys, values
        if self._past:
            joined = torch.cat([self._past[0], keys], -2), torch.cat([self._past[1], values], -2)
        self._updates.append(
            (layer_idx, marks.in_any_layout(keys), marks.in_any_layout(values), *joined[: len(self._past)])
        )
        return joined

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        if self._updates and not self._slides and _is_among(layer_idx, [self._updates[-1][0]]):
            return self._updates[-1][-1].shape[-2]
        if self._slides or not self._is_untouched(layer_idx):
            return _real(self).get_seq_length(layer_idx)
        return self._past[0].shape[-2] if self._past else 0

    def _settle(self) -> None:
        cache, updates = self._target, self._updates
        vars(self).update(_indices=[], _updates=[])
        for index, keys, values, *joined in updates:
            if joined and not cache.layers[index].is_sliding:
                cache.layers[index].keys, cache.layers[index].values = joined
            else:
                cache.update(keys, values, index)


class _FullCache(_StandIn):
    """For a cache of cross-attention that holds this layer's keys and values, which are then only read."""

    layers: "_ByLayer"

    def __bool__(self) -> bool:
        return True

    def update(self, *args: Any, **kwargs: Any) -> Any:
        return _real(self).update(*args, **kwargs)

    def _settle(self) -> None:
        self.layers._settle()


class _ByLayer(_StandIn):
    """For a list or a dict with an entry for each layer."""

    _indices: list[int]  # The block's one layer. Empty once the real one is in use.
    _entries: list[Any]  # That layer's or None, and then each that replaced it.

    def get(self, index: int, default: Any = None) -> Any:
        if not _is_among(index, self._indices):
            return _real(self).get(index, default)
        return default if self._entries[-1] is None else self._entries[-1]

    def __getitem__(self, index: int) -> Any:
        is_known = _is_among(index, self._indices) and self._entries[-1] is not None
        return self._entries[-1] if is_known else _real(self)[index]

    def __setitem__(self, index: int, entry: Any) -> None:
        if _is_among(index, self._indices):
            self._entries.append(entry)
        else:
            _real(self)[index] = entry

    def __len__(self) -> int:
        return len(_real(self))

    def __iter__(self) -> Iterator[Any]:
        return iter(_real(self))

    def _settle(self) -> None:
        if self._indices and len(self._entries) > 1:
            self._target[self._indices[0]] = self._entries[-1]
        vars(self).update(_indices=[])


class _Pair(_StandIn):
    """For an `EncoderDecoderCache`."""

    def _settle(self) -> None:
        for part in self.self_attention_cache, self.cross_attention_cache, self.is_updated:
            part._settle()


def _by_layer(entries: Any, index: int, entry: Any) -> _ByLayer:
    return _new(_ByLayer, entries, _indices=[index], _entries=[entry])


def _for_cache(cache: Any, indices: list[int]) -> _Cache | None:
    if type(cache) is not sys.modules[_HOME].DynamicCache or cache.offloading:
        return None
    pasts = [_past(cache, index) for index in indices]
    if not pasts or None in pasts or (len(pasts) > 1 and any(pasts)):
        return None
    slides = bool(pasts[0]) and cache.layers[indices[0]].is_sliding
    return _new(
        _disguised(_Cache, cache.__class__),
        cache,
        _indices=indices,
        _past=pasts[0],
        _slides=slides,
        _has_layers=bool(cache),
        _updates=[],
    )


def _for_pair(pair: Any, indices: list[int]) -> _Pair | None:
    own = _for_cache(pair.self_attention_cache, indices)
    cross = _for_cache(pair.cross_attention_cache, indices)
    if own is None or cross is None or len(indices) > 1:
        return None
    index, full = indices[0], pair.cross_attention_cache
    if cross._past:
        layers = _by_layer(full.layers, index, full.layers[index])
        cross = _new(_disguised(_FullCache, full.__class__), full, layers=layers)
    flags = _by_layer(pair.is_updated, index, pair.is_updated.get(index))
    return _new(
        _disguised(_Pair, pair.__class__),
        pair,
        self_attention_cache=own,
        cross_attention_cache=cross,
        is_updated=flags,
    )


class _Detour:
    def __init__(self, block: nn.Module) -> None:
        indices = {
            getattr(module, name, None) for module in block.modules() for name in ("layer_idx", "layer_id")
        }
        self.indices = [index for index in indices if isinstance(index, int)]
        home = sys.modules[_HOME]
        self.makers = {home.DynamicCache: _for_cache, home.EncoderDecoderCache: _for_pair}

    def __call__(self, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        cache = next((value for value in (*args, *kwargs.values()) if type(value) in self.makers), None)
        stand_in = None if cache is None else self.makers[type(cache)](cache, self.indices)
        if stand_in is None:
            return call(args, kwargs)
        result = call(
            tuple([stand_in if value is cache else value for value in args]),
            {name: stand_in if value is cache else value for name, value in kwargs.items()},
        )
        stand_in._settle()
        return result


def inspect(block: nn.Module, record: Record, arguments: list[Any]) -> str:
    cache_class = getattr(sys.modules.get(_HOME), "Cache", ())
    caches = [
        value for value in arguments if isinstance(value, cache_class) and not isinstance(value, _StandIn)
    ]
    if caches and _HOME not in record.detours:
        record.detours[_HOME] = _Detour(block)
        raise Retry
    return f"its {type(caches[0]).__name__} does more than append keys and values" if caches else ""
