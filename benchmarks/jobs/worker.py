"""One job under one contender, in a process of its own.

It imports, perhaps rehearses, and says that it is ready. Told to go, it measures, and replies with JSON.
"""

import argparse
import contextlib
import dataclasses
import gc
import importlib
import json
import math
import statistics
import sys
import time
import traceback
from functools import partial
from typing import Any

import torch

from . import compiling
from .batches import Batch
from .contenders import CONTENDERS, Contender, prepare
from .definitions import JOBS, Job, build_model
from .kernels import kernel_times
from .training import GraphedStep, Step, feed, rehearse, release_memory, training_step

Measured = dict[str, Any]  # A run's figures, or why it "failed".
WARM_UP_STEPS, TIMED_PAIRS, TIMED_REAL_STEPS = 2, 5, 8
REPLY, GO = "reply: ", "go"


def _run(step: Step, steps: list[list[Batch]]) -> tuple[float, list[float]]:
    """Milliseconds a step, and the losses. The host waits for the GPU only at the two ends."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    losses = [step(microbatches) for microbatches in steps]
    torch.cuda.synchronize()
    return 1000 * (time.perf_counter() - start) / len(steps), [loss.item() for loss in losses]


def _time_static(step: Step, steps: list[list[Batch]]) -> Measured:
    ms = statistics.median(_run(step, steps * 2)[0] for _ in range(TIMED_PAIRS))
    gib, (_, losses) = torch.cuda.max_memory_allocated() / 2**30, _run(step, steps)
    return {"ms": ms, "gib": gib, "losses": losses}


def _time_real(step: Step, steps: list[list[Batch]]) -> Measured:
    """The mean, since steps differ in size."""
    gc.freeze()  # One full collection of what importing and compiling left would outlast a step.
    ms, losses = _run(step, steps)
    return {"ms": ms, "gib": torch.cuda.max_memory_allocated() / 2**30, "losses": losses}


def measure(job: Job, contender: Contender, device: str) -> Measured:
    steps = feed(job, contender, device, 1 + WARM_UP_STEPS + TIMED_REAL_STEPS if job.real else 1)
    warm_up, timed = (steps[1:-TIMED_REAL_STEPS], steps[-TIMED_REAL_STEPS:])
    if not job.real:
        warm_up = steps * WARM_UP_STEPS
    torch.manual_seed(0)
    model = build_model(job, device)
    torch.cuda.synchronize()
    start = time.perf_counter()
    step = training_step(prepare(model, job, contender), job, device, contender.our_adamw)
    _run(step, steps[:1])
    figures: Measured = {"first_step_seconds": time.perf_counter() - start}
    _run(step, warm_up)
    torch.cuda.reset_peak_memory_stats()
    step = GraphedStep(step, steps[0]) if contender.graphed else step
    with compiling.watch(
        strict=contender.compiled and not job.adapts_experts, whole_graphs=job.real
    ) as record:
        figures |= (_time_real if job.real else _time_static)(step, timed)
    if not all(map(math.isfinite, figures["losses"])):
        raise RuntimeError(f"the losses are {figures['losses']}")
    if contender.compiled:
        figures["compiler"] = record
    # The same batches again, since the profiler slows the host.
    return figures | {"kernels": kernel_times(partial(_run, step, timed), len(timed))}


def _reply(message: Measured) -> None:
    print(f"\n{REPLY}{json.dumps(message)}", flush=True)


def _try_to_rehearse(name: str, job: Job, contender: Contender) -> None:
    """A failure, as for lack of memory beside the others, only leaves the run itself more to compile."""
    try:
        rehearse(name, job, contender, "cuda")
    except Exception:
        traceback.print_exc()
    with contextlib.suppress(RuntimeError):
        release_memory()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("contender", choices=CONTENDERS)
    parser.add_argument("--rehearse", action="store_true", help="first compile, on one layer")
    parser.add_argument("--lora-dropout", type=float, default=0.0)
    arguments = parser.parse_args()
    job = dataclasses.replace(JOBS[arguments.job], lora_dropout=arguments.lora_dropout)
    contender = CONTENDERS[arguments.contender]
    for module in (*job.modules, contender.package):
        importlib.import_module(module)
    torch.backends.cuda.enable_cudnn_sdp(job.cudnn_attention)
    if arguments.rehearse:
        _try_to_rehearse(arguments.job, job, contender)
    _reply({})
    if sys.stdin.readline().strip() != GO:
        return
    try:
        figures = measure(job, contender, "cuda")
    except Exception as error:
        traceback.print_exc()
        figures = {"failed": f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"}
    if arguments.rehearse:
        figures.pop("first_step_seconds", None)  # It left out the compiling.
    _reply(figures)


if __name__ == "__main__":
    main()
