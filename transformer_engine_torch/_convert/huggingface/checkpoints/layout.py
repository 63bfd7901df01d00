"""A model's parameters and a checkpoint's tensors: transformers renames them, and stacks experts."""

import copy
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from transformers import conversion_mapping
from transformers import core_model_loading as loading

from ...._base.checks import shape_text
from ...._weights.frozen import SIDE

METHOD = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [SIDE, SIDE]}


def _has_whole_rows(piece: Tensor) -> bool:
    return piece.dim() == 2 and piece.shape[0] % SIDE == 0


@dataclass
class Pieces:
    """The tensors of a checkpoint that make one parameter."""

    parameter: str
    converter: Any  # None if the one tensor is at most renamed.
    patterns: dict[str, str] = field(default_factory=dict)  # By stored key, the converter's name for it.

    @property
    def keys(self) -> list[str]:
        return list(self.patterns)

    def obstacle(self, tensors: Mapping[str, Tensor]) -> str:
        """Why joining the pieces' codes, and their scales likewise, would not give the parameter, or ""."""
        rows_axis = 0
        for step in self.converter.operations if self.converter else ():
            if type(step) is loading.MergeModulelist and step.dim == 0:
                rows_axis += 1
            elif type(step) is not loading.Concatenate or step.dim != rows_axis:
                return f"transformers rearranges it by {type(step).__name__}"
            elif key := next((key for key in self.keys if not _has_whole_rows(tensors[key])), None):
                shape = shape_text(tensors[key].shape)
                return f"transformers joins pieces of shape {shape}, which do not end where a block does"
        return ""

    def joined(self, model: Any, tensors: Mapping[str, Tensor]) -> Tensor:
        if self.converter is None:
            return tensors[self.keys[0]]
        converter = copy.deepcopy(self.converter)
        for key, pattern in self.patterns.items():
            converter.add_tensor(self.parameter, key, pattern, tensors[key])
        (whole,) = converter.convert(self.parameter, model=model, config=model.config).values()
        return whole


def pieces_by_parameter(
    model: Any, state: Mapping[str, Tensor], keys: Iterable[str], key_mapping: Any = None
) -> dict[str, Pieces]:
    """Where `from_pretrained` puts these stored keys among those of `state`. It drops the others."""
    transforms = conversion_mapping.get_model_conversion_mapping(model, key_mapping)
    renamings = [each for each in transforms if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, loading.WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    found: dict[str, Pieces] = {}
    for key in sorted(keys, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, state)
        if name not in state and key in state:
            name, pattern = key, None
        if name in state:
            found.setdefault(name, Pieces(name, by_pattern.get(pattern))).patterns[key] = pattern
    return found


def as_stored(model: Any, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """With the names and shapes that `save_pretrained` writes."""
    return dict(loading.revert_weight_conversion(model, dict(state)))
