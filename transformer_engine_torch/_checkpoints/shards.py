"""Safetensors files and their index: checking them, and reading one tensor at a time."""

import json
import os
import weakref
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

_DTYPES = {
    "BOOL": torch.bool,
    "BF16": torch.bfloat16,
    "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}
_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
_HEADER_STEP = 1 << 16


class Entry(NamedTuple):
    """A tensor, and its range of bytes in its file."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    start: int
    end: int


def _header(path: Path) -> tuple[dict[str, Any], int]:
    """The header, and where the tensors begin. A length past the JSON text stops at the first NUL."""
    with path.open("rb") as file:
        length, text = int.from_bytes(file.read(_LENGTH_BYTES), "little"), bytearray()
        start = _LENGTH_BYTES + length
        if length > _MAX_HEADER_BYTES or start > path.stat().st_size:
            raise ValueError(f"its header claims {length} bytes")
        while step := file.read(min(_HEADER_STEP, length - len(text))):
            if b"\0" in step:
                raise ValueError(f"its header is not the {length} bytes of text that it claims")
            text += step
    return {key: fields for key, fields in json.loads(text).items() if key != "__metadata__"}, start


def entries_in(path: Path) -> dict[str, Entry]:
    """By key. Raises for a damaged file, without reading its tensors."""
    try:
        header, start = _header(path)
        spans = {key: [start + at for at in fields["data_offsets"]] for key, fields in header.items()}
        size = path.stat().st_size
        if cut := [(end, key) for key, (_, end) in spans.items() if end > size]:
            raise ValueError(f"it ends before the end of {min(cut)[1]}")
        with safe_open(path, "pt"):  # Checks the types, shapes and ranges against each other.
            pass
    except (SafetensorError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is truncated or damaged: {error}") from error
    for key, fields in header.items():
        if fields["dtype"] not in _DTYPES:
            raise ValueError(f"{path}: {key} is {fields['dtype']}, which is neither FP8 nor a plain type")
    return {
        key: Entry(_DTYPES[fields["dtype"]], tuple(fields["shape"]), *spans[key])
        for key, fields in header.items()
    }


def shards_named_by(index: Path) -> set[str]:
    """Raises for an index that transformers could not follow."""
    subject = f"{index.name} of {index.parent}"
    try:
        fields = json.loads(index.read_bytes())
    except ValueError as error:
        raise ValueError(f"{subject} is truncated or damaged ({error})") from error
    for name in "weight_map", "metadata":
        if not isinstance(fields, dict) or not isinstance(fields.get(name), dict):
            raise ValueError(f"{subject} is damaged: it has no object named {name}")
    names = list(fields["weight_map"].values())
    if not names or not all(isinstance(name, str) for name in names):
        raise ValueError(f"{subject} is damaged: its weight_map must give a file's name for each tensor")
    return set(names)


class OpenFile:
    """Stays readable after its path is deleted or given to another file."""

    def __init__(self, path: Path) -> None:
        self.path, self.descriptor = path.absolute(), os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)

    def read(self, entry: Entry) -> bytearray:
        """Zeros stand for what lies past the file's end."""
        data, done = bytearray(entry.end - entry.start), 0
        while count := os.preadv(self.descriptor, [memoryview(data)[done:]], entry.start + done):
            done += count
        return data


def as_tensor(data: bytearray, entry: Entry) -> Tensor:
    flat = torch.frombuffer(data, dtype=entry.dtype) if data else torch.empty(0, dtype=entry.dtype)
    return flat.view(entry.shape)


class OnDisk:
    """A tensor that is left in its file. Copies share it, and a pickle holds the tensor itself."""

    def __init__(self, file: OpenFile, key: str, entry: Entry) -> None:
        self.file, self.key, self.entry = file, key, entry
        self.dtype, self.shape = entry.dtype, torch.Size(entry.shape)
        self.checksum = zlib.crc32(file.read(entry))

    def _intact(self, file: OpenFile | None) -> bytearray | None:
        try:
            data = (file or OpenFile(self.file.path)).read(self.entry)
        except OSError:  # A network file system may drop a deleted file that is still open.
            return None
        return data if zlib.crc32(data) == self.checksum else None

    def read(self) -> Tensor:
        """From the open file, or else from whatever has its path now."""
        for file in self.file, None:
            if (data := self._intact(file)) is not None:
                return as_tensor(data, self.entry)
        raise OSError(
            f"{self.file.path} no longer holds the {self.key} that te.load_fp8 left there; put the original "
            "file back, or save the model's own weights with te.revert(model).save_pretrained"
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> "OnDisk":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """As bytes, because plain pickle cannot load FP8 tensors."""
        return Tensor.view, (self.read().view(torch.uint8), self.dtype)
