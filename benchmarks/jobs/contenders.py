"""The ways of training a job's model."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import transformer_engine_torch as te

from .. import peers
from .compiling import blocks_of, compile_blocks, compile_loss
from .definitions import Job, with_adapters
from .flat import use_varlen_attention


@dataclass(frozen=True)
class Contender:
    change: Callable[[Any], object] | None = None
    compiled: bool = False
    package: str = "torch"
    text_only: bool = False
    after_adapters: Callable[[Any], object] | None = None
    flat: bool = False
    padded_only: bool = False
    our_adamw: bool = False
    graphed: bool = False  # The whole step is one CUDA graph, which needs fixed shapes.

    def takes(self, job: Job) -> bool:
        fits = (job.is_text or not self.text_only) and (job.is_ragged or not self.flat)
        fits = fits and (job.layout == "padded" or not self.padded_only)
        return fits and not (self.graphed and job.real)

    @property
    def compiles_loss(self) -> bool:
        return self.compiled and self.change is not _ours  # Replacing that function would unfuse it.


def _torchao(model: Any) -> None:
    """A layer in a norm modulates it. That has a row for each sample, and torchao needs a multiple of 16."""
    peers.to_torchao(blocks_of(model), "tensorwise", lambda _, name: ".norm" not in name)


def _ours(model: Any, recipe: te.recipe.Recipe | None = None, unpad: bool | None = None) -> None:
    te.convert(model, recipe, fuse_loss=hasattr(model, "lm_head"), unpad=unpad)


def _liger(model: Any) -> None:
    from liger_kernel.transformers import _apply_liger_kernel_to_instance

    _apply_liger_kernel_to_instance(model)


_fusions = partial(_ours, recipe=te.FormatRecipe(None, None, None))

CONTENDERS = {
    "bfloat16": Contender(),
    "compiled": Contender(compiled=True),
    "torchao": Contender(_torchao, compiled=True, package="torchao"),
    "flat": Contender(compiled=True, flat=True),
    "flat-torchao": Contender(_torchao, compiled=True, package="torchao", flat=True),
    "liger": Contender(_liger, package="liger_kernel", text_only=True),
    "fusions-padded": Contender(partial(_fusions, unpad=False), padded_only=True),
    "fusions": Contender(_fusions),
    "ours-torch-adamw": Contender(_ours, after_adapters=te.quantize_frozen),
    "ours": Contender(_ours, after_adapters=te.quantize_frozen, our_adamw=True),
    "ours-current": Contender(
        partial(_ours, recipe=te.Float8CurrentScaling()), after_adapters=te.quantize_frozen, our_adamw=True
    ),
    "ours-compiled": Contender(_ours, compiled=True, after_adapters=te.quantize_frozen, our_adamw=True),
    "ours-graphed": Contender(_ours, after_adapters=te.quantize_frozen, our_adamw=True, graphed=True),
}


def best_peer_among(job: Job) -> list[str]:
    names = ["compiled", "torchao", "flat", "flat-torchao", *["bfloat16"] * job.adapts_experts]
    return [name for name in names if CONTENDERS[name].takes(job)]


def prepare(model: Any, job: Job, contender: Contender) -> Any:
    if contender.flat:
        use_varlen_attention(model)
    if contender.change:
        contender.change(model)
    adapted = with_adapters(job, model)
    if job.lora and contender.after_adapters:
        contender.after_adapters(adapted)
    if contender.compiled:
        compile_blocks(model, job)
    if contender.compiles_loss:
        model.loss_function = compile_loss(model.loss_function, job)
    return adapted
