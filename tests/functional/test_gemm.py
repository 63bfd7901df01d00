import os
import random
import subprocess
import sys

import pytest
import torch
from common import (
    FLOATS,
    assert_product,
    assert_same_bits,
    forced_engine,
    layouts,
    on_hopper,
    paths_taken,
    relative_error,
    uneven,
    values_of,
)
from operands import FLOAT32, PAIRS, exact_bias, operand
from reference import E4M3, E5M2

import transformer_engine_torch as te

SHAPES = [
    (1, 1, 1),
    (17, 1, 16),
    (15, 50, 96),
    (256, 512, 384),
    (300, 264, 712),
    (133, 257, 2880),
    (0, 8, 16),
    (8, 0, 16),
    (5, 8, 0),
]


def operands(pair, m, n, k, device):
    a, b = operand((m, k), PAIRS[pair][0], device), operand((n, k), PAIRS[pair][1], device)
    return a, b, values_of(a) @ values_of(b).T


@pytest.mark.parametrize("pair", PAIRS)
def test_product_of_the_dequantized_values(engine_device, pair):
    for index, (m, n, k) in enumerate(SHAPES):
        a, b, expected = operands(pair, m, n, k, engine_device)
        assert_product(te.gemm(a, b, config=FLOAT32), expected, 4e-4 if engine_device == "cuda" else None)
        for dtype in FLOATS[1:]:
            bias = exact_bias((n,), engine_device, FLOATS[index % 3])
            assert_product(
                te.gemm(a, b, bias=bias, config=te.GemmConfig(dtype, index % 2 == 0)), expected + bias
            )


@pytest.mark.parametrize("pair", ["tensor", "row", "vector-tile", "vector-vector", "mx"])
def test_writes_or_adds_into_out(engine_device, pair):
    a, b, expected = operands(pair, 260, 136, 256, engine_device)
    bias = exact_bias((136,), engine_device)
    for dtype in FLOATS:
        start = uneven((260, 136), engine_device, dtype)
        for out in [start.clone(), *layouts(start)]:
            version = out._version
            assert te.gemm(a, b, bias=bias, out=out, config=te.GemmConfig(dtype, accumulate=True)) is out
            assert_product(out, expected + bias + start)
            assert out._version > version
            assert_product(te.gemm(a, b, out=out.fill_(torch.nan), config=te.GemmConfig(dtype)), expected)


def test_nothing_is_written_around_out(engine_device):
    a, b, expected = operands("vector-tile", 140, 72, 256, engine_device)
    frame = torch.zeros(160, 96, device=engine_device, dtype=torch.bfloat16)
    inside = frame[8:148, 8:80]
    assert_product(te.gemm(a, b, out=inside), expected)
    inside.zero_()
    assert not frame.any()


def test_out_may_be_an_operand(device):
    a, b = uneven((200, 200), device), uneven((200, 200), device)
    expected = a.double() @ b.double().T + a
    assert_product(te.gemm(a, b, out=a, config=te.GemmConfig(torch.float32, accumulate=True)), expected, 2e-6)


@pytest.mark.parametrize("pair", ["tensor", "row", "vector-tile", "mx", "general", "float32"])
def test_contracting_dims_are_tensordot(device, pair):
    cases = [
        ((140, 200), (200, 136), ([1], [0])),
        ((200, 140), (200, 136), ([0], [0])),
        ((2, 3, 20, 160), (24, 160), ([-1], [-1])),
        ((2, 160, 20), (3, 24, 160), ([1], [2])),
        ((4, 6, 40), (40, 4, 5), ([0, 2], [1, 0])),
        ((4, 6, 40), (4, 3, 5), ([0], [0])),
        ((6, 40), (40, 6), ([0, 1], [1, 0])),
        ((3, 4), (5, 2), ([], [])),
    ]
    for a_shape, b_shape, dims in cases:
        a, b = operand(a_shape, PAIRS[pair][0], device), operand(b_shape, PAIRS[pair][1], device)
        expected = torch.tensordot(values_of(a), values_of(b), dims)
        bias = exact_bias(expected.shape[len(a_shape) - len(dims[0]) :], device)
        assert_product(te.gemm(a, b, bias=bias, contracting_dims=dims, config=FLOAT32), expected + bias)


