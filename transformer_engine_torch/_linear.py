"""The dense FP8 layer."""

from typing import Any

import torch
from torch import Tensor, nn

from . import _main_grad, _shared_input
from ._checks import check_count, is_fake
from ._delayed import fitting_history, split_history
from ._eager_linear import eager_linear
from ._layer_checks import check_layer
from ._linear_function import apply_linear
from ._native import is_traced
from ._products import as_rows, like_input
from ._recipes import DENSE_DEFAULT, resolve, resolve_stateless
from ._tensor_parallel import is_distributed, sharded_linear
from .recipe import DelayedScaling, Recipe

_PLAIN = (Tensor, nn.Parameter)  # Others may have symbolic sizes, which the short path cannot cache.


def _linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    recipe: Recipe,
    history: Tensor | None,
    fuses_accumulation: bool,
) -> Tensor:
    eager = not is_traced()
    slot = _shared_input.slot_for(x) if eager and history is None else None
    accumulates = fuses_accumulation and _main_grad.takes_gradient(weight)
    plain = eager and type(x) in _PLAIN and type(weight) in _PLAIN and (bias is None or type(bias) in _PLAIN)
    if plain and slot is None and not accumulates:
        return eager_linear(x, weight, bias, recipe, history)
    if is_distributed(weight) or is_distributed(x):
        if fuses_accumulation and hasattr(weight, "main_grad"):
            raise ValueError(
                "weight is a DTensor with a main_grad; fuse_wgrad_accumulation needs a plain weight"
            )
        return sharded_linear(x, weight, bias, lambda a, w, b: _linear(a, w, b, recipe, history, False))
    dtype = check_layer(x, weight, bias, 2)
    weight, main_grad = _main_grad.prepare(weight) if accumulates else (weight, None)
    rows, xq = as_rows(x), None
    if slot is not None:
        xq = slot.quantized(x, rows, recipe._input, weight.requires_grad and torch.is_grad_enabled())
    histories = split_history(history)
    return like_input(apply_linear(rows, weight, bias, recipe, dtype, None, histories, main_grad, xq), x)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, recipe: Recipe | None = None) -> Tensor:
    """`torch.nn.functional.linear` with all three products in FP8. The default recipe is current scaling."""
    return _linear(x, weight, bias, resolve_stateless(recipe, DENSE_DEFAULT, "te.linear"), None, False)


class Linear(nn.Linear):
    """An `nn.Linear` whose products run in FP8. Its parameters and `state_dict` are those of `nn.Linear`.

    With `fuse_wgrad_accumulation`, a weight that has a `main_grad` buffer gets its gradient added there.
    """

    # Class-level defaults, because `convert` changes a module's class without calling __init__.
    recipe: Recipe = DENSE_DEFAULT
    fuse_wgrad_accumulation: bool = False
    _amax_history: Tensor | None = None  # Not a buffer: it must not be saved, cast or broadcast.

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        recipe: Recipe | None = None,
        fuse_wgrad_accumulation: bool = False,
    ) -> None:
        resolved = resolve(recipe, DENSE_DEFAULT)
        in_features = check_count("in_features", in_features)
        out_features = check_count("out_features", out_features)
        super().__init__(in_features, out_features, bias, device, dtype)
        self.recipe = resolved
        self.fuse_wgrad_accumulation = fuse_wgrad_accumulation

    def forward(self, input: Tensor) -> Tensor:
        recipe = resolve(self.recipe, DENSE_DEFAULT)
        if not isinstance(recipe, DelayedScaling):
            return _linear(input, self.weight, self.bias, recipe, None, self.fuse_wgrad_accumulation)
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._forward_delayed)(input, recipe)
        return self._forward_delayed(input, recipe)

    def _forward_delayed(self, x: Tensor, recipe: DelayedScaling) -> Tensor:
        weight = self.weight
        history = fitting_history(self._amax_history, recipe, weight.device)
        if history is not self._amax_history and not is_fake(history):
            self._amax_history = history
        return _linear(x, weight, self.bias, recipe, history, self.fuse_wgrad_accumulation)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        """The history describes the old weights. It is cleared in place: a CUDA graph may point at it."""
        super()._load_from_state_dict(*args, **kwargs)
        if self._amax_history is not None and not self._amax_history.is_inference():
            self._amax_history.zero_()

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, recipe={self.recipe}"
