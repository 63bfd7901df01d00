"""Functions that the `kernels` package has made modules, so that a kernel from the Hub can replace them."""

import inspect
import sys
from typing import Any

from torch import nn

from .._base.torch_internals import constant_when_compiled, is_hooked

# What such a module's `forward` may name, apart from its function. With more, it may do more than call that.
_KNOWN_NAMES = {"_ACTIVE_KERNEL_FUNCS", "get", "id", "torch", "compiler", "is_compiling", "type", "forward"}


@constant_when_compiled
def _home(cls: type) -> str:
    """The module of `kernels` that made the class for a function, or ""."""
    forward = vars(cls).get("forward")
    if cls.__name__ != "Func" or not inspect.isfunction(forward):
        return ""
    code, home = forward.__code__, forward.__globals__.get("__name__", "")
    is_known = code.co_freevars in (("func",), ("func", "torch")) and set(code.co_names) <= _KNOWN_NAMES
    return home if is_known and home.startswith("kernels.") else ""


def _inside(cls: Any) -> Any:
    """Only for a class that has a `_home`, which checks the order of the closure."""
    return cls.forward.__closure__[0].cell_contents


def hub_function(module: Any) -> Any:
    """The function inside, or None for any other module."""
    return _inside(type(module)) if _home(type(module)) else None


def running_function(module: Any) -> Any:
    """The same during a call, but None if a hook or a kernel stands in for it in the running model."""
    home = _home(type(module))
    if not home or is_hooked(module):
        return None
    active = getattr(sys.modules[home], "_ACTIVE_KERNEL_FUNCS", None)
    stand_in = None if active is None else (active.get() or {}).get(id(module))
    return None if stand_in is not None and is_hooked(stand_in[0]) else _inside(type(module))


def is_replaced_in(caller: nn.Module, module: nn.Module) -> bool:
    """Between calls: whether a hook or a kernel stands in for that function."""
    own = [each for each in vars(caller).get("_kernel_funcs", {}).values() if type(each) is type(module)]
    return any(map(is_hooked, [module, *own]))
