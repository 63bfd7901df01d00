"""`save_fp8` and `load_fp8`, which import transformers when they are called."""

import importlib
import os
from pathlib import Path
from typing import Any

from torch import nn

from .._convert.candidates import check_model


def _require_transformers(caller: str) -> None:
    try:
        version = importlib.import_module("transformers").__version__
    except ModuleNotFoundError as error:
        version = f"missing ({error})"
    major = version.partition(".")[0]
    if not major.isdigit() or int(major) < 5:
        raise ImportError(
            f"{caller} needs transformers 5 or later, which is {version}; "
            "pip install 'te-torch-fp8[huggingface]'"
        )


def _path_text(name: str, value: Any) -> str:
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{name} is a {type(value).__name__}; it must be a string or a path")
    if not os.fspath(value):
        raise ValueError(f"{name} is empty")
    return os.fspath(value)


def _check_flag(name: str, value: Any) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} is a {type(value).__name__}; it must be True or False")


def save_fp8(
    model: nn.Module,
    directory: str | os.PathLike[str],
    *,
    max_shard_size: int | str = "5GB",
    overwrite: bool = False,
) -> None:
    """Writes a converted Hugging Face model as a fine-grained FP8 checkpoint, and leaves the model unchanged.

    Each converted layer that transformers and vLLM can read in FP8 gets E4M3 codes and a scale for each
    128x128 block; a warning counts the others, which are written in the model's dtype. A frozen weight keeps
    its bytes.

    It replaces an FP8 checkpoint in the directory, which stays whole if the save fails. It refuses one that
    holds other weights, unless `overwrite` lets it delete them, and always one that holds an adapter.
    """
    check_model(model)
    folder = Path(_path_text("directory", directory))
    _check_flag("overwrite", overwrite)
    _require_transformers("te.save_fp8")
    from .writing import write_checkpoint

    write_checkpoint(model, folder, max_shard_size, overwrite)


def load_fp8(name_or_directory: str | os.PathLike[str], *, dequantize: bool = False, **kwargs: Any) -> Any:
    """Opens an FP8 checkpoint, with just its FP8 layers converted and frozen, and their codes unchanged.

    That needs E4M3 codes whose scales are constant over 128x128 blocks. `dequantize` gives a plain model with
    the true values instead, from finer scales and other FP8 types too. The model's class is the one that its
    config names. `kwargs` are those of `from_pretrained`, such as `dtype`, `device_map` and `revision`. Any
    other kind of checkpoint, or a damaged one, raises.
    """
    name = _path_text("name_or_directory", name_or_directory)
    _check_flag("dequantize", dequantize)
    _require_transformers("te.load_fp8")
    from .reading import read_checkpoint

    return read_checkpoint(name, dequantize, kwargs)
