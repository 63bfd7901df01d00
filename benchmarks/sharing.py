"""Steps while another stream holds some multiprocessors, as a collective does."""

import statistics
import time
from collections.abc import Iterator

import torch

import transformer_engine_torch as te

from . import dense, grouped
from .measure import BURST_MS, ROUNDS, Result, Work, gpu_ms, label, random

HELD = 16
HOLD_NANOSECONDS = 10 * BURST_MS * 10**6
SETTLING_SECONDS = 0.005


def _ms_beside(work: Work, calls: int, multiprocessors: int) -> float:
    """With none held, the pauses are still the same, so that the clock rate is too."""
    from .spinner import hold  # Only a CUDA build of torch brings Triton.

    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        hold(multiprocessors, HOLD_NANOSECONDS)
    started = time.perf_counter()
    time.sleep(SETTLING_SECONDS)
    ms = gpu_ms(work, calls)
    if multiprocessors and stream.query():
        raise RuntimeError("the spinner ended before the step that it should have hindered")
    time.sleep(max(0, started + HOLD_NANOSECONDS / 1e9 - time.perf_counter()))
    stream.synchronize()
    return ms


def _beside_and_alone(work: Work) -> list[float]:
    calls = max(1, round(BURST_MS / gpu_ms(work, 2)))
    rounds = [[_ms_beside(work, calls, held) for held in (HELD, 0)] for _ in range(ROUNDS)]
    return [statistics.median(each) for each in zip(*rounds, strict=True)]


def _dense_step(k: int, n: int, recipe: te.recipe.Recipe) -> Work:
    layer = te.Linear(k, n, False, "cuda", torch.bfloat16, recipe=recipe)
    return dense.layer_step(layer, random(dense.TOKENS, k, requires_grad=True), random(dense.TOKENS, n))


def steps() -> Iterator[Result]:
    for name, recipe in (("current", te.Float8CurrentScaling()), ("block", te.Float8BlockScaling())):
        for k, n in dense.LAYERS:
            times = _beside_and_alone(_dense_step(k, n, recipe))
            yield Result(f"Linear step, {name} scaling, sharing", label(dense.TOKENS, k, n), *times)
    for shape in grouped.SHAPES:
        ours, _ = grouped.layer_steps(*shape)
        yield Result("GroupedLinear step, sharing", label(*shape), *_beside_and_alone(ours))
