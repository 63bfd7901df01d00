"""How publishers name and shape the scales of FP8 weights. In each format, value = code * scale."""

import re
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._base.formats import block_count
from .._convert.frozen_state import SCALE_SUFFIX
from .._weights.frozen import SIDE

Block = tuple[int, int]

WHOLE = 1 << 40  # As a block's side: the matrix's own.
# Tried in turn where the config leaves the block open: ours, the tensor, a row, a column, and parts of a row.
USUAL_BLOCKS = ((SIDE, SIDE), (WHOLE, WHOLE), (1, WHOLE), (WHOLE, 1), (1, 32), (1, SIDE))

# The end of any key that `scale_key` gives.
WEIGHT_SCALE = rf"({SCALE_SUFFIX}|[._]scale|\.qscale_weight)$"
# Static scales of activations and of the key-value cache, for which scaling at run time has no use.
ACTIVATION_SCALE = r"[._]((input|output|activation|[qkv]|kv|prob)_(scale(_ub)?|zero_point)|qscale_act)$"
ZERO_POINT = r"\.weight_zero_point$"
# What only a quantized weight has beside it.
_OF_A_QUANTIZED_WEIGHT = re.compile(r"\.(weight_(\w*scale\w*|packed)|qscale_weight|pre_quant_scale|qweight)$")


def is_fp8(dtype: torch.dtype) -> bool:
    """E8M0 is for scales alone."""
    return dtype.is_floating_point and dtype.itemsize == 1 and dtype != torch.float8_e8m0fnu


def marks_quantization(key: str) -> bool:
    return bool(_OF_A_QUANTIZED_WEIGHT.search(key))


def scale_key(key: str, keys: Container[str]) -> str | None:
    """Of the codes at `key`: as transformers, compressed-tensors, ModelOpt, DeepSeek or Mistral names it."""
    names = [key + suffix for suffix in (SCALE_SUFFIX, "_scale", "_weight_scale")]
    if key.endswith(".weight"):
        names += [key.removesuffix("weight") + last for last in ("scale", "qscale_weight")]
    return next((name for name in names if name in keys), None)


def grid_of(shape: Sequence[int], block: Block) -> tuple[int, ...]:
    return (*shape[:-2], block_count(shape[-2], block[0]), block_count(shape[-1], block[1]))


def _stored_shapes(grid: tuple[int, ...], block: Block) -> Iterator[tuple[int, ...]]:
    yield grid
    yield (*grid[:-1], 1, grid[-1], 1)  # ModelOpt's blocks.
    if block[1] == WHOLE:
        yield grid[:-1]
    if block == (WHOLE, WHOLE):
        yield from (grid[:-2], (), (1,), (1, 1))


def _owners(size: int, side: int, like: Tensor) -> Tensor:
    """For each element along an axis, the number of its block."""
    return torch.arange(size, device=like.device) // side


class Scale(NamedTuple):
    """One float32 value for each block of a matrix, or of each matrix in a stack."""

    values: Tensor
    block: Block

    def in_our_blocks(self, shape: Sequence[int]) -> Tensor | None:
        """The same scaling by 128x128 blocks, or None if it varies within one."""
        values = self.values
        for axis, side in zip((-2, -1), self.block, strict=True):
            if side != SIDE:
                spread = values.index_select(axis, _owners(shape[axis], side, values))
                values = spread.index_select(axis, torch.arange(0, shape[axis], SIDE, device=values.device))
                if not torch.equal(spread, values.index_select(axis, _owners(shape[axis], SIDE, values))):
                    return None
        return values

    def applied(self, codes: Tensor, dtype: torch.dtype) -> Tensor:
        """The true values, multiplied in float32 a matrix at a time."""
        if codes.dim() > 2:
            scales = (Scale(values, self.block) for values in self.values)
            return torch.stack(
                [scale.applied(part, dtype) for scale, part in zip(scales, codes, strict=True)]
            )
        rows, columns = (
            _owners(size, side, codes) for size, side in zip(codes.shape, self.block, strict=True)
        )
        return (self.values.to(codes.device)[rows][:, columns] * codes.float()).to(dtype)


def fitted_scale(stored: Tensor, shape: Sequence[int], blocks: Sequence[Block]) -> Scale | None:
    """With the first block that explains the stored scale of a weight of this shape. uint8 means E8M0."""
    values = stored.view(torch.float8_e8m0fnu) if stored.dtype == torch.uint8 else stored
    for block in blocks if values.is_floating_point() else ():
        grid = grid_of(shape, block)
        if values.shape in _stored_shapes(grid, block):
            flat = values.float().flatten()
            return Scale((flat.expand(grid) if len(flat) == 1 else flat.view(grid)).contiguous(), block)
    return None
