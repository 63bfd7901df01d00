"""Half of a transformer block as one autograd node: a norm, projections or an MLP, and a residual."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base.pipelines import SUMMING_SCHEDULES
from .._base.torch_internals import take_saved
from .._base.transforms import refuse_double_backward
from .._ops import layers as ops
from .adapters import Adapter, adapter_gradients, adapter_operands
from .layer_call import Call, checked_call, histories_for_pass, run_layer
from .norm import Norm
from .sublayer_plan import Plan, plan_sublayer

_RESIDUAL = ops.MAX_OPERANDS  # Its place in `Call.wanted`. The core has no part in its gradient.


class Down(NamedTuple):
    """The second half of an MLP."""

    kind: int
    activation: str
    weight: Tensor
    bias: Tensor | None
    history: Tensor | None = None


NO_DOWN: Any = (ops.PROJECTIONS, "silu", None, None, None)


def _split_gradients(plan: Plan, results: Sequence[Any]) -> list[Any]:
    """Those of each bias and then of each weight, as separate tensors that share the joint ones' memory."""
    biases, weights = [None] * ops.MAX_PARTS, list(results[ops.WEIGHTS : ops.ADAPTERS_A])
    if results[ops.BIASES] is not None:
        each = results[ops.BIASES].unsafe_split_with_sizes(plan.rows)
        biases = [each[i] if wanted else None for i, wanted in enumerate(plan.wanted_biases)]
    for begin, end in plan.runs:
        if end - begin > 1:
            weights[begin:end] = weights[begin].unsafe_split_with_sizes(plan.rows[begin:end])
    return biases + weights


def _materialized(
    dys: tuple[Any, ...], widths: list[int], dtype: torch.dtype, device: torch.device, leading: torch.Size
) -> tuple[Any, ...]:
    """With zeros for each unused output but the last."""
    filled = list(dys)
    for index, width in enumerate(widths):
        if filled[index] is None:
            filled[index] = torch.zeros(*leading, width, dtype=dtype, device=device)
    return tuple(filled)


def _unwrapped(weights: list[Any], in_fp8: list[int]) -> tuple[list[Any], list[Any]]:
    """What the core gets in each slot, and its scale."""
    scales: list[Any] = [None] * ops.SLOTS
    for slot in in_fp8:
        weights[slot], scales[slot] = weights[slot].codes, weights[slot].scale
    return weights, scales


class _Sublayer(torch.autograd.Function):
    """A gradient that reaches x along a residual path is added inside this node's backward.

    That is so if the residual is x itself, and for a later residual if it is the x that this node passes on.
    """

    @staticmethod
    def forward(
        ctx: Any,
        call: Call,
        x: Tensor,
        gain: Any,
        shift: Any,
        down: Any,
        down_bias: Any,
        bias0: Any,
        bias1: Any,
        bias2: Any,
        weight0: Tensor,
        weight1: Any,
        weight2: Any,
        residual: Any,
        history: Any,
        down_history: Any,
        epsilon: float,
        offset: float,
        factors: Sequence[float],
        *adapters: Any,
    ) -> tuple[Tensor, ...]:
        plan, weights, extras = call.plan, [weight0, weight1, weight2], []
        if plan.in_fp8 or adapters:
            (*weights, down), scales = _unwrapped([*weights, down], plan.in_fp8)
            extras = [*scales, *adapters]
        others = history, down_history, epsilon, offset
        y, *buffers = ops.sublayer_forward(
            x,
            gain,
            shift,
            down,
            down_bias,
            bias0,
            bias1,
            bias2,
            *weights,
            x if plan.adds_x else residual,
            *others,
            extras or None,
            factors,
            call.options,
        )
        if True in call.wanted[:_RESIDUAL]:
            ctx.save_for_backward(*extras, x if plan.saves_x else None, gain, shift, down, *weights, *buffers)
        if True in call.wanted:
            ctx.call, ctx.others, ctx.factors, ctx.extras = call, others, factors, len(extras)
        outputs = y.unsafe_split_with_sizes(plan.widths, -1) if plan.splits else (y,)
        if not plan.passes_x:
            return tuple(outputs)
        ctx.set_materialize_grads(False)  # Often nothing uses the x that is passed on.
        ctx.made = y.dtype, y.device, y.shape[:-1]
        return *outputs, x

    @staticmethod
    def backward(ctx: Any, *dys: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        (options, wanted, plan), others, count = ctx.call, ctx.others, ctx.extras
        results: Sequence[Any] = [None] * ops.MAX_OPERANDS
        if plan.passes_x:
            dys = _materialized(dys, plan.widths, *ctx.made)
        if True in wanted[:_RESIDUAL]:
            carried = dys[-1] if plan.passes_x or (plan.adds_x and wanted[ops.X]) else None
            parts = (*(dys[:-1] if plan.passes_x else dys), None, None)[: ops.MAX_PARTS]
            saved, spends = take_saved(ctx)
            if others[0] is not None:
                others = *histories_for_pass(ctx, *others[:2]), *others[2:]
            backward = ops.SUBLAYER_BACKWARDS[(others[0] is not None) + (others[1] is not None)]
            results = backward(
                *parts, carried, *saved[count:], spends, *others, saved[:count] or None, ctx.factors, options
            )
        d_residual = dys[0] if wanted[_RESIDUAL] else None
        return (
            None,
            *results[: ops.BIASES],
            *_split_gradients(plan, results),
            d_residual,
            *(None,) * 5,
            *(adapter_gradients(plan.adapters, results) if plan.adapters else ()),
        )


def run_sublayer(
    recipe: Any,
    x: Tensor,
    norm: Norm,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    residual: Tensor | None = None,
    down: Down = NO_DOWN,
    history: Tensor | None = None,
    first_index: int | None = None,
    widths: tuple[int, ...] | None = None,
    passes_x: bool = False,
    keeps_x: bool = False,
    adapters: Sequence[Adapter | None] = (),
) -> tuple[Tensor, ...]:
    """The outputs: an MLP's, or one for each weight, or for each of `widths`. Then, if it `passes_x`, x.

    A gated MLP's gate and up may be one weight. `DelayedScaling` needs a history for each product.
    `keeps_x` saves x in place of its FP8 copy, for a caller that knows it to be saved already.
    `adapters`, if there are any, has an entry for each of three weights, and then for the down projection.
    """
    kind, activation, down_weight, down_bias, down_history = down
    recording = None if history is None else (recipe.margin, recipe.amax_compute_algo == "most_recent")
    adds_x, padding = residual is x, (None,) * (ops.MAX_PARTS - len(weights))
    setting = (
        recipe._casts,
        recording,
        kind,
        activation,
        norm[2],
        len(weights),
        first_index,
        widths,
        adds_x,
        passes_x,
        keeps_x,
        hasattr(*SUMMING_SCHEDULES),
    )
    matrices, factors = adapter_operands(x, adapters) if adapters else ((), ())
    tensors = (
        x,
        norm[0],
        norm[1],
        down_weight,
        down_bias,
        *biases,
        *padding,
        *weights,
        *padding,
        None if adds_x else residual,
    )
    call = checked_call(plan_sublayer, setting, *tensors, *matrices)
    outputs = run_layer(
        _Sublayer, call, *tensors, history, down_history, norm[3], norm[4], factors, *matrices
    )
    plan = call.plan
    if len(plan.widths) > 1 and not plan.splits:
        outputs = tuple(outputs[0].unsafe_split_with_sizes(plan.widths, -1))
    return (*outputs, x) if passes_x and not plan.passes_x else outputs
