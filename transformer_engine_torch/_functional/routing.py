"""The public mixture-of-experts routing functions; docs/routing.md describes them."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._base.checks import FLOATS, FP8, INDICES, check_same_device, check_shape, check_tensor, shape_text
from .._base.torch_internals import jit_trace
from .._base.transforms import JIT_TRACE, unsupported
from .._ops import routing as ops
from .routing_autograd import permute_probs, permute_rows, reorder_rows, unpermute_rows

_MOVABLE = FLOATS + FP8
_PROBS = (*FLOATS, torch.float64)
_NATIVE_MASKS = (torch.bool, torch.uint8, *INDICES)
_MASKS = (*_NATIVE_MASKS, torch.int8, torch.int16, *_PROBS)
_MAX_ROWS = 2**31 - 2


def _integer(name: str, value: Any) -> int:
    if isinstance(value, int):
        return value
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} is a {type(value).__name__}; it must be an integer") from None


def _is_index(map_type: str) -> bool:
    if map_type not in ("mask", "index"):
        raise ValueError(f"map_type is {map_type!r}; it must be 'mask' or 'index'")
    return map_type == "index"


def _capacity(num_out_tokens: int | None) -> int:
    """The checked number of output rows, or 0 for no limit."""
    rows = 0 if num_out_tokens is None else _integer("num_out_tokens", num_out_tokens)
    if rows > _MAX_ROWS:
        raise ValueError(f"num_out_tokens is {int(rows)}; it must be at most {_MAX_ROWS}")
    return rows if rows > 0 else 0


def _check_routing(inp: Tensor, routing_map: Tensor, by_index: bool, **probs: Tensor) -> None:
    check_tensor("inp", inp, _MOVABLE, 2)
    check_tensor("routing_map", routing_map, INDICES if by_index else _MASKS, 2)
    check_shape("routing_map", routing_map, (inp.shape[0], routing_map.shape[1]))
    for name, tensor in probs.items():
        check_tensor(name, tensor, _PROBS)
        check_shape(name, tensor, routing_map.shape)
    check_same_device("inp", inp, routing_map=routing_map, **probs)


def _native_routing(routing_map: Tensor) -> Tensor:
    return routing_map if routing_map.dtype in _NATIVE_MASKS else routing_map != 0


def _route(routing_map: Tensor, by_index: bool, capacity: int) -> tuple[Tensor, int]:
    """The map, and how many rows the output has."""
    row_id_map = ops.route_tokens(_native_routing(routing_map), by_index, capacity)
    if capacity > 0:
        return row_id_map, capacity
    if by_index or routing_map.numel() == 0:
        return row_id_map, routing_map.numel()
    return row_id_map, int(ops.expert_spans(row_id_map)[-1, 1])


def _integers(name: str, values: Tensor | Sequence[int], inp: Tensor) -> Tensor:
    """The values as an integer vector, on the host or on the device of `inp`."""
    if isinstance(values, (list, tuple)):
        return torch.tensor(
            [_integer(f"an item of {name}", value) for value in values], dtype=torch.int64, device="cpu"
        )
    check_tensor(name, values, INDICES, 1)
    assert isinstance(values, Tensor)
    if not values.is_cpu:
        check_same_device("inp", inp, **{name: values})
    return values


def moe_permute(
    inp: Tensor,
    routing_map: Tensor,
    num_out_tokens: int | None = -1,
    max_token_num: int = -1,
    map_type: str = "mask",
) -> tuple[Tensor, Tensor]:
    """Copies each token of `inp` `[T, H]` once per expert, by expert and then token: `(out, row_id_map)`.

    `routing_map` is a mask `[T, E]` or, with `map_type="index"`, expert ids `[T, K]`. `out` has
    `num_out_tokens` rows: routed rows beyond that are dropped, and rows left over are zero. Without it there
    are `T * K` rows for ids; for a mask, the host waits for the routed count. `max_token_num` is ignored.
    """
    by_index = _is_index(map_type)
    _check_routing(inp, routing_map, by_index)
    row_id_map, rows = _route(routing_map, by_index, _capacity(num_out_tokens))
    return permute_rows(inp, row_id_map, rows), row_id_map


def moe_permute_with_probs(
    inp: Tensor, probs: Tensor, routing_map: Tensor, num_out_tokens: int | None = -1
) -> tuple[Tensor, Tensor, Tensor]:
    """`moe_permute` with a mask, moving `probs` `[T, E]` too: `(out, permuted_probs, row_id_map)`."""
    _check_routing(inp, routing_map, False, probs=probs)
    row_id_map, rows = _route(routing_map, False, _capacity(num_out_tokens))
    return permute_rows(inp, row_id_map, rows), permute_probs(probs, row_id_map, rows), row_id_map


def _check_host_counts(counts: Tensor, routing_map: Tensor) -> None:
    tokens = routing_map.shape[0]
    values = counts.tolist()
    routed = (routing_map != 0).sum(0).tolist() if routing_map.is_cpu else values
    for expert, (count, actual) in enumerate(zip(values, routed, strict=True)):
        if count != actual or not 0 <= count <= tokens:
            need = f"{actual}, as in routing_map" if routing_map.is_cpu else f"0 to {tokens}"
            raise ValueError(f"tokens_per_expert[{expert}] is {count}; it must be {need}")


def _pad_offsets(row_id_map: Tensor, align_size: int) -> Tensor:
    """The padding ahead of each expert. Using the map's counts avoids a copy, and experts never overlap."""
    spans = ops.expert_spans(row_id_map)
    padding = (spans[:, 0] - spans[:, 1]) % align_size
    return padding.cumsum(0) - padding


