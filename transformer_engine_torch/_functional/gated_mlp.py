"""A gated MLP whose activation lives inside quantize, so that it is never stored in high precision."""

from typing import Any

import torch
from torch import Tensor

from .._base.checks import FLOATS, check_same_device, check_shape, check_tensor
from .._base.layer_checks import check_input_width, output_dtype
from .._base.torch_internals import take_saved
from .._ops import layers as ops
from ..recipe import Recipe
from .layer_call import (
    Call,
    activation_code,
    checked_call,
    gradient_types,
    is_small,
    refuse_double_backward,
    run_layer,
)
from .recipes import DENSE_DEFAULT, resolve_stateless


class _GatedMlp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
        y, *buffers = ops.mlp_forward(x, gate, up, down, call.options)
        if True in call.wanted:
            ctx.save_for_backward(gate, up, down, *buffers)
            ctx.options = call.options
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        saved, spends = take_saved(ctx)
        return None, *ops.mlp_backward(dy, *saved, spends, ctx.options)


def _check(activation: str, x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> ops.Options:
    weights = {"gate_weight": gate, "up_weight": up, "down_weight": down}
    check_tensor("x", x, FLOATS)
    for name, weight in weights.items():
        check_tensor(name, weight, FLOATS, axes=2)
    check_input_width(x, "gate_weight", gate)
    check_shape("up_weight", up, gate.shape)
    check_shape("down_weight", down, (down.shape[0], gate.shape[0]))
    check_same_device("x", x, **weights)
    code, dtype = activation_code(activation), output_dtype(x, **weights)
    return ops.Options(ops.GATED_MLP, dtype, gradient_types(x, gate, up, down), is_small(gate), code)


def gated_mlp(
    x: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    down_weight: Tensor,
    *,
    activation: str = "silu",
    recipe: Recipe | None = None,
) -> Tensor:
    """`down(act(gate(x)) * up(x))` in FP8; `activation` is `"silu"` or `"gelu_tanh"`."""
    recipe = resolve_stateless(recipe, DENSE_DEFAULT, "te.gated_mlp")
    operands = x, gate_weight, up_weight, down_weight
    return run_layer(_GatedMlp, checked_call(_check, recipe, activation, *operands), *operands)
