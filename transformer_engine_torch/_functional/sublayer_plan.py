"""Checking a sublayer's call, and planning its outputs and gradients. It runs once for like calls."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base.checks import FLOATS, check_same_device, check_shape, check_tensor
from .._base.layer_checks import check_input_width, output_dtype
from .._base.transforms import unsupported
from .._ops import layers as ops
from .._weights.scaled import origin_in_product, precast_bits
from .adapters import Layout, adapter_gradient_types, adapter_layout, check_adapters
from .layer_call import (
    Call,
    Casts,
    Recording,
    activation_code,
    gradient_types,
    is_column_major,
    joint_type,
    new_call,
)
from .norm import check_affine, check_residual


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
    has_one_output: bool


class Plan(NamedTuple):
    rows: list[int]  # Of each weight.
    widths: list[int]  # Of each output.
    splits: bool
    runs: list[tuple[int, int]]
    wanted_biases: list[bool]
    adapters: Layout
    in_fp8: list[int]  # The slots of the weights whose codes the core takes.
    saves_x: bool
    adds_x: bool
    passes_x: bool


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


def _slots_in_fp8(parts: int, first: object, down: object) -> list[int]:
    return [*range(0 if first is None else parts), *([] if down is None else [ops.MAX_PARTS])]


def plan_sublayer(
    fields: tuple[Any, ...], x: Tensor, gain: Any, shift: Any, down: Any, down_bias: Any, *others: Any
) -> Call:
    setting, biases, weights, residual = _Setting(*fields), others[:3], others[3:6], others[6]
    adapters = others[7:]
    check_tensor("x", x, FLOATS)
    dtype = _check_parameters(setting, x, weights, biases, down, down_bias)
    check_affine("norm", "x", x, gain, shift)
    rows = [each.shape[0] for each in weights[: setting.parts]]
    widths = list(setting.widths or rows) if down is None else [down.shape[0]]
    sum_dtype = check_residual(x, x if setting.adds_x else residual, sum(widths), dtype)
    of_biases, ranks = gradient_types(*biases), check_adapters(x, (*weights, down), adapters)
    origins = [origin_in_product(each, setting.casts) for each in (weights[: setting.parts], [down])]
    if torch.jit.is_tracing() and (adapters or origins != [None, None]):
        raise unsupported("torch.jit.trace of a fused layer that has LoRA adapters or weights in FP8")
    gradients = [
        *gradient_types(x, gain, shift, down, down_bias),
        joint_type(of_biases),
        *gradient_types(*weights),
        *adapter_gradient_types(adapters),
        *gradient_types(residual),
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
        precast=precast_bits(*origins),
        ranks=ops.packed_ranks(ranks),
    )
    # A compiler tracks aliases itself, and fuses the residual's sum.
    eager = not (torch.compiler.is_compiling() or setting.has_one_output)
    for_norm = setting.norm > 0 and any(each is not None for each in gradients[: ops.DOWN])
    runs = ops.weight_runs(gradients[ops.WEIGHTS : ops.ADAPTERS_A])
    for_adapters = ranks[0] > 0 and gradients[ops.ADAPTERS_A] is not None
    plan = Plan(
        rows,
        widths,
        splits=eager and len(widths) > 1,
        runs=runs,
        wanted_biases=[each is not None for each in of_biases],
        adapters=adapter_layout(adapters),
        in_fp8=_slots_in_fp8(setting.parts, *origins),
        saves_x=for_norm or for_adapters or (setting.keeps_x and len(runs) > 0),
        adds_x=setting.adds_x,
        passes_x=eager and setting.passes_x and gradients[ops.X] is not None,
    )
    return new_call(options, setting.casts, setting.recording, plan)
