"""A gated MLP whose activation lives inside quantize, so that it is never stored in high precision."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _settings
from ._checks import FLOATS, check_same_device, check_shape, check_tensor
from ._gemm_ops import gemm_into
from ._layer_checks import check_input_width, output_dtype
from ._products import (
    as_rows,
    distinct,
    forward_product,
    input_gradient,
    like_input,
    refuse_double_backward,
    take_saved,
    transposed_weight,
    wanted_gradients,
    weight_gradient,
)
from ._quantize_ops import ACTIVATIONS, Gate, Operand, operand_of, quantize, quantize_fused
from ._recipes import DENSE_DEFAULT, resolve_stateless
from .recipe import Recipe


class MlpCall(NamedTuple):
    recipe: Recipe
    activation: int
    dtype: torch.dtype
    wanted: tuple[bool, ...]  # Gradients, in the order of the function's tensors.


def activation_code(activation: str) -> int:
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation is {activation!r}; it must be one of {ACTIVATIONS}")
    return ACTIVATIONS.index(activation)


def tensors_of(operand: Operand | None) -> tuple[Tensor | None, Tensor | None]:
    return (None, None) if operand is None else (operand.data, operand.scale)


def _half(pair: Operand, index: int) -> Operand:
    assert pair.scale is not None
    return Operand(pair.data[index], pair.scale[index], pair.rows, pair.columns, pair.kind)


class _GatedMlp(torch.autograd.Function):
    """Quantizes as three separate layers would. Saves Q(x^T), the gate and up outputs, and Q(hidden^T)."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gate_weight: Tensor, up_weight: Tensor, down_weight: Tensor, call: MlpCall
    ) -> Tensor:
        recipe, activation, dtype, (wants_x, wants_gate, wants_up, wants_down) = call
        xq = quantize(x, recipe._input, True, wants_gate or wants_up)
        gate, gate_amax = forward_product(xq.rows, gate_weight, recipe, dtype)
        up, up_amax = forward_product(xq.rows, up_weight, recipe, dtype)
        hidden = quantize_fused(gate, recipe._input, True, wants_down, gate=Gate(up, activation))
        y, down_amax = forward_product(hidden.rows, down_weight, recipe, dtype)
        inner = (gate, up) if wants_x or wants_gate or wants_up else (None, None)
        weights = (gate_weight, gate_amax, up_weight, up_amax, down_weight, down_amax)
        ctx.save_for_backward(*tensors_of(xq.columns), *tensors_of(hidden.columns), *inner, *weights)
        ctx.call, ctx.x_dtype = call, x.dtype
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        x_t, x_t_scale, hidden_t, hidden_t_scale, gate, up, *weights = take_saved(ctx)
        gate_weight, gate_amax, up_weight, up_amax, down_weight, down_amax = weights
        recipe, activation, dtype, (wants_x, wants_gate, wants_up, wants_down) = ctx.call
        dx = d_gate = d_up = d_down = None
        dyq = quantize(dy, recipe._gradient, gate is not None, wants_down)
        if wants_down:
            d_down = weight_gradient(
                dyq.columns, operand_of(hidden_t, hidden_t_scale, recipe._input), down_weight.dtype
            )
        if gate is None:
            return None, None, None, d_down, None
        gating = Gate(up, activation, input_gradient(dyq.rows, down_weight, down_amax, recipe, dtype))
        del dyq, hidden_t
        inner = quantize_fused(gate, recipe._gradient, wants_x, wants_gate or wants_up, gate=gating)
        del gating, gate, up
        if wants_x:
            dx = input_gradient(_half(inner.rows, 0), gate_weight, gate_amax, recipe, ctx.x_dtype)
            up_t = transposed_weight(up_weight, up_amax, recipe, inner.rows)
            gemm_into(dx, _half(inner.rows, 1), up_t, _settings.fast_elsewhere, True)
        saved = operand_of(x_t, x_t_scale, recipe._input)
        if wants_gate:
            d_gate = weight_gradient(_half(inner.columns, 0), saved, gate_weight.dtype)
        if wants_up:
            d_up = weight_gradient(_half(inner.columns, 1), saved, up_weight.dtype)
        return dx, d_gate, d_up, d_down, None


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
    weights = {"gate_weight": gate_weight, "up_weight": up_weight, "down_weight": down_weight}
    check_tensor("x", x, FLOATS)
    for name, weight in weights.items():
        check_tensor(name, weight, FLOATS, axes=2)
    check_input_width(x, "gate_weight", gate_weight)
    check_shape("up_weight", up_weight, gate_weight.shape)
    check_shape("down_weight", down_weight, (down_weight.shape[0], gate_weight.shape[0]))
    check_same_device("x", x, **weights)
    wanted = wanted_gradients(x, gate_weight, up_weight, down_weight)
    call = MlpCall(recipe, activation_code(activation), output_dtype(x, **weights), wanted)
    return like_input(_GatedMlp.apply(*distinct(as_rows(x), gate_weight, up_weight, down_weight), call), x)
