"""One step's tensors, taken out of DTensors and sorted by device for the core."""

import bisect
import functools
import itertools
from typing import Any

import torch
from torch import Tensor

from .._base.checks import PLAIN
from .._base.torch_internals import local_shard
from .._distributed.local_shards import Locator, Sharding, placed_like
from .._distributed.tensor_parallel import is_distributed, local
from .._ops import adamw as ops


def _localized(parameters: ops.Parameters) -> tuple[ops.Parameters, list[Sharding | None]]:
    locator = Locator()
    rows: list[tuple[Any, ...]] = []
    for weight, gradient, exp_avg, exp_avg_sq in zip(*parameters[:4], strict=True):
        if is_distributed(weight):
            tensors = map(local_shard, (weight, placed_like(gradient, weight), exp_avg, exp_avg_sq))
            rows.append((*tensors, *locator.locate(weight)))
        else:
            rows.append((weight, gradient, exp_avg, exp_avg_sq, None, 0))
    weights, gradients, exp_avgs, exp_avg_sqs, shardings, firsts = map(list, zip(*rows, strict=True))
    steps, places = parameters.steps, parameters.places
    return ops.Parameters(weights, gradients, exp_avgs, exp_avg_sqs, steps, places, firsts), shardings


def _selected(parameters: ops.Parameters, indices: list[int]) -> ops.Parameters:
    return ops.Parameters._make([column[i] for i in indices] if column else [] for column in parameters)


def _by_device(parameters: ops.Parameters) -> dict[torch.device, ops.Parameters]:
    weights = parameters.weights
    if len(set(map(Tensor.get_device, weights))) == 1:
        return {weights[0].device: parameters}
    indices: dict[torch.device, list[int]] = {}
    for index, weight in enumerate(weights):
        indices.setdefault(weight.device, []).append(index)
    return {device: _selected(parameters, members) for device, members in indices.items()}


def moved(scalar: Tensor, device: torch.device) -> Tensor:
    """The host waits only for a value that it will read itself."""
    return local(scalar).to(device, non_blocking=device.type != "cpu")


def _with_rate_on(device: torch.device, group: ops.Options) -> ops.Options:
    return group._replace(lr=moved(group.lr, device).float()) if isinstance(group.lr, Tensor) else group


class Step:
    """Takes the parameters that have gradients, in the order of their places."""

    def __init__(self, parameters: ops.Parameters) -> None:
        self.written = parameters.weights
        self.shardings: list[Sharding | None] = []  # Empty if all tensors are plain.
        if not set(map(type, parameters.weights)).issubset(PLAIN):
            parameters, self.shardings = _localized(parameters)
            self.written = self.written + parameters.weights  # A DTensor and its shard each have a version.
        self.gradients = parameters.gradients
        self.by_device = _by_device(parameters)

    def _sum_of_squares(self, device: torch.device) -> Tensor | None:
        """Over all ranks and devices, or None if one call of the core sees every gradient.

        What is not sharded is taken to be the same on every rank.
        """
        if not self.shardings and len(self.by_device) <= 1:
            return None
        parts: dict[tuple[Sharding | None, int], list[Tensor]] = {}
        for gradient, sharding in itertools.zip_longest(self.gradients, self.shardings):
            parts.setdefault((sharding, gradient.get_device()), []).append(gradient)
        sums = []
        for (sharding, _), gradients in parts.items():
            own = ops.sum_squares(gradients)
            sums.append(moved(own if sharding is None else sharding.summed(own), device))
        return functools.reduce(torch.add, sums)

    def run(
        self,
        sizes: list[int],
        groups: list[ops.Options],
        max_norm: float | None,
        scaling: tuple[Tensor | None, Tensor | None],
        skipped_steps: Tensor,
    ) -> Tensor | None:
        """Returns the norm, on the device of `skipped_steps`. `sizes` counts all parameters of each group."""
        home = skipped_steps.device
        total = self._sum_of_squares(home) if max_norm else None
        norm = torch.empty((), dtype=torch.float32, device=home) if max_norm else None
        starts = [0, *itertools.accumulate(sizes)]
        for device, part in (self.by_device or {home: ops.Parameters([], [], [], [], [], [], [])}).items():
            ends = [bisect.bisect_left(part.places, start) for start in starts]
            counts = [end - start for start, end in itertools.pairwise(ends)]
            inputs = [None if scalar is None else moved(scalar, device) for scalar in (total, *scaling)]
            outputs = (norm, skipped_steps) if device == home else ()
            options = [_with_rate_on(device, group) for group in groups]
            ops.adamw(part, counts, options, ops.Clipping(max_norm or 0.0, *inputs, *outputs))
        torch.autograd.graph.increment_version(self.written)
        return norm
