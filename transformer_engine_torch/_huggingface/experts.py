"""Hugging Face mixture-of-experts modules, run through transformers' `ExpertsInterface`.

Such a module looks up its implementation in `self.config`, which the whole model, and maybe others, share. A
converted one gets a view of that config which names ours.
"""

import importlib
import sys
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from .._base.checks import FLOATS, INDICES, PARTITIONED, check_same_device, check_shape, check_tensor
from .._base.formats import grouping_obstacle
from .._base.layer_checks import output_dtype
from .._base.torch_internals import is_hooked
from .._convert.class_swap import captured, follows_class
from .._convert.conventions import is_defined_as
from .._convert.proofs.meanings import activation_of
from .._convert.rule import LayerRule
from .._convert.usage.uses import Uses
from .._distributed.tensor_parallel import is_distributed
from .._distributed.zero import whole_shape, with_transpose
from .._functional.linear import run_grouped
from .._functional.moe_mlp import run_moe
from .._functional.recipes import GROUPED_DEFAULT
from .._functional.routing import moe_unpermute
from .._functional.routing_autograd import permute_rows
from .._modules.detours import is_foreign
from .._modules.weight_terms import Term, add_terms, as_adapter, split_weight
from .._ops.routing import route_top_k
from ..recipe import FormatRecipe, Recipe

_MOE = "transformers.integrations.moe"
_IMPLEMENTATION = "_transformer_engine_torch"
_DEFAULT_GATE = "_default_apply_gate"
_HIGH_PRECISION = FormatRecipe(None, None, None)
_LAYOUT = ("config", "has_bias", "is_transposed")
WEIGHT_NAMES = tuple(
    name + end for name in ("gate_up_proj", "gate_proj", "up_proj", "down_proj") for end in ("", "_bias")
)


class _ExpertsConfig:
    """Reads and writes go to the real config, except that the experts implementation always reads as ours.

    Stored models call this as an attribute of the package. Its name and arguments never change.
    """

    _experts_implementation = _IMPLEMENTATION
    _te_config: Any
    _te_fuse: bool

    def __init__(self, config: Any, fuse: bool) -> None:
        vars(self).update(_te_config=config, _te_fuse=fuse)
        importlib.import_module(_MOE).ALL_EXPERTS_FUNCTIONS.register(_IMPLEMENTATION, _experts_forward)

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("__", "_te_")):
            raise AttributeError(name)
        return getattr(self._te_config, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._te_config, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._te_config, self._te_fuse)


def looks_like_experts(module: nn.Module) -> bool:
    """Whatever its class, since a kernel library may have replaced that."""
    names = {
        name
        for name, each in module.named_parameters(recurse=False)
        if not is_lazy(each) and len(whole_shape(each)) == 3
    }
    return bool(names) and (
        type(module).__name__.endswith("Experts") or {"gate_up_proj", "down_proj"} <= names
    )


def _dispatches(function: Any) -> bool:
    interface = getattr(sys.modules.get(_MOE), "ALL_EXPERTS_FUNCTIONS", None)
    if interface is not None and any(value is interface for value in captured(function).values()):
        return True
    # Early versions read the interface as a global.
    return is_defined_as(function, _MOE, "forward") and "ALL_EXPERTS_FUNCTIONS" in function.__code__.co_names


class ExpertsRule(LayerRule):
    default_recipe = GROUPED_DEFAULT
    weight_names = WEIGHT_NAMES

    def matches(self, module: nn.Module) -> bool:
        """Includes those that cannot be converted, so that `report` can say why."""
        has_layout = _MOE in sys.modules and all(name in vars(module) for name in _LAYOUT)
        return has_layout or looks_like_experts(module)

    def obstacle(self, module: Any) -> str:
        """Why the module would not call an implementation that we register."""
        if not _dispatches(type(module).forward) or not all(name in vars(module) for name in _LAYOUT):
            return "its forward does not go through transformers' ExpertsInterface"
        is_reached = follows_class(module) or any(map(_dispatches, Uses(module).functions))
        return "" if is_reached else "its forward was replaced"

    def is_applied(self, module: Any) -> bool:
        return isinstance(vars(module).get("config"), _ExpertsConfig)

    def is_fp8_forward(self, layer: Any, function: FunctionType) -> bool:
        return _dispatches(function)

    def recipe_obstacle(self, recipe: Any) -> str:
        if grouping_obstacle(recipe._casts):
            return "a FormatRecipe whose blocks experts cannot take"
        return super().recipe_obstacle(recipe)

    def apply(self, layer: Any, recipe: Recipe, fuse: bool) -> None:
        config = layer.config._te_config if self.is_applied(layer) else layer.config
        vars(layer).setdefault("has_gate", True)  # Early versions have only gated experts, and do not say so.
        vars(layer).update(config=_ExpertsConfig(config, fuse), recipe=recipe)

    def undo(self, module: Any) -> bool:
        state = vars(module)
        state["config"] = state["config"]._te_config
        del state["recipe"]
        return True

    def note(self, layer: Any) -> str:
        why = _fusion_obstacle(layer)
        return f"unfused: {why}" if why else "fused: moe_mlp"


