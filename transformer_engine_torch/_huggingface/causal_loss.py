"""A causal language model that computes its training loss without storing the logits."""

import inspect
import math
import sys
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from .._base.torch_internals import constant_when_compiled
from .._convert.blocks.program import (
    Rewritten,
    as_forward_of,
    decorators_of,
    program_of,
    recompiled,
    redecorated,
)
from .._convert.class_swap import Subclass, forward_runs, original_class, own_class, plain_forward
from .._convert.conventions import is_defined_as
from .._convert.head.logits import Logits, head_obstacle
from .._convert.head.reading import Reading, read_forward
from .._convert.rule import FusionRule
from .._functional.loss import checked_form
from ..recipe import Recipe

# On each model whose loss `convert` was asked to fuse: the recipe of the gradient products.
_RECIPE = "_te_loss_recipe"

_CROSS_ENTROPY = functional.cross_entropy  # As it is before anyone patches it.
_LOSS_MODULE = "transformers.loss.loss_utils"
_KNOWN_PARAMETERS = {"logits", "labels", "vocab_size", "num_items_in_batch", "ignore_index", "shift_labels"}
_KNOWN_PARAMETERS |= {"source", "target"}


def _score(
    model: Any,
    logits: Logits,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **kwargs: Any,
) -> Tensor:
    """In place of transformers' `ForCausalLMLoss`."""
    if vocab_size != logits.head.out_features:
        raise ValueError(f"vocab_size is {vocab_size}, but the head has {logits.head.out_features} outputs")
    if shift_labels is None:
        shift_labels = functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
    device, divisor = logits.x.device, num_items_in_batch
    form = checked_form(ignore_index, "mean" if divisor is None else "sum", 0.0, None)
    divisor = divisor.to(device) if isinstance(divisor, Tensor) else divisor
    return logits.cross_entropy(shift_labels.reshape(-1).to(device), form, divisor, getattr(model, _RECIPE))


@constant_when_compiled
def _is_stock_loss(function: Any) -> bool:
    """Whether `_score` computes the same. An argument that it does not know might change the meaning."""
    if not is_defined_as(function, _LOSS_MODULE, "ForCausalLMLoss"):
        return False
    helper = function.__globals__.get("fixed_cross_entropy")
    if not is_defined_as(helper, _LOSS_MODULE, "fixed_cross_entropy"):
        return False
    codes = function.__code__, helper.__code__  # Their signatures are too slow to make on each step.
    names = {name for code in codes for name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]}
    return names <= _KNOWN_PARAMETERS and functional.cross_entropy is _CROSS_ENTROPY


@dataclass(frozen=True)
class _Fused(Rewritten):
    reading: Reading
    labels_at: int  # Among the arguments after the model.


def _fused(original: type) -> _Fused | str:
    proven = plain_forward(original)
    program, chain = program_of(proven), decorators_of(proven)
    if isinstance(program, str) or chain is None:
        return f"the model's forward {program}"
    function, code = chain[-1], chain[-1].__code__
    reading = read_forward(function, program.definition, "loss_function")
    if isinstance(reading, str):
        return f"the model's forward {reading}"
    positional = code.co_varnames[1 : code.co_argcount]
    fused = recompiled(function, reading.definition, SimpleNamespace(Logits=Logits, score=_score))
    labels_at = positional.index("labels") if "labels" in positional else sys.maxsize
    return _Fused(original, proven, function, code, redecorated(chain, fused), reading, labels_at)


def _is_number(model: Any, path: tuple[str, ...]) -> bool:
    """Or absent, as a factor is that the code then skips."""
    value = model
    for name in path:
        value = getattr(value, name, None)
    return value is None or (isinstance(value, (int, float)) and value != 0 and -math.inf < value < math.inf)


def _call_obstacle(model: Any, fused: _Fused, will_be_gathered: bool) -> str:
    if not fused.is_current():
        return "the model's forward is patched"
    if not _is_stock_loss(model.loss_function):
        return "the model has its own loss function"
    for path in fused.reading.factors:
        if not _is_number(model, path):
            return f"{'.'.join(path)} is not a plain factor"
    obstacle = head_obstacle(getattr(model, fused.reading.head), will_be_gathered)
    return obstacle and f"the head {obstacle}"


def _is_scored_by_trl(model: Any) -> bool:
    """TRL's trainers wrap `forward`, and in training call only the model's backbone."""

    def is_trls(function: Any) -> bool:
        return getattr(function, "__globals__", {}).get("__name__", "").startswith("trl.")

    return is_trls(inspect.unwrap(model.forward, stop=is_trls))


def _is_causal_model(module: Any) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")
    if modeling is None or not isinstance(module, modeling.PreTrainedModel) or not module.can_generate():
        return False
    is_decoder = not getattr(module.config, "is_encoder_decoder", False)
    return is_decoder and isinstance(module.get_output_embeddings(), nn.Module)


class LossRule(FusionRule):
    kind = "loss"

    def models_in(self, model: nn.Module) -> list[Any]:
        return list(filter(_is_causal_model, model.modules()))

    def subclass(self, original: Any) -> Subclass:
        fused = _fused(original)
        if isinstance(fused, str):
            return (original,), {"_te_fused": fused}

        def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
            labels = args[fused.labels_at] if len(args) > fused.labels_at else kwargs.get("labels")
            is_asked = labels is not None and self.training and hasattr(self, _RECIPE)
            fuses = is_asked and not _call_obstacle(self, fused, False)
            return (fused.forward if fuses else original.forward)(self, *args, **kwargs)

        return (original,), {"forward": as_forward_of(original, forward), "_te_fused": fused}

    def is_applied(self, module: Any) -> bool:
        return _RECIPE in vars(module)

    def fuse(self, model: Any, recipe: Recipe) -> None:
        """A model that cannot be fused is only marked, so that `report` says why."""
        vars(model)[_RECIPE] = recipe
        if not self.obstacle(model) and not isinstance(_fused(original_class(model)), str):
            self.apply(model, True)

    def undo(self, model: Any) -> bool:
        del vars(model)[_RECIPE]
        return super().undo(model) if hasattr(model, "_te_fused") else True

    def note(self, model: Any, will_be_gathered: bool) -> str:
        """How a model that the rule `is_applied` to computes its loss now."""
        cls = own_class(model)
        fused = vars(cls).get("_te_fused") or _fused(original_class(model))
        if isinstance(fused, str):
            why = fused
        elif _is_scored_by_trl(model):
            why = "TRL computes the loss itself"
        elif "_te_fused" not in vars(cls):
            why = f"the model {self.obstacle(model) or 'changed after converting'}"
        elif not forward_runs(model):
            why = "the model's forward is patched"
        else:
            why = _call_obstacle(model, fused, will_be_gathered)
        recipe = getattr(model.get_output_embeddings(), "recipe", vars(model)[_RECIPE])
        return f"unfused: {why}" if why else f"fused: the loss, with gradients under {type(recipe).__name__}"
