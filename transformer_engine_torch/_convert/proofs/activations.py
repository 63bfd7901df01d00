"""The activations that the kernels compute."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .probes import agrees, normal

_FORMULAS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": lambda x: x * x.sigmoid(),
    "gelu": lambda x: x / 2 * (1 + (x / math.sqrt(2)).erf()),
    "gelu_tanh": lambda x: x / 2 * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh()),
    "quick_gelu": lambda x: x * (1.702 * x).sigmoid(),
    "relu": lambda x: x.clamp(min=0),
    "relu2": lambda x: x.clamp(min=0) ** 2,
}


class Activation(NamedTuple):
    name: str
    in_place: bool


def prove_activation(function: Callable[[Tensor], Tensor]) -> Activation | None:
    names, in_place = list(_FORMULAS), False
    for x in normal(3, 2, 50) * torch.tensor([[0.05], [2.0]], dtype=torch.float32), normal(5, 34) * 1000:
        given = x.clone()
        y = function(given)
        in_place = in_place or not torch.equal(given, x)
        names = [name for name in names if agrees(y, _FORMULAS[name](x.double()))]
    keeps_dtype = function(normal(2, 8).bfloat16()).dtype == torch.bfloat16
    return Activation(names[0], in_place) if names and keeps_dtype else None
