"""What a loaded model does not hold of its checkpoint, and `save_fp8` writes all the same.

That is the leftovers, for which the model has no place, such as a draft layer; and the originals of tensors
that it holds in a narrower type.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any, TypedDict

import torch
from torch import Tensor

from .._convert.frozen_state import SCALE_SUFFIX
from .._weights.frozen import CODES, FrozenWeight
from .files import Files
from .layout import Pieces, pieces_by_parameter
from .scales import Block, Scale
from .shards import OnDisk

SOURCE = "_te_source"  # Stored models name this attribute, and the keys of `Source`.
# A router adds it to its scores only to choose experts, so it may be wider than the model.
SELECTION_BIAS = re.compile(r".*\.(e_score_correction_bias|expert_bias)")

_LAYER = re.compile(r"(?P<stack>(.*\.)?layers\.)(?P<index>\d+)(?P<rest>\..*)")
_DRAFT = re.compile(r"(^|[._])(mtp|nextn|eh_proj)")
_DRAFT_COUNT = re.compile(r"(?=.*(mtp|nextn))(use_mtp|\w*num_\w*(layers|modules))")


class Source(TypedDict):
    """Unpickles as plain containers and tensors, so that a reverted model's pickle needs no more."""

    leftovers: dict[str, Tensor | OnDisk]
    scales: dict[str, tuple[Tensor, Block]]  # Of the leftovers that are FP8.
    originals: dict[str, Tensor | OnDisk]
    key_mapping: dict[str, str] | None
    stacks: list[str]  # What precedes a layer's number in the keys of the model's own layers.
    depth: int  # The number of layers that the checkpoint declares.


def depth_of(config: Any) -> int:
    return getattr(config.get_text_config(decoder=True), "num_hidden_layers", None) or 0


def _read(tensor: Tensor | OnDisk) -> Tensor:
    return tensor.read() if isinstance(tensor, OnDisk) else tensor


def is_rounded_by(stored: torch.dtype, held: torch.dtype) -> bool:
    are_plain = all(dtype.is_floating_point and dtype.itemsize > 1 for dtype in (stored, held))
    return are_plain and torch.promote_types(stored, held) != held


def _layer_number(key: str, stacks: Iterable[str]) -> int | None:
    match = _LAYER.fullmatch(key)
    return int(match["index"]) if match and match["stack"] in stacks else None


def _may_be_rounded(files: Files, pieces: Pieces, dtypes: Iterable[torch.dtype]) -> bool:
    """A selection bias is guarded against a later cast of the whole model too."""
    held = [torch.bfloat16] if SELECTION_BIAS.fullmatch(pieces.parameter) else dtypes
    return all(any(is_rounded_by(files.outlines[key].dtype, dtype) for dtype in held) for key in pieces.keys)


def source_of(
    files: Files,
    found: Mapping[str, Pieces],
    dtypes: Iterable[torch.dtype],
    depth: int,
    key_mapping: dict[str, str] | None,
) -> Source:
    """Keeps the original of each tensor that any of `dtypes` would round.

    A declared layer that has no place was cut off by the caller, and is no leftover.
    """
    placed = {key for pieces in found.values() for key in pieces.keys}
    stacks = sorted({match["stack"] for match in map(_LAYER.fullmatch, placed) if match})
    numbers = {key: _layer_number(key, stacks) for key in files.leftovers(placed)}
    leftovers = [key for key, number in numbers.items() if number is None or number >= depth]
    fp8 = [key for key in leftovers if files.is_quantized(key)]
    scales = {key: files.checked_scale(key, files.outlines[key]) for key in fp8}
    wide = [key for pieces in found.values() if _may_be_rounded(files, pieces, dtypes) for key in pieces.keys]
    return Source(
        leftovers={key: files.kept(key) for key in leftovers},
        scales={key: (scale.values, scale.block) for key, scale in scales.items()},
        originals={key: files.kept(key) for key in wide},
        key_mapping=key_mapping,
        stacks=stacks,
        depth=depth,
    )


def _renumbered(key: str, source: Source, depth: int) -> str:
    """A draft layer follows the model's last, even if layers were removed or added."""
    number = _layer_number(key, source["stacks"])
    if number is None:
        return key
    return _LAYER.sub(rf"\g<stack>{number - source['depth'] + depth}\g<rest>", key)


def leftover_tensors(model: Any, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """In the written format: FP8 ones get a scale for each 128x128 block, or else their true values."""
    source: Source | None = vars(model).get(SOURCE)
    if source is None:
        return {}
    names = {_renumbered(key, source, depth_of(model.config)): key for key in source["leftovers"]}
    placed = {key for pieces in pieces_by_parameter(model, state, names).values() for key in pieces.keys}
    tensors = {}
    for name, key in names.items():
        if name in placed:
            continue
        tensor = tensors[name] = _read(source["leftovers"][key])
        if key in source["scales"]:
            scale = Scale(*source["scales"][key])
            if tensor.dtype == CODES and (values := scale.in_our_blocks(tensor.shape)) is not None:
                tensors[name + SCALE_SUFFIX] = values
            else:
                tensors[name] = scale.applied(tensor, model.dtype)
    return tensors


def unrounded_tensors(model: Any, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The original of each entry of `state` that is still that original, rounded."""
    source: Source | None = vars(model).get(SOURCE)
    if source is None:
        return {}
    originals, tensors = source["originals"], {}
    for name, pieces in pieces_by_parameter(model, state, originals, source["key_mapping"]).items():
        if type(state[name]) is FrozenWeight or not is_rounded_by(
            originals[pieces.keys[0]].dtype, state[name].dtype
        ):
            continue
        stored = {key: _read(originals[key]) for key in pieces.keys}
        for target, original in pieces.converted(model, stored).items():
            held = state.get(target)
            if held is not None and torch.equal(original.to(held.dtype), held.cpu()):
                tensors[target] = original.contiguous()
    return tensors


def undeclare_missing_drafts(config: Any, keys: Iterable[str], leftover_keys: Iterable[str]) -> None:
    """Sets the config's counts of draft layers to 0, unless the keys hold one, by name or by number."""
    if any(map(_DRAFT.search, keys)) or any(map(_LAYER.fullmatch, leftover_keys)):
        return
    for holder in config, config.get_text_config(decoder=True):
        for name, value in list(vars(holder).items()):
            if _DRAFT_COUNT.fullmatch(name) and isinstance(value, int):
                vars(holder)[name] = type(value)(0)
