"""RMS norms that are written out in elementwise steps, run as torch's one fused kernel instead.

Beside FP8 products, their float32 temporaries would take a seventh of an eager Llama step.
"""

import functools
from collections.abc import Iterator
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ._checks import FLOATS
from ._class_swap import BUILDERS, can_derive, follows_class, original_class, original_forward, own_class
from ._forward_analysis import is_straight_line
from ._tensor_parallel import is_distributed

FUSING_DEVICES = ("cuda",)  # Elsewhere torch has no fused kernel.

_EPSILON_NAMES = ("variance_epsilon", "eps")


class _Formula:
    """A traced result, as nested tuples. Whatever it does not define raises, which ends the proof."""

    __slots__ = ("terms",)
    terms: tuple[object, ...]

    def __init__(self, *terms: object) -> None:
        self.terms = tuple(each.terms if isinstance(each, _Formula) else each for each in terms)

    @property
    def dtype(self) -> "_Formula":
        return _Formula("dtype", self)

    def to(self, dtype: object) -> "_Formula":
        return _Formula("to", self, dtype)

    def float(self) -> "_Formula":
        return self.to(torch.float32)

    def type_as(self, other: "_Formula") -> "_Formula":
        return self.to(other.dtype)

    def pow(self, exponent: object) -> "_Formula":
        return _Formula("pow", self, exponent)

    def mean(self, dim: object, keepdim: object = False) -> "_Formula":
        return _Formula("mean", self, dim, keepdim)

    def rsqrt(self) -> "_Formula":
        return _Formula("rsqrt", self)

    def __add__(self, other: "_Formula") -> "_Formula":
        return _Formula("sum", frozenset((self.terms, other.terms)))

    def __mul__(self, other: "_Formula") -> "_Formula":
        return _Formula("product", frozenset((self.terms, other.terms)))

    def _in_place(self, other: object) -> "_Formula":
        raise TypeError

    __iadd__ = __imul__ = _in_place

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> "_Formula":
        if function is not torch.rsqrt or kwargs:
            raise TypeError
        return cls.rsqrt(*args)


class _Self:
    """Stands in for the module: every attribute is an opaque value, and none can be called or set."""

    __slots__ = ()

    def __getattr__(self, name: str) -> _Formula:
        return _Formula("attribute", name)


def _standard_forms(x: _Formula, epsilon: str) -> Iterator[_Formula]:
    """Normalized in float32, and rounded to the input's type before or after the weight is applied."""
    wide, weight = x.float(), _Self().weight
    unit = wide * (wide.pow(2).mean(-1, True) + getattr(_Self(), epsilon)).rsqrt()
    yield weight * unit.type_as(x)
    yield (weight * unit).type_as(x)


@functools.cache
def epsilon_name(forward: object) -> str | None:
    """The attribute that holds the epsilon, if this `forward` is exactly that of an RMS norm."""
    if not isinstance(forward, FunctionType) or not is_straight_line(forward):
        return None
    x = _Formula("input")
    try:
        terms = forward(_Self(), x).terms
    except (AttributeError, TypeError, ValueError):
        return None
    matches = (name for name in _EPSILON_NAMES for form in _standard_forms(x, name) if form.terms == terms)
    return next(matches, None)


def can_fuse_norm(module: nn.Module) -> bool:
    known = epsilon_name(original_forward(module)) is not None
    return known and follows_class(module) and can_derive(original_class(module))


def is_fused_norm(module: nn.Module) -> bool:
    return own_class(module) is not original_class(module) and can_fuse_norm(module)


def _suits_kernel(x: object, weight: object, epsilon: object) -> bool:
    if not (isinstance(x, Tensor) and isinstance(weight, Tensor) and isinstance(epsilon, float)):
        return False
    if x.device.type not in FUSING_DEVICES or x.is_nested or is_distributed(x) or is_distributed(weight):
        return False
    return x.dtype == weight.dtype and x.dtype in FLOATS and x.numel() > 0 and weight.shape == x.shape[-1:]


def _build_norm(original: Any) -> tuple[tuple[type, ...], dict[str, Any]]:
    proven = original.forward
    name = epsilon_name(proven)

    @functools.wraps(proven, updated=())
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if name is not None and original.forward is proven and len(args) == 1 and not kwargs:
            x, weight, epsilon = args[0], self.weight, getattr(self, name)
            if _suits_kernel(x, weight, epsilon):
                # Autocast may widen this operator's result, which it never does to the written-out steps.
                return functional.rms_norm(x, x.shape[-1:], weight, epsilon).to(x.dtype)
        return original.forward(self, *args, **kwargs)

    return (original,), {"forward": forward}


BUILDERS["norm"] = _build_norm
