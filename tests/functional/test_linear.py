import copy
import io
import threading

import pytest
import reference
import torch
from common import (
    FLOATS,
    RECIPES,
    STATELESS,
    assert_product,
    assert_same_bits,
    captured,
    layouts,
    leaf,
    no_host_sync,
    on_hopper,
    paths_taken,
    relative_error,
    saved_tensors,
    step,
    uneven,
)
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import transformer_engine_torch as te

every_recipe = pytest.mark.parametrize("recipe", RECIPES)


def make_layer(k, n, recipe, device, dtype=torch.float32, bias=True):
    layer = te.Linear(k, n, bias, device, dtype, recipe=RECIPES[recipe])
    with torch.no_grad():
        layer.weight.copy_(uneven((n, k), device) / 8)
        if bias:
            layer.bias.copy_(layer.bias.bfloat16())
    return layer


def layer_step(layer, x, dy):
    return step(lambda: layer(x), [x, *layer.parameters()], dy)


def check_layer(layer, x, recipe, dtype=None):
    k, n = layer.in_features, layer.out_features
    dy = uneven((*x.shape[:-1], n), x.device, dtype or x.dtype)
    results = layer_step(layer, x, dy)
    tokens = x.shape[:-1].numel()
    expected = reference.linear(x.reshape(tokens, k), layer.weight, layer.bias, dy.reshape(tokens, n), recipe)
    for result, like, wanted in zip(results, [dy, x, *layer.parameters()], expected, strict=False):
        assert result.dtype == like.dtype
        assert_product(result, wanted.reshape(like.shape))


@every_recipe
@pytest.mark.parametrize(
    ("leading", "k", "n"),
    [
        ((1000,), 712, 896),
        ((15,), 16, 1),
        ((17,), 96, 40),
        ((1,), 2880, 24),
        ((), 40, 24),
        ((2, 3, 5), 136, 130),
        ((256,), 256, 384),
        ((0,), 32, 16),
        ((2, 0), 200, 16),
    ],
    ids=str,
)
def test_output_and_gradients(device, recipe, leading, k, n):
    for dtype in FLOATS:
        check_layer(
            make_layer(k, n, recipe, device, dtype, dtype != torch.float16),
            leaf((*leading, k), device, dtype),
            recipe,
        )


@pytest.mark.heavy
@pytest.mark.parametrize("recipe", ["current", "block"])
def test_a_vocabulary_of_odd_size(device, recipe):
    k = 768 if device == "cuda" else 48
    check_layer(
        make_layer(k, 50257, recipe, device, torch.bfloat16), leaf((17, k), device, torch.bfloat16), recipe
    )


@pytest.mark.parametrize("recipe", STATELESS)
def test_every_engine_trains(engine_device, recipe):
    check_layer(make_layer(264, 392, recipe, engine_device), leaf((300, 264), engine_device), recipe)


@pytest.mark.parametrize(("k", "n"), [(0, 8), (8, 0)])
def test_no_features(device, k, n):
    x, weight, bias = leaf((5, k), device), leaf((n, k), device), leaf((n,), device)
    dy = torch.ones(5, n, device=device)
    expected = step(lambda: nn.functional.linear(x, weight, bias), [x, weight, bias], dy)
    torch.testing.assert_close(step(lambda: te.linear(x, weight, bias), [x, weight, bias], dy), expected)


@every_recipe
def test_autocast_quantizes_operands_as_given(device, recipe):
    with torch.autocast(device, torch.bfloat16):
        check_layer(make_layer(136, 40, recipe, device), leaf((33, 136), device), recipe, torch.bfloat16)


@every_recipe
@pytest.mark.parametrize("trained", range(3), ids=["x", "weight", "bias"])
def test_each_gradient_alone_is_the_same(device, recipe, trained):
    layer, x, dy = make_layer(200, 136, recipe, device), leaf((150, 200), device), uneven((150, 136), device)
    expected = layer_step(copy.deepcopy(layer), x, dy)[1 + trained]
    operands = [x, layer.weight, layer.bias]
    for index, operand in enumerate(operands):
        operand.requires_grad_(index == trained)
    assert_same_bits(step(lambda: layer(x), [operands[trained]], dy)[1], expected)


@every_recipe
def test_saves_one_byte_an_element_and_nothing_when_frozen(device, recipe):
    layer, x = make_layer(512, 256, recipe, device), leaf((1024, 512), device)

    def saved_bytes():
        with saved_tensors() as saved:
            layer(x)
        return sum(t.untyped_storage().nbytes() for t in saved if t is not layer.weight)

    assert x.numel() <= saved_bytes() <= 1.04 * x.numel()
    layer.requires_grad_(False)
    assert saved_bytes() < 64


