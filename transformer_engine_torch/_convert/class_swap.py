"""Changing a live module's class, which keeps its parameters, its hooks and every reference to it.

FSDP2 and parametrizations do the same, and expect their class to stay outermost. So the class that is
replaced is the one inside theirs.
"""

import abc
import copyreg
import functools
import inspect
from collections.abc import Callable
from types import BuiltinMethodType, FunctionType, MethodType
from typing import Any, Generic

from torch import nn

from .._base.functions import closure_of, copy_function
from .._base.torch_internals import is_class_forward
from .._distributed.fsdp import is_fully_sharded
from .._distributed.zero import is_zero_class_hook
from .conventions import (
    PARALLEL_FORWARD,
    WRAPPED_FORWARD,
    forward_slot,
    is_parallel_wrapper,
    wraps_subclasses_only,
)

Subclass = tuple[tuple[type, ...], dict[str, Any]]  # Its bases and its attributes.
BUILDERS: dict[str, Callable[[Any], Subclass]] = {}  # By kind, from the table of rules.

# On a module whose exact class matters to a `forward`, as `convert` last found: the name of that one's class.
PINNED_BY = "_te_pinned_by"

_CLASS_HOOKS = ("__init_subclass__", "__reduce__", "__reduce_ex__", "__getattribute__")


def _is_wrapper(cls: type) -> bool:
    if len(cls.__bases__) == 2:
        return is_fully_sharded(cls.__bases__[0]) and not issubclass(cls.__bases__[0], nn.Module)
    return cls.__module__ == "torch.nn.utils.parametrize" and cls.__name__.startswith("Parametrized")


def own_class(module: nn.Module) -> Any:
    """The module's class, inside those of FSDP2 and parametrizations."""
    cls: type = type(module)
    while _is_wrapper(cls):
        cls = cls.__bases__[-1]
    return cls


def original_class(module: nn.Module) -> Any:
    """As `own_class`, and inside one made by `derived_class`."""
    cls = own_class(module)
    return vars(cls).get("_te_original", cls)


def kind_of(module: nn.Module) -> str | None:
    """The kind that `derived_class` made the module's class for, if it did."""
    return vars(own_class(module)).get("_te_kind")


def plain_forward(cls: type) -> FunctionType | None:
    """None where `forward` is another kind of descriptor, as in a scripted module."""
    forward = inspect.getattr_static(cls, "forward", None)
    return forward if isinstance(forward, FunctionType) else None


def _subclasses(cls: type) -> list[type]:
    """A class holds these weakly, so looking among them is a cache that keeps nothing alive."""
    return type.__subclasses__(cls)


def _rebased(cls: type, inner: type) -> type:
    if not _is_wrapper(cls):
        return inner
    bases = (*cls.__bases__[:-1], _rebased(cls.__bases__[-1], inner))
    shared = len(bases) > 1  # A parametrized class holds one module's properties.
    twins = [twin for twin in _subclasses(bases[-1]) if shared and twin.__bases__ == bases]
    return twins[0] if twins else type(cls.__name__, bases, dict(vars(cls)))


def _inside_parallel(method: Any) -> Any:
    while is_parallel_wrapper(method):
        method = closure_of(method)[PARALLEL_FORWARD]
    return method


def _with_inside(wrapper: Any, method: MethodType) -> Any:
    """Copies the wrappers, so that restoring the module's attributes undoes this."""
    if not is_parallel_wrapper(wrapper):
        return method
    inside = _with_inside(closure_of(wrapper)[PARALLEL_FORWARD], method)
    return copy_function(wrapper, **{PARALLEL_FORWARD: inside})


def _is_bound(module: nn.Module, slot: str) -> bool:
    """Whether the attribute holds the `forward` of the module's class, where `set_class` can replace it."""
    return is_class_forward(module, _inside_parallel(vars(module).get(slot)))


