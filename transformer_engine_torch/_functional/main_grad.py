"""Accumulating weight gradients straight into `weight.main_grad`, by Megatron's convention.

A trainer that hooks the weight's gradient gives it the attribute `grad_added_to_main_grad`. That is then set,
and a placeholder gradient makes the hook fire; it is zero if the weight has `zero_out_wgrad`. Otherwise
`.grad` stays None.

Megatron-FSDP has no buffer until backward, when the weight's `get_main_grad()` gives it. With
`overwrite_main_grad`, what the buffer held before the pass is discarded.

An eager pass that would not write `.grad`, as `torch.autograd.grad` does not, leaves `main_grad` alone too.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base.checks import FLOATS, check_same_device, check_shape, check_tensor
from .._base.torch_internals import will_accumulate

_IS_WRITTEN = "te_main_grad_is_written"


def is_decided_late(weight: Tensor) -> bool:
    """Whether backward has to run Python to make the buffer ready, which compiled code cannot."""
    return hasattr(weight, "get_main_grad") or getattr(weight, "overwrite_main_grad", False)


def _checked(name: str, main_grad: Any, weight: Tensor) -> Tensor:
    check_tensor(name, main_grad, FLOATS)
    check_shape(name, main_grad, weight.shape)
    check_same_device("weight", weight, main_grad=main_grad)
    return main_grad


def _is_first_write(node: Any) -> bool:
    """Among a pass's uses of one weight. The weight's node runs after the last of them."""
    notes = node.metadata
    if _IS_WRITTEN not in notes:
        node.register_prehook(lambda gradients: notes.update({_IS_WRITTEN: False}))
    is_first, notes[_IS_WRITTEN] = not notes.get(_IS_WRITTEN), True
    return is_first


class Accumulator(NamedTuple):
    weight: Any
    main_grad: Any  # None if the weight gives it in backward.
    node: Any  # That of the weight. None in compiled code, which cannot ask what a pass is for.

    def target(self) -> Tensor | None:
        """In backward: where this pass adds the weight's gradient, if anywhere."""
        weight, main_grad, node = self.weight, self.main_grad, self.node
        if node is None:
            return main_grad
        if not will_accumulate(node):
            return None
        if main_grad is None:
            main_grad = weight.main_grad = _checked("weight.get_main_grad()", weight.get_main_grad(), weight)
        if getattr(weight, "overwrite_main_grad", False) and _is_first_write(node):
            main_grad.zero_()
        return main_grad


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
    if hasattr(weight, "main_grad") or hasattr(weight, "get_main_grad"):
        raise ValueError(
            f"weight is a {type(weight).__name__} with a main_grad; fuse_wgrad_accumulation needs a plain "
            "weight"
        )


def prepare(weight: Any) -> tuple[Tensor, Accumulator | None]:
    """For a call that gives `weight` a gradient: the weight to multiply by, and its buffer if it has one."""
    if hasattr(weight, "get_main_grad"):
        main_grad = None  # One beside that is from an earlier pass, and may be freed.
    elif getattr(weight, "main_grad", None) is None:
        return weight, None
    else:
        main_grad = _checked("weight.main_grad", weight.main_grad, weight)
    node = None if torch.compiler.is_compiling() else torch.autograd.graph.get_gradient_edge(weight).node
    accumulator = Accumulator(weight if node else None, main_grad, node)
    if not hasattr(weight, "grad_added_to_main_grad"):
        return weight, accumulator
    if torch.compiler.is_compiling():  # A compiled backward cannot set attributes.
        weight.grad_added_to_main_grad = True
    return _Placeholder.apply(weight, getattr(weight, "zero_out_wgrad", False)), accumulator