@pytest.mark.filterwarnings("ignore:.*(prototype stage|beta state)")
def test_a_remembered_plan_hides_no_bad_call():
    x, weight, bias = torch.ones(4, 6), torch.ones(5, 6), torch.ones(5)
    with torch.autocast("cpu", torch.bfloat16):
        assert te.linear(x.half(), weight, bias).dtype == torch.bfloat16
    assert te.linear(x, weight, bias).dtype == torch.float32
    for operands, error, words in [
        ((x.half(), weight, bias), TypeError, "outside autocast"),
        ((x, weight, bias[:4]), ValueError, "bias has shape"),
        ((x, weight, bias.to_sparse()), TypeError, "bias is sparse"),
        ((x, weight, [1.0] * 5), TypeError, "bias is a list"),
        ((x.to_sparse(), weight, bias), TypeError, "x is sparse"),
        ((torch.nested.nested_tensor([x, x]), weight, bias), TypeError, "x is sparse or nested"),
        ((x, weight.to_sparse_csr(), bias), TypeError, "weight is sparse"),
        ((x, weight.to("meta"), bias), ValueError, "weight is on meta"),
    ]:
        with pytest.raises(error, match=words):
            te.linear(*operands)


def test_a_function_transform_is_refused():
    x, weight = leaf((4, 8), "cpu"), leaf((8, 8), "cpu")
    for loss in (lambda a: te.linear(a, weight).sum(), lambda a: (a * te.linear(x, weight)).sum()):
        with pytest.raises(RuntimeError, match="functorch transforms"):
            torch.func.grad(loss)(x)


@pytest.mark.parametrize("which", range(3))
def test_an_operand_that_outlived_a_transform_gets_its_gradient(which):
    leaves, escaped = [leaf(shape, "cpu") for shape in ((4, 8), (8, 8), (8,))], []
    torch.func.grad(lambda a: escaped.append(a) or a.sum())(leaves[which])
    operands = [*leaves[:which], *escaped, *leaves[which + 1 :]]
    assert_same_bits(*(torch.autograd.grad(te.linear(*each).sum(), leaves) for each in (operands, leaves)))


@every_recipe
def test_tiny_gradients_survive_the_first_step(device, recipe):
    layer, x, dy = (
        make_layer(128, 64, recipe, device),
        leaf((64, 128), device),
        uneven((64, 64), device) * 1e-8,
    )
    assert relative_error(layer_step(layer, x, dy)[2], dy.double().T @ x.detach().double()) < 0.1


def test_finer_recipes_lose_less_to_an_outlier(device):
    """E4M3 spans so much that only elements far below a 1000-fold channel suffer; these are such elements."""
    x, weight = torch.randn(64, 1024, device=device) / 1000, torch.randn(64, 1024, device=device)
    x[:, 0], weight[:, 0] = 1000, 0
    exact = x.double() @ weight.double().T
    errors = {name: relative_error(te.linear(x, weight, recipe=RECIPES[name]), exact) for name in STATELESS}
    assert errors["mxfp8"] < errors["block"] < errors["current"] / 2


@every_recipe
def test_grad_scaler_skips_an_overflow_and_recovers(device, recipe):
    layer, x = make_layer(160, 144, recipe, device), uneven((140, 160), device)
    optimizer, scaler = torch.optim.SGD(layer.parameters(), 0.1), torch.amp.GradScaler(device)
    for factor, moves in ((1.0, True), (1e10, False), (1.0, True)):
        before = layer.weight.detach().clone()
        optimizer.zero_grad()
        with torch.autocast(device, torch.float16):
            loss = layer(x).float().square().mean() * factor
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        assert layer.weight.isfinite().all()
        assert torch.equal(layer.weight, before) != moves


@every_recipe
@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_changes_nothing(device, recipe, reentrant):
    plain = nn.Sequential(
        make_layer(136, 144, recipe, device), nn.ReLU(True), make_layer(144, 40, recipe, device)
    )
    wrapped = copy.deepcopy(plain)
    for scale in (1.0, 3.0, 0.5):
        x = (uneven((2, 70, 136), device) * scale).requires_grad_()
        plain(x).square().sum().backward()
        checkpoint(wrapped, x, use_reentrant=reentrant).square().sum().backward()
        assert_same_bits([p.grad for p in wrapped.parameters()], [p.grad for p in plain.parameters()])


