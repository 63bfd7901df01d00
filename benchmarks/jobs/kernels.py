"""Where a step's time on the GPU goes, by kind of kernel."""

import re
from collections import Counter
from typing import Any

import torch

from ..measure import Work

# The first pattern that a kernel's name matches gives its kind. In cuBLASLt's names, q and r are FP8 types.
KINDS = {
    "FP8 GEMMs": r"fp8_gemm|portable_gemm<__nv_fp8|nvjet_(sm\d+_)?[qr][qr]|gemm_e[45]m[23]",
    "our other kernels": r"^(?!.*\badamw_).*\bte::(?!portable|.*thin_gemm)",
    "attention": r"sdpa|flash|fmha|cudnn::fusion",
    "16-bit GEMMs": r"nvjet|gemm|cutlass|splitkreduce|cudnn",
    "softmax": r"softmax|nll_loss|cross_entropy",
    "optimizer": r"multi_tensor_apply|\badamw_",
    "the rest": r"",
}


def kind_of(kernel: str) -> str:
    return next(kind for kind, pattern in KINDS.items() if re.search(pattern, kernel, re.IGNORECASE))


def busy_times(spans: list[tuple[int, int, str]]) -> Counter[str]:
    """By name, from each kernel's start and end. While several run, the time goes to the first that began.

    Kernels overlap on two streams, and a dependent launch starts while the kernel before it still runs.
    """
    times: Counter[str] = Counter()
    busy_until = 0
    for start, end, name in sorted(spans):
        times[name] += max(end - max(start, busy_until), 0)
        busy_until = max(end, busy_until)
    return times


def kernel_times(work: Work, steps: int = 1) -> dict[str, float]:
    """Milliseconds a step by kernel name, the longest first, for work of that many steps."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
        torch.cuda.synchronize()
    # The raw events: `profile.events()` would spend seconds on a tree of them.
    profiler: Any = profile.profiler
    spans = [
        (event.start_ns(), event.end_ns(), event.name())
        for event in profiler.kineto_results.events()
        if event.device_type().name == "CUDA" and not (event.is_user_annotation() or event.is_hidden_event())
    ]
    return {name: nanoseconds / 1e6 / steps for name, nanoseconds in busy_times(spans).most_common()}


def by_kind(times: dict[str, float]) -> dict[str, float]:
    return {kind: sum(ms for name, ms in times.items() if kind_of(name) == kind) for kind in KINDS}