@pytest.mark.parametrize("pair", ["tensor", "vector-tile", "mx"])
def test_layout_of_the_data_changes_nothing(engine_device, pair):
    a, b, _ = operands(pair, 136, 144, 272, engine_device)
    expected = te.gemm(a, b)
    for data in layouts(a.data.view(torch.uint8)):
        assert_same_bits(te.gemm(te.Quantized(data.view(a.data.dtype), a.scale, a.format), b), expected)


@pytest.mark.parametrize("pair", ["row", "vector-tile", "vector-vector"])
def test_scales_may_have_any_strides(engine_device, pair):
    a, b, expected = operands(pair, 264, 272, 400, engine_device)
    for a_scale, b_scale in zip(layouts(a.scale), layouts(b.scale), strict=True):
        result = te.gemm(te.Quantized(a.data, a_scale, a.format), te.Quantized(b.data, b_scale, b.format))
        assert_product(result, expected)


@pytest.mark.parametrize("pair", ["tensor", "row", "vector-tile", "mx"])
def test_long_positive_sums_stay_accurate(engine_device, pair):
    a, b = (te.quantize(torch.rand(32, 65536, device=engine_device), te.Format(*f)) for f in PAIRS[pair])
    error = relative_error(te.gemm(a, b, config=FLOAT32), values_of(a) @ values_of(b).T)
    assert error < (2e-3 if engine_device == "cuda" else 2e-6)


@pytest.mark.parametrize("pair", ["tensor", "row", "vector-tile", "mx"])
def test_extreme_scales_cancel_and_overflow_arrives(engine_device, pair):
    formats = [te.Format(*format) for format in PAIRS[pair]]
    x, w = uneven((32, 256), engine_device), uneven((32, 256), engine_device)
    a, b = te.quantize(x * 1e30, formats[0]), te.quantize(w * 1e-30, formats[1])
    assert_product(te.gemm(a, b, config=FLOAT32), values_of(a) @ values_of(b).T)
    x[3, 200] = torch.inf
    assert te.gemm(te.quantize(x, formats[0]), b)[3].isnan().all()


@pytest.mark.parametrize("seed", range(3))
def test_random_products(engine_device, seed):
    rng = random.Random(seed)
    for _ in range(15):
        m, n, k = (rng.choice([rng.randint(1, 600), 16 * rng.randint(1, 40)]) for _ in range(3))
        a, b, expected = operands(rng.choice(list(PAIRS)), m, n, k, engine_device)
        assert_product(te.gemm(a, b, config=te.GemmConfig(rng.choice(FLOATS), rng.random() < 0.5)), expected)


@pytest.mark.parametrize("shape", [(301, 263, 259), (97, 129, 1027), (5, 700, 515), (1000, 3, 130)])
def test_the_number_of_cpu_threads_changes_no_bit(shape):
    a, b, expected = operands("tensor", *shape, "cpu")
    threads = torch.get_num_threads()
    try:
        products = []
        for count in (1, 2, 3, 7):
            torch.set_num_threads(count)
            products.append(te.gemm(a, b, config=FLOAT32))
    finally:
        torch.set_num_threads(threads)
    assert relative_error(products[0], expected) < 1e-6
    for product in products[1:]:
        assert_same_bits(product, products[0])


@pytest.mark.cuda
@pytest.mark.parametrize("pair", ["tensor", "row", "vector-tile", "vector-vector"])
@pytest.mark.parametrize("precise", [True, False])
def test_hopper_blocks_take_many_tiles_each(pair, precise):
    a, b, expected = operands(pair, 4500, 3336, 640, "cuda")
    with forced_engine("sm90"):
        results = [te.gemm(a, b, config=te.GemmConfig(torch.bfloat16, precise)) for _ in range(3)]
    assert_product(results[0], expected)
    assert_same_bits(results[1:], [results[0]] * 2)


