"""A mixture-of-experts MLP with static shapes and no host synchronisation."""

from typing import Any

import torch
from torch import Tensor

from .._base.checks import FLOATS, INDICES, check_same_device, check_shape, check_tensor, shape_text
from .._base.layer_checks import check_input_width, output_dtype
from .._base.torch_internals import take_saved
from .._base.transforms import refuse_double_backward
from .._ops import layers as ops
from .._weights.scaled import origin_in_product, precast_bits
from ..recipe import Recipe
from .layer_call import (
    Call,
    Casts,
    activation_code,
    check_grouping,
    checked_call,
    gradient_types,
    measures_again,
    new_call,
    run_layer,
)
from .recipes import GROUPED_DEFAULT, resolve_stateless


class _MoeMlp(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, call: Call, x: Tensor, probs: Tensor, gate_up: Any, down: Any, index: Tensor
    ) -> Tensor:
        gate_up, gate_up_scale = (gate_up.codes, gate_up.scale) if call.plan[0] else (gate_up, None)
        down, down_scale = (down.codes, down.scale) if call.plan[1] else (down, None)
        weights = gate_up, down, gate_up_scale, down_scale
        y, *buffers = ops.experts_forward(x, probs, *weights, index, call.options)
        if True in call.wanted:
            ctx.save_for_backward(x if call.wanted[2] else None, *weights, *buffers)
            ctx.top_k, ctx.options = index.shape[1], call.options
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        saved, spends = take_saved(ctx)
        gradients = ops.experts_backward(dy, *saved[:5], ctx.top_k, *saved[5:], spends, ctx.options)
        return None, *gradients, None


def _check(
    setting: tuple[Casts, str],
    x: Tensor,
    probs: Tensor,
    gate_up_weight: Tensor,
    down_weight: Tensor,
    index: Tensor,
) -> Call:
    casts, code = setting[0], activation_code(setting[1])
    check_grouping(casts)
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
    dtype = output_dtype(x, gate_up_weight=gate_up_weight, down_weight=down_weight)
    gradients = gradient_types(x, probs, gate_up_weight, down_weight)
    origins = [origin_in_product([each], casts) for each in (gate_up_weight, down_weight)]
    again, precast = measures_again(down_weight, casts), precast_bits(*origins)
    options = ops.Options(ops.EXPERTS, dtype, gradients, None, again, code, precast=precast)
    return new_call(options, casts, plan=[each is not None for each in origins])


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
    if isinstance(top_k_weights, Tensor) and top_k_weights.dtype == torch.float64:
        top_k_weights = top_k_weights.float()
    tensors = x, top_k_weights, gate_up_weight, down_weight, top_k_index
    return run_layer(_MoeMlp, checked_call(_check, (recipe._casts, activation), *tensors), *tensors)
