"""Grouped FP8 layers: consecutive rows go to one expert, and the group sizes can stay on the GPU."""

import math

import torch
from torch import Tensor, nn

from ._checks import FLOATS, check_count, check_tensor
from ._group_plan import GroupSizes, plan_user_groups
from ._layer_checks import check_layer
from ._linear_function import apply_linear
from ._recipes import GROUPED_DEFAULT, resolve_stateless
from .recipe import Recipe


def grouped_linear(
    x: Tensor,
    weight: Tensor,
    group_sizes: GroupSizes,
    bias: Tensor | None = None,
    *,
    recipe: Recipe | None = None,
) -> Tensor:
    """Applies `weight[g]` [out, in] and `bias[g]` to the `g`th group of the rows of `x` [M, in].

    No scale is shared by two groups. Rows past the last group give zeros and influence nothing. The default
    recipe is block scaling.
    """
    recipe = resolve_stateless(recipe, GROUPED_DEFAULT, "te.grouped_linear")
    check_tensor("x", x, FLOATS, axes=2)
    dtype = check_layer(x, weight, bias, 3)
    return apply_linear(
        x, weight, bias, recipe, dtype, plan_user_groups(group_sizes, weight.shape[0], "x", x)
    )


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
