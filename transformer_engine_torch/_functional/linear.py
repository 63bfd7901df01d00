"""The linear layer under any recipe: plain, batched or grouped."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._base.checks import PLAIN
from .._ops.group_sizes import GroupSizes, sizes_beside
from .._plan.cache import plan_for
from .._plan.nodes import Dense, Graph, Linear, Precision
from ..recipe import Recipe
from . import main_grad
from .norm import NormSpec, check_spec
from .recipes import DENSE_DEFAULT, GROUPED_DEFAULT, precision_fields, resolve_stateless
from .sublayer import run_sublayer

# How the layers above teach this one a tensor subclass: a test for it, and what then runs the layer. That
# gets x, the weight, the bias, and this layer as a function of three plain tensors.
UNWRAPPERS: list[tuple[Callable[[object], bool], Callable[..., Tensor]]] = []


def _describe(setting: tuple[str, Any], x: Any, weight: Any, bias: Any, history: Any) -> Graph:
    """The last slot holds the group sizes instead, for a grouped layer."""
    kind, precision = setting[0], Precision(*setting[1])
    layer = Dense(1, None if bias is None else 2)
    node = Linear(
        0, layer, 4, precision, kind, 3 if kind == "grouped" else None, None if history is None else 3
    )
    return Graph((node,), (4,))


def run_stateless(
    kind: str, precision: tuple[Any, ...], x: Tensor, weight: Tensor, bias: Tensor | None, sizes: Any = None
) -> Tensor:
    """A layer of any kind that writes to no history and no `main_grad`."""
    plan = plan_for(_describe, (kind, precision), (x,), (weight, bias, None))
    sizes = sizes_beside("x", x, sizes, weight.shape[0]) if kind == "grouped" else None
    return plan(x, weight, bias, sizes)[0]


def run_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    recipe: Any,
    history: Tensor | None = None,
    fuses_accumulation: bool = False,
) -> Tensor:
    """`DelayedScaling` needs its `history`."""
    if type(x) not in PLAIN or type(weight) not in PLAIN:
        for is_wrapped, run_wrapped in UNWRAPPERS:
            if is_wrapped(weight) or is_wrapped(x):
                if fuses_accumulation:
                    main_grad.refuse(weight)
                return run_wrapped(x, weight, bias, lambda a, w, b: run_linear(a, w, b, recipe, history))
    if recipe._observe is not None:
        return recipe._observe(x, weight, bias, history=history)
    if history is None and not fuses_accumulation:
        return run_stateless("plain", precision_fields(recipe), x, weight, bias)
    plan = plan_for(_describe, ("plain", precision_fields(recipe, history)), (x,), (weight, bias, history))
    if fuses_accumulation and weight.requires_grad and torch.is_grad_enabled():
        return plan(x, weight, bias, history, accumulator=main_grad.accumulator_of(weight))[0]
    return plan(x, weight, bias, history)[0]


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    recipe: Recipe | None = None,
    norm: NormSpec | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """`residual + F.linear(norm(x), weight, bias)` with all three GEMMs in FP8.

    The default recipe is token scaling.
    """
    recipe = resolve_stateless(recipe, DENSE_DEFAULT, "te.linear")
    if norm is None and residual is None:
        return run_linear(x, weight, bias, recipe)
    return run_sublayer(precision_fields(recipe), x, check_spec("norm", norm), (weight, bias), residual)[0]


def batched_linear(x: Tensor, weight: Tensor, recipe: Recipe, dtype: torch.dtype) -> Tensor:
    """[B, M, K] by [B, N, K], which the caller has checked."""
    if recipe._observe is not None:
        return recipe._observe(x, weight, None, batched_dtype=dtype)
    return run_stateless("batched", precision_fields(recipe, None, dtype), x, weight, None)


def run_grouped(
    x: Tensor,
    weight: Tensor,
    group_sizes: GroupSizes,
    bias: Tensor | None,
    recipe: Recipe,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`dtype` is the output's, in place of the usual one."""
    if recipe._observe is not None:
        return recipe._observe(x, weight, bias, sizes=group_sizes)
    return run_stateless("grouped", precision_fields(recipe, None, dtype), x, weight, bias, group_sizes)


def grouped_linear(
    x: Tensor,
    weight: Tensor,
    group_sizes: GroupSizes,
    bias: Tensor | None = None,
    *,
    recipe: Recipe | None = None,
) -> Tensor:
    """Applies `weight[g]` [out, in] and `bias[g]` to the `g`th group of the rows of `x` [M, in].

    No scale is shared by two groups. Rows past the last group give zeros and influence nothing. The default
    recipe is block scaling.
    """
    recipe = resolve_stateless(recipe, GROUPED_DEFAULT, "te.grouped_linear")
    return run_grouped(x, weight, group_sizes, bias, recipe)
