"""`te.rotary`, and the norm that runs apart from any product, against float64."""

import itertools

import pytest
import reference
import torch
from common import FLOATS, assert_same_bits, layouts, leaf, paths_taken, relative_error, step, uneven
from lone_nodes import normalize, rotate_projections

import transformer_engine_torch as te
from transformer_engine_torch._plan import plan


def spec_of(kind, width, device, dtype):
    gain, shift = leaf((width,), device, dtype), leaf((width,), device, dtype)
    return {
        None: None,
        "rms": te.NormSpec(gain, eps=0.1),
        "layer": te.NormSpec(gain, shift, kind="layer"),
        "offset": te.NormSpec(gain, weight_offset=1.0),
        "bare": te.NormSpec(None),
    }[kind]


def affine_of(*specs):
    return [each for spec in specs if spec for each in (spec.weight, spec.bias) if each is not None]


def assert_rounded(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        assert result.shape == wanted.shape
        assert relative_error(result, wanted.double()) < torch.finfo(result.dtype).eps + 1e-5


def check_rotary(q, k, cos, sin, norms=(None, None), interleaved=False, function=te.rotary):
    leaves = [each for each in (q, k, *affine_of(*norms)) if each.requires_grad]
    dy = uneven((*q.shape[:-2], q.shape[-2] + k.shape[-2], q.shape[-1]), q.device, q.dtype)
    outputs = function(q, k, cos, sin, q_norm=norms[0], k_norm=norms[1], interleaved=interleaved)
    assert [(each.shape, each.dtype) for each in outputs] == [(each.shape, each.dtype) for each in (q, k)]
    normed = map(reference.norm, (q.double(), k.double()), norms)
    expected = torch.cat(
        [reference.rotary(each, cos.double(), sin.double(), interleaved) for each in normed], -2
    )
    assert_rounded(
        step(lambda: torch.cat(outputs, -2), leaves, dy), step(lambda: expected, leaves, dy.double())
    )


def operands(leading, width, turning, device, dtype, table_leading=None):
    q, k = (leaf((*leading, heads, width), device, dtype) for heads in (6, 2))
    table = (*(leading[-1:] if table_leading is None else table_leading), turning)
    return q, k, torch.randn(table, device=device), torch.randn(table, device=device)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("norms", [(None, None), ("rms", "offset"), ("bare", None)], ids=str)
@pytest.mark.parametrize(("tokens", "width", "turning"), [(37, 128, 128), (37, 96, 32), (3000, 256, 64)])
def test_everything_in_bfloat16(device, tokens, width, turning, norms, interleaved):
    """A GPU thread then takes several heads."""
    q, k = (leaf((2, tokens, heads, width), device, torch.bfloat16) for heads in (7, 1))
    cos, sin = torch.randn(2, tokens, turning, device=device).bfloat16()
    check_rotary(
        q, k, cos, sin, [spec_of(each, width, device, torch.bfloat16) for each in norms], interleaved
    )


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    "norms", [(None, None), ("rms", "rms"), ("layer", None), ("bare", "offset")], ids=str
)
@pytest.mark.parametrize(("width", "turning"), [(128, 128), (96, 32), (80, 20), (7, 6), (6, 0), (576, 64)])
def test_rotary(device, width, turning, norms, interleaved):
    for dtype, leading in zip(FLOATS, [(2, 37), (3, 200), (5,)], strict=True):
        specs = [spec_of(kind, width, device, dtype) for kind in norms]
        check_rotary(*operands(leading, width, turning, device, dtype), specs, interleaved)


@pytest.mark.parametrize("table", [(5,), (1, 5), (3, 5), (2, 1, 5), (2, 3, 5), (1, 1, 5), (3, 1)], ids=str)
def test_tables_broadcast_over_the_leading_axes(device, table):
    q, k, cos, sin = operands((2, 3, 5), 16, 16, device, torch.bfloat16, table)
    check_rotary(q, k, cos.bfloat16(), sin.bfloat16())


@pytest.mark.parametrize("leading", [(0, 4), (2, 0)])
def test_no_tokens_give_zero_gradients(device, leading):
    check_rotary(
        *operands(leading, 16, 16, device, torch.float32), [spec_of("layer", 16, device, torch.float32)] * 2
    )


def test_any_strides(device):
    q, k, cos, sin = operands((2, 9), 32, 32, device, torch.bfloat16)
    norms = spec_of("rms", 32, device, torch.bfloat16), None
    heads_first = q.detach().transpose(1, 2).contiguous().transpose(1, 2)
    for view, table in [*zip(layouts(q.detach()), layouts(cos), strict=True), (heads_first, cos)]:
        check_rotary(view.requires_grad_(), k, table, sin, norms)


@pytest.mark.parametrize("sums_outputs", [False, True])
@pytest.mark.parametrize("kinds", [(None, None), ("rms", "layer")], ids=str)
@pytest.mark.parametrize("leading", [(2, 9), (1, 9), (3, 1)], ids=str)
def test_projections_give_the_bits_of_their_views(device, monkeypatch, leading, kinds, sums_outputs):
    schedules = torch, "Tensor" if sums_outputs else ""
    monkeypatch.setattr(plan, "SUMMING_SCHEDULES", schedules)
    merged, cos = leaf((*leading, 10 * 32), device, torch.bfloat16), uneven((leading[1], 32), device)
    specs = [spec_of(kind, 32, device, torch.bfloat16) for kind in kinds]
    tables, leaves = (cos, cos.sin()), affine_of(*specs)
    q, k, _ = merged.split([6 * 32, 2 * 32, 2 * 32], -1)
    views = te.rotary(
        q.unflatten(-1, (6, 32)), k.unflatten(-1, (2, 32)), *tables, q_norm=specs[0], k_norm=specs[1]
    )
    both = [each.transpose(1, 2) for each in views], rotate_projections(q, k, *tables, *specs, 32)
    assert [each.stride() for each in both[0]] == [each.stride() for each in both[1]]
    for memory_format in (torch.preserve_format, torch.contiguous_format):
        dys = [torch.randn_like(each, memory_format=memory_format) for each in both[0]]
        results = [
            [*each, *torch.autograd.grad(each, [merged, *leaves], dys, retain_graph=True)] for each in both
        ]
        assert_same_bits(*results)


