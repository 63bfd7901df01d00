"""Experts that give every expert as many rows, and multiply them by `torch.bmm`, as Llama 4's do.

The module's own `forward` runs, with each such product by one of its weights in FP8.
"""

import ast
import copy
import functools
import sys
from typing import Any

import torch
from torch import Tensor, nn

from .._base.checks import PARTITIONED
from .._base.layer_checks import output_dtype
from .._convert.blocks.inert import operation
from .._convert.blocks.program import (
    Rewritten,
    as_forward_of,
    decorators_of,
    program_of,
    recompiled,
    redecorated,
)
from .._convert.class_swap import Subclass, original_class, own_class, plain_forward
from .._convert.rule import DerivingRule
from .._distributed.tensor_parallel import is_distributed
from .._distributed.zero import with_transpose
from .._functional.einsum import einsum
from .._functional.linear import batched_linear
from .._functional.recipes import GROUPED_DEFAULT
from .._modules.detours import is_foreign
from .._modules.weight_terms import add_terms, is_parametrized_fp8, split_weight
from .._weights.scaled import ScaledWeight
from .experts import WEIGHT_NAMES, looks_like_experts


def _product(module: Any, rows: Tensor, weight: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """`dtype` is the output's, in place of the usual one."""
    if is_distributed(weight):
        raise TypeError("the experts' weights are DTensors during the call; FP8 experts need local weights")
    if is_foreign(weight):
        return torch.bmm(rows, weight)
    if dtype or isinstance(weight, ScaledWeight) or hasattr(weight, PARTITIONED):  # `einsum` might copy it.
        usual = output_dtype(rows, weight=weight)
        multiply = functools.partial(batched_linear, rows, recipe=module.recipe, dtype=dtype or usual)
        return (
            with_transpose(weight, module.recipe, multiply)
            if hasattr(weight, PARTITIONED)
            else multiply(weight.mT)
        )
    return einsum("etk,ekn->etn", rows, weight, recipe=module.recipe)


def product_by_name(module: Any, name: str, rows: Tensor) -> Tensor:
    weight, terms = split_weight(module, name)
    if not terms:
        return _product(module, rows, weight)
    y, transposed = _product(module, rows, weight, torch.float32), [term.mT for term in terms]
    return add_terms(y, rows, transposed, lambda x, factor: torch.bmm(x, factor.mT), output_dtype(rows))


def product(module: Any, name: str, rows: Tensor, derived: Tensor) -> Tensor:
    """By something that `forward` makes of a weight. Terms that are added to FP8 cannot be told from that."""
    return torch.bmm(rows, derived) if is_parametrized_fp8(module, name) else _product(module, rows, derived)


class _Products(ast.NodeTransformer):
    def __init__(self, module: str) -> None:
        self.module, self.count = module, 0

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if ast.unparse(node.func) != "torch.bmm" or len(node.args) != 2 or node.keywords:
            return node
        path = ast.unparse(node.args[1]).split(".")
        if path[:2] not in [[self.module, name] for name in WEIGHT_NAMES]:
            return node
        self.count += 1
        function, operands = ("product_by_name", node.args[:1]) if len(path) == 2 else ("product", node.args)
        call = operation(function, ast.Name(self.module, ast.Load()), ast.Constant(path[1]), *operands)
        return ast.copy_location(call, node)


def _fp8_forward(original: type) -> Rewritten | None:
    forward = plain_forward(original)
    chain = decorators_of(forward)
    if (
        chain is None
        or "bmm" not in chain[-1].__code__.co_names
        or chain[-1].__globals__.get("torch") is not torch
    ):
        return None
    program, products = program_of(forward), _Products(chain[-1].__code__.co_varnames[0])
    if isinstance(program, str):
        return None
    definition = products.visit(copy.deepcopy(program.definition))
    if not products.count:
        return None
    in_fp8 = redecorated(chain, recompiled(chain[-1], definition, sys.modules[__name__]))
    return Rewritten(original, forward, chain[-1], chain[-1].__code__, in_fp8)


class BatchedExpertsRule(DerivingRule):
    kind = "batched experts"
    default_recipe = GROUPED_DEFAULT
    weight_names = WEIGHT_NAMES

    def matches(self, module: nn.Module) -> bool:
        if self.is_applied(module):
            return True
        is_free = "is_transposed" not in vars(module) and looks_like_experts(module)  # Of the interface.
        return is_free and _fp8_forward(original_class(module)) is not None

    def lapse(self, layer: Any) -> str:
        in_fp8 = vars(own_class(layer)).get("_te_in_fp8")
        return "" if in_fp8 and in_fp8.is_current() else f"{type(layer).__name__}.forward is patched"

    def subclass(self, original: Any) -> Subclass:
        in_fp8 = _fp8_forward(original)
        if in_fp8 is None:  # A stored model names a class whose code has changed.
            return (original,), {}

        def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
            return (in_fp8.forward if in_fp8.is_current() else original.forward)(self, *args, **kwargs)

        return (original,), {"forward": as_forward_of(original, forward), "_te_in_fp8": in_fp8}
