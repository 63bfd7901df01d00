"""Running an unchanged script, and preparing each trainer as it starts training."""

import functools
import os
import runpy
import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from .prepare import PREPARED, prepare

_HOME = "transformers.trainer"
_PROGRAM = "python -m transformer_engine_torch"
_USAGE = f"""usage: {_PROGRAM} SCRIPT [ARGS...]
       {_PROGRAM} -m MODULE [ARGS...]

Runs the script, and calls te.prepare on each transformers Trainer as it starts training."""


class _TrainerWatch:
    """An import finder that wraps `Trainer.train` once the script has imported it.

    The launcher must not import transformers first: a script may set variables that it reads at import.
    """

    def __init__(self) -> None:
        self.has_prepared = False

    def find_spec(self, name: str, path: Any = None, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == _HOME else None
        if spec is not None:
            loader: Any = spec.loader
            loader.exec_module = functools.partial(self._load, loader.exec_module)
        return spec

    def _load(self, execute: Any, module: ModuleType) -> None:
        execute(module)
        self.wrap(module.Trainer)

    def wrap(self, trainer_class: Any) -> None:
        stock = trainer_class.train

        @functools.wraps(stock)
        def train(trainer: Any, *args: Any, **kwargs: Any) -> Any:
            if not hasattr(trainer, PREPARED):
                prepare(trainer)
            self.has_prepared = True
            return stock(trainer, *args, **kwargs)

        trainer_class.train = train


def _run(arguments: list[str]) -> None:
    """Runs the script with the `sys.argv` and `sys.path` that Python itself would give."""
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
        return
    sys.argv = arguments
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = str(Path(arguments[0]).resolve().parent)
    runpy.run_path(arguments[0], run_name="__main__")


def _usage_error(arguments: list[str]) -> str:
    if arguments in ([], ["-m"]):
        return "name a script or a module"
    if arguments[0].startswith("-"):
        return "" if arguments[0] == "-m" else f"{arguments[0]} is no option"
    return "" if Path(arguments[0]).exists() else f"there is no file {arguments[0]}"


def launch(arguments: list[str]) -> None:
    if arguments[:1] in (["-h"], ["--help"]):
        print(_USAGE)
        return
    if error := _usage_error(arguments):
        print(f"{_USAGE}\n\nerror: {error}", file=sys.stderr)
        sys.exit(2)
    watch = _TrainerWatch()
    if _HOME in sys.modules:
        watch.wrap(sys.modules[_HOME].Trainer)
    else:
        sys.meta_path.insert(0, watch)
    try:
        _run(arguments)
    finally:
        if not watch.has_prepared and os.environ.get("RANK", "0") == "0":
            print(
                f"{_PROGRAM}: no trainer was prepared, since no transformers Trainer started training in "
                "this process. In a loop of your own, call te.convert(model).",
                file=sys.stderr,
            )