@pytest.mark.cuda
@pytest.mark.parametrize("pair", ["tensor", "vector-tile", "vector-vector", "plain-vector", "float32"])
@pytest.mark.parametrize("depth", [16, 48, 128, 208, 272, 512, 1008])
def test_portable_short_tiles_change_no_bit(pair, depth):
    """A tile skips the rows that it lacks, and may be shallower than the ring of stages."""
    a, b, expected = operands(pair, 128, 136, depth, "cuda")
    with forced_engine("portable"):
        whole = te.gemm(a, b, config=FLOAT32)
        assert_product(whole, expected, 4e-4)
        for rows in (1, 17, 32, 33, 64, 65, 96, 97):
            quantized = isinstance(a, te.Quantized)
            top = te.Quantized(a.data[:rows], a.scale[:rows], a.format) if quantized else a[:rows]
            assert_same_bits(te.gemm(top, b, config=FLOAT32), whole[:rows])


@pytest.mark.cuda
@pytest.mark.parametrize("pair", ["vector-tile", "tile-vector", "vector-vector"])
@pytest.mark.parametrize("block", range(4))
@pytest.mark.parametrize("zero_codes", [False, True])
def test_portable_takes_any_scale_along_k(pair, block, zero_codes):
    """With zero codes the other blocks make the result, however large this one's scales are."""
    a, b, _ = operands(pair, 200, 136, 512, "cuda")
    if zero_codes:
        a.data.view(torch.uint8)[:, 128 * block : 128 * (block + 1)] = 0
    odd = [0.0, -3.0, 1e-42, 1e-25, 1e-9, 1e9, 1e25, torch.inf, torch.nan]
    for factors in [*((f, 1) for f in odd), *((1, f) for f in odd), (1e9, 1e9), (1e-9, 1e-9), (1e30, 1e-30)]:
        scaled = [te.Quantized(each.data, each.scale.clone(), each.format) for each in (a, b)]
        for each, factor in zip(scaled, factors, strict=True):
            each.scale[-1, block] *= factor
        with forced_engine("portable"):
            result = te.gemm(*scaled, config=FLOAT32)
        left, right = map(values_of, scaled)
        expected = left @ right.T
        finite = expected.isfinite()
        assert torch.equal(result.isfinite(), finite), factors
        assert ((result - expected).abs() <= 4e-4 * (left.abs() @ right.abs().T))[finite].all(), factors


@pytest.mark.cuda
@pytest.mark.skipif(not on_hopper(), reason="names Hopper's engines")
@pytest.mark.parametrize(
    ("engine", "pair", "expected"),
    [
        ("auto", "tensor", {"gemm_cublaslt"}),
        ("auto", "row", {"gemm_cublaslt"}),
        ("sm90", "vector-tile", {"gemm_sm90"}),
        ("auto", "row-tensor", {"gemm_sm90"}),
        ("auto", "mx", {"gemm_dequantized"}),
        ("auto", "e5m2-e5m2", {"gemm_dequantized"}),
        ("auto", "general", {"gemm_dequantized", "gemm_float32"}),
        ("cublaslt", "vector-tile", {"gemm_cublaslt"}),
        ("sm90", "vector-vector", {"gemm_sm90"}),
        ("cublaslt", "vector-vector", {"gemm_cublaslt"}),
        ("sm90", "tensor", {"gemm_sm90"}),
        ("auto", "odd-rows", {"gemm_portable"}),
        ("auto", "plain-vector", {"gemm_portable"}),
        ("dequantized", "tensor", {"gemm_dequantized"}),
        ("dequantized", "vector-vector", {"gemm_portable"}),
        ("dequantized", "row", {"gemm_dequantized"}),
        ("portable", "row", {"gemm_portable"}),
    ],
)
def test_the_engine_can_be_forced_and_queried(engine, pair, expected):
    a, b, _ = operands(pair, 256, 256, 1536, "cuda")
    with forced_engine(engine), paths_taken() as taken:
        te.gemm(a, b, bias=exact_bias((256,), "cuda"), config=FLOAT32)
    assert taken == expected


