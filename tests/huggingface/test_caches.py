"""Blocks that are given a key-value cache share their graphs, and fill it as the original does."""

import copy

import pytest
import torch
from common import EXACT
from torch import nn

import transformer_engine_torch as te
from transformer_engine_torch._fuse import dynamo

transformers = pytest.importorskip("transformers", minversion="5")
from qa.small_models import language  # noqa: E402
from qa.small_models.sample import step  # noqa: E402

TOLERANCES = {"rtol": 1e-3, "atol": 1e-3}
SEQUENCE_TO_SEQUENCE = {
    "bart": {"encoder_layers": 1, "decoder_layers": 4, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48},
    "t5": {"num_layers": 1, "num_decoder_layers": 4, "d_ff": 48, "d_kv": 8, "decoder_start_token_id": 1},
}


@pytest.fixture
def captures(monkeypatch):
    made, trace_frame = [], dynamo.trace_frame
    monkeypatch.setattr(dynamo, "trace_frame", lambda *arguments: made.append(1) or trace_frame(*arguments))
    torch.compiler.reset()
    return made


def contents(*caches):
    return [(layer.keys, layer.values) for cache in caches for layer in cache.layers]


@pytest.mark.parametrize("family", SEQUENCE_TO_SEQUENCE)
def test_an_encoder_decoder_cache(device, captures, family):
    config = transformers.AutoConfig.for_model(
        family, vocab_size=64, d_model=32, num_attention_heads=4, **SEQUENCE_TO_SEQUENCE[family]
    )
    original = transformers.AutoModelForSeq2SeqLM.from_config(config).to(device).eval()
    model, results = te.convert(copy.deepcopy(original), EXACT, min_features=1), []
    ids = torch.randint(3, 64, (2, 9), device=device)
    for each in model, original:
        first = each(ids, decoder_input_ids=ids[:, :5], use_cache=True)
        name = "past_key_values" if "past_key_values" in first else "cache"
        cache = first[name]
        second = each(ids, decoder_input_ids=ids[:, 5:7], use_cache=True, **{name: cache})
        (first.logits.square().sum() + second.logits.square().sum()).backward()
        held = contents(cache.self_attention_cache, cache.cross_attention_cache)
        gradients = [parameter.grad for parameter in each.parameters()]
        results.append([first.logits, second.logits, held, cache.is_updated, gradients])
    torch.testing.assert_close(*results, **TOLERANCES)
    assert len(captures) == {"bart": 3, "t5": 6}[family]  # T5's first block differs, and it has a last norm.
    assert (
        sum("decoder" in row.name and "fused: multi_linear" in row.reason for row in te.report(model)) == 12
    )


class Attending(nn.Module):
    def __init__(self, layer_idx, use):
        super().__init__()
        self.layer_idx, self.use = layer_idx, use
        self.k, self.v = nn.Linear(32, 32), nn.Linear(32, 32)

    def forward(self, x, cache):
        return self.use(cache, self.k(x)[:, None], self.v(x)[:, None], self.layer_idx)


def own_layer(cache, k, v, index):
    before = cache.get_seq_length(index)
    k, v = cache.update(k, v, index)
    return k * v * (before + cache.get_seq_length(index))


def another_layer(cache, k, v, index):
    k, v = cache.update(k, v, 2 - index)
    return k * v * cache.get_seq_length()


def twice(cache, k, v, index):
    cache.update(k, v, index)
    return sum(cache.update(v, k, index)) + cache.layers[index].keys.sum()


@pytest.mark.parametrize("use", [own_layer, another_layer, twice])
@pytest.mark.parametrize("window", [None, 4])
def test_any_use_of_the_cache_runs_once_and_means_the_same(captures, use, window):
    original = nn.ModuleList(Attending(index, use) for index in range(3))
    model, results = te.convert(copy.deepcopy(original), EXACT, min_features=1), []
    config = transformers.MistralConfig(num_hidden_layers=3, sliding_window=window)
    xs = torch.randn(3, 2, 3, 32)
    for blocks in model, original:
        cache = transformers.DynamicCache(config=config)
        outputs = [block(x, cache) for x in xs for block in blocks]
        results.append([outputs, contents(cache), [cache.get_seq_length(index) for index in range(3)]])
    torch.testing.assert_close(*results, **TOLERANCES)
    if use is own_layer and window is None:
        assert len(captures) == 2  # Without and with a past.


def test_a_cache_may_be_asked_whether_it_is_empty(device):
    sample = language.encoder("whisper", device, encoder_layers=1, decoder_layers=2)
    model = te.convert(copy.deepcopy(sample.model), EXACT, min_features=1)
    torch.testing.assert_close(step(model, sample.inputs), step(*sample), **TOLERANCES)
    assert all(row.reason.startswith("fused: ") and "since" not in row.reason for row in te.report(model))
