"""Refusing the transforms that would otherwise lose a derivative without a word.

They are met in two places: at an autograd function, which `apply_eagerly` or `apply_compiled` enters, and at
an operator, which is all that a backward pass or a recorded program runs (`_ops/registry.py`).
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

FUNC = "torch.func or vmap (the functorch transforms grad, vjp, jvp, vmap and all that is built on them)"
FORWARD_MODE = "forward-mode AD (jvp)"
SECOND_DERIVATIVES = "second derivatives (create_graph=True) of this function, which is differentiable once"
JIT_TRACE = "torch.jit.trace of its layers, routing or loss; use torch.export or torch.compile"
REPLAY = "a gradient that torch.jit.trace, torch.export or make_fx did not record"


def unsupported(transform: str) -> NotImplementedError:
    return NotImplementedError(f"transformer_engine_torch does not support {transform}")


def tensors_among(arguments: Iterable[Any]) -> list[Tensor]:
    lists = [value if isinstance(value, (list, tuple)) else [value] for value in arguments]
    return [item for items in lists for item in items if isinstance(item, Tensor)]


def refuse_double_backward(gradient: Tensor | None = None) -> None:
    """Raises under `create_graph=True`. Call it in a backward pass, or register it as a tensor hook."""
    if torch.is_grad_enabled():
        raise unsupported(SECOND_DERIVATIVES)


class WithoutGradient(torch.autograd.Function):
    """`run(*tensors)`, which raises if a gradient comes back to it."""

    @staticmethod
    def forward(ctx: Any, run: Callable[..., Any], *tensors: Tensor) -> Any:
        return run(*tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        raise unsupported(REPLAY)
