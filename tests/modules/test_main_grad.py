"""`fuse_wgrad_accumulation`: the weight gradient goes into `weight.main_grad`, as Megatron expects."""

import copy
from types import SimpleNamespace

import pytest
import torch
from common import RECIPES
from torch import nn
from torch.utils.checkpoint import checkpoint

import transformer_engine_torch as te

WIDTH = 144


def new_layers(device, recipe=None, sides=(WIDTH, WIDTH), dtype=torch.float32):
    """A fusing layer whose buffer holds ones, and its plain twin."""
    plain = te.Linear(*sides, device=device, dtype=dtype, recipe=recipe)
    fused = copy.deepcopy(plain)
    fused.fuse_wgrad_accumulation = True
    fused.weight.main_grad = torch.ones_like(fused.weight, dtype=torch.float32)
    return fused, plain


def input_gradients(models, x):
    inputs = [x.clone().requires_grad_() for _ in models]
    for model, each in zip(models, inputs, strict=True):
        model(each).square().sum().backward()
    return [each.grad for each in inputs]


def assert_accumulated(fused, plain):
    """On a GPU, adding into a buffer may pick another kernel, which sums in another order."""
    tolerance = 1e-3 * plain.weight.grad.abs().max().item()
    torch.testing.assert_close(fused.weight.main_grad - 1, plain.weight.grad, rtol=0, atol=tolerance)


@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
@pytest.mark.parametrize(("tokens", "sides"), [(256, (128, 256)), (17, (71, 33)), (0, (32, 16))])
def test_microbatches_add_up(device, recipe, tokens, sides):
    fused, plain = new_layers(device, recipe, sides)
    for _ in range(3):
        assert torch.equal(*input_gradients([fused, plain], torch.randn(tokens, sides[0], device=device)))
    assert fused.weight.grad is None
    assert torch.equal(fused.bias.grad, plain.bias.grad)
    assert_accumulated(fused, plain)


def test_small_gradients_are_not_rounded_to_the_weights_dtype(device):
    fused, _ = new_layers(device, dtype=torch.bfloat16)
    y = fused(torch.ones(16, WIDTH, device=device, dtype=torch.bfloat16))
    y.backward(torch.full_like(y, 2**-16))
    expected = torch.full_like(fused.weight.main_grad, 2**-12)
    torch.testing.assert_close(fused.weight.main_grad - 1, expected, rtol=1e-3, atol=0)


@pytest.mark.parametrize("offset", [0, 1])
def test_a_view_of_a_bucket_leaves_its_neighbours_alone(device, offset):
    fused, plain = new_layers(device)
    bucket = torch.ones(WIDTH * WIDTH + 8, device=device)
    fused.weight.main_grad = bucket[offset : offset + WIDTH * WIDTH].view(WIDTH, WIDTH)
    input_gradients([fused, plain], torch.randn(32, WIDTH, device=device))
    assert_accumulated(fused, plain)
    assert (torch.cat([bucket[:offset], bucket[offset + WIDTH * WIDTH :]]) == 1).all()


@pytest.mark.parametrize("zero_out", [False, True])
def test_the_trainers_hook_fires_after_the_accumulation(device, zero_out):
    fused, plain = new_layers(device)
    fused.weight.grad_added_to_main_grad, fused.weight.zero_out_wgrad = False, zero_out
    seen = []
    fused.weight.register_post_accumulate_grad_hook(
        lambda weight: seen.append((weight.grad_added_to_main_grad, weight.main_grad.clone()))
    )
    input_gradients([fused, plain], torch.randn(32, WIDTH, device=device))
    [(flag, buffer)] = seen
    assert flag
    assert torch.equal(buffer, fused.weight.main_grad)
    assert fused.weight.grad.is_sparse != zero_out
    assert not fused.weight.grad.to_dense().any()
    assert_accumulated(fused, plain)


def hook_as_megatron_ddp(weight, zero_out):
    """It holds the weight's node, and leaves `grad_added_to_main_grad` set until the optimizer's step."""

    def collect(*unused):
        assert weight.grad is not None
        if not weight.grad_added_to_main_grad or weight.zero_out_wgrad:
            weight.main_grad.add_(weight.grad)
        weight.grad = None

    weight.grad_added_to_main_grad, weight.zero_out_wgrad = False, zero_out
    node = torch.autograd.graph.get_gradient_edge(weight).node
    node.register_hook(collect)
    return node


