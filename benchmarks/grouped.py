"""Grouped GEMMs and layers."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

import transformer_engine_torch as te
from transformer_engine_torch._ops.gemm import gemm

from .dense import TILES, VECTORS
from .measure import Result, Work, label, race, random, step_of

# Experts, rows, in, out.
SHAPES = [
    (8, 32768, 4096, 28672),
    (32, 65536, 7168, 4096),
    (128, 131072, 2048, 1536),
    (128, 131072, 768, 2048),
]


def random_sizes(experts: int, rows: int, multiple: int) -> Tensor:
    """From 0.5 to 1.5 times the mean. Deviations come in opposite pairs, so the sizes add up to `rows`."""
    mean = rows // experts // multiple
    deviations = torch.randint(-(mean // 2), mean // 2 + 1, (experts // 2,))
    sizes = mean + torch.cat([deviations, -deviations])[torch.randperm(experts)]
    return (sizes * multiple).to("cuda", torch.int32)


def weight_gradient_kernel(dy: Tensor, x: Tensor, sizes: Tensor) -> Work:
    """It has no public entry. Sizes are whole tiles, so an operand is a transpose, padded as the plan is."""
    padded = (torch.cat([each, each.new_zeros(128 * (len(sizes) + 1), each.shape[1])]) for each in (dy, x))
    dy_t, x_t = (te.quantize(each.T, VECTORS) for each in padded)
    block = (1, 128, 1)  # With power-of-two scales.
    return partial(
        gemm, torch.bfloat16, False, None, sizes, dy_t.data, dy_t.scale, *block, x_t.data, x_t.scale, *block
    )


def kernels() -> Iterator[Result]:
    for experts, rows, k, n in SHAPES:
        shape, sizes = label(experts, rows, k, n), random_sizes(experts, rows, 128)
        ends = sizes.cumsum(0, dtype=torch.int32)
        x, weight, dy = random(rows, k), random(experts, n, k), random(rows, n)
        ours = partial(te.grouped_gemm, te.quantize(x, VECTORS), te.quantize(weight, TILES), sizes)
        yield Result(
            "grouped_gemm, 1x128 by 128x128",
            shape,
            *race(ours, partial(torch._grouped_mm, x, weight.mT, ends)),
        )
        theirs = partial(torch._grouped_mm, dy.T, x, ends)
        yield Result("grouped weight gradient", shape, *race(weight_gradient_kernel(dy, x, sizes), theirs))


def layer_steps(experts: int, rows: int, k: int, n: int) -> tuple[Work, Work]:
    """Ours, and torch's."""
    layer = te.GroupedLinear(experts, k, n, False, "cuda", torch.bfloat16)
    sizes = random_sizes(experts, rows, 1)
    ends = sizes.cumsum(0, dtype=torch.int32)
    x, dy = random(rows, k, requires_grad=True), random(rows, n)
    leaves = [x, layer.weight]
    theirs = step_of(lambda: torch._grouped_mm(x, layer.weight.mT, ends), leaves, dy)
    return step_of(partial(layer, x, sizes), leaves, dy), theirs


def _race_einsum(experts: int, rows: int, k: int, n: int, recipe: te.recipe.Recipe) -> list[float]:
    x, dy = random(rows, k, requires_grad=True), random(rows, n)
    weight, weight_t = random(experts, n, k, requires_grad=True), random(experts, k, n, requires_grad=True)
    sizes = torch.full((experts,), rows // experts, device="cuda")
    ours = step_of(
        lambda: te.einsum("EBCM,EMH->EBCH", x.view(experts, 4, -1, k), weight_t, recipe=recipe),
        [x, weight_t],
        dy.view(experts, 4, -1, n),
    )
    return race(ours, step_of(partial(te.grouped_linear, x, weight, sizes, recipe=recipe), [x, weight], dy))


def layers() -> Iterator[Result]:
    for shape in SHAPES:
        yield Result("GroupedLinear step", label(*shape), *race(*layer_steps(*shape)))
    for recipe in (te.Float8CurrentScaling(), te.Float8RowScaling(), te.Float8BlockScaling()):
        for shape in SHAPES[1:3]:
            yield Result(
                "einsum step", f"{label(*shape)}, {type(recipe).__name__}", *_race_einsum(*shape, recipe)
            )
