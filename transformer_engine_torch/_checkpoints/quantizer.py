"""The hooks by which `from_pretrained` reads FP8 weights as they are.

Before it reads, each such parameter becomes FP8, so that transformers places and stacks the codes without
widening them. Afterwards its layer is converted, and gets the codes with their scales as a frozen weight.
A weight that does not stay in FP8 is read again, with its scales, over the bare codes that transformers left.
"""

import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from .._convert.candidates import NOTE, candidates
from .._convert.convert import convert
from .._convert.frozen import freeze
from .._weights.frozen import CODES, SIDE, from_stored
from ..recipe import Float8BlockScaling
from .files import Files
from .layout import Pieces
from .planning import Weight, plan
from .scales import ACTIVATION_SCALE, WEIGHT_SCALE, ZERO_POINT, Block
from .source import SELECTION_BIAS, SOURCE, is_rounded_by, source_of

NAME = "_transformer_engine_torch"


@register_quantization_config(NAME)
@dataclass
class Request(QuantizationConfigMixin):  # type: ignore[misc]
    """transformers copies this and may print it as JSON. All but the options describe the stored config."""

    quant_method: str
    key_mapping: dict[str, str] | None
    dequantize: bool
    config_file: str
    method: str | None
    blocks: list[Block]
    depth: int
    stored_dtype: str


class _Patterns(set[str]):
    """Early versions of transformers extend these as a list, and later ones as a set."""

    def __add__(self, others: list[str]) -> list[str]:
        return [*self, *others]


def _replace(model: Any, name: str, tensor: Tensor, requires_grad: bool = False) -> None:
    path, _, attribute = name.rpartition(".")
    module = model.get_submodule(path)
    is_parameter = isinstance(getattr(module, attribute), nn.Parameter)
    setattr(module, attribute, nn.Parameter(tensor, requires_grad) if is_parameter else tensor)


def _check_has_fp8(files: Files, request: Request) -> None:
    """In the format that we write there may be none, as when `save_fp8` found no layer to qualify."""
    is_ours = request.method == "fp8" and [*map(tuple, request.blocks)] == [(SIDE, SIDE)]
    if is_ours or any(map(files.is_quantized, files.outlines)) or files.scale_keys:
        return
    files.leftovers(())  # Raises for the marks of other quantization, such as packed integers.
    cause = f"quant_method is {request.method!r}, but" if request.method else "no quantization_config, and"
    raise ValueError(
        f"{request.config_file}: {cause} no tensor is FP8, so this is a plain checkpoint; open it by "
        "from_pretrained, then call te.convert and te.quantize_frozen"
    )


def _widen_selection_biases(model: Any, files: Files, found: dict[str, Pieces]) -> None:
    """Neighbouring values of such a bias differ by less than bfloat16 resolves."""
    state = model.state_dict(keep_vars=True)
    for name in filter(SELECTION_BIAS.fullmatch, found):
        stored = files.outlines[found[name].keys[0]].dtype
        if is_rounded_by(stored, state[name].dtype):
            _replace(model, name, state[name].detach().float(), state[name].requires_grad)


def _write_true_values(model: Any, files: Files, weights: dict[str, Weight]) -> None:
    state = model.state_dict()
    for name, weight in weights.items():
        for target, values in weight.true_values(model, files, state[name].device).items():
            state[target].copy_(values)


def _convert_and_freeze(model: Any, weights: dict[str, Weight]) -> None:
    codes = {name: model.get_parameter(name).detach().to(CODES) for name in weights}
    for name, weight in weights.items():  # `convert` takes plain weights; these take no memory.
        _replace(model, name, codes[name].new_zeros((), dtype=weight.dtype).expand(codes[name].shape))
    layers = {id(weight.owner.layer) for weight in weights.values() if weight.owner}
    convert(model, Float8BlockScaling(), filter_fn=lambda layer, name: id(layer) in layers)
    for name, weight in weights.items():
        assert weight.owner is not None
        assert weight.block_scale is not None
        stored = codes.pop(name)
        frozen = from_stored(
            stored.mT if weight.pieces.is_misread else stored, weight.block_scale, weight.dtype
        )
        freeze(weight.owner, name.rpartition(".")[2], frozen)


def _explain_skipped(model: Any, weights: dict[str, Weight]) -> None:
    skipped = {name: weight for name, weight in weights.items() if weight.skip_reason}
    reasons = {id(weight.owner.layer): weight.skip_reason for weight in skipped.values() if weight.owner}
    for candidate in candidates(model):
        if not candidate.converted:
            vars(candidate.layer)[NOTE] = reasons.get(id(candidate.layer), "not FP8 in the checkpoint")
    if not weights:
        warnings.warn(f"te.load_fp8 found no FP8 weight in {model.name_or_path}", stacklevel=6)
    elif name := next(iter(skipped), None):
        warnings.warn(
            f"te.load_fp8 widens {len(skipped)} FP8 weights to {skipped[name].dtype}, since their layers "
            f"cannot be converted; for {name}, {skipped[name].skip_reason}",
            stacklevel=6,
        )


@register_quantizer(NAME)
class _Quantizer(HfQuantizer):  # type: ignore[misc]
    """Leaves no mark on the model, which trainers would take for one that they cannot train."""

    is_trainable = True

    def __init__(self, request: Request, **unused: Any) -> None:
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
        request: Request = self.quantization_config
        dtypes = model.config.dtype, getattr(torch, request.stored_dtype)
        with torch.device("cpu"):
            self.files = Files(checkpoint_files, request.blocks)
            _check_has_fp8(self.files, request)
            found, self.weights = plan(model, self.files, request.key_mapping, request.dequantize)
            self.source = source_of(self.files, found, dtypes, request.depth, request.key_mapping)
        self.kept = {name: weight for name, weight in self.weights.items() if weight.block_scale is not None}
        for name in self.kept:
            _replace(model, name, torch.empty_like(model.get_parameter(name), dtype=CODES))
        _widen_selection_biases(model, self.files, found)
        self.ignored = model._keys_to_ignore_on_load_unexpected
        model._keys_to_ignore_on_load_unexpected = _Patterns(
            {*(self.ignored or ()), WEIGHT_SCALE, ACTIVATION_SCALE, ZERO_POINT}
        )

    def postprocess_model(self, model: Any, **unused: Any) -> None:
        del model.hf_quantizer, model.config.quantization_config
        model._keys_to_ignore_on_load_unexpected = self.ignored
        if self.source["leftovers"] or self.source["originals"]:
            vars(model)[SOURCE] = self.source
        widened = {name: weight for name, weight in self.weights.items() if name not in self.kept}
        _write_true_values(model, self.files, widened)
        if self.kept:
            _convert_and_freeze(model, self.kept)
        if not self.quantization_config.dequantize:
            _explain_skipped(model, self.weights)
