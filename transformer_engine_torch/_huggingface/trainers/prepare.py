"""One call that sets up a transformers `Trainer`; docs/trainers.md describes it."""

import functools
import inspect
import sys
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn

from ..._convert.candidates import Candidate, candidates
from ..._convert.convert import convert, set_fuse_loss
from ..._convert.rollback import all_or_nothing
from ..._convert.table import FUSION_RULES
from ...recipe import Float8Backward, Recipe
from ..causal_loss import is_scored_by_trl, only_the_loss
from ..level import compares_scores, level
from .resuming import load_checkpoint
from .stock import log, overridden

Trainer = TypeVar("Trainer")
PREPARED = "_te_prepared"  # On a trainer: the recipe and the options of the last `prepare`.


def _logits_reader(trainer: Any) -> str:
    """What may read a training step's logits, or ""."""
    if method := overridden(trainer, "compute_loss", "training_step"):
        return f"{type(trainer).__name__}.{method}"
    if trainer.compute_loss_func is not None:
        return "compute_loss_func"
    return "" if trainer.label_smoother is None else "label smoothing"


def _innermost(trainer: Any, model: nn.Module) -> nn.Module:
    """The model inside the wrappers of DDP, torch.compile and PEFT, which read no logits."""
    bare = trainer.accelerator.unwrap_model(model, keep_torch_compile=False)
    return bare.get_base_model() if hasattr(bare, "get_base_model") else bare


def _loss_choice(trainer: Any, model: nn.Module) -> tuple[bool | None, str]:
    """`fuse_loss`, and what the log says of it. Under TRL's `forward` it only lets padding be skipped."""
    causal = FUSION_RULES["loss"].models_in(model)
    if not causal:
        return False, "the model computes its own loss, since it is no causal language model"
    if all(map(is_scored_by_trl, causal)):
        return True, "TRL computes the loss, and padding is skipped where the batch allows"
    if reader := _logits_reader(trainer):
        return False, f"the loss is not fused, since {reader} may read the logits"
    if causal != [_innermost(trainer, model)]:
        return None, "the loss is as it was, since the module around the language model may read its logits"
    if trainer.args.use_liger_kernel:
        return False, "the loss is left to Liger Kernel"
    return True, "the loss is fused and padding is skipped, where the model and the batch allow"


def _converted(model: nn.Module) -> list[Candidate]:
    return [candidate for candidate in candidates(model) if candidate.converted]


def _named_recipe(layers: list[Candidate]) -> Recipe | None:
    recipes = (getattr(candidate.layer, "recipe", None) for candidate in layers)
    return next((recipe for recipe in recipes if isinstance(recipe, Recipe) and not recipe._choice), None)


def _unwrapped_name(name: str) -> str:
    """A module's name without the parts that DDP, DeepSpeed, torch.compile and PEFT add."""
    parts = [part for part in name.split(".") if part not in ("module", "_orig_mod", "base_layer")]
    return ".".join(parts).removeprefix("base_model.model.")


def _options_like(layers: list[Candidate]) -> dict[str, Any]:
    """The options with which `convert` gives a reference model the same layers and recipe."""
    names = {_unwrapped_name(name) for candidate in layers for name in candidate.names}
    return {"recipe": _named_recipe(layers), "filter_fn": lambda _, name: _unwrapped_name(name) in names}


def _convert(trainer: Any, model: nn.Module, options: dict[str, Any]) -> None:
    """Given no options, it leaves the layers of a converted model as the user chose them."""
    options = {"fuse_loss": _loss_choice(trainer, model)[0]} | options
    if len(options) > 1 or not _converted(model):
        convert(model, **options)
    elif options["fuse_loss"] is not None:
        set_fuse_loss(model, options["fuse_loss"])
    if compares_scores(trainer):
        level(model)


