"""A model with its inputs, and the results of one step."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

MOST_PARAMETERS = 40_000_000


class Sample(NamedTuple):
    """`model(**inputs)` runs."""

    model: nn.Module
    inputs: dict[str, Any]


def by_name(values: Mapping[Any, str]) -> dict[str, Any]:
    """From each value and the names that configs have for it."""
    return {name: value for value, names in values.items() for name in names.split()}


def perturbed(model: nn.Module) -> nn.Module:
    """No parameter is left at one or zero, which would hide it or the branch that it scales."""
    for parameter in model.parameters():
        if parameter.is_floating_point() and (parameter.dim() == 1 or not parameter.any()):
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def gradients(model: nn.Module) -> Tensor:
    """All in one vector."""
    found = [
        torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in model.parameters()
    ]
    return torch.cat([gradient.flatten() for gradient in found])


def step(model: nn.Module, inputs: Mapping[str, Any]) -> list[Tensor]:
    """The first output, and the gradients of a random sum of that."""
    model.zero_grad()
    torch.manual_seed(0)
    output = model(**inputs)
    while not isinstance(output, Tensor):
        output = output[0]
    torch.manual_seed(0)  # Some models seed themselves from the clock.
    (output * torch.randn(output.shape, device=output.device)).sum().backward()
    return [output.detach(), gradients(model)]
