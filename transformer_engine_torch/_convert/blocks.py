"""The modules around converted layers, whose `forward` runs captured: blocks, their parts, and norms.

The outermost one that is called takes in all those inside it. Where that cannot be captured it runs as
written, and each of those is captured by itself.
"""

import functools
import threading
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

import torch
from torch import nn

from .._base.functions import closure_of, copy_function
from .._base.torch_internals import forward_hooks
from .._fuse.capture import Capture, Inspector, Retry
from .._fuse.checkpointing import NotWhole, current, refuse_unless_whole
from .._fuse.marks import FLAT, PACKED
from .._fuse.records import Record, record_of
from .._modules.linear import DenseLayer, makes_history
from .class_swap import Subclass, named_after, original_class, plain_forward
from .conventions import adapted_layer, is_hooked_beyond_moves, is_whole_model
from .rule import FusionRule

# What other libraries' blocks need before they are captured.
INSPECTORS: list[Inspector] = []
EXTENSIONS: list[Callable[[type], dict[str, Any]]] = []  # Each gives attributes for the subclass of a class.

BY_TORCH = "recomputed by torch"

_MOST_LAYERS = 40  # In a block that holds other blocks.
# A block may hold 16 modules, and 8 more for each layer. Capturing a larger one is slow and gains little.
_MOST_MODULES, _MODULES_OF_A_LAYER = 16, 8


class _Request(threading.local):
    """A block that must checkpoint the `forward` which is about to run, and a function to fall back on."""

    pending: tuple[nn.Module, Callable[..., Any]] | None = None


request = _Request()


def _has_own_hook(module: nn.Module) -> bool:
    are_traceable = all(hasattr(hook, "_te_is_traceable") for hook in forward_hooks(module))
    has_own_lookup = type(module).__getattribute__ is not object.__getattribute__
    is_callable = plain_forward(type(module)) is not nn.Module.forward or "forward" in vars(module)
    return has_own_lookup or (is_callable and is_hooked_beyond_moves(module, not are_traceable))


def hooked_part(block: nn.Module) -> str:
    """The name of a module inside that keeps the block from being captured, or ""."""
    return next((name for name, module in block.named_modules() if name and _has_own_hook(module)), "")


def _inspect(block: nn.Module, record: Record, arguments: list[Any]) -> str:
    """Hooks run as plain Python. Traced, many would lose their effects, or need a capture for each step."""
    if reason := next(filter(None, (inspector(block, record, arguments) for inspector in INSPECTORS)), ""):
        return reason
    if hooked := hooked_part(block):
        return f"{hooked} is hooked"
    if [module for module in block.modules() if isinstance(module, DenseLayer) and makes_history(module)]:
        raise Retry
    return ""


def _beneath_decorators(forward: Any) -> Any:
    """A copy of `forward`, whose decorators run as they do and then call an entry to the function itself.

    So checkpointing stays outside the capture, and a graph break costs no more than it would undecorated.
    """
    if not isinstance(forward, FunctionType) or hasattr(forward, "_torchdynamo_disable"):
        return _as_written(forward)
    inner = vars(forward).get("__wrapped__")
    names = [name for name, value in closure_of(forward).items() if value is inner]
    if inner is None or not names:
        return _entry_to(forward)
    return copy_function(forward, **dict.fromkeys(names, _beneath_decorators(inner)))


