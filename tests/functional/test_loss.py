"""`linear_cross_entropy` against float64 on the same logits."""

import random

import pytest
import torch
from common import (
    EXACT,
    FLOATS,
    RECIPES,
    STATELESS,
    assert_same_bits,
    captured,
    forced_engine,
    layouts,
    no_host_sync,
    on_hopper,
    paths_taken,
    relative_error,
    step,
)
from reference import PAIRS, ROLES, rounded
from torch.nn import functional
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import transformer_engine_torch as te
from transformer_engine_torch._functional import loss as implementation

REDUCTIONS = ["mean", "sum", "none"]
FP8_NOISE = 0.08
LARGE = 151_937


@pytest.fixture
def small_chunks(monkeypatch):
    """Of 128 tokens."""
    monkeypatch.setattr(implementation, "LOGIT_BYTES", {"cpu": 1, "cuda": 1})


@pytest.fixture(params=["deferred", "summed"])
def either_wgrad(request, monkeypatch):
    """The weight's gradient as one GEMM in backward, or as a sum over the chunks in forward."""
    if request.param == "summed":
        monkeypatch.setattr(implementation, "DEFERRED_BYTES", {"cpu": 0, "cuda": 0})


def problem(tokens, width, words, device, dtype=torch.float32, spread=2.0):
    """The leaves x, weight and bias, and a target of which a tenth is ignored.

    A 16-bit bias is zero, since some of cuBLASLt's kernels seem to round the product before adding one.
    """
    x, weight = torch.randn(tokens, width), torch.randn(words, width) * spread / max(width, 1) ** 0.5
    target = torch.randint(max(words, 1), (tokens,))
    target[3::10] = -100
    bias = torch.randn(words) * (dtype == torch.float32)
    return [each.to(device, dtype).requires_grad_() for each in (x, weight, bias)], target.to(device)


def exact_loss(leaves, target, logits=None, softcap=None, **options):
    """Its logits have the values of `logits`, if those are given."""
    z = functional.linear(*leaves)
    z = z if logits is None else logits.detach().double() + (z - z.detach()).nan_to_num()
    z = z if softcap is None else softcap * torch.tanh(z / softcap)
    return functional.cross_entropy(z, target, **options)


def results(leaves, target, upstream=None, **options):
    """The loss and each gradient: ours, and in float64 from logits rounded as ours are."""
    x, weight, bias = (*leaves, None)[:3]
    shape = target.shape if options.get("reduction") == "none" else ()
    upstream = torch.randn(shape).to(x.device) if upstream is None else upstream
    ours = step(lambda: te.linear_cross_entropy(x, weight, target, bias, **options), leaves, upstream)
    wide = [each.detach().double().requires_grad_() for each in leaves]
    logits, recipe = functional.linear(*wide).to(x.dtype), options.pop("recipe", None)
    if options.pop("fp8_logits", False):
        fx, fw = PAIRS[next(name for name in RECIPES if RECIPES[name] == recipe)][0]
        logits = functional.linear(rounded(x, fx), rounded(weight, fw), *wide[2:]).to(x.dtype)
    return ours, step(lambda: exact_loss(wide, target.long(), logits, **options), wide, upstream.double())


def assert_near(ours, exact, loss=1e-5, gradients=1e-5):
    assert ours[0].dtype == torch.float32
    for index, (actual, expected) in enumerate(zip(ours, exact, strict=True)):
        assert actual.shape == expected.shape
        assert relative_error(actual, expected) <= (gradients if index else loss), index


def row_errors(actual, expected):
    return (actual.double() - expected).norm(dim=1) / expected.norm(dim=1)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("smoothing", [0.0, 0.1, 1.0])
@pytest.mark.parametrize("softcap", [None, 3.0])
def test_without_fp8_it_is_cross_entropy(device, reduction, smoothing, softcap, small_chunks):
    options = {"reduction": reduction, "label_smoothing": smoothing, "softcap": softcap, "recipe": EXACT}
    assert_near(*results(*problem(300, 40, 1001, device), **options))


