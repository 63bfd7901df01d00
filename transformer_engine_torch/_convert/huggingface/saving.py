"""Keeping `save_pretrained` from writing FP8 codes that its readers would load without their scales."""

from collections.abc import Callable
from typing import Any, NoReturn

from torch import nn

from ..._base.callers import is_called_from

_HOME, _METHOD = "transformers.modeling_utils", "save_pretrained"


def _refuse_saving(*args: Any, **kwargs: Any) -> NoReturn:
    """Stored models name this as an attribute of the package."""
    raise RuntimeError(
        "save_pretrained cannot write weights that are stored in FP8; call te.save_fp8(model, directory), or "
        "te.revert(model) first"
    )


def guard_saving(module: nn.Module, holds_frozen: Callable[[nn.Module], bool]) -> None:
    """On the instance, since trainers hand `save_pretrained` a `state_dict` that they took themselves."""
    if vars(module).get(_METHOD) is _refuse_saving:
        del vars(module)[_METHOD]
    saves = any(base.__module__ == _HOME and _METHOD in vars(base) for base in type(module).__mro__)
    if saves and holds_frozen(module):
        vars(module)[_METHOD] = _refuse_saving


def refuse_bare_codes() -> None:
    """For a model of which only a part was handed to `quantize_frozen`, so that it has no guard."""
    if is_called_from(_HOME, _METHOD):
        _refuse_saving()
