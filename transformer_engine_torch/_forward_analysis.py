"""What a module's `forward` does with its children, read from its code and never from their names."""

import dis
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_PURE_GLOBALS = (torch, nn, functional, functional.silu, functional.gelu, torch.mul, torch.rsqrt)
_PURE_ATTRIBUTES = ("nn", "functional", "silu", "gelu", "mul", "rsqrt", "float32")
_IMPURE_OPCODES = (
    "STORE_GLOBAL",
    "DELETE_GLOBAL",
    "STORE_ATTR",
    "DELETE_ATTR",
    "IMPORT_NAME",
    "MAKE_FUNCTION",
)


class GatedForward(NamedTuple):
    """Attribute names in `down(act(gate(x)) * up(x))`."""

    gate: str
    up: str
    down: str
    act: str | None  # None where the code calls a torch function itself...
    activation: str | None  # ...which is then this one.


class _Value:
    """A traced result. Whatever it does not define raises, which ends the proof."""

    def __init__(self, trace: list["_Value"], kind: str, name: str, *inputs: "_Value") -> None:
        if not all(isinstance(each, _Value) for each in inputs):
            raise TypeError
        self.trace, self.kind, self.name, self.inputs = trace, kind, name, inputs
        trace.append(self)

    def mul(self, other: "_Value") -> "_Value":
        return _Value(self.trace, "product", "", self, other)

    __mul__ = mul

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> "_Value":
        if function is torch.mul and not kwargs:
            return cls.mul(*args)
        if function is functional.silu:
            return _Value(args[0].trace, "function", "silu", *args)
        if function is functional.gelu and kwargs == {"approximate": "tanh"}:
            return _Value(args[0].trace, "function", "gelu_tanh", *args)
        raise TypeError


class _Self:
    """Stands in for the module: every attribute is an opaque function of one value, and none can be set."""

    __slots__ = ()

    def __getattr__(self, name: str) -> Callable[[_Value], _Value]:
        return lambda x, /: _Value(x.trace, "child", name, x)


def is_straight_line(function: FunctionType) -> bool:
    """True if one trace shows all that the function ever does, and running it touches nothing else."""
    code = function.__code__
    takes_more = code.co_kwonlyargcount or code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    if code.co_argcount != 2 or takes_more or code.co_freevars:
        return False
    on_torch = False
    for step in dis.get_instructions(code):
        if step.opcode in dis.hasjrel or step.opcode in dis.hasjabs or step.opname in _IMPURE_OPCODES:
            return False
        if step.opname == "LOAD_GLOBAL":
            if not any(function.__globals__.get(step.argval) is each for each in _PURE_GLOBALS):
                return False
        elif on_torch and step.opname in _ATTRIBUTE_LOADS and step.argval not in _PURE_ATTRIBUTES:
            return False
        on_torch = step.opname == "LOAD_GLOBAL" or (on_torch and step.opname in _ATTRIBUTE_LOADS)
    return True


def _match(x: _Value, down: object) -> GatedForward | None:
    def projects_x(value: _Value) -> bool:
        return value.kind == "child" and value.inputs == (x,)

    if not isinstance(down, _Value) or down.kind != "child" or len(x.trace) != 6:
        return None
    if down.inputs[0].kind != "product":
        return None
    for act, up in itertools.permutations(down.inputs[0].inputs):
        if projects_x(up) and act.kind in ("child", "function") and projects_x(act.inputs[0]):
            how = (act.name, None) if act.kind == "child" else (None, act.name)
            return GatedForward(act.inputs[0].name, up.name, down.name, *how)
    return None


@functools.cache
def gated_form(forward: object) -> GatedForward | None:
    """The roles of a module's attributes, if this `forward` is exactly that of a gated MLP."""
    if not isinstance(forward, FunctionType) or not is_straight_line(forward):
        return None
    x = _Value([], "input", "")
    try:
        return _match(x, forward(_Self(), x))
    except (AttributeError, TypeError, ValueError):
        return None


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _reachable_code(cls: type) -> Iterator[CodeType]:
    """That of `forward` and of each method that it may call."""
    pending, seen = ["forward"], {"forward"}
    while pending:
        name = pending.pop()
        methods = [vars(base).get(name) for base in cls.__mro__ if base not in nn.Module.__mro__]
        functions = [inspect.unwrap(each) for each in methods if isinstance(each, FunctionType)]
        for function in functions:
            for code in _nested(function.__code__) if isinstance(function, FunctionType) else ():
                pending += set(code.co_names) - seen
                seen.update(code.co_names)
                yield code


@functools.cache
def bypassed_children(cls: type) -> frozenset[str]:
    """Attributes whose `.weight` the class's `forward` computes with, yet never calls or hands on."""
    read: set[str | None] = set()
    used: set[str | None] = set()
    for code in _reachable_code(cls):
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        names = [step.argval if step.opname in _ATTRIBUTE_LOADS else None for step in steps] + [None, None]
        used.update(constant for constant in code.co_consts if isinstance(constant, str))  # For getattr.
        for name, second, third in zip(names, names[1:], names[2:], strict=False):
            if second == "weight" and third not in ("dtype", "device", "shape", "size"):
                read.add(name)
            elif second not in ("weight", "bias", "in_features", "out_features"):
                used.add(name)
    return frozenset(name for name in read - used if name is not None)
