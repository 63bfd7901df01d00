"""What one call of a module does with other modules, through its methods, its helpers and any wrappers."""

import contextlib
import functools
import inspect
import sys
from dataclasses import dataclass
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from ..class_swap import captured, own_class
from ..conventions import adapted_layer
from .bytecode import ANYTHING, UNKNOWN, Follower, Frame, Value, either

_DEEPEST, _LONGEST = 24, 4096
_PACKAGE = __name__.partition(".")[0]
_DESCRIPTIONS = ("dtype", "device", "shape", "size", "dim", "ndim", "numel", "requires_grad", "is_cuda")
_WALKS = ("children", "named_children", "modules", "named_modules", "get_submodule", "apply")
_QUESTIONS = (isinstance, hasattr, len, callable, id, print, str, repr)
_KERNEL = vars(torch.autograd.Function)["apply"]
_PRODUCTS = (_KERNEL, functional.linear, torch.matmul, torch.mm, torch.addmm, torch.bmm, torch.einsum)


@dataclass(eq=False)
class _Weight:
    """A layer's, or a view or a method of it."""

    layer: nn.Module


@dataclass(eq=False)
class _Super:
    classes: tuple[type, ...]
    instance: Any


@dataclass(eq=False)
class _ClassOf:
    module: nn.Module


def _in_classes(classes: tuple[type, ...], name: str) -> Any:
    return next((vars(each)[name] for each in classes if name in vars(each)), UNKNOWN)


def has_forward(module: nn.Module) -> bool:
    return "forward" in vars(module) or _in_classes(type(module).__mro__, "forward") is not nn.Module.forward


def _is_library(function: FunctionType) -> bool:
    """Such code is not read. It is taken to call whatever it is given."""
    home = str(function.__globals__.get("__name__"))
    if home.startswith("torch.nn.modules."):
        return home == nn.Module.__module__
    return home.partition(".")[0] in ("torch", _PACKAGE) or home.partition(".")[0] in sys.stdlib_module_names


def _bound(function: FunctionType, args: list[Value], keywords: dict[str, Value]) -> dict[str, Value]:
    code = function.__code__
    names, defaults = code.co_varnames[: code.co_argcount], function.__defaults__ or ()
    given = dict(zip(names[::-1], defaults[::-1], strict=False)) | (function.__kwdefaults__ or {})
    variables: dict[str, Value] = {name: (each, UNKNOWN) for name, each in given.items()}
    variables |= {name: (each,) for name, each in captured(function).items()}
    if code.co_flags & inspect.CO_VARARGS:
        variables[code.co_varnames[len(names) + code.co_kwonlyargcount]] = either(args[len(names) :])
    return variables | dict(zip(names, args, strict=False)) | keywords


