"""MoE routing against the speed of a copy."""

from collections.abc import Iterator
from functools import partial

import torch

import transformer_engine_torch as te

from .measure import Result, copy_of, label, race, random

TOKENS = 16384
SHAPES = [(4096, 8, 2), (2048, 128, 8), (7168, 256, 8)]  # Width, experts, top-k.


def permutes() -> Iterator[Result]:
    for width, experts, top_k in SHAPES:
        x, probs = random(TOKENS, width), torch.rand(TOKENS, experts, device="cuda")
        mask = torch.zeros_like(probs, dtype=torch.bool).scatter_(1, probs.topk(top_k).indices, True)
        permute = partial(te.moe_permute, x, mask, TOKENS * top_k)
        rows, row_id_map = permute()
        there, back, copy = race(
            permute, partial(te.moe_unpermute, rows, row_id_map, probs), copy_of(x.nbytes + rows.nbytes)
        )
        yield Result("moe_permute", label(width, experts, top_k), there, copy)
        yield Result("moe_unpermute", label(width, experts, top_k), back, copy)


def chunk_sort() -> Iterator[Result]:
    rows, width, chunks = 524288, 4096, 256
    x = torch.randn(rows, width, device="cuda")
    cuts = torch.randint(rows, (chunks - 1,)).sort().values
    sizes = torch.cat([torch.tensor([0]), cuts, torch.tensor([rows])]).diff().cuda()
    ours = partial(te.moe_sort_chunks_by_index, x, sizes, torch.randperm(chunks, device="cuda"))
    yield Result("chunk sort", label(rows, width, chunks), *race(ours, x.clone))
