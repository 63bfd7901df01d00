"""Experts that give every expert as many rows, and multiply them by `torch.bmm`, as Llama 4's do.

The module's own `forward` runs, with each such GEMM by one of its weights redirected to FP8.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._base.checks import PARTITIONED
from .._base.layer_checks import output_dtype
from .._base.patches import as_it_is
from .._base.torch_internals import parametrizations_of
from .._convert.class_swap import Subclass
from .._convert.rule import DerivingRule
from .._distributed.tensor_parallel import is_distributed
from .._distributed.zero import whole_shape, with_transpose
from .._functional.einsum import einsum
from .._functional.linear import batched_linear
from .._functional.recipes import GROUPED_DEFAULT
from .._fuse import tracing
from .._fuse.choices import recipe_for
from .._fuse.records import begin_call
from .._modules.detours import is_foreign
from .._modules.weight_terms import add_terms, split_weight
from .._weights.scaled import ScaledWeight
from .experts import WEIGHT_NAMES, looks_like_experts
from .wrapping import LAST_CALL, OPERATORS, StandIn, wrapping_subclass

_MATRICES = tuple(name for name in WEIGHT_NAMES if not name.endswith("bias"))


def _gemm(
    module: Any, rows: Tensor, weight: Tensor, is_transposed: bool, dtype: torch.dtype | None = None
) -> Tensor:
    """By the weight or its transpose. `dtype` is the output's, in place of the usual one."""
    if is_distributed(weight):
        raise TypeError("the experts' weights are DTensors during the call; FP8 experts need local weights")
    if is_foreign(weight):
        return torch.bmm(rows, weight.mT if is_transposed else weight)
    recipe = recipe_for(module, weight, is_grouped=True)
    if not (is_transposed or dtype or isinstance(weight, ScaledWeight) or hasattr(weight, PARTITIONED)):
        return einsum("etk,ekn->etn", rows, weight, recipe=recipe)  # It may copy the weight.
    usual = output_dtype(rows, weight=weight)
    multiply = functools.partial(batched_linear, rows, recipe=recipe, dtype=dtype or usual)
    if is_transposed:
        return multiply(weight)
    return with_transpose(weight, recipe, multiply) if hasattr(weight, PARTITIONED) else multiply(weight.mT)


def _gemm_with_terms(module: Any, name: str, rows: Tensor, is_transposed: bool) -> Tensor:
    weight, terms = split_weight(module, name)
    if not terms:
        return _gemm(module, rows, weight, is_transposed)
    y = _gemm(module, rows, weight, is_transposed, torch.float32)
    terms = terms if is_transposed else tuple([term.mT for term in terms])
    return add_terms(y, rows, terms, lambda x, factor: torch.bmm(x, factor.mT), output_dtype(rows))


class _Weight:
    """Stands in for a weight or its transpose during one call. Any use but `torch.bmm` gets the real one."""

    def __init__(self, module: Any, name: str, gemms: list[str], is_transposed: bool = False) -> None:
        self._module, self._name, self._gemms, self._is_transposed = module, name, gemms, is_transposed

    @property
    def mT(self) -> "_Weight":
        return _Weight(self._module, self._name, self._gemms, not self._is_transposed)

    def transpose(self, dim0: int, dim1: int) -> Any:
        swaps_last = (dim0, dim1) in ((1, 2), (2, 1), (-1, -2), (-2, -1))
        return self.mT if swaps_last else _read(self).transpose(dim0, dim1)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(_read(self), name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (torch.bmm, Tensor.bmm) and len(args) == 2 and type(args[1]) is cls and not kwargs:
            rows, weight = args
            weight._gemms.append(weight._name)
            return _gemm_with_terms(weight._module, weight._name, _read(rows), weight._is_transposed)
        return function(*_read(args), **{name: _read(value) for name, value in (kwargs or {}).items()})


def _read(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)([_read(item) for item in value])
    if type(value) is not _Weight:
        return value
    weight = getattr(value._module, value._name)
    return weight.mT if value._is_transposed else weight


def _forwarded(name: str) -> Callable[..., Any]:
    return lambda weight, *args: getattr(_read(weight), name)(*_read(args))


for _operator in OPERATORS:
    setattr(_Weight, _operator, _forwarded(_operator))


class _Experts(StandIn):
    """The `self` of one call. Its owner is the list of the GEMMs that were redirected."""

    def __getattr__(self, name: str) -> Any:
        if name in _MATRICES and _has(self._te_module, name):
            return _Weight(self._te_module, name, self._te_owner)
        return super().__getattr__(name)


def _has(module: nn.Module, name: str) -> bool:
    """Evaluates no parametrization."""
    return parametrizations_of(module, name) is not None or isinstance(getattr(module, name, None), Tensor)


def _has_bmm_layout(module: nn.Module) -> bool:
    """Whether its weights are [experts, in, out]. Without a joined gate, their transposes pass too."""
    shapes = {name: whole_shape(weight) for name, weight in module.named_parameters(recurse=False)}
    up, down = shapes.get("gate_up_proj", shapes.get("up_proj", ())), shapes.get("down_proj", ())
    halves = 2 if "gate_up_proj" in shapes else 1
    return len(down) == 3 and tuple(up) == (down[0], down[2], halves * down[1])


class BatchedExpertsRule(DerivingRule):
    kind = "batched experts"
    default_recipe = GROUPED_DEFAULT
    weight_names = WEIGHT_NAMES

    def matches(self, module: nn.Module) -> bool:
        if self.is_applied(module):
            return True
        is_free = "is_transposed" not in vars(module)  # Of transformers' experts interface.
        return is_free and looks_like_experts(module) and _has_bmm_layout(module)

    def fp8_skip_reason(self, layer: Any) -> str:
        is_current = layer._te_replaces.is_current()
        return getattr(layer, LAST_CALL) if is_current else f"{type(layer).__name__}.forward is patched"

    def undo(self, layer: Any) -> bool:
        vars(layer).pop(LAST_CALL, None)
        return super().undo(layer)

    def subclass(self, original: Any) -> Subclass:
        replaced = as_it_is(original)

        def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
            if not replaced.is_current():  # A kernel library's patch needs real weights.
                return original.forward(self, *args, **kwargs)
            if torch.compiler.is_dynamo_compiling():
                tracing.leave_graph("its experts run by themselves")
            else:
                begin_call(self)
            gemms: list[str] = []
            output = original.forward(_Experts(self, gemms), *args, **kwargs)
            note = "" if gemms else "its last call made no torch.bmm by its weights"
            if note != getattr(self, LAST_CALL):  # A compiled checkpoint allows no write.
                setattr(self, LAST_CALL, note)
            return output

        return wrapping_subclass(original, forward, _te_replaces=replaced)
