import pytest
import reference
import torch
from common import (
    RECIPES,
    STATELESS,
    assert_product,
    assert_same_bits,
    leaf,
    on_hopper,
    paths_taken,
    relative_error,
    step,
    uneven,
)

import transformer_engine_torch as te


@pytest.mark.parametrize("recipe", STATELESS)
def test_each_expert_is_quantized_as_its_own_layer(engine_device, recipe):
    x, w = leaf((3, 2, 70, 136), engine_device), leaf((3, 136, 200), engine_device)
    x.data[1] *= 7
    dy = uneven((3, 2, 70, 200), engine_device)
    results = step(lambda: te.einsum("EBCM,EMH->EBCH", x, w, recipe=RECIPES[recipe]), [x, w], dy)
    y, dx, dw, _ = reference.linear(x.flatten(1, 2), w.mT, None, dy.flatten(1, 2), recipe)
    for result, expected in zip(results, (y.view(dy.shape), dx.view(x.shape), dw.mT), strict=True):
        assert_product(result, expected)


@pytest.mark.parametrize(
    ("equation", "a", "b"),
    [
        ("ik,kj->ij", (20, 40), (40, 30)),
        ("bhqd,bhkd->bhkq", (2, 3, 20, 16), (2, 3, 24, 16)),
        ("abc,cbd->da", (20, 5, 8), (8, 5, 30)),
        (" i k , j k ", (20, 40), (30, 40)),
        ("...ik,...kj->...ij", (2, 1, 20, 16), (3, 16, 24)),
        ("...k,jk", (2, 10, 16), (24, 16)),
        ("...k,...k->k", (20, 300), (20, 300)),
        ("i,j->ji", (30,), (40,)),
        ("ijx,jky->ki", (20, 16, 3), (16, 24, 2)),
        ("ij,ij->ij", (12, 20), (12, 20)),
        ("bik,bkj->bij", (0, 4, 5), (0, 5, 6)),
        ("ik,kj->ij", (4, 0), (0, 6)),
    ],
)
def test_einsum_follows_torch(device, equation, a, b):
    a, b = leaf(a, device), leaf(b, device)
    dy = torch.randn_like(torch.einsum(equation, a, b))
    expected = step(lambda: torch.einsum(equation, a, b), [a, b], dy)
    for result, wanted in zip(step(lambda: te.einsum(equation, a, b), [a, b], dy), expected, strict=True):
        assert (result.shape, result.dtype) == (wanted.shape, wanted.dtype)
        assert relative_error(result, wanted.double()) < 0.11


@pytest.mark.parametrize("recipe", [None, *STATELESS])
def test_scaled_dot_general_orders_its_axes(device, recipe):
    lhs, rhs = leaf((6, 20, 3, 24), device, torch.bfloat16), leaf((24, 3, 6, 40), device)
    dimensions, dy = (((3, 0), (0, 2)), ((2,), (1,))), uneven((3, 20, 40), device)
    results = step(
        lambda: te.scaled_dot_general(lhs, rhs, dimensions, recipe=RECIPES.get(recipe)), [lhs, rhs], dy
    )
    x, w = lhs.permute(2, 1, 0, 3).flatten(2), rhs.permute(1, 3, 2, 0).flatten(2)
    y, dx, dw, _ = reference.linear(x, w, None, dy, recipe or "mxfp8")
    expected = (y, dx.unflatten(2, (6, 24)).permute(2, 1, 0, 3), dw.unflatten(2, (6, 24)).permute(3, 0, 2, 1))
    assert [result.dtype for result in results] == [torch.float32, torch.bfloat16, torch.float32]
    for result, wanted in zip(results, expected, strict=True):
        assert_product(result, wanted)


def test_a_plain_matrix_product_is_a_linear_layer(device):
    x, w = uneven((30, 40), device), uneven((20, 40), device)
    assert_same_bits(te.einsum("mk,nk->mn", x, w), te.linear(x, w))


@pytest.mark.cuda
@pytest.mark.skipif(not on_hopper(), reason="needs Hopper")
@pytest.mark.parametrize("recipe", ["current", "row", "block"])
def test_batches_run_on_fp8_units_in_one_launch_each(recipe):
    x, w = leaf((8, 200, 256), "cuda"), leaf((8, 256, 384), "cuda")
    before = te.path_counts()["gemm_sm90"]
    with paths_taken() as taken:
        te.einsum("ecm,emh->ech", x, w, recipe=RECIPES[recipe]).backward(uneven((8, 200, 384), "cuda"))
    assert taken == {"gemm_sm90"}
    assert te.path_counts()["gemm_sm90"] == before + 3


A, B = torch.ones(4, 6), torch.ones(6, 5)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: te.einsum("ik->i", A, B), ValueError, "1 operands"),
        (lambda: te.einsum("ii,kj->ij", A, B), ValueError, "repeats an index in 'ii'"),
        (lambda: te.einsum("ik,kj->ii", A, B), ValueError, "repeats an index in 'ii'"),
        (lambda: te.einsum("ik,kj->iz", A, B), ValueError, "'z' in its output"),
        (lambda: te.einsum("i1,1j->ij", A, B), ValueError, "term 'i1'"),
        (lambda: te.einsum("ik,kj->ij->", A, B), ValueError, "term 'ij->'"),
        (lambda: te.einsum("ikl,kj->ij", A, B), ValueError, r"a has shape \[4, 6\].*'ikl'"),
        (lambda: te.einsum("ik,jk->ij", A, B), ValueError, "'k' has size 6 in a but 5 in b"),
        (lambda: te.einsum(None, A, B), TypeError, "equation is None"),
        (lambda: te.einsum("ik,kj->ij", A, B, recipe=te.DelayedScaling()), ValueError, "DelayedScaling"),
        (lambda: te.scaled_dot_general(A, B, ((1,), (0,))), TypeError, "dimension_numbers"),
        (lambda: te.scaled_dot_general(A, B, (((1,), (1,)), ((), ()))), ValueError, "axis 1 of lhs"),
        (lambda: te.scaled_dot_general(A, B, (((1,), (0,)), ((1,), (0,)))), ValueError, r"repeats.*\[1, 1\]"),
        (lambda: te.scaled_dot_general(A, B, (((1,), ()), ((), ()))), ValueError, "as many axes"),
        (lambda: te.scaled_dot_general(A, B, (((5,), (0,)), ((), ()))), ValueError, "2 axes"),
    ],
)
def test_bad_input_is_named(call, error, words):
    with pytest.raises(error, match=words):
        call()