@pytest.mark.parametrize("recipe", STATELESS)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("tokens", [100, 300], ids=["one chunk", "three"])
def test_the_loss_is_exact_and_the_gradients_are_fp8(engine_device, recipe, dtype, tokens, small_chunks):
    leaves, target = problem(tokens, 144, 777, engine_device, dtype)
    ours, exact = results(leaves, target, torch.tensor(64.0, device=engine_device), recipe=RECIPES[recipe])
    assert [each.dtype for each in ours[1:]] == [dtype] * 3
    assert_near(ours, exact, 2e-5, FP8_NOISE)
    assert min(relative_error(ours[i], exact[i]) for i in (1, 2)) > 0.015
    assert relative_error(ours[3], exact[3]) < 1e-5 + torch.finfo(dtype).eps


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("words", [5, 512, 517])
def test_a_16_bit_bias(engine_device, dtype, words):
    leaves, target = problem(100, 48, words, engine_device, dtype)
    leaves[2].data.normal_(std=2)
    assert_near(*results(leaves, words - 1 - target % 5, recipe=EXACT), 2e-3, 0.03)


def test_the_products_are_those_of_the_quantized_operands(device, either_wgrad):
    """Each token's row has its own scale in dx. Only a value on the edge of two codes may differ."""
    leaves, target = problem(200, 144, 777, device)
    target = target.clamp(min=0)
    x, weight, bias = (each.detach().double() for each in leaves)
    dz = functional.linear(x, weight, bias).softmax(-1) - functional.one_hot(target, 777)
    fx, fw, fdy = ROLES["current"]
    dx = rounded(dz, (fdy[0], (1, None), fdy[2])) @ rounded((weight - weight.mean(0)).T, fw).T
    dw = rounded(dz.T, fdy) @ rounded(x.T, fx).T
    ours = step(
        lambda: te.linear_cross_entropy(*leaves[:2], target, leaves[2], reduction="sum"), leaves, None
    )
    assert max(relative_error(ours[1], dx), relative_error(ours[2], dw)) < 3e-3


@pytest.mark.parametrize("recipe", STATELESS)
@pytest.mark.parametrize("words", [1024, 777])
def test_fp8_logits(device, recipe, words):
    leaves, target = problem(100, 144, words, device)
    ours, exact = results(leaves, target, recipe=RECIPES[recipe], fp8_logits=True, reduction="none")
    assert_near(ours, exact, 2e-3, FP8_NOISE)
    assert relative_error(ours[0], exact_loss(leaves, target, reduction="none").double()) > 4e-3


@pytest.mark.parametrize("seed", range(24))
def test_any_shape_and_options(device, seed, small_chunks):
    rng = random.Random(seed)
    sizes = rng.choice([5, 127, 129, 400]), rng.choice([7, 16, 130]), rng.choice([9, 128, 1000, 50_257])
    leaves, target = problem(*sizes, device, rng.choice(FLOATS))
    options = {
        "reduction": rng.choice(REDUCTIONS),
        "label_smoothing": rng.choice([0.0, 0.2]),
        "softcap": rng.choice([None, 10.0]),
        "recipe": rng.choice([None, None, EXACT, *(RECIPES[name] for name in STATELESS)]),
        "ignore_index": (ignored := rng.choice([-100, 2, 2**31 - 1])),
    }
    target = target.where(target >= 0, ignored).to(rng.choice([torch.int32, torch.int64]))
    ours, exact = results(leaves[: rng.choice([2, 3])], target, **options)
    assert_near(ours, exact, 1e-3, 0.01 if options["recipe"] is EXACT else 1.5 * FP8_NOISE)


def recipe_with_gradients_in(gradients):
    others = te.Format(block=gradients.block, scale=gradients.scale)
    return te.FormatRecipe((others, others), (gradients, others), (gradients, others))


SCALE_KINDS = {name: RECIPES[name] for name in STATELESS} | {
    "pow2 1x32": recipe_with_gradients_in(te.Format(block=(1, 32), scale="pow2")),
    "fp32 1x32": recipe_with_gradients_in(te.Format(block=(1, 32))),
    "e8m0 128x128": recipe_with_gradients_in(te.Format(block=(128, 128), scale="e8m0")),
    "pow2 E5M2": recipe_with_gradients_in(te.Format(torch.float8_e5m2, scale="pow2")),
    "e8m0 E5M2": recipe_with_gradients_in(te.Format(torch.float8_e5m2, scale="e8m0")),
}