class LazyMask:
    """An attention mask that has not been built. The block that is given one runs through it."""

    def run_block(
        self, captures: dict[str, Capture], block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """`captures` has one for each kind of batch."""
        raise NotImplementedError


def _as_written(function: Callable[..., Any]) -> Callable[..., Any]:
    def enter(*args: Any, **kwargs: Any) -> Any:
        refuse_unless_whole()
        return function(*args, **kwargs)

    return enter


def _entry_to(function: FunctionType) -> Callable[..., Any]:
    captures = {batch: Capture(function, _inspect, batch) for batch in ("", PACKED, FLAT)}

    @functools.wraps(function)
    def enter(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        for value in (*args, *kwargs.values()):
            if isinstance(value, LazyMask):
                return value.run_block(captures, self, args, kwargs)
        return captures[""].run(self, (self, *args), kwargs)

    return enter


def _checkpointed(
    entry: Any,
    block: nn.Module,
    checkpoint: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    outer, record = current.wanted, record_of(block)
    request.pending, current.wanted = None, record
    try:
        return entry(block, *args, **kwargs)
    except NotWhole:
        record.checkpointing = f"{BY_TORCH}, since {record.skip_reason or 'its forward is not captured'}"
    finally:
        current.wanted = outer
    return checkpoint(functools.partial(entry, block, **kwargs), *args)


class BlockRule(FusionRule):
    kind = "parent"

    def subclass(self, original: Any) -> Subclass:
        written, entry = None, None
        derived: Any = None  # The subclass, which `type` stores in this cell.

        def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            nonlocal written, entry
            if torch.compiler.is_dynamo_compiling():
                # Dynamo reads no method of a class that is allowed in graphs, as diffusers' are.
                return super(derived, self).forward(*args, **kwargs)  # type: ignore[misc]
            if original.forward is not written:  # The first call, or the class has been patched.
                written, entry = original.forward, _beneath_decorators(original.forward)
            if (pending := request.pending) is not None and pending[0] is self:
                return _checkpointed(entry, self, pending[1], args, kwargs)
            return entry(self, *args, **kwargs)  # type: ignore[misc]

        attributes = {name: value for extension in EXTENSIONS for name, value in extension(original).items()}
        attributes["forward"] = named_after(original, forward)
        cells = dict(zip(forward.__code__.co_freevars, forward.__closure__ or (), strict=True))
        return (original,), attributes | {"__classcell__": cells["derived"]}

    def skip_reason(self, module: Any) -> str:
        is_plain = plain_forward(original_class(module)) is not None
        return super().skip_reason(module) or (
            "" if is_plain else "has a forward that is not a plain function"
        )


class NormRule(BlockRule):
    kind = "norm"


def _parts(module: nn.Module, layers: set[int]) -> Iterator[nn.Module]:
    """The modules inside. A layer with its adapters counts as one."""
    for child in module.children():
        while (inner := adapted_layer(child)) is not None:
            child = inner
        yield child
        if id(child) not in layers:
            yield from _parts(child, layers)


def _holds(module: nn.Module, layers: set[int]) -> bool:
    return adapted_layer(module) is None and any(id(part) in layers for part in _parts(module, layers))


def is_stack(module: nn.Module, layers: set[int]) -> bool:
    """Whether it lists blocks of one class, which share one capture only if each is captured by itself."""
    is_list = isinstance(module, (nn.ModuleList, nn.Sequential, nn.ModuleDict))
    kinds = [original_class(child) for child in module.children() if is_list and _holds(child, layers)]
    return len(set(kinds)) < len(kinds)


def _is_block(module: nn.Module, layers: set[int], is_in_stack: bool) -> bool:
    cls, parts = original_class(module), list(_parts(module, layers))
    is_torchs = cls.__module__.startswith("torch.") and not cls.__module__.startswith("torch.nn.modules.")
    if is_torchs or cls.forward is nn.Module.forward or any(map(is_whole_model, (module, *parts))):
        return False
    count = sum(id(part) in layers for part in parts)
    if len(parts) > _MOST_MODULES + _MODULES_OF_A_LAYER * count:
        return False
    if count > _MOST_LAYERS and any(_holds(part, layers) for part in parts):
        return False
    return is_in_stack or not any(is_stack(part, layers) for part in (module, *parts))


def _looks_like_norm(module: nn.Module) -> bool:
    """Torch's own are one kernel already."""
    cls = original_class(module)
    if cls.forward.__module__.startswith("torch.") or next(module.children(), None) is not None:
        return False
    shapes = [parameter.shape for parameter in module.parameters() if not nn.parameter.is_lazy(parameter)]
    are_vectors = all(len(shape) == 1 and shape[0] > 1 for shape in shapes)
    return "norm" in cls.__name__.lower() or (0 < len(shapes) <= 2 and are_vectors)


def modules_around(
    module: nn.Module, layers: set[int], chosen: set[int], is_in_stack: bool = False
) -> Iterator[tuple[str, nn.Module]]:
    """The blocks that hold a chosen one among these layers, and the norms beside it, each with its kind."""
    if id(module) in layers or not _holds(module, chosen):
        return
    if _is_block(module, layers, is_in_stack):
        yield BlockRule.kind, module
    is_in_stack = is_in_stack or is_stack(module, layers)
    for child in module.children():
        if plain_forward(original_class(child)) and _looks_like_norm(child):
            yield NormRule.kind, child
        yield from modules_around(child, layers, chosen, is_in_stack)
