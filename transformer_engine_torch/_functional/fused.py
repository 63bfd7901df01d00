"""The public functions of several GEMMs: projections that share their input, and MLPs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._base.torch_internals import constant_when_compiled
from .._ops.description import MAX_PARTS
from ..recipe import Recipe
from .norm import NormSpec, check_spec
from .recipes import DENSE_DEFAULT, precision_fields, resolve_stateless
from .sublayer import run_sublayer


def _as_list(name: str, given: Any) -> list[Any]:
    if not isinstance(given, (tuple, list, nn.ParameterList)):
        raise TypeError(f"{name} is a {type(given).__name__}; it must be a list or a tuple")
    return list(given)


def _run_projections(*arguments: Any) -> tuple[Tensor, ...]:
    return run_sublayer(*arguments)


@constant_when_compiled
def _keep_projections_whole() -> None:
    """Stops Dynamo tracing into the call, which would give an unused output's weight a zero gradient."""
    torch.compiler.allow_in_graph(_run_projections)


def multi_linear(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None] | None = None,
    *,
    recipe: Recipe | None = None,
    norm: NormSpec | None = None,
) -> tuple[Tensor, ...]:
    """`linear(x, weight, bias, norm=norm)` for each weight. Up to three at a time are one GEMM each way.

    Those may share any scale, as if concatenated, and so may their output gradients. The outputs may be
    strided.
    """
    recipe, checked = resolve_stateless(recipe, DENSE_DEFAULT, "te.multi_linear"), check_spec("norm", norm)
    weights = _as_list("weights", weights)
    biases = [None] * len(weights) if biases is None else _as_list("biases", biases)
    if not weights:
        raise ValueError("weights is empty; it must hold at least one tensor")
    if len(biases) != len(weights):
        raise ValueError(
            f"biases has {len(biases)} entries; it must have one for each of {len(weights)} weights"
        )
    parameters = [tensor for layer in zip(weights, biases, strict=True) for tensor in layer]
    if torch.compiler.is_dynamo_compiling():
        _keep_projections_whole()
    outputs: tuple[Tensor, ...] = ()
    for first in range(0, len(weights), MAX_PARTS):
        some = parameters[2 * first : 2 * (first + MAX_PARTS)]
        outputs += _run_projections(precision_fields(recipe), x, checked, some, None, (), first)
    return outputs


def mlp(
    x: Tensor,
    up_weight: Tensor,
    down_weight: Tensor,
    *,
    activation: str = "gelu",
    recipe: Recipe | None = None,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    norm: NormSpec | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """`residual + down(act(up(norm(x))))` in FP8. The activation is never stored in high precision."""
    precision = precision_fields(resolve_stateless(recipe, DENSE_DEFAULT, "te.mlp"))
    parameters = up_weight, up_bias, down_weight, down_bias
    return run_sublayer(precision, x, check_spec("norm", norm), parameters, residual, (activation,))[0]


def gated_mlp(
    x: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    down_weight: Tensor,
    *,
    activation: str = "silu",
    recipe: Recipe | None = None,
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    norm: NormSpec | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """`residual + down(act(gate(n)) * up(n))` in FP8, where `n` is `norm(x)`. Gate and up are one GEMM."""
    precision = precision_fields(resolve_stateless(recipe, DENSE_DEFAULT, "te.gated_mlp"))
    parameters = gate_weight, gate_bias, up_weight, up_bias, down_weight, down_bias
    return run_sublayer(precision, x, check_spec("norm", norm), parameters, residual, (activation,))[0]
