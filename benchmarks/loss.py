"""The output head and its loss, against the same compiled."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import transformer_engine_torch as te

from .measure import Result, Work, label, peak_gib, race, random

SHAPES = [(16384, 2048, 128256), (8192, 1024, 151936), (4096, 4096, 128256)]  # Tokens, hidden, vocabulary.
SCRATCH_LIMIT_GIB = 4.0


def plain_loss(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return functional.cross_entropy(functional.linear(x, weight).float(), target)


class Head:
    def __init__(self, tokens: int, hidden: int, vocabulary: int) -> None:
        self.leaves = [random(tokens, hidden), random(vocabulary, hidden) * 2 * hidden**-0.5]
        self.target = torch.randint(vocabulary, (tokens,), device="cuda")
        for each in self.leaves:
            each.requires_grad_()

    def step(self, loss: Any) -> Work:
        return lambda: torch.autograd.grad(loss(*self.leaves, self.target), self.leaves)

    def scratch_gib(self, loss: Any) -> float:
        """The peak above the inputs and their gradients."""
        return peak_gib(self.step(loss)) - sum(each.nbytes for each in self.leaves) / 2**30


def losses() -> Iterator[Result]:
    ours, in_fp8 = te.linear_cross_entropy, partial(te.linear_cross_entropy, fp8_logits=True)
    for tokens, *sizes in SHAPES:
        torch.compiler.reset()
        head, shape, compiled = Head(tokens, *sizes), label(tokens, *sizes), torch.compile(plain_loss)
        exact_ms, fp8_ms, compiled_ms = race(*map(head.step, (ours, in_fp8, compiled)))
        yield Result("linear_cross_entropy step", shape, exact_ms, compiled_ms)
        yield Result("linear_cross_entropy step, FP8 logits", shape, fp8_ms, compiled_ms)
        yield Result("linear_cross_entropy, scratch", shape, *map(head.scratch_gib, (ours, compiled)))
        scratch = Head(10 * tokens, *sizes).scratch_gib(ours)
        yield Result("linear_cross_entropy, scratch for 10x the tokens", shape, scratch, SCRATCH_LIMIT_GIB)
