"""Grouped FP8 layers: consecutive rows go to one expert, and the group sizes can stay on the GPU."""

import math

import torch
from torch import Tensor, nn

from .._base.checks import check_count
from .._functional.linear import grouped_linear
from .._functional.recipes import GROUPED_DEFAULT, resolve_stateless
from .._ops.group_sizes import GroupSizes
from ..recipe import Recipe
from .linear import refuse_misplaced_recipe


class GroupedLinear(nn.Module):
    """`num_groups` linear layers in a `weight` [G, out, in] and a `bias` [G, out]; see `grouped_linear`."""

    def __init__(
        self,
        num_groups: int,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        recipe: Recipe | None = None,
    ) -> None:
        super().__init__()
        refuse_misplaced_recipe(bias=bias, device=device, dtype=dtype)
        num_groups = check_count("num_groups", num_groups)
        in_features = check_count("in_features", in_features)
        out_features = check_count("out_features", out_features)
        self.recipe = resolve_stateless(recipe, GROUPED_DEFAULT, "te.GroupedLinear")
        self.num_groups, self.in_features, self.out_features = num_groups, in_features, out_features
        self.weight = nn.Parameter(
            torch.empty(num_groups, out_features, in_features, device=device, dtype=dtype)
        )
        self.bias: nn.Parameter | None
        self.register_parameter(
            "bias", nn.Parameter(self.weight.new_empty(num_groups, out_features)) if bias else None
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Each group starts as an `nn.Linear` would."""
        bound = 1 / math.sqrt(self.in_features) if self.in_features else 0.0
        for parameter in (self.weight, self.bias):
            if parameter is not None:
                nn.init.uniform_(parameter, -bound, bound)

    def forward(self, x: Tensor, group_sizes: GroupSizes) -> Tensor:
        return grouped_linear(x, self.weight, group_sizes, self.bias, recipe=self.recipe)

    def extra_repr(self) -> str:
        return (
            f"num_groups={self.num_groups}, in_features={self.in_features}, "
            f"out_features={self.out_features}, bias={self.bias is not None}, recipe={self.recipe}"
        )
