"""The ways of training a job's model."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

import transformer_engine_torch as te

from .. import peers
from .definitions import Job, with_adapters


@dataclass(frozen=True)
class Contender:
    change: Callable[[Any], object] | None = None
    compiled: bool = False
    package: str = "torch"
    takes_vision: bool = True
    after_adapters: Callable[[Any], object] | None = None


def _torchao(model: Any) -> None:
    peers.to_torchao(model, "tensorwise", lambda _, name: name not in ("lm_head", "classifier"))


def _ours(model: Any, recipe: te.recipe.Recipe | None = None) -> None:
    te.convert(model, recipe, fuse_loss=model.can_generate())


def _liger(model: Any) -> None:
    from liger_kernel.transformers import _apply_liger_kernel_to_instance

    _apply_liger_kernel_to_instance(model)


CONTENDERS = {
    "bfloat16": Contender(),
    "compiled": Contender(compiled=True),
    "torchao": Contender(_torchao, compiled=True, package="torchao"),
    "liger": Contender(_liger, package="liger_kernel", takes_vision=False),
    "fusions": Contender(partial(_ours, recipe=te.FormatRecipe(None, None, None))),
    "ours": Contender(_ours, after_adapters=te.quantize_frozen),
    "ours-compiled": Contender(_ours, compiled=True, after_adapters=te.quantize_frozen),
}
BEST_PEER_AMONG = ("compiled", "torchao")


def _compile(model: Any, with_loss: bool) -> None:
    blocks = next(each for each in model.modules() if isinstance(each, nn.ModuleList))
    for block in blocks:
        block.compile(dynamic=False)
    if with_loss:
        model.loss_function = torch.compile(model.loss_function, dynamic=False)


def prepare(model: Any, job: Job, contender: Contender) -> Any:
    if contender.change:
        contender.change(model)
    adapted = with_adapters(job, model)
    if job.lora and contender.after_adapters:
        contender.after_adapters(adapted)
    if contender.compiled:
        _compile(model, with_loss=contender.change is not _ours)  # Replacing that function would unfuse it.
    return adapted
