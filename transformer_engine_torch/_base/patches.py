"""Noticing that a `forward` has changed since other code was put in its place."""

from types import CodeType, FunctionType
from typing import Any, NamedTuple


class Replaced(NamedTuple):
    """A class and a snapshot of its `forward`. Without a snapshot, its `forward` must not be replaced."""

    cls: Any
    forward: Any = None
    code: CodeType | None = None

    def is_current(self) -> bool:
        """False once the class is patched. Reloading a file in a notebook replaces a function's code."""
        return self.cls.forward is self.forward and self.forward.__code__ is self.code


def as_it_is(cls: Any) -> Replaced:
    """Snapshots the class's current `forward`."""
    forward = cls.forward
    return Replaced(cls, forward, forward.__code__) if isinstance(forward, FunctionType) else Replaced(cls)