def embedded(layer, ids):
    return nn.functional.embedding(ids, layer.weight)


TIES = {
    "embedding": lambda layer, ids: layer(embedded(layer, ids)),
    "sparse embedding": lambda layer, ids: layer(nn.functional.embedding(ids, layer.weight, sparse=True)),
    "later use": lambda layer, ids: layer(embedded(layer, ids).detach()) @ layer.weight,
    "reentrant": lambda layer, ids: checkpoint(layer, embedded(layer, ids), use_reentrant=True),
}


def train_tied(forward, layers):
    """The last microbatch does not call the layer."""
    batches = torch.randint(WIDTH, (3, 32), device=layers[0].weight.device)
    for run, layer in zip(forward, layers, strict=True):
        for ids in batches[:2]:
            run(layer, ids).square().sum().backward()
        embedded(layer, batches[2]).sum().backward()


@pytest.mark.parametrize("zero_out", [False, True])
@pytest.mark.parametrize("tie", [*TIES, pytest.param("compiled", marks=pytest.mark.heavy)])
def test_a_trainer_gets_the_whole_gradient_of_a_tied_weight(device, tie, zero_out):
    torch.compiler.reset()
    fused, plain = new_layers(device)
    _node = hook_as_megatron_ddp(fused.weight, zero_out)
    forward = TIES.get(tie, TIES["embedding"])
    ours = torch.compile(forward, backend="aot_eager", fullgraph=zero_out) if tie == "compiled" else forward
    train_tied([ours, forward], [fused, plain])
    assert_accumulated(fused, plain)


def test_without_a_trainer_other_modules_keep_their_grad(device):
    fused, plain = new_layers(device)
    train_tied([TIES["embedding"]] * 2, [fused, plain])
    fused.weight.main_grad += fused.weight.grad
    assert_accumulated(fused, plain)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_adds_once(device, reentrant):
    fused, plain = new_layers(device)
    x = torch.randn(32, WIDTH, device=device)
    input_gradients([lambda x: checkpoint(fused, x, use_reentrant=reentrant), plain], x)
    assert_accumulated(fused, plain)


def test_both_the_option_and_the_buffer_are_needed(device):
    unasked, plain = new_layers(device)
    unasked.fuse_wgrad_accumulation = False
    bufferless = te.Linear(WIDTH, WIDTH, device=device, fuse_wgrad_accumulation=True)
    bufferless.load_state_dict(plain.state_dict())
    input_gradients([unasked, bufferless, plain], torch.randn(32, WIDTH, device=device))
    assert (unasked.weight.main_grad == 1).all()
    assert torch.equal(unasked.weight.grad, plain.weight.grad)
    assert torch.equal(bufferless.weight.grad, plain.weight.grad)


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize(
    "asks", ["grad of x", "grad of the weight", "backward to x", "backward to the weight"]
)
def test_only_a_pass_that_would_write_grad_adds(device, hooked, asks):
    fused, plain = new_layers(device)
    if hooked:
        fused.weight.grad_added_to_main_grad = False
    x, results = torch.randn(32, WIDTH, device=device, requires_grad=True), []
    for layer in (fused, plain):
        run = torch.autograd.grad if asks.startswith("grad") else torch.autograd.backward
        results.append(run(layer(x).square().sum(), inputs=[x if asks.endswith("x") else layer.weight]))
    adds = asks == "backward to the weight"
    assert getattr(fused.weight, "grad_added_to_main_grad", adds) == adds
    if adds:
        assert_accumulated(fused, plain)
    else:
        assert (fused.weight.main_grad == 1).all()
        torch.testing.assert_close(*results, rtol=0, atol=0)


def test_a_frozen_weight_adds_nothing(device):
    fused, plain = new_layers(device)
    fused.weight.requires_grad_(False)
    assert torch.equal(*input_gradients([fused, plain], torch.randn(32, WIDTH, device=device)))
    assert (fused.weight.main_grad == 1).all()


@pytest.mark.parametrize(
    ("buffer", "error"),
    [(torch.zeros(WIDTH, 3), ValueError), (torch.zeros(WIDTH, WIDTH, dtype=torch.float64), TypeError)],
)
def test_a_bad_buffer_is_named(device, buffer, error):
    fused, _ = new_layers(device)
    fused.weight.main_grad = buffer.to(device)
    with pytest.raises(error, match=r"weight\.main_grad"):
        fused(torch.randn(4, WIDTH, device=device))


