"""The public functions of several products: projections that share their input, and MLPs."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from .._ops.description import GATED_MLP, MAX_PARTS, MLP
from ..recipe import Recipe
from .norm import NormSpec, check_spec
from .recipes import DENSE_DEFAULT, resolve_stateless
from .sublayer import Down, run_sublayer


def _as_list(name: str, given: Any) -> list[Any]:
    if not isinstance(given, (tuple, list, nn.ParameterList)):
        raise TypeError(f"{name} is a {type(given).__name__}; it must be a list or a tuple")
    return list(given)


def multi_linear(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None] | None = None,
    *,
    recipe: Recipe | None = None,
    norm: NormSpec | None = None,
) -> tuple[Tensor, ...]:
    """`linear(x, weight, bias, norm=norm)` for each weight. Up to three at a time are one product each way.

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
    outputs: tuple[Tensor, ...] = ()
    for first in range(0, len(weights), MAX_PARTS):
        some = slice(first, first + MAX_PARTS)
        outputs += run_sublayer(recipe, x, checked, weights[some], biases[some], first_index=first)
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
    recipe = resolve_stateless(recipe, DENSE_DEFAULT, "te.mlp")
    down = Down(MLP, activation, down_weight, down_bias)
    return run_sublayer(recipe, x, check_spec("norm", norm), (up_weight,), (up_bias,), residual, down)[0]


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
    """`residual + down(act(gate(n)) * up(n))` in FP8, where `n` is `norm(x)`. Gate and up are one product."""
    recipe = resolve_stateless(recipe, DENSE_DEFAULT, "te.gated_mlp")
    down, weights = Down(GATED_MLP, activation, down_weight, down_bias), (gate_weight, up_weight)
    return run_sublayer(recipe, x, check_spec("norm", norm), weights, (gate_bias, up_bias), residual, down)[0]
