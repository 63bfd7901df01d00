"""CUDA graphs under torch's other allocator, with which each allocation and free is a node of the graph.

The allocator is chosen as a process starts, so this file runs itself as a program.
"""

import copy
import os
import subprocess
import sys

import pytest
import torch
from common import RECIPES, STATELESS, assert_same_bits, captured, leaf, step, uneven
from torch import nn

import transformer_engine_torch as te


class Mlp(nn.Module):
    def __init__(self, recipe, inner=384):
        super().__init__()
        self.recipe = recipe
        self.norm_weight = nn.Parameter(torch.rand(256) + 0.5)
        self.weights = nn.ParameterList(
            torch.randn(shape) / 16 for shape in [(inner, 256)] * 2 + [(256, inner)]
        )

    def forward(self, x):
        return te.gated_mlp(
            x, *self.weights, recipe=self.recipe, norm=te.NormSpec(self.norm_weight), residual=x
        )


def check_replays(layer, tokens):
    layer = layer.to("cuda", torch.bfloat16)
    x, dy = leaf((tokens, 256), "cuda", torch.bfloat16), uneven((tokens, 256), "cuda", torch.bfloat16)
    graph, results = captured(lambda: step(lambda: layer(x), [x, *layer.parameters()], dy))
    torch.cuda.synchronize()
    twin = copy.deepcopy(layer)
    for scale in 3.0, 0.1, 1.0:
        x.data.copy_(uneven(x.shape, "cuda") * scale)
        graph.replay()
        alias = x.detach().requires_grad_()
        assert_same_bits(results, step(lambda alias=alias: twin(alias), [alias, *twin.parameters()], dy))
    return graph, results


def main():
    assert torch.cuda.get_allocator_backend() == "cudaMallocAsync"
    torch.manual_seed(0)
    kept = []
    for tokens in 300, 20_000:  # On Hopper these reach different engines.
        for name, recipe in RECIPES.items():
            print(name, tokens, flush=True)
            kept.append(check_replays(te.Linear(256, 256, recipe=recipe), tokens))
            if name in STATELESS:
                kept.append(check_replays(Mlp(recipe), tokens))
    kept.append(check_replays(Mlp(None, 4096), 2048))  # With a side stream.
    print(len(kept), "graphs")


@pytest.mark.cuda
@pytest.mark.heavy
def test_replays_equal_eager_steps():
    variables = {
        "PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    command = [sys.executable, __file__]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.endswith(f"{2 * (len(RECIPES) + len(STATELESS)) + 1} graphs\n")


if __name__ == "__main__":
    main()