@pytest.mark.heavy
@pytest.mark.parametrize("hooked", [False, True], ids=["unhooked", "hooked"])
@pytest.mark.parametrize("shares_bucket", [False, True], ids=["own_buffers", "one_bucket"])
def test_compiled_whole(device, hooked, shares_bucket):
    """The first layer's input needs no gradient, and the second layer runs twice."""
    torch.compiler.reset()
    pairs = [new_layers(device), new_layers(device, te.Float8BlockScaling())]
    for (fused, _), buffer in zip(pairs, torch.ones(2, WIDTH, WIDTH, device=device), strict=True):
        fused.weight.main_grad = buffer if shares_bucket else buffer.clone()
        if hooked:
            fused.weight.grad_added_to_main_grad, fused.weight.zero_out_wgrad = False, True
    model, reference = (nn.Sequential(first, second, second) for first, second in zip(*pairs, strict=True))
    compiled = torch.compile(model, fullgraph=True)
    for _ in range(2):
        x, dy = torch.randn(2, 32, WIDTH, device=device)
        compiled(x).backward(dy)
        reference(x).backward(dy)
    for fused, plain in pairs:
        assert_accumulated(fused, plain)
        if hooked:
            assert fused.weight.grad_added_to_main_grad
            assert not fused.weight.grad.any()
        else:
            assert fused.weight.grad is None


@pytest.mark.heavy
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_compiled_code_refuses_a_pass_that_would_not_write_grad(device, backend):
    torch.compiler.reset()
    fused, _ = new_layers(device)
    x = torch.randn(32, WIDTH, device=device, requires_grad=True)
    y = torch.compile(fused, backend=backend, fullgraph=True)(x)
    with pytest.raises(RuntimeError, match=r"cannot run under torch\.autograd\.grad.*zero-bubble"):
        torch.autograd.grad(y.sum(), x)
    assert (fused.weight.main_grad == 1).all()


class Buckets:
    """Stands in for Megatron-FSDP, which needs a GPU. A bucket lives from its first use to its reduction."""

    def __init__(self, weight):
        self.weight, self.bucket, self.reduced = weight, None, torch.ones_like(weight)
        vars(weight).pop("main_grad", None)
        weight.get_main_grad = self.fetch
        weight.grad_added_to_main_grad, weight.overwrite_main_grad = False, True
        weight.register_post_accumulate_grad_hook(self.reduce)

    def fetch(self):
        if self.bucket is None:
            self.bucket = torch.full_like(self.weight, torch.nan)
        return self.bucket

    def reduce(self, weight):
        assert weight.grad_added_to_main_grad
        self.reduced += self.bucket
        self.bucket.untyped_storage().resize_(0)
        self.bucket, weight.grad, weight.grad_added_to_main_grad = None, None, False

    def assert_reduced(self, plain):
        tolerance = 1e-3 * plain.weight.grad.abs().max().item()
        torch.testing.assert_close(self.reduced - 1, plain.weight.grad, rtol=0, atol=tolerance)


CALLS = {
    "once": lambda layer: layer,
    "twice": lambda layer: nn.Sequential(layer, layer),
    "checkpointed": lambda layer: lambda x: checkpoint(nn.Sequential(layer, layer), x, use_reentrant=False),
    "reentrant": lambda layer: lambda x: layer(checkpoint(layer, x, use_reentrant=True)),
    "compiled": lambda layer: torch.compile(nn.Sequential(layer, layer), backend="aot_eager"),
}


@pytest.mark.parametrize("recipe", ["current", "delayed"])
@pytest.mark.parametrize("call", [*list(CALLS)[:-1], pytest.param("compiled", marks=pytest.mark.heavy)])
def test_a_buffer_that_is_made_in_backward(device, recipe, call):
    """All the microbatches run forward first, as in a pipeline."""
    torch.compiler.reset()
    fused, plain = new_layers(device, RECIPES[recipe])
    buckets, batches = Buckets(fused.weight), torch.randn(2, 32, WIDTH, device=device, requires_grad=True)
    for model in CALLS[call](fused), CALLS["twice" if call == "compiled" else call](plain):
        for _ in range(2):
            losses = [model(x).square().sum() for x in batches]
            assert buckets.bucket is None
            for loss in losses:
                loss.backward()
    buckets.assert_reduced(plain)


