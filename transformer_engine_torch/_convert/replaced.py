"""Converted layers to which another tool has given a class that no rule knows. They stay in the report."""

from typing import Any

from torch import nn

from .._functional.recipes import DENSE_DEFAULT
from .._modules.linear import CONVERTED
from ..recipe import Recipe
from .rule import LayerRule


class ReplacedRule(LayerRule):
    default_recipe = DENSE_DEFAULT
    weight_names = ()

    def matches(self, module: nn.Module) -> bool:
        return CONVERTED in vars(module)

    def skip_reason(self, module: Any) -> str:
        return f"its class was replaced by {type(module).__name__}"

    def is_applied(self, module: Any) -> bool:
        return False

    def apply(self, layer: Any, recipe: Recipe, fuse: bool) -> None:
        raise TypeError(self.skip_reason(layer))

    def undo(self, module: Any) -> bool:
        return True
