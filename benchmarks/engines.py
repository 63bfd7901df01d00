"""The engines that other GPUs use, forced on this one."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from unittest import mock

import transformer_engine_torch as te
from transformer_engine_torch._base import settings

from . import dense, grouped
from .measure import Result, label, race


def _forced(engine: str) -> AbstractContextManager[object]:
    """As TE_FP8_GEMM_ENGINE does for a whole process."""
    return mock.patch.object(settings, "engine", settings.ENGINES.index(engine))


def dequantized() -> Iterator[Result]:
    for k, n in dense.LAYERS:
        with _forced("dequantized"):
            plain, ours = dense.race_layers(dense.TOKENS, k, n, [te.Float8CurrentScaling()], [])
        yield Result("Linear step, dequantized engine", label(dense.TOKENS, k, n), ours, plain)


def portable() -> Iterator[Result]:
    for shape in grouped.SHAPES:
        with _forced("portable"):
            ours, theirs = race(*grouped.layer_steps(*shape))
        yield Result("GroupedLinear step, portable engine", label(*shape), ours, theirs)
