"""Routing, with static shapes and no waiting for the device.

A `row_id_map` is int32 `[T + 1, S, 2]`, where a token's `S` slots are the experts of a mask or the top-K of a
list of ids; csrc/core/routing_map.h gives the layout. Arguments are positional.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from .group_sizes import sent_to
from .registry import as_gradient, native_op, traceable

MAX_EXPERTS = 65536

_route = native_op("route")
_permute = native_op("permute")
_unpermute = native_op("unpermute")
_permute_probs = native_op("permute_probs")
_unpermute_probs = native_op("unpermute_probs")
_unpermute_gradient = native_op("unpermute_gradient")
_order_chunks = native_op("order_chunks")
_check_chunks = native_op("check_chunks")
_take_rows = native_op("take_rows")


def slots_shape(row_id_map: Tensor) -> tuple[int, int]:
    """`(T, S)`: the shape of the routing that the map was made from, and of its probabilities."""
    shape = row_id_map.shape
    return shape[0] - 1, shape[1]


def expert_spans(row_id_map: Tensor) -> Tensor:
    """`[E, 2]`: each expert's first row and the row after its last, in the map of a mask."""
    return row_id_map[-1]


def _new_map(routing: Tensor) -> Tensor:
    tokens, slots = routing.shape
    return routing.new_empty((tokens + 1, slots, 2), dtype=torch.int32)


def _float32_pairs(values: Tensor) -> Tensor:
    """Float64 as a last axis of two float32, which the core moves bit for bit."""
    return values.unsqueeze(-1).view(torch.float32)


def _move_float64(move: Callable[..., None], out: Tensor, probs: Tensor, *along: Tensor | None) -> Tensor:
    for half in range(2):
        move(_float32_pairs(out)[..., half], _float32_pairs(probs)[..., half], *along)
    return out


def _aligned(row_id_map: Tensor) -> Tensor:
    """A map that was packed into another buffer, as offloading does, may start anywhere."""
    if row_id_map.is_contiguous() and row_id_map.storage_offset() % 2 == 0:
        return row_id_map
    return row_id_map.clone(memory_format=torch.contiguous_format)


@traceable("(Tensor routing, bool by_index, SymInt capacity) -> Tensor")
def route_tokens(routing: Tensor, by_index: bool, capacity: int) -> Tensor:
    """The map of a mask, or of ids below `MAX_EXPERTS`. Rows from a positive `capacity` on are dropped."""
    row_id_map = _new_map(routing)
    experts = MAX_EXPERTS if by_index else routing.shape[1]
    _route(routing, by_index, experts, capacity, row_id_map, None, None)
    return row_id_map


@traceable("(Tensor routing, bool by_index, SymInt num_experts) -> Tensor")
def count_tokens(routing: Tensor, by_index: bool, num_experts: int) -> Tensor:
    """int32 `[E]`."""
    counts = routing.new_empty((num_experts,), dtype=torch.int32)
    _route(routing, by_index, num_experts, 0, None, counts, None)
    return counts


