"""The dense FP8 layer."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .._base.checks import FLOATS, PARTITIONED, PLAIN, check_count
from .._base.layer_checks import check_layer
from .._base.patches import Replaced, as_it_is
from .._base.torch_internals import NotifiedOfLoads, is_fake
from .._functional.linear import run_linear
from .._functional.main_grad import is_decided_late
from .._functional.recipes import DENSE_DEFAULT, resolve
from .._fuse import marks, tracing
from .._fuse.choices import WITHOUT_FP8, chosen, recipe_for
from .._fuse.records import begin_call
from .._weights.scaled import ScaledWeight
from ..recipe import DelayedScaling, Recipe
from .detours import is_foreign, run_nested
from .weight_terms import add_terms, is_parametrized_fp8, split_weight

TORCH_LINEAR = as_it_is(nn.Linear)  # Before anyone patches it.
CONVERTED = "_te_height"  # An attribute of each layer that `convert` changed. Stored models name it.


class DenseLayer(NotifiedOfLoads):
    """The state of a dense FP8 layer.

    These are class-level defaults, because `convert` changes a module's class without calling `__init__`.
    """

    recipe: Recipe = DENSE_DEFAULT
    fuse_wgrad_accumulation: bool = False
    _amax_history: Tensor | None = None  # Not a buffer: it must not be saved, cast or broadcast.
    _te_is_unfused: bool = False  # Whether it was converted with `fuse=False`.
    _te_is_transposed: bool = False  # Whether `weight` is [in, out].
    _te_replaces: Replaced = TORCH_LINEAR
    _te_own_recipe: Any = DENSE_DEFAULT  # None on a layer that was not built as an FP8 one.

    def _te_after_load(self) -> None:
        """The history describes the old weights. It is cleared in place: a CUDA graph may point at it."""
        if self._amax_history is not None and not self._amax_history.is_inference():
            self._amax_history.zero_()


def _has_history(layer: DenseLayer, recipe: DelayedScaling, device: torch.device) -> bool:
    history = layer._amax_history
    return (
        history is not None and history.shape[1] == 2 + recipe.amax_history_len and history.device == device
    )


def history_of(layer: DenseLayer, recipe: DelayedScaling, device: torch.device) -> Tensor:
    """The layer's amax history, if it still suits the recipe and the device, or else a new one."""
    history: Any = layer._amax_history
    if not _has_history(layer, recipe, device) or history.is_inference():
        shape = (3, 2 + recipe.amax_history_len)  # As te.h has it; stored models hold this too.
        with torch.inference_mode(False):  # A first call under inference_mode must not spoil later training.
            history = torch.zeros(shape, dtype=torch.float32, device=device)
        if not is_fake(history):
            layer._amax_history = history
    return history


def makes_history(layer: Any) -> bool:
    """Creates the layer's amax history ahead of a capture. Returns whether it needed a new one."""
    weight, before = next(layer.parameters(), None), layer._amax_history
    if isinstance(layer.recipe, DelayedScaling) and weight is not None:
        history_of(layer, layer.recipe, weight.device)
    return layer._amax_history is not before


def _run_delayed(
    layer: DenseLayer, x: Tensor, weight: Tensor, bias: Tensor | None, recipe: DelayedScaling
) -> Tensor:
    history = history_of(layer, recipe, weight.device)
    return run_linear(x, weight, bias, recipe, history, layer.fuse_wgrad_accumulation)


def follows_patch(layer: DenseLayer) -> bool:
    """Whether the `forward` that converting replaced has been patched since. The patch then runs."""
    return layer._te_own_recipe is None and not layer._te_replaces.is_current()


def _cannot_be_viewed(layer: DenseLayer, weight: Tensor) -> bool:
    """Whether a view of the weight would lack its `main_grad`, or keep alive what ZeRO-3 has gathered."""
    return (layer.fuse_wgrad_accumulation and weight.requires_grad) or hasattr(weight, PARTITIONED)


def _run_with_terms(layer: Any, x: Tensor, bias: Tensor | None, recipe: Recipe) -> Tensor:
    weight, terms = split_weight(layer, "weight")
    if layer._te_is_transposed:
        weight, terms = weight.t(), tuple([term.mT for term in terms])
    dtype = check_layer(x, weight, bias, 2)
    with torch.autocast(x.device.type, enabled=False):
        y = run_linear(x.float(), weight.float(), None if bias is None else bias.float(), recipe)
    return add_terms(y, x, terms, functional.linear, dtype)


def skip_reason(layer: Any, weight: Any, bias: Any) -> str:
    """Why a layer runs by itself and is in no plan, or ""."""
    if layer._te_is_unfused:
        return "fuse=False"
    if layer.fuse_wgrad_accumulation:
        return "it has fuse_wgrad_accumulation"
    if type(weight) is not nn.Parameter and is_parametrized_fp8(layer, "weight"):
        return "its weight is stored in FP8 and parametrized"
    for tensor in (weight,) if bias is None else (weight, bias):
        if type(tensor) not in PLAIN and not isinstance(tensor, ScaledWeight):
            return f"it has a parameter that is a {type(tensor).__name__}"
    return ""