class Uses(Follower):
    """Modules are held by id. A branch on a flag, other than `training`, goes the way that it would now."""

    def __init__(self, module: nn.Module) -> None:
        self.called: dict[int, nn.Module] = {}  # Or handed to code that may call them.
        self.read: set[int] = set()  # Those whose weight is computed with...
        self.multiplied: set[int] = set()  # ...in a product.
        self.classified: set[int] = set()  # Those whose exact class matters, as in `type(module) is X`.
        self.functions: set[FunctionType] = set()
        self._results: dict[Any, tuple[Value, object]] = {}
        self._module, self._depth = module, 0
        self._surely_called: set[int] = set()
        for name in ("forward", "__call__"):
            self.hand_on(self.attribute(module, name))
        for key in self.multiplied - self._surely_called:  # Handed on only to be moved or looked at, then.
            self.called.pop(key, None)

    def parent_of(self, cls: Value, instance: Value) -> Value:
        self.compare(cls)
        orders = [(type(each).__mro__, each) for each in instance if cls[0] in type(each).__mro__]
        return either((_Super(order[order.index(cls[0]) + 1 :], each),) for order, each in orders)

    def compare(self, value: Value) -> None:
        self.classified.update(id(each.module) for each in value if isinstance(each, _ClassOf))

    def attribute(self, owner: Any, name: str) -> Value:
        if isinstance(owner, _Weight):
            self.read.update(() if name in _DESCRIPTIONS else [id(owner.layer)])
            return ANYTHING if name in _DESCRIPTIONS else (owner,)
        if owner is UNKNOWN or name == "training" or isinstance(owner, torch.Tensor):
            return ANYTHING
        if isinstance(owner, ModuleType):
            return (vars(owner).get(name, UNKNOWN),)
        if isinstance(owner, (list, tuple, dict)) and not hasattr(owner, "_fields"):
            self.hand_on(() if name == "keys" else (owner,))
            return ANYTHING
        if isinstance(owner, _Super):
            return self._member(owner.instance, name, _in_classes(owner.classes, name))
        if isinstance(owner, (type, _ClassOf)):
            member = _in_classes((owner if isinstance(owner, type) else type(owner.module)).__mro__, name)
            return (member.__func__ if isinstance(member, staticmethod) else member,)
        if isinstance(owner, nn.Module) and name in ("weight", "__class__"):
            return (_Weight(adapted_layer(owner) or owner) if name == "weight" else _ClassOf(owner),)
        if isinstance(owner, nn.Module) and name == "forward" and owner is not self._module:
            return (owner,)
        if name in getattr(owner, "__dict__", ()):
            return (vars(owner)[name],)
        member = _in_classes(type(owner).__mro__, name)
        if member is UNKNOWN and isinstance(owner, nn.Module) and name != "bias":
            member = getattr(owner, name, UNKNOWN)
            return (_Weight(owner) if isinstance(member, nn.Parameter) else member,)
        return self._member(owner, name, member)

    def _member(self, owner: Any, name: str, member: Any) -> Value:
        """One that the owner has from its class."""
        is_module = isinstance(owner, nn.Module)
        if is_module and member is vars(nn.Module).get(name) and name not in _WALKS:
            return (owner,) if name == "__call__" else ANYTHING
        if isinstance(member, FunctionType):
            return (MethodType(member, owner),)
        if isinstance(member, (staticmethod, classmethod)) or inspect.ismemberdescriptor(member):
            with contextlib.suppress(AttributeError):
                return (member.__get__(owner, type(owner)),)
        if not hasattr(type(member), "__get__"):
            return (member,)
        if is_module and isinstance(member, property):
            return self.call(member.fget, [(owner,)], {})
        self._hand_on_inside(owner)
        return ANYTHING

    def items(self, container: Any, index: Value = ANYTHING) -> Value:
        self.compare(index)
        key = index[0] if len(index) == 1 else None
        if isinstance(container, (list, tuple, dict)):
            members = list(dict.values(container) if isinstance(container, dict) else container)
            return (UNKNOWN, *filter(callable, members[:_LONGEST]))
        if not isinstance(container, nn.Module) or not hasattr(type(container), "__getitem__"):
            return (container, UNKNOWN)
        if isinstance(container, (nn.Sequential, nn.ModuleList)) and isinstance(key, int):
            return (container[key],) if -len(container) <= key < len(container) else ANYTHING
        if isinstance(container, nn.ModuleDict) and isinstance(key, str):
            return (container[key],) if key in container else ANYTHING
        return (*container.children(), UNKNOWN)

    def hand_on(self, value: Value, is_product: bool = False) -> None:
        self.compare(value)
        for each in value:
            if isinstance(each, _Weight):
                self.read.add(id(each.layer))
                self.multiplied.update([id(each.layer)] if is_product else ())
            elif isinstance(each, (list, tuple, dict)):
                self.hand_on(tuple(item for item in self.items(each) if isinstance(item, nn.Module)))
            elif isinstance(each, nn.Module):
                self.called[id(each)] = each
                self._hand_on_inside(None if has_forward(each) else each)
            elif callable(each):
                self.hand_on(tuple(item for item in self.call(each, [], {}) if isinstance(item, nn.Module)))

    def _hand_on_inside(self, owner: object) -> None:
        if isinstance(owner, nn.Module):
            self.called.update({id(each): each for each in owner.children()})
            for child in owner.children():
                if not has_forward(child):
                    self._hand_on_inside(child)

    def call(self, callee: Any, args: list[Value], keywords: dict[str, Value]) -> Value:
        if self._depth >= _DEEPEST:
            return ANYTHING
        self._depth += 1
        result = self._call(callee, args, keywords)
        self._depth -= 1
        return result

    def _call(self, callee: Any, args: list[Value], keywords: dict[str, Value]) -> Value:
        if isinstance(callee, MethodType):
            return self.call(callee.__func__, [(callee.__self__,), *args], keywords)
        if isinstance(callee, functools.partial):
            named = {name: (each,) for name, each in callee.keywords.items()}
            return self.call(callee.func, [*((each,) for each in callee.args), *args], named | keywords)
        if isinstance(callee, FunctionType):
            return self._call_function(callee, args, keywords)
        if callee is getattr and len(args) > 1:
            return either(self._named(owner, name) for owner in args[0] for name in args[1])
        if callee is type and len(args) == 1:
            return either((_ClassOf(each),) if isinstance(each, nn.Module) else ANYTHING for each in args[0])
        if any(callee is each for each in _QUESTIONS):
            return ANYTHING
        if isinstance(callee, nn.Module):
            self._surely_called.add(id(callee))
            self.hand_on((callee,))
        elif isinstance(method := _in_classes(type(callee).__mro__, "__call__"), FunctionType):
            return self.call(method, [(callee,), *args], keywords)
        self._call_unknown(callee, args, keywords)
        return (callee,) if isinstance(callee, _Weight) else ANYTHING

    def _named(self, owner: Any, name: Any) -> Value:
        if isinstance(name, str):
            return self.attribute(owner, name)
        return (*owner.children(), UNKNOWN) if isinstance(owner, nn.Module) else ANYTHING

    def _call_unknown(self, callee: Any, args: list[Value], keywords: dict[str, Value]) -> None:
        """As `checkpoint` does, it may call one argument with those that follow."""
        for index, value in enumerate(args[:-1]):
            for function in value:
                if isinstance(function, (FunctionType, MethodType)):
                    self.call(function, args[index + 1 :], {})
        self.hand_on(either([*args, *keywords.values()]), any(callee is each for each in _PRODUCTS))

    def _call_function(self, function: FunctionType, args: list[Value], keywords: dict[str, Value]) -> Value:
        self.functions.add(function)
        given = [*args, *keywords.values()]
        key = function, tuple(keywords), *(frozenset(map(_identity, each)) for each in given)
        if key not in self._results:
            self._results[key] = ANYTHING, given  # For recursion. Holding the objects keeps their ids apart.
            holds_more = function.__closure__ or function.__defaults__ or self._depth <= 2
            if holds_more or any(map(_is_of_interest, either(given))):
                self._results[key] = self._enter(function, args, keywords), given
        return self._results[key][0]

    def _enter(self, function: FunctionType, args: list[Value], keywords: dict[str, Value]) -> Value:
        modules = [each for each in (args[0] if args else ()) if isinstance(each, nn.Module)]
        for cls in map(own_class, modules):
            if vars(cls).get("_te_forward") is function:  # It does the work of the original's.
                return self.call(_in_classes(cls._te_original.__mro__, "forward"), args, keywords)
        if not _is_library(function):
            named = function.__code__.co_varnames
            self.hand_on(either(each for name, each in keywords.items() if name not in named))
            return either(
                [ANYTHING, Frame(self, function, function.__code__, _bound(function, args, keywords)).run()]
            )
        wrapped = [each for each in captured(function).values() if callable(each)]
        for each in wrapped:
            self.call(each, args, keywords)
        for module in [] if wrapped else modules:
            self._hand_on_inside(module if function.__name__ in dir(type(module)) else None)
        self._call_unknown(function, args, keywords)
        return ANYTHING


def _identity(value: object) -> object:
    return ("weight", id(value.layer)) if isinstance(value, _Weight) else id(value)


def _is_of_interest(value: object) -> bool:
    """Whether code that is given it could get from there to a module."""
    return value is not UNKNOWN and not isinstance(value, (type(None), int, float, str, torch.Tensor))
