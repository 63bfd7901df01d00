"""Storing the frozen weights of a converted model in FP8; docs/frozen.md describes it."""

import contextlib
import warnings
from collections import Counter
from collections.abc import Iterator
from typing import TypeVar

from torch import nn

from .._base.checks import FLOATS, PARTITIONED, PLAIN
from .._distributed.tensor_parallel import is_distributed
from .._weights.frozen import FrozenWeight
from ..recipe import Float8BlockScaling
from .candidates import NOTE, Candidate, candidates, check_model, count_holders, fp8_skip_reason, memory_of
from .conventions import forward_slot
from .frozen_state import allow_saving, frozen_weights, in_fp8, install, is_frozen, thaw

Model = TypeVar("Model", bound=nn.Module)


def _freezable_names(candidate: Candidate, holders: Counter[object]) -> Iterator[str]:
    layer = candidate.layer
    for name, weight in layer.named_parameters(recurse=False):
        is_matrix = name in candidate.matrix_names()
        is_offloaded = weight.is_meta and forward_slot(layer) != "forward"
        if not is_matrix or weight.requires_grad or holders[memory_of(weight)] > 1 or is_offloaded:
            continue
        if is_distributed(weight) and not is_frozen(layer):
            raise ValueError(
                f"the weight of {candidate.names[0]} is sharded; call te.quantize_frozen before fully_shard, "
                "and not with tensor parallelism"
            )
        if hasattr(weight, PARTITIONED):
            raise ValueError(
                f"the weight of {candidate.names[0]} is partitioned by ZeRO-3, so it cannot be stored in FP8"
            )
        if type(weight) in PLAIN and weight.dtype in FLOATS:
            yield name


def freeze(candidate: Candidate, name: str, weight: FrozenWeight) -> None:
    """Gives a converted layer this weight."""
    install(candidate.layer, name, weight)
    candidate.rule.set_recipe(candidate.layer, Float8BlockScaling())
    vars(candidate.layer).pop(NOTE, None)


@contextlib.contextmanager
def thawing(model: nn.Module, modules: list[tuple[str, nn.Module]]) -> Iterator[None]:
    """Gives these modules of the model plain weights, one at a time, once the body has succeeded."""
    frozen = [(name, module) for name, module in modules if is_frozen(module)]
    for name, module in frozen:
        if any(map(is_distributed, frozen_weights(module).values())):
            raise ValueError(
                f"the weight of {name} is stored in FP8 and sharded, so it cannot be reverted; load the "
                "model's state_dict into one that is not sharded, and revert that"
            )
    yield
    for _, module in frozen:
        thaw(module)
    allow_saving(model)


def quantize_frozen(model: Model) -> Model:
    """Stores in FP8 each converted layer's weight that needs no gradient and is not tied, in place.

    Such a weight takes half the memory of a 16-bit one, and is never quantized again. Its layer then uses
    `Float8BlockScaling`. Reading the weight gives its true values, and changing it raises until `revert`.
    """
    check_model(model)
    layers = [
        candidate
        for candidate in candidates(model)
        if candidate.converted and candidate.rule.takes_codes and not fp8_skip_reason(candidate)
    ]
    holders = count_holders(model)
    chosen = [(candidate, name) for candidate in layers for name in _freezable_names(candidate, holders)]
    for candidate, name in chosen:
        freeze(candidate, name, in_fp8(candidate.layer, name))
    allow_saving(model)
    if not any(is_frozen(candidate.layer) for candidate in layers):
        warnings.warn(
            f"te.quantize_frozen found no frozen, untied weight among {len(layers)} converted layers; "
            "call it after te.convert, and after requires_grad_(False) or get_peft_model",
            stacklevel=2,
        )
    return model
