"""Reading and copying other people's functions, so that the originals stay as they are."""

from types import CellType, CodeType, FunctionType
from typing import Any


def _cells(function: FunctionType) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def closure_of(function: FunctionType) -> dict[str, Any]:
    """The function's free variables, except those that have no value yet."""
    return {name: cell.cell_contents for name, cell in _cells(function).items() if cell != CellType()}


def copy_function(function: FunctionType, code: CodeType | None = None, /, **rebound: Any) -> FunctionType:
    """A copy with the same globals and defaults, no attributes, and the `rebound` free variables."""
    cells = _cells(function) | {name: CellType(value) for name, value in rebound.items()}
    copy = FunctionType(
        code or function.__code__, function.__globals__, None, function.__defaults__, (*cells.values(),)
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
