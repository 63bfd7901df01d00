"""Converting a dense layer and back, by changing its class: `nn.Linear` and its subclasses."""

from abc import abstractmethod
from types import FunctionType
from typing import Any

import torch
from torch import nn

from .._functional.recipes import DENSE_DEFAULT
from .._modules.linear import STOCK_FORWARD, Linear, follows_patch, skip_reason
from ..recipe import Recipe
from .class_swap import (
    Subclass,
    can_derive,
    derived_class,
    follows_class,
    original_class,
    own_class,
    set_class,
)
from .conventions import is_defined_as
from .rule import LayerRule

# Present on each layer that `convert` changed: the recipe that it was built with, or None if it had none.
_OWN_RECIPE = "_te_own_recipe"
_UNFUSED = "_te_is_unfused"


class DenseRule(LayerRule):
    default_recipe = DENSE_DEFAULT
    weight_names = ("weight", "bias")

    @abstractmethod
    def base(self) -> Any:
        """The class whose `forward` the rule replaces, as `isinstance` takes it."""

    def matches(self, module: nn.Module) -> bool:
        return isinstance(module, self.base())

    def forward_skip_reason(self, cls: Any) -> str:
        base = self.base()
        if cls.forward is not base.forward:
            return f"{cls.__name__} has its own forward"
        is_stock = is_defined_as(base.forward, base.__module__, "forward")
        return "" if is_stock else f"{base.__name__}.forward is patched"

    def recipe_skip_reason(self, recipe: Recipe) -> str:
        return ""

    def fp8_skip_reason(self, layer: Any) -> str:
        return f"{layer._te_replaces.cls.__name__}.forward is patched" if follows_patch(layer) else ""

    def fusion_skip_reason(self, layer: Any) -> str:
        """It is asked with a plain weight, since FSDP2 gathers a sharded one for the call."""
        return skip_reason(layer, torch.empty(0), None)

    def skip_reason(self, layer: Any) -> str:
        cls = own_class(layer)
        if why := self.forward_skip_reason(cls):
            return why
        if not follows_class(layer):
            return "its forward was replaced"
        return "" if can_derive(cls) else f"{cls.__name__} cannot be subclassed safely"

    def apply(self, layer: Any, recipe: Recipe, fuse: bool) -> None:
        state, cls = vars(layer), own_class(layer)
        if self.is_applied(layer):
            state.setdefault(_OWN_RECIPE, layer.recipe)
        else:
            set_class(layer, Linear if cls is nn.Linear else derived_class(self.kind, cls))
            state[_OWN_RECIPE] = None
        state["recipe"] = recipe
        state.pop(_UNFUSED, None)
        if not fuse:
            state[_UNFUSED] = True
        state.pop("_amax_history", None)

    def set_recipe(self, layer: Any, recipe: Recipe) -> None:
        self.apply(layer, recipe, not layer._te_is_unfused)

    def undo(self, layer: Any) -> bool:
        """A wrapper that holds on to the layer's FP8 `forward` keeps it converted."""
        state = vars(layer)
        if _OWN_RECIPE not in state:
            return True
        if state[_OWN_RECIPE] is not None:
            state["recipe"] = state[_OWN_RECIPE]
        elif follows_class(layer):
            set_class(layer, nn.Linear if own_class(layer) is Linear else original_class(layer))
            state.pop("recipe", None)
            state.pop("fuse_wgrad_accumulation", None)
        else:
            return False
        del state[_OWN_RECIPE]
        state.pop(_UNFUSED, None)
        state.pop("_amax_history", None)
        return True


class LinearRule(DenseRule):
    kind = "linear"

    def base(self) -> Any:
        return nn.Linear

    def subclass(self, original: Any) -> Subclass:
        return (original, Linear), {}  # The subclass's own methods come first.

    def is_applied(self, module: Any) -> bool:
        return isinstance(module, Linear)

    def is_fp8_forward(self, layer: Any, function: FunctionType) -> bool:
        return function is STOCK_FORWARD

    def sides(self, layer: Any) -> tuple[int, int]:
        return layer.in_features, layer.out_features
