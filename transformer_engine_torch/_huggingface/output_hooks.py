"""The hooks that transformers leaves on a model for `output_attentions`, `output_router_logits` and the like.

They only collect, and most are idle in most calls. So they do not stop a block from being captured: its
graph keeps what they will read, and they run when it returns.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .._base.torch_internals import forward_hooks, replace_forward_hook
from .._convert.conventions import is_defined_as
from .._fuse import tracing
from .._fuse.capture import Retry
from .._fuse.records import Record

_HOME = "transformers.utils.output_capturing"
_UNKNOWN, _NOTHING, _EVERYTHING = "unknown", "nothing", "everything"

_lock = threading.RLock()  # For `_pending`, and for each hook's `reads`.
_pending: list[tuple[Any, ...]] = []


class _Read(Exception):
    pass


class _Arguments(tuple[Any, ...]):
    def __getitem__(self, index: Any) -> Any:
        raise _Read(_EVERYTHING)


class _Output(tuple[Any, ...]):
    def __getitem__(self, index: Any) -> Any:
        raise _Read(index if isinstance(index, int) else _EVERYTHING)


def _run_pending() -> None:
    with _lock:
        calls, _pending[:] = list(_pending), []
        for own, *arguments in calls:
            own.hook(*arguments)


class _Hook:
    _te_is_traceable = True

    def __init__(self, hook: Callable[..., None]) -> None:
        self.hook = hook
        self.reads: int | str = _UNKNOWN  # In this call of its block. A number is an item of the output.

    def ask(self, module: nn.Module) -> None:
        """The hook reads before it collects anything, so this has no effect."""
        try:
            self.hook(module, _Arguments(), _Output())
            self.reads = _NOTHING
        except _Read as read:
            self.reads = read.args[0]

    def __call__(self, module: nn.Module, args: Any, output: Any) -> None:
        if not torch.compiler.is_dynamo_compiling():
            _run_pending()
        elif tracing.is_our_capture():
            return self._put_off(module, args, output)
        return self.hook(module, args, output)

    def _put_off(self, module: nn.Module, args: Any, output: Any) -> None:
        if self.reads == _UNKNOWN:
            tracing.leave_graph("a hook was added while it ran")
        elif self.reads == _EVERYTHING:
            _pending.append((self, module, args, output))
        elif self.reads != _NOTHING:
            if isinstance(output, tuple):
                output = tuple(
                    [item if i == self.reads % len(output) else None for i, item in enumerate(output)]
                )  # type: ignore[operator]
            _pending.append((self, module, (), output))


class _Detour:
    def __init__(self, hooks: list[tuple[_Hook, nn.Module]]) -> None:
        self.hooks = hooks

    def __call__(self, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with _lock:
            _run_pending()
            before = [hook.reads for hook, _ in self.hooks]
            try:
                for hook, module in self.hooks:
                    hook.ask(module)
                return call(args, kwargs)
            finally:
                for (hook, _), reads in zip(self.hooks, before, strict=True):
                    hook.reads = reads
                _run_pending()


def is_collecting_hook(hook: object) -> bool:
    return isinstance(hook, _Hook) or is_defined_as(hook, _HOME, "output_capturing_hook")


def inspect(block: nn.Module, record: Record, arguments: list[Any]) -> str:
    inner = list(block.modules())[1:]
    for module in inner:
        for hook in forward_hooks(module):
            if is_defined_as(hook, _HOME, "output_capturing_hook"):
                replace_forward_hook(module, hook, _Hook(hook))
    hooks = [(hook, module) for module in inner for hook in forward_hooks(module) if isinstance(hook, _Hook)]
    if hooks != getattr(record.detours.get(_HOME), "hooks", []):
        record.detours[_HOME] = _Detour(hooks)
        raise Retry
    return ""
