"""A mixture-of-experts MLP with static shapes and no host synchronisation."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base.checks import FLOATS, INDICES, check_same_device, check_shape, check_tensor, shape_text
from .._base.layer_checks import check_input_width, output_dtype
from .._base.torch_internals import take_saved
from .._base.transforms import refuse_double_backward
from .._ops import layers as ops
from .._weights.scaled import origin_in_product, precast_bits
from ..recipe import Recipe
from .adapters import (
    Adapter,
    Layout,
    adapter_gradient_types,
    adapter_gradients,
    adapter_layout,
    adapter_operands,
    check_adapters,
)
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


class _Plan(NamedTuple):
    in_fp8: list[bool]  # Whether the core takes each weight's codes.
    adapters: Layout
    saves_x: bool


class _MoeMlp(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        call: Call,
        x: Tensor,
        probs: Tensor,
        gate_up: Any,
        down: Any,
        index: Tensor,
        factors: Sequence[float],
        *adapters: Any,
    ) -> Tensor:
        plan, extras = call.plan, []
        if True in plan.in_fp8 or adapters:
            gate_up, gate_up_scale = (gate_up.codes, gate_up.scale) if plan.in_fp8[0] else (gate_up, None)
            down, down_scale = (down.codes, down.scale) if plan.in_fp8[1] else (down, None)
            extras = [*_in_slots(gate_up_scale, down_scale), *adapters]
        y, *buffers = ops.experts_forward(
            x, probs, gate_up, down, index, extras or None, factors, call.options
        )
        if True in call.wanted:
            ctx.save_for_backward(*extras, x if plan.saves_x else None, gate_up, down, *buffers)
            ctx.call, ctx.top_k, ctx.factors, ctx.extras = call, index.shape[1], factors, len(extras)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        (options, _, plan), (saved, spends) = ctx.call, take_saved(ctx)
        extras, (x, gate_up, down, *buffers) = saved[: ctx.extras], saved[ctx.extras :]
        results = ops.experts_backward(
            dy, x, gate_up, down, ctx.top_k, *buffers, spends, extras or None, ctx.factors, options
        )
        of_adapters = adapter_gradients(plan.adapters, results) if plan.adapters else ()
        return None, *results[: ops.DOWN + 1], None, None, *of_adapters


def _in_slots(of_gate_up: Any, of_down: Any) -> list[Any]:
    return [of_gate_up, *[None] * (ops.SLOTS - 2), of_down]


def _check(
    setting: tuple[Casts, str],
    x: Tensor,
    probs: Tensor,
    gate_up_weight: Tensor,
    down_weight: Tensor,
    index: Tensor,
    *adapters: Any,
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
    ranks = check_adapters(x, _in_slots(gate_up_weight, down_weight), adapters)
    own, of_adapters = gradient_types(x, probs, gate_up_weight, down_weight), adapter_gradient_types(adapters)
    gradients = [*own, *[None] * (ops.ADAPTERS_A - len(own)), *of_adapters]
    origins = [origin_in_product([each], casts) for each in (gate_up_weight, down_weight)]
    again, precast = measures_again(down_weight, casts), precast_bits(*origins)
    options = ops.Options(
        ops.EXPERTS, dtype, gradients, None, again, code, precast=precast, ranks=ops.packed_ranks(ranks)
    )
    saves_x = own[2] is not None or (ranks[0] > 0 and of_adapters[0] is not None)
    plan = _Plan([origin is not None for origin in origins], adapter_layout(adapters), saves_x)
    return new_call(options, casts, plan=plan)


def run_moe(
    recipe: Recipe,
    activation: str,
    x: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    weights: Sequence[Tensor],
    adapters: Sequence[Adapter | None] = (),
) -> Tensor:
    """`weights` and any `adapters`, which have no dropout, are those of gate and up, and then of down."""
    if isinstance(top_k_weights, Tensor) and top_k_weights.dtype == torch.float64:
        top_k_weights = top_k_weights.float()
    matrices, factors = adapter_operands(x, _in_slots(*adapters)) if adapters else ((), ())
    tensors = x, top_k_weights, *weights, top_k_index
    call = checked_call(_check, (recipe._casts, activation), *tensors, *matrices)
    return run_layer(_MoeMlp, call, *tensors, factors, *matrices)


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
    return run_moe(recipe, activation, x, top_k_index, top_k_weights, (gate_up_weight, down_weight))