@pytest.mark.parametrize("recipe", SCALE_KINDS)
@pytest.mark.parametrize("tokens", [240, 243])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_the_targets_entries_do_not_all_round_one_way(engine_device, recipe, tokens, reduction):
    """Each is about -1 / tokens, which a power-of-two scale would round 6% up, or 5% down."""
    leaves, _ = problem(tokens, 128, 4096, engine_device, spread=1.0)
    target = torch.randint(4096, (tokens,), device=engine_device)
    upstream = torch.tensor([1 / tokens] * tokens if reduction == "none" else 1.0, device=engine_device)
    ours, exact = results(leaves[:2], target, upstream, recipe=SCALE_KINDS[recipe], reduction=reduction)
    for actual, expected in zip(ours[1:], exact[1:], strict=True):
        assert (actual * expected).sum().item() == pytest.approx(expected.square().sum().item(), rel=0.005)


@pytest.mark.parametrize("smoothing", [0.0, 0.1, 0.3])
@pytest.mark.parametrize("tokens", [300, 305])
def test_chunks_that_share_a_scale_do_not_round_them_one_way_either(
    engine_device, smoothing, tokens, small_chunks
):
    leaves, _ = problem(tokens, 128, 4096, engine_device, spread=1.0)
    target = torch.randint(4096, (tokens,), device=engine_device)
    ours, exact = results(leaves[:2], target, label_smoothing=smoothing)
    assert (ours[2] * exact[2]).sum().item() == pytest.approx(exact[2].square().sum().item(), rel=0.005)


@pytest.mark.parametrize("kinds", ["ich", "hci", "cih", "hii"])
def test_chunks_of_ignored_confident_and_hard_tokens(device, kinds, small_chunks, either_wgrad):
    """Each token is the only one with its target, so that row of dw shows its own gradient."""
    (x, weight, _), _ = problem(384, 256, 2000, device, spread=1.0)
    kind, target = torch.tensor([ord(each) for each in kinds]).repeat_interleave(128), torch.arange(384)
    rows = weight.data[:384]
    x.data = torch.where(
        (kind == ord("c")).to(device)[:, None], 20 * rows / rows.square().sum(1, True), x.data
    )
    ours, exact = results([x, weight], target.where(kind != ord("i"), -100).to(device))
    assert_near(ours, exact, 1e-5, FP8_NOISE)
    assert row_errors(ours[2], exact[2]).max() < 2 * FP8_NOISE


def test_confident_chunks_alone_keep_the_weights_gradient(device, small_chunks, either_wgrad):
    (x, weight, _), _ = problem(300, 256, 2000, device, spread=1.0)
    rows = weight.data[:300]
    x.data = 21 * rows / rows.square().sum(1, keepdim=True)
    ours, exact = results([x, weight], torch.arange(300, device=device))
    assert exact[0] < 1e-5
    assert relative_error(ours[2], exact[2]) < FP8_NOISE


@pytest.mark.parametrize("tokens", [100, 300])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_a_batch_without_labels_has_gradients_of_zero(device, tokens, reduction, small_chunks, either_wgrad):
    """A trainer divides its loss by a count of zero."""
    leaves, target = problem(tokens, 16, 30, device)
    loss = te.linear_cross_entropy(*leaves[:2], target.fill_(-100), leaves[2], reduction=reduction)
    assert not any(each.any() for each in torch.autograd.grad(loss / 0, leaves))


@pytest.mark.parametrize("token", [0, 299])
def test_a_nan_in_any_chunk_reaches_the_weights_gradient(device, token, small_chunks, either_wgrad):
    (x, weight, bias), target = problem(300, 16, 30, device)
    x.data[token] = 1e38  # It is finite, but its logits are not.
    loss = te.linear_cross_entropy(x, weight * 1e3, target.clamp(min=0), bias)
    assert torch.autograd.grad(loss, weight)[0].isnan().all()


def test_a_deferred_gradient_saves_a_byte_for_each_logit_and_input(device):
    (x, weight, _), target = problem(32, 256, 1000, device)
    loss = te.linear_cross_entropy(x.detach(), weight, target)
    assert (
        sum(each.nbytes for each in loss.grad_fn.saved_tensors if each is not None) == 32 * (1000 + 256) + 8
    )


