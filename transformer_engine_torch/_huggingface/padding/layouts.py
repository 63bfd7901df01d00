"""Where a batch's sequences lie, and moving tensors between its padded form and its flat one."""

import itertools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .host import Array, upload


class Layout:
    """Sequences that lie end to end. They fill `shape`, unless some positions of that are hidden."""

    def __init__(self, shape: tuple[int, int], numbers: list[int], starts: Tensor) -> None:
        """`numbers` and `starts` are as in `varlen.Sequences`."""
        self.shape, self.numbers, self.starts = shape, numbers, starts


def full_rows(shape: tuple[int, int], device: torch.device) -> Layout:
    """It copies nothing from the host, so a CUDA graph can capture it."""
    bounds = 0, shape[0] * shape[1] + 1, shape[1]
    return Layout(shape, list(range(*bounds)), torch.arange(*bounds, dtype=torch.int32, device=device))


def first_tokens(positions: Array) -> Array:
    """As in transformers, a sequence begins wherever a position is not one more than the last."""
    return np.diff(positions, prepend=positions[:, :1]) != 1


def packed_rows(is_first: Array, device: torch.device) -> Layout:
    numbers = [*np.flatnonzero(is_first).tolist(), is_first.size]
    starts = upload(np.array(numbers, np.int32), device)
    return Layout((is_first.shape[0], is_first.shape[1]), numbers, starts)


class _Move(torch.autograd.Function):
    """Takes these tokens of a batch as one row, or with a `shape` spreads a row's among zeros.

    Its result is no view, for which Dynamo would capture the first block apart from the others.
    It saves no tensor. A checkpoint counts those, and a block that declined a flat batch does not try again.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: Tensor, shape: tuple[int, int] | None) -> Tensor:
        ctx.rows, ctx.shape = rows, x.shape[:2] if shape is None else None
        if shape is None:
            flat = x.new_empty(1, len(rows), *x.shape[2:])
            torch.index_select(x.flatten(0, 1), 0, rows, out=flat[0])
            return flat
        padded = x.new_zeros(*shape, *x.shape[2:])
        padded.flatten(0, 1).index_copy_(0, rows, x[0])
        return padded

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        return _Move.apply(dy, ctx.rows, ctx.shape), None, None


class Unflattenable:
    """In place of a tensor with no known axis of tokens. A block that uses it cannot be captured."""


class FlatLayout(Layout):
    """The shown positions of a padded batch, as one row."""

    def __init__(self, is_shown: Array, device: torch.device) -> None:
        shape, lengths = (is_shown.shape[0], is_shown.shape[1]), is_shown.sum(1).tolist()
        numbers, rows = [0, *itertools.accumulate(filter(None, lengths))], np.flatnonzero(is_shown)
        self.count = len(rows)
        indices = upload(np.concatenate([rows, rows % shape[1], numbers]), device)
        self.rows, self.columns, starts = indices.split_with_sizes([self.count, self.count, len(numbers)])
        self.is_shown = is_shown
        super().__init__(shape, numbers, starts.int())

    def flatten(self, tensor: Tensor) -> Any:
        """[B, S, ...] or [1, S, ...] becomes [1, tokens, ...], and [S] becomes [tokens]."""
        if tensor.dim() == 0:
            return tensor
        is_near = self.rows.is_cpu or not tensor.is_cpu  # Under a `device_map`, it may be on another GPU.
        if tensor.shape == self.shape[1:] and is_near:
            return self.flatten(tensor[None])[0]
        if not is_near or tensor.shape[:2] not in (self.shape, (1, self.shape[1])):
            return Unflattenable()
        if tensor.shape[0] == 1 and not tensor.requires_grad:  # Its gradient would be summed in any order.
            return tensor.index_select(1, self.columns.to(tensor.device))
        padded = tensor if len(tensor) == self.shape[0] else tensor.expand(self.shape[0], *tensor.shape[1:])
        return _Move.apply(padded, self.rows.to(tensor.device), None)

    def pad(self, row: Tensor) -> Tensor:
        """[1, tokens, ...] becomes [B, S, ...], with zeros at hidden positions."""
        return _Move.apply(row, self.rows.to(row.device), self.shape)

    def restore(self, tensor: Tensor) -> Tensor:
        """Hidden states in either form become padded, with zeros at hidden positions."""
        if tensor.shape[:2] == (1, self.count):
            return self.pad(tensor)
        if tensor.shape[:2] != self.shape:
            return tensor
        is_hidden = upload(~self.is_shown, tensor.device).view(*self.shape, *[1] * (tensor.dim() - 2))
        return tensor.masked_fill(is_hidden, 0)
