"""A weight as FP8 codes and their scales. Layers take those as they are; other code sees the values."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from .._base.callers import is_called_from
from .._base.checks import FLOATS, PLAIN
from .._base.formats import Cast
from .._ops.quantize import dequantize
from .sealed import Sealed, Unevaluated, new_sealed, refuse

SIDE = 128

aten = torch.ops.aten

Origin = tuple[Any, ...]
FROZEN: Origin = ()


def aliased(weight: Any) -> Any:
    return weight.holding(weight.codes.detach(), weight.scale.detach())


def aliased_if_same(weight: Any, shape: Any, strides: Any = None, offset: int | None = None) -> Any:
    is_same = tuple(shape) == weight.shape and (strides is None or tuple(strides) == weight.stride())
    return aliased(weight) if is_same and not offset else NotImplemented


def _transposed(weight: "ScaledWeight", a: int = 0, b: int = 1) -> Any:
    swaps_last = sorted([a % weight.dim(), b % weight.dim()]) == [weight.dim() - 2, weight.dim() - 1]
    return weight.holding(weight.codes.mT, weight.scale.mT) if swaps_last else NotImplemented


def _lazy_in_parametrizations(op: Any) -> Any:
    """Layers take a parametrization's terms apart, but torch also evaluates it, only to learn its shape."""

    def handler(weight: "ScaledWeight", *operands: Any, **options: Any) -> Any:
        are_alike = all(
            type(operand) in PLAIN and operand.dtype == weight.dtype and operand.dim() for operand in operands
        )
        if not are_alike or type(weight.codes) is not Tensor or not weight.is_contiguous():
            return NotImplemented
        if not is_called_from("torch.nn.utils.parametrize", "forward"):
            return NotImplemented
        if (*operands[0].shape[:-1], operands[-1].shape[-1]) != weight.shape:
            return NotImplemented
        return Unevaluated(lambda: op(weight.read(), *operands, **options), weight.codes, weight.dtype)

    return handler


class ScaledWeight(Sealed):
    """FP8 codes and scales, with the `dtype` of the weight they stand for. Transposing keeps it in FP8.

    `origin` is FROZEN, with blocks of 128x128. Or else it is a recipe's cast of a trained weight, and
    then a number that it shares with the weights that were cast with it as one. Only weights of one origin
    share a GEMM.
    """

    codes: Tensor
    scale: Tensor
    origin: Origin

    handlers: ClassVar[dict[Any, Any]] = {
        aten.detach.default: aliased,
        aten.alias.default: aliased,
        aten.view.default: aliased_if_same,
        aten.as_strided.default: aliased_if_same,
        aten.t.default: _transposed,
        aten.transpose.int: _transposed,
        aten.add.Tensor: _lazy_in_parametrizations(aten.add.Tensor),
        aten.baddbmm.default: _lazy_in_parametrizations(aten.baddbmm.default),
    }

    def __new__(cls, codes: Tensor, scale: Tensor, dtype: torch.dtype, origin: Origin = FROZEN) -> Any:
        weight = new_sealed(cls, codes, dtype)
        weight.codes, weight.scale, weight.origin = codes, scale, origin
        return weight

    def holding(self, codes: Tensor, scale: Tensor) -> Any:
        return type(self)(codes, scale, self.dtype, self.origin)

    def read(self) -> Tensor:
        """With the weight's own strides, so that any view of the one is a view of the other."""
        if self.codes.stride(-1) > 1:
            return self.holding(self.codes.mT, self.scale.mT).read().mT
        dtype = self.dtype if self.dtype in FLOATS else torch.float32
        side = self.origin[1] if self.origin else SIDE
        return dequantize(dtype, self.codes, self.scale, side, side, 0).to(self.dtype)

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        return ["codes", "scale"], (type(self), self.dtype, self.origin)

    @staticmethod
    def __tensor_unflatten__(tensors: dict[str, Tensor], form: tuple[Any, ...], *unused: Any) -> Any:
        return form[0](tensors["codes"], tensors["scale"], *form[1:])


def shared_cast(casts: Sequence[Cast]) -> tuple[Any, ...] | None:
    """The one cast of a weight that can serve both of its GEMMs, if any.

    Scales for its rows only save forward a read, so one scale for it all may take their place.
    """
    forward, backward = casts[1], casts[3]
    has_rows = forward.dtype == backward.dtype and (forward.rows, forward.columns) == (1, 0)
    is_shared = tuple(forward) == tuple(backward) or (
        has_rows and (backward.rows, backward.columns) == (0, 0)
    )
    return tuple(backward) if is_shared else None


def origin_in_gemm(weights: Sequence[Any], casts: Sequence[Cast]) -> Origin | None:
    """The weights' shared origin if a GEMM with these casts can take their codes directly, else None."""
    origins = [weight.origin if isinstance(weight, ScaledWeight) else None for weight in weights]
    for weight, origin in zip(weights, origins, strict=True):
        if origin == FROZEN and weight.requires_grad:
            refuse("a gradient")
    first = origins[0]
    if first is None or any([origin != first for origin in origins]):  # noqa: C419
        return None
    return first if first == FROZEN or first[:4] == shared_cast(casts) else None
