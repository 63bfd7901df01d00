"""One step's tensors, taken out of DTensors and sorted by device for the core."""

import bisect
import functools
import itertools

import torch
from torch import Tensor

from .._base.checks import PLAIN
from .._base.torch_internals import local_shards
from .._distributed.local_shards import Locator, Sharding, placed_like
from .._distributed.tensor_parallel import local
from .._ops import adamw as ops


def _localized(parameters: ops.Parameters, locator: Locator) -> tuple[ops.Parameters, list[Sharding | None]]:
    shardings, firsts = locator.locate(parameters.weights)
    gradients = placed_like(parameters.gradients, parameters.weights)
    weights, gradients, exp_avgs, exp_avg_sqs = map(
        local_shards, (parameters.weights, gradients, *parameters[2:4])
    )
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
    """The scalar on that device. The host waits only for a value that it will read itself."""
    return local(scalar).to(device, non_blocking=device.type != "cpu")


def _with_rate_on(device: torch.device, group: ops.Options) -> ops.Options:
    return group._replace(lr=moved(group.lr, device).float()) if isinstance(group.lr, Tensor) else group


class Step:
    """Takes the parameters that have gradients, in the order of their places."""

    def __init__(self, parameters: ops.Parameters, locator: Locator) -> None:
        self.written = parameters.weights
        self.shardings: list[Sharding | None] = []  # Empty if all tensors are plain.
        if not set(map(type, parameters.weights)).issubset(PLAIN):
            parameters, self.shardings = _localized(parameters, locator)
            self.written = self.written + parameters.weights  # A DTensor and its shard each have a version.
        self.parameters = parameters
        self.by_device: dict[torch.device, ops.Parameters] = {}

    def sort_by_device(self) -> None:
        """Groups the parameters by device. Until then, all are assumed to be on that of `skipped_steps`."""
        self.by_device = _by_device(self.parameters)

    def _gradients_by_sharding(self) -> list[tuple[Sharding | None, list[Tensor]]]:
        """Each list is on one device."""
        gradients, shardings = self.parameters.gradients, self.shardings
        if len(self.by_device) == 1 and shardings.count(shardings[0]) == len(shardings):
            return [(shardings[0], gradients)]
        parts: dict[tuple[Sharding | None, int], list[Tensor]] = {}
        for gradient, sharding in itertools.zip_longest(gradients, shardings):
            parts.setdefault((sharding, gradient.get_device()), []).append(gradient)
        return [(sharding, part) for (sharding, _), part in parts.items()]

    def _sum_of_squares(self, device: torch.device) -> Tensor | None:
        """The gradients' sum of squares over all ranks and devices, or None if one native call sees them all.

        What is not sharded is taken to be the same on every rank.
        """
        if not self.shardings and len(self.by_device) <= 1:
            return None
        sums = []
        for sharding, gradients in self._gradients_by_sharding():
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
        for device, part in (self.by_device or {home: self.parameters}).items():
            ends = [bisect.bisect_left(part.places, start) for start in starts]
            counts = [end - start for start, end in itertools.pairwise(ends)]
            inputs = [None if scalar is None else moved(scalar, device) for scalar in (total, *scaling)]
            outputs = (norm, skipped_steps) if device == home else ()
            options = [_with_rate_on(device, group) for group in groups]
            ops.adamw(part, counts, options, ops.Clipping(max_norm or 0.0, *inputs, *outputs))
        torch.autograd.graph.increment_version(self.written)
        return norm
