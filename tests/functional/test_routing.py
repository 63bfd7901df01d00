"""Routing against plain torch, with one list of cases for every device."""

import random

import pytest
import torch
from common import FLOATS, assert_same_bits

import transformer_engine_torch as te
from transformer_engine_torch._functional.routing_autograd import permute_rows
from transformer_engine_torch._ops import routing as ops

FP8 = [torch.float8_e4m3fn, torch.float8_e5m2]

# (tokens, experts, top-k, width): either side of every tile, and every row of the table of widths.
CASES = [
    (1, 1, 1, 1),
    (31, 8, 2, 8),
    (33, 8, 2, 16),
    (257, 4, 1, 32),
    (100, 33, 3, 64),
    (130, 16, 4, 100),
    (65, 128, 8, 128),
    (40, 257, 9, 256),
    (35, 20, 17, 520),
    (37, 8, 2, 2056),
    (9, 64, 8, 7168),
    (50, 1025, 6, 7),
    (8200, 3, 2, 4),
]


def random_ids(tokens, experts, top_k):
    return torch.rand(tokens, experts).topk(top_k).indices


def mask_of(ids, experts):
    return torch.zeros(len(ids), experts, dtype=torch.bool).scatter_(1, ids, True)


def small_integers(*shape, dtype=torch.float32):
    """Sums of their products are exact in float32, so every order of addition gives the same bits."""
    return torch.randint(-4, 5, shape).to(dtype)


