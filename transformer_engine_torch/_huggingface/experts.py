"""Hugging Face mixture-of-experts modules, run through transformers' `ExpertsInterface`.

Such a module looks up its implementation in `self.config`, which the whole model, and maybe others, share. A
converted one gets a view of that config which names ours.
"""

import functools
import importlib
import itertools
import sys
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from .._base.checks import FLOATS, INDICES, PARTITIONED, check_same_device, check_shape, check_tensor
from .._base.formats import grouping_skip_reason
from .._base.functions import closure_of
from .._base.layer_checks import output_dtype
from .._base.torch_internals import is_hooked
from .._convert.class_swap import reaches
from .._convert.conventions import adapted_layer, is_defined_as
from .._convert.rule import LayerRule
from .._distributed.tensor_parallel import is_distributed
from .._distributed.zero import whole_shape, with_transpose
from .._functional.grouped_mlp import project_down, project_up
from .._functional.linear import run_grouped
from .._functional.recipes import GROUPED_DEFAULT, NO_FP8
from .._functional.routing import moe_unpermute
from .._functional.routing_autograd import permute_rows
from .._fuse import marks, tracing
from .._fuse.capture import Capture
from .._fuse.choices import recipe_for
from .._fuse.records import begin_call
from .._modules.detours import is_foreign
from .._modules.weight_terms import Term, add_terms, as_adapter, split_weight
from .._ops.routing import route_top_k
from ..recipe import Recipe

_MOE = "transformers.integrations.moe"
_EXPERT_PARALLEL = "transformers.distributed.expert_parallel"
_IMPLEMENTATION = "_transformer_engine_torch"
_DEFAULT_GATE = "_default_apply_gate"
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
        for name, weight in module.named_parameters(recurse=False)
        if not is_lazy(weight) and len(whole_shape(weight)) == 3
    }
    return bool(names) and (
        type(module).__name__.endswith("Experts") or {"gate_up_proj", "down_proj"} <= names
    )


def _dispatches(function: Any) -> bool:
    """Whether this is the `forward` that transformers gives the experts which go through its interface."""
    if not is_defined_as(function, _MOE, "forward"):
        return False
    stock = sys.modules[_MOE].ALL_EXPERTS_FUNCTIONS  # A class may have been given an interface of its own.
    return closure_of(function).get("experts_interface", stock) is stock


def _leads_to_interface(function: Any) -> bool:
    """transformers' expert parallelism wraps the experts' `forward`, and calls it on each rank's tokens."""
    return _dispatches(function) or is_defined_as(function, _EXPERT_PARALLEL, "ep_forward")


class ExpertsRule(LayerRule):
    default_recipe = GROUPED_DEFAULT
    weight_names = WEIGHT_NAMES

    def matches(self, module: nn.Module) -> bool:
        """Includes those that cannot be converted, so that `report` can say why."""
        has_layout = _MOE in sys.modules and all(name in vars(module) for name in _LAYOUT)
        return has_layout or looks_like_experts(module)

    def skip_reason(self, module: Any) -> str:
        """Why the module would not call an implementation that we register."""
        if not _dispatches(type(module).forward) or not all(name in vars(module) for name in _LAYOUT):
            return "its forward does not go through transformers' ExpertsInterface"
        return "" if reaches(module, _leads_to_interface) else "its forward was replaced"

    def is_applied(self, module: Any) -> bool:
        return isinstance(vars(module).get("config"), _ExpertsConfig)

    def is_fp8_forward(self, layer: Any, function: FunctionType) -> bool:
        return _leads_to_interface(function)

    def recipe_skip_reason(self, recipe: Any) -> str:
        if grouping_skip_reason(recipe._casts):
            return "a FormatRecipe whose blocks experts cannot take"
        return super().recipe_skip_reason(recipe)

    def apply(self, layer: Any, recipe: Recipe, fuse: bool) -> None:
        config = layer.config._te_config if self.is_applied(layer) else layer.config
        vars(layer).update(config=_ExpertsConfig(config, fuse), recipe=recipe)

    def undo(self, module: Any) -> bool:
        state = vars(module)
        state["config"] = state["config"]._te_config
        del state["recipe"]
        return True

    def fusion_skip_reason(self, layer: Any) -> str:
        return _fusion_skip_reason(layer) or "the activation is not a known one"

    def note(self, layer: Any, ancestors: list[Any]) -> str:
        """How it runs the adapters of its own parameters, if it has any."""
        wrappers = itertools.takewhile(lambda module: adapted_layer(module) is not None, reversed(ancestors))
        reasons = []
        for wrapper in (module for module in wrappers if hasattr(module, "parameter_name")):
            names = [name for name in wrapper.active_adapters if name in wrapper.lora_A]
            if names and not wrapper.disable_adapters and not wrapper.merged:
                reasons.append(_dense_reason(wrapper, len(names)))
        reason = next(filter(None, reasons), "")
        return f"LoRA runs as a dense 16-bit matrix: {reason}" if reason else "with LoRA" if reasons else ""


