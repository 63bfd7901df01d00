"""Converting a model in place, and undoing that; docs/convert.md describes both."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from torch import nn

from .._base.checks import check_count
from .._base.extension import check_kernels_for
from .._functional.recipes import DENSE_DEFAULT, resolve
from .._fuse.capture import Capture
from .._fuse.choices import BROADCAST, NARROW, WITHOUT_FP8, chosen, is_narrow
from .._fuse.records import forget
from .._modules.linear import CONVERTED
from ..recipe import DelayedScaling, Float8Backward, Float8BlockScaling, Float8CurrentScaling, Recipe
from .blocks import modules_around
from .candidates import (
    NOTE,
    Candidate,
    candidates,
    check_model,
    size_reasons,
    skip_reason,
    training_recipe,
)
from .class_swap import PINNED_BY
from .conventions import embeds_timesteps
from .exact_classes import pinned_modules
from .frozen import thawing
from .frozen_state import is_frozen, was_frozen
from .gather import ending_gathering
from .narrow import in_narrow_blocks
from .roles import roles
from .rollback import all_or_nothing
from .rule import FusionRule
from .skipping import skipped_modules
from .table import FUSION_RULES, all_rules

Model = TypeVar("Model", bound=nn.Module)
Filter = Callable[[nn.Module, str], bool]


def _check_options(min_features: object, filter_fn: object, fuse: object) -> None:
    check_count("min_features", min_features)
    if filter_fn is not None and not callable(filter_fn):
        raise TypeError(f"filter_fn is {filter_fn!r}; it must be None or a function of (module, name)")
    if not isinstance(fuse, bool):
        raise TypeError(f"fuse is {fuse!r}; it must be True or False")


def _check_choice(name: str, choice: object) -> None:
    if choice is not None and not isinstance(choice, bool):
        raise TypeError(f"{name} is {choice!r}; it must be True, False or None")


def _default_reasons(
    model: nn.Module, layers: list[Candidate], min_features: int, fuse: bool
) -> dict[int, str]:
    reasons, parts = {}, roles(model)
    for candidate in layers:
        key = id(candidate.layer)
        reasons[key] = "" if candidate.converted else skip_reason(candidate) or parts.get(key, "")
    eligible = [candidate for candidate in layers if not reasons[id(candidate.layer)]]
    sizes = size_reasons(eligible, min_features, fuse)
    for candidate in eligible:
        if not candidate.converted:
            reasons[id(candidate.layer)] = sizes.get(id(candidate.layer), "")
    return reasons


def _filtered_reason(candidate: Candidate, filter_fn: Filter) -> str:
    if reason := skip_reason(candidate):
        return reason
    is_chosen = all(filter_fn(candidate.listed, name) for name in candidate.names)
    return "" if is_chosen else "refused by filter_fn"


def _default_recipe(candidate: Candidate) -> Recipe:
    """The rules for `recipe=None` that hold for every call. `recipe_for` has the others."""
    if any(map(embeds_timesteps, candidate.names)):
        return BROADCAST
    if was_frozen(candidate.layer):
        return chosen(Float8Backward(), "thawed")
    return chosen(candidate.rule.default_recipe, "default")


def _loss_recipe(recipe: Recipe | None) -> Recipe:
    if recipe is None:
        return chosen(DENSE_DEFAULT, "default")
    return Float8CurrentScaling() if isinstance(recipe, DelayedScaling) else recipe


def _convert_layer(candidate: Candidate, recipe: Recipe | None, fuse: bool) -> None:
    layer, rule = candidate.layer, candidate.rule
    vars(layer).pop(NOTE, None)
    if is_frozen(layer):
        recipe = Float8BlockScaling()
    if recipe is not None and (unsuited := rule.recipe_skip_reason(recipe)):
        recipe = Float8CurrentScaling()
        vars(layer)[NOTE] = f"current scaling in place of {unsuited}"
    vars(layer)[CONVERTED] = 0
    rule.apply(layer, recipe or _default_recipe(candidate), fuse)


def _neighbours(
    model: nn.Module, layers: list[Candidate], changed: set[int], unpad: bool | None
) -> list[tuple[FusionRule, Any]]:
    """The modules that fusing the changed layers concerns, so that calls with different filters add up.

    A module has one derived class at most: a layer that holds other layers keeps its own, and otherwise the
    last in this list wins.
    """
    running = {
        id(candidate.layer) for candidate in layers if candidate.rule.is_applied(candidate.layer)
    } | changed
    padding = FUSION_RULES["positions"]
    found: list[tuple[FusionRule, Any]] = [
        (padding, module) for module in padding.models_around(model, changed, unpad)
    ]
    checkpointing = FUSION_RULES["checkpointing"]
    found += [(checkpointing, module) for module in checkpointing.models_around(model, changed)]
    found += [(FUSION_RULES[kind], module) for kind, module in modules_around(model, running, changed)]
    taken = {id(candidate.layer) for candidate in layers}
    return [
        (rule, module) for rule, module in found if id(module) not in taken and not rule.skip_reason(module)
    ]


def _scored_models(model: nn.Module, fuse_loss: bool | None) -> list[nn.Module]:
    """Those whose loss is to be fused after this call."""
    if fuse_loss is None:
        return list(filter(FUSION_RULES["loss"].is_applied, model.modules()))
    if not fuse_loss:
        return []
    if found := FUSION_RULES["loss"].models_in(model):
        return found
    raise ValueError(
        f"fuse_loss is True, but the {type(model).__name__} holds no Hugging Face causal language model; "
        "call te.linear_cross_entropy in its place"
    )


def undo_rules(modules: Iterable[tuple[str, nn.Module]], caller: str) -> None:
    stuck = []
    for name, module in modules:
        state = vars(module)
        state.pop(NOTE, None)
        state.pop(PINNED_BY, None)
        if not all(rule.undo(module) for rule in all_rules() if rule.is_applied(module)):
            stuck.append(name)
            continue
        was_converted = state.pop(CONVERTED, None) is not None
        if was_converted and not any(rule.is_applied(module) for rule in all_rules()):
            for leftover in ("recipe", "_te_own_recipe", "_amax_history"):  # If its class was replaced.
                state.pop(leftover, None)
    if stuck:
        warnings.warn(
            f"{caller} left {stuck} in FP8, because their forward was replaced after converting; remove "
            "that wrapper and try again",
            stacklevel=3,
        )


def _pin_classes(model: nn.Module) -> None:
    users = pinned_modules(model)
    for module in model.modules():
        vars(module).pop(PINNED_BY, None)
        if id(module) in users:
            vars(module)[PINNED_BY] = users[id(module)]


def _reasons(
    model: nn.Module, layers: list[Candidate], skipped: dict[int, str], choice: Filter | int, fuse: bool
) -> dict[int, str]:
    """By layer id, why it is left alone, or "". `choice` is `filter_fn`, or else `min_features`."""
    kept = [candidate for candidate in layers if id(candidate.layer) not in skipped]
    if callable(choice):
        reasons = {id(candidate.layer): _filtered_reason(candidate, choice) for candidate in kept}
    else:
        reasons = _default_reasons(model, kept, choice, fuse)
    by_pattern = {key: f"matches skip={pattern!r}" for key, pattern in skipped.items()}
    return by_pattern | reasons


def _apply(
    model: nn.Module,
    layers: list[Candidate],
    reasons: dict[int, str],
    recipe: Recipe | None,
    fuse: bool,
    unpad: bool | None,
) -> None:
    in_fp8 = {key for key, reason in reasons.items() if not reason}
    narrow = in_narrow_blocks(model, layers, reasons)
    if recipe is not None or not fuse:  # Those of an earlier call stay, and follow `fuse`.
        narrow &= {id(candidate.layer) for candidate in layers if is_narrow(candidate.layer)}
    neighbours = _neighbours(model, layers, in_fp8 | narrow, unpad)
    for candidate in layers:
        if id(candidate.layer) in in_fp8 or id(candidate.layer) in narrow:
            _convert_layer(candidate, NARROW if id(candidate.layer) in narrow else recipe, fuse)
        if not candidate.converted:
            vars(candidate.layer)[NOTE] = reasons[id(candidate.layer)]
    for module in filter(FUSION_RULES["loss"].is_applied, model.modules()):
        FUSION_RULES["loss"].undo(module)
    for rule, module in neighbours:
        if id(module) not in reasons:
            rule.apply(module, fuse)


def _warn_unless_fp8(layers: list[Candidate], reasons: dict[int, str]) -> None:
    choices = {training_recipe(candidate)._choice for candidate in layers if not reasons[id(candidate.layer)]}
    if not choices.issubset(WITHOUT_FP8):
        return
    narrow = sum(is_narrow(candidate.layer) for candidate in layers)
    fused = f", though it fused {narrow} narrow ones in high precision" if narrow else ""
    advice = "min_features, filter_fn or skip changes the choice"
    if "emulated" in choices:
        fused, advice = ", since this GPU would emulate it", "naming a recipe emulates FP8 all the same"
    warnings.warn(
        f"te.convert converted nothing among {len(layers)} candidate layers to FP8{fused}; "
        f"print(te.report(model)) says why, and {advice}",
        stacklevel=3,
    )


def _forget_calls(model: nn.Module) -> None:
    Capture.epoch += 1
    for module in model.modules():
        forget(module)


def convert(
    model: Model,
    recipe: Recipe | None = None,
    *,
    min_features: int = 1024,
    filter_fn: Filter | None = None,
    fuse: bool = True,
    fuse_loss: bool | None = None,
    skip: str | Iterable[str] = (),
    unpad: bool | None = None,
) -> Model:
    """Makes a model's linear layers, `nn.MultiheadAttention` and Hugging Face experts run in FP8, in place.

    Parameters, ties, hooks and `state_dict` keys stay as they are. Output and task heads, routers, and dense
    layers whose smaller side is under `min_features` are skipped, unless `filter_fn(module, name)` chooses
    instead. So is each module whose full name matches a glob in `skip`, with all inside it; if it was
    converted, it is reverted. `fuse` runs layers that share an input as one GEMM, and takes norms,
    activations, rotary embeddings and residuals into the kernels. `report` says what was done. If this
    function raises, the model is as it was.

    With `fuse_loss=True`, a Hugging Face causal language model that is training and gets `labels` computes
    its loss by `linear_cross_entropy`, and returns `logits=None`. False undoes that; None leaves it as it is.
    Such a call also skips the positions that its `attention_mask` hides, and its results have zeros there.
    `unpad=True` skips them in every call without a key-value cache, and False in none.

    A recipe that you name is always obeyed. Otherwise experts get block scaling and dense layers the default
    of `linear`, and high precision runs wherever FP8 would gain nothing: in eval mode with gradients off,
    where the GPU would emulate it, in a block under `min_features`, which is still fused, and in a layer
    whose output is broadcast over tokens. A weight that `revert` took out of FP8 gets `Float8Backward`.
    If you compare a model with a reference or a teacher in eval mode, name one recipe for both, or their
    difference will include FP8's rounding.
    """
    check_model(model)
    check_kernels_for(model)
    recipe = None if recipe is None else chosen(resolve(recipe, DENSE_DEFAULT), "")
    _check_options(min_features, filter_fn, fuse)
    _check_choice("fuse_loss", fuse_loss)
    _check_choice("unpad", unpad)
    skipped, unmatched = skipped_modules(model, skip, candidates(model))
    scored = [module for module in _scored_models(model, fuse_loss) if id(module) not in skipped]
    reverted = [(name, module) for name, module in model.named_modules() if id(module) in skipped]
    # The warnings are inside, since they may be errors.
    with ending_gathering(model, warns=True), thawing(model, reverted), all_or_nothing(model):
        undo_rules(reverted, "te.convert's skip")
        _pin_classes(model)
        layers = candidates(model)
        reasons = _reasons(model, layers, skipped, min_features if filter_fn is None else filter_fn, fuse)
        FUSION_RULES["positions"].set_unpad(model, unpad)
        _apply(model, layers, reasons, recipe, fuse, unpad)
        for module in scored:
            FUSION_RULES["loss"].fuse(module, _loss_recipe(recipe))
        if unmatched:
            warnings.warn(
                f"te.convert's skip has patterns that match no module's full name: {unmatched}", stacklevel=2
            )
        _warn_unless_fp8(layers, reasons)
    _forget_calls(model)
    return model


def set_fuse_loss(model: nn.Module, fuse_loss: bool) -> None:
    """That option of `convert` alone, for a model whose layers must stay as they are."""
    _check_choice("fuse_loss", fuse_loss)
    rule, scored = FUSION_RULES["loss"], _scored_models(model, fuse_loss)
    for module in model.modules():
        if module in scored and not rule.is_applied(module):
            rule.fuse(module, _loss_recipe(None))
        elif not fuse_loss and rule.is_applied(module):
            rule.undo(module)


def revert(model: Model) -> Model:
    """Undoes `convert`, `quantize_frozen` and `gather_in_fp8`, in place.

    A layer that was built as a `te.Linear` gets its own recipe back.
    """
    check_model(model)
    modules = list(model.named_modules())
    with ending_gathering(model, warns=False), thawing(model, modules), all_or_nothing(model):
        undo_rules(modules, "te.revert")
        FUSION_RULES["positions"].set_unpad(model, None)
    _forget_calls(model)
    return model