@traceable("(Tensor top_k_index, SymInt num_experts) -> (Tensor, Tensor, Tensor)")
def route_top_k(top_k_index: Tensor, num_experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """The map, int32 counts `[E]`, and each row's token `[T * K]` or -1. Ids outside `[0, E)` are dropped."""
    row_id_map = _new_map(top_k_index)
    counts = row_id_map.new_empty((num_experts,))
    row_token = row_id_map.new_empty((top_k_index.numel(),))
    _route(top_k_index, True, num_experts, 0, row_id_map, counts, row_token)
    return row_id_map, counts, row_token


@traceable("(Tensor x, Tensor row_id_map, SymInt rows, Tensor? pad_offsets=None) -> Tensor")
def scatter_rows(x: Tensor, row_id_map: Tensor, rows: int, pad_offsets: Tensor | None = None) -> Tensor:
    """`[T, H]` to `[rows, H]`, zero in unused rows."""
    out = x.new_empty((rows, x.shape[1]))
    _permute(out, x, _aligned(row_id_map), pad_offsets, None)
    return out


@traceable("(Tensor rows, Tensor row_id_map, Tensor? pad_offsets=None, Tensor? weights=None) -> Tensor")
def sum_rows(
    rows: Tensor, row_id_map: Tensor, pad_offsets: Tensor | None = None, weights: Tensor | None = None
) -> Tensor:
    """`[M, H]` to `[T, H]`: each token's rows, times `weights` `[T, S]`. Unused rows are never read."""
    out = rows.new_empty((row_id_map.shape[0] - 1, rows.shape[1]))
    _unpermute(out, rows, _aligned(row_id_map), pad_offsets, weights)
    return out


@traceable(
    "(Tensor gradient, Tensor? inp, Tensor row_id_map, Tensor? pad_offsets, Tensor weights, SymInt? rows)"
    " -> (Tensor, Tensor)"
)
def sum_rows_backward(
    gradient: Tensor,
    inp: Tensor | None,
    row_id_map: Tensor,
    pad_offsets: Tensor | None,
    weights: Tensor,
    rows: int | None,
) -> tuple[Tensor, Tensor]:
    """The gradient of the input, given its `rows`, and of `weights`, given `inp`; else an empty tensor."""
    inp_gradient = gradient.new_empty((0 if rows is None else rows, gradient.shape[1]))
    weights_gradient = weights.new_empty((0,) if inp is None else weights.shape)
    wanted = None if rows is None else inp_gradient, None if inp is None else weights_gradient
    _unpermute_gradient(*wanted, gradient, inp, _aligned(row_id_map), pad_offsets, weights)
    return inp_gradient, weights_gradient


@traceable(
    "(Tensor probs, Tensor row_id_map, SymInt rows, Tensor? pad_offsets=None, ScalarType? dtype=None)"
    " -> Tensor"
)
def scatter_probs(
    probs: Tensor,
    row_id_map: Tensor,
    rows: int,
    pad_offsets: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`[T, S]` to `[rows]`, zero in unused rows; float32 unless `dtype` is given."""
    out = probs.new_empty((rows,), dtype=dtype or torch.float32)
    if probs.dtype == torch.float64:
        return _move_float64(_permute_probs, out, probs, _aligned(row_id_map), pad_offsets, None)
    _permute_probs(out, probs, _aligned(row_id_map), pad_offsets, None)
    return out


@traceable("(Tensor row_values, Tensor row_id_map, ScalarType dtype, Tensor? pad_offsets=None) -> Tensor")
def gather_probs(
    row_values: Tensor, row_id_map: Tensor, dtype: torch.dtype, pad_offsets: Tensor | None = None
) -> Tensor:
    """`[rows]` to `[T, S]`, zero in slots without a row."""
    out = row_values.new_empty(slots_shape(row_id_map), dtype=dtype)
    if dtype == torch.float64:
        return _move_float64(_unpermute_probs, out, row_values, _aligned(row_id_map), pad_offsets, None)
    _unpermute_probs(out, row_values, _aligned(row_id_map), pad_offsets, None)
    return out


@traceable("(Tensor split_sizes, Tensor sorted_index, SymInt rows, Device device) -> (Tensor, Tensor)")
def order_chunks(
    split_sizes: Tensor, sorted_index: Tensor, rows: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """The input row of each output row and the reverse, or -1. Checks the values that are on the host."""
    if split_sizes.is_cpu or sorted_index.is_cpu:
        _check_chunks(*[values if values.is_cpu else None for values in (split_sizes, sorted_index)], rows)
    if device.type != "cpu":
        split_sizes, sorted_index = sent_to(device, split_sizes), sent_to(device, sorted_index)
    source = split_sizes.new_empty((rows,), dtype=torch.int32)
    target = torch.empty_like(source)
    _order_chunks(source, target, split_sizes, sorted_index)
    return source, target


@traceable("(Tensor x, Tensor index) -> Tensor")
def take_rows(x: Tensor, index: Tensor) -> Tensor:
    """`x[index]` of a matrix or a vector, even float64, with zeros where the int32 index names no row."""
    out = x.new_empty((index.shape[0], *x.shape[1:]))
    if x.dtype == torch.float64:
        _take_rows(_float32_pairs(out), _float32_pairs(x), index)
    elif x.dim() == 1:
        _take_rows(out.unsqueeze(1), x.unsqueeze(1), index)
    else:
        _take_rows(out, x, index)
    return out


scatter_rows_gradient = as_gradient(scatter_rows)
sum_rows_gradient = as_gradient(sum_rows)
gather_probs_gradient = as_gradient(gather_probs)
take_rows_gradient = as_gradient(take_rows)
