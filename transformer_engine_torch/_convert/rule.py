"""What a rule is. table.py lists them, and `convert`, `revert` and `report` know nothing else of modules."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, ClassVar

from torch import nn

from ..recipe import Recipe
from .class_swap import Subclass, derived_class, follows_class, kind_of, original_class, own_class, set_class


class Rule(ABC):
    # Of the subclass that the rule gives a module, if any. Stored models name it, so it never changes.
    kind: ClassVar[str] = ""

    def subclass(self, original: Any) -> Subclass:
        raise NotImplementedError

    @abstractmethod
    def obstacle(self, module: Any) -> str:
        """Why the rule cannot be applied safely, or ""."""

    def is_applied(self, module: Any) -> bool:
        return kind_of(own_class(module)) == self.kind

    @abstractmethod
    def undo(self, module: Any) -> bool:
        """For a module that the rule `is_applied` to. False if a layer has to stay in FP8."""

    def notes(self, module: Any, gathered: bool) -> dict[int, str]:
        """By id, how any module now runs the layers in it. FSDP2 unshards a `gathered` one for a call."""
        return {}


class LayerRule(Rule):
    """Makes a layer run in FP8. Each module that one matches is a row of the report."""

    default_recipe: ClassVar[Recipe]
    weight_names: ClassVar[tuple[str, ...]]
    holds_history: ClassVar[bool] = False

    @abstractmethod
    def matches(self, module: nn.Module) -> bool: ...

    def smaller_side(self, layer: Any) -> int | None:
        """None for a layer that is not dense, and so is never a head, a router or too small."""
        return None

    @abstractmethod
    def apply(self, layer: Any, recipe: Recipe, fuse: bool) -> None: ...


class FusionRule(Rule):
    """Gives a module near converted layers a subclass whose `forward` does the same work with less."""

    @abstractmethod
    def affected(self, parent: nn.Module, chosen: set[int]) -> Iterable[nn.Module]:
        """Which of a module and its children it concerns, given the ids of the layers just converted."""

    def gains(self, module: nn.Module) -> bool:
        return True

    def apply(self, module: nn.Module, fuse: bool) -> None:
        cls = original_class(module)
        set_class(module, derived_class(self.kind, cls) if fuse and self.gains(module) else cls)

    def undo(self, module: Any) -> bool:
        if follows_class(module):
            self.apply(module, False)
        return True


def fusion_note(function: str, why_not: str) -> str:
    return f"unfused: {why_not}" if why_not else f"fused: {function}"
