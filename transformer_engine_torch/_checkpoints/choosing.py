"""Which converted layers the readers of a checkpoint can take in FP8, and how it names all the others."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

from .._convert.candidates import Candidate, candidates, memory_of
from .._convert.class_swap import original_class
from .._convert.roles import roles
from .._modules.linear import Linear
from .._weights.frozen import SIDE
from .layout import Pieces

# Siblings that a server runs as one matrix, so that all of them are FP8 or none.
_MERGED = (
    {"q_proj", "k_proj", "v_proj"},
    {"query", "key", "value"},
    {"wq", "wk", "wv"},
    {"q", "k", "v"},
    {"gate_proj", "up_proj"},
    {"w1", "w3"},
    {"wi_0", "wi_1"},
    {"q_a_proj", "kv_a_proj_with_mqa"},
    {"in_proj_qkv", "in_proj_z"},
    {"in_proj_b", "in_proj_a"},
)
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module)\.")


def unwrapped(key: str) -> str:
    """Without what `torch.compile` and activation checkpointing add to a name."""
    return _WRAPPERS.sub("", key)


def _stored_name(key: str) -> str:
    """Of the layer. Experts that are stored one by one go by the module that holds them."""
    return re.sub(r"(?<=experts)\.\d+\..*|\.[^.]+$", "", key)


def plain_layers(tensors: Mapping[str, Tensor]) -> list[str]:
    """The layers that these stored tensors give a matrix in high precision."""
    keys = (key for key, tensor in tensors.items() if tensor.dim() > 1 and tensor.itemsize > 1)
    return sorted({_stored_name(key) for key in keys if re.search(r"\.weight$|\.experts\.\w+_proj$", key)})


@dataclass
class _Layer:
    name: str
    weights: list[str]  # Keys of the model's state.
    stored_names: set[str]
    converted: bool
    reason: str  # Why it is not written in FP8, or "".


class Choice(NamedTuple):
    weights: list[str]
    other_modules: list[str]
    declined: dict[str, str]  # By the name of a converted layer, why it is not written in FP8.


class _Survey:
    """Judges each layer by itself. `stored` has the checkpoint's names and shapes."""

    def __init__(self, model: Any, pieces: Mapping[str, Pieces], stored: Mapping[str, Tensor]) -> None:
        self.model, self.pieces, self.stored = model, pieces, stored
        self.candidates = candidates(model)
        self.roles = roles(model)
        self.holders = Counter(
            memory_of(weight) for _, weight in model.named_parameters(remove_duplicate=False)
        )

    def layers(self) -> Iterator[_Layer]:
        found = {id(candidate.layer): candidate for candidate in self.candidates}
        for path, module in self.model.named_modules(remove_duplicate=False):
            name, candidate = unwrapped(path + ".")[:-1], found.get(id(module))
            matrices = {
                f"{name}.{attribute}": weight
                for attribute, weight in module.named_parameters(recurse=False)
                if weight.dim() > 1 and not attribute.endswith("bias")
            }
            if candidate:
                reason = next(self._skip_reasons(candidate, name, matrices), "")
                yield _Layer(name, list(matrices), self._names(matrices), candidate.converted, reason)
            elif matrices and name.rpartition(".")[2] in ("gate", "router"):
                yield _Layer(name, list(matrices), self._names(matrices), False, "router")

    def _names(self, matrices: Mapping[str, Tensor]) -> set[str]:
        names = matrices.keys() & self.pieces.keys()
        return {_stored_name(key) for name in names for key in self.pieces[name].keys}

    def _skip_reasons(self, candidate: Candidate, name: str, matrices: Mapping[str, Tensor]) -> Iterator[str]:
        layer: Any = candidate.layer
        is_dense = candidate.rule.sides(layer) is not None
        if not candidate.converted:
            yield "not converted"
        if role := self.roles.get(id(layer)):
            yield role
        if is_dense and original_class(layer) not in (nn.Linear, Linear):
            yield f"{original_class(layer).__name__}, not nn.Linear"
        if not matrices or any(self.holders[memory_of(weight)] > 1 for weight in matrices.values()):
            yield "a tied or computed weight"
        if _is_listed(name, self.model._keep_in_fp32_modules or ()):
            yield "transformers keeps it in float32"
        if not is_dense and (not name.endswith(".experts") or getattr(layer, "has_bias", False)):
            yield "experts that transformers does not store one by one"
        for key in matrices:
            yield from self._piece_skip_reasons(self.pieces.get(key), is_dense)

    def _piece_skip_reasons(self, pieces: Pieces | None, is_dense: bool) -> Iterator[str]:
        if pieces is None or (is_dense and pieces.converter):
            yield "transformers stores it in another shape"
            return
        if any(self.stored[key].dim() != 2 or not key.endswith(".weight") for key in pieces.keys):
            yield "experts that transformers does not store one by one"
        if any(side % SIDE for key in pieces.keys for side in self.stored[key].shape):
            yield f"a side that is no multiple of {SIDE}"
        if reason := pieces.skip_reason(self.stored):
            yield reason


def _is_listed(name: str, entries: Any) -> bool:
    """As the loosest version of transformers matches `modules_to_not_convert`."""
    return name.startswith(tuple(entries)) or name.endswith(tuple(entries))


def _merged_names(name: str) -> set[str]:
    parent, dot, last = name.rpartition(".")
    return {parent + dot + sibling for group in _MERGED if last in group for sibling in group}


def _other_names(layers: list[_Layer]) -> list[str]:
    """vLLM looks for a layer's stored name, and transformers for its name in the model."""
    names = (name for layer in layers if layer.reason for name in (layer.name, *sorted(layer.stored_names)))
    return list(dict.fromkeys(names))


def _spread_reasons(layers: list[_Layer]) -> bool:
    """Declines each layer that a declined one takes with it, and says whether there was any."""
    others = _other_names(layers)
    listed, remaining = set(others), [layer for layer in layers if not layer.reason]
    for layer in remaining:
        if any(_merged_names(name) & listed for name in (layer.name, *layer.stored_names)):
            layer.reason = "merged with a layer that is not FP8"
        elif _is_listed(layer.name, others):
            layer.reason = "transformers would take it for a layer that is not FP8, by its name"
    return any(layer.reason for layer in remaining)


def choose(
    model: Any, pieces: Mapping[str, Pieces], stored: Mapping[str, Tensor], plain_leftovers: Iterable[str]
) -> Choice:
    """`plain_leftovers` names layers that are written in high precision, though the model lacks them."""
    layers = list(_Survey(model, pieces, stored).layers())
    layers += [_Layer(name, [], set(), False, "not in the model") for name in plain_leftovers]
    while _spread_reasons(layers):
        pass
    return Choice(
        [key for layer in layers if not layer.reason for key in layer.weights],
        _other_names(layers),
        {layer.name: layer.reason for layer in layers if layer.converted and layer.reason},
    )