def _convert_with_reference(trainer: Any, options: dict[str, Any]) -> None:
    model, reference = trainer.model, getattr(trainer, "ref_model", None)
    earlier = _converted(model) if options.keys() <= {"fuse_loss"} else []
    with all_or_nothing(model):
        _convert(trainer, model, options)
        if isinstance(reference, nn.Module):
            copied = _options_like(earlier) if earlier and not _converted(reference) else {}
            _convert(trainer, reference, options | copied)


def _warn_of_stale_scores(trainer: Any, recipe: Recipe | None) -> None:
    is_precomputed = getattr(trainer.args, "precompute_ref_log_probs", False)
    if is_precomputed and recipe is not None and not isinstance(recipe, Float8Backward):
        warnings.warn(
            f"the reference's scores were computed before te.prepare, so they may lack the rounding of "
            f"{type(recipe).__name__}; name no recipe, or convert both models before building the trainer",
            stacklevel=3,
        )


def _log_models(trainer: Any, options: dict[str, Any]) -> None:
    layers = candidates(trainer.model)
    recipes = [type(candidate.layer.recipe).__name__ for candidate in layers if candidate.converted]
    under = f" to {' and '.join(dict.fromkeys(recipes))}" if recipes else ""
    has_reference = isinstance(getattr(trainer, "ref_model", None), nn.Module)
    alike = ", and so is the reference model" if has_reference else ""
    log(trainer, f"{len(recipes)} of {len(layers)} layers are converted{under}{alike}")
    if options.get("fuse_loss") is None:
        log(trainer, _loss_choice(trainer, trainer.model)[1])


def _new_model(trainer: Any, stock: Callable[..., nn.Module], *args: Any, **kwargs: Any) -> nn.Module:
    model = stock(*args, **kwargs)
    _convert(trainer, model, getattr(trainer, PREPARED))
    return model


def _predict(
    stock: Callable[..., Any], model: Any, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any
) -> Any:
    with only_the_loss(prediction_loss_only):
        return stock(model, inputs, prediction_loss_only, *args, **kwargs)


def _wrap_methods(trainer: Any) -> None:
    from .optimizer import swap_optimizer

    swap_optimizer(trainer)
    trainer.call_model_init = functools.partial(_new_model, trainer, trainer.call_model_init)
    if not overridden(trainer, "_load_from_checkpoint"):
        trainer._load_from_checkpoint = functools.partial(
            load_checkpoint, trainer, trainer._load_from_checkpoint
        )
    if _loss_choice(trainer, trainer.model)[0] and not overridden(trainer, "prediction_step", "compute_loss"):
        trainer.prediction_step = functools.partial(_predict, trainer.prediction_step)


def _check(trainer: Any, options: dict[str, Any]) -> None:
    home = sys.modules.get("transformers.trainer")
    if home is None or not isinstance(trainer, home.Trainer):
        raise TypeError(
            f"trainer is a {type(trainer).__name__}; it must be a transformers Trainer. For a model, call "
            "te.convert"
        )
    known = list(inspect.signature(convert).parameters)[2:]
    if unknown := options.keys() - known:
        raise TypeError(f"{min(unknown)} is no option of te.prepare, which takes {', '.join(known)}")


def prepare(trainer: Trainer, recipe: Recipe | None = None, **options: Any) -> Trainer:
    """Sets up a transformers `Trainer`, or a subclass such as TRL's, to train in FP8. Call it before `train`.

    It converts the model and any reference model in place, with `recipe` and `options` as for `convert`.
    Given neither, a model that is converted already keeps its layers and recipes. Unless `fuse_loss` is
    given, the loss is fused and padding is skipped where nothing reads the logits. `optim.AdamW` takes the
    place of an AdamW that the trainer makes, with its groups and its clipping. Rank 0 logs what was done.
    """
    _check(trainer, options)
    options = {name: value for name, value in ({"recipe": recipe} | options).items() if value is not None}
    _warn_of_stale_scores(trainer, recipe)
    _convert_with_reference(trainer, options)
    _log_models(trainer, options)
    if not hasattr(trainer, PREPARED):
        _wrap_methods(trainer)
    setattr(trainer, PREPARED, options)
    return trainer