def assert_same(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert torch.equal(actual.cpu().float(), expected.cpu().float())


class Reference:
    """The row, token and slot of every routed pair that has a row."""

    def __init__(self, routing, map_type="mask", rows=-1, align=1, experts=65536):
        if map_type == "mask":
            slot, token = routing.T.nonzero().T
            expert = slot
        else:
            token, slot = ((routing >= 0) & (routing < experts)).nonzero().T
            expert, order = routing[token, slot].long().sort(stable=True)
            token, slot = token[order], slot[order]
        self.counts = torch.bincount(expert, minlength=routing.shape[1] if map_type == "mask" else experts)
        padding = -self.counts % align
        self.pad_offsets = padding.cumsum(0) - padding
        row = torch.arange(len(token)) + self.pad_offsets[expert]
        natural = len(token) + int(padding.sum()) if map_type == "mask" else routing.numel()
        self.rows = rows if rows > 0 else natural
        self.row, self.token, self.slot = (each[row < self.rows] for each in (row, token, slot))
        self.tokens = len(routing)

    def permute(self, x):
        return x.new_zeros(self.rows, x.shape[1]).index_put((self.row,), x[self.token])

    def permute_probs(self, probs):
        return probs.new_zeros(self.rows).index_put((self.row,), probs[self.token, self.slot])

    def unpermute(self, rows, probs=None):
        terms = rows[self.row] if probs is None else rows[self.row] * probs[self.token, self.slot, None]
        return rows.new_zeros(self.tokens, rows.shape[1]).index_add(0, self.token, terms)


def check_with_gradients(function, reference, inputs, device):
    """Both map `inputs` to a tuple; the reference runs in float64, and is rounded once."""
    ours = [each.detach().to(device).requires_grad_() for each in inputs]
    theirs = [each.detach().double().requires_grad_() for each in inputs]
    actual, expected = function(*ours), reference(*theirs)
    seeds = [small_integers(*each.shape, dtype=each.dtype) for each in actual]
    for got, wanted, given in zip(actual, expected, inputs, strict=False):
        assert_same(got, wanted.to(given.dtype))
    torch.autograd.backward(actual, [seed.to(device) for seed in seeds])
    torch.autograd.backward(expected, [seed.double() for seed in seeds])
    for got, wanted in zip(ours, theirs, strict=True):
        assert_same(got.grad, wanted.grad.to(got.dtype))


def check_round_trip(
    routing, map_type, width, device, dtype=torch.float32, rows=-1, probs_dtype=torch.float32
):
    reference = Reference(routing, map_type, rows)
    x = torch.randn(len(routing), width).to(dtype)
    routing = routing.to(device)
    out, row_id_map = te.moe_permute(x.to(device), routing, rows, map_type=map_type)
    assert_same(out, reference.permute(x))
    check_with_gradients(
        lambda x: te.moe_permute(x, routing, rows, map_type=map_type)[:1],
        lambda x: [reference.permute(x)],
        [x],
        device,
    )
    y = small_integers(reference.rows, width, dtype=dtype)
    for inputs in [y], [y, small_integers(*routing.shape, dtype=probs_dtype)]:
        check_with_gradients(
            lambda y, probs=None: [te.moe_unpermute(y, row_id_map, probs, map_type=map_type)],
            lambda *inputs: [reference.unpermute(*inputs)],
            inputs,
            device,
        )


@pytest.mark.parametrize("map_type", ["mask", "index"])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(("tokens", "experts", "top_k", "width"), CASES)
def test_permute_and_unpermute(device, tokens, experts, top_k, width, dtype, map_type):
    ids = random_ids(tokens, experts, top_k)
    routing = mask_of(ids, experts) if map_type == "mask" else ids
    check_round_trip(
        routing, map_type, width, device, dtype, probs_dtype=dtype if top_k % 2 else torch.float32
    )


@pytest.mark.parametrize("seed", range(24))
def test_random_routings(device, seed):
    """Uneven masks; ids that repeat or are dropped; too few rows and too many."""
    choose = random.Random(seed)
    torch.manual_seed(seed)
    tokens, slots = choose.randint(1, 300), choose.randint(1, 40)
    if seed % 2:
        map_type, routing = "mask", torch.rand(tokens, slots) < choose.choice([0.02, 0.3, 1.0])
    else:
        map_type, routing = "index", torch.randint(-2, choose.choice([3, 300, 70000]), (tokens, slots))
    rows = choose.choice([-1, 0, choose.randint(1, tokens), tokens * slots + 300])
    check_round_trip(routing, map_type, choose.choice([3, 8, 24, 72]), device, choose.choice(FLOATS), rows)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_sums_are_float32(device, dtype):
    mask = mask_of(random_ids(64, 16, 8), 16)
    reference = Reference(mask)
    rows, probs = torch.randn(512, 264).to(dtype), torch.rand(64, 16)
    _, row_id_map = te.moe_permute(rows[:64].to(device), mask.to(device))
    out = te.moe_unpermute(rows.to(device), row_id_map, probs.to(device))
    expected = reference.unpermute(rows.double(), probs.double())
    torch.testing.assert_close(out.cpu().double(), expected, atol=1e-5, rtol=torch.finfo(dtype).eps / 2)


@pytest.mark.parametrize("rows", [-1, 50, 400])
@pytest.mark.parametrize("probs_dtype", FLOATS, ids=str)
def test_permute_with_probs(device, rows, probs_dtype):
    mask = torch.rand(70, 40) < 0.1
    reference = Reference(mask, rows=rows)
    check_with_gradients(
        lambda x, probs: te.moe_permute_with_probs(x, probs, mask.to(device), rows)[:2],
        lambda x, probs: [reference.permute(x), reference.permute_probs(probs)],
        [torch.randn(70, 24).bfloat16(), torch.rand(70, 40).to(probs_dtype)],
        device,
    )


@pytest.mark.parametrize("counts_on", ["device", "host", "list"])
@pytest.mark.parametrize(("experts", "align", "width"), [(5, 1, 8), (5, 16, 33), (8, 128, 264), (300, 3, 8)])
def test_padded_form(device, experts, align, width, counts_on):
    mask = torch.rand(150, experts) < 0.2
    mask[:, 1] = False
    reference = Reference(mask, align=align)
    counts = {
        "device": reference.counts.to(device),
        "host": reference.counts,
        "list": reference.counts.tolist(),
    }
    x, probs = torch.randn(150, width).bfloat16(), small_integers(150, experts)

    def permute(x, probs):
        return te.moe_permute_and_pad_with_probs(x, probs, mask.to(device), counts[counts_on], align)

    check_with_gradients(
        lambda x, probs: permute(x, probs)[:2],
        lambda x, probs: [reference.permute(x), reference.permute_probs(probs)],
        [x, probs],
        device,
    )
    _, _, row_id_map, pad_offsets, padded = permute(x.to(device), probs.to(device))
    assert_same(pad_offsets, reference.pad_offsets)
    assert_same(padded, (reference.counts + align - 1) // align * align)
    y = small_integers(reference.rows, width, dtype=torch.bfloat16)
    for inputs in [y], [y, probs]:
        check_with_gradients(
            lambda y, probs=None: [te.moe_unpermute(y, row_id_map, probs, x.shape, pad_offsets=pad_offsets)],
            lambda *inputs: [reference.unpermute(*inputs)],
            inputs,
            device,
        )


@pytest.mark.parametrize("wanted", [0, 1])
def test_one_gradient_alone(device, wanted):
    mask = torch.rand(20, 6, device=device) < 0.4
    rows, row_id_map = te.moe_permute(torch.randn(20, 16, device=device), mask, 100)
    inputs = [rows.requires_grad_(), torch.rand(20, 6, device=device, requires_grad=True)]
    both = torch.autograd.grad(te.moe_unpermute(inputs[0], row_id_map, inputs[1]).sum(), inputs)
    inputs[1 - wanted].requires_grad_(False)
    te.moe_unpermute(inputs[0], row_id_map, inputs[1]).sum().backward()
    assert_same(inputs[wanted].grad, both[wanted])


def test_unused_rows_and_slots_influence_nothing(device):
    ids = torch.tensor([[0, -1], [65536, 1], [-7, 2**40]], device=device)
    x = torch.ones(3, 8, device=device)
    rows, row_id_map = te.moe_permute(x, ids, map_type="index")
    rows[2:] = torch.nan
    probs = torch.where((ids == 0) | (ids == 1), 2.0, torch.nan).requires_grad_()
    out = te.moe_unpermute(rows.requires_grad_(), row_id_map, probs, map_type="index")
    out.sum().backward()
    assert out[:, 0].tolist() == [2, 2, 0]
    assert rows.grad[:, 0].tolist() == [2, 2, 0, 0, 0, 0]
    assert probs.grad.tolist() == [[8, 0], [0, 8], [0, 0]]


@pytest.mark.parametrize("width", [5, 48])
@pytest.mark.parametrize("dtype", FP8, ids=str)
def test_fp8_rows_keep_their_bytes(device, dtype, width):
    codes = torch.randint(0, 256, (60, width), dtype=torch.uint8)
    mask = torch.rand(60, 5) < 0.4
    x = codes.to(device).view(dtype)
    out, _ = te.moe_permute(x, mask.to(device), 300)
    assert out.dtype == dtype
    assert_same(out.view(torch.uint8), Reference(mask, rows=300).permute(codes))
    assert_same(te.moe_sort_chunks_by_index(x, [20, 40], [1, 0]).view(torch.uint8), codes.roll(40, 0))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int32, torch.int64, torch.float32], ids=str)
