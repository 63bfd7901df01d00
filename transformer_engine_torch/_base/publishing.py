"""Making classes belong to the package itself, for `pickle` and for `inspect` alike."""

import contextlib
import inspect
import linecache
import sys


def publish(package: str, *objects: object) -> None:
    """They pickle under the package's own name, so that moving a file breaks no stored model.

    `inspect` looks for a class in the file of the module that it names, and reads that through `linecache`.
    So each class's source follows the package's own lines there, as generated code's does in other libraries.
    """
    path = sys.modules[package].__file__ or ""
    lines = list(linecache.getlines(path))
    for each in objects:
        first_line, source = len(lines) + 1, []
        with contextlib.suppress(OSError):  # Installed without its source.
            source = inspect.getsourcelines(each)[0] if isinstance(each, type) else []
        each.__module__ = package
        if source and sys.version_info >= (3, 13):  # Setting `__module__` has deleted it.
            each.__firstlineno__ = first_line  # type: ignore[attr-defined]
        lines += source
    linecache.cache[path] = (sum(map(len, lines)), None, lines, path)  # Without a time, it never goes stale.
