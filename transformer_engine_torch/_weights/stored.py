"""A frozen weight as an entry of a `state_dict`: one tensor, so no saver can part its codes from its scales.

Every reader gets the true values. torch's pickles keep the codes, and so does a frozen layer that loads it.
"""

import copy
import itertools
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.nn import functional

from .._base.torch_internals import TO_COPY, PlainAsParameter
from .frozen import CODES, FrozenWeight, from_stored, keeps_codes, scale_shape
from .scaled import SIDE, aliased, aliased_if_same
from .sealed import Sealed, new_sealed, refuse, write_count

aten = torch.ops.aten


class Place(NamedTuple):
    """Where a slice begins, in a weight of which shape."""

    start: tuple[int, ...]
    within: tuple[int, ...]

    def rearranged(self, axes: Sequence[int]) -> "Place":
        return Place(*(tuple(sizes[axis] for axis in axes) for sizes in self))


class StoredWeight(Sealed, PlainAsParameter):
    """The codes of a weight, or of a slice of it, with all of that weight's scales."""

    codes: Tensor
    scale: Tensor
    place: Place
    _host_copy: tuple[int, Tensor] | None = None  # The `write_count` when it was made, and the values.

    handlers: ClassVar[dict[Any, Any]] = {}

    def __new__(cls, codes: Tensor, scale: Tensor, dtype: torch.dtype, place: Place | None = None) -> Any:
        entry = new_sealed(cls, codes, dtype)
        entry.codes, entry.scale = codes, scale
        entry.place = place or Place((0,) * codes.dim(), tuple(codes.shape))
        return entry

    def holding(self, codes: Tensor, scale: Tensor, place: Place | None = None) -> Any:
        return type(self)(codes, scale, self.dtype, place or self.place)

    def is_whole(self) -> bool:
        return self.shape == self.place.within

    def frozen(self, dtype: torch.dtype) -> FrozenWeight:
        """This entry, which must be whole, as a frozen weight."""
        return from_stored(self.codes, self.scale, dtype)

    def read(self) -> Tensor:
        values = torch.empty_strided(self.shape, self.stride(), dtype=self.dtype, device=self.device)
        if not values.numel():
            return values
        *matrices, row, column = self.place.start
        top, left = row % SIDE, column % SIDE
        codes = functional.pad(self.codes.view(torch.uint8), (left, 0, top, 0)).view(CODES)
        corner = *matrices, row // SIDE, column // SIDE
        blocks = [
            slice(first, first + count) for first, count in zip(corner, scale_shape(codes.shape), strict=True)
        ]
        return values.copy_(
            from_stored(codes, self.scale[tuple(blocks)], self.dtype).read()[..., top:, left:]
        )

    def _on_host(self) -> Tensor:
        """The values, for savers that read memory, as safetensors does.

        They stay for as long as this entry does, since addresses must stay distinct. They are on the host
        whatever the entry's device, which may have no room for all of a model's weights in 16 bits.
        """
        if self._host_copy is None or self._host_copy[0] != write_count():
            values = torch.empty_strided(self.shape, self.stride(), dtype=self.dtype, device="cpu")
            self._host_copy = write_count(), values.copy_(self.read())
        return self._host_copy[1]

    def data_ptr(self) -> int:
        return 0 if self.is_meta else self._on_host().data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return super().untyped_storage() if self.is_meta else self._on_host().untyped_storage()

    def receive(self, source: Tensor) -> None:
        """`copy_`, which writes through to the weight."""
        if source.dtype == CODES:
            _refuse_bare_codes()
        if self.is_whole():
            if isinstance(source, StoredWeight) and source.is_whole():
                source = source.frozen(self.dtype)
            FrozenWeight(self.codes, self.scale, self.dtype).copy_(source)
        elif not self.equals(source):
            refuse("copying other values into a slice")

    def equals(self, values: Tensor) -> bool:
        own = self.read()
        return torch.equal(own, torch.empty_like(own).copy_(values))

    def __get_tensor_shard__(self, index: Any) -> "StoredWeight":
        """What torch.distributed.checkpoint saves, and what it loads into."""
        return Checkpointed(self.codes, self.scale, self.dtype, self.place)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """As bytes, because plain pickle cannot load FP8 tensors."""
        return _new_stored, (self.codes.view(torch.uint8), self.scale, self.dtype, *self.place)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        codes, scale = copy.deepcopy((self.codes, self.scale), memo)
        return self.holding(codes, scale)

    def _parts(self) -> list[Tensor]:
        """It has no `__tensor_flatten__`, by which savers would size and judge it as its codes."""
        return [self.codes, self.scale]


class Checkpointed(StoredWeight):
    """Takes a saved weight slice by slice, and all of its scales with each.

    The other slices are wrong until they have arrived too, so only torch.distributed.checkpoint gets one.
    """

    def receive(self, source: Tensor) -> None:
        if isinstance(source, StoredWeight) and source.place == self.place:
            self.codes.copy_(source.codes)
            self.scale.copy_(source.scale)
        else:
            super().receive(source)


