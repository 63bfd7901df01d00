"""What a rule is. table.py lists them, and `convert`, `revert` and `report` know nothing else of modules."""

from abc import ABC, abstractmethod
from types import FunctionType
from typing import Any, ClassVar

from torch import nn

from ..recipe import DelayedScaling, Recipe
from .class_swap import (
    Subclass,
    derived_class,
    follows_class,
    kind_of,
    original_class,
    own_class,
    set_class,
    subclass_skip_reason,
)


class Rule(ABC):
    # Of the subclass that the rule gives a module, if any. Stored models name it, so it never changes.
    kind: ClassVar[str] = ""

    def subclass(self, original: Any) -> Subclass:
        raise NotImplementedError

    @abstractmethod
    def skip_reason(self, module: Any) -> str:
        """Why the rule cannot be applied safely, or ""."""

    def is_applied(self, module: Any) -> bool:
        return kind_of(module) == self.kind

    @abstractmethod
    def undo(self, module: Any) -> bool:
        """For a module that the rule `is_applied` to. False if a layer has to stay in FP8."""


class LayerRule(Rule):
    """Makes a layer run in FP8. Each module that one matches is a row of the report."""

    default_recipe: ClassVar[Recipe]
    weight_names: ClassVar[tuple[str, ...]]
    takes_codes: ClassVar[bool] = True  # Whether its GEMMs can take a weight that is FP8 already.
    listed_as: ClassVar[str] = ""  # A child that stands for the layer, in the report and before `filter_fn`.

    @abstractmethod
    def matches(self, module: nn.Module) -> bool: ...

    def sides(self, layer: Any) -> tuple[int, int] | None:
        """Inputs and outputs. None for a layer that is not dense, so never a head, a router or too small."""
        return None

    def recipe_skip_reason(self, recipe: Recipe) -> str:
        """Why such layers get current scaling in place of this recipe, or ""."""
        return "DelayedScaling, which needs a dense layer" if isinstance(recipe, DelayedScaling) else ""

    @abstractmethod
    def apply(self, layer: Any, recipe: Recipe, fuse: bool) -> None: ...

    def set_recipe(self, layer: Any, recipe: Recipe) -> None:
        """Of a converted layer, until it is reverted."""
        vars(layer)["recipe"] = recipe

    def is_fp8_forward(self, layer: Any, function: FunctionType) -> bool:
        """Whether this is what a call of a converted layer must reach, through any wrappers."""
        return function is vars(own_class(layer)).get("_te_forward")

    def fp8_skip_reason(self, layer: Any) -> str:
        """Why that function does not run a converted layer in FP8 now, or ""."""
        return ""

    def fusion_skip_reason(self, layer: Any) -> str:
        """Why nothing can be fused with a converted layer, where that depends on the layer alone. Or ""."""
        return ""

    def note(self, layer: Any, ancestors: list[nn.Module]) -> str:
        """Anything more that the report should say of a converted layer."""
        return ""


class DerivingRule(LayerRule):
    """For a layer that needs no more than a subclass and a recipe."""

    def fusion_skip_reason(self, layer: Any) -> str:
        return "no pattern takes this kind of layer"

    def skip_reason(self, module: Any) -> str:
        why = subclass_skip_reason(module)
        return why and f"it {why}"

    def apply(self, layer: Any, recipe: Recipe, fuse: bool) -> None:
        set_class(layer, derived_class(self.kind, original_class(layer)))
        vars(layer)["recipe"] = recipe

    def undo(self, layer: Any) -> bool:
        if not follows_class(layer):
            return False
        set_class(layer, original_class(layer))
        del vars(layer)["recipe"]
        return True


class FusionRule(Rule):
    """Gives a module near converted layers a subclass whose `forward` does the same work with less."""

    def skip_reason(self, module: Any) -> str:
        return subclass_skip_reason(module)

    def apply(self, module: nn.Module, fuse: bool) -> None:
        cls = original_class(module)
        set_class(module, derived_class(self.kind, cls) if fuse else cls)

    def undo(self, module: Any) -> bool:
        if follows_class(module):
            self.apply(module, False)
        return True
