"""Storing a weight in FP8 without losing a small update to values that were FP8 before.

Such values, as after merging an adapter into a reverted weight, lie close to their old codes, and rounding to
nearest would take them back there. Rounding them stochastically keeps the update on average. A value that did
not change gets its old code.
"""

import functools
import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from .._base.checks import FLOATS
from .frozen import CODES, FrozenWeight, quantized
from .scaled import SIDE

_LIMITS = torch.finfo(CODES)
_SLAB_ELEMENTS = 1 << 23  # Bounds the float32 scratch.
_SAMPLED_ROWS = slice(None, None, 8)

# Ordinary values lie this many steps from a code, on average, and with this deviation.
_MEAN_DISTANCE, _DEVIATION = 0.25, 0.145
# How much closer values must lie to count as former codes. Without their old scales that is a guess, and a
# uniform distribution's sharp edge can move the mean by a few thousandths.
_KNOWN_MARGIN, _GUESSED_MARGIN = 0.001, 0.01
_FEWEST_FOR_AMAX = 1024  # Among fewer values, the amax itself lying on a code would pass for a sign.
# A block's largest value may exceed its old bound by this much through rounding to bfloat16 alone.
_OVERSHOOT = 1 + 2**-7


def _slabs(shape: torch.Size) -> Iterator[tuple[slice, slice]]:
    """Ranges of whole blocks along the first axis: of the values, and of their scales."""
    side = SIDE if len(shape) == 2 else 1
    count = max(_SLAB_ELEMENTS // (side * math.prod(shape[1:])), 1)
    for first in range(0, math.ceil(shape[0] / side), count):
        yield slice(first * side, (first + count) * side), slice(first, first + count)


def _blocks(values: Tensor) -> Tensor:
    """[..., blocks down, 128, blocks across, 128], padded with zeros."""
    padding = 0, -values.shape[-1] % SIDE, 0, -values.shape[-2] % SIDE
    padded = functional.pad(values, padding) if any(padding) else values
    return padded.unflatten(-1, (-1, SIDE)).unflatten(-3, (-1, SIDE))


def _scaled(blocks: Tensor, scale: Tensor) -> Tensor:
    divisor = scale.where(scale != 0, 1.0)[..., None, :, None]
    return (blocks.float() / divisor).clamp(_LIMITS.min, _LIMITS.max)


def _steps(scaled: Tensor) -> Tensor:
    """The distance between the two codes around each value."""
    magnitude = scaled.abs().clamp(min=_LIMITS.smallest_normal)
    return magnitude / magnitude.frexp().mantissa * (_LIMITS.eps / 2)


def _is_exact(blocks: Tensor, scaled: Tensor, scale: Tensor) -> Tensor:
    """Which values are those of their nearest code, as any floating type may have held them since."""
    values = scaled.to(CODES).float() * scale[..., None, :, None]
    return functools.reduce(
        Tensor.logical_or, (values.to(held).to(blocks.dtype) == blocks for held in FLOATS)
    )


def _fitted(scale: Tensor, amax: Tensor, fresh: Tensor) -> Tensor:
    """Doubles or halves each scale until it just fits its block, which keeps the values on codes."""
    ratio = amax / (scale.abs() * (_LIMITS.max * _OVERSHOOT))
    fitted = scale * (ratio / ratio.frexp().mantissa)  # On CUDA, `exp2` is compiled at its first use.
    return fitted.where(fitted.isfinite() & (fitted != 0), fresh)


def _excess_distances(blocks: Tensor, scales: Tensor, margin: float) -> list[float]:
    """For each scale: at most 0 if the values lie closer to its codes than chance explains."""
    scaled = _scaled(blocks[..., _SAMPLED_ROWS, :, :], scales)
    position = (scaled / _steps(scaled)).flatten(1)
    count = position.count_nonzero(1)
    bound = (_MEAN_DISTANCE - margin) * count - 6 * _DEVIATION * count.sqrt()
    return ((position - position.round()).abs().sum(1) - bound.relu()).tolist()


def _former_scale(
    blocks: Tensor, fresh: Tensor, earlier: Tensor | None, matrix_amax: Tensor
) -> Tensor | None:
    """The scale on whose codes the values lie, if any: `earlier`, or else the best of the usual kinds."""
    amax = blocks.abs().amax((-3, -1)).float()
    if earlier is not None:
        is_unchanged = _is_exact(blocks, _scaled(blocks, earlier), earlier).all(-1).all(-2)
        known = earlier.where(is_unchanged, _fitted(earlier, amax, fresh))
        if _excess_distances(blocks, known[None], _KNOWN_MARGIN)[0] <= 0:
            return known
    largest = torch.stack([amax, matrix_amax])
    guesses = torch.cat([fresh[None], _fitted(largest / _LIMITS.max, amax, fresh)])
    distances = _excess_distances(blocks, guesses, _GUESSED_MARGIN)
    if min(distances) <= 0 and blocks.count_nonzero() < _FEWEST_FOR_AMAX:
        distances = distances[:1]
    return guesses[distances.index(min(distances))] if min(distances) <= 0 else None


def _stochastic_codes(blocks: Tensor, scale: Tensor) -> Tensor:
    """The values seed the draws: storing them again gives the same codes, but a later merge draws anew."""
    scaled = _scaled(blocks, scale)
    generator = torch.Generator(blocks.device).manual_seed(int(scaled.view(torch.int32).sum()) % 2**32)
    draws = torch.rand(scaled.shape, generator=generator, dtype=torch.float32, device=scaled.device)
    steps = _steps(scaled)
    position = scaled / steps
    drawn = (position.floor() + (draws < position - position.floor())) * steps
    return scaled.where(_is_exact(blocks, scaled, scale), drawn).to(CODES)


def rounded(weight: Tensor, dtype: torch.dtype, earlier_scale: Tensor | None = None) -> FrozenWeight:
    """`quantized`, except for values that were FP8. `earlier_scale` is the scale that they had, if known."""
    frozen, weight = quantized(weight, dtype), weight.detach()
    if weight.is_meta or not weight.numel() or not frozen.scale.isfinite().all():
        return frozen
    if earlier_scale is not None and earlier_scale.shape != frozen.scale.shape:
        earlier_scale = None  # The weight was resized.
    amax = torch.linalg.vector_norm(weight, torch.inf, (-2, -1), keepdim=True).float().expand_as(frozen.scale)
    for rows, block_rows in _slabs(weight.shape):
        codes, scale, blocks = frozen.codes[rows], frozen.scale[block_rows], _blocks(weight[rows])
        earlier = None if earlier_scale is None else earlier_scale[block_rows].to(weight.device)
        if (former := _former_scale(blocks, scale, earlier, amax[block_rows])) is not None:
            padded = _stochastic_codes(blocks, former).flatten(-4, -3).flatten(-2)
            codes.copy_(padded[..., : codes.shape[-2], : codes.shape[-1]])
            scale.copy_(former)
    return frozen
