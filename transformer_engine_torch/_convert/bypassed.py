"""What a module's `forward` does, read from its code and never from names."""

import dis
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn
from torch.nn import functional

Result = TypeVar("Result")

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


def weakly_cached(function: Callable[[Any], Result]) -> Callable[[Any], Result]:
    """A cache that keeps no class or function alive, as long as no result refers to its argument."""
    results: weakref.WeakKeyDictionary[Any, Result] = weakref.WeakKeyDictionary()

    @functools.wraps(function)
    def cached(key: Any) -> Result:
        if key not in results:
            results[key] = function(key)
        return results[key]

    return cached


class Formula:
    """A traced value, as nested tuples. Whatever it does not define raises, which ends the proof."""

    __slots__ = ("_steps", "terms")

    def __init__(self, steps: list[str], *terms: object) -> None:
        self._steps = steps
        self.terms: tuple[Any, ...] = tuple(
            each.terms if isinstance(each, Formula) else each for each in terms
        )

    def _step(self, operation: str, *operands: object) -> "Formula":
        self._steps.append(operation)
        return Formula(self._steps, operation, *operands)

    def __call__(self, x: "Formula", /) -> "Formula":
        return x._step("call", x, self)

    @property
    def dtype(self) -> "Formula":
        return self._step("dtype", self)

    def to(self, dtype: object) -> "Formula":
        return self._step("to", self, dtype)

    def float(self) -> "Formula":
        return self.to(torch.float32)

    def type_as(self, other: "Formula") -> "Formula":
        return self.to(other.dtype)

    def pow(self, exponent: object) -> "Formula":
        return self._step("pow", self, exponent)

    def mean(self, dim: object, keepdim: object = False) -> "Formula":
        return self._step("mean", self, dim, keepdim)

    def rsqrt(self) -> "Formula":
        return self._step("rsqrt", self)

    def __add__(self, other: "Formula") -> "Formula":
        return self._step("sum", frozenset((self.terms, other.terms)))

    def __mul__(self, other: "Formula") -> "Formula":
        return self._step("product", frozenset((self.terms, other.terms)))

    mul = __mul__

    def __iadd__(self, other: "Formula") -> "Formula":
        raise TypeError

    def __imul__(self, other: "Formula") -> "Formula":
        if self.terms[0] != "call":  # Anything else may be the caller's own tensor.
            raise TypeError
        self.terms = (self * other).terms
        return self

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> "Formula":
        if function in (torch.mul, torch.rsqrt) and not kwargs:
            return getattr(cls, function.__name__)(*args)
        if function is functional.silu:
            return args[0]._step("call", *args, "silu")
        if function is functional.gelu and kwargs == {"approximate": "tanh"}:
            return args[0]._step("call", *args, "gelu_tanh")
        raise TypeError


class Trace(NamedTuple):
    terms: tuple[Any, ...]  # Of the result.
    steps: tuple[str, ...]  # Every operation. One that the result does not depend on may have effects.


INPUT = ("input",)


def evaluate(forward: Callable[[Any, Any], Any]) -> Trace:
    """Runs `forward` on a formula, and on a stand-in for the module whose attributes cannot be set."""
    steps: list[str] = []

    class Module:
        __slots__ = ()

        def __getattr__(self, name: str) -> Formula:
            return Formula(steps, "attribute", name)

    return Trace(forward(Module(), Formula(steps, *INPUT)).terms, tuple(steps))


def _is_straight_line(function: FunctionType) -> bool:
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


@weakly_cached
def _trace_function(forward: FunctionType) -> Trace | None:
    try:
        return evaluate(forward) if _is_straight_line(forward) else None
    except Exception:  # The code is someone else's, and was not written for formulas.
        return None


def trace(forward: object) -> Trace | None:
    """All that a `forward` of one tensor ever does, if that can be shown."""
    return _trace_function(forward) if isinstance(forward, FunctionType) else None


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


@weakly_cached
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
