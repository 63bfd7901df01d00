"""Reading from bytecode that a function has no branch and no effect, and what it depends on."""

import dis
import functools
import inspect
import math
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch import nn
from torch.nn import functional

_MODULES = (torch, nn, functional, math)
# Functions and methods that are smooth or show their kink near zero, and that keep their gradient.
_STEP_NAMES = (
    "add sub mul div neg pow square sqrt rsqrt erf tanh sigmoid silu gelu relu mean var rms_norm layer_norm "
    "cat concat stack chunk split unbind unsqueeze flatten unflatten reshape view contiguous "
    "to type type_as float dtype shape size"
)
_STEPS = frozenset(_STEP_NAMES.split())
_REFUSED_OPCODES = ("JUMP", "STORE_GLOBAL", "STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE", "DELETE", "IMPORT")
_TESTS = ("COMPARE_OP", "IS_OP", "CONTAINS_OP", "MAKE_FUNCTION")
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_SELF = object()


def is_straight(code: CodeType) -> bool:
    """Whether every call runs the same instructions, and those store nothing but local variables."""
    return not (code.co_freevars or code.co_flags & _RESUMABLE) and not any(
        step.opcode in dis.hasjrel or step.opname.startswith(_REFUSED_OPCODES + _TESTS)
        for step in dis.get_instructions(code)
    )


def _is_torch_step(function: Any) -> bool:
    if isinstance(function, FunctionType):
        native = any(function.__globals__ is vars(each) for each in (functional, torch.functional))
    else:
        native = isinstance(function, BuiltinFunctionType)
    return native and function.__name__ in _STEPS


class Reading:
    """What some code depends on. It holds no function of a class, which might keep that class alive."""

    def __init__(self) -> None:
        self.is_pure = True
        self.attributes: list[str] = []  # Of the module, other than its methods.
        self.methods: dict[str, CodeType | None] = {}
        self.original: CodeType | None = None  # Of the `forward` that a derived class stands in for.
        self.code: CodeType | None = None  # Of a function that is read by itself.
        self.steps: set[str] = set()
        self.numbers: set[float] = set()
        self.globals: list[tuple[dict[str, Any], str, object]] = []
        self.proofs: dict[Any, Any] = {}  # What the code was shown to compute, by its settings.

    def is_current(self, cls: Any = None) -> bool:
        """False if something that was read has been patched since."""
        for namespace, name, value in self.globals:
            if namespace.get(name) is not value:
                return False
        for name, code in self.methods.items():
            if getattr(getattr(cls, name, None), "__code__", None) is not code:
                return False
        return self.original is None or getattr(cls._te_original.forward, "__code__", None) is self.original

    def add_value(self, value: object) -> None:
        if isinstance(value, float):
            self.numbers.add(value)
        elif type(value) is functools.partial:
            for each in (value.func, *value.args, *value.keywords.values()):
                self.add_value(each)
        elif _is_torch_step(value):
            self.steps.add(value.__name__)  # type: ignore[attr-defined]
        elif isinstance(value, FunctionType):
            self.add_function(value)
        elif not (value is None or isinstance(value, (int, str, torch.dtype)) or _is_module(value)):
            self.is_pure = False

    def add_function(self, function: FunctionType, cls: type | None = None) -> None:
        """With a class, the function's first argument is an instance of it."""
        code = function.__code__
        self.is_pure = self.is_pure and is_straight(code)
        self.numbers.update(each for each in code.co_consts if isinstance(each, float))
        top: object = None  # Of the stack, where that is known.
        for step in dis.get_instructions(code):
            if not self.is_pure:
                return
            if step.opname == "LOAD_GLOBAL":
                top = self._add_global(function.__globals__, step.argval)
            elif step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                top = self._add_attribute(top, step.argval, cls)
            elif step.opname != "EXTENDED_ARG":
                name = step.argval[-1] if isinstance(step.argval, tuple) and step.argval else step.argval
                top = _SELF if cls and "LOAD_FAST" in step.opname and name == code.co_varnames[0] else None

    def _add_global(self, namespace: dict[str, Any], name: str) -> object:
        value = namespace.get(name)
        if not any(namespace is each[0] and name == each[1] for each in self.globals):
            self.globals.append((namespace, name, value))
            self.add_value(NotImplemented if value is None else value)
        return value

    def _add_attribute(self, owner: object, name: str, cls: Any) -> object:
        if isinstance(owner, ModuleType):
            return self._add_global(vars(owner), name)
        if owner is not _SELF:
            self.steps.add(name)
            self.is_pure = self.is_pure and name in _STEPS
        elif name not in self.methods and name not in self.attributes:
            self._add_member(cls, name)
        return None

    def _add_member(self, cls: type, name: str) -> None:
        member = inspect.getattr_static(cls, name, None)
        if isinstance(member, FunctionType):
            self.methods[name] = member.__code__
            self.add_function(member, cls)
        else:
            self.attributes.append(name)
            self.is_pure = self.is_pure and not hasattr(member, "__get__")  # A property is code of its own.


def _is_module(value: object) -> bool:
    return any(value is each for each in _MODULES)