@pytest.mark.cuda
@pytest.mark.skipif(not on_hopper(), reason="names Hopper's engines")
@pytest.mark.parametrize(
    ("pair", "waves", "depth", "engine"),
    [
        ("tensor", 1, 256, "gemm_sm90"),
        ("tensor", 2, 256, "gemm_cublaslt"),
        ("vector-tile", 2, 256, "gemm_sm90"),
        ("vector-vector", 2, 256, "gemm_sm90"),
        ("vector-tile", 1.25, 256, "gemm_cublaslt"),
        ("vector-vector", 0.1, 2048, "gemm_cublaslt"),
    ],
)
def test_the_default_engine_follows_the_shape(pair, waves, depth, engine):
    rows = 128 * int(waves * torch.cuda.get_device_properties(0).multi_processor_count)
    a, b, expected = operands(pair, rows, 256, depth, "cuda")
    with paths_taken() as taken:
        assert_product(te.gemm(a, b), expected)
    assert taken == {engine}


@pytest.mark.cuda
@pytest.mark.skipif(not on_hopper(), reason="names Hopper's engines")
def test_a_scale_inside_a_batch_keeps_its_engine():
    batch = te.quantize(uneven((2, 256, 256), "cuda"))
    second = te.Quantized(batch.data[1], batch.scale[1], batch.format)
    with forced_engine("cublaslt"), paths_taken() as taken:
        assert_product(te.gemm(second, second), values_of(second) @ values_of(second).T)
    assert taken == {"gemm_cublaslt"}


@pytest.mark.cuda
@pytest.mark.skipif(not on_hopper(), reason="only Hopper's accumulator is known to be short")
@pytest.mark.parametrize("engine", ["cublaslt", "sm90"])
def test_the_accumulation_setting_reaches_the_kernel(engine):
    a = te.quantize(torch.rand(256, 16384, device="cuda"))
    with forced_engine(engine):
        results = [te.gemm(a, a, config=te.GemmConfig(torch.float32, precise)) for precise in (True, False)]
    precise, fast = (relative_error(result, values_of(a) @ values_of(a).T) for result in results)
    assert fast > 3 * precise


@pytest.mark.heavy
def test_the_accumulation_variable_is_read_at_import():
    script = """
import importlib, os
from transformer_engine_torch._base import settings
names = [prefix + "_FP8_GEMM_HIGH_PRECISION_ACCUMULATION" for prefix in ("NVTE", "TE")]
print(settings.fast_forward, settings.fast_elsewhere)
for values in (("", ""), ("0", ""), ("", "1"), ("1", "0"), ("yes", "")):
    os.environ.update(zip(names, values))
    try:
        importlib.reload(settings)
        print(settings.fast_forward, settings.fast_elsewhere)
    except ValueError as error:
        print(error)
"""
    environment = {**os.environ, "NVTE_FP8_GEMM_HIGH_PRECISION_ACCUMULATION": "1"}
    lines = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).splitlines()
    assert lines[:4] == ["False False", "True False", "True True", "False False"]
    assert "disagree" in lines[4]
    assert "is 'yes'" in lines[5]


def test_scaled_matmul_example(device):
    lhs, rhs = (torch.tensor([[row]], device=device) for row in ([1.0, 2, 3], [4.0, 5, 6]))
    half = torch.full((1, 1, 1), 0.5, device=device)
    for scales in (half, half.to(torch.float8_e8m0fnu)):
        assert te.scaled_matmul(lhs, rhs, scales, scales).tolist() == [[[8.0]]]
        assert te.scaled_matmul(lhs.to(E4M3), rhs.to(E5M2), scales, half).tolist() == [[[8.0]]]


@pytest.mark.parametrize("kind", ["fp32", "e8m0"])
@pytest.mark.parametrize(("depth", "block"), [(96, 32), (384, 128), (300, 128), (40, 40), (50, 7), (0, 32)])
def test_scaled_matmul(engine_device, depth, block, kind):
    a, b = (operand((3, rows, depth), (E4M3, (1, block), kind), engine_device) for rows in (140, 72))
    given = block if depth % block else None
    result = te.scaled_matmul(a.data, b.data, a.scale.contiguous(), b.scale, block_size=given)
    assert_product(result, values_of(a) @ values_of(b).mT)


