"""Subclasses of `nn.Linear` that write its product out as `x @ weight.T + bias`, as Falcon's does."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from torch import nn

from .._base.patches import Replaced, as_it_is
from .._convert.class_swap import Subclass, kind_of, original_class, own_class, plain_forward
from .._convert.dense import LinearRule
from .._modules.linear import Linear


@dataclass
class _Term:
    """A tensor's formula. Any other use of one raises."""

    formula: str

    @property
    def T(self) -> "_Term":
        return _Term(f"{self.formula}.T")

    def __matmul__(self, other: "_Term") -> "_Term":
        return _Term(f"({self.formula} @ {other.formula})")

    def __add__(self, other: "_Term") -> "_Term":
        return _Term(f"({self.formula} + {other.formula})")

    def __bool__(self) -> bool:
        raise TypeError

    def __eq__(self, other: object) -> bool:
        raise TypeError


def _is_written_out(cls: type) -> bool:
    """Code that names nothing else can only branch on the bias, so two calls show all of it."""
    forward = plain_forward(cls)
    if forward is None or forward.__closure__ or forward.__code__.co_argcount != 2:
        return False
    if set(forward.__code__.co_names) != {"weight", "bias", "T"}:
        return False
    layers = [SimpleNamespace(weight=_Term("w"), bias=bias) for bias in (None, _Term("b"))]
    try:
        formulas = [forward(layer, _Term("x")).formula for layer in layers]
    except (AttributeError, NameError, TypeError):
        return False
    return formulas == ["(x @ w.T)", "((x @ w.T) + b)"]


class WrittenOutLinearRule(LinearRule):
    kind = "written-out linear"

    def matches(self, module: nn.Module) -> bool:
        is_subclass = isinstance(module, nn.Linear) and not isinstance(module, Linear)
        return self.is_applied(module) or (is_subclass and _is_written_out(original_class(module)))

    def is_applied(self, module: Any) -> bool:
        return kind_of(own_class(module)) == self.kind

    def forward_obstacle(self, cls: Any) -> str:
        return ""

    def subclass(self, original: Any) -> Subclass:
        replaced = as_it_is(original) if _is_written_out(original) else Replaced(original)
        return (original, Linear), {"forward": Linear.forward, "_te_replaces": replaced}
