"""A kernel that does nothing but keep multiprocessors from others."""

import triton
from triton import language
from triton.language.extra.cuda import globaltimer

WARPS = 32  # So many that no GEMM's block fits beside them.


@triton.jit  # type: ignore[untyped-decorator]
def _spin(nanoseconds: language.constexpr) -> None:
    end = globaltimer() + nanoseconds
    while globaltimer() < end:
        pass


def hold(multiprocessors: int, nanoseconds: int) -> None:
    """On the current stream. An idle GPU gives each block a multiprocessor of its own."""
    _spin[(multiprocessors,)](nanoseconds, num_warps=WARPS)
