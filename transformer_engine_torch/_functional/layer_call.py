"""What the layers' functions share: checking a call once, and running its autograd function."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base.checks import PLAIN
from .._base.layer_checks import autocast_dtype
from .._base.torch_internals import apply_eagerly
from .._ops.layers import ACTIVATIONS, Options, encode
from ..recipe import Recipe

_MOST_CALLS = 4096
_SMALL_WEIGHT = 1 << 16


class Call(NamedTuple):
    options: tuple[int, ...]
    wanted: tuple[bool, ...]  # Whether each operand gets a gradient.


_calls: dict[Hashable, Call] = {}


def gradient_types(*operands: Tensor | None) -> list[torch.dtype | None]:
    """Unlike `ctx.needs_input_grad`, this knows about `no_grad`."""
    enabled = torch.is_grad_enabled()
    return [each.dtype if enabled and each is not None and each.requires_grad else None for each in operands]


def is_small(weight: Tensor) -> bool:
    """Whether measuring it again in backward costs less than saving its amax."""
    return weight.numel() <= _SMALL_WEIGHT


def activation_code(activation: str) -> int:
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation is {activation!r}; it must be one of {ACTIVATIONS}")
    return ACTIVATIONS.index(activation)


def _new_call(options: Options, recipe: Recipe) -> Call:
    """Only a weight with one scale has an amax, so only then must a compiler know whether it is small."""
    weight = recipe._casts[1]
    measures_again = not weight.rows and not weight.columns and bool(options.measures_again)
    options = options._replace(measures_again=measures_again)
    return Call(encode(options, recipe._casts), tuple([each is not None for each in options.gradients]))


def checked_call(check: Callable[..., Options], recipe: Recipe, setting: Any, *tensors: Any) -> Call:
    """Runs `check(setting, *tensors)` unless a like call has passed it. It may read only what `key` holds."""
    if torch.compiler.is_dynamo_compiling():
        return _new_call(check(setting, *tensors), recipe)
    try:
        key = [check, recipe._casts, setting, torch.is_grad_enabled(), autocast_dtype(tensors[0])]
        for t in tensors:
            if t is not None and type(t) not in PLAIN:
                raise TypeError  # Its sizes may be symbolic, and a key would keep its class alive.
            key.append(t is None or (t.shape, t.stride(), t.dtype, t.device, t.layout, t.requires_grad))
        return _calls[tuple(key)]
    except KeyError:
        remembers = not torch.jit.is_tracing()  # There, sizes are tensors.
    except (AttributeError, RuntimeError, TypeError):  # What has no key, the check may still refuse.
        remembers = False
    call = _new_call(check(setting, *tensors), recipe)
    if remembers:
        if len(_calls) >= _MOST_CALLS:
            _calls.clear()
        _calls[tuple(key)] = call
    return call


def _distinct(arguments: tuple[Any, ...]) -> list[Any]:
    """Dynamo drops a gradient when an autograd function gets one tensor twice, so a repeat becomes a view."""
    return [
        each.view_as(each)
        if isinstance(each, Tensor) and any(each is other for other in arguments[:i])
        else each
        for i, each in enumerate(arguments)
    ]


def run_layer(function: Any, call: Call, *arguments: Any) -> Tensor:
    """`function.apply(call, *arguments)`. Its `forward` must leave `ctx` alone if no gradient is wanted."""
    if torch.compiler.is_compiling():
        return function.apply(call, *_distinct(arguments))
    return apply_eagerly(function, True in call.wanted, call, *arguments)


def refuse_double_backward() -> None:
    if torch.is_grad_enabled():
        raise RuntimeError("FP8 layers are differentiable once; create_graph=True is not supported")
