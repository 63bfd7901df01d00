"""Showing that a `forward` does nothing with its logits but scale, cap, score and return them."""

import ast
import copy
from types import FunctionType
from typing import NamedTuple

import torch

from ..blocks.inert import operation

Path = tuple[str, ...]  # Attributes, from the model on.


class Reading(NamedTuple):
    definition: ast.FunctionDef  # With the head put off until the loss, and None returned for the logits.
    head: str
    factors: tuple[Path, ...]  # What it multiplies or divides the logits by.


class _Refused(Exception):
    pass


class _Rewriter(ast.NodeTransformer):
    """Rewrites each use of the logits that it knows, and raises at any other."""

    def __init__(self, function: FunctionType, logits: str, scorer: str) -> None:
        self.owner, self.logits, self.scorer = function.__code__.co_varnames[0], logits, scorer
        self.has_torch = function.__globals__.get("torch") is torch
        self.heads: list[str] = []
        self.factors: list[Path] = []
        self.caps = 0

    def _is_logits(self, node: ast.AST | None) -> bool:
        return isinstance(node, ast.Name) and node.id == self.logits

    def _path(self, node: ast.expr) -> Path | None:
        if not isinstance(node, ast.Attribute):
            return () if isinstance(node, ast.Name) and node.id == self.owner else None
        path = self._path(node.value)
        return None if path is None else (*path, node.attr)

    def _is_factor(self, node: ast.expr) -> bool:
        if path := self._path(node):
            self.factors.append(path)
        return bool(path) or (isinstance(node, ast.Constant) and type(node.value) in (int, float))

    def _capped(self, operand: ast.expr) -> ast.expr:
        self.caps += 1
        return ast.Call(ast.Attribute(self._value(operand), "tanh", ast.Load()), [], [])

    def _value(self, node: ast.expr) -> ast.expr:
        """Of what is assigned to the logits."""
        match node:
            case ast.Name(self.logits):
                return node
            case ast.BinOp(left, ast.Mult() | ast.Div(), right) if self._is_factor(right):
                return ast.BinOp(self._value(left), node.op, right)
            case ast.BinOp(left, ast.Mult(), right) if self._is_factor(left):
                return ast.BinOp(self._value(right), node.op, left)
            case ast.Call(ast.Attribute(ast.Name("torch"), "tanh"), [operand], []) if self.has_torch:
                return self._capped(operand)
            case ast.Call(ast.Attribute(operand, "tanh"), [], []):
                return self._capped(operand)
            case ast.Call(ast.Attribute(operand, "float" | "contiguous"), [], []):
                return self._value(operand)
            case ast.Call(ast.Attribute(ast.Name(self.owner), name), [x], []):
                self.heads.append(name)
                return operation("Logits", node.func, self.visit(x))
        raise _Refused

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        if len(node.targets) != 1 or not self._is_logits(node.targets[0]):
            return self.generic_visit(node)
        node.value = self._value(node.value)
        return node

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST:
        scales = self._is_logits(node.target) and isinstance(node.op, (ast.Mult, ast.Div))
        return node if scales and self._is_factor(node.value) else self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if self._path(node.func) != (self.scorer,):
            return self.generic_visit(node)
        args = [each if self._is_logits(each) else self.visit(each) for each in node.args]
        keywords = [each if self._is_logits(each.value) else self.visit(each) for each in node.keywords]
        return ast.copy_location(
            operation("score", ast.Name(self.owner, ast.Load()), *args, keywords=keywords), node
        )

    def visit_Return(self, node: ast.Return) -> ast.AST:
        for keyword in node.value.keywords if isinstance(node.value, ast.Call) else ():
            if keyword.arg == "logits" and self._is_logits(keyword.value):
                keyword.value = ast.Constant(None)
        return self.generic_visit(node)

    def visit_If(self, node: ast.If) -> ast.AST:
        """Older models put their result together as a tuple under `if not return_dict`."""
        if ast.unparse(node.test) == "not return_dict" and isinstance(node.body[-1], ast.Return):
            for each in [each for statement in node.body for each in ast.walk(statement)]:
                if isinstance(each, ast.Tuple) and isinstance(each.ctx, ast.Load):
                    each.elts = [ast.Constant(None) if self._is_logits(item) else item for item in each.elts]
        return self.generic_visit(node)

    def _visit_repeated(self, node: ast.AST) -> ast.AST:
        if any(map(self._is_logits, ast.walk(node))):
            raise _Refused
        return node

    visit_For = visit_While = visit_Name = _visit_repeated


def _scored_name(definition: ast.FunctionDef, scorer: str) -> str | None:
    """The variable that is the first argument in the one call of `scorer`."""
    calls = [
        each
        for each in ast.walk(definition)
        if isinstance(each, ast.Call) and isinstance(each.func, ast.Attribute) and each.func.attr == scorer
    ]
    if len(calls) != 1:
        return None
    given = [*calls[0].args, *(each.value for each in calls[0].keywords if each.arg == "logits")]
    return given[0].id if given and isinstance(given[0], ast.Name) else None


def read_forward(function: FunctionType, definition: ast.FunctionDef, scorer: str) -> Reading | str:
    """Or why the logits cannot be put off. `scorer` names the model's attribute that computes the loss."""
    logits = _scored_name(definition, scorer)
    if logits is None:
        return "computes its loss in its own way"
    rewriter, rewritten = _Rewriter(function, logits, scorer), copy.deepcopy(definition)
    try:
        rewritten.body = [rewriter.visit(each) for each in rewritten.body]
        if len(rewriter.heads) != 1 or rewriter.caps > 1 or logits in function.__code__.co_cellvars:
            raise _Refused
    except _Refused:
        return "does more with its logits than scale and cap them"
    return Reading(rewritten, rewriter.heads[0], tuple(rewriter.factors))