@pytest.mark.parametrize("recipe", STATELESS)
def test_rare_words_keep_their_gradients(device, recipe):
    """No token is one of them, and their probabilities are some 1e-8."""
    leaves, target = problem(96, 32, LARGE, device, spread=1.0)
    leaves[2].data[1000:] = 0
    leaves[2].data[-5000:] = -6
    ours, exact = results(leaves, target.where(target < 0, target % 1000), recipe=RECIPES[recipe])
    errors = row_errors(ours[2][1000:], exact[2][1000:])
    assert errors.mean() < FP8_NOISE
    assert errors[-5000:].mean() < FP8_NOISE
    assert errors.max() < 0.3


@pytest.mark.parametrize("recipe", STATELESS)
def test_small_probabilities_add_up_beside_the_target(device, recipe):
    """They alone reach the first column of dx."""
    leaves, _ = problem(16, 32, LARGE, device, spread=1.0)
    sides = torch.randint(2, (LARGE,), device=device) * 2.0 - 1
    sides[:16] = leaves[0].data[:, 0] = 0
    leaves[1].data[:, 0], leaves[2].data = sides, 2 * sides
    ours, exact = results(leaves, torch.arange(16, device=device), recipe=RECIPES[recipe])
    assert relative_error(ours[1][:, 0], exact[1][:, 0]) < 0.04