@every_recipe
def test_a_first_call_under_inference_mode_spoils_nothing(device, recipe):
    layer = make_layer(136, 144, recipe, device)
    with torch.inference_mode():
        layer(uneven((5, 136), device) * 100)
    check_layer(layer, leaf((40, 136), device), recipe)


@pytest.mark.parametrize("recipe", STATELESS)
def test_weights_never_go_stale(device, recipe):
    layer, x = make_layer(136, 144, recipe, device, bias=False), leaf((40, 136), device)
    layer(x).sum().backward()
    torch.optim.AdamW(layer.parameters(), 0.5, fused=True).step()
    check_layer(layer, x, recipe)
    layer.weight.data.mul_(7)
    check_layer(layer, x, recipe)


@every_recipe
def test_backward_twice_and_a_layer_used_twice(device, recipe):
    layer, x, dy = make_layer(136, 136, recipe, device), leaf((40, 136), device), uneven((40, 136), device)
    first, second = copy.deepcopy(layer), copy.deepcopy(layer)
    y = second(first(x))
    separate = torch.autograd.grad(y, [first.weight, second.weight], dy, retain_graph=True)
    assert_same_bits(torch.autograd.grad(y, [first.weight, second.weight], dy), separate)
    assert_same_bits(layer(layer(x)), y)
    if recipe != "delayed":  # There the first backward has already moved the gradient's scale.
        assert_same_bits(torch.autograd.grad(layer(layer(x)), layer.weight, dy)[0], separate[0] + separate[1])


def test_second_and_forward_derivatives_are_refused():
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        te.linear(forward_ad.make_dual(torch.ones(4, 8), torch.ones(4, 8)), torch.ones(8, 8))
    x = leaf((4, 8), "cpu")
    with pytest.raises(RuntimeError, match="differentiable once"):
        torch.autograd.grad(te.Linear(8, 8)(x).sum(), x, create_graph=True)


@pytest.mark.parametrize("recipe", STATELESS)
def test_layout_changes_nothing(device, recipe):
    layer, x = make_layer(144, 136, recipe, device), leaf((160, 144), device)
    dy = uneven((160, 136), device)
    expected = layer_step(layer, x, dy)
    for x_view, dy_view in zip(layouts(x.detach()), layouts(dy), strict=True):
        assert_same_bits(layer_step(layer, x_view.requires_grad_(), dy_view), expected)
    ones = torch.ones((), device=device).expand(160, 136)
    assert_same_bits(layer_step(layer, x, ones), layer_step(layer, x, ones.contiguous()))


@pytest.mark.parametrize("recipe", STATELESS)
def test_a_column_major_weight_gets_a_gradient_in_its_layout(device, recipe):
    x, weight, dy = leaf((150, 144), device), leaf((144, 136), device), uneven((150, 136), device)
    results = step(lambda: te.linear(x, weight.T, recipe=RECIPES[recipe]), [x, weight], dy)
    y, dx, dw, _ = reference.linear(x, weight.T, None, dy, recipe)
    assert results[2].is_contiguous()
    for result, expected in zip(results, (y, dx, dw.T), strict=True):
        assert_product(result, expected)


@every_recipe
def test_copies_checkpoints_and_meta_init(device, recipe):
    layer, x = make_layer(40, 24, recipe, device), leaf((9, 40), device)
    layer(x).sum().backward()
    assert list(layer.state_dict()) == ["weight", "bias"]
    stored = io.BytesIO()
    torch.save(layer, stored)
    assert b"transformer_engine_torch._" not in stored.getvalue()
    stored.seek(0)
    for twin in (copy.deepcopy(layer), torch.load(stored, weights_only=False)):
        assert twin.recipe == layer.recipe
        assert_same_bits(twin(x), layer(x))
    late = te.Linear(40, 24, device="meta", recipe=RECIPES[recipe])
    assert late(torch.empty(9, 40, device="meta")).shape == (9, 24)
    late.to_empty(device=device).load_state_dict(layer.state_dict())
    check_layer(late, x, recipe)


@pytest.mark.cuda
@every_recipe
def test_repeats_without_waiting_for_the_gpu(recipe):
    layer = make_layer(520, 392, recipe, "cuda", torch.bfloat16)
    x, dy = leaf((1000, 520), "cuda", torch.bfloat16), uneven((1000, 392), "cuda", torch.bfloat16)
    with no_host_sync():
        runs = [layer_step(layer, x, dy) for _ in range(10)]
    assert_same_bits(runs[1:], [runs[0]] * 9)


