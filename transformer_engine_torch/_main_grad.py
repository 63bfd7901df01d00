"""Accumulating weight gradients straight into `weight.main_grad`, by Megatron's convention.

A trainer that hooks the weight's gradient gives it the attribute `grad_added_to_main_grad`. That is then set,
and a placeholder gradient makes the hook fire; it is zero if the weight has `zero_out_wgrad`. Otherwise
`.grad` stays None.
"""

from typing import Any

import torch
from torch import Tensor

from . import _settings
from ._checks import FLOATS, check_same_device, check_shape, check_tensor
from ._gemm_ops import gemm_into
from ._quantize_ops import Operand


class _Placeholder(torch.autograd.Function):
    """Passes the weight on, and hands it a gradient that its trainer will discard."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> Tensor:
        ctx.weight = weight
        ctx.set_materialize_grads(False)
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Tensor:
        weight = ctx.weight
        if not torch.compiler.is_compiling():
            weight.grad_added_to_main_grad = True
        return (
            torch.zeros_like(weight) if getattr(weight, "zero_out_wgrad", False) else torch.empty_like(weight)
        )


def takes_gradient(weight: Tensor) -> bool:
    """Whether `weight` has a buffer, and this call will give it a gradient."""
    return getattr(weight, "main_grad", None) is not None and weight.requires_grad and torch.is_grad_enabled()


def prepare(weight: Any) -> tuple[Tensor, Tensor]:
    """The weight to multiply by, and its buffer, where `takes_gradient` holds."""
    main_grad = weight.main_grad
    check_tensor("weight.main_grad", main_grad, FLOATS)
    check_shape("weight.main_grad", main_grad, weight.shape)
    check_same_device("weight", weight, main_grad=main_grad)
    if not hasattr(weight, "grad_added_to_main_grad"):
        return weight, main_grad
    if torch.compiler.is_compiling():  # A compiled backward cannot set attributes.
        weight.grad_added_to_main_grad = True
    return _Placeholder.apply(weight), main_grad


def accumulate(main_grad: Tensor, dy_t: Operand, x_t: Operand) -> None:
    gemm_into(main_grad, dy_t, x_t, _settings.fast_elsewhere, True)
