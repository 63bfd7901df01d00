"""Loads the compiled extension, which also registers its operators."""

import importlib
import json
import re
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

_PACKAGE = Path(__file__).parents[1]


def _read_build_record() -> dict[str, Any]:
    try:
        return json.loads((_PACKAGE / "_C.json").read_text())
    except FileNotFoundError:
        raise ImportError(
            f"transformer_engine_torch in {_PACKAGE} is not built; run `make build` there, or "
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
    return importlib.import_module(".._C", __package__)


_record = _read_build_record()
extension = _load_extension(_record)


def build_info() -> dict[str, Any]:
    """How the extension was built: its `abi`, whether it has `cuda`, its `archs` and its `torch`."""
    return {
        "abi": "stable" if extension.stable_abi else "classic",
        "cuda": extension.with_cuda,
        "archs": list(_record["archs"]),
        "torch": _record["torch"],
    }


def check_kernels_for(model: torch.nn.Module) -> None:
    if not extension.with_cuda and any(parameter.is_cuda for parameter in model.parameters()):
        raise ValueError(
            "the model is on a GPU, but transformer_engine_torch was built CPU-only; reinstall it under a "
            "CUDA build of torch, and without TE_WITH_CUDA=0"
        )


def path_counts() -> dict[str, int]:
    """How many calls in this process took each GEMM engine and each slow path (see docs/engines.md)."""
    return extension.path_counts()
