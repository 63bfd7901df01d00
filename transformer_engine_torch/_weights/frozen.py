"""A weight that is kept as E4M3 codes, and a scale for each 128x128 block."""

import copy
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from .._base.checks import FLOATS
from .._base.formats import SCALE_KINDS, block_count
from .._base.torch_internals import TO_COPY
from .._ops import quantize as ops
from .scaled import SIDE, ScaledWeight
from .sealed import refuse

CODES = torch.float8_e4m3fn

aten = torch.ops.aten


def scale_shape(shape: torch.Size) -> tuple[int, ...]:
    return (*shape[:-2], block_count(shape[-2], SIDE), block_count(shape[-1], SIDE))


def keeps_codes(dtype: torch.dtype) -> bool:
    """Whether a cast to this type only changes what the values are read as."""
    return dtype.is_floating_point and dtype.itemsize > 1


def empty_scale(shape: Sequence[int], device: torch.device) -> Tensor:
    """Allocates scales with the padded rows that the core prefers, which `to` and `clone` would lose."""
    _, pitch = ops.scale_layout(shape[-1], SIDE, SIDE)
    strides = torch.empty((*shape[:-1], pitch), device="meta").stride()
    return torch.empty_strided(shape, strides, dtype=torch.float32, device=device)


class FrozenWeight(ScaledWeight):
    """A model's parameter. Moving, casting, copying and loading keep it in FP8."""

    handlers: ClassVar[dict[Any, Any]] = dict(ScaledWeight.handlers)

    def __new__(cls, codes: Tensor, *others: Any, **options: Any) -> Any:
        """Libraries that offload a parameter build its class again, as if that were `nn.Parameter`."""
        if not others:
            refuse("offloading, or building a parameter of the same class,")
        return super().__new__(cls, codes, *others, **options)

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


def _new_frozen(data: Tensor, scale: Tensor, dtype: torch.dtype, is_parameter: bool) -> Tensor:
    """Stored models call this as an attribute of the package. Its name and arguments never change."""
    weight = FrozenWeight(data.view(CODES), scale, dtype)
    return nn.Parameter(weight, requires_grad=False) if is_parameter else weight


def quantized(weight: Tensor, dtype: torch.dtype) -> FrozenWeight:
    """Quantizes as `Float8BlockScaling` does. Power-of-two scales dequantize to bfloat16 exactly."""
    values = weight.detach() if weight.dtype in FLOATS else weight.detach().float()
    codes, scale, *_ = ops.quantize(values, False, CODES, SIDE, SIDE, SCALE_KINDS.index("pow2"))
    return FrozenWeight(codes, scale, dtype)


def from_stored(codes: Tensor, scale: Tensor, dtype: torch.dtype) -> FrozenWeight:
    """Builds a weight from a checkpoint's tensors, whose dtypes and shapes the caller has checked."""
    return FrozenWeight(
        codes.detach().contiguous(), empty_scale(scale.shape, codes.device).copy_(scale.detach()), dtype
    )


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


FrozenWeight.handlers.update(
    {
        TO_COPY: _converted,
        aten.empty_like.default: _materialized,
        aten.copy_.default: _overwritten,
    }
)
