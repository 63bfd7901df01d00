"""Opening a checkpoint: its config is judged here, and `from_pretrained` reads it through `quantizer`."""

import copy
import json
import os
from typing import Any

import torch
import transformers

from . import quantizer
from .layout import METHOD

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


def _take_method(config: Any, file: str) -> None:
    """Removes `quantization_config`, which must be the one that is known."""
    holders = config, config.get_text_config(decoder=True)
    found = next(filter(None, [vars(each).pop("quantization_config", None) for each in holders]), None)
    if found is None:
        raise ValueError(
            f"{file} has no quantization_config, so this is a plain checkpoint; open it by from_pretrained, "
            "then call te.convert and te.quantize_frozen"
        )
    settings = found.to_dict() if hasattr(found, "to_dict") else found
    if not isinstance(settings, dict):
        raise ValueError(f"{file}: quantization_config is {found!r}; it must be an object")
    for key, wanted in METHOD.items():
        value = settings.get(key, wanted if key == "activation_scheme" else None)
        if (list(value) if isinstance(value, tuple) else value) != wanted:
            raise ValueError(
                f"{file}: quantization_config.{key} is {value!r}; te.load_fp8 reads only {wanted!r}"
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


def _config(name: str, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """And the options that are left for the model."""
    given = options.pop("config", None)
    if isinstance(given, transformers.PreTrainedConfig):
        return copy.deepcopy(given), options
    shared = {key: options[key] for key in (*_HUB_OPTIONS, "trust_remote_code") if key in options}
    config, rest = transformers.AutoConfig.from_pretrained(
        given or name, return_unused_kwargs=True, **options
    )
    return config, {key: value for key, value in rest.items() if key in options} | shared


def read_checkpoint(name: str, options: dict[str, Any]) -> Any:
    for key in _REFUSED_OPTIONS:
        if options.get(key) not in (None, False):
            raise TypeError(f"te.load_fp8 does not take {key}; it loads the whole checkpoint as it is")
    dtypes = [options.pop(key, None) for key in ("dtype", "torch_dtype")]
    wants_info = options.pop("output_loading_info", False)
    file = os.path.join(name, options.get("subfolder") or "", transformers.CONFIG_NAME)
    config, options = _config(name, options)
    _take_method(config, file)
    config.quantization_config = {"quant_method": quantizer.NAME, "key_mapping": options.get("key_mapping")}
    dtype = next((each for each in dtypes if each not in (None, "auto")), config.dtype or torch.bfloat16)
    cls = _model_class(config, file)
    try:
        model, info = cls.from_pretrained(
            name, config=config, dtype=dtype, output_loading_info=True, **options
        )
    except json.JSONDecodeError as error:
        raise ValueError(
            f"model.safetensors.index.json of {name} is truncated or damaged ({error})"
        ) from error
    if missing := sorted(info["missing_keys"]):
        raise ValueError(
            f"the safetensors files of {name} lack {len(missing)} tensors: {', '.join(missing[:5])}"
        )
    return (model, info) if wants_info else model
