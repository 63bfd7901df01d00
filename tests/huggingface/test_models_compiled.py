"""Converted transformers models under torch.compile and CUDA graphs."""

import copy

import pytest
import torch
from tiny_models import (
    WIDTH,
    assert_tracks,
    build,
    build_steady,
    convert,
    error,
    step,
    tokens,
)
from torch import nn

import transformer_engine_torch as te


@pytest.mark.heavy
@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3_moe", "gpt_oss"])
def test_fullgraph_compile_with_changing_token_counts(device, family):
    from torch._dynamo.testing import CompileCounterWithBackend

    torch.compiler.reset()
    depth = {"n_layer" if family == "gpt2" else "num_hidden_layers": 1}
    model = convert(build_steady(family, device, **depth))
    model.loss_type = "ForCausalLM"  # Without it GPT-2 logs a warning, which breaks the graph.
    counter = CompileCounterWithBackend("inductor" if device == "cuda" else "aot_eager")
    compiled = torch.compile(model, fullgraph=True, backend=counter)
    for length in (32, 48, 17, 100):
        ids = tokens(device, length, batch=1)
        assert_tracks(step(model, ids, compiled), step(model, ids))
    # Static, then dynamic; on the GPU, attention may also specialise on whether the length is aligned.
    assert counter.frame_count <= (3 if device == "cuda" else 2)
    operator = "run_plan" if family in ("llama", "gpt2", "qwen3_moe") else "_te.route_top_k"
    assert operator in counter.graphs[0].print_readable(print_output=False)
    assert te.report(model)[0].reason.startswith("fused: ")


class Blocks(nn.Module):
    """A dense MLP and an MoE block, without the mask building around them, which reads the GPU."""

    def __init__(self, family):
        super().__init__()
        self.dense, self.sparse = (build(each).model.layers[0].mlp for each in ("llama", family))

    def forward(self, x):
        x = x + self.dense(x)
        y = self.sparse(x)
        return (x + (y[0] if isinstance(y, tuple) else y)).square().mean()


def training_step(model, call=None):
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)

    def run(x):
        optimizer.zero_grad()
        loss = (model if call is None else call)(x)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return run


def weights_of(model):
    return torch.cat([each.detach().flatten() for each in model.parameters()])


@pytest.mark.cuda
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_a_cuda_graph_captures_a_training_step(family):
    model, x = convert(Blocks(family).cuda()), torch.randn(2, 40, WIDTH, device="cuda")
    run, graph, side = training_step(model), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            run(x)
    torch.cuda.current_stream().wait_stream(side)
    eager = copy.deepcopy(model)
    run_eager, start = training_step(eager), weights_of(model)
    with torch.cuda.graph(graph):
        loss = run(x)
    for _ in range(3):
        x.normal_()
        graph.replay()
        assert error(loss, run_eager(x)) < 1e-4
    assert error(weights_of(model) - start, weights_of(eager) - start) < 0.02


@pytest.mark.heavy
@pytest.mark.cuda
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_reduce_overhead_trains(family):
    from torch._dynamo.utils import counters

    torch.compiler.reset()
    counters.clear()
    model = convert(Blocks(family).cuda())
    eager, start = copy.deepcopy(model), weights_of(model)
    run = training_step(model, torch.compile(model, fullgraph=True, mode="reduce-overhead"))
    run_eager = training_step(eager)
    for _ in range(5):
        torch.compiler.cudagraph_mark_step_begin()
        x = torch.randn(2, 40, WIDTH, device="cuda")
        assert error(run(x), run_eager(x)) < 1e-3
    assert error(weights_of(model) - start, weights_of(eager) - start) < 0.1
    assert not counters["inductor"]["cudagraph_skips"]
