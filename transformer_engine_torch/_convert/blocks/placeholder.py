"""What stands for a tensor, or for anything unknown, while a `forward` is rehearsed and not run."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple


class Fusion(NamedTuple):
    layers: Sequence[Any]
    function: str | None  # None where this adds to what the layers already run as.
    features: Sequence[str]
    absorbed: Sequence[Any]  # The deferred values that it computes besides; it may hold Nones.


class Placeholder:
    """Wherever a kernel would run on one, `record` hears of it instead."""

    def __init__(self, record: Callable[[Fusion], None], made_by: Sequence[Any] = ()) -> None:
        self.record, self.made_by = record, made_by

    def derived(self) -> "Placeholder":
        return Placeholder(self.record, self.made_by)

    def __bool__(self) -> bool:
        raise TypeError("unknown")
