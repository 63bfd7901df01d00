"""A mixture-of-experts MLP with static shapes and no host synchronisation."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._plan.cache import have_like_tokens, plan_for
from .._plan.nodes import Experts, Graph, Precision
from ..recipe import Recipe
from .adapters import Adapter, flatten_layers, layers_from
from .recipes import GROUPED_DEFAULT, precision_fields, resolve_stateless


def _describe(setting: tuple[Any, ...], *tensors: Any) -> Graph:
    precision, activation, layers = setting
    (gate_up, down), output = layers_from(3, layers), len(tensors)
    return Graph((Experts(0, 1, 2, gate_up, activation, down, output, Precision(*precision)),), (output,))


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
    parameters, layers = flatten_layers(weights, (None, None), adapters)
    tokens, setting = (x, top_k_index, top_k_weights), (precision_fields(recipe), activation, layers)
    return plan_for(_describe, setting, tokens, parameters, have_like_tokens(*tokens))(*tokens, *parameters)[
        0
    ]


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
