"""Copying other people's functions, so that the originals stay as they are."""

from types import CellType, CodeType, FunctionType


def copy_function(
    function: FunctionType, code: CodeType | None = None, closure: tuple[CellType, ...] | None = None
) -> FunctionType:
    """With the same globals and defaults, and none of its attributes."""
    code, closure = code or function.__code__, closure or function.__closure__
    copy = FunctionType(code, function.__globals__, None, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