def follows_class(module: nn.Module) -> bool:
    """Whether calling the module runs its class's `forward`, and will do so after `set_class`."""
    slot = forward_slot(module)
    return slot not in vars(module) or _is_bound(module, slot)


def reaches(module: nn.Module, is_ours: Callable[[Any], bool]) -> bool:
    """Whether a call of the module is seen to reach such a function, if only through wrappers."""

    def stops(function: object) -> bool:
        return is_ours(getattr(function, "__func__", function))

    return stops(inspect.unwrap(_inside_parallel(getattr(module, forward_slot(module))), stop=stops))


def forward_runs(module: nn.Module) -> bool:
    """Whether a call reaches the `forward` of the module's derived class."""
    return reaches(module, lambda function: function is own_class(module)._te_forward)


def set_class(module: nn.Module, cls: type) -> None:
    if own_class(module) is cls:
        return
    bound = [slot for slot in ("forward", WRAPPED_FORWARD) if _is_bound(module, slot)]
    module.__class__ = _rebased(type(module), cls)
    for slot in bound:
        vars(module)[slot] = _with_inside(vars(module)[slot], MethodType(type(module).forward, module))


def _has_hook(cls: type, name: str) -> bool:
    """A tool that undoes a patch by assignment, as `zero.Init` does, leaves `object`'s hook in the class."""
    hook = vars(cls).get(name)
    is_inherited = hook is vars(object)[name] or (
        isinstance(hook, BuiltinMethodType) and hook.__name__ == name
    )
    return hook is not None and not is_inherited and not is_zero_class_hook(hook)


def can_derive(cls: type) -> bool:
    """False if a subclass would run the class's own code, or it pickles or finds methods in its own way."""
    bases = [
        base for base in cls.__mro__ if base not in (object, Generic) and not wraps_subclasses_only(base)
    ]
    hooked = any(_has_hook(base, name) for base in bases for name in _CLASS_HOOKS)
    return type(cls) in (type, abc.ABCMeta) and not hooked


def subclass_skip_reason(module: nn.Module) -> str:
    if not follows_class(module):
        return "has its forward replaced"
    if PINNED_BY in vars(module):
        return f"has its exact class used by the forward of {vars(module)[PINNED_BY]}"
    return "" if can_derive(original_class(module)) else "cannot be subclassed safely"


def named_after(original: Any, forward: Callable[..., Any]) -> Callable[..., Any]:
    """Gives a subclass's `forward` the original's signature, and a code object of its own.

    torch.compile counts recompilations for each code object.
    """
    forward.__code__ = forward.__code__.replace(co_name=f"{original.__name__}_forward")
    return functools.update_wrapper(forward, original.forward, updated=())


def derived_class(kind: str, original: type) -> type:
    """The one subclass of a kind. It has the original's name, by which other tools recognise modules."""
    for subclass in _subclasses(original):
        if vars(subclass).get("_te_kind") == kind:
            return subclass

    def reduce(self: nn.Module, protocol: int) -> Any:
        reduced: Any = object.__reduce_ex__(self, max(protocol, 2))
        if type(self) is derived and reduced[0] is copyreg.__newobj__:  # type: ignore[attr-defined]
            return _new_converted, (kind, original), *reduced[2:]
        return reduced

    bases, attributes = BUILDERS[kind](original)
    names = {name: getattr(original, name) for name in ("__module__", "__qualname__", "__doc__")}
    marks = {"_te_kind": kind, "__reduce_ex__": reduce}
    derived: Any = type(original.__name__, bases, {**attributes, **names, **marks})
    derived._te_original = original
    derived._te_forward = vars(derived).get("forward")  # As it stands once `__init_subclass__` has run.
    return derived


def _new_converted(kind: str, original: type) -> nn.Module:
    """Stored models call this as an attribute of the package. Its name and arguments never change."""
    cls: Any = derived_class(kind, original)
    return cls.__new__(cls)
