"""One job under one contender, in a process of its own. Its last line of output is its figures as JSON.

It imports, says so, and then waits for its input to close, so that several can be started together.
"""

import argparse
import dataclasses
import importlib
import json
import statistics
import sys
import time
from typing import Any

import torch

from ..measure import Work
from .contenders import CONTENDERS, prepare
from .definitions import JOBS, build_model, make_batch
from .kernels import kernel_times

WARM_UP_STEPS, TIMED_PAIRS = 2, 5
READY = "ready"


def training_step(model: Any, batch: dict[str, Any], device: str) -> Work:
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-5, fused=True)

    def step() -> torch.Tensor:
        with torch.autocast(device, torch.bfloat16):
            loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def _seconds(step: Work, steps: int) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(steps):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / steps


def measure(step: Work) -> dict[str, Any]:
    _seconds(step, WARM_UP_STEPS)
    torch.cuda.reset_peak_memory_stats()
    ms = 1000 * statistics.median(_seconds(step, 2) for _ in range(TIMED_PAIRS))
    gib, loss = torch.cuda.max_memory_allocated() / 2**30, torch.as_tensor(step())
    if not loss.isfinite():
        raise SystemExit(f"the loss is {loss.item()}")
    return {"ms": ms, "gib": gib, "loss": loss.item(), "kernels": kernel_times(step)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("contender", choices=CONTENDERS)
    parser.add_argument("--warm", action="store_true", help="only fill the compiler's caches, on one layer")
    parser.add_argument("--lora-dropout", type=float, default=0.0)
    arguments = parser.parse_args()
    job = dataclasses.replace(JOBS[arguments.job], lora_dropout=arguments.lora_dropout)
    contender = CONTENDERS[arguments.contender]
    family = f"transformers.models.{job.family}.modeling_{job.family}"
    for module in (family, contender.package, *["peft"] * job.lora):
        importlib.import_module(module)
    print(READY, flush=True)
    sys.stdin.read()
    torch.manual_seed(0)
    model, batch = build_model(job, "cuda", 1 if arguments.warm else None), make_batch(job, "cuda")
    torch.cuda.synchronize()
    start = time.perf_counter()
    step = training_step(prepare(model, job, contender), batch, "cuda")
    _seconds(step, 1)
    figures = {"first_step_seconds": time.perf_counter() - start}
    print(json.dumps(figures if arguments.warm else figures | measure(step)))


if __name__ == "__main__":
    main()
