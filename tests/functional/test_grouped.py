import copy
import itertools
import pickle
import random
from functools import partial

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
    forced_engine,
    layouts,
    leaf,
    no_host_sync,
    on_hopper,
    paths_taken,
    step,
    uneven,
    values_of,
)
from operands import FLOAT32, PAIRS, exact_bias, operand

import transformer_engine_torch as te

every_recipe = pytest.mark.parametrize("recipe", STATELESS)

# Group sizes, and the rows of the buffer.
CASES = [
    ([162, 0, 577, 0], 739),
    ([1, 255, 0, 200], 512),
    ([128] * 4, 512),
    ([0, 0, 0], 40),
    ([0, 0], 0),
    ([300, 400], 1024),
    ([], 9),
]


def grouped_reference(a, b, bias, sizes):
    expected = a.new_zeros(a.shape[0], b.shape[1])
    for group, (start, end) in enumerate(itertools.pairwise(itertools.accumulate(sizes, initial=0))):
        expected[start:end] = a[start:end] @ b[group].T + bias[group]
    return expected


@pytest.mark.parametrize("pair", PAIRS)
def test_grouped_gemm(engine_device, pair):
    for index, (sizes, rows) in enumerate(CASES):
        n, k = [(264, 384), (72, 200), (33, 50)][index % 3]
        a = operand((rows, k), PAIRS[pair][0], engine_device)
        b = operand((len(sizes), n, k), PAIRS[pair][1], engine_device)
        bias = exact_bias((len(sizes), n), engine_device, FLOATS[index % 3])
        given = [sizes, torch.tensor(sizes, dtype=torch.int32, device=engine_device)][index % 2]
        config = te.GemmConfig(FLOATS[(index + 1) % 3], index % 4 < 2)
        result = te.grouped_gemm(a, b, given, bias=bias, config=config)
        assert_product(result, grouped_reference(values_of(a), values_of(b), bias, sizes))
        assert not result[sum(sizes) :].any()


@pytest.mark.cuda
@pytest.mark.parametrize("pair", ["vector-tile", "bfloat16"])
def test_bad_sizes_on_the_gpu_are_clamped(pair):
    a, b = operand((300, 256), PAIRS[pair][0], "cuda"), operand((4, 64, 256), PAIRS[pair][1], "cuda")
    for given, meant in [([-5, 100, 2**62, 2**62], [0, 100, 200, 0]), ([-(2**63), 7, -1, 9], [0, 7, 0, 9])]:
        assert_same_bits(
            te.grouped_gemm(a, b, torch.tensor(given, device="cuda")), te.grouped_gemm(a, b, meant)
        )


def make_operands(sizes, rows, k, n, device, dtype):
    """Each expert has its own magnitude, so a shared scale shows. Rows past the last group are NaN."""
    x, dy = uneven((rows, k), device, dtype), uneven((rows, n), device, dtype)
    for group, part in enumerate(x[: sum(sizes)].split(sizes) if sizes else []):
        part *= 1.7 ** (group % 4)
    x[sum(sizes) :] = dy[sum(sizes) :] = torch.nan
    bias = exact_bias((len(sizes), n), device, dtype).requires_grad_()
    return x.requires_grad_(), leaf((len(sizes), n, k), device, dtype), bias, dy


def grouped_step(x, weight, bias, dy, sizes, recipe):
    return step(
        lambda: te.grouped_linear(x, weight, sizes, bias, recipe=RECIPES[recipe]), [x, weight, bias], dy
    )


def check_grouped(sizes, rows, k, n, device, dtype, recipe):
    operands = make_operands(sizes, rows, k, n, device, dtype)
    results = grouped_step(*operands, torch.tensor(sizes, dtype=torch.int64, device=device), recipe)
    for result, expected in zip(results, reference.grouped_linear(*operands, sizes, recipe), strict=True):
        assert result.dtype == dtype
        assert_product(result, expected)
    assert not results[0][sum(sizes) :].any()
    assert not results[1][sum(sizes) :].any()
    assert not results[2][[group for group, size in enumerate(sizes) if size == 0]].any()


