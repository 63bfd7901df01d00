"""Frozen weights under FSDP2, which shards and gathers their codes. Each rank keeps all the scales."""

from typing import Any

import torch
from torch import Tensor

from .._base.callers import is_called_from
from .._base.formats import block_count
from .._base.torch_internals import PIN_MEMORY, TO_COPY, local_shard, tree_map_only
from .._weights.frozen import CODES, FrozenWeight, empty_scale, keeps_codes
from .._weights.sealed import Arguments, Keywords, Sealed, new_sealed
from .._weights.stored import Checkpointed, Place, StoredWeight
from .tensor_parallel import is_distributed

aten = torch.ops.aten

_ON_BYTES = {
    aten.new_zeros.default,
    aten.new_empty.default,
    aten.empty_like.default,
    TO_COPY,
    PIN_MEMORY,
}


class FrozenShard(Sealed):
    """Some of a `FrozenWeight`'s codes. It does not know which, so it has no values."""

    codes: Tensor  # As uint8, which every collective takes.
    scale: Tensor

    def __new__(cls, codes: Tensor, scale: Tensor, dtype: torch.dtype) -> "FrozenShard":
        shard = new_sealed(cls, codes, dtype)
        shard.codes, shard.scale = codes, scale
        return shard

    def read(self) -> Tensor:
        raise RuntimeError(
            "a shard of a weight that is stored in FP8 has no values by itself; use the model's "
            "state_dict, or call te.revert before fully_shard"
        )

    def serve(self, op: Any, args: Arguments, kwargs: Keywords) -> Any:
        if op is aten.copy_.default and type(args[0]) is FrozenShard:
            self.codes.copy_(args[0].codes)
            self.scale.copy_(args[0].scale)
            return self
        if op is aten.is_pinned.default:
            return self.codes.is_pinned()
        dtype = kwargs.get("dtype") or self.dtype
        if not ((op.is_view and op is not aten.view.dtype) or op in _ON_BYTES) or not keeps_codes(dtype):
            return NotImplemented
        result = op(self.codes, *args, **{name: value for name, value in kwargs.items() if name != "dtype"})
        return tree_map_only(
            Tensor, lambda codes: FrozenShard(codes, self._scale_beside(codes), dtype), result
        )

    def _scale_beside(self, codes: Tensor) -> Tensor:
        if self.scale.device == codes.device:
            return self.scale
        scale = empty_scale(self.scale.shape, codes.device)
        return scale if self.scale.is_meta else scale.copy_(self.scale)

    def fsdp_pre_all_gather(
        self, mesh: Any, shape: torch.Size, strides: Any, module: Any, policy: Any
    ) -> Any:
        if self.shape[1:] != shape[1:]:
            raise ValueError("a weight that is stored in FP8 can be sharded only along its first axis")
        missing = block_count(shape[0], mesh.size()) - self.shape[0]
        padded = torch.cat([self.codes, self.codes.new_zeros(missing, *shape[1:])]) if missing else self.codes
        return (padded,), shape

    def fsdp_post_all_gather(
        self, gathered: tuple[Tensor], shape: torch.Size, dtype: torch.dtype, *, out: Any = None
    ) -> Any:
        """FSDP2 refills the same memory each time. The scale may be a copy, and loaded anew since."""
        if out is not None:
            if out.scale.data_ptr() != self.scale.data_ptr():
                out.scale.data.copy_(self.scale)  # Autograd may have saved it, and must see no change.
            return None
        codes = gathered[0][: shape[0]].view(CODES)
        return FrozenWeight(codes, self._scale_beside(codes), dtype), ()

    def __tensor_flatten__(self) -> tuple[list[str], torch.dtype]:
        return ["codes", "scale"], self.dtype

    @staticmethod
    def __tensor_unflatten__(tensors: dict[str, Tensor], dtype: torch.dtype, *unused: Any) -> "FrozenShard":
        return FrozenShard(tensors["codes"], tensors["scale"], dtype)


def _like(weight: Any, local: Tensor) -> Tensor:
    mesh, placements = weight.device_mesh, weight.placements
    return type(weight).from_local(local, mesh, placements, shape=weight.shape, stride=weight.stride())


class _EmptyShard(StoredWeight):
    """torch.distributed.checkpoint would load nothing into it. It asks for one code, to get the scales."""

    def __create_chunk_list__(self) -> list[Any]:
        from torch.distributed.checkpoint import ChunkStorageMetadata  # Slow to import.

        return [ChunkStorageMetadata(torch.Size([0] * self.dim()), torch.Size([1] * self.dim()))]

    def __get_tensor_shard__(self, index: Any) -> StoredWeight:
        if any(index.offset):  # Where the shard itself lies, so it is being saved.
            return super().__get_tensor_shard__(index)
        corner = Place((0,) * self.dim(), self.place.within)
        return _ScalesOnly(self.codes.new_empty([1] * self.dim()), self.scale, self.dtype, corner)


class _ScalesOnly(Checkpointed):
    def receive(self, source: Tensor) -> None:
        if isinstance(source, StoredWeight):
            super().receive(source)


def _entry(weight: Any) -> StoredWeight:
    shard: Any = local_shard(weight)
    (chunk,) = weight.__create_chunk_list__()
    cls = StoredWeight if shard.numel() or not weight.numel() else _EmptyShard
    return cls(
        shard.codes.view(CODES), shard.scale, weight.dtype, Place(tuple(chunk.offsets), tuple(weight.shape))
    )


def stored_shard(weight: Any) -> Tensor:
    """For `state_dict`: a DTensor whose shards know where they lie, and so have values."""
    return _like(weight, _entry(weight))


def loaded_shard(key: str, given: Any, scale: Tensor | None, weight: Any) -> Tensor | str:
    """The reverse, for tensors whose types and shapes are checked. Or else an error.

    Plain values must be the weight's own: a rank cannot find the scales of other ranks' rows.
    """
    error = (
        f"{key} and its parameter must be sharded alike, and in FP8 unless the values are unchanged; load "
        "other forms before sharding, or into a model after te.revert"
    )
    if not (is_distributed(given) and is_distributed(weight) and given.placements == weight.placements):
        return error
    codes = local_shard(given)
    if isinstance(codes, StoredWeight):
        scale, codes = codes.scale, codes.codes
    if scale is None:
        return weight if not weight.is_meta and _entry(weight).equals(codes) else error
    scale = empty_scale(scale.shape, codes.device).copy_(scale)
    return _like(weight, FrozenShard(codes.view(torch.uint8), scale, weight.dtype))


def _when_sharding(op: Any) -> Any:
    """FSDP2 cuts and pads a parameter by operators that must give anyone else plain values."""

    def handler(weight: FrozenWeight, *args: Any, **kwargs: Any) -> Any:
        if not is_called_from("torch.distributed.fsdp._fully_shard._fsdp_param", "_init_sharded_param"):
            return NotImplemented
        return FrozenShard(weight.codes.view(torch.uint8), weight.scale, weight.dtype).serve(op, args, kwargs)

    return handler


FrozenWeight.handlers.update({op: _when_sharding(op) for op in (aten.split.Tensor, aten.new_zeros.default)})
