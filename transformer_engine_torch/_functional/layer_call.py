"""Shared by the functions that do not run as plans: the loss, and the collective linear layers."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base.formats import Cast
from .._ops.registry import apply_function

Casts = tuple[Cast, ...]


class Call(NamedTuple):
    wanted: tuple[bool, ...]  # Whether each operand gets a gradient.
    setup: Any  # What else the function's check has worked out.


def gradient_types(*operands: Tensor | None) -> list[torch.dtype | None]:
    """Unlike `ctx.needs_input_grad`, this knows about `no_grad`."""
    enabled = torch.is_grad_enabled()
    return [x.dtype if enabled and x is not None and x.requires_grad else None for x in operands]


def run_layer(function: Any, call: Call, *arguments: Any) -> Any:
    """`function.apply(call, *arguments)`. Its `forward` must leave `ctx` alone if no gradient is wanted."""
    return apply_function(function, True in call.wanted, call, *arguments)