def test_any_operand_may_be_frozen(device):
    q, k, cos, sin = operands((2, 9), 32, 32, device, torch.float32)
    norms = [spec_of(kind, 32, device, torch.float32) for kind in ("layer", "rms")]
    leaves = [q, k, *affine_of(*norms)]
    for trained in leaves:
        for each in leaves:
            each.requires_grad_(each is trained)
        check_rotary(q, k, cos, sin, norms)


def test_only_a_norm_saves_its_heads(device):
    q, k, cos, sin = operands((2, 9), 32, 32, device, torch.float32)
    rotated = te.rotary(q, k, cos, sin, k_norm=te.NormSpec(None))
    saved = rotated[0].grad_fn.saved_tensors
    assert [any(each is given for each in saved) for given in (q, k)] == [False, True]


@pytest.mark.heavy
@pytest.mark.parametrize("dynamic", [False, True])
def test_it_compiles(device, dynamic):
    torch.compiler.reset()
    compiled = torch.compile(te.rotary, fullgraph=True, dynamic=dynamic)
    for leading in (2, 9), (3, 20):
        norms = [spec_of(kind, 32, device, torch.bfloat16) for kind in ("layer", None)]
        check_rotary(*operands(leading, 32, 16, device, torch.bfloat16), norms, function=compiled)


@pytest.mark.cuda
def test_views_of_one_product_are_read_in_chunks_and_repeat():
    merged, gain, cos = (
        leaf((4, 3000, 12, 128), "cuda", torch.bfloat16),
        leaf((128,), "cuda"),
        uneven((3000, 128), "cuda"),
    )

    def run():
        q, k = te.rotary(merged[:, :, :8], merged[:, :, 8:10], cos, cos, q_norm=te.NormSpec(gain))
        return torch.autograd.grad([q, k], [merged, gain], [q, k])

    with paths_taken() as taken:
        assert_same_bits(run(), run())
    assert not taken
    with paths_taken() as taken:
        te.rotary(merged, merged, cos[:, :4], cos[:, :4])
    assert taken == {"elementwise"}


@pytest.mark.parametrize("kind", ["rms", "layer", "offset", "bare"])
@pytest.mark.parametrize("shape", [(2, 150, 256), (3, 50), (0, 8), (5, 8200), (4500, 24)], ids=str)
def test_a_norm_apart_with_its_residual(device, kind, shape):
    for dtype, residual_type in itertools.product(FLOATS, [None, torch.float32]):
        x, spec = leaf(shape, device, dtype), spec_of(kind, shape[-1], device, dtype)
        residual = [leaf(shape, device, residual_type)] if residual_type else []
        leaves, dy = [x, *affine_of(spec), *residual], uneven(shape, device, residual_type or dtype)
        y, expected = (
            normalize(x, spec, dtype, *residual),
            reference.norm(x.double(), spec) + sum(residual),
        )
        assert y.dtype == dy.dtype
        assert_rounded(step(lambda y=y: y, leaves, dy), step(lambda y=expected: y, leaves, dy.double()))


Q, COS = torch.ones(2, 5, 3, 8), torch.ones(5, 8)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: te.rotary(Q[0, 0], Q, COS, COS), ValueError, r"q has shape \[3, 8\]"),
        (lambda: te.rotary(Q, Q[:1], COS, COS), ValueError, r"k has shape \[1, 5, 3, 8\]"),
        (lambda: te.rotary(Q, Q.double(), COS, COS), TypeError, "dtype of k"),
        (lambda: te.rotary(Q, Q, COS[:4], COS[:4]), ValueError, r"cos has shape \[4, 8\]"),
        (lambda: te.rotary(Q, Q, Q, Q), ValueError, r"cos has shape \[2, 5, 3, 8\]"),
        (lambda: te.rotary(Q, Q, COS, COS[:, :4]), ValueError, "sin has shape"),
        (lambda: te.rotary(Q, Q, COS[:, :3], COS[:, :3]), ValueError, "cos has 3 channels"),
        (lambda: te.rotary(Q[..., :4], Q[..., :4], COS, COS), ValueError, "at most the 4 of q"),
        (lambda: te.rotary(Q, Q, COS, COS.clone().requires_grad_()), ValueError, "sin requires a gradient"),
        (lambda: te.rotary(Q, Q, COS, COS, k_norm=te.NormSpec(COS[:, 0])), ValueError, "k_norm.weight"),
        (lambda: te.rotary(Q, Q, COS, COS, q_norm="rms"), TypeError, "q_norm is a str"),
        (lambda: te.rotary(Q, Q, COS, COS, interleaved="yes"), TypeError, "interleaved is 'yes'"),
    ],
)
def test_bad_input_is_named(call, error, words):
    with pytest.raises(error, match=words):
        call()
