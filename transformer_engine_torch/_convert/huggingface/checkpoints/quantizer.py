"""The hooks by which `from_pretrained` reads FP8 weights as they are.

Before it reads, each such parameter becomes FP8, so that transformers places and stacks the codes without
widening them. Afterwards its layer is converted, and gets the codes with their scales as a frozen weight.
"""

import contextlib
import warnings
from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ...._base.checks import shape_text
from ...._weights.frozen import CODES, from_stored
from ....recipe import Float8BlockScaling
from ...candidates import NOTE, Candidate, candidates, obstacle
from ...convert import convert
from ...frozen import freeze
from ...frozen_state import SCALE_SUFFIX
from .files import Files
from .layout import Pieces, pieces_by_parameter

NAME = "_transformer_engine_torch"


@register_quantization_config(NAME)
@dataclass
class _Request(QuantizationConfigMixin):  # type: ignore[misc]
    quant_method: str
    key_mapping: dict[str, str] | None


class _Weight(NamedTuple):
    owner: Candidate
    attribute: str
    scale: Tensor
    dtype: torch.dtype


def _owner_obstacle(model: Any, owner: Candidate | None, parameter: str) -> str:
    attribute = parameter.rpartition(".")[2]
    if owner is None or not owner.rule.takes_codes or attribute not in owner.matrix_names():
        return "it is not the weight of a linear layer or of experts"
    ties = model.all_tied_weights_keys
    return "the config ties it to another weight" if parameter in (*ties, *ties.values()) else obstacle(owner)


def _check_shape(model: Any, files: Files, pieces: Pieces, shape: torch.Size) -> None:
    """Pieces of one kind, such as each expert's gate, must be alike. The rarest shape is the wrong one."""
    shapes = {key: shape_text(files.outlines[key].shape) for key in pieces.keys}
    kinds = Counter((pieces.patterns[key], each) for key, each in shapes.items())
    key = min(shapes, key=lambda key: kinds[pieces.patterns[key], shapes[key]])
    with contextlib.suppress(RuntimeError):
        if pieces.joined(model, files.outlines).shape == shape:
            return
    among = f", and is one of {len(shapes)} pieces" if pieces.converter else ""
    wanted = f"the config gives {pieces.parameter} shape {shape_text(shape)}"
    raise files.fault(key, f"{key} has shape {shapes[key]}{among}; {wanted}")


def _stacked_scales(files: Files, found: dict[str, Pieces], lone: dict[str, Pieces]) -> dict[str, str]:
    """By parameter, the key of one scale for all its pieces, as some versions of transformers write."""
    for parameter, pieces in lone.items():
        key, parts = pieces.keys[0], found[parameter].keys if parameter in found else []
        are_bare = all(files.outlines[each].dtype == CODES and each not in files.scales for each in parts)
        if pieces.converter or not parts or not are_bare:
            raise files.fault(key, f"{key}{SCALE_SUFFIX} is there, but {key} is missing")
    return {parameter: pieces.keys[0] for parameter, pieces in lone.items()}


def _planned(
    model: Any, files: Files, pieces: Pieces, owner: Candidate | None, stacked_key: str | None
) -> _Weight:
    keys = [] if stacked_key else pieces.keys
    scales = {key: files.checked_scale(key, files.outlines[key]) for key in keys}
    if reason := _owner_obstacle(model, owner, pieces.parameter) or pieces.obstacle(files.outlines):
        raise files.fault(pieces.keys[0], f"{pieces.keys[0]} cannot stay in FP8: {reason}")
    assert owner is not None
    plain = model.get_parameter(pieces.parameter)
    _check_shape(model, files, pieces, plain.shape)
    scale = files.checked_scale(stacked_key, plain.to(CODES)) if stacked_key else pieces.joined(model, scales)
    return _Weight(owner, pieces.parameter.rpartition(".")[2], scale, plain.dtype)


def _plan(model: Any, files: Files, key_mapping: Any) -> dict[str, _Weight]:
    """Checks the files against the model, which is still on the meta device."""
    state, keys = model.state_dict(), [key for key in files.outlines if not key.endswith(SCALE_SUFFIX)]
    found = pieces_by_parameter(model, state, keys, key_mapping)
    lone = pieces_by_parameter(model, state, files.scales.keys() - files.outlines.keys(), key_mapping)
    stacked = _stacked_scales(files, found, lone)
    owners, weights = {name: each for each in candidates(model) for name in each.names}, {}
    for parameter, pieces in found.items():
        if any(map(files.is_quantized, pieces.keys)):
            owner = owners.get(parameter.rpartition(".")[0])
            weights[parameter] = _planned(model, files, pieces, owner, stacked.get(parameter))
        elif not pieces.obstacle(files.outlines):
            _check_shape(model, files, pieces, state[parameter].shape)
    return weights


def _replace(weight: _Weight, tensor: Tensor) -> None:
    setattr(weight.owner.layer, weight.attribute, nn.Parameter(tensor, requires_grad=False))


def _convert_and_freeze(model: Any, weights: dict[str, _Weight]) -> None:
    codes = {name: model.get_parameter(name).detach().to(CODES) for name in weights}
    for name, weight in weights.items():  # `convert` takes plain weights; these take no memory.
        _replace(weight, codes[name].new_zeros((), dtype=weight.dtype).expand(codes[name].shape))
    layers = {id(each.owner.layer) for each in weights.values()}
    convert(model, Float8BlockScaling(), filter_fn=lambda layer, name: id(layer) in layers)
    for name, weight in weights.items():
        freeze(weight.owner, weight.attribute, from_stored(codes[name], weight.scale, weight.dtype))
    for candidate in candidates(model):
        if not candidate.converted:
            vars(candidate.layer)[NOTE] = "not FP8 in the checkpoint"


@register_quantizer(NAME)
class _Quantizer(HfQuantizer):  # type: ignore[misc]
    """Leaves no mark on the model, which trainers would take for one that they cannot train."""

    is_trainable = True

    def __init__(self, request: _Request, **unused: Any) -> None:
        # So that transformers gives every tensor the dtype of its parameter, as for a plain checkpoint.
        super().__init__(request, pre_quantized=False)

    def is_serializable(self) -> bool:
        return False

    def validate_environment(self, device_map: Any = None, **unused: Any) -> None:
        places = set(map(str, device_map.values())) if isinstance(device_map, dict) else set()
        if "disk" in places or ("cpu" in places and len(places) > 1):
            raise ValueError(
                f"device_map uses {sorted(places)}, but te.load_fp8 cannot offload weights; it must name "
                "only GPUs, or only the CPU"
            )

    def preprocess_model(self, model: Any, checkpoint_files: list[str], **unused: Any) -> None:
        with torch.device("cpu"):
            self.weights = _plan(model, Files(checkpoint_files), self.quantization_config.key_mapping)
        for name, weight in self.weights.items():
            _replace(weight, torch.empty_like(model.get_parameter(name), dtype=CODES))
        self.ignored = model._keys_to_ignore_on_load_unexpected
        model._keys_to_ignore_on_load_unexpected = {*(self.ignored or ()), f"{SCALE_SUFFIX}$"}

    def postprocess_model(self, model: Any, **unused: Any) -> None:
        del model.hf_quantizer, model.config.quantization_config
        model._keys_to_ignore_on_load_unexpected = self.ignored
        if self.weights:
            _convert_and_freeze(model, self.weights)
        else:
            warnings.warn(f"te.load_fp8 found no FP8 weight in {model.name_or_path}", stacklevel=5)
