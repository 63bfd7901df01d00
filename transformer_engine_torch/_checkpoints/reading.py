"""Opening a checkpoint: its config is judged here, and `from_pretrained` reads it through `quantizer`."""

import copy
import json
import os
from pathlib import Path
from typing import Any

import torch
import transformers

from . import quantizer
from .folder import CONFIG, INDEX
from .methods import declared_by, pop_settings
from .shards import shards_named_by
from .source import depth_of
from .staging import stages_in

_HUB_OPTIONS = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
)
_REFUSED_OPTIONS = (
    "device_mesh",
    "distributed_config",
    "gguf_file",
    "ignore_mismatched_sizes",
    "quantization_config",
    "state_dict",
    "tp_plan",
    "tp_size",
)


def _model_class(config: Any, file: str) -> Any:
    """A config that came with its own code has its own model too."""
    name = next(iter(config.architectures or ()), None)
    if name is None:
        return transformers.AutoModelForCausalLM
    if hasattr(transformers, name) and type(config).__module__.startswith("transformers."):
        return getattr(transformers, name)
    for loader, reference in getattr(config, "auto_map", {}).items():
        if str(reference).endswith(f".{name}"):
            return getattr(transformers, loader)
    raise ValueError(
        f"{file}: architectures names {name}, which transformers {transformers.__version__} lacks"
    )


def _configs(name: str, options: dict[str, Any]) -> tuple[Any, Any, dict[str, Any]]:
    """The config without the caller's changes and with them, and the options that are left for the model."""
    given = options.pop("config", None)
    shared = {key: options[key] for key in (*_HUB_OPTIONS, "trust_remote_code") if key in options}
    if isinstance(given, transformers.PreTrainedConfig):
        try:
            stored = type(given).from_pretrained(name, **shared)
        except OSError:
            stored = given
        return stored, copy.deepcopy(given), options
    config, rest = transformers.AutoConfig.from_pretrained(
        given or name, return_unused_kwargs=True, **options
    )
    stored = type(config).from_pretrained(given or name, **shared)
    return stored, config, {key: value for key, value in rest.items() if key in options} | shared


def _check_arguments(folder: Path, options: dict[str, Any]) -> None:
    for key in _REFUSED_OPTIONS:
        if options.get(key) not in (None, False):
            raise TypeError(f"te.load_fp8 does not take {key}; it loads the whole checkpoint as it is")
    if not (folder / CONFIG).exists() and (stages := stages_in(folder)):
        raise FileNotFoundError(
            f"{folder} has no {CONFIG}, since a te.save_fp8 to it is running or was killed; the next one "
            f"puts back any earlier files, which are in {stages[0]}"
        )


def _check_index(name: str, options: dict[str, Any]) -> None:
    hub_options = {key: options[key] for key in _HUB_OPTIONS if key in options and key != "force_download"}
    file = INDEX.replace(".json", f".{variant}.json") if (variant := options.get("variant")) else INDEX
    try:
        index = transformers.utils.cached_file(name, file, **hub_options)
    except OSError:
        return
    if index:
        shards_named_by(Path(index))


def read_checkpoint(name: str, dequantize: bool, options: dict[str, Any]) -> Any:
    folder = Path(name, options.get("subfolder") or "")
    _check_arguments(folder, options)
    dtypes = [options.pop(key, None) for key in ("dtype", "torch_dtype")]
    wants_info, file = options.pop("output_loading_info", False), os.fspath(folder / CONFIG)
    stored, config, options = _configs(name, options)
    config.quantization_config = quantizer.Request(
        quantizer.NAME,
        options.get("key_mapping"),
        dequantize,
        file,
        *declared_by(pop_settings(config), file),
        depth_of(stored),
        str(stored.dtype or torch.bfloat16).removeprefix("torch."),
    ).to_dict()
    dtype = next((given for given in dtypes if given not in (None, "auto")), config.dtype or torch.bfloat16)
    cls = _model_class(config, file)
    try:
        model, info = cls.from_pretrained(
            name, config=config, dtype=dtype, output_loading_info=True, **options
        )
    except (json.JSONDecodeError, UnicodeError, LookupError, TypeError, AttributeError, OSError):
        _check_index(name, options)  # transformers follows an index without checking it.
        raise
    if missing := sorted(info["missing_keys"]):
        raise ValueError(
            f"the safetensors files of {name} lack {len(missing)} tensors: {', '.join(missing[:5])}"
        )
    return (model, info) if wants_info else model
