"""Argument checks shared by the public functions. They run before anything is launched."""

import math
import operator
from collections.abc import Sequence
from typing import SupportsIndex

import torch
from torch import Tensor, nn

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
INDICES = (torch.int32, torch.int64)
PLAIN = (Tensor, nn.Parameter)
PARTITIONED = "ds_shape"  # The attribute in which a parameter under ZeRO-3 has its shape when gathered.


def shape_text(shape: Sequence[int]) -> str:
    """A shape for an error message. `int` pins symbolic sizes, so that tracing gives eager's words."""
    return "[" + ", ".join([str(int(size)) for size in shape]) + "]"


def check_count(name: str, value: object, lowest: int = 0, highest: int = 2**62) -> int:
    """Any kind of integer but a bool, within the bounds, as an int."""
    if isinstance(value, bool) or not isinstance(value, (int, SupportsIndex)):
        raise TypeError(f"{name} is {value!r}; it must be an integer")
    count = value if isinstance(value, int) else operator.index(value)
    if count < lowest:
        raise ValueError(f"{name} is {count}; it must be at least {lowest}")
    if count > highest:
        raise ValueError(f"{name} is {count}; it must be at most {highest}")
    return count


def check_number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, (int, float)):
        raise TypeError(f"{name} is {value!r}; it must be a number")
    if not -math.inf < value < math.inf:
        raise ValueError(f"{name} is {value}; it must be finite")
    return float(value)


def check_dtype(name: str, dtype: object, allowed: Sequence[torch.dtype]) -> None:
    if dtype not in allowed:
        raise TypeError(f"{name} is {dtype}; it must be {' or '.join([str(choice) for choice in allowed])}")


def check_tensor(
    name: str,
    tensor: object,
    dtypes: Sequence[torch.dtype],
    axes: int | None = None,
    distributed: bool = False,
) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}; it must be a tensor")
    if type(tensor).__name__ == "DTensor" and not distributed:
        raise TypeError(
            f"{name} is a DTensor, which only a plain dense linear layer takes; pass its local shard"
        )
    if tensor.dtype not in dtypes:
        check_dtype(f"the dtype of {name}", tensor.dtype, dtypes)
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"{name} is sparse or nested; it must be a dense tensor")
    if axes is not None and tensor.dim() != axes:
        raise ValueError(f"{name} has shape {shape_text(tensor.shape)}; it must have {axes} axes")


def check_shape(name: str, tensor: Tensor, shape: Sequence[int]) -> None:
    if tuple(tensor.shape) != tuple(shape):
        raise ValueError(
            f"{name} has shape {shape_text(tensor.shape)}; it must have shape {shape_text(shape)}"
        )


def check_same_device(first_name: str, first: Tensor, **others: Tensor | None) -> None:
    for name, other in others.items():
        if other is not None and other.device != first.device:
            raise ValueError(
                f"{name} is on {other.device} but {first_name} is on {first.device}; they must be on one "
                "device"
            )
