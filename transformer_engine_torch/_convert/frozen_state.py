"""A layer whose weights are stored in FP8: putting them there and back, and their form in `state_dict`."""

from typing import Any

import torch
from torch import Tensor, nn

from .._base.checks import shape_text
from .._base.torch_internals import local_shard
from .._distributed.frozen_shards import FrozenShard, loaded_shard, stored_shard
from .._distributed.tensor_parallel import is_distributed
from .._weights.frozen import CODES, FrozenWeight, from_stored, keeps_codes, quantized, scale_shape
from .huggingface.saving import refuse_bare_codes

SCALE_SUFFIX = "_scale_inv"
_HOOKS = "_te_frozen_hooks"  # Stored models name this attribute.


def frozen_weights(layer: nn.Module) -> dict[str, Any]:
    """By name, its own parameters that are stored in FP8, whole or sharded."""
    return {
        name: each
        for name, each in layer.named_parameters(recurse=False)
        if type(local_shard(each) if is_distributed(each) else each) in (FrozenWeight, FrozenShard)
    }


def is_frozen(layer: nn.Module) -> bool:
    return bool(frozen_weights(layer))


def install(layer: nn.Module, name: str, weight: FrozenWeight) -> None:
    setattr(layer, name, nn.Parameter(weight, requires_grad=False))
    # torch.distributed.checkpoint wants an attribute for each key. The weight's values include their scales.
    vars(layer)[name + SCALE_SUFFIX] = None
    if _HOOKS not in vars(layer):
        saving = layer.register_state_dict_post_hook(_save_frozen)
        vars(layer)[_HOOKS] = saving, layer.register_load_state_dict_pre_hook(_load_frozen)


def thaw(layer: nn.Module) -> None:
    """Gives a layer that is not sharded plain weights again."""
    for name, weight in frozen_weights(layer).items():
        setattr(layer, name, nn.Parameter(weight.read(), weight.requires_grad))
        vars(layer).pop(name + SCALE_SUFFIX, None)
    for handle in vars(layer).pop(_HOOKS, ()):
        handle.remove()


def _save_frozen(layer: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    """Stored models name this as an attribute of the package. `keep_vars` keeps the parameters."""
    for name, weight in frozen_weights(layer).items():
        if state.get(prefix + name, weight) is not weight:
            refuse_bare_codes()
            codes, scale = stored_shard(weight) if is_distributed(weight) else (weight.codes, weight.scale)
            state[prefix + name], state[prefix + name + SCALE_SUFFIX] = (
                codes.detach(),
                scale.detach().contiguous(),
            )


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


def _incoming(key: str, given: Tensor, scale: Tensor | None, weight: Any) -> Tensor | str:
    """What the module's own loading will copy or assign, or else an error."""
    is_plain = scale is None and keeps_codes(given.dtype)
    if not is_plain and (fault := stored_form_fault(key, given, scale, weight.shape)):
        return fault
    if is_distributed(weight) or is_distributed(given):
        return loaded_shard(key, given, scale, weight)
    if scale is not None:
        return from_stored(given, scale, weight.dtype)
    if type(given) is FrozenWeight or given.shape != weight.shape:
        return given
    return quantized(given if weight.is_meta else given.to(weight.device), weight.dtype)


def _load_frozen(layer: nn.Module, state: dict[str, Any], prefix: str, *others: Any) -> None:
    """Stored models name this as an attribute of the package."""
    errors = others[-1]
    for name, weight in frozen_weights(layer).items():
        key = prefix + name
        if isinstance(state.get(key), Tensor):
            incoming = _incoming(key, state[key], state.pop(key + SCALE_SUFFIX, None), weight)
            errors += [incoming] if isinstance(incoming, str) else []
            state[key] = weight if isinstance(incoming, str) else incoming
