"""A module's `forward` as steps, and the function that runs them."""

import ast
import copy
import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from .inert import INERT_BUILTINS, OPERATIONS, constant, operation
from .lowering import Lowering
from .source import definition_of, nested_code
from .steps import Attempt, Branch, Loop, Names, Opaque, Plain, Step, reads

_SEES_ITS_FRAME = {"locals", "vars", "eval", "exec", "dir", "_getframe", "currentframe"}
_REFUSED_NODES = (ast.Yield, ast.YieldFrom, ast.Await, ast.NamedExpr, ast.Global, ast.Nonlocal)
_NOT_FOLLOWED = "is written in a way that is not followed"


class Program(NamedTuple):
    """It holds no function, so that caching it keeps no class alive."""

    definition: ast.FunctionDef
    input_name: str  # The one parameter that may be deferred.
    steps: list[Step]


@dataclass(frozen=True)
class Proven:
    """A class's `forward`, as it was when it was read."""

    original: Any
    proven: Any
    function: Any  # `proven`, inside its decorators.
    code: CodeType

    def is_current(self) -> bool:
        """False once the class is patched. Reloading a file in a notebook replaces a function's code."""
        return self.original.forward is self.proven and self.function.__code__ is self.code


@dataclass(frozen=True)
class Rewritten(Proven):
    forward: Callable[..., Any]  # What runs in its place.


_programs: weakref.WeakKeyDictionary[FunctionType, tuple[object, Program | str]] = weakref.WeakKeyDictionary()


def decorators_of(forward: Any) -> list[FunctionType] | None:
    """The wrappers, outermost first, and then the function. None unless each keeps the next in a cell."""
    chain = [forward]
    while isinstance(chain[-1], FunctionType) and (inner := vars(chain[-1]).get("__wrapped__")):
        if inner in chain or not any(_holds(cell, inner) for cell in chain[-1].__closure__ or ()):
            return None
        chain.append(inner)
    return chain if isinstance(chain[-1], FunctionType) else None


def _holds(cell: CellType, value: object) -> bool:
    return cell != CellType() and cell.cell_contents is value


def _is_mangled(node: ast.AST) -> bool:
    name = getattr(node, "attr", None) or getattr(node, "id", "")
    return name.startswith("__") and not name.endswith("__")


def recompilable(function: FunctionType) -> ast.FunctionDef | str:
    """A new tree that `recompiled` gives the same meaning, also with more variables. Or why there is none."""
    definition = definition_of(function)
    if definition is None:
        return "has no source that matches its code"
    unusual = any(map(_is_mangled, ast.walk(definition))) or _SEES_ITS_FRAME & set(function.__code__.co_names)
    return _NOT_FOLLOWED if unusual else definition


def _read(function: FunctionType) -> Program | str:
    code, definition = function.__code__, recompilable(function)
    if isinstance(definition, str):
        return definition
    unusual = any(isinstance(node, _REFUSED_NODES) for node in ast.walk(definition))
    if unusual or code.co_posonlyargcount or code.co_argcount < 2:
        return _NOT_FOLLOWED
    stored = {
        node.id for node in ast.walk(definition) if isinstance(node, ast.Name) and node.id[:4] == "_te_"
    }
    variables = frozenset({*code.co_varnames, *stored} - set(code.co_cellvars))
    builtins = INERT_BUILTINS - variables - function.__globals__.keys()
    return Program(definition, code.co_varnames[1], Lowering(definition, variables, builtins).steps)


def program_of(forward: object) -> Program | str:
    """That of the function inside any decorators, or why there is none."""
    chain = decorators_of(forward)
    if chain is None:
        return "is not a plain function"
    function = chain[-1]
    if _programs.get(function, (None,))[0] is not function.__code__:
        _programs[function] = function.__code__, _read(function)
    return _programs[function][1]


