"""The fused MLPs against the same work done layer by layer.

The two differ in the last bits of the activation, which now and then moves an element to the next FP8 code.
So they agree to about 1%, where a wrong scale, row or formula costs at least FP8's own 4%.
"""

import weakref

import pytest
import torch
from common import (
    FLOATS,
    RECIPES,
    STATELESS,
    assert_same_bits,
    captured,
    layouts,
    leaf,
    no_host_sync,
    relative_error,
    saved_tensors,
    step,
    uneven,
)
from reference import ACTIVATIONS
from torch.utils.checkpoint import checkpoint

import transformer_engine_torch as te
from transformer_engine_torch._ops import plan

every_recipe = pytest.mark.parametrize("recipe", STATELESS)


def weight(shape, device, dtype):
    return (uneven(shape, device, dtype) * shape[-1] ** -0.5 * 3).requires_grad_()


def assert_tracks(results, expected, tolerance=0.012):
    for result, wanted in zip(results, expected, strict=True):
        assert (result.shape, result.dtype) == (wanted.shape, wanted.dtype)
        assert relative_error(result, wanted.double()) < tolerance


def dense_operands(leading, width, inner, device, dtype=torch.bfloat16):
    weights = [weight(shape, device, dtype) for shape in ((inner, width), (inner, width), (width, inner))]
    return [leaf((*leading, width), device, dtype), *weights], uneven((*leading, width), device, dtype)


def unfused_dense(x, gate_weight, up_weight, down_weight, activation, recipe):
    gate, up = te.linear(x, torch.cat([gate_weight, up_weight]), recipe=recipe).float().chunk(2, -1)
    return te.linear((ACTIVATIONS[activation](gate) * up).to(x.dtype), down_weight, recipe=recipe)


@every_recipe
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_gated_mlp(device, recipe, activation):
    shapes = [((300,), 136, 392), ((2, 3, 17), 50, 77), ((64,), 64, 128), ((0,), 16, 24)]
    for index, shape in enumerate(shapes):
        operands, dy = dense_operands(*shape, device, FLOATS[(index + 1) % 3])
        options = {"activation": activation, "recipe": RECIPES[recipe]}
        results = step(lambda: te.gated_mlp(*operands, **options), operands, dy)  # noqa: B023
        assert_tracks(results, step(lambda: unfused_dense(*operands, **options), operands, dy))  # noqa: B023


def moe_operands(tokens, width, inner, experts, top_k, device, dtype=torch.bfloat16):
    index = torch.rand(tokens, experts).argsort(1)[:, :top_k].to(device)
    probs = (torch.rand(tokens, top_k) + 0.1).to(device).requires_grad_()
    weights = [
        weight(shape, device, dtype) for shape in ((experts, 2 * inner, width), (experts, width, inner))
    ]
    return (
        [leaf((tokens, width), device, dtype), probs, *weights],
        index,
        uneven((tokens, width), device, dtype),
    )


def fused_moe(operands, index, **options):
    return te.moe_mlp(operands[0], index, *operands[1:], **options)


def unfused_moe(operands, index, activation, recipe):
    x, probs, gate_up_weight, down_weight = operands
    y = torch.zeros_like(x, dtype=torch.float32)
    wide = x.float()
    for expert in range(gate_up_weight.shape[0]):
        token, slot = torch.where(index == expert)
        gate, up = (
            te.linear(wide[token].to(x.dtype), gate_up_weight[expert], recipe=recipe).float().chunk(2, 1)
        )
        hidden = ACTIVATIONS[activation](gate) * up * probs[token, slot, None]
        y = y.index_add(0, token, te.linear(hidden.to(x.dtype), down_weight[expert], recipe=recipe).float())
    return y.to(x.dtype)


def check_moe(operands, index, dy, recipe, activation="silu", tolerance=0.012):
    options = {"activation": activation, "recipe": RECIPES[recipe]}
    results = step(lambda: fused_moe(operands, index, **options), operands, dy)
    assert_tracks(results, step(lambda: unfused_moe(operands, index, **options), operands, dy), tolerance)
    return results


@every_recipe
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_moe_mlp(device, recipe, activation):
    for index, shape in enumerate(
        [(300, 136, 256, 4, 2), (90, 50, 200, 8, 3), (1, 64, 72, 16, 4), (0, 16, 8, 2, 1)]
    ):
        dtype = FLOATS[(index + 1) % (2 if activation == "relu2" else 3)]  # Its cubes overflow float16.
        check_moe(*moe_operands(*shape, device, dtype), recipe, activation)


