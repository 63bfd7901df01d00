"""Hopper's kernel for bfloat16 GEMMs with a thin output, which LoRA asks for."""

import itertools

import pytest
import torch
from common import FLOATS, assert_product, assert_same_bits, forced_engine, layouts, on_hopper, paths_taken

import transformer_engine_torch as te

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not on_hopper(), reason="needs Hopper")]


def gemm(a, b, dtype=torch.float32, **options):
    """The result, and whether the thin kernel gave it."""
    with forced_engine("sm90"), paths_taken() as taken:
        result = te.gemm(a, b, config=te.GemmConfig(dtype), **options)
    return result, taken == {"gemm_thin"}


def random_matrix(rows, columns):
    return torch.randn(rows, columns, device="cuda").bfloat16()


def among_nans(matrix, column_major=False):
    """An equal view with aligned rows or columns, and the frame of NaNs that surrounds it."""
    if column_major:
        view, frame = among_nans(matrix.T)
        return view.T, frame
    rows, columns = matrix.shape
    frame = matrix.new_full((rows + 2, columns // 8 * 8 + 24), torch.nan)
    return frame[1:-1, 8 : 8 + columns].copy_(matrix), frame


@pytest.mark.parametrize(
    ("m", "n", "k"),
    [
        (1, 1, 1),
        (1, 16, 4096),
        (77, 24, 203),
        (5, 131, 64),
        (129, 65, 1001),
        (256, 1000, 130),
        (3001, 48, 4104),
        (4500, 32, 1100),
        (16, 6150, 2999),
        (40000, 8, 700),
    ],
)
def test_any_sizes_in_either_layout(m, n, k):
    a, b = random_matrix(m, k), random_matrix(n, k)
    expected = a.double() @ b.double().T
    for index, orders in enumerate(itertools.product([False, True], repeat=2)):
        operands = [among_nans(matrix, order)[0] for matrix, order in zip((a, b), orders, strict=True)]
        dtype = FLOATS[index % 3]
        out, frame = among_nans(torch.full((m, n), torch.nan, device="cuda", dtype=dtype), index < 2)
        assert gemm(*operands, dtype, out=out)[1]
        assert_product(out, expected, 1e-5)
        assert frame.isnan().sum() == frame.numel() - out.numel()
        assert_same_bits(gemm(*operands, dtype)[0], out.contiguous())


def test_what_it_cannot_take_goes_to_the_next_engine():
    a, b, bias = random_matrix(72, 200), random_matrix(16, 200), random_matrix(1, 16)[0]
    expected = a.double() @ b.double().T
    results = [gemm(view, b) for view in layouts(a)]
    assert [is_thin for _, is_thin in results] == [True, False, False, False, True, True]
    for result, _ in results:
        assert_product(result, expected, 1e-5)
    assert_product(gemm(a, b, bias=bias)[0], expected + bias, 1e-5)
    assert_product(gemm(a[:1].expand_as(a), b)[0], expected[:1].expand_as(expected), 1e-5)
    assert not gemm(random_matrix(16384, 200), a)[1]
    assert gemm(a[:0], b)[0].shape == (0, 16)
    assert torch.equal(gemm(a[:, :0], b[:, :0])[0], torch.zeros(72, 16, device="cuda"))
