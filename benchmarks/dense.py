"""Quantize, dense GEMMs and the dense layer."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn

import transformer_engine_torch as te

from . import peers
from .measure import Result, Work, copy_of, label, race, random, step_of

TOKENS, CHAIN = 16384, 8
LAYERS = [(4096, 6144), (4096, 4096), (4096, 28672), (14336, 4096)]
VECTORS = te.Format(block=(1, 128), scale="pow2")
TILES = te.Format(block=(128, 128), scale="pow2")


def quantize() -> Iterator[Result]:
    for width in (4096, 14336):
        x = random(TOKENS, width)
        tensor, vectors, copy = race(
            partial(te.quantize_pair, x), partial(te.quantize_pair, x, VECTORS), copy_of(2 * x.nbytes)
        )
        yield Result("quantize_pair, per tensor", label(TOKENS, width), tensor, copy)
        yield Result("quantize_pair, 1x128", label(TOKENS, width), vectors, copy)


def _race_scaled_mm(a: te.Quantized, b: te.Quantized, fast: bool) -> list[float]:
    config = te.GemmConfig(high_precision_accumulation=not fast)
    theirs = partial(
        torch._scaled_mm, a.data, b.data.T, a.scale, b.scale.T, out_dtype=torch.bfloat16, use_fast_accum=fast
    )
    return race(partial(te.gemm, a, b, config=config), theirs)


def gemm() -> Iterator[Result]:
    for k, n in LAYERS:
        x, weight, shape = random(TOKENS, k), random(n, k), label(TOKENS, k, n)
        a, b = te.quantize(x), te.quantize(weight)
        yield Result("gemm, per tensor", shape, *_race_scaled_mm(a, b, False))
        yield Result("gemm, per tensor, fast accumulation", shape, *_race_scaled_mm(a, b, True))
        a, b = te.quantize(x, VECTORS), te.quantize(weight, TILES)
        yield Result("gemm, 1x128 by 128x128", shape, *_race_scaled_mm(a, b, False))


def layer_step(layer: nn.Module, x: Tensor, dy: Tensor) -> Work:
    return step_of(partial(layer, x), [x, *layer.parameters()], dy)


def race_layers(
    tokens: int, k: int, n: int, recipes: list[te.recipe.Recipe], torchao: list[str]
) -> list[float]:
    """Times of nn.Linear, then ours under each recipe, then compiled torchao under each of its own."""
    plain = nn.Linear(k, n, False, "cuda", torch.bfloat16)
    layers: list[nn.Module] = [
        plain,
        *(te.Linear(k, n, False, "cuda", torch.bfloat16, recipe=each) for each in recipes),
    ]
    torch.compiler.reset()
    for name in torchao:
        layers.append(peers.torchao_copy(plain, name))
        layers[-1].compile(dynamic=False, fullgraph=True)
    x, dy = random(tokens, k, requires_grad=True), random(tokens, n)
    return race(*(layer_step(layer, x, dy) for layer in layers))


def linear() -> Iterator[Result]:
    recipes = [
        te.Float8CurrentScaling(),
        te.DelayedScaling(),
        te.Float8RowScaling(),
        te.Float8BlockScaling(),
        te.MXFP8BlockScaling(),
    ]
    torchao = ["tensorwise", "rowwise"] if peers.available("torchao") else []
    for k, n in LAYERS:
        plain, current, delayed, row, block, mx, *theirs = race_layers(TOKENS, k, n, recipes, torchao)
        shape = label(TOKENS, k, n)
        for name, ours, peer in (("current", current, 0), ("delayed", delayed, 0), ("row", row, 1)):
            yield Result(f"Linear step, {name} scaling (bfloat16)", shape, ours, plain)
            if theirs:
                yield Result(f"Linear step, {name} scaling", shape, ours, theirs[peer])
        yield Result("Linear step, block scaling", shape, block, plain)
        yield Result("Linear step, MXFP8", shape, mx, plain)


def lone_layer() -> Iterator[Result]:
    plain, ours = race_layers(64, 128, 128, [te.Float8CurrentScaling()], [])
    yield Result("Linear step, host cost", label(64, 128, 128), ours, plain)


def square_chain(layers: int, width: int, device: str = "cpu") -> nn.Module:
    return nn.Sequential(*[nn.Linear(width, width, False, device, torch.bfloat16) for _ in range(layers)])


def break_even() -> Iterator[Result]:
    """On a chain, since a model pays the hand-over to autograd's thread once a step and not once a layer."""
    for tokens in (4096, TOKENS):
        for size in (256, 512, 1024, 1536, 2048, 4096, 8192):
            ours, plain = (square_chain(CHAIN, size, "cuda") for _ in range(2))
            chains = te.convert(ours, min_features=1), plain
            x, dy = random(tokens, size, requires_grad=True), random(tokens, size)
            times = race(*(layer_step(chain, x, dy) for chain in chains))
            yield Result(
                "Linear step, square layers", label(tokens, size, size), *[ms / CHAIN for ms in times]
            )


def cpu() -> Iterator[Result]:
    x, weight = torch.randn(1024, 1024), torch.randn(1024, 1024)
    ours = partial(te.gemm, te.quantize(x), te.quantize(weight))
    yield Result(
        "CPU gemm", label(1024, 1024, 1024), *race(ours, partial(torch.mm, x, weight.T), on_gpu=False)
    )