@pytest.mark.cuda
@every_recipe
def test_cuda_graph_replays_on_new_data(recipe):
    layer, x, dy = make_layer(256, 384, recipe, "cuda"), leaf((300, 256), "cuda"), uneven((300, 384), "cuda")
    graph, results = captured(lambda: layer_step(layer, x, dy))
    torch.cuda.synchronize()
    twin = copy.deepcopy(layer)
    for scale in (3.0, 0.1):
        x.data.copy_(uneven(x.shape, "cuda") * scale)
        te.gemm(*[te.quantize(torch.randn(2048, 2048, device="cuda"))] * 2)
        torch.cuda.empty_cache()
        graph.replay()
        assert_same_bits(results, layer_step(twin, x.detach().requires_grad_(), dy))


@pytest.mark.cuda
@pytest.mark.parametrize("recipe", STATELESS)
def test_streams_and_new_threads_match_the_serial_run(recipe):
    cases = [
        (make_layer(512, 512, recipe, "cuda"), uneven((1024, 512), "cuda"), uneven((1024, 512), "cuda"))
        for _ in range(2)
    ]
    expected = [layer_step(layer, x.requires_grad_(), dy) for layer, x, dy in cases]
    results = [None, None]

    def work(index):
        with torch.cuda.stream(torch.cuda.Stream()):
            results[index] = [layer_step(*cases[index]) for _ in range(5)]

    torch.cuda.synchronize()
    threads = [threading.Thread(target=work, args=(index,)) for index in range(2)]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    torch.cuda.synchronize()
    assert_same_bits(results, [[each] * 5 for each in expected])


@pytest.mark.cuda
def test_running_out_of_scratch_raises_torchs_error():
    huge = torch.ones(1, 1, device="cuda", dtype=torch.bfloat16).expand(1 << 10, 1 << 30)
    with pytest.raises(torch.OutOfMemoryError, match="scratch"):
        te.gemm(huge, huge)
    assert te.gemm(huge[:2, :8], huge[:2, :8]).tolist() == [[8, 8], [8, 8]]


@pytest.mark.cuda
def test_mixed_devices_are_named():
    with pytest.raises(ValueError, match="weight is on cpu but x is on cuda:0"):
        te.Linear(8, 8)(torch.ones(2, 8, device="cuda"))


@every_recipe
def test_support_tells_what_runs(device, recipe):
    layer = make_layer(256, 256, recipe, device, torch.bfloat16)
    with paths_taken() as taken:
        layer_step(
            layer, leaf((301, 256), device, torch.bfloat16), uneven((301, 256), device, torch.bfloat16)
        )
    capability = torch.cuda.get_device_capability() if device == "cuda" else (0, 0)
    has_fp8_mma = capability == (8, 9) or capability >= (12, 0)
    native = taken <= {"gemm_cublaslt", "gemm_portable" if has_fp8_mma else "gemm_sm90"}
    assert te.support(RECIPES[recipe], device) == ("native" if native else "emulated")
    assert native == (recipe != "mxfp8") or not (device == "cuda" and on_hopper())


X, W = torch.ones(4, 6), torch.ones(5, 6)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: te.linear(X, W.T), ValueError, r"x has shape \[4, 6\] and weight \[6, 5\]"),
        (lambda: te.linear(X, W[0]), ValueError, "weight.*2 axes"),
        (lambda: te.linear(X[0, 0], W), ValueError, r"x has shape \[\]"),
        (lambda: te.linear(X, W, torch.ones(6)), ValueError, r"bias has shape \[6\].*\[5\]"),
        (
            lambda: te.linear(X.bfloat16(), W),
            TypeError,
            "weight is torch.float32 but the input is torch.bfloat16",
        ),
        (lambda: te.linear(X.double(), W.double()), TypeError, "x is torch.float64"),
        (lambda: te.linear(X, W, recipe=te.DelayedScaling()), ValueError, "DelayedScaling.*te.Linear"),
        (lambda: te.linear(X, W, recipe="block"), TypeError, "recipe is 'block'"),
        (lambda: te.Linear(4, 4, recipe=te.Float8RowScaling), TypeError, "instance"),
        (lambda: te.Float8BlockScaling(block=64), TypeError, "block"),
        (lambda: te.DelayedScaling(amax_compute_algo="mean"), ValueError, "amax_compute_algo is 'mean'"),
        (lambda: te.DelayedScaling(amax_history_len=0), ValueError, "amax_history_len is 0"),
        (lambda: te.DelayedScaling(margin=0.5), TypeError, "margin is 0.5"),
        (lambda: te.support(None, "meta"), ValueError, "device is meta"),
    ],
)
def test_bad_input_is_named(call, error, words):
    with pytest.raises(error, match=words):
        call()
