"""Which files of a folder a new checkpoint replaces, and when it must leave the folder alone."""

import json
import os
import re
from pathlib import Path

from .methods import is_our_method
from .scales import WEIGHT_SCALE, is_fp8
from .shards import Entry, entries_in, shards_named_by

CONFIG, INDEX = "config.json", "model.safetensors.index.json"
_SINGLE = "model.safetensors"
_ADAPTER = re.compile(r"adapter_(config\.json|model\b.*)|pytorch_lora_weights\..*")
# Servers read every safetensors file. Other types count by name, since trainers keep their state in them too.
_WEIGHTS = re.compile(
    r".*\.(safetensors|gguf)|.*\.(safetensors|bin|h5|msgpack)\.index(\.\w+)?\.json"
    r"|(?=.*(model|weight|consolidated|checkpoint|ckpt))(?!.*optim).*"
    r"\.(bin|pt|pth|ckpt|h5|msgpack|npz|ot|onnx|onnx_data)"
)
# Servers would read the new weights by these, which describe the old ones.
_QUANTIZATION_CONFIGS = {"hf_quant_config.json", "quant_config.json", "quantize_config.json"}


def _declares_no_fp8_layer(folder: Path, weights: dict[str, Entry]) -> bool:
    """As `save_fp8` does when no layer qualifies, and a config left over from FP8 weights does not."""
    settings = json.loads((folder / CONFIG).read_bytes())["quantization_config"]
    listed = tuple(f"{name}." for name in settings["modules_to_not_convert"])
    in_blocks = [
        key for key, entry in weights.items() if re.search(r"\.\d+\.", key) and len(entry.shape) == 2
    ]
    return is_our_method(settings) and all(
        key.startswith(listed) for key in in_blocks if key.endswith("weight")
    )


def _fp8_files(folder: Path, head: str) -> set[str]:
    """Those of the checkpoint that `head` is or indexes, if it is provably in FP8."""
    try:
        names = shards_named_by(folder / head) if head == INDEX else {head}
        paths = [folder / name for name in names if (folder / name).exists()]
        entries = {key: entry for path in paths for key, entry in entries_in(path).items()}
        weights = {key: entry for key, entry in entries.items() if not re.search(WEIGHT_SCALE, key)}
        narrow = {
            entry.dtype for key, entry in weights.items() if entry.dtype.itemsize == 1 and "weight" in key
        }
        has_fp8 = any(is_fp8(entry.dtype) for entry in weights.values())
        is_ours = all(map(is_fp8, narrow)) and (has_fp8 or _declares_no_fp8_layer(folder, weights))
    except (OSError, ValueError, LookupError, TypeError):
        return set()
    return {head, *names} if is_ours else set()


def _listing(names: set[str]) -> str:
    return ", ".join(sorted(names)[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def replaced_files(folder: Path, overwrite: bool) -> set[str]:
    """The names of the files that must leave with a save. Raises if the folder's contents forbid one."""
    names = {name for name in os.listdir(folder) if not (folder / name).is_dir()}
    if adapter := set(filter(_ADAPTER.fullmatch, names)):
        raise ValueError(
            f"{folder} holds an adapter ({_listing(adapter)}), which readers would apply on top of the saved "
            "weights; save to another folder"
        )
    weights = set(filter(_WEIGHTS.fullmatch, names))
    if not overwrite and (others := weights - _fp8_files(folder, _SINGLE) - _fp8_files(folder, INDEX)):
        raise ValueError(
            f"{folder} holds weights that are not an FP8 checkpoint ({_listing(others)}); save to another "
            "folder, or pass overwrite=True to delete them"
        )
    return weights | (names & _QUANTIZATION_CONFIGS)
