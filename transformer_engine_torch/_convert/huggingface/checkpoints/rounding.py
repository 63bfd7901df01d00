"""Quantizing a weight for a checkpoint, without losing a small update to values that were FP8 before.

Such values, as after merging an adapter into a reverted weight, lie close to their old codes, and rounding to
nearest would take them back there. Rounding them at random, in proportion, keeps the update on average.
"""

import zlib

import torch
from torch import Tensor

from ...._weights.frozen import CODES, SIDE, FrozenWeight, quantized

_BLOCKS_AT_ONCE = 8  # Down the rows, to bound the float32 scratch.
# Ordinary values lie 0.25 steps from a code on average, give or take 0.001 in one block.
_CLOSE_TO_CODES = 0.24


def _steps(scaled: Tensor) -> Tensor:
    """The distance between the two codes around each value."""
    limits = torch.finfo(CODES)
    magnitude = scaled.abs().clamp(min=limits.smallest_normal)
    return magnitude / magnitude.frexp().mantissa * (limits.eps / 2)


def _keep_update(codes: Tensor, scale: Tensor, values: Tensor, generator: torch.Generator) -> None:
    scaled = values.float() / scale.repeat_interleave(SIDE, 0).repeat_interleave(SIDE, 1)
    steps = _steps(scaled)
    position = scaled / steps
    distance = (position - position.round()).abs().sum() / position.count_nonzero()
    if 0 < distance < _CLOSE_TO_CODES:
        below = position.floor()
        chance = torch.rand(position.shape, generator=generator, dtype=torch.float32, device=position.device)
        codes.copy_((below + (chance < position - below)) * steps)


def rounded(weight: Tensor, name: str) -> FrozenWeight:
    """For sides that are multiples of 128. The name seeds the draws, so saving again gives the same bytes."""
    frozen = quantized(weight, weight.dtype)
    generator = torch.Generator(weight.device).manual_seed(zlib.crc32(name.encode()))
    matrices = (each if each.dim() > 2 else each[None] for each in (frozen.codes, frozen.scale, weight))
    for codes, scale, values in zip(*matrices, strict=True):
        for first in range(0, len(scale), _BLOCKS_AT_ONCE):
            last = first + _BLOCKS_AT_ONCE
            rows = slice(first * SIDE, last * SIDE)
            _keep_update(codes[rows], scale[first:last], values[rows], generator)
    return frozen
