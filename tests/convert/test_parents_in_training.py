"""A user's own fused block in training: its nodes, recipes, memory, checkpointing and compiling."""

import functools
import gc
import weakref

import pytest
import torch
from common import RECIPES, relative_error, saved_tensors
from own_modules import (
    WIDTH,
    Block,
    Mlp,
    Siblings,
    assert_matches,
    convert,
    layer_nodes,
    pair,
    reasons,
    results,
)
from torch.utils.checkpoint import checkpoint

import transformer_engine_torch as te

pytestmark = pytest.mark.portable


def test_a_block_of_ones_own_is_one_node(device):
    block, original = pair(Block, device)
    assert layer_nodes(block, device) == 1
    assert reasons(block) == [
        "fused: linear with norm",
        "fused: linear with residual",
        *["fused: mlp with norm, residual"] * 2,
    ]
    assert_matches(block, original, device)


def test_dropout_draws_what_it_drew():
    """On the CPU. On a GPU, torch's dropout has a way of its own to draw."""
    block, original = pair(Block)
    x, outputs = torch.randn(2, 6, WIDTH), []
    for each in block, original:
        each.attention.dropout.p = 0.5
        torch.manual_seed(1)
        outputs.append(results(each, x))
    torch.testing.assert_close(*outputs, rtol=1e-3, atol=1e-3)
    assert reasons(block)[1] == "fused: linear with dropout, residual"
    block.eval()(x)
    assert reasons(block)[1] == "fused: linear with residual"


@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
def test_every_recipe_fuses(device, recipe):
    block, original = pair(Block, device, recipe)
    assert layer_nodes(block, device) == 1
    x = torch.randn(2, 40, WIDTH, device=device)
    for _ in range(3):
        pairs = list(zip(results(block, x), results(original, x), strict=True))
    assert all(0 < (actual - expected).norm() < 0.25 * expected.norm() for actual, expected in pairs)


def test_each_fused_product_records_in_the_history_of_its_first_layer():
    mlp = convert(Mlp(), te.DelayedScaling())
    results(mlp, torch.randn(5, WIDTH))
    assert (mlp.gate_proj._amax_history.any(), mlp.up_proj._amax_history.any()) == (True, False)
    assert mlp.down_proj._amax_history.any()


def test_siblings_save_their_input_once(device):
    model = convert(Siblings().to(device), te.Float8CurrentScaling())
    with saved_tensors() as saved:
        model(torch.randn(64, WIDTH, device=device))
    assert sum(each.nbytes for each in saved if each.dtype == torch.uint8) < 1.5 * 64 * WIDTH
    assert reasons(model) == ["fused: multi_linear"] * 3


@pytest.mark.parametrize("frozen", ["attention.qkv", "first", "mlp.0", ""])
def test_frozen_parts(device, frozen):
    block, original = pair(Block, device)
    for each in block, original:
        each.get_submodule(frozen).requires_grad_(False)
    assert_matches(block, original, device)


def test_no_tensor_waits_for_the_garbage_collector():
    block, x = convert(Block()), torch.randn(2, 6, WIDTH, requires_grad=True) * 1
    block(x * 1)  # Capturing leaves cycles.
    gc.disable()
    try:
        block(x)
        x = weakref.ref(x)
        assert x() is None
    finally:
        gc.enable()


class PartlyCheckpointed(Siblings):
    def forward(self, x, reentrant):
        return self.q(x) + checkpoint(self.k, x, use_reentrant=reentrant) * self.v(x)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_around_and_inside_a_parent(device, reentrant):
    x, block = torch.randn(2, 11, WIDTH, device=device), convert(Block().to(device), None)
    checkpointed = results(block, x, lambda x: checkpoint(block, x, use_reentrant=reentrant))
    torch.testing.assert_close(checkpointed, results(block, x))
    outputs = [
        results(each, x, functools.partial(each, reentrant=reentrant))
        for each in pair(PartlyCheckpointed, device)
    ]
    torch.testing.assert_close(*outputs, rtol=1e-3, atol=1e-3)


@pytest.mark.heavy
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("hooked", [False, True])
def test_a_compiled_block_fuses_and_honours_hooks(device, hooked, dynamic):
    torch.compiler.reset()
    block, x = convert(Block().to(device), None), torch.randn(2, 11, WIDTH, device=device)
    if hooked:
        block.mlp[1].register_forward_hook(lambda module, arguments, output: -output)
    compiled = torch.compile(block, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    # With a hook only the compiled block fuses, so the two round a few values to different FP8 neighbours.
    for found, expected in zip(results(block, x, compiled), results(block, x), strict=True):
        assert relative_error(found, expected) < (0.05 if hooked else 1e-3)


@pytest.mark.heavy
@pytest.mark.parametrize("broken", ["first", "attention.qkv", "attention", "mlp.1"])
def test_a_graph_break_inside_a_block(broken):
    torch.compiler.reset()
    block, x = convert(Block(), None), torch.randn(2, 11, WIDTH)
    block.get_submodule(broken).register_forward_hook(torch.compiler.disable(lambda module, args, y: -y))
    compiled = torch.compile(block, backend="aot_eager")
    torch.testing.assert_close(results(block, x, compiled), results(block, x), rtol=1e-3, atol=1e-3)
