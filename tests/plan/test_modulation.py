"""Modulated norms, gated residuals and head norms without tables, against plain torch in float64."""

import pytest
import torch
from block_graphs import EXACT, Builder, run_plainly
from common import RECIPES, assert_same_bits, relative_error

from transformer_engine_torch._plan import nodes
from transformer_engine_torch._plan.plan import build
from transformer_engine_torch._plan.recompute import Memo, RecomputingPlan

# The shapes of the tokens, and of what modulates them.
SHAPES = {
    "channel": ((2, 70, 64), (64,)),
    "sample": ((3, 131, 272), (3, 1, 272)),
    "short samples": ((37, 3, 64), (37, 1, 64)),
    "frame": ((2, 3, 16, 64), (2, 3, 1, 64)),
    "token": ((2, 67, 272), (2, 67, 272)),
    "unaligned": ((3, 5, 43), (3, 1, 43)),
    "unaligned token": ((3, 5, 43), (3, 5, 43)),
    "wide": ((2, 3, 8200), (2, 1, 8200)),
}
TYPES = [(torch.float32,) * 2, (torch.bfloat16,) * 2, (torch.bfloat16, torch.float32), (torch.float16,) * 2]


def modulation(made, shape, dtype):
    """One of several chunks, as a diffusion block has them."""
    chunks = torch.randn(*shape[:-1], 3 * shape[-1], device=made.device).to(dtype) / 2
    return made.add(chunks.chunk(3, -1)[1].requires_grad_())


def results(function, tensors):
    outputs, leaves = function(*tensors), [tensor for tensor in tensors if tensor.requires_grad]
    generator = torch.Generator().manual_seed(0)
    dys = [torch.randn(y.shape, generator=generator).bfloat16().to(y) for y in outputs]
    return [*outputs, *torch.autograd.grad(outputs, leaves, dys)]


def assert_matches(graph, tensors, tolerance):
    ours, plain = results(build(graph, tensors), tensors), results(lambda *x: run_plainly(graph, x), tensors)
    for own, expected in zip(ours, plain, strict=True):
        assert own.shape == expected.shape
        assert relative_error(own, expected.double()) < tolerance


def tolerance_of(dtype):
    return 1e-4 if dtype == torch.float32 else 1e-2


def sublayer(made, shapes, small_dtype, recipe):
    """x + gate * mlp(norm(x) * (1 + scale) + shift)"""
    x, width = made.random(*shapes[0]), shapes[0][-1]
    scale, shift, gate = (modulation(made, shapes[1], small_dtype) for _ in range(3))
    norm = nodes.Norm("layer", 1e-6, scale, shift, 1.0, is_modulated=True)
    up, down, precision = made.dense(width, 32), made.dense(32, width), nodes.Precision(recipe._casts)
    mlp = nodes.Mlp(x, (up,), "silu", False, down, 100, precision, norm)
    return nodes.Graph((mlp, nodes.GatedResidual(100, x, made.dtype, 101, gate)), (101,)), made.tensors


@pytest.mark.parametrize(("dtype", "small_dtype"), TYPES)
@pytest.mark.parametrize("name", SHAPES)
def test_a_modulated_norm_and_a_gate_alone(device, name, dtype, small_dtype):
    made, (shape, small) = Builder(device, dtype), SHAPES[name]
    x, residual = made.random(*shape), made.random(*shape)
    scale, shift, gate = (modulation(made, small, small_dtype) for _ in range(3))
    norm = nodes.Norm("rms" if name == "frame" else "layer", 1e-6, scale, shift, 1.0, is_modulated=True)
    steps = nodes.Normalize(x, norm, dtype, 100), nodes.GatedResidual(x, residual, dtype, 101, gate, 0.5)
    assert_matches(nodes.Graph(steps, (100, 101)), made.tensors, tolerance_of(dtype))


