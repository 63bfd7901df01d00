"""Hooks, patches and other changes that come after a user's own module was rewritten."""

import pytest
import torch
from own_modules import (
    WIDTH,
    Block,
    HiddenUsedTwice,
    Mlp,
    Swapped,
    assert_matches,
    convert,
    pair,
    reasons,
    results,
    runs_fused,
)
from torch import nn
from torch.nn import functional

import transformer_engine_torch as te

pytestmark = pytest.mark.portable


@pytest.mark.parametrize("child", ["gate_proj", "up_proj", "down_proj", "act_fn"])
@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_a_hook_unfuses_until_it_is_removed(child, kind):
    mlp, calls = convert(Mlp()), []
    with getattr(getattr(mlp, child), f"register_{kind}_hook")(lambda *arguments: calls.append(1)):
        results(mlp, torch.randn(5, WIDTH))
        assert calls == [1]
        assert not runs_fused(mlp)
        assert all(each.startswith(f"unfused: {child} is hooked") for each in reasons(mlp))
    assert runs_fused(mlp)


@pytest.mark.parametrize("name", [name for name, _ in Block().named_modules()])
def test_a_hook_anywhere_sees_tensors_and_has_its_effect(name):
    block, original = pair(Block)
    for each in block, original:
        each.get_submodule(name).register_forward_pre_hook(lambda module, args: args[0].roll(1, -1))
        each.get_submodule(name).register_forward_hook(lambda module, args, output: output.sin())
    assert_matches(block, original)
    assert (f"{name} is hooked" in " ".join(reasons(block))) == bool(name)
    assert name.startswith("mlp.") or reasons(block)[2].startswith("fused: mlp")


def test_a_global_hook_sees_every_child():
    mlp, seen = convert(Mlp()), set()
    with nn.modules.module.register_module_forward_hook(lambda module, *rest: seen.add(module)):
        assert not runs_fused(mlp)
    assert seen == set(mlp.modules())
    assert runs_fused(mlp)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda mlp: setattr(mlp, "act_fn", nn.Tanh()), "fused: multi_linear"),
        (lambda mlp: setattr(mlp.up_proj, "forward", torch.sin), "unfused: up_proj is hooked"),
        (lambda mlp: setattr(mlp.up_proj, "recipe", te.Float8RowScaling()), "unfused: no pattern"),
        (lambda mlp: setattr(mlp.up_proj, "fuse_wgrad_accumulation", True), "fuse_wgrad_accumulation"),
        (lambda mlp: te.revert(mlp.up_proj), "unfused: no pattern"),
        (lambda mlp: te.convert(mlp, fuse=False), "unfused: fuse=False"),
    ],
)
def test_a_later_change_unfuses(change, reason):
    mlp = convert(Mlp())
    assert runs_fused(mlp)
    change(mlp)
    assert not runs_fused(mlp)
    assert reason in reasons(mlp)[0]


@pytest.mark.parametrize(
    "change",
    [
        lambda mlp: setattr(mlp, "up_proj", nn.Sequential(mlp.up_proj)),
        lambda mlp: nn.utils.parametrizations.weight_norm(mlp.up_proj),
    ],
)
def test_a_wrapped_or_parametrized_layer_stays_fused(change):
    mlp, original = pair(Mlp)
    assert runs_fused(mlp)
    change(mlp), change(original)
    assert_matches(mlp, original)
    assert all(each.startswith("fused: gated_mlp") for each in reasons(mlp))


@pytest.mark.parametrize(
    ("owner", "name", "patch"),
    [
        (Mlp, "forward", Swapped.forward),
        (nn.SiLU, "forward", lambda self, x: x.tanh()),
        (functional, "silu", lambda x, inplace: x.tanh()),
        (Mlp.forward, "__code__", HiddenUsedTwice.forward.__code__),
    ],
)
def test_a_patch_is_followed(monkeypatch, owner, name, patch):
    mlp, original = pair(Mlp)
    assert runs_fused(mlp)
    with monkeypatch.context() as patches:
        patches.setattr(owner, name, patch)
        assert_matches(mlp, original)
    assert runs_fused(mlp)


def test_a_patch_of_our_own_layer_is_followed(monkeypatch):
    mlp, x = convert(Mlp()), torch.randn(5, WIDTH)
    mlp(x)
    monkeypatch.setattr(te.Linear, "forward", lambda self, x: x)
    assert torch.equal(mlp(x), functional.silu(x) * x)
    assert "is patched" in reasons(mlp)[0]
