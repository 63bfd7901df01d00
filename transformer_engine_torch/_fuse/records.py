"""What ran in each module's last call. It is kept beside the modules, so that no copy or pickle holds it."""

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import nn


class Note(NamedTuple):
    """How one layer ran in a graph."""

    fusion: str  # Such as "gated_mlp with norm", or "" if it ran alone.
    merged: tuple[str, ...] = ()  # The paths of the layers in its GEMM, if there are several.
    is_called: bool = True
    is_weight_read: bool = False  # Whether other code multiplied by its weight.
    choice: str = ""  # The `_choice` of the recipe under which it ran.


class Notes(NamedTuple):
    """How one graph ran. Paths are relative to the captured module, so blocks that are alike share these."""

    layers: dict[str, Note]
    norms: tuple[str, ...] = ()  # The modules whose written-out norm ran in a kernel.


# A detour runs a block's call in place of `call(args, kwargs)`, and may change the arguments.
Detour = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


class Record:
    """One module's last call. It must not hold the module, which would then never be freed."""

    def __init__(self) -> None:
        self.time = -1  # When the last call began.
        self.is_new = True
        self.graphs: list[Notes] = []
        self.skip_reason = ""  # Why all or part of the last call was not captured.
        self.breaks = ["", ""]  # Without and with gradients: why its `forward` cannot be one graph.
        self.forward = 0  # The id of the `forward` through which it last ran.
        self.compiled: Note | None = None  # Of a layer: how the user's compiler was last given it.
        self.checkpointing = ""  # How its last call with gradients was checkpointed, if it was.
        self.choice = ""  # Of a layer: its recipe's `_choice` when it last ran by itself.
        self.detours: dict[str, Detour] = {}


clock = itertools.count()
_records: weakref.WeakKeyDictionary[nn.Module, Record] = weakref.WeakKeyDictionary()
find = _records.get


def record_of(module: nn.Module) -> Record:
    return find(module) or _records.setdefault(module, Record())


def forward_id(module: nn.Module) -> int:
    return id(module.__dict__.get("forward") or type(module).forward)


def begin_call(module: nn.Module) -> Record:
    """Resets the record of a captured module, or of a layer that runs by itself."""
    record = find(module) or record_of(module)
    record.time, record.graphs, record.forward = next(clock), [], forward_id(module)
    return record


@contextlib.contextmanager
def unrecorded(model: nn.Module) -> Iterator[None]:
    """Leaves the model's records as they were."""
    before = {module: _records.pop(module, None) for module in model.modules()}
    try:
        yield
    finally:
        for module, record in before.items():
            forget(module)
            _records.update({} if record is None else {module: record})


def forget(module: nn.Module) -> None:
    _records.pop(module, None)
