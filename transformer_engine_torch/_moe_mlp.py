"""A mixture-of-experts MLP with static shapes and no host synchronisation.

The gather into expert order, the activation and the router weight all happen inside quantize. Weighting
before the down projection means that backward does not need the experts' outputs.
"""

import operator
from typing import Any

import torch
from torch import Tensor

from ._checks import FLOATS, INDICES, check_same_device, check_shape, check_tensor, shape_text
from ._gated_mlp import MlpCall, activation_code, tensors_of
from ._group_plan import Groups, plan_groups
from ._layer_checks import check_input_width, output_dtype
from ._products import (
    distinct,
    forward_product,
    input_gradient,
    refuse_double_backward,
    take_saved,
    wanted_gradients,
    weight_gradient,
)
from ._quantize_ops import Gate, operand_of, quantize_fused
from ._recipes import GROUPED_DEFAULT, resolve_stateless
from ._routing_ops import gather_probs, route_top_k, scatter_probs, sum_rows
from .recipe import Recipe


class _MoeMlp(torch.autograd.Function):
    """Saves x itself rather than its K gathered copies, the gate and up outputs, and Q(hidden^T)."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        probs: Tensor,
        gate_up_weight: Tensor,
        down_weight: Tensor,
        top_k_index: Tensor,
        call: MlpCall,
    ) -> Tensor:
        recipe, activation, dtype, (_, _, wants_gate_up, wants_down) = call
        row_id_map, counts, row_token = route_top_k(top_k_index, gate_up_weight.shape[0])
        groups = plan_groups(counts, row_token.shape[0])
        row_weight = scatter_probs(probs, row_id_map, row_token.shape[0])
        gathered = quantize_fused(x, recipe._input, True, False, groups=groups, gather=row_token).rows
        gate_up, gate_up_amax = forward_product(gathered, gate_up_weight, recipe, dtype, None, groups)
        del gathered
        gate, up = gate_up.tensor_split(2, dim=1)
        gating = Gate(up, activation, None, row_weight)
        hidden = quantize_fused(gate, recipe._input, True, wants_down, groups=groups, gate=gating)
        outputs, down_amax = forward_product(hidden.rows, down_weight, recipe, dtype, None, groups)
        ctx.save_for_backward(
            x if wants_gate_up else None,
            gate_up if any(call.wanted[:3]) else None,
            *tensors_of(hidden.columns),
            *(gate_up_weight, gate_up_amax, down_weight, down_amax),
            *(row_id_map, row_token, row_weight, groups.plan),
        )
        ctx.call, ctx.dtypes = call, (x.dtype, probs.dtype)
        return sum_rows(outputs, row_id_map)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        x, gate_up, hidden_t, hidden_t_scale, *rest = take_saved(ctx)
        gate_up_weight, gate_up_amax, down_weight, down_amax, row_id_map, row_token, row_weight, plan = rest
        recipe, activation, dtype, (wants_x, wants_probs, wants_gate_up, wants_down) = ctx.call
        groups = Groups(plan, gate_up_weight.shape[0])
        dx = d_probs = d_gate_up = d_down = None
        # Each `del` lowers the peak: these tensors have a row for every token and chosen expert.
        dy_rows, dy_t, _, _ = quantize_fused(
            dy, recipe._gradient, gate_up is not None, wants_down, groups=groups, gather=row_token
        )
        if wants_down:
            d_down = weight_gradient(
                dy_t, operand_of(hidden_t, hidden_t_scale, recipe._input), down_weight.dtype, groups
            )
        if gate_up is None:
            return None, None, None, d_down, None, None
        del dy_t, hidden_t
        d_hidden = input_gradient(dy_rows, down_weight, down_amax, recipe, dtype, groups)
        del dy_rows
        gate, up = gate_up.tensor_split(2, dim=1)
        gating = Gate(up, activation, d_hidden, row_weight, True)
        inner, inner_t, _, d_row_weight = quantize_fused(
            gate, recipe._gradient, wants_x or not wants_gate_up, wants_gate_up, groups=groups, gate=gating
        )
        del gating, d_hidden, gate, up, gate_up
        if wants_probs:
            d_probs = gather_probs(d_row_weight, row_id_map, ctx.dtypes[1])
        if wants_x:
            dx = sum_rows(
                input_gradient(inner, gate_up_weight, gate_up_amax, recipe, ctx.dtypes[0], groups), row_id_map
            )
        del inner
        if wants_gate_up:
            x_t = quantize_fused(
                x, recipe._input, False, True, groups=groups, gather=row_token, after=dy
            ).columns
            d_gate_up = weight_gradient(inner_t, x_t, gate_up_weight.dtype, groups)
        return dx, d_probs, d_gate_up, d_down, None, None


def _check_operands(
    x: Tensor, index: Tensor, probs: Tensor, gate_up_weight: Tensor, down_weight: Tensor
) -> None:
    check_tensor("x", x, FLOATS, axes=2)
    check_tensor("top_k_index", index, INDICES, axes=2)
    check_tensor("top_k_weights", probs, FLOATS, axes=2)
    check_tensor("gate_up_weight", gate_up_weight, FLOATS, axes=3)
    check_tensor("down_weight", down_weight, FLOATS, axes=3)
    check_shape("top_k_index", index, (x.shape[0], index.shape[1]))
    check_shape("top_k_weights", probs, index.shape)
    check_input_width(x, "gate_up_weight", gate_up_weight)
    experts, both, width = gate_up_weight.shape
    if both % 2:
        raise ValueError(
            f"gate_up_weight has shape {shape_text(gate_up_weight.shape)}; axis 1 must be even, gate then up"
        )
    check_shape("down_weight", down_weight, (experts, width, both // 2))
    check_same_device(
        "x", x, top_k_index=index, top_k_weights=probs, gate_up_weight=gate_up_weight, down_weight=down_weight
    )


def moe_mlp(
    x: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    gate_up_weight: Tensor,
    down_weight: Tensor,
    *,
    activation: str = "silu",
    recipe: Recipe | None = None,
) -> Tensor:
    """The weighted sum of each token's experts, each a gated MLP. The default recipe is block scaling.

    `x` is [T, H]; `top_k_index` and `top_k_weights` [T, K]; `gate_up_weight` [E, 2I, H], gate first;
    `down_weight` [E, H, I]. An id outside [0, E) adds nothing and gets zero gradient.
    """
    recipe = resolve_stateless(recipe, GROUPED_DEFAULT, "te.moe_mlp")
    code = activation_code(activation)
    _check_operands(x, top_k_index, top_k_weights, gate_up_weight, down_weight)
    dtype = output_dtype(x, gate_up_weight=gate_up_weight, down_weight=down_weight)
    operands = distinct(x, top_k_weights, gate_up_weight, down_weight)
    operator.index(gate_up_weight.shape[0])  # Dynamo cannot specialise a size inside an autograd function.
    return _MoeMlp.apply(*operands, top_k_index, MlpCall(recipe, code, dtype, wanted_gradients(*operands)))
