"""What a module or a function computes now. A proof is made once for each code and its settings."""

import functools
import inspect
import weakref
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from ..._base.checks import PARTITIONED
from ..._base.torch_internals import constant_when_compiled
from ..class_swap import written_forward
from .activations import Activation, prove_activation
from .norms import NormForm, prove_norm
from .probes import isolated
from .purity import Reading
from .rotaries import RotaryForm, prove_rotary

FUNCTIONS = (FunctionType, BuiltinFunctionType, functools.partial)
_CONSTANTS = (type(None), bool, int, str, *FUNCTIONS)
_TENSOR, _SHAPE = "tensor", "shape"  # These begin the settings that stand for one, before its sizes.
_LAZY = (nn.UninitializedParameter, nn.UninitializedBuffer)
_MOST_PROOFS = 256

_readings: weakref.WeakKeyDictionary[Any, Reading] = weakref.WeakKeyDictionary()


def _read_class(cls: Any) -> Reading:
    """A class that `convert` derived also depends on the `forward` of its original."""
    reading, forward = Reading(), written_forward(cls)
    if isinstance(forward, FunctionType):
        reading.add_function(forward, cls)
        reading.methods["forward"] = cls.forward.__code__
        reading.original = None if forward is cls.forward else forward.__code__
    else:
        reading.is_pure = False
    return reading


def _remember(reading: Reading, key: Any, proof: Any) -> Any:
    if len(reading.proofs) >= _MOST_PROOFS:
        reading.proofs.clear()
    reading.proofs[key] = proof
    return proof


def _concrete(number: float) -> Any:
    """A compiler may hold a symbol in its place."""
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    return guard_scalar(number)


def _settings(module: nn.Module, names: tuple[str, ...]) -> tuple[Any, ...] | None:
    """These attributes as a key. None if code that reads one of them cannot be proved."""
    settings: list[Any] = []
    for name in names:
        value: Any = getattr(module, name, NotImplemented)
        if isinstance(value, Tensor):
            if issubclass(type(value), _LAZY):  # For a parameter, `isinstance` runs Python code.
                return None
            value = (_TENSOR, *getattr(value, PARTITIONED, value.shape))
        elif isinstance(value, float):
            value = _concrete(value) if torch.compiler.is_dynamo_compiling() else value
        elif isinstance(value, (tuple, list)) and len(value) == 1 and isinstance(value[0], int):
            value = _SHAPE, value[0]
        elif not isinstance(value, _CONSTANTS):
            return None
        settings.append(value)
    return tuple(settings)


def _prove_module(cls: type, reading: Reading, settings: dict[str, Any]) -> Activation | NormForm | None:
    sized = {name: each for name, each in settings.items() if isinstance(each, tuple)}
    names = [name for name, each in sized.items() if each[0] == _TENSOR]
    values = settings | {name: each[1:] for name, each in sized.items()}
    inner = Reading()
    for name in settings.keys() - sized.keys():
        inner.add_value(settings[name])
    reading.globals += inner.globals
    if not inner.is_pure or any(len(each) != 2 for each in sized.values()):
        return None
    stand_in = type("StandIn", (), {name: inspect.getattr_static(cls, name) for name in reading.methods})

    def run(x: Tensor, parameters: dict[str, Tensor] | None = None) -> Tensor:
        module = stand_in()
        vars(module).update(values | (parameters or {}))
        return written_forward(cls)(module, x)

    width = next((each[1] for each in sized.values()), None)
    activation = None if sized else isolated(prove_activation, run)
    numbers, steps = reading.numbers | inner.numbers, reading.steps | inner.steps
    return activation or isolated(prove_norm, run, names, width, numbers, steps)


@constant_when_compiled
def _members(cls: type) -> tuple[tuple[str, ...], tuple[str, ...]] | None:
    reading = _readings.get(cls)
    if reading is None or not reading.is_current(cls):
        reading = _readings[cls] = _read_class(cls)
    return (tuple(reading.attributes), tuple(reading.methods)) if reading.is_pure else None


@constant_when_compiled
def _module_meaning(cls: type, settings: tuple[Any, ...]) -> Activation | NormForm | None:
    reading = _readings[cls]
    if (proof := reading.proofs.get(settings, NotImplemented)) is not NotImplemented:
        return proof
    named = dict(zip(reading.attributes, settings, strict=True))
    return _remember(reading, settings, _prove_module(cls, reading, named))


def module_meaning(module: nn.Module) -> Activation | NormForm | None:
    """That of its class's `forward`. Hooks are the caller's concern."""
    members = _members(type(module))
    if members is None:
        return None
    for name in members[1]:
        if name in module.__dict__ and name != "forward":  # A wrapper of that one is like a hook.
            return None
    settings = _settings(module, members[0]) if members[0] else ()
    return None if settings is None else _module_meaning(type(module), settings)


@constant_when_compiled
def _function_meaning(
    function: Callable[..., Any], keywords: tuple[tuple[str, Any], ...], table_axes: int
) -> Any:
    reading, key = _readings.get(function), (keywords, table_axes)
    if reading is None or reading.code is not getattr(function, "__code__", None) or not reading.is_current():
        reading = _readings[function] = Reading()
        reading.add_value(function)
        reading.code = getattr(function, "__code__", None)
    if key in reading.proofs or not reading.is_pure:
        return reading.proofs.get(key)
    bound = functools.partial(function, **dict(keywords))
    proof = isolated(prove_rotary, bound, table_axes) if table_axes else isolated(prove_activation, bound)
    return _remember(reading, key, proof)


def _can_prove(function: object, keywords: dict[str, Any]) -> bool:
    for each in keywords.values():
        if not (each is None or isinstance(each, (int, str))):
            return False
    # A builtin method belongs to an object, whose state is not read.
    return isinstance(function, FUNCTIONS) and not isinstance(getattr(function, "__self__", None), Tensor)


def function_activation(function: Any, keywords: dict[str, Any]) -> Activation | None:
    return _function_meaning(function, tuple(keywords.items()), 0) if _can_prove(function, keywords) else None


def function_rotary(function: Any, keywords: dict[str, Any], table_axes: int) -> RotaryForm | None:
    if table_axes not in (2, 3) or not _can_prove(function, keywords):
        return None
    return _function_meaning(function, tuple(keywords.items()), table_axes)


def activation_of(callee: Any) -> Activation | None:
    meaning = module_meaning(callee) if isinstance(callee, nn.Module) else function_activation(callee, {})
    return meaning if isinstance(meaning, Activation) else None
