"""Turning a function's statements into steps, with one operation in each and the order of evaluation kept."""

import ast
import copy
import itertools
from collections.abc import Iterator
from contextlib import contextmanager

from .inert import as_inert, constant, operation
from .steps import Attempt, Branch, Loop, Names, Opaque, Plain, Step, mark_live, names_in

_LAYOUT_METHODS = ("view", "reshape", "transpose", "permute", "contiguous")
_CUTTING_METHODS = ("split", "chunk")
_OPERATORS = {ast.Add: "add", ast.Mult: "multiply"}
_TEMPORARY = "_te_"


def _load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def _assign(name: str, value: ast.expr) -> ast.Assign:
    return ast.Assign([ast.Name(name, ast.Store())], value)


def _root(node: ast.expr) -> str | None:
    """The variable that a chain of attributes and items begins with."""
    while isinstance(node, (ast.Attribute, ast.Subscript)):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None


def _ends(steps: list[Step]) -> bool:
    return bool(steps) and isinstance(getattr(steps[-1], "statement", None), (ast.Return, ast.Raise))


class Lowering:
    """Only `variables` hold deferred values: those locals that no inner function can see."""

    def __init__(self, definition: ast.FunctionDef, variables: Names, builtins: Names) -> None:
        self.variables, self.builtins = variables, builtins
        parameters = [each.arg for each in definition.args.args]
        self.self_name, self.bound = parameters[0], frozenset(parameters)
        self.deferred = variables & set(parameters[1:2])
        self.steps: list[Step] = []
        self.counter = itertools.count()
        self.place: ast.AST = definition
        self._statements(definition.body)
        mark_live(self.steps, frozenset())

    # ---- Emitting ----

    def _located(self, statement: ast.stmt) -> ast.stmt:
        return statement if hasattr(statement, "lineno") else ast.copy_location(statement, self.place)

    def _plain(self, statement: ast.stmt) -> None:
        self.steps.append(Plain(self._located(statement)))

    def _opaque(self, statement: ast.stmt) -> None:
        self.steps.append(Opaque(self._located(statement), self.deferred))
        self.deferred = frozenset()

    def _release(self, used: ast.AST) -> None:
        """A temporary is read once, and must not keep its tensor for longer than the original code did."""
        names = sorted(name for name in names_in(used, ast.Load) if name.removeprefix(_TEMPORARY).isdigit())
        if names:
            self._plain(ast.Delete([ast.Name(name, ast.Del()) for name in names]))
            self.deferred -= set(names)

    def _temporary(self) -> str:
        return f"{_TEMPORARY}{next(self.counter)}"

    def _computed(self, expression: ast.expr) -> ast.expr:
        name = self._temporary()
        self._opaque(_assign(name, expression))
        self._release(expression)
        return _load(name)

    def _attempt(
        self,
        name: str,
        arguments: list[ast.expr],
        original: ast.expr,
        keywords: list[ast.keyword] | None = None,
    ) -> ast.expr:
        target = self._temporary()
        original = ast.copy_location(original, self.place)
        self.steps.append(Attempt(target, name, arguments, keywords or [], original, self.deferred))
        self.deferred |= {target}
        self._release(original)
        return _load(target)

    # ---- Expressions ----

    def _is_deferred(self, node: ast.expr) -> bool:
        return isinstance(node, ast.Name) and node.id in self.deferred

    def _inert(self, node: ast.expr) -> ast.expr | None:
        return as_inert(node, self.deferred, self.builtins)

    def _value(self, node: ast.expr) -> ast.expr:
        """Emits the steps that lead to it. What is left is a variable, deferred or not, or is inert."""
        if isinstance(node, ast.Name):
            return node
        if inert := self._inert(node):
            return inert
        match node:
            case ast.Call():
                return self._call(node)
            case ast.BinOp(left, operator, right):
                operands = [self._operand(left), self._operand(right)]
                original = ast.BinOp(operands[0], operator, operands[1])
                return self._on_deferred(_OPERATORS.get(type(operator)), operands, original)
            case ast.Subscript(value, index) if self._inert(index):
                operands = [self._operand(value), self._operand(index)]
                return self._on_deferred(
                    "item", operands, ast.Subscript(operands[0], operands[1], ast.Load())
                )
            case ast.Tuple(items) if not any(isinstance(each, ast.Starred) for each in items):
                operands = [self._operand(each) for each in items]
                return self._on_deferred("pack", operands, ast.Tuple(operands, ast.Load()))
        return self._computed(node)

    def _on_deferred(self, name: str | None, operands: list[ast.expr], original: ast.expr) -> ast.expr:
        if name and any(map(self._is_deferred, operands)):
            return self._attempt(name, operands, original)
        return self._computed(original)

    def _operand(self, node: ast.expr) -> ast.expr:
        """A constant or a variable, so that it keeps its value whatever is evaluated next."""
        if isinstance(node, ast.Starred):
            return ast.Starred(self._operand(ast.Tuple([node], ast.Load())), ast.Load())
        value = self._value(node)
        if isinstance(value, ast.Constant) or (isinstance(value, ast.Name) and self._is_variable(value.id)):
            return value
        name = self._temporary()
        self._plain(_assign(name, value))
        return _load(name)

    def _is_variable(self, name: str) -> bool:
        return name in self.variables or name.startswith(_TEMPORARY)

    def _is_tensor_method(self, function: ast.expr) -> bool:
        """Whether it is looked up on a computed value, which may be deferred."""
        return isinstance(function, ast.Attribute) and (
            self._is_deferred(function.value) or not self._inert(function.value)
        )

    def _callee(self, function: ast.expr, subject: ast.expr) -> ast.expr:
        """None in place of a method, such as a tensor's."""
        owner = function.value if isinstance(function, ast.Attribute) else None
        if owner is None or (isinstance(owner, ast.Name) and owner.id == self.self_name):
            return subject
        return ast.IfExp(
            operation("is_a", self._inert(owner) or owner, constant("OWNERS")), subject, ast.Constant(None)
        )

    def _call(self, node: ast.Call) -> ast.expr:
        if not node.args and not node.keywords and not self._is_tensor_method(node.func):
            return self._computed(node)
        method = node.func.attr if self._is_tensor_method(node.func) else None  # type: ignore[attr-defined]
        subject = self._operand(node.func.value if method else node.func)  # type: ignore[attr-defined]
        args = [self._operand(each) for each in node.args]
        keywords = [ast.keyword(each.arg, self._operand(each.value)) for each in node.keywords]
        original = ast.Call(ast.Attribute(subject, method, ast.Load()) if method else subject, args, keywords)
        given = [*args, *(each.value for each in keywords)]
        if method is None:
            may_be_module = _root(node.func) == self.self_name or (
                isinstance(subject, ast.Name) and subject is node.func
            )
            takes_self = isinstance(given[0], ast.Name) and given[0].id == self.self_name
            if (may_be_module and not takes_self) or self._is_deferred(given[0]):
                return self._attempt("call", [self._callee(node.func, subject), *args], original, keywords)
        elif self._is_deferred(subject) and not any(map(self._is_deferred, given)):
            if method in _LAYOUT_METHODS and not keywords:
                return self._attempt("rearrange", [subject, ast.Constant(method), *args], original)
            if method in _CUTTING_METHODS:
                return self._attempt("cut", [subject, ast.Constant(method), *args], original, keywords)
        return self._computed(original)

    # ---- Statements ----

    def _statements(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            self.place = statement
            if not self._lowered(statement):
                self._opaque(statement)
                self.bound -= names_in(statement, ast.Del)

    def _lowered(self, statement: ast.stmt) -> bool:
        match statement:
            case ast.Expr(ast.Constant()) | ast.Pass():
                pass
            case ast.Assert(test) if (inert := self._inert(test)) and not statement.msg:
                self._plain(ast.Assert(inert, None))
            case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.expr() as value):
                self._assignment(target, self._value(value))
            case ast.AugAssign(ast.Name(name), ast.Mult(), value) if name in self.deferred:
                operands = [_load(name), self._operand(value)]
                result = self._attempt("multiply_in_place", operands, operation("imul", *operands))
                self._assignment(statement.target, result)
            case ast.AugAssign(ast.Name(name), operator, value) if name in self.variables:
                update = ast.AugAssign(statement.target, operator, self._operand(value))
                self._opaque(update)
                self._release(update)
            case ast.Return(ast.expr() as value):
                self._plain(ast.Return(self._value(value)))
            case ast.If():
                self._branch(statement)
            case ast.For(ast.Name(name), items, _, []) if self._can_loop(statement, name):
                self._loop(name, items, statement.body)
            case _:
                return False
        return True

    def _assignment(self, target: ast.expr, value: ast.expr) -> None:
        targets = target.elts if isinstance(target, ast.Tuple) else [target]
        names = {each.id for each in targets if isinstance(each, ast.Name) and each.id in self.variables}
        if not all(isinstance(each, ast.Name) and each.id in names for each in targets):
            self._opaque(ast.Assign([target], value))
        else:
            if self._is_deferred(value) and isinstance(target, ast.Tuple):
                value = self._attempt("unpack", [value], copy.copy(value))
            self._plain(ast.Assign([target], value))
            self.deferred = self.deferred | names if self._is_deferred(value) else self.deferred - names
        self.bound |= names
        self._release(value)

    @contextmanager
    def _into(self, steps: list[Step]) -> Iterator[None]:
        outer, self.steps = self.steps, steps
        yield
        self.steps = outer

    def _settle_unbound(self, steps: list[Step], deferred: Names, bound: Names) -> Names:
        """Where paths join, a variable that one of them left unset cannot be looked into."""
        if deferred - bound:
            steps.append(Opaque(self._located(ast.Pass()), deferred, only_for=deferred - bound))
        return deferred & bound

    def _branch(self, node: ast.If) -> None:
        branch = Branch(self._inert(node.test) or self._computed(node.test))
        self.steps.append(branch)
        start, ends = (self.deferred, self.bound), []
        for steps, statements in ((branch.body, node.body), (branch.orelse, node.orelse)):
            self.deferred, self.bound = start
            with self._into(steps):
                self._statements(statements)
            ends += [] if _ends(steps) else [(steps, self.deferred, self.bound)]
        self.bound = frozenset.intersection(*[each[2] for each in ends] or [self.bound])
        self.deferred = frozenset().union(*[self._settle_unbound(*each[:2], self.bound) for each in ends])

    def _can_loop(self, node: ast.For, name: str) -> bool:
        """Only over the module or an attribute of it, whose iteration is taken to run no code of note."""
        leaves = any(isinstance(each, (ast.Break, ast.Continue, ast.Delete)) for each in ast.walk(node))
        over_children = _root(node.iter) == self.self_name and self._inert(node.iter) is not None
        return over_children and name in self.variables and not leaves

    def _loop(self, name: str, items: ast.expr, body: list[ast.stmt]) -> None:
        loop, bound = Loop(name, self._inert(items) or items), self.bound
        self.steps.append(loop)
        assigned = frozenset().union(*(names_in(each, ast.Store) for each in body))
        deferred = self.deferred | (assigned & bound & self.variables)
        self.deferred, self.bound = deferred - {name}, bound | {name}
        with self._into(loop.body):
            self._statements(body)
        self._settle_unbound(loop.body, self.deferred, bound)
        self.deferred, self.bound = deferred, bound
