"""Microbatches whose weight gradients are added to `.grad` by their GEMMs."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
from common import leaf, relative_error
from layer_kinds import KINDS, function_of, operands_of
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import transformer_engine_torch as te
from transformer_engine_torch._plan import accumulation, cache

WEIGHTS = dict(zip(KINDS, [1, 1, 1, 3, 2, 3, 2], strict=True))


@contextlib.contextmanager
def adding_in_place():
    """For weights of any size, on any device. It gives the mock that counts them."""
    with (
        mock.patch.dict(accumulation.SMALLEST_WEIGHT, cpu=1, cuda=1),
        mock.patch.object(cache, "_plans", {}),
        mock.patch.object(accumulation, "_sparse_zeros", wraps=accumulation._sparse_zeros) as added,
    ):
        yield added


@pytest.fixture
def added():
    """Captured blocks keep their plans, so no other test may share them."""
    torch.compiler.reset()
    with adding_in_place() as counter:
        yield counter
    torch.compiler.reset()


def assert_accumulates(losses, leaves, tolerance):
    """`autograd.grad` gives each microbatch's gradients by themselves."""
    parts = [torch.autograd.grad(loss(), leaves) for loss in losses]
    before = [0 if tensor.grad is None else tensor.grad.double() for tensor in leaves]
    for loss in losses:
        loss().backward()
    for tensor, first, *others in zip(leaves, before, *parts, strict=True):
        assert relative_error(tensor.grad, sum([part.double() for part in others], first)) < tolerance


def losses_of(function, *operands):
    dys = [torch.randn_like(function(*operands)) for _ in range(3)]
    return [lambda dy=dy: (function(*operands) * dy).sum() for dy in dys]


@pytest.mark.parametrize("recipe", [None, te.Float8BlockScaling()], ids=["default", "block"])
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_layer_adds_its_weights_gradients(device, added, kind, recipe):
    leaves, others = operands_of(kind, 40, device)
    assert_accumulates(losses_of(function_of(kind, recipe), *leaves, *others), leaves, 1e-2)
    assert added.call_count == (0 if kind == "einsum" else 2 * WEIGHTS[kind])  # Its weight is a view.


def merged(device, rows=(48, 16, 32), recipe=None):
    x, *weights = [leaf((count, 64), device) for count in (40, *rows)]
    return losses_of(lambda: torch.cat(te.multi_linear(x, weights, recipe=recipe), 1)), weights


@pytest.mark.parametrize("block", [(None, None), (32, 32)], ids=["tensor", "blocks across weights"])
@pytest.mark.parametrize("layout", ["adjacent", "reversed", "column-major", "one missing", "one misaligned"])
def test_merged_weights_may_have_their_gradients_anywhere(device, added, layout, block):
    casts = (te.Format(torch.float8_e4m3fn, block),) * 2
    losses, weights = merged(device, recipe=te.FormatRecipe(casts, casts, casts))
    memory = torch.randn(96, 64, device=device)
    grads = list(memory.split([32, 16, 48])[::-1] if layout == "reversed" else memory.split([48, 16, 32]))
    if layout == "column-major":
        grads = [grad.mT.contiguous().mT for grad in grads]
    if layout.startswith("one"):
        grads[1] = None if layout == "one missing" else memory.new_ones(1025)[1:].view(16, 64)
    for weight, grad in zip(weights, grads, strict=True):
        weight.grad = grad
    assert_accumulates(losses, weights, 1e-4)
    assert added.call_count == {"one missing": 8, "one misaligned": 6}.get(layout, 9)
    assert weights[0].grad is grads[0]
    assert grads[0]._version > 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("recipe", [None, te.Float8BlockScaling()], ids=["deferred", "summed"])
def test_the_head_adds_to_its_gradient(device, added, dtype, is_transposed, recipe):
    x, weight = torch.randn(40, 64).to(device, dtype), torch.randn(96, 64).to(device, dtype) / 8
    weight = (weight.T.contiguous().T if is_transposed else weight).requires_grad_()

    def loss():
        return te.linear_cross_entropy(x, weight, torch.arange(40, device=device), recipe=recipe) / 3

    assert_accumulates([loss, loss], [weight], 1e-4 + torch.finfo(dtype).eps)
    assert (added.call_count, weight.grad.stride()) == (1, weight.stride())


def test_a_weight_may_be_used_several_times_and_in_other_ways(device, added):
    x, weight, target = leaf((40, 64), device), leaf((64, 64), device), torch.arange(40, device=device)

    def loss():
        hidden = te.gated_mlp(x @ weight, weight, weight, weight)
        return 3 * te.linear_cross_entropy(te.linear(hidden, weight), weight, target)

    assert_accumulates([loss, loss], [x, weight], 1e-4)
    assert added.call_count == 5


def test_a_weight_that_no_gradient_reaches_is_left_alone(device, added):
    x, used, unused = (leaf((32, 64), device) for _ in range(3))
    unused.grad = torch.ones_like(unused)
    assert_accumulates(losses_of(lambda: te.multi_linear(x, [used, unused])[0]), [used], 1e-4)
    assert (added.call_count, unused.grad._version, unused.grad.unique().tolist()) == (2, 0, [1])