@every_recipe
def test_moe_mlp_with_an_odd_intermediate_size(device, recipe):
    check_moe(*moe_operands(70, 40, 21, 3, 2, device), recipe)


@every_recipe
@pytest.mark.parametrize("inner", [64, 128])
def test_dropped_ids_add_nothing_and_get_no_gradient(device, recipe, inner):
    operands, index, dy = moe_operands(200, 72, inner, 5, 2, device)
    index[index == 3] = 5
    index[::3, 0] = -1
    index[7] = torch.tensor([2**40, -(2**40)])
    y, dx, d_probs, d_gate_up, d_down = check_moe(operands, index, dy, recipe)
    assert not any(
        each.any() for each in (y[7], dx[7], d_probs[(index < 0) | (index > 4)], d_gate_up[3], d_down[3])
    )
    nowhere = torch.full_like(index, 5)
    assert not any(each.any() for each in step(lambda: fused_moe(operands, nowhere), operands, dy))


def both_mlps(device, recipe):
    """For each MLP: a function of its differentiable operands, those operands, and an output gradient."""
    options = {"recipe": RECIPES[recipe]}
    dense, dense_dy = dense_operands((150,), 136, 144, device)
    moe, index, moe_dy = moe_operands(150, 136, 144, 4, 2, device)
    yield (lambda *operands: te.gated_mlp(*operands, **options)), dense, dense_dy
    yield (lambda *operands: fused_moe(operands, index, **options)), moe, moe_dy


def run(function, operands, dy):
    return step(lambda: function(*operands), [each for each in operands if each.requires_grad], dy)


@pytest.mark.parametrize("recipe", ["current", "block"])
def test_freezing_checkpointing_and_layout_change_nothing(device, recipe):
    for function, operands, dy in both_mlps(device, recipe):
        expected = run(function, operands, dy)
        for trained in range(4):
            frozen = [each.detach().requires_grad_(index == trained) for index, each in enumerate(operands)]
            assert_same_bits(run(function, frozen, dy)[1], expected[1 + trained])
        for reentrant in (True, False):
            fresh = [each.detach().requires_grad_() for each in operands]
            checkpoint(function, *fresh, use_reentrant=reentrant).backward(dy)
            assert_same_bits([each.grad for each in fresh], expected[1:])
        for x, dy_view in zip(layouts(operands[0].detach()), layouts(dy), strict=True):
            assert_same_bits(run(function, [x.requires_grad_(), *operands[1:]], dy_view), expected)


def test_autocast_gives_the_plain_operations_dtypes(device):
    for function, operands, dy in both_mlps(device, "current"):
        wide = [each.detach().float().requires_grad_() for each in operands]
        with torch.autocast(device, torch.bfloat16):
            y, *gradients = run(function, wide, dy)
        expected = run(function, operands, dy)
        assert_same_bits(y, expected[0])
        assert_tracks(gradients, [each.float() for each in expected[1:]])


def test_the_activation_is_never_saved_in_high_precision(device):
    operands, _ = dense_operands((512,), 128, 1024, device)
    with saved_tensors() as saved:
        te.gated_mlp(*operands)
    total = sum(t.nbytes for t in saved if not any(t is each for each in operands))
    assert total <= 512 * (128 + 1024 * (2 + 2 + 1)) + 64


def test_the_routers_weights_may_have_16_bits(device):
    operands, index, dy = moe_operands(70, 40, 24, 3, 2, device)
    operands[1] = operands[1].detach().bfloat16().requires_grad_()
    check_moe(operands, index, dy, "block")


def large_mlp(kind, device):
    """Its gate outputs and its saved activation each take some megabytes."""
    if kind == "dense":
        operands, dy = dense_operands((1024,), 32, 1024, device)
        return (lambda: te.gated_mlp(*operands, recipe=RECIPES["block"])), operands, dy
    operands, index, dy = moe_operands(512, 32, 1024, 2, 2, device)
    return (lambda: fused_moe(operands, index)), operands, dy


@pytest.mark.parametrize("kind", ["dense", "experts"])
def test_backward_frees_the_gate_outputs_unless_the_graph_is_retained(device, kind, monkeypatch):
    """Before the native call returns. The C tests show that this happens in time to lower the peak."""
    forward, operands, dy = large_mlp(kind, device)
    y, alive = forward(), []
    large = [weakref.ref(each.untyped_storage()) for each in y.grad_fn.saved_tensors[-2:]]
    operator = plan._native_backward

    def watched(*arguments):
        gradients = operator(*arguments)
        alive.append([each() is not None for each in large])
        return gradients

    monkeypatch.setattr(plan, "_native_backward", watched)
    retained = torch.autograd.grad(y, operands, dy, retain_graph=True)
    assert_same_bits(torch.autograd.grad(y, operands, dy), retained)
    assert alive == [[True, True], [False, False]]


