import pickle
import random

import pytest
import reference
import torch
from common import FLOATS, assert_quantized, assert_same_bits, layouts, paths_taken, uneven, values_of
from reference import E4M3, E5M2

import transformer_engine_torch as te

TUNED = [(None, None), (1, None), (1, 128), (128, 128), (1, 32)]
BLOCKS = [*TUNED, (3, 5), (None, 1), (200, 7)]
KINDS = ["fp32", "pow2", "e8m0"]
SHAPES = [
    (1, 1),
    (15, 17),
    (128, 128),
    (129, 130),
    (256, 384),
    (300, 1000),
    (2, 3, 40, 136),
    (0, 5),
    (5, 0),
    (0, 4, 4),
    (3, 0, 0),
    (200, 0),
]


def check_pair(x, format):
    straight, transposed = te.quantize_pair(x, te.Format(*format))
    assert_quantized(straight, x, format)
    assert_quantized(transposed, x.mT, format)
    assert_quantized(te.quantize(x, te.Format(*format)), x, format)
    return straight


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("block", BLOCKS, ids=str)
def test_matches_the_contract_bit_for_bit(device, block, kind):
    for index, shape in enumerate(SHAPES):
        x = uneven(shape, device, FLOATS[(index + KINDS.index(kind)) % 3])
        check_pair(x, ((E4M3, E5M2)[index % 2], block, kind))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(1, 1003), (130, 136), (700, 1000), (2100, 4104)], ids=str)
