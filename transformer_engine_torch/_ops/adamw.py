"""AdamW and the norm that clips its gradients; csrc/core/adamw.h is their contract."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base.extension import extension
from .errors import typed


class Options(NamedTuple):
    """A group's hyperparameters. The kernel reads a tensor `lr`, which is float32 and on its device."""

    lr: float | Tensor
    beta1: float
    beta2: float
    eps: float
    weight_decay: float


class Parameters(NamedTuple):
    """Each list has an entry for each parameter. The core takes plain tensors on one device."""

    weights: list[Tensor]
    gradients: list[Tensor]
    exp_avgs: list[Tensor]
    exp_avg_sqs: list[Tensor]
    steps: list[Tensor]
    places: list[int]
    first_elements: list[int]  # Empty unless some are shards.


class Clipping(NamedTuple):
    """te_adamw_clipping."""

    max_norm: float = 0.0
    sum_of_squares: Tensor | None = None
    grad_scale: Tensor | None = None
    found_inf: Tensor | None = None
    grad_norm: Tensor | None = None
    skipped_steps: Tensor | None = None


def gather(weights: list[Tensor], states: dict[Tensor, Any]) -> tuple[Parameters, list[Tensor]]:
    """Splits the weights that have a gradient into those with optimizer state and those without."""
    stateless, *columns = extension.gather_parameters(
        weights, states, ("grad", "exp_avg", "exp_avg_sq", "step")
    )
    return Parameters._make([*columns, []]), stateless


def _ran(function: Callable[..., bool], *arguments: Any) -> bool:
    """Calls the core. Returns False if a tensor is not contiguous."""
    try:
        return function(Tensor.__dlpack_c_exchange_api__, *arguments)
    except RuntimeError as error:
        raise typed(error) from None


def _contiguous(tensors: list[Tensor]) -> list[Tensor]:
    return [tensor.contiguous() for tensor in tensors]


def sum_squares(gradients: list[Tensor]) -> Tensor:
    """The sum of squares of one or more tensors on one device, as a float32 scalar."""
    out = torch.empty((), dtype=torch.float32, device=gradients[0].device)
    if not _ran(extension.sum_squares, gradients, out):
        _ran(extension.sum_squares, _contiguous(gradients), out)
    return out


def _repeats_elements(tensor: Tensor) -> bool:
    return tensor.numel() > 0 and any(
        size > 1 and stride == 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )


def adamw(parameters: Parameters, counts: list[int], groups: list[Options], clipping: Clipping) -> None:
    """Each of the groups serves its count of consecutive parameters. Gradients must be off."""
    if _ran(extension.adamw, parameters, counts, groups, clipping):
        return
    written = parameters.weights + parameters.exp_avgs + parameters.exp_avg_sqs
    if any(map(_repeats_elements, written)):
        raise ValueError("a parameter or a moment repeats its elements; no stride may be 0")
    copies = Parameters._make([*map(_contiguous, parameters[:5]), *parameters[5:]])
    if not _ran(extension.adamw, copies, counts, groups, clipping):
        raise ValueError("lr, grad_scale and found_inf must have one element")
    for tensor, copy in zip(written, copies.weights + copies.exp_avgs + copies.exp_avg_sqs, strict=True):
        if copy is not tensor:
            tensor.copy_(copy)
