"""cuBLASLt's algorithm is chosen for a bucket of sizes. It must be right for each size, in any order."""

import itertools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from common import EXACT, assert_product, assert_same_bits, forced_engine, values_of
from operands import PAIRS, exact_bias, operand

import transformer_engine_torch as te

pytestmark = pytest.mark.cuda

# Both ends of several buckets, and sizes that are their own.
TOKENS = [255, 256, 257, 260, 319, 320, 321, 1000, 1023, 1024, 1025, 2052, 4097, 4159, 9001, 23_056]


@pytest.fixture(autouse=True)
def _on_cublaslt():
    with forced_engine("cublaslt"):
        yield


@pytest.mark.parametrize("pair", ["tensor", "row", "vector-tile", "mx", "plain-tensor", "bfloat16"])
@pytest.mark.parametrize("axis", range(3), ids=["m", "n", "k"])
def test_any_size_may_be_the_token_count(pair, axis):
    for tokens in TOKENS:
        m, n, k = (tokens if index == axis else size for index, size in enumerate((128, 256, 384)))
        a, b = operand((m, k), PAIRS[pair][0], "cuda"), operand((n, k), PAIRS[pair][1], "cuda")
        bias = exact_bias((n,), "cuda")
        assert_product(te.gemm(a, b, bias=bias), values_of(a) @ values_of(b).T + bias)


@pytest.mark.parametrize("out_dtype", [torch.bfloat16, torch.float32])
def test_the_wide_buckets_of_row_scaled_gemms_suit_every_token_count(out_dtype):
    config = te.GemmConfig(out_dtype, high_precision_accumulation=False)
    weight = operand((2048, 384), PAIRS["row"][1], "cuda")
    for tokens in TOKENS:
        x = operand((tokens, 384), PAIRS["row"][0], "cuda")
        assert_product(te.gemm(x, weight, config=config), values_of(x) @ values_of(weight).T)


@pytest.mark.parametrize("batch", [(), (3,)], ids=["one", "batched"])
def test_floats_may_lie_either_way(batch):
    for tokens in TOKENS:
        x, dy, weight = (
            operand((*batch, *shape), torch.bfloat16, "cuda")
            for shape in [(tokens, 264), (tokens, 16), (16, 264)]
        )
        for a, b in (x, weight), (dy, weight.mT), (dy.mT, x.mT):
            out = te.einsum("bmk,bnk->bmn", a, b, recipe=EXACT) if batch else te.gemm(a, b)
            assert_product(out, a.double() @ b.double().mT)


@pytest.mark.parametrize("in_fp8", [False, True])
def test_a_split_that_suits_the_bucket_drops_no_token(in_fp8):
    for bucket, short in itertools.product([3072, 6144, 23_040, 51_264], [0, 1, 2, 7, 16, 32, 48, 63]):
        a, b = (torch.ones(bucket - short, side, device="cuda", dtype=torch.bfloat16).T for side in (16, 256))
        a[:, 16:-16] = 0
        if in_fp8:
            a, b = (te.quantize(tensor, te.Format(scale="pow2")) for tensor in (a, b))
        assert (te.gemm(a, b) == 32).all(), (bucket, short)


def test_threads_with_their_own_scales_and_biases_match_the_serial_run():
    cases = [
        (
            *(operand((rows, 2048), PAIRS["tensor"][0], "cuda") for rows in (tokens, 256)),
            exact_bias((256,), "cuda"),
        )
        for tokens in [700, 700, 701, 703] * 2
    ]

    def work(a, b, bias):
        with torch.cuda.stream(torch.cuda.Stream()):
            return [te.gemm(a, b, bias=bias) for _ in range(40)]

    torch.cuda.synchronize()
    with ThreadPoolExecutor(len(cases)) as pool:
        results = list(pool.map(work, *zip(*cases, strict=True)))
    torch.cuda.synchronize()
    for (a, b, bias), repeats in zip(cases, results, strict=True):
        assert_product(repeats[0], values_of(a) @ values_of(b).T + bias)
        assert_same_bits(repeats, [te.gemm(a, b, bias=bias)] * len(repeats))


@pytest.mark.heavy
def test_the_order_of_calls_changes_no_bit():
    script = """
import hashlib, sys, torch, transformer_engine_torch as te
for tokens in sys.argv[1:]:
    torch.manual_seed(0)
    a, b = (torch.randn(side, int(tokens), device="cuda") for side in (128, 256))
    out = te.gemm(te.quantize(a), te.quantize(b), config=te.GemmConfig(torch.float32))
    print(tokens, hashlib.sha256(out.cpu().numpy().tobytes()).hexdigest())
"""
    counts = ["6081", "6100", "6128", "6144", "6145"]
    rising, falling = (
        subprocess.check_output([sys.executable, "-c", script, *order], text=True).splitlines()
        for order in (counts, counts[::-1])
    )
    assert rising == falling[::-1]
    assert len(rising) == len(counts)
