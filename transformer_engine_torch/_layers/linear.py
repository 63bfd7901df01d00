"""The dense FP8 layer."""

import torch
from torch import Tensor, nn

from .._base.checks import check_count
from .._base.torch_internals import NotifiedOfLoads, is_fake
from .._functional.linear import run_linear
from .._functional.recipes import DENSE_DEFAULT, resolve
from ..recipe import DelayedScaling, Recipe


def _fitting_history(history: Tensor | None, recipe: DelayedScaling, device: torch.device) -> Tensor:
    """`history` if it still suits the recipe and the device, or else an empty one."""
    shape = (3, 2 + recipe.amax_history_len)  # As te.h has it; stored models hold this too.
    if (
        history is not None
        and (history.shape, history.device) == (shape, device)
        and not history.is_inference()
    ):
        return history
    with torch.inference_mode(False):  # A first call under inference_mode must not spoil later training.
        return torch.zeros(shape, dtype=torch.float32, device=device)


class Linear(nn.Linear, NotifiedOfLoads):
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
            return run_linear(input, self.weight, self.bias, recipe, None, self.fuse_wgrad_accumulation)
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._forward_delayed)(input, recipe)
        return self._forward_delayed(input, recipe)

    def _forward_delayed(self, x: Tensor, recipe: DelayedScaling) -> Tensor:
        weight = self.weight
        history = _fitting_history(self._amax_history, recipe, weight.device)
        if history is not self._amax_history and not is_fake(history):
            self._amax_history = history
        return run_linear(x, weight, self.bias, recipe, history, self.fuse_wgrad_accumulation)

    def _te_after_load(self) -> None:
        """The history describes the old weights. It is cleared in place: a CUDA graph may point at it."""
        if self._amax_history is not None and not self._amax_history.is_inference():
            self._amax_history.zero_()

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, recipe={self.recipe}"
