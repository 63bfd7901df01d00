"""What `convert` runs where the user names no recipe; docs/recipes.md has the table.

A recipe that `convert` chose says why in its `_choice`. Any other is obeyed, so naming a recipe, assigning
one to a layer and storing a weight in FP8 each turn these rules off.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._base.extension import extension
from .._base.formats import Format
from .._base.torch_internals import constant_when_compiled, is_in_reentrant_checkpoint
from .._functional.recipes import support
from .._weights.scaled import ScaledWeight
from ..recipe import Float8Backward, FormatRecipe, Recipe
from .records import record_of

# By `_choice`, what the report says. Stored models hold these keys.
REASONS = {
    "default": "",
    "thawed": "forward in high precision: its weight was FP8, and rounding it again would hide small changes",
    "level": "forward in high precision: its trainer compares log-probabilities",
    "narrow": "high precision: its block is narrow",
    "broadcast": "high precision: its output is broadcast over another tensor's tokens",
    "gate": "high precision: it is a router or a narrow gate",
    "evaluating": "high precision: eval mode with gradients off",
    "emulated": "high precision: this GPU would emulate its FP8 GEMMs",
    "emulated forward": "forward in high precision: this GPU would emulate it in FP8",
}


def chosen(recipe: Recipe, choice: str) -> Recipe:
    """An equal recipe with this `_choice`. An empty one makes it a recipe that the user has named."""
    if recipe._choice == choice:
        return recipe
    tagged = copy.copy(recipe)
    vars(tagged)["_choice"] = choice
    return tagged


WITHOUT_FP8 = ("narrow", "broadcast", "gate", "evaluating", "emulated")
NARROW, BROADCAST, GATE, _EVALUATING, _EMULATED = (
    chosen(FormatRecipe(None, None, None), choice) for choice in WITHOUT_FP8
)
_EMULATED_FORWARD = chosen(Float8Backward(), "emulated forward")


# Called before a layer first runs by itself. One may assign the layer another recipe.
BEFORE_FIRST_CALL: list[Callable[[], object]] = []


def _float32_blocks() -> Recipe:
    """A probe recipe: on any GPU, only the engines that run grouped GEMMs take these scales."""
    pair = (Format(block=(1, 128)),) * 2
    return FormatRecipe(pair, pair, pair)


@functools.cache
def _is_emulated(kind: Callable[[], Recipe], device: torch.device) -> bool:
    """False on the CPU, and wherever the layer will raise an error of its own."""
    is_usable = device.type == "cuda" and extension.with_cuda and torch.cuda.is_available()
    return is_usable and support(kind(), device) == "emulated"


@constant_when_compiled
def _emulation(kind: Callable[[], Recipe], device: torch.device, is_grouped: bool) -> str:
    """Grouped GEMMs reach the FP8 units, under any scales, only where blocks with float32 scales do."""
    if not _is_emulated(_float32_blocks if is_grouped else kind, device):
        return ""
    return "all" if is_grouped or _is_emulated(Float8Backward, device) else "forward"


def on_device(recipe: Recipe, device: torch.device, is_grouped: bool = False) -> Recipe:
    """The recipe, less any GEMM that `convert` chose and this GPU would emulate."""
    if not recipe._choice or recipe._choice in WITHOUT_FP8:
        return recipe
    emulation = _emulation(type(recipe), device, is_grouped)
    return recipe if not emulation else _EMULATED if emulation == "all" else _EMULATED_FORWARD


@constant_when_compiled
def _is_traced_in_checkpoint() -> bool:
    from . import dynamo_trace

    return dynamo_trace.guarded(is_in_reentrant_checkpoint)


def _is_evaluating(layer: nn.Module) -> bool:
    """A reentrant checkpoint's first run has gradients off, but must agree with its second."""
    # In this order, a graph with gradients has no guard on `training`.
    if torch.is_grad_enabled() or layer.training:
        return False
    return not (
        _is_traced_in_checkpoint if torch.compiler.is_dynamo_compiling() else is_in_reentrant_checkpoint
    )()


def recipe_for(layer: Any, weight: Tensor, is_grouped: bool = False) -> Any:
    """The recipe for this call of a converted layer. A weight that is gathered in FP8 stays in FP8."""
    recipe = layer.recipe
    if not isinstance(recipe, Recipe) or not recipe._choice:
        return recipe
    record = None if torch.compiler.is_dynamo_compiling() else record_of(layer)
    if record is not None and not record.choice:
        for hook in BEFORE_FIRST_CALL:
            hook()
        recipe = layer.recipe
    if recipe._choice not in WITHOUT_FP8 and not isinstance(weight, ScaledWeight):
        if _is_evaluating(layer):
            recipe = _EVALUATING
        elif weight is not None:
            recipe = on_device(recipe, weight.device, is_grouped)
    if record is not None:
        record.choice = recipe._choice
    return recipe


def choice_of(layer: nn.Module) -> str:
    """Why `convert` chose the layer's recipe, or "" if it did not."""
    return getattr(vars(layer).get("recipe"), "_choice", "")


def is_narrow(layer: nn.Module) -> bool:
    """Whether the layer was converted only to be fused."""
    return choice_of(layer) == "narrow"