def test_any_non_zero_value_routes(device, dtype):
    mask = torch.rand(40, 6) < 0.5
    value = {torch.int32: -256, torch.int64: 2**32, torch.float32: 0.25}.get(dtype, 2)
    x = torch.randn(40, 4)
    out, _ = te.moe_permute(x.to(device), (mask.to(dtype) * value).to(device))
    assert_same(out, Reference(mask).permute(x))


def test_mask_of_65536_experts(device):
    check_round_trip(torch.rand(3, 65536) < 0.001, "mask", 8, device)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("experts", [0, 1, 8, 257, 1024, 1025, 65536])
def test_route_top_k(device, experts, dtype):
    ids = torch.randint(-1, experts + 1, (700, 3), dtype=dtype)
    ids[0] = torch.tensor([-1, experts, experts - 1])
    reference = Reference(ids, "index", experts=experts)
    row_id_map, counts, row_token = ops.route_top_k(ids.to(device), experts)
    assert_same(counts, reference.counts.int())
    assert_same(te.moe_tokens_per_expert(ids.to(device), experts, "index"), reference.counts)
    assert_same(row_token, torch.full((2100,), -1).index_put((reference.row,), reference.token).int())
    probs = torch.rand(700, 3).bfloat16()
    row_probs = ops.scatter_probs(probs.to(device), row_id_map, 2100)
    assert_same(row_probs, reference.permute_probs(probs).float())
    assert_same(ops.gather_probs(row_probs, row_id_map, probs.dtype), probs * ((ids >= 0) & (ids < experts)))
    rows = small_integers(2100, 8)
    assert_same(ops.sum_rows(rows.to(device), row_id_map), reference.unpermute(rows))
    check_with_gradients(
        lambda x: [permute_rows(x, row_id_map, 2100)], lambda x: [reference.permute(x)], [rows[:700]], device
    )


