"""Running pure code on made-up tensors, unseen by the caller."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from torch import Tensor

Result = TypeVar("Result")


def isolated(proof: Callable[..., Result], *arguments: Any) -> Result | None:
    """In a thread of its own, which no autocast, default device, mode or tracer of the caller's reaches.

    None if it raises: the code is someone else's, and need not suit a probe.
    """
    with ThreadPoolExecutor(1) as pool:
        outcome = pool.submit(proof, *arguments)
    return None if outcome.exception() else outcome.result()


def normal(*shape: int, seed: int = 0) -> Tensor:
    return torch.randn(shape, dtype=torch.float32, generator=torch.Generator().manual_seed(seed))


def agrees(actual: object, expected: Tensor, tolerance: float = 2e-5) -> bool:
    """Relative to each element, and to a tenth of the largest in its row."""
    if not isinstance(actual, Tensor) or actual.shape != expected.shape:
        return False
    allowed = tolerance * (expected.abs() + expected.abs().amax(-1, keepdim=True) / 10)
    return bool(((actual.double() - expected).abs() <= allowed).all())
