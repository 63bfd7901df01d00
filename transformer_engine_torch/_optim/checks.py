"""What AdamW refuses. Each check runs before anything is written."""

import math
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from .._base.checks import shape_text
from .._ops.adamw import Options
from .._weights.scaled import ScaledWeight

Group = dict[str, Any]

DTYPES = (torch.float32, torch.bfloat16)
MOMENTS = ("exp_avg", "exp_avg_sq")


def _number(name: str, value: Any) -> float:
    if isinstance(value, Tensor):
        if value.numel() != 1 or not value.is_cpu:
            raise ValueError(f"{name} is a tensor, so it must have one element and be on the CPU")
    elif isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} is {value!r}; it must be a number")
    return float(value)


def _in_range(name: str, value: Any, limit: float = math.inf) -> float:
    number = value if type(value) is float else _number(name, value)
    if not 0 <= number < limit:
        bound = "finite" if limit == math.inf else f"below {limit}"
        raise ValueError(f"{name} is {number}; it must be at least 0 and {bound}")
    return number


def _learning_rate(lr: Any) -> float | Tensor:
    """Checks the learning rate, without reading one that is on a GPU."""
    if not isinstance(lr, Tensor):
        return _in_range("lr", lr)
    if lr.numel() != 1:
        raise ValueError(f"lr has shape {shape_text(lr.shape)}; it must have one element")
    return _in_range("lr", lr) if lr.is_cpu else lr


def checked_options(group: Group) -> Options:
    for name in ("lr", "betas", "eps", "weight_decay"):
        if name not in group:
            raise ValueError(f"a parameter group has no {name!r}, so it is not AdamW's")
    for name in ("amsgrad", "maximize", "differentiable"):
        if group.get(name):
            raise ValueError(f"{name} is set, and te.optim.AdamW does not support it")
    try:
        beta1, beta2 = group["betas"]
    except (TypeError, ValueError):
        raise ValueError(f"betas is {group['betas']!r}; it must be two numbers") from None
    return Options(
        _learning_rate(group["lr"]),
        _in_range("betas[0]", beta1, 1),
        _in_range("betas[1]", beta2, 1),
        _in_range("eps", group["eps"]),
        _in_range("weight_decay", group["weight_decay"]),
    )


def checked_max_norm(max_grad_norm: Any) -> float | None:
    """Infinity measures the norm, and never clips."""
    if max_grad_norm is None:
        return None
    number = _number("max_grad_norm", max_grad_norm)
    if not number > 0:
        raise ValueError(f"max_grad_norm is {number}; it must be positive, or None")
    return number


def name_of(groups: list[Group], weight: Tensor) -> str:
    """A parameter of one of the groups, for an error message."""
    number, index = next(
        (number, index)
        for number, group in enumerate(groups)
        for index, member in enumerate(group["params"])
        if member is weight
    )
    if "param_names" in groups[number]:
        return f"parameter {groups[number]['param_names'][index]!r}"
    return f"parameter {index} of group {number}, of shape {shape_text(weight.shape)},"


def check_trainable(groups: list[Group], weight: Tensor, local: Tensor) -> None:
    """`local` is the weight, or this rank's shard of it."""
    if isinstance(local, ScaledWeight):
        fault = "is stored in FP8; freeze it, or call te.revert"
    elif type(local).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        fault = (
            f"is a {type(local).__name__}, whose memory the kernels cannot reach; it must be a plain tensor"
        )
    elif weight.dtype not in DTYPES:
        fault = f"is {weight.dtype}; it must be torch.float32 or torch.bfloat16"
    elif weight.layout != torch.strided or weight.is_nested:
        fault = "is sparse or nested; it must be dense"
    else:
        return
    raise TypeError(f"{name_of(groups, weight)} needs a gradient but {fault}")


def check_dense(groups: list[Group]) -> None:
    for group in groups:
        for weight in group["params"]:
            if weight.grad is not None and weight.grad.layout != torch.strided:
                raise TypeError(
                    f"{name_of(groups, weight)} has a sparse gradient; it must be dense"
                ) from None


def check_state(groups: list[Group], weight: Tensor, state: dict[str, Any]) -> None:
    """Checks a parameter's state as it is loaded."""
    for key in ("step", *MOMENTS):
        if key not in state:
            raise ValueError(f"the state of {name_of(groups, weight)} has no {key!r}, so it is not AdamW's")
    for key in MOMENTS:
        if state[key].shape != weight.shape:
            shape = shape_text(state[key].shape)
            raise ValueError(f"the state of {name_of(groups, weight)} has an {key} of shape {shape}")
