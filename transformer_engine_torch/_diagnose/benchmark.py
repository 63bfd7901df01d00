"""Timing the user's own step with and without conversion; docs/trainers.md describes the result."""

import contextlib
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .._base.checks import check_count
from .._convert.candidates import candidates
from .._convert.frozen_state import frozen_weights
from .._distributed.tensor_parallel import is_distributed
from .backward import check_loss, mute_accumulation_hooks
from .preserve import check_step, keep_random_state, keep_values, preserved
from .timings import StepTiming, _TimingTable
from .variants import running_as

_WARM_UPS = 3  # The first captures the blocks, and the next ones settle the allocator.
# A step is host-bound if the GPU ends within this fraction of a step after the host. Even then the last
# kernels take a while, since an embedding's gradient is large for any batch.
_LEAST_WAIT = 0.1

Step = Callable[[], Tensor]


class _Lap(NamedTuple):
    seconds: float
    waited: float  # For the GPU, once the host had launched everything.
    loss: float


def _synchronize(gpus: list[torch.device]) -> None:
    for gpu in gpus:
        torch.cuda.synchronize(gpu)


def _lap(model: nn.Module, step: Step, gpus: list[torch.device]) -> _Lap:
    model.zero_grad()
    _synchronize(gpus)
    start = time.perf_counter()
    loss = step()
    check_loss(loss, needs_gradient=True)
    loss.backward()
    launched = time.perf_counter()
    _synchronize(gpus)
    end = time.perf_counter()
    return _Lap(end - start, end - launched, loss.item())


def _stored_bytes(model: nn.Module) -> int:
    """Of the weights that are stored in FP8 on a GPU, at one byte an element."""
    weights = [weight for module in model.modules() for weight in frozen_weights(module).values()]
    return sum(weight.numel() for weight in weights if weight.is_cuda and not is_distributed(weight))


def _measure(name: str, model: nn.Module, step: Step, steps: int) -> tuple[StepTiming, bool]:
    """A variant's timing, and whether the host was the limit."""
    parameters: list[Tensor] = list(model.parameters())
    gpus = list({parameter.device for parameter in parameters if parameter.is_cuda})
    unused_bytes = 0 if name == "fp8" else _stored_bytes(model)
    with contextlib.ExitStack() as stack:
        keep_random_state(stack, parameters)
        stack.enter_context(running_as(name, model))
        first, *_ = [_lap(model, step, gpus) for _ in range(_WARM_UPS)]
        for gpu in gpus:
            torch.cuda.reset_peak_memory_stats(gpu)
        laps = [_lap(model, step, gpus) for _ in range(steps)]
        peak = sum(map(torch.cuda.max_memory_allocated, gpus)) - unused_bytes if gpus else None
    seconds = statistics.median(lap.seconds for lap in laps)
    is_host_bound = bool(gpus) and statistics.median(lap.waited for lap in laps) < _LEAST_WAIT * seconds
    return StepTiming(name, 1e3 * seconds, peak, first.loss), is_host_bound


def benchmark(model: nn.Module, step: Step, *, steps: int = 10) -> list[StepTiming]:
    """Times `step()`, which runs a converted model and returns a scalar loss, together with its backward.

    The rows are "plain", without the conversion; "fused", in high precision; and "fp8", the model as it is.
    Each has the median of `steps` steps, after three more to warm up. The list prints as a table, with a line
    of advice if "fp8" is not the fastest or the host is the limit. The model, its gradients and the random
    state are as before, even if `step` raises. It resets torch's record of a GPU's peak memory.
    """
    check_step(model, step)
    steps = check_count("steps", steps, lowest=1)
    if not any(candidate.rule.is_applied(candidate.layer) for candidate in candidates(model)):
        raise ValueError("the model has no converted layer; call te.convert first")
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(preserved(model))
        for parameter in model.parameters():
            if parameter.requires_grad:
                mute_accumulation_hooks(stack, parameter)
            if isinstance(main_grad := getattr(parameter, "main_grad", None), Tensor):
                keep_values(stack, main_grad)
        timings = [_measure(name, model, step, steps)[0] for name in ("plain", "fused")]
        fp8, is_host_bound = _measure("fp8", model, step, steps)
    return _TimingTable.of([*timings, fp8], is_host_bound)
