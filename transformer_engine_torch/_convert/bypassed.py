"""Finding the layers whose weight a parent computes with, without calling them."""

import dis
import inspect
import weakref
from collections.abc import Iterator
from types import CodeType, FunctionType

from torch import nn

from .blocks.source import nested_code

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")

_found: weakref.WeakKeyDictionary[type, frozenset[str]] = weakref.WeakKeyDictionary()


def _reachable_code(cls: type) -> Iterator[CodeType]:
    """That of `forward` and of each method that it may call."""
    pending, seen = ["forward"], {"forward"}
    while pending:
        name = pending.pop()
        methods = [vars(base).get(name) for base in cls.__mro__ if base not in nn.Module.__mro__]
        functions = [inspect.unwrap(each) for each in methods if isinstance(each, FunctionType)]
        for function in functions:
            for code in nested_code(function.__code__) if isinstance(function, FunctionType) else ():
                pending += set(code.co_names) - seen
                seen.update(code.co_names)
                yield code


def _find(cls: type) -> frozenset[str]:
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


def bypassed_children(cls: type) -> frozenset[str]:
    """Attributes whose `.weight` the class's `forward` computes with, yet never calls or hands on."""
    if cls not in _found:
        _found[cls] = _find(cls)
    return _found[cls]