def test_tokens_per_expert_of_a_mask(device):
    mask = torch.rand(999, 70, device=device) < 0.3
    counts = te.moe_tokens_per_expert(mask, 70)
    assert counts.device == mask.device
    assert_same(counts, mask.sum(0))


@pytest.mark.parametrize("on_host", [False, True])
@pytest.mark.parametrize(("chunks", "width"), [(1, 1), (7, 32), (256, 12), (600, 5), (9, 1032)])
def test_sort_chunks(device, chunks, width, on_host):
    sizes, index = torch.randint(0, 6, (chunks,)), torch.randperm(chunks).int()
    tokens = int(sizes.sum())
    order = torch.cat([torch.arange(tokens).split(sizes.tolist())[i] for i in index])
    held = (sizes, index) if on_host else (sizes.to(device), index.to(device))
    x = torch.randn(tokens, width).half()
    assert_same(te.moe_sort_chunks_by_index(x.to(device), *held), x[order])
    check_with_gradients(
        lambda x, probs: te.moe_sort_chunks_by_index_with_probs(x, probs, *held),
        lambda x, probs: [x[order], probs[order]],
        [x, torch.rand(tokens)],
        device,
    )


@pytest.mark.parametrize("map_type", ["mask", "index"])
@pytest.mark.parametrize(
    ("tokens", "slots", "width"), [(0, 4, 8), (5, 0, 8), (5, 4, 0), (5, 4, 8), (0, 0, 0)]
)
@pytest.mark.parametrize("rows", [-1, 3])
def test_nothing_routed(device, tokens, slots, width, rows, map_type):
    routing = torch.full((tokens, slots), 0 if map_type == "mask" else -1)
    check_round_trip(routing, map_type, width, device, rows=rows)


def test_other_empty_inputs(device):
    x, mask = torch.zeros(0, 8, device=device), torch.zeros(0, 4, device=device)
    counts = te.moe_tokens_per_expert(mask, 4)
    assert counts.tolist() == [0] * 4
    out, probs, _, pad_offsets, padded = te.moe_permute_and_pad_with_probs(x, mask, mask, counts, 16)
    assert (out.shape, probs.shape, pad_offsets.tolist(), padded.tolist()) == ((0, 8), (0,), [0] * 4, [0] * 4)
    assert te.moe_sort_chunks_by_index(x, [], []).shape == (0, 8)
    assert te.moe_sort_chunks_by_index(x, counts, [3, 2, 1, 0]).shape == (0, 8)


def test_second_derivative_of_permute(device):
    mask = torch.rand(9, 4, device=device) < 0.5
    x = torch.randn(9, 4, device=device, requires_grad=True)
    (first,) = torch.autograd.grad(te.moe_permute(x, mask)[0].square().sum(), x, create_graph=True)
    first.sum().backward()
    assert_same(x.grad, 2.0 * mask.sum(1, keepdim=True).expand(9, 4))


@pytest.mark.parametrize("align", [1, 4])
def test_second_derivatives_through_probabilities(device, align):
    mask = torch.rand(9, 4) < 0.5
    counts = mask.sum(0)
    inputs = small_integers(9, 3), small_integers(9, 4)

    def ours(x, probs):
        rows, moved, row_id_map, pad, _ = te.moe_permute_and_pad_with_probs(
            x, probs, mask.to(device), counts, align
        )
        return te.moe_unpermute(rows * moved[:, None], row_id_map, probs, pad_offsets=pad)

    def plain(x, probs):
        return x * (probs.square() * mask).sum(1, keepdim=True)

    def curvature(function, loss, *leaves):
        leaves = [each.detach().requires_grad_() for each in leaves]
        first = torch.autograd.grad(loss(function(*leaves)), leaves, create_graph=True)
        return *first, *torch.autograd.grad(sum(each.square().sum() for each in first), leaves)

    for loss in (torch.sum, lambda y: y.square().sum()):
        actual = curvature(ours, loss, *[each.to(device) for each in inputs])
        for got, wanted in zip(
            actual, curvature(plain, loss, *[each.double() for each in inputs]), strict=True
        ):
            torch.testing.assert_close(
                got.cpu().double(), wanted, rtol=0, atol=1e-5 * wanted.abs().max().item()
            )