@pytest.mark.parametrize("kind", ["dense", "experts"])
def test_what_a_saving_hook_holds_stays_whole(device, kind):
    forward, operands, dy = large_mlp(kind, device)
    with saved_tensors() as held:
        y = forward()
    copies = [each.clone() for each in held]
    torch.autograd.grad(y, operands, dy)
    assert_same_bits(held, copies)


@pytest.mark.cuda
@pytest.mark.heavy
@every_recipe
def test_a_top_8_step_repeats_without_a_host_sync(recipe):
    operands, index, dy = moe_operands(1024, 256, 128, 32, 8, "cuda")
    with no_host_sync():
        runs = (
            step(lambda: fused_moe(operands, index, recipe=RECIPES[recipe]), operands, dy) for _ in range(100)
        )
        first = next(runs)
        differing = sum((one != other).sum() for each in runs for one, other in zip(each, first, strict=True))
    assert differing == 0


@pytest.mark.cuda
@every_recipe
@pytest.mark.parametrize("dtype", FLOATS[:2])
def test_kernels_queued_back_to_back_wait_for_one_another(recipe, dtype):
    """Behind a busy GPU the whole step is queued, so each chained kernel starts as early as it can."""
    dense, dense_dy = dense_operands((200,), 1024, 256, "cuda", dtype)
    experts, index, dy = moe_operands(200, 1024, 128, 4, 2, "cuda", dtype)

    def both():
        return (
            step(lambda: te.gated_mlp(*dense, recipe=RECIPES[recipe]), dense, dense_dy),
            step(lambda: fused_moe(experts, index, recipe=RECIPES[recipe]), experts, dy),
        )

    both()
    for x in dense[0], experts[0]:
        x.data.neg_()  # What the last run left in memory is now wrong.
    torch.cuda._sleep(40_000_000)
    queued = both()
    assert_same_bits(queued, both())


@pytest.mark.cuda
@every_recipe
def test_one_cuda_graph_replays_with_other_routing(recipe):
    operands, index, dy = moe_operands(256, 256, 128, 4, 2, "cuda")
    options = {"recipe": RECIPES[recipe]}
    graph, results = captured(lambda: step(lambda: fused_moe(operands, index, **options), operands, dy))
    for other in (torch.tensor([0, 4]).expand(256, 2), torch.rand(256, 5).argsort(1)[:, :2]):
        index.copy_(other)
        graph.replay()
        fresh = [each.detach().requires_grad_() for each in operands]
        assert_same_bits(results, run(lambda *given: fused_moe(given, index, **options), fresh, dy))


X, W, INDEX, PROBS = (
    torch.ones(4, 6),
    torch.ones(8, 6),
    torch.zeros(4, 2, dtype=torch.int64),
    torch.ones(4, 2),
)
UP, DOWN = torch.ones(3, 16, 6), torch.ones(3, 6, 8)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: te.gated_mlp(X, W, W, W), ValueError, r"down_weight has shape \[8, 6\]"),
        (lambda: te.gated_mlp(X, W, W[:4], W.T), ValueError, "up_weight"),
        (lambda: te.gated_mlp(X.T, W, W, W.T), ValueError, "gate_weight"),
        (lambda: te.gated_mlp(X, W, W, W.T, activation="tanh"), ValueError, "activation is 'tanh'"),
        (lambda: te.gated_mlp(X, W, W, W.T, recipe=te.DelayedScaling()), ValueError, "DelayedScaling"),
        (lambda: te.moe_mlp(X, INDEX.float(), PROBS, UP, DOWN), TypeError, "top_k_index is torch.float32"),
        (lambda: te.moe_mlp(X, INDEX[:3], PROBS, UP, DOWN), ValueError, r"top_k_index has shape \[3, 2\]"),
        (lambda: te.moe_mlp(X, INDEX, PROBS[:, :1], UP, DOWN), ValueError, "top_k_weights"),
        (lambda: te.moe_mlp(X, INDEX, PROBS, UP[:, :15], DOWN), ValueError, "must be even"),
        (lambda: te.moe_mlp(X, INDEX, PROBS, UP, DOWN.mT), ValueError, r"down_weight.*\[3, 6, 8\]"),
        (
            lambda: te.moe_mlp(X, INDEX, PROBS, UP, DOWN, recipe=te.DelayedScaling()),
            ValueError,
            "DelayedScaling",
        ),
    ],
)
def test_bad_input_is_named(call, error, words):
    with pytest.raises(error, match=words):
        call()