@every_recipe
def test_output_and_gradients(engine_device, recipe):
    for index, (sizes, rows) in enumerate(CASES):
        k, n = [(264, 392), (96, 40), (50, 33)][index % 3]
        check_grouped(sizes, rows, k, n, engine_device, FLOATS[(index + 1) % 3], recipe)


@pytest.mark.parametrize("seed", range(6))
def test_random_groups(device, seed):
    rng = random.Random(seed)
    for recipe in STATELESS:
        sizes = [rng.choice([0, 1, 128, rng.randint(0, 300)]) for _ in range(rng.randint(1, 9))]
        rows = sum(sizes) + rng.choice([0, rng.randint(0, 200)])
        check_grouped(
            sizes, rows, rng.randint(1, 300), rng.randint(1, 300), device, rng.choice(FLOATS), recipe
        )


@pytest.mark.heavy
def test_more_experts_than_one_scan_holds(device):
    check_grouped([group % 3 for group in range(600)], 610, 16, 24, device, torch.bfloat16, "current")


@pytest.mark.cuda
@every_recipe
def test_large_groups_repeat_without_a_host_sync(recipe):
    sizes = [162, 0, 2577, 0, 128, 1, 1900, 3000]
    check_grouped(sizes, 8000, 768, 1280, "cuda", torch.bfloat16, recipe)
    operands = make_operands(sizes, 8000, 768, 1280, "cuda", torch.bfloat16)
    operands[0].data[:, 5] = 0
    on_gpu = torch.tensor(sizes, device="cuda")
    with no_host_sync(), paths_taken() as taken:
        runs = [grouped_step(*operands, given, recipe) for given in [on_gpu, sizes] * 3]
    assert_same_bits(runs[1:], [runs[0]] * 5)
    assert taken == ({"gemm_sm90"} if on_hopper() and recipe != "mxfp8" else {"gemm_portable"})


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", FLOATS[1:])
@pytest.mark.parametrize("recipe", ["current", "block"])
def test_stores_from_inside_the_main_loop_change_no_bit(recipe, dtype):
    """Each block meets whole, partial, one-deep and empty tiles in turn. Float32 is stored after the loop."""
    sizes = [384, 0, 700, 1, 128, 256, 70, 0, 1280, 129, 40, 512] * 2
    shapes = (7040, 384), (len(sizes), 1384, 384), (7040, 1384)
    x, weight, dy = (uneven(shape, "cuda", dtype) for shape in shapes)

    def results(each_dtype, weight):
        operands = [each.to(each_dtype).detach().requires_grad_() for each in (x, weight)]
        forward = partial(te.grouped_linear, *operands, sizes, recipe=RECIPES[recipe])
        return step(forward, operands, dy.to(each_dtype))

    for layout in weight, weight.mT.contiguous().mT:  # The second swaps the weight gradient's operands.
        with forced_engine("sm90"):
            narrow, wide = (results(each, layout) for each in (dtype, torch.float32))
        assert all(torch.equal(one, other.to(dtype)) for one, other in zip(narrow, wide, strict=True))


@pytest.mark.cuda
@every_recipe
def test_one_cuda_graph_replays_with_other_sizes(recipe):
    operands = make_operands([128] * 4, 512, 256, 384, "cuda", torch.bfloat16)
    sizes = torch.tensor([128] * 4, device="cuda")
    graph, results = captured(lambda: grouped_step(*operands, sizes, recipe))
    for other in ([512, 0, 0, 0], [1, 255, 0, 200], [0, 0, 0, 0]):
        sizes.copy_(torch.tensor(other))
        torch.cuda.empty_cache()
        graph.replay()
        fresh = [each.detach().requires_grad_() for each in operands]
        assert_same_bits(results, grouped_step(*fresh, other, recipe))


@pytest.mark.cuda
@pytest.mark.heavy
@pytest.mark.parametrize("recipe", ["block", "mxfp8"])
def test_past_two_to_the_31_elements(recipe):
    sizes, width = [303_700, 300], 7168
    x = torch.randn(sum(sizes), width, device="cuda", dtype=torch.bfloat16).requires_grad_()
    weight, bias = leaf((2, 128, width), "cuda", torch.bfloat16), leaf((2, 128), "cuda", torch.bfloat16)
    dy = torch.randn(sum(sizes), 128, device="cuda", dtype=torch.bfloat16)
    y, dx, dw, db = grouped_step(x, weight, bias, dy, sizes, recipe)
    expected = reference.linear(x[-300:], weight[1], bias[1], dy[-300:], recipe)
    for result, wanted in zip((y[-300:], dx[-300:], dw[1], db[1]), expected, strict=True):
        assert_product(result, wanted)


