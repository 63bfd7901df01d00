"""The gradients of the routing operators. Each move's gradient is the opposite move along the same map."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .._base.checks import FP8
from .._ops import routing as ops


def _tracked(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled() and tensor.dtype not in FP8


class _PermuteRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, row_id_map: Tensor, rows: int, pad_offsets: Tensor | None) -> Tensor:
        ctx.save_for_backward(row_id_map, pad_offsets)
        return ops.scatter_rows(x, row_id_map, rows, pad_offsets)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        row_id_map, pad_offsets = ctx.saved_tensors
        return unpermute_rows(gradient, row_id_map, pad_offsets), None, None, None


class _SumRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inp: Tensor, row_id_map: Tensor, pad_offsets: Tensor | None) -> Tensor:
        ctx.save_for_backward(row_id_map, pad_offsets)
        ctx.rows = inp.shape[0]
        return ops.sum_rows(inp, row_id_map, pad_offsets)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        row_id_map, pad_offsets = ctx.saved_tensors
        return permute_rows(gradient, row_id_map, ctx.rows, pad_offsets), None, None


class _WeightedSumRows(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inp: Tensor, weights: Tensor, row_id_map: Tensor, pad_offsets: Tensor | None
    ) -> Tensor:
        ctx.save_for_backward(inp if ctx.needs_input_grad[1] else None, row_id_map, pad_offsets, weights)
        ctx.rows = inp.shape[0] if ctx.needs_input_grad[0] else None
        return ops.sum_rows(inp, row_id_map, pad_offsets, weights)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inp, row_id_map, pad_offsets, weights = ctx.saved_tensors
        of_inp, of_weights = ops.sum_rows_backward(gradient, inp, row_id_map, pad_offsets, weights, ctx.rows)
        return None if ctx.rows is None else of_inp, None if inp is None else of_weights, None, None


class _PermuteProbs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, probs: Tensor, row_id_map: Tensor, rows: int, pad_offsets: Tensor | None) -> Tensor:
        ctx.save_for_backward(row_id_map, pad_offsets)
        return ops.scatter_probs(probs, row_id_map, rows, pad_offsets, probs.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        row_id_map, pad_offsets = ctx.saved_tensors
        return ops.gather_probs(gradient, row_id_map, gradient.dtype, pad_offsets), None, None, None


class _ReorderRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, source: Tensor, target: Tensor) -> Tensor:
        ctx.save_for_backward(source, target)
        return ops.take_rows(x, source)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        source, target = ctx.saved_tensors
        return reorder_rows(gradient, target, source), None, None


def permute_rows(x: Tensor, row_id_map: Tensor, rows: int, pad_offsets: Tensor | None = None) -> Tensor:
    """`[T, H]` to `[rows, H]` along an existing map."""
    if _tracked(x):
        return _PermuteRows.apply(x, row_id_map, rows, pad_offsets)
    return ops.scatter_rows(x, row_id_map, rows, pad_offsets)


def unpermute_rows(
    inp: Tensor, row_id_map: Tensor, pad_offsets: Tensor | None = None, weights: Tensor | None = None
) -> Tensor:
    if weights is None and _tracked(inp):
        return _SumRows.apply(inp, row_id_map, pad_offsets)
    if weights is not None and (_tracked(inp) or _tracked(weights)):
        return _WeightedSumRows.apply(inp, weights, row_id_map, pad_offsets)
    return ops.sum_rows(inp, row_id_map, pad_offsets, weights)


def permute_probs(probs: Tensor, row_id_map: Tensor, rows: int, pad_offsets: Tensor | None = None) -> Tensor:
    if _tracked(probs):
        return _PermuteProbs.apply(probs, row_id_map, rows, pad_offsets)
    return ops.scatter_probs(probs, row_id_map, rows, pad_offsets, probs.dtype)


def reorder_rows(x: Tensor, source: Tensor, target: Tensor) -> Tensor:
    """`x[source]`, where `target` is the inverse of `source`."""
    return _ReorderRows.apply(x, source, target) if _tracked(x) else ops.take_rows(x, source)
