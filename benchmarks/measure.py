"""Timing contenders against one another."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

Work = Callable[[], object]

BURST_MS = 40
ROUNDS = 5


@dataclass(frozen=True)
class Result:
    """One shape of one row. Both figures are milliseconds, or GiB for a memory row."""

    row: str
    shape: str
    ours: float
    baseline: float


def gpu_ms(work: Work, calls: int) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    work()  # The GPU is busy when the clock starts, as it is in a training loop.
    start.record()
    for _ in range(calls):
        work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / calls


def _cpu_ms(work: Work, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        work()
    return (time.perf_counter() - start) * 1000 / calls


def race(*contenders: Work, on_gpu: bool = True, rounds: int = ROUNDS) -> list[float]:
    """Median milliseconds a call.

    Large GEMMs are limited by power, so contenders take turns in bursts. A burst inherits its clock rate
    from the one before, so the order changes with every round.
    """
    clock = gpu_ms if on_gpu else _cpu_ms
    calls = []
    for work in contenders:
        clock(work, 1)
        calls.append(max(1, round(BURST_MS / clock(work, 2))))
    times: list[list[float]] = [[] for _ in contenders]
    for _ in range(rounds):
        for index in torch.randperm(len(contenders)).tolist():
            times[index].append(clock(contenders[index], calls[index]))
    return [statistics.median(each) for each in times]


def peak_gib(work: Work) -> float:
    """Peak memory above what is held between calls."""
    work()
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    work()
    return (torch.cuda.max_memory_allocated() - held) / 2**30


def random(*shape: int, requires_grad: bool = False) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16, requires_grad=requires_grad)


def copy_of(total_bytes: int) -> Work:
    """A device-to-device copy that reads and writes this many bytes in all."""
    source = random(total_bytes // 4)
    target = torch.empty_like(source)
    return lambda: target.copy_(source)


def step_of(forward: Callable[[], Tensor], leaves: Sequence[Tensor], dy: Tensor) -> Work:
    """Forward and backward, with every gradient."""
    return lambda: torch.autograd.grad(forward(), leaves, dy)


def label(*sizes: object) -> str:
    return " x ".join(map(str, sizes))
