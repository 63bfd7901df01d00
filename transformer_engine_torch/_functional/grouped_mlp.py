"""The two halves of a mixture of experts, for an activation that `moe_mlp` does not have."""

from torch import Tensor

from .._ops.routing import route_top_k
from ..recipe import Recipe
from .linear import run_grouped
from .recipes import NO_FP8
from .routing import moe_unpermute
from .routing_autograd import permute_rows

LowRank = tuple[Tensor, Tensor, float]  # The experts' A and B, and the scaling.


def _project(recipe: Recipe, rows: Tensor, counts: Tensor, weight: Tensor, lora: LowRank | None) -> Tensor:
    y = run_grouped(rows, weight, counts, None, recipe)
    if lora is None:
        return y
    for factor in lora[:2]:
        rows = run_grouped(rows, factor.to(rows.dtype), counts, None, NO_FP8)
    return y.add(rows, alpha=lora[2])


def project_up(recipe: Recipe, x: Tensor, index: Tensor, weight: Tensor, lora: LowRank | None) -> Tensor:
    """A row for each of a token's experts, in the experts' order."""
    row_id_map, counts, _ = route_top_k(index, weight.shape[0])
    return _project(recipe, permute_rows(x, row_id_map, index.numel()), counts, weight, lora)


def project_down(
    recipe: Recipe, rows: Tensor, index: Tensor, probs: Tensor, weight: Tensor, lora: LowRank | None
) -> Tensor:
    """Each token's sum of its rows' results."""
    row_id_map, counts, _ = route_top_k(index, weight.shape[0])
    return moe_unpermute(_project(recipe, rows, counts, weight, lora), row_id_map, probs, map_type="index")
