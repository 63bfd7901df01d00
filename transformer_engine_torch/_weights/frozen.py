"""A weight as E4M3 codes and a scale for each 128x128 block, which all other code sees as its true values."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._base.checks import FLOATS
from .._base.extension import extension
from .._base.formats import SCALE_KINDS, block_count
from .._base.subclass_internals import new_wrapper
from .._ops import quantize as ops
from .sealed import Arguments, Keywords, Sealed, refuse

CODES, SIDE = torch.float8_e4m3fn, 128

aten = torch.ops.aten


def scale_shape(shape: torch.Size) -> tuple[int, ...]:
    return (*shape[:-2], block_count(shape[-2], SIDE), block_count(shape[-1], SIDE))


def keeps_codes(dtype: torch.dtype) -> bool:
    """Whether a cast to this type only changes what the values are read as."""
    return dtype.is_floating_point and dtype.itemsize > 1


def empty_scale(shape: Sequence[int], device: torch.device) -> Tensor:
    """With the padded rows that the core prefers, which `to` and `clone` would close up."""
    multiple = extension.scale_layout(SIDE, SIDE)[1]
    padded = (*shape[:-1], block_count(shape[-1], multiple) * multiple)
    strides = torch.empty(padded, device="meta").stride()
    return torch.empty_strided(shape, strides, dtype=torch.float32, device=device)


class FrozenWeight(Sealed):
    """Its `dtype` is that of the weight it stands for. Moving, casting and transposing keep it in FP8."""

    codes: Tensor
    scale: Tensor

    def __new__(cls, codes: Tensor, scale: Tensor, dtype: torch.dtype) -> "FrozenWeight":
        weight = new_wrapper(cls, codes, dtype)
        weight.codes, weight.scale = codes, scale
        return weight

    def read(self) -> Tensor:
        """With the weight's own strides, so that any view of the one is a view of the other."""
        if self.codes.stride(-1) > 1:
            return FrozenWeight(self.codes.mT, self.scale.mT, self.dtype).read().mT
        dtype = self.dtype if self.dtype in FLOATS else torch.float32
        return ops.dequantize(dtype, self.codes, self.scale, SIDE, SIDE, 0).to(self.dtype)

    def serve(self, op: Any, args: Arguments, kwargs: Keywords) -> Any:
        handler = HANDLERS.get(op)
        return NotImplemented if handler is None else handler(self, *args, **kwargs)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if type(value) is not FrozenWeight:
            refuse("assigning a plain tensor to `data`")
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
        self.codes, self.scale = value.codes, value.scale

    def __reduce_ex__(self, protocol: Any) -> Any:
        """As bytes, because plain pickle cannot load FP8 tensors."""
        return _new_frozen, (
            self.codes.view(torch.uint8),
            self.scale,
            self.dtype,
            isinstance(self, nn.Parameter),
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        rebuild, parts = self.__reduce_ex__(None)
        return rebuild(*copy.deepcopy(parts, memo))

    def __tensor_flatten__(self) -> tuple[list[str], torch.dtype]:
        return ["codes", "scale"], self.dtype

    @staticmethod
    def __tensor_unflatten__(tensors: dict[str, Tensor], dtype: torch.dtype, *unused: Any) -> "FrozenWeight":
        return FrozenWeight(tensors["codes"], tensors["scale"], dtype)


def _new_frozen(data: Tensor, scale: Tensor, dtype: torch.dtype, is_parameter: bool) -> Tensor:
    """Stored models call this as an attribute of the package. Its name and arguments never change."""
    weight = FrozenWeight(data.view(CODES), scale, dtype)
    return nn.Parameter(weight, requires_grad=False) if is_parameter else weight


def quantized(weight: Tensor, dtype: torch.dtype) -> FrozenWeight:
    """As `Float8BlockScaling` quantizes it. Powers of two dequantize to bfloat16 exactly."""
    values = weight.detach() if weight.dtype in FLOATS else weight.detach().float()
    codes, scale, *_ = ops.quantize(values, False, CODES, SIDE, SIDE, SCALE_KINDS.index("pow2"))
    return FrozenWeight(codes, scale, dtype)


def from_stored(codes: Tensor, scale: Tensor, dtype: torch.dtype) -> FrozenWeight:
    """From a checkpoint's tensors, whose types and shapes the caller has checked."""
    return FrozenWeight(
        codes.detach().contiguous(), empty_scale(scale.shape, codes.device).copy_(scale.detach()), dtype
    )


def operands_of(weight: Any) -> tuple[Tensor, Tensor | None]:
    """What a layer hands the core: a frozen weight's codes and scale, or else the weight and None."""
    if type(weight) is not FrozenWeight:
        return weight, None
    if weight.requires_grad:
        refuse("a gradient")
    return weight.codes, weight.scale


def _alias(weight: FrozenWeight) -> FrozenWeight:
    return FrozenWeight(weight.codes.detach(), weight.scale.detach(), weight.dtype)


def _same_view(weight: FrozenWeight, shape: Any, strides: Any = None, offset: int | None = None) -> Any:
    is_same = tuple(shape) == weight.shape and (strides is None or tuple(strides) == weight.stride())
    return _alias(weight) if is_same and not offset else NotImplemented


def _transposed(weight: FrozenWeight, a: int = 0, b: int = 1) -> FrozenWeight:
    axes = sorted([a % weight.dim(), b % weight.dim()])
    if axes != [weight.dim() - 2, weight.dim() - 1]:
        return NotImplemented
    return FrozenWeight(weight.codes.mT, weight.scale.mT, weight.dtype)


def _converted(weight: FrozenWeight, dtype: Any = None, device: Any = None, **options: Any) -> Any:
    dtype = dtype or weight.dtype
    if not keeps_codes(dtype):
        return NotImplemented
    codes = weight.codes.to(device or weight.device, copy=True)
    return FrozenWeight(codes, empty_scale(weight.scale.shape, codes.device).copy_(weight.scale), dtype)


def _materialized(weight: FrozenWeight, dtype: Any = None, device: Any = None, **options: Any) -> Any:
    """For `to_empty`. Anywhere else, whoever asks for an empty tensor means to write to it."""
    if not weight.is_meta or dtype is not None:
        return NotImplemented
    codes = torch.empty_like(weight.codes, device=device)
    return FrozenWeight(codes, empty_scale(weight.scale.shape, codes.device), weight.dtype)


def _overwritten(weight: FrozenWeight, source: Tensor, non_blocking: bool = False) -> FrozenWeight:
    """Takes another frozen weight, or values that FP8 holds exactly, such as another rank's."""
    if type(source) is not FrozenWeight or source.shape != weight.shape:
        values = torch.empty(weight.shape, dtype=weight.dtype, device=weight.device).copy_(source)
        if torch.equal(values, weight.read()):
            return weight
        source = quantized(values, weight.dtype)
        if not torch.equal(values, source.read()):
            refuse("copying in values that FP8 would round")
    weight.codes.copy_(source.codes)
    weight.scale.copy_(source.scale)
    return weight


# By operator. One that gives NotImplemented leaves the call to `Sealed`.
HANDLERS: dict[Any, Any] = {
    aten.detach.default: _alias,
    aten.alias.default: _alias,
    aten.view.default: _same_view,
    aten.as_strided.default: _same_view,
    aten.t.default: _transposed,
    aten.transpose.int: _transposed,
    aten._to_copy.default: _converted,
    aten.empty_like.default: _materialized,
    aten.copy_.default: _overwritten,
}
