"""Which recipe a call uses, and whether a device runs it natively."""

from typing import Any

import torch

from .._base.extension import extension
from .._base.formats import Cast
from .._plan.nodes import Precision
from ..recipe import (
    DelayedScaling,
    Float8BlockScaling,
    Float8TokenScaling,
    FormatRecipe,
    MXFP8BlockScaling,
    Recipe,
)

DENSE_DEFAULT = Float8TokenScaling()
GROUPED_DEFAULT = Float8BlockScaling()
DOT_DEFAULT = MXFP8BlockScaling()
NO_FP8 = FormatRecipe(None, None, None)


def resolve(recipe: Recipe | None, default: Recipe) -> Recipe:
    if recipe is None:
        return default
    if not isinstance(recipe, Recipe):
        raise TypeError(
            f"recipe is {recipe!r}; it must be None or an instance such as te.Float8CurrentScaling()"
        )
    if recipe._observe is None and not hasattr(recipe, "_casts"):  # An observer notes who reads those.
        raise TypeError(
            f"recipe is a bare {type(recipe).__name__}, which names no formats; it must be an instance "
            "such as te.Float8CurrentScaling(), or a te.FormatRecipe of your own formats"
        )
    return recipe


def resolve_stateless(recipe: Recipe | None, default: Recipe, caller: str) -> Recipe:
    if isinstance(recipe, DelayedScaling):
        raise ValueError(
            f"recipe is DelayedScaling, whose history only te.Linear holds; {caller} needs another recipe, "
            "such as Float8CurrentScaling"
        )
    return resolve(recipe, default)


def precision_fields(
    recipe: Any, history: object = None, dtype: torch.dtype | None = None
) -> tuple[Any, ...]:
    """The fields of a `Precision`, which a plan's key holds. `DelayedScaling` comes with a `history`."""
    delayed = None if history is None else (recipe.margin, recipe.amax_compute_algo == "most_recent")
    return recipe._casts, dtype, delayed


def precision_of(recipe: Any, history: object = None, dtype: torch.dtype | None = None) -> Precision:
    return Precision(*precision_fields(recipe, history, dtype))


def _lacks_hardware(a: Cast, b: Cast) -> bool:
    return a.dtype == b.dtype == torch.float8_e5m2


def support(recipe: Recipe | None, device: torch.device | str | int) -> str:
    """`"native"` if the recipe's dense FP8 GEMMs run on the device's FP8 units, else `"emulated"`."""
    recipe = resolve(recipe, DENSE_DEFAULT)
    try:
        device = torch.device(device)
    except RuntimeError as error:
        raise ValueError(f"device is {device!r}: {error}") from None
    if device.type == "cpu":
        return "emulated"
    if device.type != "cuda":
        raise ValueError(f"device is {device}; it must be the CPU or a CUDA device")
    if not extension.with_cuda:
        raise ValueError(f"device is {device}, but transformer_engine_torch was built CPU-only")
    if (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device is {device}, but torch sees {torch.cuda.device_count()} CUDA devices")
    with torch.cuda.device(device):
        index = torch.cuda.current_device()
        native = all(extension.is_native_on_cuda(index, *cast[1:]) for cast in recipe._casts if cast.dtype)
    pairs = zip(recipe._casts[::2], recipe._casts[1::2], strict=True)
    return "native" if native and not any(_lacks_hardware(*pair) for pair in pairs) else "emulated"
