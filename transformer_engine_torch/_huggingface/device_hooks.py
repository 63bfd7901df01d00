"""accelerate's hooks that only move a module's inputs, which a `device_map` puts on every module.

Inside a block they find their inputs in place. A graph then leaves them out, and its guards hold the devices.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from .._convert.conventions import only_moves_inputs
from .._fuse import tracing


def _are_on(values: Iterable[object], device: torch.device) -> bool:
    for value in values:
        if isinstance(value, Tensor):
            if value.device != device:
                return False
        elif isinstance(value, (tuple, list, dict)) and not _are_on(_items(value), device):
            return False
    return True


def _items(container: Any) -> Iterable[object]:
    return container.values() if isinstance(container, dict) else container


def _forward(
    module: Any, hooked: Callable[..., Any], device: torch.device, /, *args: Any, **kwargs: Any
) -> Any:
    if torch.compiler.is_dynamo_compiling() and not module._hf_hook.offload:
        if _are_on((*args, *kwargs.values()), device):
            return module._old_forward(*args, **kwargs)
        tracing.leave_graph("a hook moves a tensor to another device")
    return hooked(*args, **kwargs)


_forward._te_is_traceable = True  # type: ignore[attr-defined]


def inspect(block: nn.Module, *_: object) -> str:
    for module in filter(only_moves_inputs, list[Any](block.modules())[1:]):
        forward, device = module.forward, torch.empty(0, device=module._hf_hook.execution_device).device
        if forward.func is not _forward or forward.args[2] != device:
            hooked = forward.args[1] if forward.func is _forward else forward
            module.forward = functools.partial(_forward, module, hooked, device)
            functools.update_wrapper(module.forward, module._old_forward)
    return ""