def _dense_reason(wrapper: Any, adapters: int) -> str:
    if not hasattr(wrapper, "get_delta_factors"):
        return "PEFT before 0.21 multiplies its factors out"
    if adapters > 1:
        return "PEFT adds up several active adapters"
    return "" if wrapper.num_experts > 1 else "PEFT multiplies out the factors of a single matrix"


def _fusion_skip_reason(module: Any) -> str:
    """Why converted experts cannot run as `moe_mlp` now, or ""."""
    if not module.config._te_fuse:
        return "fuse=False"
    if not getattr(module, "has_gate", True):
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
    is_observed = isinstance(module.act_fn, nn.Module) and is_hooked(module.act_fn)
    return "the activation is hooked" if is_observed else ""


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
    recipe = recipe_for(module, weight, is_grouped=True)

    def multiply(matrices: Tensor) -> Tensor:
        return run_grouped(rows, matrices, counts, bias, recipe, dtype)

    if module.is_transposed and hasattr(weight, PARTITIONED):
        y = with_transpose(weight, recipe, multiply)
    else:
        y = multiply(weight.mT if module.is_transposed else weight)
    if not terms:
        return y
    return add_terms(
        y,
        rows,
        [term.mT if module.is_transposed else term for term in terms],
        lambda x, factor: run_grouped(x, factor, counts, None, NO_FP8),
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
    row_id_map, counts, _ = route_top_k(index, up.weight.shape[0])
    rows = _project(module, up, permute_rows(x, row_id_map, index.numel()), counts)
    rows = module._apply_gate(rows) if getattr(module, "has_gate", True) else module.act_fn(rows)
    rows = _project(module, down, rows, counts)
    if getattr(module, "has_post_expert_norm", False):
        rows = module._apply_post_expert_norm(rows, _row_experts(counts, rows.shape[0]))
    return moe_unpermute(rows, row_id_map, probs, map_type="index")


def _run_gated(
    layer: Any, recipe: Recipe, activation: Any, x: Tensor, index: Tensor, probs: Tensor, up: Any, down: Any
) -> Tensor:
    """`up` and `down` are each a weight and its adapter. Captured, a known activation makes it one step."""
    if not torch.compiler.is_dynamo_compiling() or not tracing.takes_marks():
        gate, other = project_up(recipe, x, index, *up).chunk(2, -1)
        return project_down(recipe, activation(gate) * other, index, probs, *down)
    label = tracing.new_label()
    gate, other = marks.experts_up(x, index, up[0], up[1], label, recipe._key).chunk(2, -1)
    return marks.experts_down(activation(gate) * other, index, probs, down[0], down[1], label)


@functools.cache
def _gated_capture() -> Capture:
    """It is not given the module, to which PEFT gives a new class in every call."""
    return Capture(_run_gated, lambda *arguments: "")  # type: ignore[arg-type]


def _with_adapter(projection: _Projection) -> tuple[Tensor, Any]:
    return projection.weight, as_adapter(projection.terms)


def _experts_forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    is_traced, why = torch.compiler.is_dynamo_compiling(), _fusion_skip_reason(module)
    if not is_traced:
        begin_call(module)
    elif why:
        tracing.leave_graph(why)
    up = _projection(module, "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj")
    down = _projection(module, "down_proj")
    _check_routing(hidden_states, top_k_index)
    if why:
        y = _run_unfused(module, hidden_states, top_k_index, top_k_weights, up, down)
        return y.to(hidden_states.dtype)
    probs = top_k_weights.float() if top_k_weights.dtype == torch.float64 else top_k_weights
    operands = _matched(hidden_states, up.weight), top_k_index, probs, _with_adapter(up), _with_adapter(down)
    arguments = recipe_for(module, up.weight, is_grouped=True), module.act_fn, *operands
    y = _run_gated(module, *arguments) if is_traced else _gated_capture().run(module, (None, *arguments), {})
    return y.to(hidden_states.dtype)