def _new_stored(
    data: Tensor, scale: Tensor, dtype: torch.dtype, start: tuple[int, ...], within: tuple[int, ...]
) -> StoredWeight:
    """Stored states call this as an attribute of the package. Its name and arguments never change."""
    return StoredWeight(data.view(CODES), scale, dtype, Place(start, within))


def _refuse_bare_codes() -> NoReturn:
    raise RuntimeError(
        "E4M3 codes cannot be copied into a weight that is stored in FP8 without their scales. If this is a "
        "distributed checkpoint with weight_scale_inv keys, make one file of it with torch.distributed."
        "checkpoint.format_utils.dcp_to_torch_save, and give that to load_state_dict before sharding; "
        "te.revert(model) then gives plain weights"
    )


def _cloned(entry: StoredWeight, **options: Any) -> StoredWeight:
    return entry.holding(entry.codes.clone(**options), entry.scale.clone())


def _converted(entry: StoredWeight, dtype: Any = None, device: Any = None, **options: Any) -> Any:
    if not keeps_codes(dtype or entry.dtype):
        return NotImplemented
    codes, scale = (part.to(device or entry.device, copy=True) for part in (entry.codes, entry.scale))
    converted = type(entry)(codes, scale, dtype or entry.dtype, entry.place)
    is_alike = converted.dtype == entry.dtype and converted.stride() == entry.stride()
    if is_alike and converted.device != entry.device:
        converted._host_copy = entry._host_copy  # A saver moves it to the host after asking for its address.
    return converted


def _materialized(entry: StoredWeight, dtype: Any = None, device: Any = None, **options: Any) -> Any:
    """For torch.distributed.checkpoint, which gives memory to entries on the meta device."""
    return _empty_beside(entry, entry.shape, dtype, device) if entry.is_meta else NotImplemented


def _empty_beside(
    entry: StoredWeight, shape: Sequence[int], dtype: Any = None, device: Any = None, **options: Any
) -> Any:
    """`async_save` copies a subclass by `new_empty` and then its attributes. A plain one would stay empty."""
    if tuple(shape) != entry.shape or dtype not in (None, entry.dtype):
        return NotImplemented
    return entry.holding(
        torch.empty_like(entry.codes, device=device), torch.empty_like(entry.scale, device=device)
    )


def _overwritten(entry: StoredWeight, source: Tensor, non_blocking: bool = False) -> StoredWeight:
    entry.receive(source)
    return entry


# Savers cut stacked experts into matrices. Staying in FP8 through that keeps their memory small.


def _sliced(entry: StoredWeight, axis: int = 0, begin: Any = None, end: Any = None, step: int = 1) -> Any:
    if step != 1:
        return NotImplemented
    start = list(entry.place.start)
    start[axis] += slice(begin, end).indices(entry.shape[axis])[0]
    return entry.holding(
        aten.slice(entry.codes, axis, begin, end), entry.scale, Place(tuple(start), entry.place.within)
    )


def _split_by_sizes(entry: StoredWeight, sizes: Sequence[int], axis: int = 0) -> Any:
    sizes = [piece.shape[axis] for piece in entry.codes.split(sizes, axis)]  # type: ignore[arg-type]
    edges = itertools.pairwise([0, *itertools.accumulate(sizes)])
    return [_sliced(entry, axis, begin, end) for begin, end in edges]


def _selected(entry: StoredWeight, axis: int, index: int) -> Any:
    if entry.dim() != 3 or axis % 3:
        return NotImplemented
    codes, scale = entry.codes[index], entry.scale[entry.place.start[0] + index % len(entry)]
    return entry.holding(codes, scale, entry.place.rearranged((1, 2)))


def _squeezed(entry: StoredWeight, axis: int = 0) -> Any:
    return _selected(entry, axis, 0) if entry.shape[axis] == 1 else NotImplemented


def _transposed(entry: StoredWeight, a: int = 0, b: int = 1) -> Any:
    if sorted([a % entry.dim(), b % entry.dim()]) != [entry.dim() - 2, entry.dim() - 1]:
        return NotImplemented
    place = entry.place.rearranged((*range(entry.dim() - 2), -1, -2))
    return entry.holding(entry.codes.mT, entry.scale.mT, place)


StoredWeight.handlers.update(
    {
        aten.detach.default: aliased,
        aten.alias.default: aliased,
        aten.view.default: aliased_if_same,
        aten.as_strided.default: aliased_if_same,
        aten.clone.default: _cloned,
        TO_COPY: _converted,
        aten.empty_like.default: _materialized,
        aten.new_empty.default: _empty_beside,
        aten.copy_.default: _overwritten,
        aten.slice.Tensor: _sliced,
        aten.split.Tensor: _split_by_sizes,
        aten.split_with_sizes.default: _split_by_sizes,
        aten.select.int: _selected,
        aten.squeeze.dim: _squeezed,
        aten.t.default: _transposed,
        aten.transpose.int: _transposed,
    }
)
