"""Watching a model from the start of its call to its layers, which is when it builds its masks.

transformers' mask builders read the GPU to look for packed sequences and for padding, each time waiting for
it. The watch answers the first from what the host knows, and takes the place of the function that does the
second. It leaves the model's config and other models as they are. For a fused loss, it also takes the call
of the embedding.
"""

import inspect
import sys
import threading
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ..._base.torch_internals import innermost_function_mode
from ..._convert.conventions import is_defined_as
from ..._functional.embedding import TiedWeight
from .host import version
from .windows import HOME

SDPA = "sdpa"
RANGE, POSITIONS, MASK = "a range that the call made", "the caller's positions", "the caller's mask"

_CHECK = "find_packed_sequence_indices"
# With whole numbers as arguments, each of these keeps the rows of a range if it keeps their length.
_KEEP_ROWS = {Tensor.add, Tensor.unsqueeze, Tensor.expand, Tensor.repeat, Tensor.view, Tensor.__getitem__}
_EMBEDDING = functional.embedding
_WATCHED = {torch.arange, torch.diff, Tensor.to, _EMBEDDING, *_KEEP_ROWS}


class Builder(Protocol):
    def answers(self, origin: str) -> bool:
        """Whether the check of positions from this origin may find no packing."""

    def build(self, options: dict[str, Any]) -> Any:
        """In place of transformers' `sdpa_mask`."""


class _Running(threading.local):
    watch: "Watch | None" = None


running = _Running()


class _Interface:
    """Our entry in transformers' mask interface. It is there only while some thread has a watch."""

    def __init__(self) -> None:
        self.lock, self.watches = threading.Lock(), 0

    def join(self) -> bool:
        """False if another tool has replaced transformers' function."""
        functions = sys.modules[HOME].ALL_MASK_ATTENTION_FUNCTIONS
        with self.lock:
            if not self.watches and functions[SDPA] is not _stock():
                return False
            self.watches += 1
            functions[SDPA] = _build_mask
        return True

    def leave(self) -> None:
        with self.lock:
            self.watches -= 1
            if not self.watches:
                del sys.modules[HOME].ALL_MASK_ATTENTION_FUNCTIONS[SDPA]


_interface = _Interface()


def _stock() -> Any:
    function = sys.modules[HOME].sdpa_mask
    return function if is_defined_as(inspect.unwrap(function), HOME, "sdpa_mask") else None


def _build_mask(*args: Any, **options: Any) -> Any:
    watch = None if torch.compiler.is_compiling() else running.watch
    if watch is None or not watch.builds_masks or args:
        return sys.modules[HOME].sdpa_mask(*args, **options)
    watch.has_seen_builder = True
    return watch.builder.build(options)


class Watch(TorchFunctionMode):
    """Follows the caller's mask and positions, and the ranges that the call makes."""

    def __init__(self, model: nn.Module, head_weight: TiedWeight | None) -> None:
        self.model, self.head_weight = model, head_weight
        self.builder: Any = None  # Only while the watch is on, since it holds the watch.
        self.is_on = self.builds_masks = self.has_seen_builder = self.has_answered = False
        self.followed: list[tuple[Tensor, int, str]] = []

    def start(self, builder: Builder, is_sdpa: bool) -> None:
        self.builder = builder
        self.outer, running.watch = running.watch, self.__enter__()
        self.is_on, self.builds_masks = True, is_sdpa and _interface.join()

    def stop(self) -> None:
        if self.builds_masks:
            self.builds_masks = False
            _interface.leave()
        if self.is_on and innermost_function_mode() is self:
            self.is_on, self.builder, running.watch = False, None, self.outer
            self.__exit__(None, None, None)
            self.followed.clear()

    def follow(self, tensor: Tensor, origin: str) -> None:
        self.followed.append((tensor, version(tensor), origin))

    def origin_of(self, tensor: object) -> str:
        found = (origin for known, at, origin in self.followed if known is tensor and version(known) == at)
        return next(found, "")

    def _result_origin(self, function: Any, args: Any, kwargs: dict[str, Any], result: Tensor) -> str:
        if function is torch.arange:
            is_range = len(args) <= 2 and kwargs.keys() <= {"device", "dtype"} and result.dtype == torch.int64
            return RANGE if is_range and not result.is_inference() else ""
        origin = self.origin_of(args[0]) if args else ""
        if origin == MASK:
            is_same = function in (Tensor.to, Tensor.view) and result.shape == args[0].shape
            return origin if is_same and result.dtype in (torch.bool, args[0].dtype) else ""
        if origin == POSITIONS:
            return origin if function is Tensor.expand and result.shape[1:] == args[0].shape[1:] else ""
        is_plain = function in _KEEP_ROWS and not kwargs and all(type(number) is int for number in args[1:])
        keeps_rows = origin and is_plain and result.shape[-1:] == args[0].shape[-1:]
        return origin if keeps_rows and result.dtype == torch.int64 else ""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling() or function not in _WATCHED:
            return function(*args, **kwargs)
        if function is _EMBEDDING and self.head_weight is not None:
            return self.head_weight.embed(*args, **kwargs)
        if function is torch.diff:
            caller: Any = inspect.currentframe().f_back  # type: ignore[union-attr]
            is_check = caller.f_code.co_name == _CHECK and caller.f_globals.get("__name__") == HOME
            # While a CUDA graph is captured, the check reads nothing and the mask needs its result.
            if (
                is_check
                and not sys.modules[HOME].is_tracing()
                and self.builder.answers(self.origin_of(args[0]))
            ):
                self.has_seen_builder = self.has_answered = True
                return torch.ones(1, 1, dtype=torch.int64, device="cpu")
            return function(*args, **kwargs)
        result = function(*args, **kwargs)
        if type(result) is Tensor and (origin := self._result_origin(function, args, kwargs, result)):
            self.follow(result, origin)
        return result
