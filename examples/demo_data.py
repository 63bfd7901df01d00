"""Text as bytes, cut into batches."""

import sysconfig
from pathlib import Path

import torch
from torch import Tensor

PACKAGES = ("asyncio", "concurrent", "email", "http", "importlib", "json", "logging", "pydoc_data", "xml")


def standard_library_text() -> bytes:
    """Some 7 MB of Python's own source and manual: more than a default run reads."""
    root = Path(sysconfig.get_path("stdlib"))
    files = [*root.glob("*.py"), *[file for name in PACKAGES for file in (root / name).rglob("*.py")]]
    return b"".join(file.read_bytes() for file in sorted(files))


def cut_batches(text: bytes, steps: int, rows: int, length: int) -> Tensor:
    """[steps, rows, length] bytes in a fixed random order. No passage repeats until all have been used."""
    count = len(text) // length
    passages = torch.frombuffer(bytearray(text[: count * length]), dtype=torch.uint8).view(count, length)
    generator = torch.Generator().manual_seed(0)
    epochs = [torch.randperm(count, generator=generator) for _ in range(0, steps * rows, count)]
    return passages[torch.cat(epochs)[: steps * rows]].view(steps, rows, length)
