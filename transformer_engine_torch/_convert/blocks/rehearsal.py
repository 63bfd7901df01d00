"""Going through a program's steps with placeholders for tensors, to see what its operations would fuse.

None of the model's code runs. A branch whose test needs a tensor or an argument is taken to be false.
"""

import ast
import contextlib
import copy
import functools
import inspect
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any

from torch import Tensor, nn

from . import operations
from .deferred import settle
from .inert import OPERATIONS
from .placeholder import Placeholder
from .program import Program, needed_if_declined
from .steps import Attempt, Branch, Loop, Names, Opaque, Plain, Step, names_in

_CONTAINERS = (nn.Sequential, nn.ModuleList, list, tuple)


class _Attributes(ast.NodeTransformer):
    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        return ast.Call(
            ast.Name("getattr", ast.Load()), [self.visit(node.value), ast.Constant(node.attr)], []
        )


@functools.lru_cache(maxsize=4096)
def _compiled(expression: ast.expr) -> CodeType:
    tree = ast.Expression(_Attributes().visit(copy.deepcopy(expression)))
    return compile(ast.fix_missing_locations(tree), "<rehearsal>", "eval")


class Rehearsal:
    """Of one call. `perform` stands in for the operations, given one's name and arguments."""

    def __init__(
        self, function: FunctionType, perform: Callable[..., Any], unknown: Callable[[], Placeholder]
    ) -> None:
        self.function, self.perform, self.unknown = function, perform, unknown
        self.variables: dict[str, Any] = {OPERATIONS: operations, "getattr": self._attribute}
        self.has_returned = False
        self.result: Any = None

    def run(self, program: Program, *args: Any, **kwargs: Any) -> Any:
        signature = inspect.signature(self.function, follow_wrapped=False)
        try:
            bound = signature.bind_partial(*args, **kwargs)
        except TypeError:
            return self.unknown()
        bound.apply_defaults()
        self.variables.update({name: self.unknown() for name in signature.parameters} | bound.arguments)
        self._steps(program.steps)
        return self.result

    def _attribute(self, owner: object, name: str, *default: object) -> Any:
        """A module's property, such as a parametrized weight, may change its state."""
        if isinstance(owner, nn.Module) and isinstance(getattr(type(owner), name, None), property):
            return self.unknown()
        value = getattr(owner, name, *default)
        return self.unknown() if isinstance(value, Tensor) else value

    def _value(self, expression: ast.expr) -> Any:
        try:
            return eval(_compiled(expression), self.function.__globals__, self.variables)
        except Exception:  # It needs a tensor, or an argument that only a caller has.
            return self.unknown()

    def _settle(self, names: Names) -> None:
        known = sorted(names & self.variables.keys())
        self.variables.update(zip(known, settle(*[self.variables[name] for name in known]), strict=True))

    def _steps(self, steps: list[Step]) -> None:
        for step in steps:
            if self.has_returned:
                return
            match step:
                case Plain(ast.Return(ast.expr() as value)):
                    self.has_returned, self.result = True, self._value(value)
                case Plain(ast.Assign([target], value)):
                    self._assign(target, self._value(value))
                case Opaque(statement):
                    self._opaque(statement, step.live)
                case Attempt():
                    self._attempt(step)
                case Branch(test, body, orelse):
                    self._steps(body if self._is_true(test) else orelse)
                case Loop(name, items, body):
                    children = self._value(items)
                    for self.variables[name] in children if isinstance(children, _CONTAINERS) else ():
                        self._steps(body)

    def _is_true(self, test: ast.expr) -> bool:
        with contextlib.suppress(Exception):
            return bool(self._value(test))
        return False

    def _assign(self, target: Any, value: Any) -> None:
        if isinstance(target, ast.Name):
            self.variables[target.id] = value
            return
        fits = isinstance(value, (tuple, list)) and len(value) == len(target.elts)
        for index, each in enumerate(target.elts):
            self.variables[each.id] = value[index] if fits else self.unknown()

    def _opaque(self, statement: ast.stmt, live: Names) -> None:
        self._settle(live)
        self.variables.update({name: self.unknown() for name in names_in(statement, ast.Store)})
        if isinstance(statement, (ast.Return, ast.Raise)):
            self.has_returned, self.result = True, self.unknown()

    def _arguments(self, expressions: list[ast.expr]) -> Iterator[Any]:
        for each in expressions:
            value = self._value(each.value if isinstance(each, ast.Starred) else each)
            yield from value if isinstance(each, ast.Starred) and isinstance(value, tuple) else [value]

    def _attempt(self, step: Attempt) -> None:
        keywords: dict[str, Any] = {}
        for each in step.keywords:
            value = self._value(each.value)
            keywords.update({each.arg: value} if each.arg else value if isinstance(value, dict) else {})
        live = tuple(self.variables.get(name) for name in sorted(step.live))
        result = self.perform(step.operation, live, *self._arguments(step.arguments), **keywords)
        if result is operations.DECLINED:
            self._settle(needed_if_declined(step))
            result = self.unknown()
        self.variables[step.target] = result
