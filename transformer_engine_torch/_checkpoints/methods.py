"""A config's `quantization_config`: what those of publishers declare, and the one that is written."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from .._weights.frozen import SIDE
from .scales import USUAL_BLOCKS, Block

METHOD = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [SIDE, SIDE]}
# Their FP8 weights are codes times scales. ModelOpt's releases often name no method.
_KNOWN = ("fp8", "compressed-tensors", "modelopt", "fbgemm_fp8", "mxfp8", None)
_KEYS = ("quantization_config", "compression_config")


class Declared(NamedTuple):
    method: str | None
    blocks: list[Block]  # That a weight's scale may have, the likeliest first.


def written_method(other_modules: list[str]) -> dict[str, Any]:
    """Older versions of vLLM read only `ignored_layers`."""
    return METHOD | {"modules_to_not_convert": other_modules, "ignored_layers": list(other_modules)}


def is_our_method(settings: Mapping[str, Any]) -> bool:
    return all(settings.get(key) == value for key, value in METHOD.items())


def pop_settings(config: Any) -> Any:
    """Removes them from wherever the config has them."""
    holders = config, config.get_text_config(decoder=True)
    return next(filter(None, [vars(holder).pop(key, None) for holder in holders for key in _KEYS]), None)


def _block(sides: Any, name: str) -> Block:
    is_pair = isinstance(sides, list | tuple) and len(sides) == 2
    if not is_pair or not all(isinstance(side, int) and side > 0 for side in sides):
        raise ValueError(f"{name} is {sides!r}; it must be two positive integers")
    return sides[0], sides[1]


def _group_blocks(groups: Any, name: str) -> Iterator[Block]:
    """From compressed-tensors' `config_groups`."""
    for group in groups.values() if isinstance(groups, dict) else ():
        weights = (group.get("weights") if isinstance(group, dict) else None) or {}
        if sides := weights.get("block_structure"):
            sides = [int(side) for side in sides.split("x")] if isinstance(sides, str) else sides
            yield _block(sides, f"{name}'s block_structure")
        elif (weights.get("group_size") or 0) > 0:
            yield 1, weights["group_size"]


def declared_by(found: Any, file: str) -> Declared:
    """Raises for settings under which codes times scales might not be the weights."""
    settings, name = found.to_dict() if hasattr(found, "to_dict") else found or {}, f"{file}: {_KEYS[0]}"
    if not isinstance(settings, dict):
        raise ValueError(f"{name} is {found!r}; it must be an object")
    method = getattr(settings.get("quant_method"), "value", settings.get("quant_method"))
    route = "open it by from_pretrained, with that method's library installed"
    if method not in _KNOWN:
        raise ValueError(f"{name}.quant_method is {method!r}, which te.load_fp8 does not read; {route}")
    if settings.get("transform_config"):
        raise ValueError(
            f"{name}.transform_config rotates the weights, which te.load_fp8 cannot undo; {route}"
        )
    if (sides := settings.get("weight_block_size")) is not None:
        return Declared(method, [_block(sides, f"{name}.weight_block_size")])
    return Declared(method, [*_group_blocks(settings.get("config_groups"), name), *USUAL_BLOCKS])
