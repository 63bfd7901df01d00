"""Modules whose exact class matters to a `forward`, as in `type(self.proj) is nn.Linear`, keep that class."""

import dis
import functools
import inspect
import weakref
from types import CodeType

from torch import nn

from .class_swap import original_class

_names: weakref.WeakKeyDictionary[CodeType, frozenset[str]] = weakref.WeakKeyDictionary()


def _names_beside_type(code: CodeType) -> frozenset[str]:
    """All that the code names, if it takes the class of something for more than its name."""
    if "type" not in code.co_names and "__class__" not in code.co_names:
        return frozenset()
    if code not in _names:
        loads = [(op.opname, op.argval) for op in dis.get_instructions(code)]
        asked = loads.count(("LOAD_GLOBAL", "type")) + loads.count(("LOAD_ATTR", "__class__"))
        _names[code] = frozenset(code.co_names if asked > loads.count(("LOAD_ATTR", "__name__")) else ())
    return _names[code]


def _names_in_methods(cls: type) -> set[str]:
    """Of `forward`, and of the methods that it names, and so on."""
    bases = [base for base in cls.__mro__ if not base.__module__.startswith("torch.")]
    names, seen = set[str](), ["forward"]
    for method in seen:
        for function in filter(inspect.isfunction, [vars(base).get(method) for base in bases]):
            code = getattr(inspect.unwrap(function), "__code__", function.__code__)
            names |= _names_beside_type(code)
            seen += [name for name in code.co_names if name not in seen and not name.startswith("__")]
    return names


def pinned_modules(model: nn.Module) -> dict[int, str]:
    """By id, the class whose code may compare a module's class with a named one, or pass it to `super`."""
    pinned, names_in = {}, functools.cache(_names_in_methods)
    for holder in model.modules():
        names = names_in(original_class(holder))
        for module in holder.modules() if names else ():
            if original_class(module).__name__ in names or (module is holder and "super" in names):
                pinned[id(module)] = type(holder).__name__
    return pinned
