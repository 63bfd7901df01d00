"""Subclasses that run a module's own `forward` under a wrapper, and note what its last call did."""

from collections.abc import Callable
from typing import Any

from .._convert.class_swap import Subclass, named_after

LAST_CALL = "_te_last_call"  # The attribute that holds the note, for `report`. Pickles and copies lack it.

# Those that an object must define to stand in for a tensor, since Python does not ask `__getattr__` for them.
_BINARY = [side + name for name in ("add", "sub", "mul", "truediv", "pow") for side in ("", "r", "i")]
_COMPARISONS = ["lt", "le", "gt", "ge", "eq", "ne"]
_OTHERS = ["matmul", "rmatmul", "neg", "abs", "getitem", "setitem", "iter", "len"]
OPERATORS = [f"__{name}__" for name in _BINARY + _COMPARISONS + _OTHERS]


def wrapping_subclass(original: Any, forward: Callable[..., Any], **attributes: object) -> Subclass:
    def state_without_note(self: Any) -> dict[str, Any]:
        return {name: value for name, value in original.__getstate__(self).items() if name != LAST_CALL}

    forward = named_after(original, forward)
    return (original,), {"forward": forward, "__getstate__": state_without_note, LAST_CALL: "", **attributes}


class StandIn:
    """Passes for a module, also to `isinstance` and `super`."""

    _te_module: Any
    _te_owner: Any

    def __init__(self, module: Any, owner: Any) -> None:
        object.__setattr__(self, "_te_module", module)
        object.__setattr__(self, "_te_owner", owner)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._te_module if hasattr(self, "_te_module") else self)  # Dynamo makes empty ones.

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_te_"):
            raise AttributeError(name)
        return getattr(self._te_module, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._te_module, name, value)
