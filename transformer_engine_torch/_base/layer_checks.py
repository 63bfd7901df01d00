"""Checks of a layer's operands against one another, and the dtype of its output."""

import torch
from torch import Tensor

from .checks import FLOATS, check_same_device, check_shape, check_tensor, shape_text


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    device = "cuda" if x.is_cuda else "cpu"
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def output_dtype(x: Tensor, **parameters: Tensor | None) -> torch.dtype:
    """The dtype that torch would return: autocast's, or else the one that all operands must share."""
    dtype = autocast_dtype(x)
    if dtype is not None:
        return dtype
    for name, parameter in parameters.items():
        if parameter is not None and parameter.dtype != x.dtype:
            raise TypeError(
                f"{name} is {parameter.dtype} but the input is {x.dtype}; outside autocast they must match"
            )
    return x.dtype


def check_input_width(x: Tensor, weight_name: str, weight: Tensor) -> None:
    if len(x.shape) == 0 or x.shape[-1] != weight.shape[-1]:
        raise ValueError(
            f"x has shape {shape_text(x.shape)} and {weight_name} {shape_text(weight.shape)}; their last "
            "axes must be equal"
        )


def check_layer(x: Tensor, weight: Tensor, bias: Tensor | None, weight_axes: int) -> torch.dtype:
    """Checks a layer's operands, and returns the dtype of its output."""
    check_tensor("x", x, FLOATS)
    check_tensor("weight", weight, FLOATS, weight_axes)
    check_input_width(x, "weight", weight)
    if bias is not None:
        check_tensor("bias", bias, FLOATS)
        check_shape("bias", bias, weight.shape[:-1])
    check_same_device("x", x, weight=weight, bias=bias)
    return output_dtype(x, weight=weight, bias=bias)
