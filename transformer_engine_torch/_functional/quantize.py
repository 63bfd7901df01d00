"""Quantizing tensors, and the record that holds the result."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from .._base.checks import FLOATS, check_dtype, check_same_device, check_shape, check_tensor, shape_text
from .._base.formats import Format, block_count, cast_of
from .._ops import quantize as ops
from .._ops.quantize import Operand

_DEFAULT_FORMAT = Format()


@dataclass(frozen=True, eq=False)
class Quantized:
    """`value[..., i, j] = data[..., i, j] * scale[..., i // block[0], j // block[1]]`; it has no gradient."""

    data: Tensor
    scale: Tensor
    format: Format

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        check_dtype("dtype", dtype, FLOATS)
        data, scale, *block = checked_operand("this Quantized", self)
        assert scale is not None
        return ops.dequantize(dtype, _as_batch(data), _as_batch(scale), *block).view(data.shape)

    def __getstate__(self) -> tuple[Tensor, Tensor, Format]:
        """As bytes, because plain pickle cannot load FP8 tensors."""
        data, scale, *_ = checked_operand("this Quantized", self)
        assert scale is not None
        return data.view(torch.uint8), scale, self.format

    def __setstate__(self, state: tuple[Tensor, Tensor, Format]) -> None:
        data, scale, format = state
        self.__dict__.update(data=data.view(format.dtype), scale=_public_scale(scale), format=format)


def _check_format(name: str, format: object) -> None:
    if not isinstance(format, Format):
        raise TypeError(f"{name} is {format!r}; it must be a te.Format")


def _check_matrices(name: str, tensor: Tensor) -> None:
    if tensor.dim() < 2:
        raise ValueError(f"{name} has shape {shape_text(tensor.shape)}; it must have at least two axes")


def _as_batch(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() <= 3 else tensor.reshape(math.prod(tensor.shape[:-2]), *tensor.shape[-2:])


def raw_scale(scale: Tensor) -> Tensor:
    return scale.detach() if scale.dtype == torch.float32 else scale.view(torch.uint8)


def _public_scale(scale: Tensor) -> Tensor:
    return scale.view(torch.float8_e8m0fnu) if scale.dtype == torch.uint8 else scale


def checked_operand(name: str, operand: Quantized | Tensor) -> Operand:
    """A `Quantized`, perhaps built by hand, or a plain tensor, in the operators' terms."""
    if not isinstance(operand, Quantized):
        check_tensor(name, operand, FLOATS)
        return Operand(operand.detach())
    data, scale, format = operand.data, operand.scale, operand.format
    _check_format(f"the format of {name}", format)
    check_tensor(f"the data of {name}", data, (format.dtype,))
    check_tensor(
        f"the scale of {name}", scale, (torch.float8_e8m0fnu if format.scale == "e8m0" else torch.float32,)
    )
    _check_matrices(f"the data of {name}", data)
    cast = cast_of(format)
    blocks = (block_count(data.shape[-2], cast.rows), block_count(data.shape[-1], cast.columns))
    check_shape(f"the scale of {name}", scale, (*data.shape[:-2], *blocks))
    check_same_device(f"the data of {name}", data, scale=scale)
    return Operand(data.detach(), raw_scale(scale), *cast[1:])


def _record(data: Tensor, scale: Tensor, leading: torch.Size, format: Format) -> Quantized:
    if len(leading) > 1:
        data, scale = data.unflatten(0, leading), scale.unflatten(0, leading)
    return Quantized(data, _public_scale(scale), format)


def _quantize(x: Tensor, format: Format | None, pair: bool) -> list[Quantized]:
    format = _DEFAULT_FORMAT if format is None else format
    check_tensor("x", x, FLOATS)
    _check_matrices("x", x)
    _check_format("format", format)
    data, scale, data_t, scale_t = ops.quantize(
        _as_batch(x.detach()), pair, format.dtype, *cast_of(format)[1:]
    )
    parts = [(data, scale), (data_t, scale if scale_t is None else scale_t)]
    return [_record(*part, x.shape[:-2], format) for part in parts[: 1 + pair]]


def quantize(x: Tensor, format: Format | None = None) -> Quantized:
    """Casts each matrix in the last two axes of `x` to FP8, with its own scales."""
    return _quantize(x, format, False)[0]


def quantize_pair(x: Tensor, format: Format | None = None) -> tuple[Quantized, Quantized]:
    """`quantize(x)` and `quantize(x.mT)`, from one read of `x` where a block fits in a 128x128 tile."""
    straight, transposed = _quantize(x, format, True)
    return straight, transposed
