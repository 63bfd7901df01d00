"""A model that does not look for packed sequences in positions that it has just counted out itself.

transformers' mask builders look by reading the GPU. That wait, once a step, keeps the host from queueing the
next forward while the GPU is still busy with the last backward.
"""

import ast
import sys
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from .._base.torch_internals import version_of
from .._convert.blocks.inert import OPERATIONS
from .._convert.blocks.program import (
    Rewritten,
    as_forward_of,
    decorators_of,
    recompilable,
    recompiled,
    redecorated,
)
from .._convert.blocks.steps import names_in
from .._convert.class_swap import Subclass, forward_runs, kind_of, original_class, own_class, plain_forward
from .._convert.conventions import is_defined_as, passes_values_on
from .._convert.rule import FusionRule

_HOME = "transformers.masking_utils"
_BUILDERS = {"create_causal_mask", "create_sliding_window_causal_mask", "create_chunked_causal_mask"}
_HELPERS = "_preprocess_mask_arguments", "find_packed_sequence_indices"  # Through which they read positions.

# The builders that were found to be transformers' own, each with the helpers that it had then.
_stock: list[tuple[Any, ...]] = []


def _is_stock(builder: Any) -> bool:
    """Whether it builds the same mask from consecutive positions as from none."""
    helpers = tuple(map(getattr(sys.modules.get(_HOME), "__dict__", {}).get, _HELPERS))
    if (builder, helpers) in _stock:
        return True
    chain = decorators_of(builder)
    if chain is None or not all(map(passes_values_on, chain[:-1])):
        return False
    is_builder = any(is_defined_as(chain[-1], _HOME, name) for name in _BUILDERS)
    has_helpers = all(is_defined_as(each, _HOME, name) for each, name in zip(helpers, _HELPERS, strict=True))
    if is_builder and has_helpers:
        _stock.append((builder, helpers))
    return is_builder and has_helpers


class _Masks:
    """Of one call. It knows the positions by identity and version, so later code may do anything to them."""

    positions: Tensor | None = None
    version = 0

    def counted(self, positions: Any, start: object) -> None:
        if type(positions) is Tensor and type(start) is int and start == 0 and not positions.is_inference():
            self.positions, self.version = positions, version_of(positions)

    def build(self, builder: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = kwargs.get("position_ids")
        is_counted = given is not None and given is self.positions and version_of(given) == self.version
        if is_counted and _is_stock(builder):
            kwargs["position_ids"] = None
        return builder(*args, **kwargs)


def _is_range(node: ast.expr) -> bool:
    match node:
        case ast.Call(ast.Attribute(ast.Name("torch"), "arange"), [length], [ast.keyword("device")]):
            return not isinstance(length, ast.Starred)
    return False


def _counting_start(node: ast.If) -> str | None:
    """The name of the first position, if the branch ends by making one row of consecutive ones."""
    match node.body[-2:]:
        case [
            ast.Assign([ast.Name("position_ids")], ast.BinOp(count, ast.Add(), ast.Name(start))),
            ast.Assign() as last,
        ] if _is_range(count) and ast.unparse(last) == "position_ids = position_ids.unsqueeze(0)":
            return start
    return None


class _Rewriter(ast.NodeTransformer):
    """Notes the positions where they are counted, and calls each builder through `_Masks.build`."""

    def __init__(self, definition: ast.FunctionDef) -> None:
        self.counts, self.builders = False, set(_BUILDERS)
        for node in ast.walk(definition):  # Some models first choose a builder.
            if isinstance(node, ast.Assign) and names_in(node.value, ast.Load) & _BUILDERS:
                self.builders |= names_in(node, ast.Store)

    def visit_If(self, node: ast.If) -> ast.AST:
        self.generic_visit(node)
        if start := _counting_start(node):
            self.counts = True
            node.body.append(_parsed(f"_te_masks.counted(position_ids, {start})", node))
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.func, ast.Name) and node.func.id in self.builders:
            node.func, node.args = _parsed("_te_masks.build", node).value, [node.func, *node.args]
        return node


def _parsed(text: str, place: ast.AST) -> Any:
    statement = ast.parse(text).body[0]
    for node in ast.walk(statement):
        ast.copy_location(node, place)
    return statement


def _rewritten(original: type) -> Rewritten | None:
    chain = decorators_of(plain_forward(original))
    if chain is None or _BUILDERS.isdisjoint(chain[-1].__code__.co_names):
        return None
    function = chain[-1]
    definition = recompilable(function)
    if isinstance(definition, str) or function.__globals__.get("torch") is not torch:
        return None
    rewriter = _Rewriter(definition)
    body = [rewriter.visit(each) for each in definition.body]
    if not rewriter.counts:
        return None
    definition.body = [_parsed(f"_te_masks = {OPERATIONS}.Masks()", body[0]), *body]
    forward = recompiled(function, definition, SimpleNamespace(Masks=_Masks))
    return Rewritten(original, chain[0], function, function.__code__, redecorated(chain, forward))


class PositionsRule(FusionRule):
    kind = "positions"

    def models_around(self, model: nn.Module, layers: set[int]) -> Iterator[nn.Module]:
        """Those that hold one of these layers, and that no other rule has given a subclass."""
        for module in model.modules():
            is_free = kind_of(own_class(module)) in (None, self.kind)
            if is_free and _rewritten(original_class(module)) and layers & set(map(id, module.modules())):
                yield module

    def subclass(self, original: Any) -> Subclass:
        rewritten = _rewritten(original)
        if rewritten is None:  # A stored model names a class whose code has changed.
            return (original,), {}

        def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
            runs = not torch.compiler.is_compiling() and rewritten.is_current()
            return (rewritten.forward if runs else original.forward)(self, *args, **kwargs)

        return (original,), {"forward": as_forward_of(original, forward), "_te_positions": rewritten}

    def skips_check(self, module: nn.Module) -> bool:
        rewritten = vars(own_class(module)).get("_te_positions")
        if rewritten is None or not rewritten.is_current() or not forward_runs(module):
            return False
        names = _BUILDERS.intersection(rewritten.function.__code__.co_names)
        return all(_is_stock(rewritten.function.__globals__.get(name)) for name in names)
