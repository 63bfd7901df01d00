"""Expressions that may run while values are deferred: they read attributes and compute, but call nothing."""

import ast
import copy

from .steps import Names

OPERATIONS = "_te_operations"  # The name under which rewritten code knows that module.

_NODES = (
    *(ast.Name, ast.Constant, ast.Attribute, ast.Subscript, ast.Slice, ast.Tuple, ast.List, ast.Starred),
    *(ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.IfExp, ast.JoinedStr, ast.FormattedValue),
    *(ast.expr_context, ast.operator, ast.unaryop, ast.boolop, ast.cmpop),
)
INERT_BUILTINS = frozenset({"getattr", "hasattr", "isinstance", "len"})
_SHAPE_METHODS = ("size", "dim")
_SHAPE_ATTRIBUTES = ("shape", "ndim", "device", *_SHAPE_METHODS)


def constant(name: str) -> ast.expr:
    return ast.Attribute(ast.Name(OPERATIONS, ast.Load()), name, ast.Load())


def operation(name: str, *arguments: ast.expr, keywords: list[ast.keyword] | None = None) -> ast.Call:
    return ast.Call(constant(name), list(arguments), keywords or [])


def _is_inert(node: ast.AST, builtins: Names) -> bool:
    if not isinstance(node, ast.Call):
        return isinstance(node, _NODES)
    if isinstance(node.func, ast.Name):
        return node.func.id in builtins
    return isinstance(node.func, ast.Attribute) and node.func.attr in _SHAPE_METHODS


class _Shapes(ast.NodeTransformer):
    """Lets a deferred value tell its shape, and that it is not None. Notes any other use."""

    def __init__(self, deferred: Names) -> None:
        self.deferred, self.needs_value = deferred, False

    def _is_deferred(self, node: ast.AST) -> bool:
        return isinstance(node, ast.Name) and node.id in self.deferred

    def visit_Name(self, node: ast.Name) -> ast.AST:
        self.needs_value = self.needs_value or self._is_deferred(node)
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if self._is_deferred(node.value) and node.attr in _SHAPE_ATTRIBUTES:
            return ast.Attribute(operation("shaped", node.value), node.attr, ast.Load())
        return self.generic_visit(node)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        match node:
            case ast.Compare(ast.Name(), [ast.Is() | ast.IsNot()], [ast.Constant(None)]):
                return node
        return self.generic_visit(node)


def as_inert(expression: ast.expr, deferred: Names, builtins: Names) -> ast.expr | None:
    """The expression as it can run while these variables are deferred, or None if it cannot."""
    if not all(_is_inert(node, builtins) for node in ast.walk(expression)):
        return None
    shapes = _Shapes(deferred)
    result = shapes.visit(copy.deepcopy(expression))
    return None if shapes.needs_value else result
