"""The gradient checkpointing of transformers and diffusers, which a captured block takes over from torch.

A layer of transformers calls its `_gradient_checkpointing_func` on its `__call__` or, in newer versions, on
its `forward`. A model of diffusers calls its own on each block. That attribute is stored as it was given, and
reads as a twin that leaves the work to the block.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from .._base.torch_internals import (
    forward_pre_hooks,
    is_compiled,
    is_dynamo_watching,
    is_traced,
    saving_hooks,
)
from .._convert.blocks import BY_TORCH, BlockRule, request
from .._convert.class_swap import Subclass, kind_of, own_class
from .._convert.conventions import is_defined_as, only_moves_inputs
from .._convert.rule import FusionRule
from .._distributed.fsdp import is_fsdp_hook
from .._fuse.records import record_of
from .._plan.tape import taped

_HOME, _NAME = "transformers.modeling_layers", "_gradient_checkpointing_func"
_DIFFUSERS = "diffusers.models.modeling_utils"
# A second name for a block's `__dict__`, whose items Dynamo would read through the property, without end.
_ATTRIBUTES = "_te_attributes"
_OWN = "recomputed by a checkpoint function of your own"
_IDLE_OPTIONS = {"use_reentrant", "preserve_rng_state", "determinism_check", "early_stop"}
# None if a tool had put its own in that place before this package was imported.
_STOCK = (
    checkpoint
    if is_defined_as(getattr(checkpoint, "__wrapped__", None), "torch.utils.checkpoint", "checkpoint")
    else None
)


def _is_stock(function: Any) -> bool:
    if type(function) is not functools.partial:
        return function is _STOCK
    return function.func is _STOCK and not function.args and function.keywords.keys() <= _IDLE_OPTIONS


def _leads_to_capture(forward: Any, block: nn.Module) -> bool:
    """Whether it is the block's captured `forward`, under nothing but transformers' wrappers."""
    ours = own_class(block)._te_forward
    while forward is not ours and is_defined_as(forward, _HOME, "forward_with_checkpointing"):
        forward = forward.__wrapped__
    return forward is ours or forward is ours.__wrapped__


def _skip_reason(block: nn.Module, function: Any) -> str:
    """Why the checkpoint must stay around this function, or ""."""
    if is_traced():
        return "a dispatch mode is active"
    if saving_hooks() is not None:  # They would offload every input of a plan, and so its weights.
        return "saved-tensor hooks are active"
    if is_compiled(block) or is_dynamo_watching():
        return "it is compiled"
    called = function.func if type(function) is functools.partial else None
    if getattr(called, "__self__", None) is block and called.__func__ is nn.Module.__call__:  # type: ignore[union-attr]
        if not all(map(is_fsdp_hook, forward_pre_hooks(block))):
            return "it has a pre-hook, which must run again"  # It may fetch the weights.
        replaced = None if only_moves_inputs(block) else block.__dict__.get("forward")
        called = replaced or type(block).forward
    elif called is None or not function.args or function.args[0] is not block:
        return "it checkpoints a function other than its forward"
    return "" if _leads_to_capture(called, block) else "its forward is replaced"


class _Checkpoint(functools.partial[Any]):
    """It has the stored function's options, which other libraries read."""

    block: nn.Module
    stored: Callable[..., Any]

    def _by_torch(self, function: Any, *args: Any) -> Any:
        """A dispatch mode may count operators, and must see the same ones again."""
        is_taped = self.keywords.get("use_reentrant") is False and not is_traced()
        return self.stored(taped(function) if is_taped else function, *args)

    def __call__(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs or torch.compiler.is_dynamo_compiling():
            return self.stored(function, *args, **kwargs)
        if not torch.is_grad_enabled():
            return function(*args)
        if reason := _skip_reason(self.block, function):
            record_of(self.block).checkpointing = f"{BY_TORCH}, since {reason}"
            return self._by_torch(function, *args)
        outer, request.pending = request.pending, (self.block, self._by_torch)
        try:
            return function(*args)
        finally:
            request.pending = outer


def _twin(block: nn.Module, stored: Callable[..., Any]) -> _Checkpoint:
    twin = _Checkpoint(checkpoint, **getattr(stored, "keywords", {}))
    twin.block, twin.stored = block, stored
    return twin


def _get(block: Any) -> Any:
    if (stored := getattr(block, _ATTRIBUTES).get(_NAME)) is None:
        raise AttributeError(_NAME)
    if torch.compiler.is_dynamo_compiling():
        return stored
    if not _is_stock(stored):
        record_of(block).checkpointing = _OWN
        return stored
    return _twin(block, stored)


class _BlockCheckpoint(NamedTuple):
    """For a model of diffusers, whose own function is torch's non-reentrant checkpoint of a block's call."""

    stored: Callable[..., Any]

    def __call__(self, block: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(block, nn.Module) or kind_of(block) != BlockRule.kind:
            return self.stored(block, *args, **kwargs)
        is_stock = (
            is_defined_as(self.stored, _DIFFUSERS, _NAME) and torch.utils.checkpoint.checkpoint is _STOCK
        )
        if kwargs or not is_stock:
            record_of(block).checkpointing = _OWN
            return self.stored(block, *args, **kwargs)
        twin = _twin(block, functools.partial(checkpoint, use_reentrant=False))
        return twin(functools.partial(block.__call__), *args)


def _get_for_blocks(model: Any) -> Any:
    stored = getattr(model, _ATTRIBUTES).get(_NAME)
    return stored if stored is None or torch.compiler.is_dynamo_compiling() else _BlockCheckpoint(stored)


def _set(module: nn.Module, function: Any) -> None:
    is_twin = isinstance(function, (_Checkpoint, _BlockCheckpoint))
    module.__dict__[_NAME] = function.stored if is_twin else function


def _delete(module: nn.Module) -> None:
    del module.__dict__[_NAME]


def _attributes(get: Callable[[Any], Any]) -> dict[str, Any]:
    return {_NAME: property(get, _set, _delete), _ATTRIBUTES: vars(nn.Module)["__dict__"]}


def attributes(original: type) -> dict[str, Any]:
    is_layer = issubclass(original, getattr(sys.modules.get(_HOME), "GradientCheckpointingLayer", ()))
    return _attributes(_get) if is_layer and not hasattr(original, _NAME) else {}


class CheckpointingRule(FusionRule):
    """For a model of diffusers."""

    kind = "checkpointing"

    def models_around(self, model: nn.Module, layers: set[int]) -> Iterator[nn.Module]:
        base = getattr(sys.modules.get(_DIFFUSERS), "ModelMixin", ())
        for module in model.modules():
            may_checkpoint = isinstance(module, base) and "gradient_checkpointing" in vars(module)
            if may_checkpoint and layers & set(map(id, module.modules())):
                yield module

    def subclass(self, original: Any) -> Subclass:
        return (original,), _attributes(_get_for_blocks)