def _tuple(names: Names, context: ast.expr_context) -> ast.Tuple:
    return ast.Tuple([ast.Name(name, context) for name in sorted(names)], context)


def settling(names: Names) -> list[ast.stmt]:
    call = operation("settle", *_tuple(names, ast.Load()).elts)
    return [ast.Assign([_tuple(names, ast.Store())], call)] if names else []


def attempt_call(step: Attempt) -> ast.Call:
    return operation(step.operation, _tuple(step.live, ast.Load()), *step.arguments, keywords=step.keywords)


def needed_if_declined(step: Attempt) -> Names:
    return step.live | (step.deferred & reads(step.original))


def _attempt(step: Attempt) -> list[ast.stmt]:
    target = [ast.Name(step.target, ast.Store())]
    test = ast.Compare(ast.Name(step.target, ast.Load()), [ast.Is()], [constant("DECLINED")])
    fallback = [*settling(needed_if_declined(step)), ast.Assign(target, step.original)]  # type: ignore[arg-type]
    statements = [ast.Assign(target, attempt_call(step)), ast.If(test, fallback, [])]  # type: ignore[arg-type]
    return [ast.copy_location(each, step.original) for each in statements]


def _statements(steps: list[Step]) -> list[ast.stmt]:
    result: list[ast.stmt] = []
    for step in steps:
        match step:
            case Plain(statement):
                result.append(statement)
            case Opaque(statement):
                result += [*(ast.copy_location(each, statement) for each in settling(step.live)), statement]
            case Attempt():
                result += _attempt(step)
            case Branch(test, body, orelse):
                result.append(ast.If(test, _statements(body), _statements(orelse)))
            case Loop(name, items, body):
                result.append(ast.For(ast.Name(name, ast.Store()), items, _statements(body), []))
    return result or [ast.Pass()]


def _like(function: FunctionType, code: Any, closure: list[CellType]) -> FunctionType:
    result = FunctionType(code, function.__globals__, None, function.__defaults__, tuple(closure))
    result.__kwdefaults__ = function.__kwdefaults__
    return result


def recompiled(function: FunctionType, definition: ast.FunctionDef, operations: object) -> FunctionType:
    """Another definition of the function, with its globals, cells and lines."""
    code = function.__code__
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    cells[OPERATIONS] = CellType(operations)
    definition = copy.copy(definition)
    definition.decorator_list = []
    outer: Any = ast.parse(f"def _te_outer({', '.join(cells)}): pass")
    outer.body[0].body = [definition]
    compiled = compile(ast.fix_missing_locations(outer), code.co_filename, "exec", dont_inherit=True)
    inner = next(each for each in nested_code(compiled) if each.co_name == definition.name)
    return _like(function, inner, [cells[name] for name in inner.co_freevars])


def rewritten(function: FunctionType, program: Program, operations: ModuleType) -> FunctionType:
    """Its input and its result may be deferred."""
    definition = copy.copy(program.definition)
    definition.body = _statements(program.steps)
    return recompiled(function, definition, operations)


def with_own_code(function: Any, original: type) -> Any:
    """torch.compile counts recompilations for each code object, so each class gets its own."""
    function.__code__ = function.__code__.replace(co_name=f"{original.__name__}_{function.__name__}")
    return function


def as_forward_of(cls: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    """With code of its own, and the name and the signature of that class's `forward`."""
    return functools.update_wrapper(with_own_code(function, cls), cls.forward, updated=())


def redecorated(chain: list[FunctionType], function: Callable[..., Any]) -> Callable[..., Any]:
    """The chain's wrappers, around `function` in place of its last."""
    for wrapper, inner in zip(chain[-2::-1], chain[::-1], strict=False):
        stand_in = functools.update_wrapper(function, inner)
        cells = [CellType(stand_in) if _holds(cell, inner) else cell for cell in wrapper.__closure__ or ()]
        function = _like(wrapper, wrapper.__code__, cells)
    return function
