"""A model that does not wait for the GPU to learn that positions which it counted out itself are not packed.

transformers' mask builders look for packed sequences by reading the GPU. That wait, once a step, keeps the
host from queueing the next forward while the GPU is still busy with the last backward.
"""

import inspect
import sys
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._base.torch_internals import innermost_function_mode, version_of
from .._convert.class_swap import Subclass, forward_runs, kind_of, original_class, own_class
from .._convert.rule import FusionRule
from .wrapping import LAST_CALL, wrapping_subclass

_HOME, _CHECK = "transformers.masking_utils", "find_packed_sequence_indices"
_BUILDERS = {"create_causal_mask", "create_sliding_window_causal_mask", "create_chunked_causal_mask"}
_GIVEN = "attention_mask", "position_ids", "past_key_values", "cache"
# With whole numbers as arguments, each of these keeps the rows of a range if it keeps their length.
_KEEP_ROWS = {Tensor.add, Tensor.unsqueeze, Tensor.expand, Tensor.repeat, Tensor.view, Tensor.__getitem__}
_WATCHED = {torch.arange, torch.diff, *_KEEP_ROWS}


class _Watch(TorchFunctionMode):
    """Follows the ranges that one call makes, up to its masks, and answers the check of one on the host."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.is_on, self.has_answered = model, False, False
        self.ranges: list[tuple[Tensor, int]] = []  # Consecutive along the last axis; each with its version.

    def stop(self) -> None:
        if self.is_on and innermost_function_mode() is self:
            self.is_on = False
            self.__exit__(None, None, None)

    def _is_range(self, tensor: object) -> bool:
        return any(known is tensor and version_of(known) == version for known, version in self.ranges)

    def _gives_range(self, function: Any, args: Any, kwargs: dict[str, Any], result: Tensor) -> bool:
        if type(result) is not Tensor or result.dtype != torch.int64 or result.is_inference():
            return False
        if function is torch.arange:
            return len(args) <= 2 and kwargs.keys() <= {"device", "dtype"}
        is_plain = not kwargs and all(type(number) is int for number in args[1:])
        return is_plain and self._is_range(args[0]) and result.shape[-1:] == args[0].shape[-1:]

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling() or function not in _WATCHED:
            return function(*args, **kwargs)
        if function is torch.diff:
            caller: Any = inspect.currentframe().f_back  # type: ignore[union-attr]
            is_check = caller.f_code.co_name == _CHECK and caller.f_globals.get("__name__") == _HOME
            # While a CUDA graph is captured, the check reads nothing and the mask needs its result.
            if is_check and self._is_range(args[0]) and not sys.modules[_HOME].is_tracing():
                self.has_answered = True
                return torch.ones(1, 1, dtype=torch.int64, device="cpu")
            return function(*args, **kwargs)
        result = function(*args, **kwargs)
        if self._gives_range(function, args, kwargs, result):
            self.ranges.append((result, version_of(result)))
        return result


class _Running(threading.local):
    watch: _Watch | None = None


_running = _Running()


def _run_watched(model: Any, original: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    outer, watch = _running.watch, _Watch(model)
    _running.watch, watch.is_on = watch.__enter__(), True
    try:
        output = original.forward(model, *args, **kwargs)
    finally:
        watch.stop()
        _running.watch = outer
    use_cache = kwargs.get("use_cache")
    if watch.has_answered:
        vars(model).pop(LAST_CALL, None)
    elif len(args) <= 1 and not (
        getattr(model.config, "use_cache", False) if use_cache is None else use_cache
    ):
        vars(model)[LAST_CALL] = "not skipped"
    return output


def _holds_layers(child: object) -> bool:
    return isinstance(child, nn.Module) and any(isinstance(part, nn.ModuleList) for part in child.modules())


def _builds_masks(module: nn.Module) -> bool:
    """Whether it is a transformers model with layers of its own, from a file that imports a mask builder."""
    pretrained = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    if not isinstance(module, pretrained):
        return False
    homes = [
        sys.modules.get(cls.__module__) for cls in original_class(module).__mro__ if "forward" in vars(cls)
    ]
    has_builder = any(hasattr(home, name) for home in homes for name in _BUILDERS)
    return has_builder and any(
        _holds_layers(child) for child in module.children() if not isinstance(child, pretrained)
    )


class PositionsRule(FusionRule):
    kind = "positions"

    def models_around(self, model: nn.Module, layers: set[int]) -> Iterator[nn.Module]:
        """Those that hold one of these layers, and that no other rule has given a subclass."""
        for module in filter(_builds_masks, model.modules()):
            if kind_of(own_class(module)) in (None, self.kind) and layers & set(map(id, module.modules())):
                yield module

    def subclass(self, original: Any) -> Subclass:
        def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or any(kwargs.get(name) is not None for name in _GIVEN):
                return original.forward(self, *args, **kwargs)
            return _run_watched(self, original, args, kwargs)

        def child(self: Any, name: str) -> Any:
            """The watch ends before the layers run: Dynamo guards on function modes, and they cost time."""
            value = original.__getattr__(self, name)
            watch = None if torch.compiler.is_compiling() else _running.watch
            if watch and watch.model is self and (watch.has_answered or _holds_layers(value)):
                watch.stop()
            return value

        return wrapping_subclass(original, forward, __getattr__=child)

    def apply(self, module: nn.Module, fuse: bool) -> None:
        vars(module).pop(LAST_CALL, None)
        super().apply(module, fuse)

    def skips_check(self, module: nn.Module) -> bool:
        """Unless its last call that could have skipped the check did not."""
        return self.is_applied(module) and forward_runs(module) and not getattr(module, LAST_CALL)