def test_the_amax_is_found_wherever_it_lies(device, shape, dtype):
    x = torch.rand(shape, device=device, dtype=dtype)
    for place in (0, x.numel() // 3, x.numel() - 1):
        for value, scale in (-896.0, 2.0), (torch.nan, torch.nan):
            x.view(-1)[place] = value
            assert te.quantize(x).scale.item() == pytest.approx(scale, rel=0, abs=0, nan_ok=True)
        x.view(-1)[place] = 0


@pytest.mark.parametrize("element", [E4M3, E5M2])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_value_rounds_to_nearest_even(device, dtype, element):
    everything = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    x = torch.where(everything.float().abs() <= torch.finfo(element).max, everything, 0).reshape(256, 256)
    assert check_pair(x.to(device), (element, (None, None), "fp32")).scale.item() == 1


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("block", [*TUNED, (3, 5)], ids=str)
def test_extremes(device, block, kind):
    above_448 = torch.nextafter(torch.tensor(448.0), torch.tensor(500.0)).item()
    for amax in (0.0, 1e-45, 1e-38, 3e38, 448.0, above_448, 500.0):
        x = (torch.rand(130, 160) * 2 - 1) * amax
        x[::2, ::16] = amax
        check_pair(x.to(device), (E4M3, block, kind))
        check_pair(x.to(device), (E5M2, block, kind))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("block", [*TUNED, (3, 5)], ids=str)
def test_a_non_finite_value_spoils_exactly_its_block(device, block, dtype):
    for bad, kind in ((torch.nan, "fp32"), (torch.inf, "pow2"), (-torch.inf, "e8m0"), (-torch.nan, "e8m0")):
        x = uneven((200, 300), device, dtype)
        x[131, 257] = bad
        quantized = check_pair(x, (E4M3, block, kind))
        assert quantized.scale.float().isnan().sum() == 1
        assert quantized.dequantize()[131, 257].isnan()


def test_every_e8m0_code_dequantizes(device):
    codes = torch.arange(256, dtype=torch.uint8, device=device).reshape(256, 1)
    ones = torch.ones(256, 32, device=device).to(E4M3)
    result = te.Quantized(ones, codes.view(torch.float8_e8m0fnu), te.Format(*reference.MX)).dequantize()
    assert result[:255, 0].tolist() == [2.0 ** (code - 127) for code in range(255)]
    assert result[255].isnan().all()


@pytest.mark.parametrize("element", [E4M3, E5M2])
@pytest.mark.parametrize("dtype", FLOATS)
def test_every_code_dequantizes(device, dtype, element):
    for shape in ((16, 16), (256, 1)):
        data = torch.arange(256, dtype=torch.uint8, device=device).view(element).reshape(shape)
        for scale in (1.0, 1.37, 2.0**-16):
            quantized = te.Quantized(data, torch.tensor([[scale]], device=device), te.Format(element))
            expected = (data.float() * quantized.scale).to(dtype)
            torch.testing.assert_close(quantized.dequantize(dtype), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("block", BLOCKS, ids=str)
def test_dequantize_takes_any_strides(device, block):
    for shape in [(2, 3, 40, 136), (300, 1000), (15, 17), (0, 5)]:
        q = te.quantize(uneven(shape, device), te.Format(block=block))
        expected = values_of(q).float()
        assert_same_bits(q.dequantize(), expected)
        for data, scale in zip(layouts(q.data.view(torch.uint8)), layouts(q.scale), strict=True):
            assert_same_bits(te.Quantized(data.view(E4M3), scale, q.format).dequantize(), expected)


@pytest.mark.parametrize("block", [*TUNED, (3, 5)], ids=str)
def test_layout_changes_nothing(device, block):
    x = uneven((2, 144, 272), device, torch.bfloat16)
    for view in [*layouts(x), x[0, 0, 0].expand(200, 136), x[0, :1].expand(3, 130, 272)]:
        check_pair(view, (E4M3, block, "fp32"))


@pytest.mark.parametrize("seed", range(8))
def test_random_shapes_strides_and_formats(device, seed):
    rng = random.Random(seed)
    for _ in range(12):
        shape = [rng.randint(1, 3) for _ in range(rng.randint(0, 2))] + [
            rng.randint(0, 300) for _ in range(2)
        ]
        block = rng.choice([*TUNED, (rng.randint(1, 140), rng.randint(1, 140))])
        x = uneven(shape, device, rng.choice(FLOATS))
        check_pair(rng.choice([x, *layouts(x)]), (rng.choice([E4M3, E5M2]), block, rng.choice(KINDS)))


def test_results_are_plain_data(device):
    quantized = te.quantize(torch.randn(4, 5, device=device, requires_grad=True))
    assert quantized.data.is_contiguous()
    assert not quantized.scale.requires_grad
    assert not quantized.dequantize().requires_grad
    for format in (reference.PER_TENSOR, reference.MX):
        x = uneven((4, 70), device)
        stored = pickle.dumps(te.quantize(x, te.Format(*format)))
        assert b"transformer_engine_torch._" not in stored
        assert_quantized(pickle.loads(stored), x, format)


@pytest.mark.cuda
def test_slow_paths_are_counted():
    x = torch.randn(256, 256, device="cuda")
    cases = [
        (x, (1, 128), set()),
        (x.T, (1, 128), set()),
        (x[:, 1:], (1, 128), {"realigned"}),
        (x, (2, 2), {"quantize_general"}),
    ]
    for view, block, expected in cases:
        with paths_taken() as taken:
            te.quantize_pair(view, te.Format(block=block))
        assert taken == expected


@pytest.mark.cuda
@pytest.mark.heavy
@pytest.mark.parametrize("shape", [(304_000, 7168), (8_388_609, 32)], ids=str)
@pytest.mark.parametrize("format", [reference.PER_TENSOR, reference.VECTOR_128], ids=["tensor", "1x128"])
def test_huge_inputs_are_right_to_the_last_row(shape, format):
    x = torch.empty(shape, device="cuda", dtype=torch.bfloat16).uniform_(-1, 1)
    x[-1, -1] = 3
    straight, transposed = te.quantize_pair(x, te.Format(*format))
    start = (shape[0] - 200) // 128 * 128
    assert_same_bits(straight.data[start:], reference.quantize(x[start:], format)[0])
    assert_same_bits(transposed.data[:, start:], reference.quantize(x[start:].T, format)[0])
    assert straight.dequantize(torch.bfloat16)[-1, -1] == 3


ONES = torch.ones(4, 6)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: te.quantize(torch.ones(3)), ValueError, r"x has shape \[3\].*two axes"),
        (lambda: te.quantize(ONES.double()), TypeError, "x is torch.float64.*torch.float32"),
        (lambda: te.quantize([[1.0]]), TypeError, "x is a list"),
        (lambda: te.quantize(ONES.to_sparse()), TypeError, "x is sparse"),
        (lambda: te.quantize(ONES, E4M3), TypeError, "format is .*te.Format"),
        (lambda: te.Format(torch.float16), TypeError, "dtype is torch.float16"),
        (lambda: te.Format(block=(0, 1)), ValueError, "a side of block is 0"),
        (lambda: te.Format(block=(1, 2, 3)), ValueError, "two sides"),
        (lambda: te.Format(block=128), TypeError, "block is 128"),
        (lambda: te.Format(scale="fp16"), ValueError, "scale is 'fp16'"),
        (lambda: te.quantize(ONES).dequantize(torch.int32), TypeError, "dtype is torch.int32"),
        (
            lambda: te.Quantized(ONES.to(E4M3), ONES, te.Format()).dequantize(),
            ValueError,
            r"\[4, 6\].*\[1, 1\]",
        ),
        (
            lambda: te.Quantized(ONES.to(E5M2), ONES[:1, :1], te.Format()).dequantize(),
            TypeError,
            "data.*e5m2",
        ),
    ],
)
def test_bad_input_is_named(call, error, words):
    with pytest.raises(error, match=words):
        call()
