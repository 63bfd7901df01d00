"""Which recipe a call uses, and whether a device runs it natively."""

import torch

from .._base.extension import extension
from ..recipe import DelayedScaling, Float8BlockScaling, Float8CurrentScaling, MXFP8BlockScaling, Recipe

DENSE_DEFAULT = Float8CurrentScaling()
GROUPED_DEFAULT = Float8BlockScaling()
DOT_DEFAULT = MXFP8BlockScaling()


def resolve(recipe: Recipe | None, default: Recipe) -> Recipe:
    if recipe is None:
        return default
    if not isinstance(recipe, Recipe) or type(recipe) is Recipe:
        raise TypeError(
            f"recipe is {recipe!r}; it must be None or an instance such as te.Float8CurrentScaling()"
        )
    return recipe


def resolve_stateless(recipe: Recipe | None, default: Recipe, caller: str) -> Recipe:
    if isinstance(recipe, DelayedScaling):
        raise ValueError(
            f"recipe is DelayedScaling, whose history only te.Linear holds; {caller} needs another recipe, "
            "such as Float8CurrentScaling"
        )
    return resolve(recipe, default)


def support(recipe: Recipe | None, device: torch.device | str | int) -> str:
    """`"native"` if the recipe's dense products run on the device's FP8 units, else `"emulated"`."""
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
        native = all(extension.is_native_on_cuda(index, *cast[1:]) for cast in recipe._casts)
    return "native" if native else "emulated"