@pytest.mark.parametrize("recipe", ["exact", "token", "current", "block"])
@pytest.mark.parametrize("name", SHAPES)
def test_a_modulated_norm_is_cast_as_its_stored_result_is(device, name, recipe):
    made, (shape, small) = Builder(device, torch.bfloat16), SHAPES[name]
    x, layer = made.random(*shape), made.dense(shape[-1], 32)
    scale, shift = (modulation(made, small, torch.float32) for _ in range(2))
    norm = nodes.Norm("layer", 1e-6, scale, shift, 1.0, is_modulated=True)
    step = nodes.Projections(x, (layer,), (100,), nodes.Precision(RECIPES.get(recipe, EXACT)._casts), norm)
    apart = nodes.Normalize(x, norm, torch.bfloat16, 101), step._replace(x=101, norm=None)
    graphs = nodes.Graph((step,), (100,)), nodes.Graph(apart, (100,))
    fused, stored = (results(build(graph, made.tensors), made.tensors) for graph in graphs)
    assert max(relative_error(a, b.double()) for a, b in zip(fused, stored, strict=True)) < 1e-2
    assert_matches(graphs[0], made.tensors, 1e-2 if recipe == "exact" else 0.15)


@pytest.mark.parametrize("name", ["sample", "token"])
def test_a_replay_gives_the_same_bits(device, name):
    graph, tensors = sublayer(Builder(device, torch.bfloat16), SHAPES[name], torch.float32, RECIPES["token"])
    graph = graph._replace(nodes=(graph.nodes[0], graph.nodes[1]._replace(dropout=0.25)))
    found = []
    for plan in build(graph, tensors), lambda *x: RecomputingPlan(graph, x).run(Memo(), x):
        torch.manual_seed(0)
        found.append(results(plan, tensors))
    assert_same_bits(*found)


@pytest.mark.parametrize("tokens", [(1, 1), (5, 9), (0, 5), (3, 0)])
def test_a_plan_takes_other_samples_and_tokens(device, tokens):
    plan = build(*sublayer(Builder(device), SHAPES["short samples"], torch.float32, EXACT))
    graph, tensors = sublayer(Builder(device), ((*tokens, 64), (tokens[0], 1, 64)), torch.float32, EXACT)
    plain = results(lambda *inputs: run_plainly(graph, inputs), tensors)
    for own, expected in zip(results(plan, tensors), plain, strict=True):
        torch.testing.assert_close(own, expected.to(own.dtype), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("width", [272, 43])
def test_dropout_keeps_its_share_and_backward_drops_the_same(device, width):
    made = Builder(device)
    x, residual, gate = made.random(4, 50, width), made.random(4, 50, width), made.random(width)
    graph = nodes.Graph((nodes.GatedResidual(x, residual, torch.float32, 100, gate, dropout=0.25),), (100,))
    (y,), (x, residual, gate) = build(graph, made.tensors)(*made.tensors), made.tensors
    dx, d_gate = torch.autograd.grad(y.sum(), (x, gate))
    kept = (dx != 0) / 0.75
    assert abs(kept.mean() - 1) < 0.03
    expected = residual + x * kept * gate, kept * gate, (x * kept).sum((0, 1))
    torch.testing.assert_close((y, dx, d_gate), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("has_tables", [False, True])
@pytest.mark.parametrize(("dtype", "small_dtype"), TYPES)
def test_head_norms_with_tables_of_another_type_or_none(device, dtype, small_dtype, has_tables):
    made = Builder(device, dtype)
    q, k = made.random(2, 33, 5 * 32), made.random(2, 33, 2 * 32)
    made.dtype = small_dtype
    tables = [made.random(1, 33, 32, trains=False) if has_tables else None for _ in range(2)]
    heads = nodes.Heads(q, 100, made.norm(32)), nodes.Heads(k, 101, made.norm(32))
    graph = nodes.Graph((nodes.Rotary(heads, *tables, head_dim=32),), (100, 101))
    assert_matches(graph, made.tensors, tolerance_of(dtype))


@pytest.mark.parametrize("shape", [(1, 5, 16), (3, 1, 16), (2, 1, 1), (2, 2, 5, 16)])
def test_a_gate_that_runs_of_tokens_cannot_share_is_refused(shape):
    tensors = torch.ones(2, 5, 16), torch.ones(2, 5, 16), torch.ones(shape)
    with pytest.raises(ValueError, match="gate has shape"):
        build(nodes.Graph((nodes.GatedResidual(0, 1, torch.float32, 3, 2),), (3,)), tensors)