def test_a_pass_that_writes_no_grad_asks_for_no_buffer(device):
    fused, plain = new_layers(device)
    buckets, x = Buckets(fused.weight), torch.randn(32, WIDTH, device=device)
    results = [torch.autograd.grad(each(x).square().sum(), each.weight) for each in (fused, plain)]
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert buckets.bucket is None


@pytest.mark.parametrize("call", ["twice", pytest.param("compiled", marks=pytest.mark.heavy)])
def test_each_pass_overwrites_a_lasting_buffer_once(device, call):
    torch.compiler.reset()
    fused, plain = new_layers(device)
    fused.weight.overwrite_main_grad = True
    models = [CALLS[call](fused), CALLS["twice"](plain)]
    for _ in range(2):
        plain.zero_grad()
        input_gradients(models, torch.randn(32, WIDTH, device=device))
    fused.weight.main_grad += 1
    assert_accumulated(fused, plain)


def test_a_given_buffer_is_added_to_unless_it_is_to_be_overwritten(device):
    fused, plain = new_layers(device)
    buffer = vars(fused.weight).pop("main_grad")
    fused.weight.get_main_grad = lambda: buffer
    for _ in range(2):
        input_gradients([fused, plain], torch.randn(32, WIDTH, device=device))
    assert fused.weight.main_grad is buffer
    assert_accumulated(fused, plain)


def test_a_bad_given_buffer_is_named_before_it_is_cleared(device):
    fused, _ = new_layers(device)
    buffer = torch.ones(WIDTH, 3, device=device)
    fused.weight.get_main_grad, fused.weight.overwrite_main_grad = lambda: buffer, True
    with pytest.raises(ValueError, match=r"weight\.get_main_grad\(\)"):
        fused(torch.randn(4, WIDTH, device=device)).sum().backward()
    assert (buffer == 1).all()


class MegatronFsdp:
    """Treats a weight as version 0.6.1 does. Only a sharded buffer is a new bucket for each pass."""

    def __init__(self, weight, is_sharded, is_shared):
        self.weight, self.is_sharded, self.is_shared = weight, is_sharded, is_shared
        self.total = vars(weight).pop("main_grad")
        self.buffer = torch.full_like(weight, torch.nan) if is_sharded else self.total
        vars(weight).update(
            __fsdp_param__=True,
            _gbuf=SimpleNamespace(is_data_distributed=is_sharded),
            _is_shared=is_shared,
            get_main_grad=lambda: self.buffer,
            grad_added_to_main_grad=False,
            overwrite_main_grad=True,
        )
        if not is_shared:
            weight.register_post_accumulate_grad_hook(self.collect)

    def unshard(self, gradient):
        self.weight.grad_added_to_main_grad = False

    def collect(self, weight):
        if not weight.grad_added_to_main_grad:
            (self.buffer.copy_ if self.is_sharded else self.buffer.add_)(weight.grad)
        weight.grad, weight.grad_added_to_main_grad = None, False
        if self.is_sharded:
            self.total += self.buffer
            self.buffer.fill_(torch.nan)

    def backward(self, loss):
        loss.backward()
        if self.is_shared:
            self.collect(self.weight)


@pytest.mark.parametrize("is_sharded", [False, True], ids=["unsharded", "sharded"])
@pytest.mark.parametrize("use", ["alone", "read by another module", "tied", "tied and reentrant"])
def test_megatron_fsdp_loses_no_gradient(device, is_sharded, use):
    fused, plain = new_layers(device)
    trainer = MegatronFsdp(fused.weight, is_sharded, is_shared=use.startswith("tied"))
    for ids in torch.randint(WIDTH, (3, 32), device=device):
        for layer, backward in (fused, trainer.backward), (plain, torch.Tensor.backward):
            x = embedded(layer, ids)
            x.register_hook(trainer.unshard)
            x = x.detach() if use == "alone" else x
            y = checkpoint(layer, x, use_reentrant=True) if use.endswith("reentrant") else layer(x)
            backward(y.square().sum())
    fused.weight.main_grad = trainer.total
    assert_accumulated(fused, plain)