A, B = torch.ones(4, 6), torch.ones(5, 6)
L, S = torch.ones(2, 4, 6), torch.ones(2, 4, 2)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: te.gemm(A, B.T), ValueError, r"axis 1 of a \[4, 6\].*axis 1 of b \[6, 5\]"),
        (lambda: te.gemm(A.to(E4M3), B), TypeError, "a is torch.float8_e4m3fn"),
        (lambda: te.gemm(A, B, bias=torch.ones(4)), ValueError, r"bias has shape \[4\].*\[5\]"),
        (lambda: te.gemm(A, B, out=torch.ones(4, 5)), TypeError, "out is torch.float32.*bfloat16"),
        (lambda: te.gemm(A, B, out=torch.ones(5, 4), config=FLOAT32), ValueError, r"out has shape \[5, 4\]"),
        (lambda: te.gemm(A, B, out=torch.ones(5).expand(4, 5), config=FLOAT32), ValueError, "overlap"),
        (
            lambda: te.gemm(A, B, out=torch.ones(4, 5).requires_grad_(), config=FLOAT32),
            ValueError,
            "gradient",
        ),
        (lambda: te.gemm(A, B, config=te.GemmConfig(accumulate=True)), ValueError, "out is None"),
        (lambda: te.gemm(A, B, out=torch.ones(8).unfold(0, 5, 1), config=FLOAT32), ValueError, "overlap"),
        (lambda: te.gemm(A, B, config={}), TypeError, "config is {}"),
        (lambda: te.gemm(A, B.to("meta")), ValueError, "b is on meta but a is on cpu"),
        (lambda: te.gemm(A, B, contracting_dims=((2,), (1,))), ValueError, "2 axes"),
        (lambda: te.gemm(A, B, contracting_dims=((1, -1), (0, 1))), ValueError, "repeats"),
        (lambda: te.gemm(A, B, contracting_dims=((0, 1), (1,))), ValueError, "as many axes"),
        (lambda: te.GemmConfig(E4M3), TypeError, "out_dtype is torch.float8_e4m3fn"),
        (lambda: te.scaled_matmul(L, L, torch.ones(2, 4, 4), S), ValueError, "K is 6.*4 blocks"),
        (lambda: te.scaled_matmul(L, L, S, torch.ones(2, 4, 3)), ValueError, r"rhs_scales.*\[2, 4, 2\]"),
        (lambda: te.scaled_matmul(L, L, S.half(), S), TypeError, "lhs_scales is torch.float16"),
        (lambda: te.scaled_matmul(L, L[:1], S, S[:1]), ValueError, "axis 0 of lhs"),
        (lambda: te.scaled_matmul(L, L, S, S, block_size=2), ValueError, r"lhs_scales.*\[2, 4, 3\]"),
        (lambda: te.scaled_matmul(L, L, S, S, block_size=0), ValueError, "block_size is 0"),
        (lambda: te.scaled_matmul(A, A, S, S), ValueError, "lhs.*3 axes"),
    ],
)
def test_bad_input_is_named(call, error, words):
    with pytest.raises(error, match=words):
        call()


@pytest.mark.cuda
@pytest.mark.parametrize("block", [(None, None), (1, None), (1, 128), (1, 32), None], ids=str)
@pytest.mark.parametrize("sides", [(16, 16), (128, 256)], ids=str)
def test_both_ends_of_a_long_depth_count(block, sides):
    """cuBLASLt splits such products along K, and some of its splits drop the end."""
    for depth in [23_056, 51_216, *range(2064, 70_000, 1552)]:
        a, b = (torch.ones(side, depth, device="cuda", dtype=torch.bfloat16) for side in sides)
        a[:, 16:-16] = 0
        if block:
            a, b = (te.quantize(each, te.Format(block=block, scale="pow2")) for each in (a, b))
        assert (te.gemm(a, b) == 32).all(), depth
