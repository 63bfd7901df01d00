"""A layer whose weights are stored in FP8: putting them there and back, and their form in `state_dict`."""

from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from .._base.checks import shape_text
from .._distributed.frozen_shards import FrozenShard, loaded_shard, stored_shard
from .._distributed.tensor_parallel import is_distributed, local
from .._weights.frozen import CODES, FrozenWeight, from_stored, keeps_codes, scale_shape
from .._weights.rounding import rounded
from .._weights.stored import StoredWeight
from .conventions import is_trained_copy

SCALE_SUFFIX = "_scale_inv"

# Stored models name these attributes.
_HOOKS = "_te_frozen_hooks"
_EARLIER_SCALES = "_te_earlier_scales"  # By name, those of the weights that were thawed.


def frozen_weights(layer: nn.Module) -> dict[str, Any]:
    """By name, its own parameters that are stored in FP8, whole or sharded."""
    return {
        name: weight
        for name, weight in layer.named_parameters(recurse=False)
        if type(local(weight)) in (FrozenWeight, FrozenShard)
    }


def is_frozen(layer: nn.Module) -> bool:
    return bool(frozen_weights(layer))


def was_frozen(layer: nn.Module) -> bool:
    return _EARLIER_SCALES in vars(layer)


def in_fp8(layer: nn.Module, name: str) -> FrozenWeight:
    """One of the layer's weights. If it was thawed and is unchanged, it gets its old codes and scales."""
    weight = getattr(layer, name)
    if type(weight) is FrozenWeight:
        return weight
    return rounded(weight, weight.dtype, getattr(layer, _EARLIER_SCALES, {}).get(name))


def install(layer: nn.Module, name: str, weight: FrozenWeight) -> None:
    setattr(layer, name, nn.Parameter(weight, requires_grad=False))
    if _HOOKS not in vars(layer):
        saving = layer.register_state_dict_post_hook(_save_frozen)
        vars(layer)[_HOOKS] = saving, layer.register_load_state_dict_pre_hook(_load_frozen)


def thaw(layer: nn.Module) -> None:
    """Gives a layer that is not sharded plain weights again."""
    for name, weight in frozen_weights(layer).items():
        setattr(layer, name, nn.Parameter(weight.read(), weight.requires_grad))
        if not weight.is_meta:
            vars(layer).setdefault(_EARLIER_SCALES, {})[name] = weight.scale.to("cpu", copy=True)
        vars(layer).pop(name + SCALE_SUFFIX, None)  # A model that version 0.1.0 pickled has it.
    for handle in vars(layer).pop(_HOOKS, ()):
        handle.remove()


def _refuse_saving(*args: Any, **kwargs: Any) -> NoReturn:
    """A model that version 0.1.0 pickled has this attribute of the package as its `save_pretrained`."""
    raise RuntimeError(
        "save_pretrained is turned off in this model, which an earlier version pickled; call "
        "te.quantize_frozen(model) or te.revert(model) to turn it on, or te.save_fp8(model, directory)"
    )


def allow_saving(model: nn.Module) -> None:
    for module in model.modules():
        if vars(module).get("save_pretrained") is _refuse_saving:
            del vars(module)["save_pretrained"]


def _save_frozen(layer: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    """Stored models name this as an attribute of the package. `keep_vars` keeps the parameters."""
    for name, weight in frozen_weights(layer).items():
        if state.get(prefix + name, weight) is weight:
            continue
        if is_distributed(weight):
            state[prefix + name] = stored_shard(weight)
        else:
            state[prefix + name] = StoredWeight(weight.codes.detach(), weight.scale.detach(), weight.dtype)


def stored_form_fault(key: str, codes: Tensor, scale: Tensor | None, shape: torch.Size) -> str:
    """Why the tensor at `key` of a checkpoint, and its scale, are no FP8 weight of `shape`, or ""."""
    if codes.dtype != CODES:
        return f"{key} is {codes.dtype}; it must be {CODES}, or a plain weight without a scale"
    if codes.shape != shape:
        return f"{key} has shape {shape_text(codes.shape)}; it must have shape {shape_text(shape)}"
    if scale is None:
        return f"{key} is {CODES}, but {key}{SCALE_SUFFIX} is missing"
    if scale.shape != scale_shape(shape) or not scale.is_floating_point():
        return (
            f"{key}{SCALE_SUFFIX} is {scale.dtype} of shape {shape_text(scale.shape)}; it must be "
            f"floating and of shape {shape_text(scale_shape(shape))}, for blocks of 128x128"
        )
    return ""


def _holds(weight: FrozenWeight, values: Tensor) -> bool:
    return not weight.is_meta and weight.to(values.dtype).equal(values.to(weight.device))


def _from_values(values: Tensor, weight: FrozenWeight) -> FrozenWeight:
    """A saver may have written this very weight's values, so its own scales are tried first."""
    if weight.is_meta:
        return rounded(values, weight.dtype)
    values = values.to(weight.device)
    return weight if _holds(weight, values) else rounded(values, weight.dtype, weight.scale)


def _incoming(key: str, given: Tensor, scale: Tensor | None, weight: Any) -> Tensor | str:
    """What the module's own loading will copy or assign, or else an error."""
    has_values = scale is None and keeps_codes(given.dtype)
    if not has_values and (fault := stored_form_fault(key, given, scale, weight.shape)):
        return fault
    if given.shape != weight.shape or type(given) is FrozenWeight:
        return given
    if is_distributed(weight) or is_distributed(given):
        return loaded_shard(key, given, scale, weight)
    if scale is not None:
        return from_stored(given, scale, weight.dtype)
    if isinstance(given, StoredWeight) and given.is_whole():
        return given.frozen(weight.dtype)
    values = given.read() if isinstance(given, StoredWeight) else given
    incoming = _from_values(values, weight)
    if is_trained_copy(key) and not _holds(incoming, values):
        return (
            f"{key} is an adapter's trained copy of a weight that is stored in FP8, which would round it; "
            "call te.revert on that layer before adding the adapter"
        )
    return incoming


def _load_frozen(layer: nn.Module, state: dict[str, Any], prefix: str, *others: Any) -> None:
    """Stored models name this as an attribute of the package."""
    errors = others[-1]
    for name, weight in frozen_weights(layer).items():
        key = prefix + name
        if isinstance(state.get(key), Tensor):
            incoming = _incoming(key, state[key], state.pop(key + SCALE_SUFFIX, None), weight)
            if isinstance(incoming, str):
                errors.append(incoming)
                incoming = weight
            state[key] = incoming
