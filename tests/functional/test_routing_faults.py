"""Routing with bad arguments, odd layouts, huge sizes, streams, graphs and the compiler."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from common import no_host_sync

import transformer_engine_torch as te
from transformer_engine_torch._functional.routing_autograd import permute_rows
from transformer_engine_torch._ops import routing as ops

EXPERTS = 16


def make_inputs(device, tokens=48, width=64, top_k=8, dtype=torch.bfloat16):
    probs = torch.rand(tokens, EXPERTS, device=device)
    ids = probs.topk(top_k).indices
    mask = torch.zeros_like(probs, dtype=torch.bool).scatter_(1, ids, True)
    x = torch.randn(tokens, width, device=device).to(dtype)
    return [x, probs, mask, ids, torch.randperm(EXPERTS, device=device)]


def forward(x, probs, mask, ids, order):
    """Every function that needs no host."""
    rows, row_probs, by_mask = te.moe_permute_with_probs(x, probs, mask, ids.numel())
    counts = te.moe_tokens_per_expert(mask, EXPERTS)
    chunks, chunk_probs = te.moe_sort_chunks_by_index_with_probs(rows, row_probs, counts, order)
    listed, by_index = te.moe_permute(x, ids, map_type="index")
    top_k_map, _, row_token = ops.route_top_k(ids, EXPERTS)
    weighted = te.moe_unpermute(chunks, by_mask, probs, x.shape)
    plain = te.moe_unpermute(listed, by_index, map_type="index")
    return weighted, chunk_probs, plain, permute_rows(x, top_k_map, ids.numel()), by_mask, by_index, row_token


def step(x, probs, *rest, function=forward):
    """Outputs and gradients. Each use of `x` is differentiated alone, so no sum is reordered."""
    x, probs = x.detach().requires_grad_(), probs.detach().requires_grad_()
    outputs = function(x, probs, *rest)
    results = [each.detach() for each in outputs]
    for out in outputs[:4]:
        gradients = torch.autograd.grad(
            out, [x, probs], out.detach(), retain_graph=True, materialize_grads=True
        )
        results += gradients
    return results


def assert_all_equal(actual, expected):
    for position, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        assert torch.equal(got, wanted), position


def shifted(tensor, offset):
    return tensor.new_empty(tensor.numel() + offset)[offset:].view(tensor.shape).copy_(tensor)


LAYOUTS = {
    "transposed": lambda t: t.transpose(0, -1).contiguous().transpose(0, -1),
    "every second column": lambda t: t.repeat_interleave(2, -1)[..., ::2],
    "wider rows": lambda t: torch.cat([t, t], -1)[..., : t.shape[-1]],
    **{f"offset {offset}": lambda t, offset=offset: shifted(t, offset) for offset in (1, 3, 8)},
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout(device, layout, dtype):
    change = LAYOUTS[layout]
    inputs = make_inputs(device, tokens=20, width=328, dtype=dtype)
    assert_all_equal(step(*map(change, inputs)), step(*inputs))
    x, probs, mask, _, order = inputs
    rows, row_id_map = te.moe_permute(x, mask)

    def consume(rows, probs, row_id_map, gradient, sizes):
        leaves = [rows.detach().requires_grad_(), probs.detach().requires_grad_()]
        out = te.moe_unpermute(leaves[0], row_id_map, leaves[1])
        return (
            out,
            *torch.autograd.grad(out, leaves, gradient),
            te.moe_sort_chunks_by_index(rows, sizes, order),
        )

    arguments = rows, probs, row_id_map, torch.randn_like(x), mask.sum(0)
    assert_all_equal(consume(*map(change, arguments)), consume(*arguments))


def test_gradient_of_a_sum_has_stride_zero(device):
    x, probs, *rest = make_inputs(device)
    leaves = [x.requires_grad_(), probs.requires_grad_()]
    for out in forward(*leaves, *rest)[:4]:
        options = {"retain_graph": True, "materialize_grads": True}
        dense = torch.autograd.grad(out, leaves, torch.ones_like(out), **options)
        assert_all_equal(torch.autograd.grad(out.sum(), leaves, **options), dense)


def test_determinism(device):
    inputs = make_inputs(device, tokens=128, width=32)
    first = step(*inputs)
    for _ in range(100 if device == "cuda" else 5):
        assert_all_equal(step(*inputs), first)


def test_garbage_in_a_map_stays_in_bounds(device):
    """Rows and probabilities lie inside buffers of NaN, so a stray read would show."""
    x, probs = (torch.full((30, 8), torch.nan, device=device)[10:20].fill_(1) for _ in range(2))
    values = torch.tensor([-(2**31), -1, 0, 3, 7, 8, 9, 10, 12, 2**31 - 1], dtype=torch.int32, device=device)
    row_id_map = values[torch.randint(0, 10, (11, 8, 2), device=device)]
    for pad_offsets in None, torch.tensor([-(2**63), 2**63 - 1, -1, 0, 1, 9, 2**31, 2**32], device=device):
        out = te.moe_unpermute(
            x.requires_grad_(), row_id_map, probs.requires_grad_(), pad_offsets=pad_offsets
        )
        _, of_probs = torch.autograd.grad(out.sum(), [x, probs])
        assert out.isfinite().all()
        assert of_probs.isfinite().all()


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("sizes", "index", "expected"),
    [
        ([2, 2, 2], [2, 2, 0], [5, 6, 1, 2, 0, 0]),
        ([2, 2, 2], [-1, 3, 1], [3, 4, 0, 0, 0, 0]),
        ([-5, 2, 2**62], [2, 1, 0], [3, 4, 5, 6, 1, 2]),
        ([1, 1, 1], [2, 1, 0], [3, 2, 1, 0, 0, 0]),
    ],
)
def test_bad_chunks_on_the_gpu(sizes, index, expected):
    x = torch.arange(1.0, 7.0, device="cuda").view(6, 1).requires_grad_()
    out = te.moe_sort_chunks_by_index(x, torch.tensor(sizes).cuda(), torch.tensor(index).cuda())
    out.backward(out.detach())
    assert out.flatten().tolist() == expected
    assert x.grad.flatten().tolist() == [row * (row in expected) for row in range(1, 7)]


@pytest.mark.cuda
@pytest.mark.parametrize(("counts", "rows"), [([-3, 1], 4), ([2**40, 3], 8)])
def test_bad_counts_on_the_gpu(counts, rows):
    x = torch.ones(3, 2, device="cuda")
    out, probs, *_ = te.moe_permute_and_pad_with_probs(x, x, x, torch.tensor(counts).cuda(), 4)
    assert out[:, 0].tolist() == probs.tolist() == ([1, 1, 1, 0] * 2)[:rows]


@pytest.mark.heavy
@pytest.mark.parametrize("map_type", ["mask", "index"])
@pytest.mark.parametrize(
    ("device", "tokens"),
    [
        ("cpu", 65_537),
        *[pytest.param("cuda", tokens, marks=pytest.mark.cuda) for tokens in (65_537, 8_388_609)],
    ],
)
def test_many_narrow_rows(device, tokens, map_type):
    x = torch.randn(tokens, 32, device=device, dtype=torch.bfloat16)
    ids = torch.randint(0, 4, (tokens, 1), device=device)
    routing = ids if map_type == "index" else ids == torch.arange(4, device=device)
    out, row_id_map = te.moe_permute(x, routing, tokens, map_type=map_type)
    assert torch.equal(out, x[ids.flatten().argsort(stable=True)])
    assert torch.equal(te.moe_unpermute(out, row_id_map, map_type=map_type), x)
    assert torch.equal(te.moe_sort_chunks_by_index(x, [tokens - 7, 7], [1, 0]), x.roll(7, 0))


@pytest.mark.cuda
@pytest.mark.heavy
def test_more_than_two_billion_elements():
    x, probs, mask, _, _ = make_inputs("cuda", tokens=38_000, width=7168)
    token = mask.T.nonzero()[:, 1]
    rows, row_id_map = te.moe_permute(x, mask, len(token))
    assert rows.numel() > 2**31
    assert torch.equal(rows[-5000:], x[token[-5000:]])
    assert torch.equal(
        te.moe_sort_chunks_by_index(rows, [9, len(token) - 9], [1, 0])[-18:], rows[list(range(-9, 9))]
    )
    out = te.moe_unpermute(rows.requires_grad_(), row_id_map, probs.fill_(0.125).requires_grad_())
    assert torch.equal(out, x)
    out.backward(x)
    assert torch.equal(rows.grad[-5000:], x[token[-5000:]] / 8)
    torch.testing.assert_close(probs.grad, x.float().square().sum(1, keepdim=True) * mask, rtol=1e-4, atol=0)


@pytest.mark.cuda
def test_streams_and_a_new_thread():
    inputs = [make_inputs("cuda", tokens=2000) for _ in range(2)]
    expected = [step(*each) for each in inputs]
    torch.cuda.synchronize()

    def on_a_side_stream(arguments):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(1_000_000)  # Work on any other stream would run ahead of the copies.
            results = step(*[each.clone() for each in arguments])
            torch.cuda.current_stream().synchronize()
            return results

    with ThreadPoolExecutor(2) as pool:
        for actual, wanted in zip(pool.map(on_a_side_stream, inputs), expected, strict=True):
            assert_all_equal(actual, wanted)


@pytest.mark.cuda
def test_the_host_never_waits():
    inputs = make_inputs("cuda")
    x, probs, mask, _, _ = inputs
    counts = mask.sum(0).cpu()

    def run():
        padded = te.moe_permute_and_pad_with_probs(x, probs, mask, counts, 16)
        return *step(*inputs), *padded, te.moe_sort_chunks_by_index(x, [40, 8], [1, 0])

    expected = run()
    with no_host_sync():
        actual = run()
    assert_all_equal(actual, expected)


@pytest.mark.cuda
def test_cuda_graph_replays_with_new_routing():
    inputs = make_inputs("cuda")
    step(*inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step(*inputs)
    for routed_experts in EXPERTS, 1, 0:
        for held, fresh in zip(inputs, make_inputs("cuda"), strict=True):
            held.copy_(fresh)
        inputs[2][:, routed_experts:] = False
        inputs[3].masked_fill_(inputs[3] >= routed_experts, -1)
        torch.cuda.empty_cache()
        graph.replay()
        assert_all_equal(captured, step(*inputs))


@pytest.mark.heavy
def test_compiles_whole_with_changing_token_counts(device):
    torch.compiler.reset()
    compiled = torch.compile(forward, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    with (
        torch._dynamo.config.patch(recompile_limit=2),
        torch._functorch.config.patch(donated_buffer=False),  # `step` keeps the graph.
    ):
        for tokens in 32, 48, 17, 100:
            inputs = make_inputs(device, tokens)
            assert_all_equal(step(*inputs, function=compiled), step(*inputs))


@pytest.mark.heavy
def test_opcheck(device):
    x, probs, mask, ids, order = make_inputs(device, tokens=6, width=8)
    rows, row_probs, row_id_map, pad_offsets, _ = te.moe_permute_and_pad_with_probs(
        x, probs, mask, mask.sum(0), 4
    )
    calls = [
        ("route_tokens", mask, False, 20),
        ("route_tokens", ids, True, 0),
        ("count_tokens", ids, True, EXPERTS),
        ("route_top_k", ids, 9),
        ("scatter_rows", x, row_id_map, 90, pad_offsets),
        ("sum_rows", rows, row_id_map, pad_offsets, probs),
        ("sum_rows_backward", x, rows, row_id_map, pad_offsets, probs, len(rows)),
        ("scatter_probs", probs, row_id_map, 90),
        ("gather_probs", row_probs, row_id_map, torch.bfloat16),
        ("order_chunks", mask.sum(0), order, 48, x.device),
        ("take_rows", x, order.int()),
    ]
    for name, *arguments in calls:
        results = torch.library.opcheck(getattr(torch.ops._te, name).default, tuple(arguments))
        assert set(results.values()) == {"SUCCESS"}, name


X = torch.zeros(4, 8)
MASK = torch.ones(4, 2, dtype=torch.bool)
PROBS = torch.ones(4, 2)
MAP = torch.zeros(5, 2, 2, dtype=torch.int32)
PAD = te.moe_permute_and_pad_with_probs
SORT = te.moe_sort_chunks_by_index

BAD_VALUES = {
    "inp has shape [8]; it must have 2 axes": lambda: te.moe_permute(X[0], MASK),
    "routing_map has shape [3, 2]; it must have shape [4, 2]": lambda: te.moe_permute(X, MASK[:3]),
    "map_type is 'list'": lambda: te.moe_permute(X, MASK, map_type="list"),
    "num_out_tokens is 2147483648": lambda: te.moe_permute(X, MASK, 2**31),
    "routing_map is on meta but inp is on cpu": lambda: te.moe_permute(X, MASK.to("meta")),
    "probs has shape [4, 8]; it must have shape [4, 2]": lambda: te.moe_permute_with_probs(X, X, MASK),
    "tokens_per_expert[1] is 3; it must be 4": lambda: PAD(X, PROBS, MASK, [4, 3], 4),
    "tokens_per_expert has shape [1]": lambda: PAD(X, PROBS, MASK, [4], 4),
    "align_size is 0": lambda: PAD(X, PROBS, MASK, [4, 4], 0),
    "row_id_map has shape [2, 2]": lambda: te.moe_unpermute(X, MAP[0]),
    "merging_probs has shape [4, 8]": lambda: te.moe_unpermute(X, MAP, X),
    "restore_shape is [5, 8]; it must hold 4 tokens": lambda: te.moe_unpermute(X, MAP, None, (5, 8)),
    "pad_offsets has shape [2, 2]": lambda: te.moe_unpermute(X, MAP, pad_offsets=MAP[0]),
    "needs map_type='mask'": lambda: te.moe_unpermute(X, MAP, map_type="index", pad_offsets=MAP[0, 0]),
    "num_experts is 3; it must be 2": lambda: te.moe_tokens_per_expert(MASK, 3),
    "num_experts is 65537": lambda: te.moe_tokens_per_expert(MASK.int(), 65537, "index"),
    "split_sizes sums to 3; it must sum to the 4 rows": lambda: SORT(X, [1, 2], [0, 1]),
    "split_sizes[0] is -1": lambda: SORT(X, [-1, 5], [0, 1]),
    "sorted_index[1] is 0; it must hold each of 0 to 1 once": lambda: SORT(X, [2, 2], [0, 0]),
    "sorted_index[0] is 2": lambda: SORT(X, [2, 2], [2, 0]),
    "sorted_index has shape [1]": lambda: SORT(X, [2, 2], [0]),
    "it must have shape [4]": lambda: te.moe_sort_chunks_by_index_with_probs(X, PROBS, [4], [0]),
}
BAD_TYPES = {
    "inp is torch.float64": lambda: te.moe_permute(X.double(), MASK),
    "inp is torch.float8_e5m2": lambda: te.moe_unpermute(X.to(torch.float8_e5m2), MAP),
    "routing_map is torch.bool": lambda: te.moe_permute(X, MASK, map_type="index"),
    "num_out_tokens is a float": lambda: te.moe_permute(X, MASK, 8.0),
    "probs is a NoneType": lambda: te.moe_permute_with_probs(X, None, MASK),
    "an item of split_sizes is a float": lambda: SORT(X, [4.0], [0]),
}


@pytest.mark.parametrize("message", [*BAD_VALUES, *BAD_TYPES])
def test_bad_arguments(message):
    with pytest.raises(ValueError if message in BAD_VALUES else TypeError, match=re.escape(message)):
        (BAD_VALUES | BAD_TYPES)[message]()


@pytest.mark.cuda
def test_host_values_beside_gpu_rows_are_checked():
    with pytest.raises(ValueError, match="routing_map is on cpu but inp is on cuda:0"):
        te.moe_permute(X.cuda(), MASK)
    with pytest.raises(ValueError, match=r"sorted_index\[1\] is 0"):
        SORT(X.cuda(), torch.tensor([2, 2]).cuda(), [0, 0])
    with pytest.raises(ValueError, match=r"tokens_per_expert\[0\] is 5; it must be 0 to 4"):
        PAD(X.cuda(), PROBS.cuda(), MASK.cuda(), [5, 4], 4)
