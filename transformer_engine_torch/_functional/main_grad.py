"""Accumulating weight gradients straight into `weight.main_grad`, by Megatron's convention.

A trainer that hooks the weight's gradient gives it the attribute `grad_added_to_main_grad`. That is then set,
and a placeholder gradient makes the hook fire; it is zero if the weight has `zero_out_wgrad`. Otherwise
`.grad` stays None.

An eager pass that would not write `.grad`, as `torch.autograd.grad` does not, leaves `main_grad` alone too.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base.checks import FLOATS, check_same_device, check_shape, check_tensor
from .._base.torch_internals import will_accumulate


class Accumulator(NamedTuple):
    main_grad: Tensor
    node: Any  # That of the weight. None in compiled code, which cannot ask what a pass is for.

    def target(self) -> Tensor | None:
        """In backward: where this pass adds the weight's gradient, if anywhere."""
        return self.main_grad if self.node is None or will_accumulate(self.node) else None


class _Placeholder(torch.autograd.Function):
    """Passes the weight on, and hands it a gradient that its trainer will discard."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, zeroes: bool) -> Tensor:
        """Under torch 2.10, a compiled backward does not see the weight's attributes; hence `zeroes`."""
        ctx.weight, ctx.zeroes = weight, zeroes
        ctx.set_materialize_grads(False)
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor, None]:
        weight = ctx.weight
        if gradient is not None and not torch.compiler.is_compiling():
            return gradient, None
        if not torch.compiler.is_compiling():
            weight.grad_added_to_main_grad = True
        zeroes = ctx.zeroes or getattr(weight, "zero_out_wgrad", False)
        return torch.zeros_like(weight) if zeroes else torch.empty_like(weight), None


def refuse(weight: Tensor) -> None:
    """For a weight that is not a plain tensor."""
    if hasattr(weight, "main_grad"):
        raise ValueError(
            f"weight is a {type(weight).__name__} with a main_grad; fuse_wgrad_accumulation needs a plain "
            "weight"
        )


def prepare(weight: Any) -> tuple[Tensor, Accumulator | None]:
    """For a call that gives `weight` a gradient: the weight to multiply by, and its buffer if it has one."""
    main_grad = getattr(weight, "main_grad", None)
    if main_grad is None:
        return weight, None
    check_tensor("weight.main_grad", main_grad, FLOATS)
    check_shape("weight.main_grad", main_grad, weight.shape)
    check_same_device("weight", weight, main_grad=main_grad)
    node = None if torch.compiler.is_compiling() else torch.autograd.graph.get_gradient_edge(weight).node
    if not hasattr(weight, "grad_added_to_main_grad"):
        return weight, Accumulator(main_grad, node)
    if torch.compiler.is_compiling():  # A compiled backward cannot set attributes.
        weight.grad_added_to_main_grad = True
    return _Placeholder.apply(weight, getattr(weight, "zero_out_wgrad", False)), Accumulator(main_grad, node)
