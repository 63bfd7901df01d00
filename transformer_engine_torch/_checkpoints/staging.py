"""Replacing the checkpoint in a folder, so that a failure or a kill loses nothing.

A save writes into `new` of its own hidden stage, and holds that stage's lock while it lives. It then lists
the new files in a journal, moves the files that they replace to `earlier`, and moves them in. The config
leaves first and arrives last, so no mixture loads, and its arrival commits the save. `_settle` clears a stage
away from any point, for the save itself or, after a kill, for the next one.
"""

import contextlib
import fcntl
import json
import os
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

from .folder import CONFIG, replaced_files

_PREFIX = ".save_fp8-"
_NEW, _EARLIER, _JOURNAL, _LOCK = "new", "earlier", "journal.json", "lock"


@contextlib.contextmanager
def _opened(path: Path, flags: int) -> Iterator[int]:
    descriptor = os.open(path, flags, 0o666)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _locked(path: Path, wait: bool) -> Iterator[bool]:
    """Says whether it got the lock, which some file systems never give. The kernel frees a dead holder's."""
    with _opened(path, os.O_RDONLY if path.is_dir() else os.O_RDWR | os.O_CREAT) as descriptor:
        is_held = False
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            is_held = True
        yield is_held


def _flush(path: Path) -> None:
    with _opened(path, os.O_RDONLY) as descriptor:
        os.fsync(descriptor)


def _stamp(path: Path) -> list[int] | None:
    """Survives a rename, and tells a file from one that was written under its name later."""
    if not path.exists():
        return None
    status = path.stat()
    return [status.st_size, status.st_mtime_ns]


def _swap(folder: Path, stage: Path, replaced: set[str]) -> None:
    new = stage / _NEW
    arriving = sorted(os.listdir(new), key=lambda name: name == CONFIG)
    leaving = replaced | {name for name in arriving if os.path.lexists(folder / name)}
    if taken := [name for name in leaving if (folder / name).is_dir()]:
        raise IsADirectoryError(
            f"{folder / taken[0]} is a folder, but the checkpoint has a file of that name"
        )
    (stage / _JOURNAL).write_text(json.dumps({name: _stamp(new / name) for name in arriving}))
    _flush(stage / _JOURNAL)
    for name in sorted(leaving, key=lambda name: name != CONFIG):
        os.replace(folder / name, stage / _EARLIER / name)
    for name in arriving:
        os.replace(new / name, folder / name)


def _journal(stage: Path) -> dict[str, list[int]]:
    """Empty if it is missing or cut short, and then no file has arrived."""
    try:
        return dict(json.loads((stage / _JOURNAL).read_bytes()))
    except (FileNotFoundError, ValueError):
        return {}


def _put_back(folder: Path, earlier: Path) -> None:
    """Into a visible folder of their own, if something else has taken any of their names meanwhile."""
    names = sorted(os.listdir(earlier), key=lambda name: name == CONFIG) if earlier.is_dir() else []
    if not any(os.path.lexists(folder / name) for name in names):
        for name in names:
            os.replace(earlier / name, folder / name)
        return
    aside = folder / f"recovered-{earlier.parent.name.removeprefix(_PREFIX)}"
    os.rename(earlier, aside)
    warnings.warn(f"te.save_fp8 moved files that a killed save had set aside to {aside}", stacklevel=2)


def _undo(folder: Path, stage: Path, arrivals: dict[str, list[int]]) -> None:
    for name, stamp in arrivals.items():
        if not (stage / _NEW / name).exists() and _stamp(folder / name) == stamp:
            os.replace(folder / name, stage / _NEW / name)
    (stage / _JOURNAL).unlink(missing_ok=True)
    _put_back(folder, stage / _EARLIER)


def _settle(folder: Path, stage: Path) -> None:
    """Finishes a save that was committed, and undoes any other. It may itself be cut short and run again."""
    arrivals = _journal(stage)
    if not arrivals or (stage / _NEW / CONFIG).exists():
        _undo(folder, stage, arrivals)
    for name in _EARLIER, _NEW:
        shutil.rmtree(stage / name, ignore_errors=True)
    if not (stage / _EARLIER).exists():  # Without the journal, what is left there would be put back.
        (stage / _JOURNAL).unlink(missing_ok=True)


def _remove(stage: Path) -> None:
    """After its lock is closed, since NFS keeps an open file's folder."""
    with contextlib.suppress(OSError):  # Not empty: files that could not be put back must stay.
        (stage / _LOCK).unlink()
        stage.rmdir()


def stages_in(folder: Path) -> list[Path]:
    return [path for path in sorted(folder.glob(f"{_PREFIX}*")) if path.is_dir() and not path.is_symlink()]


def _recover(folder: Path) -> None:
    """Passes over a stage that is another user's, or that its own save removes meanwhile."""
    for stage in stages_in(folder):
        with contextlib.ExitStack() as lock:
            try:
                is_abandoned = lock.enter_context(_locked(stage / _LOCK, wait=False))
            except (FileNotFoundError, PermissionError):
                continue
            if is_abandoned:
                _settle(folder, stage)
                lock.close()
                _remove(stage)


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


@contextlib.contextmanager
def staged(folder: Path, overwrite: bool) -> Iterator[Path]:
    """An empty folder, whose files replace the checkpoint in `folder` once the body has succeeded.

    Saves to one folder may overlap. They take turns, by the folder's lock, to change what it holds.
    """
    with contextlib.ExitStack() as cleanup:
        if not folder.exists():
            folder.mkdir(parents=True, exist_ok=True)
            cleanup.callback(_remove_if_empty, folder)
        with _locked(folder, wait=True):
            _recover(folder)
            replaced_files(folder, overwrite)
            stage = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=folder))
            cleanup.callback(_remove, stage)
            cleanup.enter_context(_locked(stage / _LOCK, wait=True))
        with contextlib.ExitStack() as turn:
            try:
                (stage / _NEW).mkdir()
                (stage / _EARLIER).mkdir()
                yield stage / _NEW
                for path in (stage / _NEW).iterdir():
                    _flush(path)
                turn.enter_context(_locked(folder, wait=True))
                _recover(folder)
                _swap(folder, stage, replaced_files(folder, overwrite))
            finally:
                _settle(folder, stage)
