"""Layers with LoRA adapters, as the public functions put them in a plan's slots."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .._plan.nodes import Dense, Lora, Slot


class Adapter(NamedTuple):
    """It adds `scaling * linear(linear(dropout(x), a), b)` to its layer's output.

    Experts have a stack of each matrix.
    """

    a: Tensor
    b: Tensor
    scaling: float
    dropout: float


LayerSetting = tuple[bool, tuple[float, float] | None]  # Whether it has a bias; LoRA's scaling and dropout.


def flatten_layers(
    weights: Sequence[Any], biases: Sequence[Any], adapters: Sequence[Adapter | None]
) -> tuple[list[Any], tuple[LayerSetting, ...]]:
    """The layers' tensors, and what else `layers_from` must know. There may be no adapters at all."""
    tensors, settings = [], []
    for index, weight in enumerate(weights):
        bias, adapter = biases[index], adapters[index] if adapters else None
        tensors.extend([weight] if bias is None else [weight, bias])
        tensors.extend(() if adapter is None else adapter[:2])
        settings.append((bias is not None, None if adapter is None else adapter[2:]))
    return tensors, tuple(settings)


def layers_from(slot: Slot, settings: Sequence[LayerSetting]) -> list[Dense]:
    """The layers whose tensors begin at `slot`."""
    layers = []
    for has_bias, numbers in settings:
        end = slot + (2 if has_bias else 1)
        lora = None if numbers is None else Lora(end, end + 1, *numbers)
        layers.append(Dense(slot, slot + 1 if has_bias else None, lora))
        slot = end if lora is None else end + 2
    return layers
