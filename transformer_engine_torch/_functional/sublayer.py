"""Half of a transformer block as one autograd node: a norm, projections or an MLP, and a residual."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base.checks import FLOATS, check_same_device, check_shape, check_tensor
from .._base.layer_checks import check_input_width, output_dtype
from .._base.torch_internals import take_saved
from .._ops import layers as ops
from .layer_call import (
    Call,
    Casts,
    Recording,
    activation_code,
    checked_call,
    gradient_types,
    is_column_major,
    new_call,
    refuse_double_backward,
    run_layer,
)
from .norm import Norm, check_affine, check_residual

_RESIDUAL = ops.MAX_OPERANDS  # Its place in `Call.wanted`. The core has no part in its gradient.


class Down(NamedTuple):
    """The second half of an MLP."""

    kind: int
    activation: str
    weight: Tensor
    bias: Tensor | None
    history: Tensor | None = None


NO_DOWN: Any = (ops.PROJECTIONS, "silu", None, None, None)


class _Setting(NamedTuple):
    casts: Casts
    recording: Recording
    kind: int
    activation: str
    norm: int
    parts: int  # How many weights the first product has.
    first_index: int | None  # Of the first weight in the caller's list, for errors; None if it is alone.
    widths: tuple[int, ...] | None
    adds_x: bool
    passes_x: bool
    keeps_x: bool


class _Plan(NamedTuple):
    rows: list[int]  # Of each weight.
    widths: list[int]  # Of each output.
    splits: bool
    runs: list[tuple[int, int]]
    wanted_biases: list[bool]
    saves_x: bool
    adds_x: bool
    passes_x: bool


def _split_gradients(plan: _Plan, results: Sequence[Any]) -> list[Any]:
    """Those of each bias and then of each weight, as separate tensors that share the joint ones' memory."""
    biases, weights = [None] * ops.MAX_PARTS, list(results[ops.WEIGHTS :])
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
    ) -> tuple[Tensor, ...]:
        plan, weights = call.plan, (weight0, weight1, weight2)
        others = history, down_history, epsilon, offset, call.options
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
        )
        if True in call.wanted[:_RESIDUAL]:
            ctx.save_for_backward(x if plan.saves_x else None, gain, shift, down, *weights, *buffers)
        if True in call.wanted:
            ctx.call, ctx.others = call, others
        outputs = y.unsafe_split_with_sizes(plan.widths, -1) if plan.splits else (y,)
        if not plan.passes_x:
            return tuple(outputs)
        ctx.set_materialize_grads(False)  # Often nothing uses the x that is passed on.
        ctx.made = y.dtype, y.device, y.shape[:-1]
        return *outputs, x

    @staticmethod
    def backward(ctx: Any, *dys: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        wanted, plan, others = ctx.call.wanted, ctx.call.plan, ctx.others
        results: Sequence[Any] = [None] * ops.MAX_OPERANDS
        if plan.passes_x:
            dys = _materialized(dys, plan.widths, *ctx.made)
        if True in wanted[:_RESIDUAL]:
            carried = dys[-1] if plan.passes_x or (plan.adds_x and wanted[ops.X]) else None
            parts = (*(dys[:-1] if plan.passes_x else dys), None, None)[: ops.MAX_PARTS]
            saved, spends = take_saved(ctx)
            backward = ops.SUBLAYER_BACKWARDS[(others[0] is not None) + (others[1] is not None)]
            results = backward(*parts, carried, *saved, spends, *others)
        d_residual = dys[0] if wanted[_RESIDUAL] else None
        return (
            None,
            *results[: ops.BIASES],
            *_split_gradients(plan, results),
            d_residual,
            None,
            None,
            None,
            None,
        )


def _names(setting: _Setting, index: int) -> tuple[str, str]:
    """Of a weight and its bias, as the caller knows them."""
    if setting.kind != ops.PROJECTIONS:
        role = "gate" if setting.parts == 2 and index == 0 else "up"
        return f"{role}_weight", f"{role}_bias"
    if setting.first_index is None:
        return "weight", "bias"
    return f"weights[{setting.first_index + index}]", f"biases[{setting.first_index + index}]"


def _check_product(names: tuple[str, str], weight: Any, bias: Tensor | None) -> dict[str, Any]:
    check_tensor(names[0], weight, FLOATS, axes=2)
    if bias is not None:
        check_tensor(names[1], bias, FLOATS)
        check_shape(names[1], bias, weight.shape[:1])
    return {names[0]: weight, names[1]: bias}


def _check_parameters(
    setting: _Setting, x: Tensor, weights: Sequence[Any], biases: Sequence[Any], down: Any, down_bias: Any
) -> torch.dtype:
    """Returns the dtype of the products."""
    parameters: dict[str, Any] = {}
    for index in range(setting.parts):
        parameters.update(_check_product(_names(setting, index), weights[index], biases[index]))
        check_input_width(x, _names(setting, index)[0], weights[index])
    if setting.kind != ops.PROJECTIONS:
        parameters.update(_check_product(("down_weight", "down_bias"), down, down_bias))
        check_shape("up_weight", weights[setting.parts - 1], weights[0].shape)
        joined = setting.kind == ops.GATED_MLP and setting.parts == 1
        check_shape("down_weight", down, (down.shape[0], weights[0].shape[0] // (2 if joined else 1)))
    check_same_device("x", x, **parameters)
    return output_dtype(x, **parameters)


def _joint_type(dtypes: list[torch.dtype | None]) -> torch.dtype | None:
    wanted = [each for each in dtypes if each is not None]
    return None if not wanted else wanted[0] if all(each == wanted[0] for each in wanted) else torch.float32


def _check(
    fields: tuple[Any, ...], x: Tensor, gain: Any, shift: Any, down: Any, down_bias: Any, *others: Any
) -> Call:
    setting, biases, weights, residual = _Setting(*fields), others[:3], others[3:6], others[6]
    check_tensor("x", x, FLOATS)
    dtype = _check_parameters(setting, x, weights, biases, down, down_bias)
    check_affine("norm", "x", x, gain, shift)
    rows = [each.shape[0] for each in weights[: setting.parts]]
    widths = list(setting.widths or rows) if down is None else [down.shape[0]]
    sum_dtype = check_residual(x, x if setting.adds_x else residual, sum(widths), dtype)
    of_biases = gradient_types(*biases)
    gradients = [
        *gradient_types(x, gain, shift, down, down_bias),
        _joint_type(of_biases),
        *gradient_types(*weights, residual),
    ]
    options = ops.Options(
        setting.kind,
        dtype,
        gradients,
        sum_dtype,
        activation=activation_code(setting.activation),
        norm=setting.norm,
        column_major=setting.parts == 1 and is_column_major(weights[0]),
        down_column_major=down is not None and is_column_major(down),
        keeps_x=setting.keeps_x,
    )
    # A compiler tracks aliases itself, and fuses the residual's sum.
    eager = not torch.compiler.is_compiling()
    for_norm = setting.norm > 0 and any(each is not None for each in gradients[: ops.DOWN])
    runs = ops.weight_runs(gradients[ops.WEIGHTS : _RESIDUAL])
    plan = _Plan(
        rows,
        widths,
        splits=eager and len(widths) > 1,
        runs=runs,
        wanted_biases=[each is not None for each in of_biases],
        saves_x=for_norm or (setting.keeps_x and len(runs) > 0),
        adds_x=setting.adds_x,
        passes_x=eager and setting.passes_x and gradients[ops.X] is not None,
    )
    return new_call(options, setting.casts, setting.recording, plan)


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
) -> tuple[Tensor, ...]:
    """The outputs: an MLP's, or one for each weight, or for each of `widths`. Then, if it `passes_x`, x.

    A gated MLP's gate and up may be one weight. `DelayedScaling` needs a history for each product.
    `keeps_x` saves x in place of its FP8 copy, for a caller that knows it to be saved already.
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
    )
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
    call = checked_call(_check, setting, *tensors)
    outputs, plan = run_layer(_Sublayer, call, *tensors, history, down_history, norm[3], norm[4]), call.plan
    if len(plan.widths) > 1 and not plan.splits:
        outputs = tuple(outputs[0].unsafe_split_with_sizes(plan.widths, -1))
    return (*outputs, x) if passes_x and not plan.passes_x else outputs