def any_doubles(*shape):
    """Their halves, read as float32, include NaNs and subnormals."""
    special = torch.tensor([0x3FF00000_7F800001, 0x00000001_FFFFFFFF, 0x7FE00000_00000001]).view(
        torch.float64
    )
    return torch.where(
        torch.rand(shape) < 0.5, special[torch.randint(3, shape)], torch.rand(shape).double() / 3
    )


@pytest.mark.parametrize("tokens", [0, 1, 37])
@pytest.mark.parametrize("align", [None, 8])
def test_float64_probabilities_move_bit_for_bit(device, tokens, align):
    mask = torch.rand(tokens, 5) < 0.5
    reference, x = Reference(mask, align=align or 1), torch.zeros(tokens, 2, device=device)
    probs = any_doubles(5, tokens).to(device).T.requires_grad_()
    if align:
        moved = te.moe_permute_and_pad_with_probs(x, probs, mask.to(device), mask.sum(0), align)[1]
    else:
        moved = te.moe_permute_with_probs(x, probs, mask.to(device))[1]
    seed = any_doubles(reference.rows)
    expected, gradient = torch.zeros_like(seed), torch.zeros(tokens, 5, dtype=torch.float64)
    expected[reference.row] = probs.detach().cpu()[reference.token, reference.slot]
    gradient[reference.token, reference.slot] = seed[reference.row]
    assert_same_bits([moved, *torch.autograd.grad(moved, probs, seed.to(device))], [expected, gradient])


def test_float64_probabilities_are_sorted_bit_for_bit(device):
    probs, seed = any_doubles(7).to(device).requires_grad_(), any_doubles(7).to(device)
    _, moved = te.moe_sort_chunks_by_index_with_probs(torch.zeros(7, 2, device=device), probs, [3, 4], [1, 0])
    assert_same_bits([moved, *torch.autograd.grad(moved, probs, seed)], [probs.roll(4), seed.roll(3)])


def test_float64_probabilities_weight_a_sum(device):
    x, ids = small_integers(6, 8).to(device), random_ids(6, 4, 2).to(device)
    probs = small_integers(6, 2, dtype=torch.float64).to(device).requires_grad_()
    y = te.moe_unpermute(*te.moe_permute(x, ids, map_type="index"), probs, map_type="index")
    assert_same(y, x * probs.sum(1, keepdim=True).float())
    assert_same(torch.autograd.grad(y.sum(), probs)[0], x.sum(1, keepdim=True).expand(6, 2).double())


def test_moe_mlp_takes_float64_probabilities(device):
    x, ids = torch.randn(6, 8, device=device), random_ids(6, 4, 2).to(device)
    weights = torch.randn(4, 16, 8, device=device), torch.randn(4, 8, 8, device=device)
    narrow = torch.rand(6, 2, device=device, requires_grad=True)
    wide = narrow.detach().double().requires_grad_()
    y, expected = [te.moe_mlp(x, ids, probs, *weights) for probs in (wide, narrow)]
    (y.sum() + expected.sum()).backward()
    assert_same_bits([y, wide.grad], [expected, narrow.grad.double()])


def test_ids_without_probabilities_are_summed(device):
    x = small_integers(6, 8).to(device)
    rows, row_id_map = te.moe_permute(x, random_ids(6, 4, 3).to(device), map_type="index")
    assert_same(te.moe_unpermute(rows, row_id_map, map_type="index"), 3 * x)


def test_restore_shape():
    rows, row_id_map = te.moe_permute(torch.randn(6, 4), torch.ones(6, 2), None)
    probs = torch.rand(6, 2)
    out = te.moe_unpermute(rows, row_id_map, merging_probs=probs, restore_shape=torch.Size([2, 3, 4]))
    assert_same(out, te.moe_unpermute(rows, row_id_map, probs).view(2, 3, 4))
