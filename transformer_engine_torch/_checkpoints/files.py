"""A checkpoint's tensors, and which of them scale which, checked before any weight is read."""

import re
from collections.abc import Container, Iterable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from .._base.checks import shape_text
from .._convert.frozen_state import SCALE_SUFFIX
from .._weights.frozen import CODES
from .scales import (
    ACTIVATION_SCALE,
    ZERO_POINT,
    Block,
    Scale,
    fitted_scale,
    grid_of,
    is_fp8,
    marks_quantization,
    scale_key,
)
from .shards import Entry, OnDisk, OpenFile, as_tensor, entries_in


class Files:
    """`outlines` has each tensor but the scales, on the meta device. `blocks` are those a scale may have."""

    def __init__(self, paths: Iterable[str], blocks: Sequence[Block]) -> None:
        self.blocks = blocks
        self.homes: dict[str, Path] = {}
        self.entries: dict[str, Entry] = {}
        self._held: dict[Path, OpenFile] = {}
        for path in map(Path, paths):
            self._add(path)
        if not self.entries:
            raise OSError("the checkpoint's files hold no tensor")
        self.scale_keys = self._paired()  # By the key of the codes, which may be missing.
        scales = set(self.scale_keys.values())
        self.outlines = {
            key: torch.empty(entry.shape, dtype=entry.dtype, device="meta")
            for key, entry in self.entries.items()
            if key not in scales
        }

    def _add(self, path: Path) -> None:
        if path.suffix != ".safetensors":
            raise ValueError(f"{path} is not a safetensors file, so it holds no FP8 checkpoint")
        if not path.is_file():
            raise FileNotFoundError(f"{path} is missing, but the checkpoint's index names it")
        entries = entries_in(path)
        self.entries |= entries
        self.homes |= dict.fromkeys(entries, path)

    def _paired(self) -> dict[str, str]:
        """Beside a weight that is wider than a byte, any name but transformers' may be the model's own."""
        pairs = {key.removesuffix(SCALE_SUFFIX): key for key in self.entries if key.endswith(SCALE_SUFFIX)}
        for key, entry in self.entries.items():
            if entry.dtype.itemsize == 1 and (name := scale_key(key, self.entries)):
                pairs[key] = name
        return pairs

    def fault(self, key: str, text: str) -> ValueError:
        """With the files that hold the tensor and its scale."""
        keys = key, self.scale_keys.get(key, key)
        paths = dict.fromkeys(str(self.homes[name]) for name in keys if name in self.homes)
        return ValueError(f"{' and '.join(paths)}: {text}")

    def read(self, key: str) -> Tensor:
        return as_tensor(OpenFile(self.homes[key]).read(self.entries[key]), self.entries[key])

    def kept(self, key: str) -> Tensor | OnDisk:
        """For a later save. A matrix stays in its file, which stays open."""
        entry, path = self.entries[key], self.homes[key]
        if len(entry.shape) < 2:
            return self.read(key)
        if path not in self._held:
            self._held[path] = OpenFile(path)
        return OnDisk(self._held[path], key, entry)

    def is_quantized(self, key: str) -> bool:
        return key in self.scale_keys or is_fp8(self.outlines[key].dtype)

    def checked_scale(self, key: str, codes: Tensor) -> Scale:
        """`codes` outlines the tensor at `key`, or the stack that its scale is for."""
        if codes.dtype.itemsize > 1:
            raise self.fault(key, f"{key} is not {CODES}, but it has a scale")
        if not is_fp8(codes.dtype):
            raise self.fault(key, f"{key} is {codes.dtype}, not FP8; open this checkpoint by from_pretrained")
        if codes.dim() < 2:
            raise self.fault(key, f"{key} is {codes.dtype}, but it is no matrix")
        if key not in self.scale_keys:
            raise self.fault(key, f"{key} is {codes.dtype}, but {key}{SCALE_SUFFIX} is missing")
        name = self.scale_keys[key]
        stored = self.read(name)
        scale = fitted_scale(stored, codes.shape, self.blocks)
        if scale is None:
            block = self.blocks[0]
            wanted = shape_text(grid_of(codes.shape, block))
            raise self.fault(
                key,
                f"{name} is {stored.dtype} of shape {shape_text(stored.shape)}; for blocks of {block[0]}x"
                f"{block[1]} it must be floating or uint8, of shape {wanted}",
            )
        if not scale.values.isfinite().all():
            raise self.fault(key, f"{name} holds a NaN or an infinity")
        return scale

    def leftovers(self, placed: Container[str]) -> list[str]:
        """The keys that are not placed, less those that scaling at run time makes idle.

        Raises for one that may change what a weight means, such as a zero point or a second scale.
        """
        layers = {key.rpartition(".")[0]: key for key in self.outlines if self.is_quantized(key)}
        keys = []
        for key, outline in self.outlines.items():
            codes_key = layers.get(key.rpartition(".")[0])
            if key in placed or (re.search(ACTIVATION_SCALE, key) and (codes_key or outline.numel() == 1)):
                continue
            if re.search(ZERO_POINT, key) and not self.read(key).float().any():
                continue
            is_stray = codes_key in placed and not key.endswith("bias")
            if is_stray or marks_quantization(key) or re.search(ZERO_POINT, key):
                raise self.fault(
                    key,
                    f"{key} belongs to a quantized weight that is not FP8 codes times one scale; open this "
                    "checkpoint by from_pretrained, with its method's library installed",
                )
            keys.append(key)
        return keys
