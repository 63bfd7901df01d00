"""The public functions' plans, kept so that a like call is not checked again."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._base.checks import PLAIN
from .._base.layer_checks import autocast_dtype
from .._weights.scaled import ScaledWeight
from .nodes import Graph
from .plan import Outputs, build

_MAX_PLANS = 4096

_plans: dict[Hashable, Callable[..., Outputs]] = {}


def _key(describe: object, setting: object, tokens: Sequence[Any], others: Sequence[Any]) -> Hashable:
    """The cache key: all that `build` reads. It raises for a subclass, whose sizes may be symbolic."""
    key = [describe, setting, torch.is_grad_enabled(), autocast_dtype(tokens[0])]
    for t in tokens:
        if t is not None and type(t) not in PLAIN:
            raise TypeError
        key.append(t is None or (t.ndim, t.shape[-1], t.dtype, t.device, t.layout, t.requires_grad))
    for t in others:
        if t is not None and type(t) not in PLAIN:
            if not isinstance(t, ScaledWeight) or type(t.codes) is not Tensor:
                raise TypeError
            key.append(t.origin)
        key.append(t is None or (t.shape, t.stride(), t.dtype, t.device, t.layout, t.requires_grad))
    return tuple(key)


def plan_for(
    describe: Callable[..., Graph],
    setting: Any,
    tokens: Sequence[Any],
    others: Sequence[Any],
    fits: bool = True,
) -> Callable[..., Outputs]:
    """The plan of `describe(setting, *tokens, *others)`, which may ask only which tensors are None.

    The leading axes of the `tokens` are in no key, so the caller says whether they suit one another: `fits`.
    """
    key = None
    if fits and not torch.compiler.is_dynamo_compiling():
        try:
            key = _key(describe, setting, tokens, others)
            return _plans[key]
        except KeyError:
            pass
        except (AttributeError, IndexError, RuntimeError, TypeError):  # What has no key, `build` may refuse.
            key = None
    plan = build(describe(setting, *tokens, *others), [*tokens, *others])
    if key is not None:
        if len(_plans) >= _MAX_PLANS:
            _plans.clear()
        _plans[key] = plan
    return plan


def have_like_tokens(x: Any, *others: Any, kept: int = 1) -> bool:
    """Whether all are dense tensors that differ at most in their last `kept` axes."""
    if not all(isinstance(tensor, Tensor) and not tensor.is_nested for tensor in (x, *others)):
        return False
    return all(tensor.shape[:-kept] == x.shape[:-kept] for tensor in others)
