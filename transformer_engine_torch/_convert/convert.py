"""Converting a model in place, and undoing that; docs/convert.md describes both."""

import warnings
from collections.abc import Callable
from typing import TypeVar

from torch import nn

from .._base.checks import check_count
from .._functional.recipes import DENSE_DEFAULT, resolve
from ..recipe import DelayedScaling, Recipe
from .candidates import NOTE, Candidate, candidates, check_model, default_reason, obstacle
from .huggingface.conventions import output_heads
from .table import FUSION_RULES, RULES

Model = TypeVar("Model", bound=nn.Module)
Filter = Callable[[nn.Module, str], bool]


def _check_options(min_features: object, filter_fn: object, fuse: object) -> None:
    check_count("min_features", min_features)
    if filter_fn is not None and not callable(filter_fn):
        raise TypeError(f"filter_fn is {filter_fn!r}; it must be None or a function of (module, name)")
    if not isinstance(fuse, bool):
        raise TypeError(f"fuse is {fuse!r}; it must be True or False")


def _skip_reason(candidate: Candidate, heads: set[int], min_features: int, filter_fn: Filter | None) -> str:
    if reason := obstacle(candidate):
        return reason
    if filter_fn is None:
        return "" if candidate.converted else default_reason(candidate, heads, min_features)
    accepted = all(filter_fn(candidate.layer, name) for name in candidate.names)
    return "" if accepted else "refused by filter_fn"


def _convert_layer(candidate: Candidate, recipe: Recipe | None, fuse: bool) -> None:
    layer, rule = candidate.layer, candidate.rule
    vars(layer).pop(NOTE, None)
    if isinstance(recipe, DelayedScaling) and not rule.holds_history:
        recipe = DENSE_DEFAULT
        vars(layer)[NOTE] = "current scaling in place of DelayedScaling, which needs an nn.Linear"
    rule.apply(layer, resolve(recipe, rule.default_recipe), fuse)


def _fuse_around(model: nn.Module, layers: set[int], chosen: set[int], fuse: bool) -> None:
    """A module has one derived class at most, so a layer that holds other layers keeps its own."""
    for rule in FUSION_RULES:
        for module in [each for parent in model.modules() for each in rule.affected(parent, chosen)]:
            if id(module) not in layers and not rule.obstacle(module):
                rule.apply(module, fuse)


def convert(
    model: Model,
    recipe: Recipe | None = None,
    *,
    min_features: int = 1024,
    filter_fn: Filter | None = None,
    fuse: bool = True,
) -> Model:
    """Makes a model's `nn.Linear`, Hugging Face `Conv1D` and Hugging Face experts run in FP8, in place.

    Parameters, ties, hooks and `state_dict` keys stay as they are. The output head, routers, and dense layers
    whose smaller side is under `min_features` are skipped, unless `filter_fn(module, name)` chooses instead.
    `fuse` lets gated MLPs and RMS norms each run as one function, and sibling layers quantize their input
    once. The default recipe is current scaling for dense layers and block scaling for experts. `report` says
    what was done.
    """
    check_model(model)
    resolve(recipe, DENSE_DEFAULT)
    _check_options(min_features, filter_fn, fuse)
    heads = output_heads(model) if filter_fn is None else set()
    # Everything is decided first, so that a filter that raises leaves the model as it was.
    decisions = [(each, _skip_reason(each, heads, min_features, filter_fn)) for each in candidates(model)]
    for candidate, reason in decisions:
        if not reason:
            _convert_layer(candidate, recipe, fuse)
        elif not candidate.converted:
            vars(candidate.layer)[NOTE] = reason
    chosen = {id(candidate.layer) for candidate, reason in decisions if not reason}
    _fuse_around(model, {id(candidate.layer) for candidate, _ in decisions}, chosen, fuse)
    if not chosen:
        warnings.warn(
            f"te.convert converted nothing among {len(decisions)} candidate layers; print(te.report(model)) "
            "says why, and min_features or filter_fn changes the choice",
            stacklevel=2,
        )
    return model


def revert(model: Model) -> Model:
    """Undoes `convert`, in place. A layer that was built as a `te.Linear` gets its own recipe back."""
    check_model(model)
    stuck = []
    for name, module in model.named_modules():
        vars(module).pop(NOTE, None)
        stuck += [name for rule in RULES if rule.is_applied(module) and not rule.undo(module)]
    if stuck:
        warnings.warn(
            f"te.revert left {stuck} in FP8, because their forward was replaced after converting; remove "
            "that wrapper and revert again",
            stacklevel=2,
        )
    return model
