"""What a norm is, for callers and for plans."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from .._base.checks import check_number
from .._ops import description as ops
from .._plan import nodes


@dataclass(frozen=True, eq=False)
class NormSpec:
    """An `"rms"` or `"layer"` norm of the last axis, times `weight + weight_offset`, plus `bias`."""

    weight: Tensor | None
    bias: Tensor | None = None
    eps: float = 1e-6
    kind: str = "rms"
    weight_offset: float = 0.0

    def __post_init__(self) -> None:
        for name, tensor in (("weight", self.weight), ("bias", self.bias)):
            if tensor is not None and not isinstance(tensor, Tensor):
                raise TypeError(f"{name} is a {type(tensor).__name__}; it must be a tensor or None")
        if self.kind not in ops.NORM_KINDS[1:]:
            raise ValueError(f"kind is {self.kind!r}; it must be 'rms' or 'layer'")
        if check_number("eps", self.eps) < 0:
            raise ValueError(f"eps is {self.eps}; it must not be negative")
        if check_number("weight_offset", self.weight_offset) != 0 and self.weight is None:
            raise ValueError(f"weight_offset is {self.weight_offset}; without a weight it must be 0")


class Norm(NamedTuple):
    """A `NormSpec` as the operators take it."""

    weight: Tensor | None
    bias: Tensor | None
    kind: int
    epsilon: float
    offset: float


NO_NORM = Norm(None, None, 0, 0.0, 0.0)


def check_spec(name: str, spec: object) -> Norm:
    if spec is None:
        return NO_NORM
    if not isinstance(spec, NormSpec):
        raise TypeError(f"{name} is a {type(spec).__name__}; it must be a te.NormSpec or None")
    return Norm(
        spec.weight, spec.bias, ops.NORM_KINDS.index(spec.kind), float(spec.eps), float(spec.weight_offset)
    )


def norm_in_slots(numbers: tuple[Any, ...], slot: int, tensors: Sequence[Any]) -> nodes.Norm | None:
    """A plan's norm, from the last three fields of a `Norm` whose tensors are in this slot and the next."""
    kind, epsilon, offset = numbers
    weight, bias = [None if tensors[own] is None else own for own in (slot, slot + 1)]
    name = ops.NORM_KINDS[kind]
    return None if name is None else nodes.Norm(name, epsilon, weight, bias, offset)
