"""Putting `AdamW` in place of the one that a trainer makes. Importing this file imports transformers."""

import inspect
import math
import warnings
from typing import Any

import torch
from torch import Tensor
from transformers import TrainerCallback

from ..._optim.adamw import TORCH_OPTIONS, AdamW
from .stock import log, overridden

_CLIPPING_METHODS = "_inner_training_loop", "_run_epoch", "_clip_grad_norm", "_get_grad_norm"


def _splits_model(trainer: Any) -> bool:
    sharding = getattr(getattr(trainer.model, "config", None), "distributed_config", None)
    sizes = [getattr(sharding, name, None) or 1 for name in ("tp_size", "ep_size", "pp_size")]
    return max(trainer.get_tp_size(), *sizes) > 1


def _trainer_skip_reason(trainer: Any) -> str:
    if trainer.is_deepspeed_enabled:
        return "DeepSpeed steps and clips by itself"
    if trainer.is_fsdp_enabled and getattr(trainer.accelerator.state.fsdp_plugin, "fsdp_version", 1) != 2:
        return "FSDP1 clips its own shards"
    if _splits_model(trainer):
        return "the model has tensor, expert or pipeline parallelism"
    if any(weight.requires_grad and weight.dtype == torch.float16 for weight in trainer.model.parameters()):
        return "the model has float16 parameters"
    return "" if trainer.optimizer is None else "it was made before te.prepare"


def _adamw_like(optimizer: torch.optim.Optimizer) -> AdamW:
    """Raises `TypeError` or `ValueError`, with the cause, if ours cannot do the same."""
    if type(optimizer) is not torch.optim.AdamW:
        raise TypeError(f"it is a {type(optimizer).__name__}, not torch's AdamW")
    options = {name: optimizer.defaults[name] for name in ("lr", "betas", "eps", "weight_decay")}
    ours = AdamW([dict(group) for group in optimizer.param_groups], **options)
    for group in ours.param_groups:
        group.update(TORCH_OPTIONS)
    return ours


class SkippedSteps(TrainerCallback):  # type: ignore[misc]
    """Warns of steps whose norm was not finite. It reads the count only where the trainer waits anyway."""

    def __init__(self) -> None:
        self.watch(None)

    def watch(self, optimizer: AdamW | None) -> None:
        self.optimizer, self.reported = optimizer, 0

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self.optimizer is None or not state.is_world_process_zero:
            return
        earlier, self.reported = self.reported, int(self.optimizer.skipped_steps)
        if self.reported > earlier:
            warnings.warn(
                f"te.optim.AdamW has skipped {self.reported} of the steps up to step {state.global_step}, "
                "because their gradient norm was not finite",
                stacklevel=1,
            )


class OptimizerSwap:
    """Stands in for a trainer's `create_optimizer`, and for its accelerator's `clip_grad_norm_`.

    The trainer clips before the step, and reads the norm only when it logs, after the step. So its call
    passes the limit to the optimizer, and gets a tensor that the step fills in.
    """

    def __init__(self, trainer: Any) -> None:
        self.trainer, self.skipped_steps = trainer, SkippedSteps()
        self.stock_create, self.stock_clip = trainer.create_optimizer, trainer.accelerator.clip_grad_norm_
        self.clipper: AdamW | None = None
        self.pending_norm: Tensor | None = None

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        trainer, existing = self.trainer, self.trainer.optimizer
        created = self.stock_create(*args, **kwargs)
        if existing is not None or trainer.optimizer is None:
            return created
        try:
            if getattr(trainer.lr_scheduler, "optimizer", None) is trainer.optimizer:
                raise ValueError("create_optimizer has given it to a scheduler")
            trainer.optimizer = _adamw_like(trainer.optimizer)
        except (TypeError, ValueError) as error:
            log(trainer, f"the trainer keeps its optimizer and its clipping, since {error}")
            return created
        self._adopt(trainer.optimizer)
        return trainer.optimizer

    def _adopt(self, optimizer: AdamW) -> None:
        trainer = self.trainer
        stepped = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
        trained = {id(weight) for weight in trainer.model.parameters() if weight.requires_grad}
        can_clip = trained <= stepped and not overridden(trainer, *_CLIPPING_METHODS)
        self.clipper = optimizer if can_clip else None
        optimizer.register_step_post_hook(self._fill_norm)
        # A gradient scaler skips steps on purpose, so those get no warning.
        self.skipped_steps.watch(None if trainer.accelerator.scaler else optimizer)
        clipping = "which also clips" if self.clipper else "and the trainer clips in its own way"
        log(trainer, f"the optimizer is te.optim.AdamW, {clipping}")

    def clip_grad_norm_(self, parameters: Any, max_norm: float, norm_type: float = 2) -> Any:
        """Defers only the trainer's call: another caller may read the norm at once, or clip other weights."""
        caller: Any = inspect.currentframe().f_back  # type: ignore[union-attr]
        is_trainers = caller.f_globals.get("__name__") == "transformers.trainer"
        current = getattr(self.trainer.optimizer, "optimizer", self.trainer.optimizer)
        if not is_trainers or self.clipper is None or current is not self.clipper:
            return self.stock_clip(parameters, max_norm, norm_type)
        self.clipper.max_grad_norm = max_norm
        self.pending_norm = torch.full((), math.nan, dtype=torch.float32, device=self.trainer.args.device)
        return self.pending_norm

    def _fill_norm(self, optimizer: Any, *_: object) -> None:
        norm, self.pending_norm = self.pending_norm, None
        if norm is not None and optimizer.grad_norm is not None:
            norm.copy_(optimizer.grad_norm)


def swap_optimizer(trainer: Any) -> None:
    if reason := _trainer_skip_reason(trainer):
        log(trainer, f"the trainer keeps its optimizer and its clipping, since {reason}")
        return
    swap = OptimizerSwap(trainer)
    trainer.create_optimizer = swap.create_optimizer
    trainer.accelerator.clip_grad_norm_ = swap.clip_grad_norm_
    trainer.add_callback(swap.skipped_steps)