def _marked(
    layer: Any, x: Tensor, weight: Tensor, bias: Tensor | None, recipe: Any, casts: bool
) -> Tensor | None:
    """While Dynamo traces: the layer as a mark in the graph. None if it must be traced as it is."""
    history, is_ours = None, tracing.is_our_capture()
    reason = skip_reason(layer, weight, bias)
    if type(x) not in PLAIN or x.is_nested or not (x.is_cuda or x.is_cpu):
        reason = "its input is not a plain tensor"
    elif not isinstance(recipe, Recipe) or type(recipe) is Recipe or recipe._observe is not None:
        reason = "it has no recipe of its own"
    elif recipe._choice in WITHOUT_FP8 and weight.dtype not in FLOATS:
        reason = "no kernel takes its dtype"
    elif isinstance(recipe, DelayedScaling):
        history = layer._amax_history
        reason = reason if is_ours and _has_history(layer, recipe, x.device) else "it has no history"
    if reason:
        tracing.leave_graph(reason)
    elif is_ours or (hasattr(layer, CONVERTED) and tracing.takes_marks()):
        return marks.linear(x, weight, bias, history, tracing.new_label(), recipe._key, casts=casts)
    return None


def _run_cast(layer: DenseLayer, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Under autocast the kernels read a wider weight as it is. Autocast has no float32."""
    if x.dtype is torch.float32:
        return run_dense(layer, x, weight.float(), None if bias is None else bias.float())
    with torch.autocast("cuda" if x.is_cuda else "cpu", x.dtype, cache_enabled=False):
        return run_dense(layer, x, weight, bias)


def run_dense(
    layer: DenseLayer, x: Tensor, weight: Tensor, bias: Tensor | None, casts: bool = False
) -> Tensor:
    """With `casts`, the parameters count as cast to the input's dtype, as they would under autocast."""
    if follows_patch(layer):
        return layer._te_replaces.cls.forward(layer, x)
    recipe = recipe_for(layer, weight)
    if not torch.compiler.is_dynamo_compiling():
        begin_call(layer)
    elif (y := _marked(layer, x, weight, bias, recipe, casts)) is not None:
        return y
    if casts:
        return _run_cast(layer, x, weight, bias)
    recipe = resolve(recipe, DENSE_DEFAULT)
    if (recipe._choice in WITHOUT_FP8 and not layer.fuse_wgrad_accumulation) or is_foreign(weight):
        return functional.linear(x, weight, bias)
    if isinstance(x, Tensor) and x.is_nested:
        return run_nested(x, lambda rows: run_dense(layer, rows, weight, bias))
    if type(weight) is not nn.Parameter and is_parametrized_fp8(layer, "weight"):
        return _run_with_terms(layer, x, bias, recipe)
    if "forward" in layer.__dict__ and type(weight) is nn.Parameter and not _cannot_be_viewed(layer, weight):
        weight = weight.view_as(weight)  # A wrapper may give the parameter other data before backward.
    if not isinstance(recipe, DelayedScaling):
        if not layer.fuse_wgrad_accumulation:
            return run_linear(x, weight, bias, recipe)
        is_eager = torch.compiler.is_compiling() and is_decided_late(weight)
        return (torch.compiler.disable(run_linear) if is_eager else run_linear)(
            x, weight, bias, recipe, None, True
        )
    run = torch.compiler.disable(_run_delayed) if torch.compiler.is_compiling() else _run_delayed
    return run(layer, x, weight, bias, recipe)


def refuse_misplaced_recipe(**arguments: object) -> None:
    for name, value in arguments.items():
        if isinstance(value, Recipe) or (isinstance(value, type) and issubclass(value, Recipe)):
            raise TypeError(f"{name} is {value!r}; a recipe must be passed by keyword, as recipe=")


class Linear(nn.Linear, DenseLayer):
    """An `nn.Linear` whose GEMMs run in FP8. Its parameters and `state_dict` are those of `nn.Linear`.

    With `fuse_wgrad_accumulation`, a weight that has a `main_grad` buffer, or a `get_main_grad()` that gives
    one in backward, gets its gradient added there.
    """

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
        refuse_misplaced_recipe(bias=bias, device=device, dtype=dtype)
        super().__init__(in_features, out_features, bias, device, dtype)
        self.recipe = chosen(resolved, "")
        self.fuse_wgrad_accumulation = fuse_wgrad_accumulation

    def forward(self, input: Tensor) -> Tensor:
        return run_dense(self, input, self.weight, self.bias)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, recipe={self.recipe}"


STOCK_FORWARD = Linear.forward  # As it is before anyone patches it.
