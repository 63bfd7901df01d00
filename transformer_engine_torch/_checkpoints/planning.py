"""Checking a checkpoint's files against a model on the meta device, and choosing how each weight is read."""

import contextlib
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .._base.checks import shape_text
from .._convert.candidates import Candidate, candidates, skip_reason
from .._weights.frozen import CODES, SIDE
from .files import Files
from .layout import Pieces, pieces_by_parameter, settle_transposes
from .scales import Scale, is_fp8

_ROUTE = (
    "te.load_fp8(..., dequantize=True) gives a plain model with the true values, for te.convert and "
    "te.quantize_frozen"
)


@dataclass
class Weight:
    """A parameter that `from_pretrained` alone would get wrong."""

    pieces: Pieces
    dtype: torch.dtype
    owner: Candidate | None = None
    scales: dict[str, Scale] = field(default_factory=dict)  # By the key of each FP8 piece.
    stacked_scale: Scale | None = None  # In their place, one for the joined pieces.
    block_scale: Tensor | None = None  # Set if the weight stays in FP8.
    skip_reason: str = ""  # Why it does not, although the caller wants it to.

    def true_values(self, model: Any, files: Files, device: torch.device) -> dict[str, Tensor]:
        """By parameter, since transformers splits some tensors into several."""
        tensors = {}
        for key in self.pieces.keys:
            stored = files.read(key).to(device)
            tensors[key] = self.scales[key].applied(stored, self.dtype) if key in self.scales else stored
        if self.stacked_scale is None:
            return self.pieces.converted(model, {key: part.to(self.dtype) for key, part in tensors.items()})
        return {
            self.pieces.parameter: self.stacked_scale.applied(self.pieces.joined(model, tensors), self.dtype)
        }


def _check_shape(model: Any, files: Files, pieces: Pieces, shape: torch.Size) -> None:
    """Pieces of one kind, such as each expert's gate, must be alike. The rarest shape is the wrong one."""
    shapes = {key: shape_text(files.outlines[key].shape) for key in pieces.keys}
    kinds = Counter((pieces.patterns[key], text) for key, text in shapes.items())
    key = min(shapes, key=lambda key: kinds[pieces.patterns[key], shapes[key]])
    with contextlib.suppress(RuntimeError):
        if pieces.joined(model, {key: files.outlines[key].float() for key in shapes}).shape == shape:
            return
    among = f", and is one of {len(shapes)} pieces" if pieces.converter else ""
    wanted = f"the config gives {pieces.parameter} shape {shape_text(shape)}"
    raise files.fault(key, f"{key} has shape {shapes[key]}{among}; {wanted}")


def _stacked_keys(files: Files, found: Mapping[str, Pieces], lone: Mapping[str, Pieces]) -> dict[str, str]:
    """By parameter, the key of one scale for all its pieces, as some versions of transformers write."""
    for parameter, pieces in lone.items():
        key, parts = pieces.keys[0], found[parameter].keys if parameter in found else []
        are_bare = all(is_fp8(files.outlines[part].dtype) and part not in files.scale_keys for part in parts)
        if not parts or not are_bare or key in parts or len(pieces.keys) > 1:
            raise files.fault(key, f"{files.scale_keys[key]} is there, but {key} is missing")
    return {parameter: pieces.keys[0] for parameter, pieces in lone.items()}


def _scaled_weight(files: Files, pieces: Pieces, plain: Tensor, stacked_key: str | None) -> Weight:
    if stacked_key:
        return Weight(pieces, plain.dtype, stacked_scale=files.checked_scale(stacked_key, plain.to(CODES)))
    keys = filter(files.is_quantized, pieces.keys)
    return Weight(
        pieces, plain.dtype, scales={key: files.checked_scale(key, files.outlines[key]) for key in keys}
    )


def _place_skip_reason(model: Any, owner: Candidate | None, parameter: str) -> str:
    attribute = parameter.rpartition(".")[2]
    if owner is None or not owner.rule.takes_codes or attribute not in owner.matrix_names():
        return "it is not the weight of a linear layer or of experts"
    ties = model.all_tied_weights_keys
    return "the config ties it to another weight" if parameter in (*ties, *ties.values()) else ""


def _in_our_blocks(files: Files, key: str, scale: Scale, shape: torch.Size) -> Tensor:
    values = scale.in_our_blocks(shape)
    if values is None:
        rows, columns = map(min, scale.block, shape[-2:])
        cause = f"it has a scale for each {rows}x{columns} block, not one for {SIDE}x{SIDE}"
        raise files.fault(key, f"{key} cannot stay in FP8: {cause}; {_ROUTE}")
    return values


def _block_scale(model: Any, files: Files, weight: Weight, shape: torch.Size) -> Tensor:
    """Raises unless the parameter can be the stored codes under this scale."""
    pieces, first = weight.pieces, weight.pieces.keys[0]
    for key in pieces.keys:
        if (dtype := files.outlines[key].dtype) != CODES:
            cause = (
                f"is {dtype}, not {CODES}" if is_fp8(dtype) else f"is not {CODES}, as those joined to it are"
            )
            raise files.fault(key, f"{key} {cause}; {_ROUTE}")
    reason = _place_skip_reason(model, weight.owner, pieces.parameter) or pieces.skip_reason(files.outlines)
    if reason:
        raise files.fault(first, f"{first} cannot stay in FP8: {reason}; {_ROUTE}")
    if weight.stacked_scale is not None:
        return _in_our_blocks(files, first, weight.stacked_scale, shape)
    scales = weight.scales.items()
    return pieces.joined(
        model, {key: _in_our_blocks(files, key, scale, files.outlines[key].shape) for key, scale in scales}
    )


def plan(
    model: Any, files: Files, key_mapping: dict[str, str] | None, dequantize: bool
) -> tuple[dict[str, Pieces], dict[str, Weight]]:
    """By parameter: the pieces of each that the files have, and how to read those that need our help."""
    state = model.state_dict()
    found = pieces_by_parameter(model, state, files.outlines, key_mapping)
    settle_transposes(found, state, files.outlines)
    lone = pieces_by_parameter(model, state, files.scale_keys.keys() - files.outlines.keys(), key_mapping)
    stacked = _stacked_keys(files, found, lone)
    owners, weights = {name: owner for owner in candidates(model) for name in owner.names}, {}
    for parameter, pieces in found.items():
        plain, is_quantized = state[parameter], any(map(files.is_quantized, pieces.keys))
        if is_quantized or pieces.is_misread:
            weight = weights[parameter] = _scaled_weight(files, pieces, plain, stacked.get(parameter))
        if is_quantized or not pieces.skip_reason(files.outlines):
            _check_shape(model, files, pieces, plain.shape)
        if is_quantized and not dequantize:
            weight.owner = owners.get(parameter.rpartition(".")[0])
            weight.skip_reason = skip_reason(weight.owner) if weight.owner else ""
            if not weight.skip_reason:
                weight.block_scale = _block_scale(model, files, weight, plain.shape)
    return found, weights