def test_a_post_accumulate_hook_sees_the_sum(device, added):
    (loss, *_), (weight, *_) = merged(device)
    (gradient,), seen = torch.autograd.grad(loss(), weight), []
    weight.register_post_accumulate_grad_hook(lambda tensor: seen.append(tensor.grad.clone()))
    for count in 1, 2:
        loss().backward()
        assert relative_error(seen.pop(), count * gradient) < 1e-4
    assert added.call_count == 3


@pytest.mark.parametrize("watcher", ["tensor", "leaf's prehook", "leaf's hook", "layer's hook"])
def test_a_hook_that_is_given_the_gradient_gets_it(device, added, watcher):
    x, weight, seen = torch.randn(40, 64, device=device), leaf((32, 64), device), []
    te.linear(x, weight).sum().backward()
    gradient, y = weight.grad.clone(), te.linear(x, weight)
    node = y.grad_fn.next_functions[1][0]
    {
        "tensor": lambda: weight.register_hook(seen.append),
        "leaf's prehook": lambda: node.register_prehook(seen.extend),
        "leaf's hook": lambda: node.register_hook(lambda _, given: seen.extend(given)),
        "layer's hook": lambda: y.grad_fn.register_hook(lambda results, _: seen.append(results[1])),
    }[watcher]()
    y.sum().backward()
    torch.testing.assert_close([*seen, weight.grad], [gradient, 2 * gradient])


def test_only_a_pass_that_would_write_grad_does(device, added):
    (loss, *_), (first, second, _) = merged(device)
    loss().backward()
    before = first.grad.clone(), second.grad.clone()
    torch.testing.assert_close(torch.autograd.grad(loss(), [first, second]), before)
    loss().backward(inputs=[second])
    torch.testing.assert_close((first.grad, second.grad), (before[0], 2 * before[1]), rtol=1e-4, atol=1e-3)
    assert added.call_count == 1


@pytest.mark.filterwarnings("ignore:Anomaly")
def test_anomaly_detection_still_sees_a_nan(added):
    x, weight = torch.randn(40, 64), leaf((32, 64), "cpu")
    weight.grad = torch.zeros_like(weight)
    with torch.autograd.detect_anomaly(), pytest.raises(RuntimeError, match=r"FusedLayersBackward.* nan"):
        te.linear(x, weight).backward(torch.full((40, 32), torch.nan))


@pytest.mark.cuda
def test_large_weights_add_in_place_but_not_on_a_side_stream():
    x, weight = torch.randn(256, 2048, device="cuda"), leaf((2048, 2048), "cuda")
    with mock.patch.object(accumulation, "_sparse_zeros", wraps=accumulation._sparse_zeros) as added:
        for stream in torch.cuda.current_stream(), torch.cuda.Stream():
            torch.cuda.synchronize()
            with torch.cuda.stream(stream):
                weight.grad = None
                assert_accumulates(losses_of(te.linear, x, weight), [weight], 1e-4)
            assert added.call_count == 2


@pytest.mark.parametrize(("family", "checkpoints", "count"), [("llama", True, 15), ("gpt2", False, 9)])
def test_a_converted_model_accumulates(device, added, family, checkpoints, count):
    from tiny_models import build, convert, tokens

    model = convert(build(family, device), fuse_loss=True)
    if checkpoints:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    batches = [tokens(device) for _ in range(2)]
    losses = [lambda ids=ids: model(ids, labels=ids, use_cache=False).loss / 2 for ids in batches]
    assert_accumulates(losses, list(model.parameters()), 1e-3)
    assert added.call_count == count


def ranks_case(mesh, wrapper):
    """Two steps of three microbatches, of which only the last is reduced."""
    model = nn.Sequential(*[te.Linear(64, 64, device=mesh.device_type) for _ in range(2)])
    alone, batches = copy.deepcopy(model), torch.randn(mesh.size(), 3, 40, 64, device=mesh.device_type)
    for x in batches.flatten(0, 1):
        (alone(x).square().sum() / mesh.size()).backward()
    if wrapper == "fsdp":
        fully_shard(model, mesh=mesh)
    else:
        model = DistributedDataParallel(model, gradient_as_bucket_view=wrapper == "ddp with views")
    for _ in range(2):
        model.zero_grad()
        with adding_in_place() as added:
            for x, is_last in zip(batches[mesh.get_rank()], (False, False, True), strict=True):
                if wrapper == "fsdp":
                    model.set_requires_gradient_sync(is_last)
                with contextlib.nullcontext() if is_last or wrapper == "fsdp" else model.no_sync():
                    model(x).square().sum().backward()
        assert added.call_count == 4
        for ours, theirs in zip(model.parameters(), alone.parameters(), strict=True):
            assert (
                relative_error(ours.grad.full_tensor() if wrapper == "fsdp" else ours.grad, theirs.grad)
                < 1e-4
            )


@pytest.mark.parametrize("wrapper", ["ddp", "ddp with views", "fsdp"])
def test_ranks_reduce_the_sum(four_ranks, wrapper):
    four_ranks.run(ranks_case, wrapper)
