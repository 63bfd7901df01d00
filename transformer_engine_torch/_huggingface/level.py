"""Keeping a policy level with its reference, in TRL's preference and RL trainers.

Their losses subtract one model's log-probabilities from another's, or from those of sampling. An FP8 forward
would put its rounding into that difference, so layers whose recipe `convert` chose get `Float8Backward`.
"""

import inspect
import sys
import weakref
from typing import Any

from torch import nn

from .._base.torch_internals import constant_when_compiled
from .._convert.candidates import candidates
from .._convert.gather import is_gathered
from .._fuse.capture import Capture
from .._fuse.choices import choice_of, chosen
from ..recipe import Float8Backward

_LEVEL = chosen(Float8Backward(), "level")
_WITHOUT_REFERENCE = {"AsyncGRPOTrainer", "CPOTrainer", "ORPOTrainer", "SDPOTrainer"}

# By trainer, the epoch in which it was seen. Each `convert` starts a new one.
_seen: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


def compares_scores(trainer: Any) -> bool:
    """Whether it is one of TRL's preference or RL trainers, or a subclass."""
    names = {cls.__name__ for cls in type(trainer).__mro__ if cls.__module__.startswith("trl.")}
    return bool(names) and (hasattr(trainer, "ref_model") or not names.isdisjoint(_WITHOUT_REFERENCE))


def level(model: nn.Module) -> None:
    """A weight that is gathered in FP8 has only its codes, so its layer stays as it is."""
    for candidate in candidates(model):
        layer = candidate.layer
        if candidate.converted and choice_of(layer) == "default" and not is_gathered(layer):
            candidate.rule.set_recipe(layer, _LEVEL)


def _calling_trainer(base: type) -> Any:
    frame = inspect.currentframe()
    while frame is not None:
        if "self" in frame.f_code.co_varnames[:1] and frame.f_globals.get("__name__", "").startswith("trl."):
            owner = frame.f_locals.get("self")
            if isinstance(owner, base):
                return owner
        frame = frame.f_back
    return None


@constant_when_compiled
def level_callers_models() -> bool:
    """Applies the rule if such a trainer is running this call, and says whether that was new.

    TRL tells a reference model nothing, and may score with it before the trainer's constructor returns. So
    the call stack is the only place that names both models in time.
    """
    home = sys.modules.get("transformers.trainer") if "trl" in sys.modules else None
    trainer = None if home is None else _calling_trainer(home.Trainer)
    if trainer is None or _seen.get(trainer) == Capture.epoch or not compares_scores(trainer):
        return False
    for model in getattr(trainer, "model", None), getattr(trainer, "ref_model", None):
        if isinstance(model, nn.Module):
            level(model)
    _seen[trainer] = Capture.epoch
    return True


def inspect_block(*_: object) -> str:
    """For a block whose model has no wrapper of ours."""
    level_callers_models()
    return ""
