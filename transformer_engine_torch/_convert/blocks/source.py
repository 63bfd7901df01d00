"""The syntax tree of a function, as it really runs."""

import __future__

import ast
import inspect
import linecache
import warnings
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

from ..proofs.purity import is_straight


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def _compiles_to(statements: list[ast.stmt], code: CodeType) -> bool:
    flags = code.co_flags & __future__.annotations.compiler_flag
    module = compile(ast.Module(statements, []), code.co_filename, "exec", flags, dont_inherit=True)
    return code in nested_code(module)


def _from_file(function: FunctionType) -> ast.FunctionDef | None:
    """None unless the text compiles to the very code that runs: a file may have changed since its import."""
    code = function.__code__
    linecache.checkcache(code.co_filename)
    statements = ast.parse("".join(linecache.getlines(code.co_filename, function.__globals__))).body
    for statement in statements:
        if (statement.end_lineno or 0) < code.co_firstlineno:
            continue
        for node in ast.walk(statement):
            if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
                first_line = min([node.lineno, *(each.lineno for each in node.decorator_list)])
                if first_line == code.co_firstlineno:
                    # A notebook compiles each statement alone, which gives other instructions.
                    return node if _compiles_to(statements, code) or _compiles_to([statement], code) else None
    return None


class _Symbol:
    """A value in a straight line of code. Each use of it appends a statement; any other raises."""

    __slots__ = ("_te_lines", "_te_text")

    def __init__(self, lines: list[str], text: str) -> None:
        self._te_lines, self._te_text = lines, text

    def __repr__(self) -> str:
        return self._te_text

    def _te_assign(self, expression: str) -> "_Symbol":
        name = f"_te_value{len(self._te_lines)}"
        self._te_lines.append(f"{name} = {expression}")
        return _Symbol(self._te_lines, name)

    def __getattr__(self, name: str) -> "_Symbol":
        return self._te_assign(f"{self!r}.{name}")

    def __call__(self, *args: Any, **kwargs: Any) -> "_Symbol":
        arguments = [*map(repr, args), *(f"{name}={value!r}" for name, value in kwargs.items())]
        return self._te_assign(f"{self!r}({', '.join(arguments)})")

    def __add__(self, other: object) -> "_Symbol":
        return self._te_assign(f"{self!r} + {other!r}")

    def __mul__(self, other: object) -> "_Symbol":
        return self._te_assign(f"{self!r} * {other!r}")

    def __imul__(self, other: object) -> "_Symbol":
        result = self._te_assign(repr(self))
        self._te_lines.append(f"{result!r} *= {other!r}")
        return result

    def _te_refuse(self, *operands: object) -> Any:
        raise TypeError

    __iadd__ = __bool__ = __format__ = __hash__ = _te_refuse


def _from_trace(function: FunctionType) -> ast.FunctionDef | None:
    """For code from a prompt or from `exec`, if it is a line of calls, sums and products."""
    code, signature = function.__code__, inspect.signature(function, follow_wrapped=False)
    if not is_straight(code) or len(signature.parameters) != code.co_argcount or code.co_posonlyargcount:
        return None
    if any(name.startswith("__") for name in code.co_names):  # A symbol has such attributes of its own.
        return None
    lines: list[str] = []
    symbols = {name: _Symbol(lines, name) for name in code.co_names}
    try:
        result = FunctionType(code, symbols)(*(_Symbol(lines, name) for name in signature.parameters))
    except (AttributeError, TypeError):
        return None
    body = "; ".join([*lines, f"return {result!r}"])
    tree: Any = ast.parse(f"def forward({', '.join(signature.parameters)}): {body}").body[0]
    return ast.increment_lineno(tree, code.co_firstlineno - 1)


def definition_of(function: FunctionType) -> ast.FunctionDef | None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Importing the file has given them.
        try:
            return _from_file(function) or _from_trace(function)
        except SyntaxError:
            return None
