"""A checkpoint's safetensors files, checked before any weight is read."""

import json
from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ...._weights.frozen import CODES
from ...frozen_state import SCALE_SUFFIX, stored_form_fault

_DTYPES = {"F8_E4M3": CODES, "F8_E5M2": torch.float8_e5m2, "U8": torch.uint8, "I8": torch.int8}


def _first_cut_key(path: Path) -> str:
    """safetensors refuses a short file whole, so this reads the header itself, for the message alone."""
    try:
        with path.open("rb") as file:
            length, size = int.from_bytes(file.read(8), "little"), path.stat().st_size
            entries = json.loads(file.read(min(length, size)))
        ends = {key: each["data_offsets"][1] for key, each in entries.items() if key != "__metadata__"}
        return min((key for key in ends if 8 + length + ends[key] > size), key=ends.__getitem__)
    except (ValueError, LookupError, TypeError, AttributeError):
        return ""


class Files:
    """`outlines` has each tensor's shape, on the meta device, and its dtype if that is one byte wide."""

    def __init__(self, paths: Iterable[str]) -> None:
        self.homes: dict[str, Path] = {}
        self.outlines: dict[str, Tensor] = {}
        self.scales: dict[str, Tensor] = {}  # By the key of the codes.
        for path in map(Path, paths):
            self._read(path)

    def _read(self, path: Path) -> None:
        if path.suffix != ".safetensors":
            raise ValueError(f"{path} is not a safetensors file, so it holds no FP8 checkpoint")
        if not path.is_file():
            raise FileNotFoundError(f"{path} is missing, but the checkpoint's index names it")
        try:
            with safe_open(path, "pt") as file:
                for key in file.keys():  # noqa: SIM118  It is no dict.
                    part = file.get_slice(key)
                    dtype = _DTYPES.get(part.get_dtype())
                    self.homes[key] = path
                    self.outlines[key] = torch.empty(part.get_shape(), dtype=dtype, device="meta")
                    if key.endswith(SCALE_SUFFIX):
                        self.scales[key.removesuffix(SCALE_SUFFIX)] = file.get_tensor(key).clone()
        except SafetensorError as error:
            key = _first_cut_key(path)
            cause = f"truncated: it ends before the end of {key}" if key else "truncated or damaged"
            raise ValueError(f"{path} is {cause} ({error})") from error

    def fault(self, key: str, text: str) -> ValueError:
        """With the files that hold the tensor and its scale."""
        paths = dict.fromkeys(
            str(self.homes[each]) for each in (key, key + SCALE_SUFFIX) if each in self.homes
        )
        return ValueError(f"{' and '.join(paths)}: {text}")

    def is_quantized(self, key: str) -> bool:
        dtype = self.outlines[key].dtype
        return key in self.scales or (dtype.is_floating_point and dtype.itemsize == 1)

    def checked_scale(self, key: str, codes: Tensor) -> Tensor:
        """As float32, which holds every narrower float exactly."""
        scale = self.scales.get(key)
        if codes.dtype.itemsize > 1:
            raise self.fault(key, f"{key} is not {CODES}, but it or a tensor joined to it has a scale")
        if codes.dim() < 2:
            raise self.fault(key, f"{key} is {codes.dtype}, but it is no matrix")
        if text := stored_form_fault(key, codes, scale, codes.shape):
            raise self.fault(key, text)
        assert scale is not None
        if not scale.float().isfinite().all():
            raise self.fault(key, f"{key}{SCALE_SUFFIX} holds a NaN or an infinity")
        return scale.float()
