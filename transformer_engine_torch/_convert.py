"""Converting a model in place, undoing that, and saying what was done."""

import warnings
from collections.abc import Callable
from typing import TypeVar

from torch import nn

from ._linear import Linear
from ._recipes import DENSE_DEFAULT, resolve
from ._report import LayerReport, Table
from .recipe import Recipe

Model = TypeVar("Model", bound=nn.Module)


def _default_reason(layer: nn.Linear, name: str, head: object, min_features: int) -> str:
    if layer is head or name.rpartition(".")[2] == "lm_head":
        return "output head"
    if name.rpartition(".")[2] in ("router", "gate"):
        return "router"
    if min(layer.in_features, layer.out_features) < min_features:
        return f"smaller side is under min_features={min_features}"
    return ""


def convert(
    model: Model,
    recipe: Recipe | None = None,
    *,
    min_features: int = 1024,
    filter_fn: Callable[[nn.Module, str], bool] | None = None,
    fuse: bool = True,
) -> Model:
    """Makes the model's linear layers run in FP8, in place."""
    recipe = resolve(recipe, DENSE_DEFAULT)
    head = getattr(model, "get_output_embeddings", lambda: None)()
    for name, layer in model.named_modules():
        if not isinstance(layer, nn.Linear):
            continue
        if type(layer) not in (nn.Linear, Linear):
            reason = "a subclass"
        elif filter_fn is not None:
            reason = "" if filter_fn(layer, name) else "refused by filter_fn"
        else:
            reason = _default_reason(layer, name, head, min_features)
        if reason:
            vars(layer)["_te_skipped"] = reason
        else:
            layer.__class__ = Linear
            vars(layer).update(recipe=recipe, _amax_history=None)
    if not any(layer.converted for layer in report(model)):
        warnings.warn("te.convert converted nothing; te.report(model) says why", stacklevel=2)
    return model


def revert(model: Model) -> Model:
    """Undoes `convert`, in place."""
    for layer in model.modules():
        vars(layer).pop("_te_skipped", None)
        if type(layer) is Linear:
            layer.__class__ = nn.Linear  # type: ignore[assignment]
            vars(layer).pop("recipe", None)
            vars(layer).pop("_amax_history", None)
    return model


def report(model: nn.Module) -> list[LayerReport]:
    """Every candidate layer, and why each was skipped. It prints as a table."""
    return Table(
        LayerReport(name, True, layer.recipe, "")
        if isinstance(layer, Linear)
        else LayerReport(name, False, None, vars(layer).get("_te_skipped", "not converted"))
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear)
    )
