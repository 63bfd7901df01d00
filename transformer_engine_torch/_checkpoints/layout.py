"""A model's parameters and a checkpoint's tensors: transformers renames them, and stacks experts."""

import copy
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from transformers import conversion_mapping
from transformers import core_model_loading as loading

from .._base.checks import shape_text
from .._weights.frozen import SIDE

# Only transformers 5.0 has this step, which changes no value.
_REALIGNMENT = "Force16BytesAlignment"


def _has_whole_rows(piece: Tensor) -> bool:
    return piece.dim() == 2 and piece.shape[0] % SIDE == 0


@dataclass
class Pieces:
    """The tensors of a checkpoint that make one parameter."""

    parameter: str
    converter: Any  # None if the one tensor is at most renamed.
    patterns: dict[str, str] = field(default_factory=dict)  # By stored key, the converter's name for it.
    is_transposed: bool = False  # Whether the one tensor has its last two axes swapped.
    is_misread: bool = False  # Whether transformers overlooks that, since the matrices are square.

    @property
    def keys(self) -> list[str]:
        return list(self.patterns)

    @property
    def steps(self) -> list[Any]:
        steps = self.converter.operations if self.converter else ()
        return [step for step in steps if type(step).__name__ != _REALIGNMENT]

    def skip_reason(self, tensors: Mapping[str, Tensor]) -> str:
        """Why joining the pieces' codes, and their scales likewise, would not give the parameter, or ""."""
        rows_axis = 0
        for step in self.steps:
            if type(step) is loading.MergeModulelist and step.dim == 0:
                rows_axis += 1
            elif type(step) is not loading.Concatenate or step.dim != rows_axis:
                return f"transformers rearranges it by {type(step).__name__}"
            elif key := next((key for key in self.keys if not _has_whole_rows(tensors[key])), None):
                shape = shape_text(tensors[key].shape)
                return f"transformers joins pieces of shape {shape}, which do not end where a block does"
        return ""

    def converted(self, model: Any, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """By name: the parameter, and any other that transformers splits off the same tensors."""
        if self.converter is None:
            tensor = tensors[self.keys[0]]
            return {self.parameter: tensor.mT if self.is_transposed else tensor}
        converter = copy.deepcopy(self.converter)
        for key, pattern in self.patterns.items():
            converter.add_tensor(self.parameter, key, pattern, tensors[key])
        made = converter.convert(self.parameter, model=model, config=model.config)
        made = made[0] if isinstance(made, tuple) else made  # Early versions give their errors too.
        return {name: value[0] if isinstance(value, list) else value for name, value in made.items()}

    def joined(self, model: Any, tensors: Mapping[str, Tensor]) -> Tensor:
        return self.converted(model, tensors)[self.parameter]


def _only_transposes(pieces: Pieces, axes: int) -> bool:
    steps = pieces.steps
    is_transpose = len(steps) == 1 and type(steps[0]) is getattr(loading, "Transpose", None)
    return is_transpose and axes > 1 and {steps[0].dim0 % axes, steps[0].dim1 % axes} == {axes - 2, axes - 1}


def settle_transposes(
    found: Mapping[str, Pieces], state: Mapping[str, Tensor], stored: Mapping[str, Tensor]
) -> None:
    """Decides once what transformers decides from each tensor's shape, so that scales follow their codes.

    It transposes Qwen3-VL's experts only if their shape is not the parameter's. Square ones go by the rest.
    """
    chosen = [pieces for pieces in found.values() if _only_transposes(pieces, stored[pieces.keys[0]].dim())]
    fits = {
        pieces.parameter: stored[pieces.keys[0]].shape == state[pieces.parameter].shape for pieces in chosen
    }
    for pieces in chosen:
        rows, columns = state[pieces.parameter].shape[-2:]
        is_left = fits[pieces.parameter] and getattr(pieces.steps[0], "check_dims", False)
        pieces.is_misread = is_left and rows == columns and not all(fits.values())
        pieces.is_transposed, pieces.converter = pieces.is_misread or not is_left, None


def pieces_by_parameter(
    model: Any, state: Mapping[str, Tensor], keys: Iterable[str], key_mapping: Any = None
) -> dict[str, Pieces]:
    """Where `from_pretrained` puts these stored keys among those of `state`. It drops the others."""
    transforms = conversion_mapping.get_model_conversion_mapping(model, key_mapping)
    renamings = [step for step in transforms if isinstance(step, loading.WeightRenaming)]
    converters = [step for step in transforms if isinstance(step, loading.WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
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
