"""Writing a checkpoint: the tensors are made here, and `save_pretrained` lays out the files."""

import copy
import re
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, distributed, nn
from transformers import modeling_utils

from .._base.checks import PARTITIONED, PLAIN
from .._convert.candidates import candidates
from .._convert.conventions import ADAPTER_SUFFIX
from .._convert.frozen_state import SCALE_SUFFIX, in_fp8
from .._distributed.tensor_parallel import is_distributed
from .._weights.frozen import FrozenWeight, scale_shape
from .choosing import choose, plain_layers, unwrapped
from .layout import Pieces, as_stored, pieces_by_parameter
from .methods import pop_settings, written_method
from .source import leftover_tensors, undeclare_missing_drafts, unrounded_tensors
from .staging import staged


def _parameter_skip_reason(name: str, parameter: Tensor) -> str:
    if re.search(rf"{ADAPTER_SUFFIX}\.", name):
        return (
            "is inside an adapter, for which the format has no place; call te.revert(model), model = "
            "model.merge_and_unload() and te.convert(model) first, or save_pretrained for the adapter alone"
        )
    if is_distributed(parameter) or "_fsdp_wrapped_module" in name or hasattr(parameter, PARTITIONED):
        return (
            "is sharded; save the model with torch.distributed.checkpoint, load that into a model that is "
            "not sharded, and pass that one"
        )
    if parameter.is_meta:
        return "is on the meta device or offloaded; it must be in memory"
    if type(parameter) not in (*PLAIN, FrozenWeight) or parameter.dtype.itemsize == 1:
        return f"is a {type(parameter).__name__} of {parameter.dtype}, quantized by another library"
    return ""


def _pretrained_model(model: nn.Module) -> Any:
    """The Hugging Face model, inside wrappers that add no parameter, as DDP and `torch.compile` do."""
    inner = next(
        (module for module in model.modules() if isinstance(module, transformers.PreTrainedModel)), None
    )
    for name, parameter in model.named_parameters() if inner else ():
        if reason := _parameter_skip_reason(name, parameter):
            raise ValueError(f"te.save_fp8 cannot write the model: {name} {reason}")
    if inner is None or set(map(id, inner.parameters())) != set(map(id, model.parameters())):
        raise TypeError(f"model is a {type(model).__name__}; it must be a transformers.PreTrainedModel")
    if not any(candidate.converted for candidate in candidates(inner)):
        raise ValueError("model has no converted layer; call te.convert(model) before te.save_fp8")
    return inner


def _stand_in(model: Any) -> Any:
    """Shares the modules. Saving edits a config, and would follow the layout that the model was read from."""
    twin = object.__new__(type(model))
    vars(twin).update(vars(model), config=copy.deepcopy(model.config), _hf_peft_config_loaded=False)
    vars(twin).pop("_weight_conversions", None)
    return twin


def _state(model: Any) -> dict[str, Tensor]:
    """Each tied tensor once. A frozen weight is one entry, and still in FP8."""
    state = {unwrapped(key): tensor.detach() for key, tensor in model.state_dict(keep_vars=True).items()}
    for key in model._keys_to_ignore_on_save or ():
        state.pop(key, None)
    frozen = {key: state.pop(key) for key in list(state) if type(state[key]) is FrozenWeight}
    return modeling_utils.remove_tied_weights_from_state_dict(state, model) | frozen


def _outline(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _fp8_tensors(model: Any, pieces: Pieces) -> dict[str, Tensor]:
    layer, _, name = pieces.parameter.rpartition(".")
    frozen = in_fp8(model.get_submodule(layer), name)
    if not frozen.scale.isfinite().all():
        raise ValueError(f"{pieces.parameter} holds a NaN or an infinity, which FP8 cannot store")
    codes, scales = (
        as_stored(model, {pieces.parameter: tensor}) if pieces.converter else {pieces.keys[0]: tensor}
        for tensor in (frozen.codes, frozen.scale)
    )
    tensors: dict[str, Tensor] = {}
    for key, part in codes.items():  # Some versions drop every axis of length 1 when they unstack.
        tensors |= {key: part, key + SCALE_SUFFIX: scales[key].reshape(scale_shape(part.shape))}
    return {key: tensor.to("cpu", copy=True).contiguous() for key, tensor in tensors.items()}


def _tensors(model: Any, state: dict[str, Tensor], chosen: list[Pieces]) -> dict[str, Tensor]:
    """What is made here goes to the host, one weight at a time. Each scale follows its codes."""
    unchosen = state.keys() - {pieces.parameter for pieces in chosen}
    plain = state | unrounded_tensors(model, {key: state[key] for key in unchosen})
    plain |= {pieces.parameter: _outline(state[pieces.parameter]) for pieces in chosen}
    plain |= {key: tensor.read().cpu() for key, tensor in plain.items() if type(tensor) is FrozenWeight}
    tensors = {key: tensor for key, tensor in as_stored(model, plain).items() if not tensor.is_meta}
    for pieces in transformers.logging.tqdm(chosen, desc="Collecting FP8 weights"):
        tensors |= _fp8_tensors(model, pieces)
    return tensors


def _warn_of(declined: dict[str, str], wrote_any: bool) -> None:
    names = defaultdict(list)
    for name, reason in declined.items():
        names[reason].append(name)
    causes = [f"{reason} ({len(layers)}, such as {layers[0]})" for reason, layers in names.items()]
    warnings.warn(
        f"te.save_fp8 writes {len(declined)} converted layers in high precision"
        f"{'' if wrote_any else ', and none in FP8'}, as the format's readers need: {'; '.join(causes)}",
        stacklevel=5,
    )


def _write(model: Any, stage: Path, max_shard_size: int | str) -> None:
    state = _state(model)
    outlines = as_stored(model, {key: _outline(tensor) for key, tensor in state.items()})
    pieces = pieces_by_parameter(model, state, outlines)
    leftovers = leftover_tensors(model, state)
    choice = choose(model, pieces, outlines, plain_layers(leftovers))
    if choice.declined:
        _warn_of(choice.declined, bool(choice.weights))
    tensors = _tensors(model, state, [pieces[key] for key in choice.weights]) | leftovers
    undeclare_missing_drafts(model.config, tensors, leftovers)
    pop_settings(model.config)
    model.config.quantization_config = written_method(choice.other_modules)
    type(model).save_pretrained(
        model, stage, state_dict=tensors, max_shard_size=max_shard_size, save_original_format=False
    )


def write_checkpoint(given: nn.Module, folder: Path, max_shard_size: int | str, overwrite: bool) -> None:
    model = _stand_in(_pretrained_model(given))
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"directory is {folder}, which is a file")
    if distributed.is_available() and distributed.is_initialized() and distributed.get_rank() > 0:
        return  # As `save_pretrained`, which writes nothing there.
    with staged(folder, overwrite) as stage:
        _write(model, stage, max_shard_size)