def _fusion_obstacle(module: Any) -> str:
    """Why converted experts cannot run as `moe_mlp` now, or ""."""
    if not module.config._te_fuse:
        return "fuse=False"
    if not module.has_gate:
        return "the experts have no gate"
    if module.has_bias:
        return "the experts have biases"
    if module.is_transposed or not getattr(module, "is_concatenated", True):
        return "the weights are transposed or interleaved"
    if getattr(module, "has_post_expert_norm", False):
        return "a norm follows each expert"
    default_gate = getattr(sys.modules[_MOE], _DEFAULT_GATE, None)
    if type(module)._apply_gate is not default_gate or "_apply_gate" in module.__dict__:
        return "the experts have their own _apply_gate"
    if isinstance(module.act_fn, nn.Module) and is_hooked(module.act_fn):
        return "the activation is hooked"
    return "" if activation_of(module.act_fn) else "the activation is not a known one"


class _Projection(NamedTuple):
    name: str
    weight: Tensor
    terms: tuple[Term, ...]


def _projection(module: Any, name: str) -> _Projection:
    weight, terms = split_weight(module, name)
    if is_distributed(weight):
        raise TypeError("the experts' weights are DTensors during the call; FP8 experts need local weights")
    if is_foreign(weight):
        raise TypeError(
            f"a weight of the experts is a {type(weight).__name__}; FP8 experts need plain tensors, so "
            "call te.revert on them"
        )
    return _Projection(name, weight, terms)


def _project(module: Any, projection: _Projection, rows: Tensor, counts: Tensor) -> Tensor:
    name, weight, terms = projection
    bias = getattr(module, name + "_bias") if module.has_bias else None
    rows, dtype = _matched(rows, weight), torch.float32 if terms else None

    def multiply(matrices: Tensor) -> Tensor:
        return run_grouped(rows, matrices, counts, bias, module.recipe, dtype)

    if module.is_transposed and hasattr(weight, PARTITIONED):
        y = with_transpose(weight, module.recipe, multiply)
    else:
        y = multiply(weight.mT if module.is_transposed else weight)
    if not terms:
        return y
    return add_terms(
        y,
        rows,
        [term.mT if module.is_transposed else term for term in terms],
        lambda x, factor: run_grouped(x, factor, counts, None, _HIGH_PRECISION),
        output_dtype(rows),
    )


def _matched(x: Tensor, weight: Tensor) -> Tensor:
    """transformers' own implementations accept an input of another dtype than the weights'."""
    return x if torch.is_autocast_enabled(x.device.type) else x.to(weight.dtype)


def _row_experts(counts: Tensor, rows: int) -> Tensor:
    """Each row's expert; unused rows get the last."""
    positions = torch.arange(rows, device=counts.device)
    return torch.searchsorted(counts.cumsum(0), positions, right=True).clamp(max=counts.shape[0] - 1)


def _check_routing(x: Tensor, index: Tensor) -> None:
    check_tensor("hidden_states", x, FLOATS, axes=2)
    check_tensor("top_k_index", index, INDICES, axes=2)
    check_shape("top_k_index", index, (x.shape[0], index.shape[1]))
    check_same_device("hidden_states", x, top_k_index=index)


def _run_unfused(
    module: Any, x: Tensor, index: Tensor, probs: Tensor, up: _Projection, down: _Projection
) -> Tensor:
    _check_routing(x, index)
    row_id_map, counts, _ = route_top_k(index, up.weight.shape[0])
    rows = _project(module, up, permute_rows(x, row_id_map, index.numel()), counts)
    rows = _project(
        module, down, module._apply_gate(rows) if module.has_gate else module.act_fn(rows), counts
    )
    if getattr(module, "has_post_expert_norm", False):
        rows = module._apply_post_expert_norm(rows, _row_experts(counts, rows.shape[0]))
    return moe_unpermute(rows, row_id_map, probs, map_type="index")


def _experts_forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    up, down = (
        _projection(module, "gate_up_proj" if module.has_gate else "up_proj"),
        _projection(module, "down_proj"),
    )
    if _fusion_obstacle(module):
        y = _run_unfused(module, hidden_states, top_k_index, top_k_weights, up, down)
    else:
        activation = activation_of(module.act_fn)
        assert activation is not None
        x, weights = _matched(hidden_states, up.weight), (up.weight, down.weight)
        adapters = (as_adapter(up.terms), as_adapter(down.terms)) if up.terms or down.terms else ()
        y = run_moe(module.recipe, activation.name, x, top_k_index, top_k_weights, weights, adapters)
    return y.to(hidden_states.dtype)
