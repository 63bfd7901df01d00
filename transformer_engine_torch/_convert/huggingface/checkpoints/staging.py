"""Replacing the checkpoint in a folder, so that a failure leaves the earlier one."""

import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

_CONFIG = "config.json"
_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _move_all(moves: list[tuple[Path, Path]]) -> None:
    """Or none. No target may exist before its move."""
    begun = []
    try:
        for source, target in moves:
            begun.append((source, target))
            os.replace(source, target)
    except BaseException:
        for source, target in reversed(begun):
            if os.path.lexists(target):
                os.replace(target, source)
        raise


def _swap(folder: Path, new: Path, earlier: Path) -> None:
    """The config leaves first and arrives last, so a killed process leaves no mixture that would load."""
    arriving = sorted(os.listdir(new), key=lambda name: name == _CONFIG)
    leaving = [name for name in os.listdir(folder) if name in arriving or _WEIGHTS.fullmatch(name)]
    leaving.sort(key=lambda name: name != _CONFIG)
    for name in arriving:
        _flush(new / name)
    _move_all(
        [(folder / name, earlier / name) for name in leaving]
        + [(new / name, folder / name) for name in arriving]
    )
    shutil.rmtree(earlier)


@contextlib.contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """An empty folder, whose files replace the checkpoint in `folder` once the body has succeeded."""
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    stage = Path(tempfile.mkdtemp(prefix=".save_fp8-", dir=folder))
    new, earlier = stage / "new", stage / "earlier"
    try:
        new.mkdir()
        earlier.mkdir()
        yield new
        _swap(folder, new, earlier)
    finally:
        shutil.rmtree(new, ignore_errors=True)
        for each in (earlier, stage, *[folder] * is_new):
            with contextlib.suppress(OSError):  # Not empty: files that could not be put back must stay.
                each.rmdir()
