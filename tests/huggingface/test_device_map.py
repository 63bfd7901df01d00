"""The hooks that a `device_map` leaves: those that only move inputs unfuse nothing."""

import copy

import pytest
import torch
from batches import assert_same_step, note, packed, padded, pair
from common import EXACT
from stacks import WIDTH, Mlp, reasons
from tiny_models import convert

import transformer_engine_torch as te

accelerate = pytest.importorskip("accelerate")


def dispatch(model, device, **moved):
    """With one device, accelerate adds its hooks only if it is forced to."""
    parts = [
        "model.embed_tokens",
        "model.rotary_emb",
        "model.layers.0",
        "model.layers.1",
        "model.norm",
        "lm_head",
    ]
    places = {part: moved.get(part, device) for part in parts}
    accelerate.hooks.attach_align_device_hook_on_blocks(
        model, places | {"": device}, dict.fromkeys(places, False), skip_keys="past_key_values"
    )
    assert model.model.layers[1].mlp.up_proj._hf_hook.execution_device == places["model.layers.1"]
    return model


@pytest.mark.parametrize("converts_first", [True, False])
def test_hooks_that_move_inputs_unfuse_nothing(device, converts_first):
    (converted, plain), batch = pair(device=device), padded(device=device)
    model = dispatch(converted if converts_first else copy.deepcopy(plain), device)
    if not converts_first:
        convert(model, EXACT, fuse_loss=True)
    model.gradient_checkpointing_enable()
    assert assert_same_step(model, plain, batch)[0].logits is None
    assert note(model).startswith("skipped")
    assert all("fused: " in row.reason and "unfused" not in row.reason for row in te.report(model))
    assert list(te.report(model).checkpointing.values()) == ["recomputed in its plan"] * 2
    assert torch.equal(te.revert(model)(**batch).logits, plain(**batch).logits)


@pytest.mark.cuda
@pytest.mark.parametrize("make_batch", [padded, packed])
def test_blocks_on_two_devices_stay_fused_and_ragged(make_batch):
    (model, plain), batch = pair(), make_batch()
    dispatch(model, "cpu", **dict.fromkeys(["model.layers.1", "lm_head"], "cuda"))
    loss, expected = model(**batch).loss, plain(**batch).loss
    (loss + expected).backward()
    torch.testing.assert_close(loss, expected, rtol=1e-4, atol=0)
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert (ours.grad.cpu() - theirs.grad).norm() < 1e-3 * theirs.grad.norm()
    assert "unfused" not in str(te.report(model))
    assert "not skipped" not in note(model)


def test_a_hook_that_has_work_to_do_still_runs():
    plain, x = Mlp(), torch.randn(4, WIDTH)
    model, hooks = convert(copy.deepcopy(plain), EXACT), accelerate.hooks
    for offload in False, True, False:
        hooks.remove_hook_from_module(model.w2)
        hooks.add_hook_to_module(model.w2, hooks.AlignDevicesHook("cpu", offload))
        torch.testing.assert_close(model(x), plain(x))
        assert model.w2.weight.is_meta == offload == ("is hooked" in reasons(model)["w2"])
    hooks.add_hook_to_module(model.w2, hooks.AlignDevicesHook("meta"))
    with torch.no_grad():
        assert model.eval()(x).is_meta
