"""A tied embedding adds its rows to the head's gradient. Without FP8, that must be the original's."""

import copy
import random

import pytest
import torch
from common import EXACT, FLOATS, assert_same_bits, captured, nodes_behind, relative_error
from tied_weights import adding_rows
from tiny_models import build, convert, tokens
from torch.utils.checkpoint import checkpoint

from transformer_engine_torch._ops.loss import add_embedding_gradient

WORDS = 256


@pytest.fixture
def added():
    with adding_rows() as counter:
        yield counter


def pair(device="cpu", family="llama", **changes):
    original = build(family, device, **({"vocab_size": WORDS, "tie_word_embeddings": True} | changes))
    return convert(copy.deepcopy(original), EXACT, fuse_loss=True), original


def batch(device="cpu", length=24):
    """Ids repeat, and some are the padding's."""
    ids = tokens(device, length) % 7
    return {"input_ids": ids, "labels": ids, "use_cache": False}


def weight_of(model):
    return model.get_input_embeddings().weight


def assert_same_gradient(models, train):
    """`train` may return the gradient, or leave it in `.grad`."""
    results = [train(model) for model in models]
    ours, theirs = (weight_of(m).grad if r is None else r for m, r in zip(models, results, strict=True))
    assert not ours.is_sparse
    assert relative_error(ours, theirs.double()) < 1e-4


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma3_text"])
@pytest.mark.parametrize("is_padded", [False, True])
def test_microbatches_add_up(device, added, family, is_padded):
    batches = [batch(device) for _ in range(3)]
    for each in batches if is_padded else ():
        each["attention_mask"] = torch.ones_like(each["labels"]).tril(19)
        each["labels"] = each["labels"].where(each["attention_mask"] == 1, -100)

    def train(model):
        for each in batches:
            (model(**each).loss / 3).backward()

    assert_same_gradient(pair(device, family), train)
    assert added.call_count == 3


def test_the_gradient_may_be_cleared_between_forward_and_backward(device, added):
    inputs = batch(device)

    def train(model):
        for _ in range(2):
            loss = model(**inputs).loss
            model.zero_grad()
            loss.backward()

    assert_same_gradient(pair(device), train)
    assert added.call_count == 2


def test_backward_may_repeat_and_leave_grad_alone(device, added):
    models, inputs = pair(device), batch(device)

    def train(model):
        loss = model(**inputs).loss
        for _ in range(2):
            loss.backward(retain_graph=True)
        return torch.autograd.grad(loss, weight_of(model))[0]

    assert_same_gradient(models, train)
    assert_same_gradient(models, lambda model: None)
    assert added.call_count == 3


def test_a_hook_on_the_weight_sees_both_shares(device, added):
    inputs = batch(device)

    def train(model):
        model(**inputs).loss.backward()
        seen = []
        weight_of(model).register_hook(lambda gradient: seen.append(gradient.clone()))
        model(**inputs).loss.backward()
        return torch.stack([*seen, weight_of(model).grad])

    assert_same_gradient(pair(device), train)
    assert added.call_count == 2


EMBEDDING_HOOKS = {
    "scales in place": lambda module, args, output: output.mul_(3),
    "detaches": lambda module, args, output: output.detach().requires_grad_(),
    "embeds again": lambda module, args, output: output + module.forward(args[0].flip(1)),
    "swaps the weight's data": lambda module, *_: setattr(module.weight, "data", 2 * module.weight.data),
}


@pytest.mark.parametrize("hook", EMBEDDING_HOOKS)
def test_a_hook_on_the_embedding_keeps_its_meaning(added, hook):
    inputs = batch()

    def train(model):
        model.get_input_embeddings().register_forward_hook(EMBEDDING_HOOKS[hook])
        for _ in range(2):
            model(**inputs).loss.backward()

    assert_same_gradient(pair(), train)


def test_backward_may_be_split_at_the_embeddings(added):
    inputs = batch()

    def train(model):
        cut = []

        def detach(module, args, output):
            cut.extend([output, output.detach().requires_grad_()])
            return cut[1]

        model.get_input_embeddings().register_forward_hook(detach)
        model(**inputs).loss.backward()
        cut[0].backward(cut[1].grad)

    assert_same_gradient(pair(), train)
    assert added.call_count == 1


def test_the_embedding_may_be_checkpointed(added):
    inputs = batch()

    def train(model):
        embedding = model.get_input_embeddings()
        embed = embedding.forward
        embedding.forward = lambda ids: checkpoint(lambda: embed(ids).tanh(), use_reentrant=False)
        model(**inputs).loss.backward()

    assert_same_gradient(pair(), train)


def test_another_loss_may_leave_the_head_out(added):
    inputs = batch()

    def train(model):
        model(**inputs, output_hidden_states=True).hidden_states[1].square().sum().backward()

    assert_same_gradient(pair(), train)
    assert added.call_count == 0


@pytest.mark.parametrize("case", ["untied", "many tokens", "scale_grad_by_freq", "max_norm"])
def test_other_embeddings_stay_as_they_are(added, case):
    models, inputs = (
        pair(tie_word_embeddings=case != "untied"),
        batch(length=40 if case == "many tokens" else 24),
    )

    def train(model):
        if hasattr(model.get_input_embeddings(), case):
            setattr(model.get_input_embeddings(), case, 0.1 if case == "max_norm" else True)
        loss = model(**inputs).loss
        assert "EmbeddingBackward0" in nodes_behind(loss)
        loss.backward()

    assert_same_gradient(models, train)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_large_weight_gets_the_same_bits_every_time_and_in_a_cuda_graph(dtype):
    model = pair("cuda", vocab_size=1 << 16, num_hidden_layers=1)[0].to(dtype)
    inputs = batch("cuda", 2048)

    def gradient():
        loss = model(**inputs).loss
        assert "_TiedEmbeddingBackward" in nodes_behind(loss)
        return torch.autograd.grad(loss, weight_of(model))

    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):  # The others use atomics.
        graph, results = captured(gradient)
        graph.replay()
        for _ in range(3):
            assert_same_bits(gradient(), results)


@pytest.mark.parametrize("seed", range(12))
def test_rows_are_added_in_the_order_of_their_tokens(device, seed):
    rng = random.Random(seed)
    count, width, words = rng.choice([1, 33, 500]), rng.choice([1, 8, 263, 1032]), rng.choice([2, 5, 700])
    dtype, padding = rng.choice(FLOATS), rng.choice([-1, 0])
    dy, ids = torch.randn(1, count, width).to(dtype), torch.randint(words, (1, count))
    total = torch.randn(words, width) if seed % 3 else torch.randn(width, words).T
    ours, expected = total.to(device, dtype, copy=True), total.to(dtype).float()
    for row, word in zip(dy[0], ids[0].tolist(), strict=True):
        expected[word] += row * (word != padding)
    add_embedding_gradient(ours, dy.to(device), ids.to(device), padding)
    assert torch.equal(ours.cpu(), expected.to(dtype))
