"""Loads the compiled extension, and presents its operators to eager code and to `torch.compile`."""

import functools
import importlib
import json
import re
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar, cast

import torch

Function = TypeVar("Function", bound=Callable[..., Any])


def _read_build_record() -> dict[str, Any]:
    try:
        return json.loads(Path(__file__).with_name("_C.json").read_text())
    except FileNotFoundError:
        raise ImportError(
            f"transformer_engine_torch in {Path(__file__).parent} is not built; run `make build` there, or "
            "import an installed copy from another folder"
        ) from None


def _load_extension(record: dict[str, Any]) -> ModuleType:
    """Checks the version first: a mismatched binary fails with an unreadable symbol name, or crashes."""
    running = str(torch.__version__)
    if [int(part) for part in re.findall(r"\d+", running)[:2]] < [2, 10]:
        raise ImportError(f"transformer_engine_torch needs torch 2.10 or later; found {running}")
    if not record["stable"] and running.partition("+")[0] != record["torch"].partition("+")[0]:
        raise ImportError(
            f"this classic-ABI build of transformer_engine_torch was made for torch {record['torch']}, but "
            f"torch {running} is running; rebuild it with --no-build-isolation, or use the stable ABI"
        )
    return importlib.import_module("._C", __package__)


_record = _read_build_record()
extension = _load_extension(_record)
_native_library = torch.library.Library("_te_native", "FRAGMENT")
_traced_library = torch.library.Library("_te", "FRAGMENT")


def native_op(name: str) -> Callable[..., None]:
    """An operator of the extension. It writes into tensors that its caller allocated, and has no gradient."""
    torch.library.register_fake(f"_te_native::{name}", lambda *arguments: None, lib=_native_library)
    _native_library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    op = getattr(torch.ops._te_native, name).default

    def call(*arguments: Any) -> None:
        try:
            op(*arguments)
        except RuntimeError as error:
            # The stable ABI cannot carry the allocator's exception, and trainers catch this type.
            if str(error).startswith("out of memory"):
                raise torch.OutOfMemoryError(str(error)) from None
            raise

    return call


def is_traced() -> bool:
    """Whether a compiler or a dispatch mode watches the operators.

    Either must see functional ones. Selective checkpointing, for one, skips an operator whose result it kept,
    and a skipped native one would leave its output unwritten.
    """
    return torch.compiler.is_dynamo_compiling() or torch._C._len_torch_dispatch_stack() > 0


def traceable(signature: str) -> Callable[[Function], Function]:
    """Makes a function that allocates its results and calls native operators one node of a compiled graph.

    The function is its own fake kernel, since native operators do nothing on fake tensors; so fake and real
    strides cannot differ. Eager callers skip the extra dispatch.
    """

    def decorate(function: Function) -> Function:
        name = function.__name__.lstrip("_")
        _traced_library.define(name + signature, tags=[torch.Tag.pt2_compliant_tag])
        _traced_library.impl(name, function, "CompositeExplicitAutograd")
        _traced_library.impl(name, torch.library.fallthrough_kernel, "Autograd")
        torch.library.register_fake(f"_te::{name}", function, lib=_traced_library)
        op = getattr(torch.ops._te, name).default

        @functools.wraps(function)
        def call(*arguments: Any) -> Any:
            return op(*arguments) if is_traced() else function(*arguments)

        return cast(Function, call)

    return decorate


def build_info() -> dict[str, Any]:
    """How the extension was built: its `abi`, whether it has `cuda`, its `archs` and its `torch`."""
    return {
        "abi": "stable" if extension.stable_abi else "classic",
        "cuda": extension.with_cuda,
        "archs": list(_record["archs"]),
        "torch": _record["torch"],
    }


def path_counts() -> dict[str, int]:
    """How many calls in this process took each product engine and each slow path (see docs/engines.md)."""
    return extension.path_counts()
