"""What the layers' functions share: checking a call once, and running its autograd function."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base.checks import PLAIN
from .._base.formats import Cast
from .._base.layer_checks import autocast_dtype
from .._base.torch_internals import apply_eagerly, retains_graph
from .._ops.layers import ACTIVATIONS, Options, encode
from .._ops.registry import apply_compiled
from .._weights.scaled import ScaledWeight
from .recipes import grouping_obstacle

_MOST_CALLS = 4096
_SMALL_WEIGHT = 1 << 16

Casts = tuple[Cast, ...]
Recording = tuple[int, bool] | None  # Under delayed scaling: the margin, and whether the newest amax counts.


class Call(NamedTuple):
    options: tuple[int, ...]
    wanted: tuple[bool, ...]  # Whether each operand gets a gradient.
    plan: Any = None  # What else the function's check has worked out.


_calls: dict[Hashable, Call] = {}


def gradient_types(*operands: Tensor | None) -> list[torch.dtype | None]:
    """Unlike `ctx.needs_input_grad`, this knows about `no_grad`."""
    enabled = torch.is_grad_enabled()
    return [each.dtype if enabled and each is not None and each.requires_grad else None for each in operands]


def joint_type(dtypes: list[torch.dtype | None]) -> torch.dtype | None:
    wanted = [each for each in dtypes if each is not None]
    return None if not wanted else wanted[0] if all(each == wanted[0] for each in wanted) else torch.float32


def measures_again(weight: Tensor, casts: Casts) -> bool:
    """Whether that costs less in backward than saving its amax.

    Only a weight with one scale has an amax, so only then must a compiler know whether it is small.
    """
    return not casts[1].rows and not casts[1].columns and bool(weight.numel() <= _SMALL_WEIGHT)


def is_column_major(weight: Tensor) -> bool:
    """Such a weight gets its gradient in the same layout, or autograd would copy it."""
    return bool(weight.stride(-2) == 1 and weight.stride(-1) != 1)


def check_grouping(casts: Casts) -> None:
    if obstacle := grouping_obstacle(casts):
        raise ValueError(obstacle)


def activation_code(activation: str) -> int:
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation is {activation!r}; it must be one of {ACTIVATIONS}")
    return ACTIVATIONS.index(activation)


def new_call(options: Options, casts: Casts, recording: Recording = None, plan: Any = None) -> Call:
    if recording is not None:
        options = options._replace(delayed=True, margin=recording[0], most_recent=recording[1])
    return Call(encode(options, casts), tuple([each is not None for each in options.gradients]), plan)


def checked_call(check: Callable[..., Call], setting: Any, *tensors: Any) -> Call:
    """Runs `check(setting, *tensors)` unless a like call has passed it. It may read only what `key` holds."""
    if torch.compiler.is_dynamo_compiling():
        return check(setting, *tensors)
    try:
        key = [check, setting, torch.is_grad_enabled(), autocast_dtype(tensors[0])]
        for t in tensors:
            if t is not None and type(t) not in PLAIN:
                if not isinstance(t, ScaledWeight) or type(t.codes) is not Tensor:
                    raise TypeError  # Its sizes may be symbolic, and a key would keep its class alive.
                key.append(t.origin)
            key.append(t is None or (t.shape, t.stride(), t.dtype, t.device, t.layout, t.requires_grad))
        return _calls[tuple(key)]
    except KeyError:
        remembers = not torch.jit.is_tracing()  # There, sizes are tensors.
    except (AttributeError, RuntimeError, TypeError):  # What has no key, the check may still refuse.
        remembers = False
    call = check(setting, *tensors)
    if remembers:
        if len(_calls) >= _MOST_CALLS:
            _calls.clear()
        _calls[tuple(key)] = call
    return call


def histories_for_pass(ctx: Any, *histories: Tensor | None) -> list[Tensor | None]:
    """The amax histories that a backward pass reads and adds to.

    A later pass over the same call, such as a zero-bubble schedule's, gets copies of what the first found.
    So it uses the same scales, and the call adds one entry.
    """
    if hasattr(ctx, "first_histories"):
        return _copies(ctx.first_histories)
    if retains_graph():
        ctx.first_histories = _copies(histories)
    return list(histories)


def _copies(histories: Iterable[Tensor | None]) -> list[Tensor | None]:
    return [None if history is None else history.clone() for history in histories]


def _distinct(arguments: tuple[Any, ...]) -> list[Any]:
    """Dynamo drops a gradient when an autograd function gets one tensor twice, so a repeat becomes a view."""
    return [
        each.view_as(each)
        if isinstance(each, Tensor) and any(each is other for other in arguments[:i])
        else each
        for i, each in enumerate(arguments)
    ]


def run_layer(function: Any, call: Call, *arguments: Any) -> Any:
    """`function.apply(call, *arguments)`. Its `forward` must leave `ctx` alone if no gradient is wanted."""
    if torch.compiler.is_compiling():
        return apply_compiled(function, call, *_distinct(arguments))
    return apply_eagerly(function, True in call.wanted, call, *arguments)
