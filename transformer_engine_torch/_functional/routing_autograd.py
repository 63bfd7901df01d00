"""The gradients of the routing operators. Each move's gradient is the opposite move along the same map.

In eager code that move is differentiable in turn. Compiled code would drop a second derivative, so there it
is an operator that refuses one.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._base.checks import FP8
from .._base.torch_internals import refuse_transforms
from .._ops import routing as ops
from .._ops.registry import apply_compiled


def _tracking(function: Any, *tensors: Tensor) -> Callable[..., Tensor] | None:
    """What applies `function`, if a gradient is wanted. Every move asks, so this also refuses transforms."""
    refuse_transforms(tensors)
    for tensor in tensors if torch.is_grad_enabled() else ():
        if tensor.requires_grad and tensor.dtype not in FP8:
            return partial(apply_compiled, function) if torch.compiler.is_compiling() else function.apply
    return None


class _PermuteRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, row_id_map: Tensor, rows: int, pad_offsets: Tensor | None) -> Tensor:
        ctx.save_for_backward(row_id_map, pad_offsets)
        return ops.scatter_rows(x, row_id_map, rows, pad_offsets)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        row_id_map, pad_offsets = ctx.saved_tensors
        if torch.compiler.is_compiling():
            return ops.sum_rows_gradient(gradient, row_id_map, pad_offsets), None, None, None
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
        if torch.compiler.is_compiling():
            return ops.scatter_rows_gradient(gradient, row_id_map, ctx.rows, pad_offsets), None, None
        return permute_rows(gradient, row_id_map, ctx.rows, pad_offsets), None, None


def _differentiable_gradients(
    gradient: Tensor,
    inp: Tensor | None,
    row_id_map: Tensor,
    pad_offsets: Tensor | None,
    weights: Tensor,
    rows: int | None,
) -> tuple[Tensor | None, Tensor | None]:
    """`ops.sum_rows_backward` from moves and plain torch, for `create_graph=True`."""
    of_inp = of_weights = None
    if rows is not None:
        row_weights = permute_probs(weights.float(), row_id_map, rows, pad_offsets)
        of_inp = permute_rows(gradient, row_id_map, rows, pad_offsets) * row_weights.unsqueeze(1)
    if inp is not None:
        dots = (permute_rows(gradient, row_id_map, inp.shape[0], pad_offsets).float() * inp).sum(1)
        of_weights = _unpermute_probs(dots, row_id_map, pad_offsets)
    return of_inp, of_weights


class _WeightedSumRows(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inp: Tensor, weights: Tensor, row_id_map: Tensor, pad_offsets: Tensor | None
    ) -> Tensor:
        ctx.save_for_backward(inp if ctx.needs_input_grad[1] else None, row_id_map, pad_offsets, weights)
        ctx.rows = inp.shape[0] if ctx.needs_input_grad[0] else None
        return ops.sum_rows(inp, row_id_map, pad_offsets, weights)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inp, row_id_map, pad_offsets, weights = ctx.saved_tensors
        if torch.is_grad_enabled():
            return (
                *_differentiable_gradients(gradient, inp, row_id_map, pad_offsets, weights, ctx.rows),
                None,
                None,
            )
        of_inp, of_weights = ops.sum_rows_backward(gradient, inp, row_id_map, pad_offsets, weights, ctx.rows)
        return None if ctx.rows is None else of_inp, None if inp is None else of_weights, None, None


class _PermuteProbs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, probs: Tensor, row_id_map: Tensor, rows: int, pad_offsets: Tensor | None) -> Tensor:
        ctx.save_for_backward(row_id_map, pad_offsets)
        return ops.scatter_probs(probs, row_id_map, rows, pad_offsets, probs.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        row_id_map, pad_offsets = ctx.saved_tensors
        if torch.compiler.is_compiling():
            return (
                ops.gather_probs_gradient(gradient, row_id_map, gradient.dtype, pad_offsets),
                None,
                None,
                None,
            )
        return _unpermute_probs(gradient, row_id_map, pad_offsets), None, None, None


class _UnpermuteProbs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, row_values: Tensor, row_id_map: Tensor, pad_offsets: Tensor | None) -> Tensor:
        ctx.save_for_backward(row_id_map, pad_offsets)
        ctx.rows = row_values.shape[0]
        return ops.gather_probs(row_values, row_id_map, row_values.dtype, pad_offsets)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        row_id_map, pad_offsets = ctx.saved_tensors
        return permute_probs(gradient, row_id_map, ctx.rows, pad_offsets), None, None


class _ReorderRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, source: Tensor, target: Tensor) -> Tensor:
        ctx.save_for_backward(source, target)
        return ops.take_rows(x, source)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        source, target = ctx.saved_tensors
        if torch.compiler.is_compiling():
            return ops.take_rows_gradient(gradient, target), None, None
        return reorder_rows(gradient, target, source), None, None


def permute_rows(x: Tensor, row_id_map: Tensor, rows: int, pad_offsets: Tensor | None = None) -> Tensor:
    """`[T, H]` to `[rows, H]` along an existing map."""
    if (apply := _tracking(_PermuteRows, x)) is not None:
        return apply(x, row_id_map, rows, pad_offsets)
    return ops.scatter_rows(x, row_id_map, rows, pad_offsets)


def unpermute_rows(
    inp: Tensor, row_id_map: Tensor, pad_offsets: Tensor | None = None, weights: Tensor | None = None
) -> Tensor:
    if weights is None and (apply := _tracking(_SumRows, inp)) is not None:
        return apply(inp, row_id_map, pad_offsets)
    if weights is not None and (apply := _tracking(_WeightedSumRows, inp, weights)) is not None:
        return apply(inp, weights, row_id_map, pad_offsets)
    return ops.sum_rows(inp, row_id_map, pad_offsets, weights)


def permute_probs(probs: Tensor, row_id_map: Tensor, rows: int, pad_offsets: Tensor | None = None) -> Tensor:
    if (apply := _tracking(_PermuteProbs, probs)) is not None:
        return apply(probs, row_id_map, rows, pad_offsets)
    return ops.scatter_probs(probs, row_id_map, rows, pad_offsets, probs.dtype)


def _unpermute_probs(row_values: Tensor, row_id_map: Tensor, pad_offsets: Tensor | None) -> Tensor:
    if (apply := _tracking(_UnpermuteProbs, row_values)) is not None:
        return apply(row_values, row_id_map, pad_offsets)
    return ops.gather_probs(row_values, row_id_map, row_values.dtype, pad_offsets)


def reorder_rows(x: Tensor, source: Tensor, target: Tensor) -> Tensor:
    """`x[source]`, where `target` is the inverse of `source`."""
    if (apply := _tracking(_ReorderRows, x)) is not None:
        return apply(x, source, target)
    return ops.take_rows(x, source)