@every_recipe
def test_layout_changes_nothing(device, recipe):
    x, weight, bias, dy = make_operands([130, 70], 200, 144, 136, device, torch.bfloat16)
    expected = grouped_step(x, weight, bias, dy, [130, 70], recipe)
    strided_sizes = torch.tensor([130, -1, 70], device=device)[::2]
    for x_view, dy_view in zip(layouts(x.detach()), layouts(dy), strict=True):
        assert_same_bits(
            grouped_step(x_view.requires_grad_(), weight, bias, dy_view, strided_sizes, recipe), expected
        )
    column_major = weight.detach().mT.contiguous().mT.requires_grad_()
    wanted = reference.grouped_linear(x, weight, bias, dy, [130, 70], recipe)
    for result, each in zip(grouped_step(x, column_major, bias, dy, [130, 70], recipe), wanted, strict=True):
        assert_product(result, each)


def test_the_module(device):
    layer = te.GroupedLinear(3, 40, 24, device="meta").to_empty(device=device)
    layer.reset_parameters()
    assert {name: tuple(p.shape) for name, p in layer.state_dict().items()} == {
        "weight": (3, 24, 40),
        "bias": (3, 24),
    }
    assert 0.1 < layer.weight.abs().max() <= 40**-0.5
    assert te.GroupedLinear(3, 40, 24, bias=False).bias is None
    x = uneven((20, 40), device)
    expected = te.grouped_linear(x, layer.weight, [5, 0, 15], layer.bias, recipe=te.Float8BlockScaling())
    for twin in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert_same_bits(twin(x, [5, 0, 15]), expected)
    with torch.autocast(device, torch.float16):
        assert layer(x, [5, 0, 15]).dtype == torch.float16


X, W = torch.ones(10, 6), torch.ones(2, 5, 6)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: te.grouped_linear(X, W, [4, 7]), ValueError, "sums to 11.*10 rows"),
        (lambda: te.grouped_linear(X, W, torch.tensor([-1, 7])), ValueError, "holds -1"),
        (lambda: te.grouped_linear(X, W, [10]), ValueError, r"group_sizes has shape \[1\].*\[2\]"),
        (lambda: te.grouped_linear(X, W, [5.0, 5.0]), TypeError, "group_sizes is 5.0; it must be an integer"),
        (lambda: te.grouped_linear(X, W, [True, False]), TypeError, "group_sizes is True"),
        (
            lambda: te.grouped_linear(X, W, torch.nn.Parameter(torch.tensor([4, 7]), False)),
            ValueError,
            "sums to 11",
        ),
        (lambda: te.GroupedLinear(None, 6, 5), TypeError, "num_groups is None"),
        (lambda: te.grouped_linear(X, W, torch.ones(2)), TypeError, "group_sizes is torch.float32"),
        (lambda: te.grouped_linear(X, W[0], [10]), ValueError, "weight.*3 axes"),
        (lambda: te.grouped_linear(X[None], W, [5, 5]), ValueError, "x.*2 axes"),
        (lambda: te.grouped_linear(X, W, [5, 5], torch.ones(5)), ValueError, r"bias.*\[2, 5\]"),
        (lambda: te.grouped_linear(X, W, [5, 5], recipe=te.DelayedScaling()), ValueError, "DelayedScaling"),
        (lambda: te.GroupedLinear(2, 6, 5, recipe=te.DelayedScaling()), ValueError, "DelayedScaling"),
        (lambda: te.grouped_gemm(X, W.mT, [5, 5], config=FLOAT32), ValueError, "axis 1 of a"),
        (
            lambda: te.grouped_gemm(X, W, [5, 5], config=te.GemmConfig(accumulate=True)),
            ValueError,
            "only gemm",
        ),
    ],
)
def test_bad_input_is_named(call, error, words):
    with pytest.raises(error, match=words):
        call()