@pytest.mark.parametrize("recipe", STATELESS)
@pytest.mark.parametrize("options", [{}, {"softcap": 4.0}, {"softcap": 4.0, "label_smoothing": 0.3}], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_what_all_words_have_in_common_adds_no_noise(device, recipe, options, dtype):
    """Pretrained heads have such a part. Times the rounding errors of a token's row, it would swamp dx."""
    leaves, target = problem(100, 48, 3000, device, dtype, spread=4)
    leaves[0].data[:, 0], leaves[1].data[:, 0] = 0, 64
    ours, exact = results(leaves, target, recipe=RECIPES[recipe], **options)
    assert relative_error(ours[1][:, 1:], exact[1][:, 1:]) < FP8_NOISE
    assert (ours[1][:, 0] - exact[1][:, 0]).norm() < 0.005 * exact[1].norm()


@pytest.mark.parametrize("recipe", STATELESS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_confident_tokens_keep_their_losses_and_gradients(device, recipe, dtype):
    """Beside tokens that are not, and down to a loss of 1e-10."""
    leaves, _ = problem(32, 256, LARGE, device, dtype, spread=1.0)
    target = torch.arange(32, device=device) * 4001
    rows = leaves[1].data[target]
    leaves[0].data = rows / rows.square().sum(1, keepdim=True) * torch.linspace(2, 38, 32).to(rows)[:, None]
    ours, exact = results(leaves[:2], target, reduction="none", recipe=RECIPES[recipe])
    assert exact[0].min() < 1e-9 < 1 < exact[0].max()
    # Even in float64, `cross_entropy` rounds off a thousandth of such a loss as it adds to the target's 1.
    logits = (leaves[0].detach().double() @ leaves[1].detach().double().T).to(dtype).double()
    margins = (logits - logits.gather(1, target[:, None])).scatter(1, target[:, None], -torch.inf)
    losses = margins.exp().sum(1).log1p()
    assert (ours[0] / losses - 1).abs().max() < (1e-3 if dtype == torch.float32 else 0.02)
    assert row_errors(ours[1], exact[1]).max() < 1.5 * FP8_NOISE
    assert row_errors(ours[2][target], exact[2][target])[exact[0] > 1e-7].max() < 0.16


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("wanted", [(0,), (1,), (2,), (0, 2), (1, 2)], ids=str)
@pytest.mark.parametrize("recipe", ["current", "block"])
def test_frozen_operands(device, reduction, wanted, recipe, small_chunks):
    leaves, target = problem(200, 48, 300, device)
    everything, exact = results(
        leaves, target, torch.ones(200 if reduction == "none" else (), device=device), reduction=reduction
    )
    x, weight, bias = (each if i in wanted else each.detach() for i, each in enumerate(leaves))
    loss = te.linear_cross_entropy(x, weight, target, bias, reduction=reduction, recipe=RECIPES[recipe])
    assert_same_bits(loss, everything[0])
    if 1 not in wanted and reduction != "none":
        assert all(each is None or each.shape != weight.shape for each in loss.grad_fn.saved_tensors)
    for i, gradient in zip(wanted, torch.autograd.grad(loss.sum(), [leaves[i] for i in wanted]), strict=True):
        assert relative_error(gradient, exact[1 + i]) < FP8_NOISE


def test_a_frozen_head_never_computes_its_logits_twice():
    (x, weight, _), target = problem(20, 16, 32, "cpu")
    before = te.path_counts()["gemm_cpu"]
    losses = te.linear_cross_entropy(x, weight.detach(), target, reduction="none")
    (dx,) = torch.autograd.grad(losses, x, upstream := torch.randn(20))
    assert te.path_counts()["gemm_cpu"] - before == 2
    assert relative_error(dx, results([x, weight], target, upstream, reduction="none")[1][1]) < FP8_NOISE


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("tokens", [100, 300])
def test_backward_repeats_and_scales(device, reduction, tokens, small_chunks, either_wgrad):
    leaves, target = problem(tokens, 48, 300, device)
    loss = te.linear_cross_entropy(*leaves[:2], target, leaves[2], reduction=reduction).sum()
    first = torch.autograd.grad(loss, leaves, retain_graph=True)
    scaled = torch.autograd.grad(loss * 4, leaves, retain_graph=True)
    last = torch.autograd.grad(loss * -0.5, leaves)
    assert all(
        torch.equal(a * 4, b) and torch.equal(a * -0.5, c)
        for a, b, c in zip(first, scaled, last, strict=True)
    )


def test_what_a_hook_saved_is_left_alone(device):
    (x, weight, _), target = problem(20, 16, 30, device)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append((t, t.clone())) or t, lambda t: t):
        loss = te.linear_cross_entropy(x, weight, target)
    (loss * 3).backward()
    assert kept
    assert all(torch.equal(*pair) for pair in kept)


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_a_loss_scale_reaches_float16_gradients_before_they_underflow(device, reduction):
    leaves, target = problem(64, 32, 5000, device, torch.float16, spread=0.02)
    leaves[0].data *= 1e-3
    upstream = torch.full(target.shape if reduction == "none" else (), 2.0**12, device=device)
    ours, exact = results(leaves[:2], target.where(target < 0, target % 10), upstream, reduction=reduction)
    assert relative_error(ours[2][10:], exact[2][10:]) < 1.5 * FP8_NOISE


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast(device, dtype, small_chunks, either_wgrad):
    leaves, target = problem(300, 48, 500, device)
    with torch.autocast(device, dtype):
        loss = te.linear_cross_entropy(*leaves[:2], target)
        plain = functional.cross_entropy(functional.linear(*leaves[:2]).float(), target)
    assert_near(*(step(each.clone, leaves[:2], None) for each in (loss, plain)), 2e-5, FP8_NOISE)


@pytest.mark.parametrize("recipe", ["current", "block"])
def test_an_ignored_token_has_no_loss_and_no_gradient_whatever_comes_from_upstream(device, recipe):
    (x, weight, _), target = problem(20, 16, 30, device)
    upstream = torch.ones(20, device=device).where(target >= 0, torch.nan)
    for leaves in ([x, weight], [x]):
        head = weight if len(leaves) == 2 else weight.detach()
        losses = te.linear_cross_entropy(x, head, target, reduction="none", recipe=RECIPES[recipe])
        gradients = torch.autograd.grad(losses, leaves, upstream)
        assert not losses[target < 0].any()
        assert not gradients[0][target < 0].any()
        assert all(each.isfinite().all() for each in gradients)


@pytest.mark.parametrize("sizes", [(0, 8, 9), (5, 0, 9), (5, 8, 1), (5, 8, 0), (1, 8, 9)], ids=str)
@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("ignores_all", [False, True])
def test_degenerate_sizes(device, sizes, reduction, ignores_all):
    leaves, target = problem(*sizes, device)
    target = target.fill_(-100) if ignores_all or not sizes[2] else target
    for actual, expected in zip(*results(leaves, target, reduction=reduction), strict=True):
        torch.testing.assert_close(
            actual.double(),
            expected,
            rtol=0.2,
            atol=0.15 * max(expected.abs().nan_to_num().flatten().tolist(), default=0) + 1e-6,
            equal_nan=True,
        )


@pytest.mark.parametrize("recipe", ["current", "block"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("word", [0, 17], ids=["the target", "another"])
def test_a_logit_that_overflows_reaches_the_loss_and_each_gradient(device, recipe, value, word):
    leaves, target = problem(4, 16, 30, device)
    leaves[2].data[word] = value
    ours = results(leaves, target.zero_(), recipe=RECIPES[recipe])[0]
    assert not any(each.isfinite().all() for each in ours)


@pytest.mark.parametrize("mask", [-torch.inf, torch.finfo(torch.float32).min, -1e9])
def test_masked_words_and_large_logits(device, mask):
    leaves, target = problem(20, 16, 5000, device, spread=100)
    leaves[2].data[:4096] = mask
    assert_near(*results(leaves, 4096 + target % 900, recipe=EXACT), 1e-5, 1e-3)


def test_leading_axes_and_any_layout(device):
    (x, weight, bias), target = problem(24, 32, 50, device, torch.bfloat16)
    x, target = x.detach().view(4, 6, 32), target.view(4, 6)

    def run(x, weight, target):
        leaves = [x.requires_grad_(), weight.requires_grad_()]
        return step(
            lambda: te.linear_cross_entropy(*leaves, target, bias, reduction="none"), leaves, target.float()
        )

    expected = run(x.clone(), weight.detach(), target)
    assert expected[0].shape == (4, 6)
    for operands in zip(layouts(x), layouts(weight.detach()), layouts(target), strict=True):
        assert_near(run(*operands), [each.double() for each in expected], 1e-3, 0.02)
    lone = te.linear_cross_entropy(x[0, 0], weight, target[0, 0], bias, reduction="none")
    torch.testing.assert_close(lone, expected[0][0, 0], rtol=0.02, atol=0)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_checkpointing(device, reentrant, reduction):
    (x, weight, _), target = problem(40, 32, 50, device)

    def function(x):
        return te.linear_cross_entropy(x, weight, target, reduction=reduction).sum()

    expected = step(lambda: function(x), [x, weight], None)
    checkpoint(function, x, use_reentrant=reentrant).backward()
    assert_same_bits((x.grad, weight.grad), expected[1:])


@pytest.mark.heavy
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_compiled_whole_with_a_changing_token_count(device, reduction, small_chunks):
    def function(x, weight, bias, target):
        return te.linear_cross_entropy(x, weight, target, bias, reduction=reduction, softcap=5.0).sum() * 3

    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True)
    for tokens in (40, 50, 300):
        leaves, target = problem(tokens, 32, 50, device)
        ours, eager = (step(lambda f=f: f(*leaves, target), leaves, None) for f in (compiled, function))  # noqa: B023
        assert_same_bits(ours[1:], eager[1:])


def test_a_range_of_token_counts_past_one_chunk_compiles():
    (x, weight, _), target = problem(40, 16, 100, "cpu")
    for each in x, target:
        torch._dynamo.mark_dynamic(each, 0, min=2, max=4096)
    torch.compiler.reset()
    compiled = torch.compile(te.linear_cross_entropy, fullgraph=True, backend="aot_eager")
    assert_same_bits(compiled(x, weight, target), te.linear_cross_entropy(x, weight, target))


def test_a_weight_that_wraps_others_gets_a_gradient_of_its_kind():
    (x, weight, _), target = problem(20, 16, 30, "cpu")
    halves = [weight, (2 * weight).detach().requires_grad_()]
    wrapper = TwoTensor(*(each.detach() for each in halves)).requires_grad_()
    ours, *expected = (
        torch.autograd.grad(te.linear_cross_entropy(x.detach(), each, target), each)[0]
        for each in (wrapper, *halves)
    )
    assert_same_bits([ours.a, ours.b], expected)


BAD_CALLS = [
    ({"target": torch.zeros(5, dtype=torch.int64)}, ValueError, r"target has shape \[5\].*\[4\]"),
    ({"target": torch.zeros(4)}, TypeError, "dtype of target is torch.float32"),
    ({"target": [0, 1, 2, 3]}, TypeError, "target is a list"),
    ({"target": torch.tensor([0, 9, 1, 1])}, ValueError, r"target is 9 at token 1.*\[0, 9\)"),
    ({"target": torch.tensor([0, 1, -1, 1])}, ValueError, "target is -1 at token 2"),
    ({"target": torch.zeros(4, dtype=torch.int64, device="meta")}, ValueError, "target is on meta"),
    ({"weight": torch.zeros(9, 7)}, ValueError, "their last axes must be equal"),
    ({"weight": torch.zeros(9, 8).bfloat16()}, TypeError, "outside autocast they must match"),
    ({"bias": torch.zeros(8)}, ValueError, "bias has shape"),
    ({"reduction": "batchmean"}, ValueError, "reduction is 'batchmean'"),
    ({"label_smoothing": 1.5}, ValueError, "label_smoothing is 1.5"),
    ({"label_smoothing": None}, TypeError, "label_smoothing is None"),
    ({"softcap": 0}, ValueError, "softcap is 0"),
    ({"softcap": torch.inf}, ValueError, "softcap is inf"),
    ({"ignore_index": 0.5}, TypeError, "ignore_index is 0.5"),
    ({"fp8_logits": "yes"}, TypeError, "fp8_logits is 'yes'"),
    ({"recipe": te.DelayedScaling()}, ValueError, "te.linear_cross_entropy needs another recipe"),
]


@pytest.mark.parametrize(("changes", "error", "message"), BAD_CALLS)
def test_bad_input_is_named(changes, error, message):
    good = {"x": torch.zeros(4, 8), "weight": torch.zeros(9, 8), "target": torch.zeros(4, dtype=torch.int64)}
    with pytest.raises(error, match=message):
        te.linear_cross_entropy(**(good | changes))


@pytest.mark.cuda
@pytest.mark.parametrize("bad", [30, -1, 2**40])
def test_a_bad_target_on_the_gpu_makes_only_its_loss_nan(bad):
    (x, weight, _), target = problem(8, 16, 30, "cuda")
    target[5] = bad
    losses = te.linear_cross_entropy(x, weight.detach(), target, reduction="none")
    assert losses.isnan().tolist() == [i == 5 for i in range(8)]
    assert torch.autograd.grad(losses.sum(), x)[0].isnan().any(1).tolist() == losses.isnan().tolist()


@pytest.mark.cuda
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_it_never_waits_and_replays_in_a_cuda_graph(reduction, small_chunks, either_wgrad):
    leaves, target = problem(300, 64, 70_000, "cuda", torch.bfloat16)

    def run():
        return step(
            lambda: te.linear_cross_entropy(*leaves[:2], target, leaves[2], reduction=reduction).sum(),
            leaves,
            None,
        )

    graph, replayed = captured(run)
    target.copy_(target.flip(0))
    graph.replay()
    with no_host_sync():
        expected = run()
    assert_same_bits(replayed, expected)


@pytest.mark.cuda
@pytest.mark.skipif(not on_hopper(), reason="other cards have other engines")
@pytest.mark.parametrize("recipe", ["current", "row", "block"])
def test_an_odd_vocabulary_stays_on_the_fast_engines(recipe):
    leaves, target = problem(500, 768, 50_257, "cuda", torch.bfloat16)
    with paths_taken() as taken:
        ours, exact = results(leaves, target, recipe=RECIPES[recipe])
    assert not taken & {"gemm_portable", "gemm_float32", "quantize_general"}
    assert_near(ours, exact, 1e-4, FP8_NOISE)


@pytest.mark.cuda
def test_past_its_limit_scratch_does_not_grow_with_the_tokens(small_chunks, monkeypatch):
    monkeypatch.setattr(implementation, "DEFERRED_BYTES", {"cuda": 500 * 40_000})

    def scratch(tokens):
        (x, weight, _), target = problem(tokens, 64, 40_000, "cuda", torch.bfloat16)
        torch.cuda.reset_peak_memory_stats()
        te.linear_cross_entropy(x, weight, target).backward()
        return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()

    assert scratch(5120) < scratch(512) + 2**21


@pytest.mark.cuda
@pytest.mark.heavy
@pytest.mark.parametrize("engine", ["auto", "dequantized"])
def test_the_largest_deferred_gradient_is_right_in_bounded_scratch(engine):
    """Padding takes it past 2^31 bytes."""
    (x, weight, _), target = problem(2**31 // LARGE, 32, LARGE, "cuda", torch.bfloat16)

    def gradient(x, target):
        return torch.autograd.grad(te.linear_cross_entropy(x, weight, target, reduction="sum"), weight)[0]

    expected = sum(gradient(*part).double() for part in zip(x.split(2048), target.split(2048), strict=True))
    torch.cuda.reset_peak_memory_stats()
    with forced_engine(engine):
        dw = gradient(x, target)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 3.1 * 2**30
    assert max(map(relative_error, dw.chunk(8), expected.chunk(8))) < FP8_NOISE
