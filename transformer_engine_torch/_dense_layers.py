"""Converting one dense layer and back: `nn.Linear`, its subclasses, and Hugging Face's `Conv1D`."""

import sys
from typing import Any

from torch import Tensor, nn

from ._class_swap import (
    BUILDERS,
    can_derive,
    derived_class,
    follows_class,
    original_class,
    own_class,
    set_class,
)
from ._linear import Linear, linear
from .recipe import Recipe

WEIGHT_NAMES = ("weight", "bias")
# Present on each layer that `convert` changed: the recipe that it was built with, or None if it had none.
_OWN_RECIPE = "_te_own_recipe"


def _build_conv1d(original: type) -> tuple[tuple[type, ...], dict[str, Any]]:
    def forward(self: Any, x: Tensor) -> Tensor:
        return linear(x, self.weight.t(), self.bias, recipe=self.recipe)

    return (original,), {"forward": forward, "recipe": None}


BUILDERS["conv1d"] = _build_conv1d
BUILDERS["linear"] = lambda original: ((original, Linear), {})  # The subclass's own methods come first.


def _conv1d_class() -> Any:
    return getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", ())


def is_dense(module: nn.Module) -> bool:
    return isinstance(module, (nn.Linear, _conv1d_class()))


def is_converted(layer: nn.Module) -> bool:
    return isinstance(layer, Linear) or own_class(layer) is not original_class(layer)


def smaller_side(layer: Any) -> int:
    if isinstance(layer, nn.Linear):
        return min(layer.in_features, layer.out_features)
    return min(layer.nf, layer.nx if hasattr(layer, "nx") else layer.weight.shape[0])


def class_obstacle(layer: nn.Module) -> str:
    """Why changing the layer's class would lose some behaviour or have no effect, or ""."""
    cls = own_class(layer)
    base = nn.Linear if isinstance(layer, nn.Linear) else _conv1d_class()
    if cls.forward is not base.forward:
        return f"{cls.__name__} has its own forward"
    if not follows_class(layer):
        return "its forward was replaced"
    return "" if can_derive(cls) else f"{cls.__name__} cannot be subclassed safely"


def convert_dense(layer: nn.Module, recipe: Recipe) -> None:
    state = vars(layer)
    if is_converted(layer):
        state.setdefault(_OWN_RECIPE, layer.recipe)
    else:
        cls, kind = own_class(layer), "linear" if isinstance(layer, nn.Linear) else "conv1d"
        set_class(layer, Linear if cls is nn.Linear else derived_class(kind, cls))
        state[_OWN_RECIPE] = None
    state["recipe"] = recipe
    state.pop("_amax_history", None)


def revert_dense(layer: nn.Module) -> bool:
    """False if the layer has to stay converted, because a wrapper holds on to its FP8 `forward`."""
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
    state.pop("_amax_history", None)
    return True
