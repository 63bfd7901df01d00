"""The rule that gives transformers' models their wrappers for padded and packed batches."""

import functools
import inspect
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ..._convert.class_swap import Subclass, forward_runs, kind_of
from ..._convert.conventions import is_whole_model
from ..._convert.rule import FusionRule
from ..level import level_callers_models
from ..wrapping import wrapping_subclass
from . import calls, screens, watch
from .labels import LOSS_RECIPE, labels_in
from .notes import NO_PADDING
from .state import UNPAD, State, states

_BUILDERS = {"create_causal_mask", "create_sliding_window_causal_mask", "create_chunked_causal_mask"}
_BUILDERS |= {"create_bidirectional_mask"}
_NOT_FUSED = "the model's results go to the caller, and unpad is not True"


def _holds_layers(child: object) -> bool:
    return isinstance(child, nn.Module) and any(isinstance(part, nn.ModuleList) for part in child.modules())


def _imports_builder(cls: type) -> bool:
    homes = [sys.modules.get(base.__module__) for base in cls.__mro__ if "forward" in vars(base)]
    return any(hasattr(home, name) for home in homes for name in _BUILDERS)


def _is_backbone(module: nn.Module) -> bool:
    """Whether it is a transformers model with layers of its own, from a file that imports a mask builder."""
    return is_whole_model(module) and _imports_builder(type(module)) and bool(screens.block_lists(module))


class Signature:
    """Of a model's `forward`."""

    def __init__(self, original: Any) -> None:
        self.names = list(inspect.signature(original.forward).parameters)[1:]
        code = getattr(inspect.unwrap(original.forward), "__code__", None)
        self.calls_loss_function = "loss_function" in getattr(code, "co_names", ())

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(self.names, args, strict=False)) | kwargs

    def shifts(self, model: Any) -> tuple[int, ...]:
        """See `Labels`."""
        return (0,) if not model.can_generate() else (1,) if self.calls_loss_function else (0, 1)


def run_unfused(model: Any, original: Any, signature: Signature, args: Any, kwargs: dict[str, Any]) -> Any:
    """A call of a model with a head, whose loss is not ours."""
    arguments = signature.bind(args, kwargs)
    labels = labels_in(arguments, signature.shifts(model) if "labels" in arguments else (), _NOT_FUSED)
    return calls.run_outer(
        model, labels, arguments, functools.partial(original.forward, model, *args, **kwargs)
    )[0]


class PaddingRule(FusionRule):
    kind = "positions"

    def models_around(self, model: nn.Module, layers: set[int], unpad: bool | None) -> Iterator[nn.Module]:
        """Those that hold one of these layers. Under `unpad=True`, those with heads too."""
        for module in filter(is_whole_model if unpad else _is_backbone, model.modules()):
            is_free = kind_of(module) in (None, self.kind, "loss")
            if is_free and layers & set(map(id, module.modules())):
                yield module

    def subclass(self, original: Any) -> Subclass:
        signature, imports_builder = Signature(original), _imports_builder(original)

        def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
            level_callers_models()
            if torch.compiler.is_compiling():
                return original.forward(self, *args, **kwargs)
            arguments = signature.bind(args, kwargs)
            if calls.has_cache(arguments):
                calls.note_cache(self)
                return original.forward(self, *args, **kwargs)
            if imports_builder and screens.block_lists(self):
                return calls.run_backbone(self, original.forward, arguments, args, kwargs)
            if "labels" in signature.names:
                return run_unfused(self, original, signature, args, kwargs)
            return original.forward(self, *args, **kwargs)

        def child(self: Any, name: str) -> Any:
            """The watch ends before the layers run: Dynamo guards on function modes, and they cost time."""
            value = original.__getattr__(self, name)
            current = None if torch.compiler.is_compiling() else watch.running.watch
            if current and current.model is self and (current.has_seen_builder or _holds_layers(value)):
                current.stop()
            return value

        return wrapping_subclass(original, forward, __getattr__=child)

    def set_unpad(self, model: nn.Module, unpad: bool | None) -> None:
        """Also forgets what earlier calls have shown."""
        models = list(filter(is_whole_model, model.modules()))
        if unpad and not models:
            raise ValueError(f"unpad is True, but the {type(model).__name__} holds no Hugging Face model")
        for module in models:
            states.pop(module, None)
            vars(module).pop(UNPAD, None)
            if unpad is not None:
                vars(module)[UNPAD] = unpad

    def skips_check(self, module: nn.Module) -> bool:
        """Unless its last call that could have skipped the check for packed sequences did not."""
        is_wrapped = self.is_applied(module) and forward_runs(module) and _is_backbone(module)
        return is_wrapped and states.get(module, State()).skips_check

    def note(self, model: nn.Module) -> str:
        """What became of the padding in the last call, or "" if no part of the model could skip any."""
        backbones = [module for module in model.modules() if self.is_applied(module) and _is_backbone(module)]
        notes = [states[module].note for module in backbones if module in states]
        notes = [note for note in notes if note != NO_PADDING] or notes
        if backbones:
            is_patched = not any(map(forward_runs, backbones))
            notes = ["not skipped: the model's forward is patched"] if is_patched else notes
            return " | ".join(dict.fromkeys(notes)) or State().note
        asks = any(LOSS_RECIPE in vars(module) or UNPAD in vars(module) for module in model.modules())
        return "not skipped: no model inside has fused blocks and transformers' masks" if asks else ""
