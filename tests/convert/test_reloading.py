"""A `forward` whose code is replaced in place, as IPython's autoreload does. The new code must run."""

import copy

import pytest
import torch
from common import EXACT
from own_modules import WIDTH, HiddenUsedTwice, Mlp, assert_matches, convert, pair, reasons, runs_fused
from torch import nn

import transformer_engine_torch as te


def negated(self, x):
    return -x


def reload_negated(patches, forward):
    """With its own parameter names, which Dynamo remembers for the rest of the process."""
    names = forward.__code__.co_varnames[:2]
    patches.setattr(forward, "__code__", negated.__code__.replace(co_varnames=names))


def compiled(model):
    torch.compiler.reset()
    return torch.compile(model, fullgraph=True, backend="eager")


def written_out():
    class WrittenOut(nn.Linear):
        def forward(self, x):
            y = x @ self.weight.T
            return y if self.bias is None else y + self.bias

    return WrittenOut(WIDTH, WIDTH)


def conv1d():
    return pytest.importorskip("transformers.pytorch_utils").Conv1D(WIDTH, WIDTH)


def linear():
    return nn.Linear(WIDTH, WIDTH)


every_dense_layer = pytest.mark.parametrize("make", [linear, written_out, conv1d])


@every_dense_layer
@pytest.mark.parametrize("compiles", [False, True])
def test_a_dense_layer(monkeypatch, make, compiles):
    layer, x = make(), torch.randn(5, WIDTH)
    cls, expected = type(layer), convert(layer, te.Float8CurrentScaling())(x)
    call = compiled(layer) if compiles else layer
    assert torch.equal(call(x), expected)
    with monkeypatch.context() as patches:
        reload_negated(patches, cls.forward)
        assert torch.equal(call(x), -x)
        (row,) = te.report(layer)
        assert (row.converted, row.reason) == (False, f"not in FP8: {cls.__name__}.forward is patched")
    assert torch.equal(call(x), expected)
    assert te.report(layer)[0].converted


def test_a_subclass_of_conv1d_that_gains_a_forward():
    class Tagged(type(conv1d())):
        pass

    layer, x = convert(Tagged(WIDTH, WIDTH)), torch.randn(5, WIDTH)
    Tagged.forward = negated
    assert torch.equal(layer(x), -x)
    assert reasons(layer) == ["not in FP8: Tagged.forward is patched"]


def test_a_layer_that_was_built_in_fp8_stays_so(monkeypatch):
    layer, x = te.Linear(WIDTH, WIDTH), torch.randn(5, WIDTH)
    expected = layer(x)
    reload_negated(monkeypatch, nn.Linear.forward)
    assert torch.equal(layer(x), expected)
    assert te.report(layer)[0].converted


@pytest.mark.parametrize("compiles", [False, True])
def test_attention(monkeypatch, compiles):
    def forward(
        self, query, key, value, key_padding_mask, need_weights, attn_mask, average_attn_weights, is_causal
    ):
        return -query, None

    original, x = nn.MultiheadAttention(WIDTH, 2), torch.randn(5, WIDTH)
    attention = convert(copy.deepcopy(original), EXACT)
    call = compiled(attention) if compiles else attention
    torch.testing.assert_close(call(x, x, x), original(x, x, x))
    monkeypatch.setattr(nn.MultiheadAttention.forward, "__code__", forward.__code__)
    assert torch.equal(call(x, x, x)[0], -x)
    assert reasons(attention) == ["not in FP8: MultiheadAttention.forward is patched"]


@every_dense_layer
@pytest.mark.parametrize("compiles", [False, True])
def test_a_dense_layer_in_a_fused_block(monkeypatch, make, compiles):
    original, x = Mlp(), torch.randn(5, WIDTH)
    original.gate_proj = make()
    original.up_proj, original.down_proj = (
        copy.deepcopy(original.gate_proj),
        copy.deepcopy(original.gate_proj),
    )
    mlp = convert(copy.deepcopy(original))
    assert runs_fused(mlp)
    call = compiled(mlp) if compiles else mlp
    torch.testing.assert_close(call(x), original(x))
    reload_negated(monkeypatch, type(original.up_proj).forward)
    assert torch.equal(call(x), original(x))
    assert not any(each.converted for each in te.report(mlp))


@pytest.mark.parametrize("compiles_first", [False, True])
def test_a_compiled_block(monkeypatch, compiles_first):
    (mlp, original), x = pair(Mlp), torch.randn(5, WIDTH)
    call = compiled(mlp)
    if compiles_first:
        call(x)
    monkeypatch.setattr(Mlp.forward, "__code__", HiddenUsedTwice.forward.__code__)
    torch.testing.assert_close(call(x), original(x), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("idle", [nn.Dropout, nn.Identity])
def test_an_idle_module_between_fused_layers(monkeypatch, idle):
    def forward(self, x):
        return 2 * x

    mlp, original = pair(lambda: nn.Sequential(linear(), nn.ReLU(), idle(), linear()).eval())
    assert runs_fused(mlp)
    monkeypatch.setattr(idle.forward, "__code__", forward.__code__)
    assert not runs_fused(mlp)
    assert_matches(mlp, original)