def moe_permute_and_pad_with_probs(
    inp: Tensor,
    probs: Tensor,
    routing_map: Tensor,
    tokens_per_expert: Tensor | Sequence[int],
    align_size: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """`moe_permute_with_probs`, with each expert's rows padded with zeros to a multiple of `align_size`.

    Returns `(out, permuted_probs, row_id_map, pad_offsets, padded_tokens_per_expert)`. Pass `pad_offsets`,
    the padding ahead of each expert, to `moe_unpermute`. The host waits if `tokens_per_expert` is on the GPU.
    """
    _check_routing(inp, routing_map, False, probs=probs)
    counts = _integers("tokens_per_expert", tokens_per_expert, inp)
    check_shape("tokens_per_expert", counts, routing_map.shape[1:])
    align_size = _integer("align_size", align_size)
    if not 0 < align_size <= _MAX_ROWS:
        raise ValueError(f"align_size is {int(align_size)}; it must be 1 to {_MAX_ROWS}")
    if counts.is_cpu:
        _check_host_counts(counts, routing_map)
    else:
        counts = counts.clamp(0, inp.shape[0])
    padded_counts = counts + -counts % align_size
    rows = int(padded_counts.sum())
    row_id_map = ops.route_tokens(_native_routing(routing_map), False, 0)
    pad_offsets = _pad_offsets(row_id_map, align_size)
    out = permute_rows(inp, row_id_map, rows, pad_offsets)
    return out, permute_probs(probs, row_id_map, rows, pad_offsets), row_id_map, pad_offsets, padded_counts


def _check_row_id_map(row_id_map: Tensor) -> None:
    check_tensor("row_id_map", row_id_map, (torch.int32,))
    shape = row_id_map.shape
    if len(shape) != 3 or shape[0] < 1 or shape[2] != 2:
        raise ValueError(
            f"row_id_map has shape {shape_text(shape)}; it must be one that a moe_permute returned"
        )


def _checked_pad_offsets(pad_offsets: Tensor, by_index: bool, experts: int) -> Tensor:
    if by_index:
        raise ValueError("pad_offsets is given with map_type='index'; it needs map_type='mask'")
    check_tensor("pad_offsets", pad_offsets, INDICES)
    check_shape("pad_offsets", pad_offsets, (experts,))
    return pad_offsets.long()


def _check_restore_shape(shape: Sequence[int], tokens: int, width: int) -> None:
    if not isinstance(shape, (list, tuple)):
        raise TypeError(f"restore_shape is a {type(shape).__name__}; it must be a sequence of sizes")
    if len(shape) < 2 or shape[-1] != width or math.prod(shape[:-1]) != tokens or min(shape) < 0:
        raise ValueError(
            f"restore_shape is {shape_text(shape)}; it must hold {int(tokens)} tokens of width {int(width)}"
        )


def moe_unpermute(
    inp: Tensor,
    row_id_map: Tensor,
    merging_probs: Tensor | None = None,
    restore_shape: Sequence[int] | None = None,
    map_type: str = "mask",
    *,
    pad_offsets: Tensor | None = None,
) -> Tensor:
    """Sums each token's rows of `inp` in float32 and in a fixed order, giving `[T, H]` in the dtype of `inp`.

    `merging_probs` weights the rows, and has the shape of the routing map. Rows from
    `moe_permute_and_pad_with_probs` need that call's `pad_offsets`.
    """
    by_index = _is_index(map_type)
    check_tensor("inp", inp, FLOATS, 2)
    _check_row_id_map(row_id_map)
    tokens, slots = ops.slots_shape(row_id_map)
    if merging_probs is not None:
        check_tensor("merging_probs", merging_probs, _PROBS)
        check_shape("merging_probs", merging_probs, (tokens, slots))
        if merging_probs.dtype == torch.float64:
            merging_probs = merging_probs.float()
    if restore_shape is not None:
        _check_restore_shape(restore_shape, tokens, inp.shape[1])
    if pad_offsets is not None:
        pad_offsets = _checked_pad_offsets(pad_offsets, by_index, slots)
    check_same_device("inp", inp, row_id_map=row_id_map, merging_probs=merging_probs, pad_offsets=pad_offsets)
    out = unpermute_rows(inp, row_id_map, pad_offsets, merging_probs)
    return out if restore_shape is None or len(restore_shape) == 2 else out.view(restore_shape)


def moe_tokens_per_expert(routing_map: Tensor, num_experts: int, map_type: str = "mask") -> Tensor:
    """How many rows each expert gets: int64 `[num_experts]`, on the device of `routing_map`."""
    by_index = _is_index(map_type)
    check_tensor("routing_map", routing_map, INDICES if by_index else _MASKS, 2)
    num_experts = _integer("num_experts", num_experts)
    if not by_index:
        if num_experts != routing_map.shape[1]:
            raise ValueError(
                f"num_experts is {int(num_experts)}; it must be {int(routing_map.shape[1])}, as in the mask"
            )
    elif not 0 <= num_experts <= ops.MAX_EXPERTS:
        raise ValueError(f"num_experts is {int(num_experts)}; it must be 0 to {ops.MAX_EXPERTS}")
    return ops.count_tokens(_native_routing(routing_map), by_index, num_experts).long()


def _order_chunks(
    inp: Tensor, split_sizes: Tensor | Sequence[int], sorted_index: Tensor | Sequence[int]
) -> tuple[Tensor, Tensor]:
    if jit_trace() is not None:
        raise unsupported(JIT_TRACE)
    sizes = _integers("split_sizes", split_sizes, inp)
    index = _integers("sorted_index", sorted_index, inp)
    check_shape("sorted_index", index, sizes.shape)
    return ops.order_chunks(sizes, index, inp.shape[0], inp.device)


def moe_sort_chunks_by_index(
    inp: Tensor, split_sizes: Tensor | Sequence[int], sorted_index: Tensor | Sequence[int]
) -> Tensor:
    """Splits the rows of `inp` `[T, H]` into chunks; output chunk `i` is input chunk `sorted_index[i]`.

    Bad sizes or indices raise when they are on the host. On the GPU they leave unfilled rows zero.
    """
    check_tensor("inp", inp, _MOVABLE, 2)
    source, target = _order_chunks(inp, split_sizes, sorted_index)
    return reorder_rows(inp, source, target)


def moe_sort_chunks_by_index_with_probs(
    inp: Tensor, probs: Tensor, split_sizes: Tensor | Sequence[int], sorted_index: Tensor | Sequence[int]
) -> tuple[Tensor, Tensor]:
    """`moe_sort_chunks_by_index`, moving `probs` `[T]` too: `(out, permuted_probs)`."""
    check_tensor("inp", inp, _MOVABLE, 2)
    check_tensor("probs", probs, _PROBS)
    check_shape("probs", probs, inp.shape[:1])
    check_same_device("inp", inp, probs=probs)
    source, target = _order_chunks(inp, split_sizes, sorted_index)
    return reorder_rows(inp, source, target), reorder_rows(probs, source, target)
