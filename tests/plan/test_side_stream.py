"""Blocks that are large enough for a second stream. tests/c/test_plan.c checks the order of their work."""

import threading
from functools import partial

import block_graphs
import pytest
import torch
from block_graphs import EXACT, block, hidden_only, recomputing, run_plainly
from common import RECIPES, assert_near, assert_same_bits, captured

from transformer_engine_torch._plan.plan import build

pytestmark = pytest.mark.cuda

TOKENS = (41, 51)  # Attention over such short rows has a fixed order.
BLOCKS = {
    "trained": {"head_norms": True, "bias": True},
    "lora": {"lora": True, "frozen": True},
    "both": {"lora": True, "transposed": True},
}


@pytest.fixture(autouse=True)
def _large_blocks(monkeypatch):
    for name, size in {"WIDTH": 1536, "INNER": 1664, "HEAD_DIM": 64, "HEADS": 24}.items():
        monkeypatch.setattr(block_graphs, name, size)


def stepper(function, tensors):
    leaves = [tensor for tensor in tensors if tensor.requires_grad]

    def step():
        y = function(*tensors)[0]
        return y.detach(), *torch.autograd.grad(y, leaves, y.detach().cos())

    return step


def large_step(name, recipe="token"):
    graph, tensors = hidden_only(*block("cuda", RECIPES[recipe], TOKENS, torch.bfloat16, **BLOCKS[name]))
    return stepper(build(graph, tensors), tensors), graph, tensors


def test_it_is_the_plain_block():
    graph, tensors = block("cuda", EXACT, TOKENS, **BLOCKS["trained"])
    ours, plain = build(graph, tensors), lambda *inputs: run_plainly(graph, inputs)
    assert_near(stepper(ours, tensors)(), stepper(plain, tensors)(), 1e-3)


@pytest.mark.parametrize("recipe", ["token", "block"])
@pytest.mark.parametrize("name", BLOCKS)
def test_its_bits_do_not_depend_on_timing(name, recipe):
    step, graph, tensors = large_step(name, recipe)
    step()
    tensors[0].data.mul_(3)  # What that run left in memory is now wrong.
    torch.cuda._sleep(40_000_000)
    queued = step()
    recomputed = stepper(recomputing(graph, tensors), tensors)()
    assert_same_bits([queued, recomputed], [step()] * 2)


@pytest.mark.parametrize("name", BLOCKS)
def test_both_streams_are_captured_in_a_cuda_graph(name):
    step, _, tensors = large_step(name)
    graph, replayed = captured(step)
    tensors[0].data.mul_(3)
    graph.replay()
    assert_same_bits(replayed, step())


def test_threads_may_share_a_stream_or_have_their_own():
    step, results = large_step("lora")[0], []
    expected = step()
    torch.cuda.synchronize()

    def work(stream):
        with torch.cuda.stream(stream), torch.autograd.set_multithreading_enabled(False):
            results.extend([step() for _ in range(3)])

    streams = [torch.cuda.Stream()] + [torch.cuda.current_stream()] * 2
    threads = [threading.Thread(target=partial(work, stream)) for stream in streams]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    torch.cuda.synchronize()
    assert_same_bits(results, [expected] * 9)


@pytest.mark.heavy
@pytest.mark.parametrize("name", BLOCKS)
def test_only_a_large_step_uses_a_second_stream(name):
    def count_streams(step):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            step()
            torch.cuda.synchronize()
        return len({each.device_resource_id for each in profile.events() if each.device_type.name == "CUDA"})

    graph, tensors = block("cuda", RECIPES["token"], (4, 51), torch.bfloat16, **BLOCKS[name])
    assert count_streams(stepper(build(graph, tensors), tensors)) == 1
    assert count_streams(large_step(name)[0]) == 2
