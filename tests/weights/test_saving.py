"""No saver or loader parts a frozen weight's codes from its scales."""

import copy
import io
import pickle

import pytest
import torch
from common import assert_same_state
from frozen_models import is_stored, stored_bytes, true_state, with_published_scales
from torch import nn
from torch.distributed import checkpoint

import transformer_engine_torch as te

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
names_revert = pytest.raises(RuntimeError, match=r"te\.revert")


def plain(device="cpu", dtype=torch.bfloat16):
    layers = nn.Linear(136, 200), nn.GELU(), nn.Linear(200, 200), nn.Linear(200, 200, bias=False)
    return nn.Sequential(*layers).to(device, dtype)


def frozen(model):
    return te.quantize_frozen(te.convert(model.requires_grad_(False), min_features=1))


def published(device="cpu"):
    return with_published_scales(frozen(plain(device)))


def through_torch(source, target, folder):
    torch.save(source.state_dict(), folder / "state.pt")
    target.load_state_dict(torch.load(folder / "state.pt", weights_only=True, mmap=True))


def through_copies(source, target, folder):
    state = {key: each.detach().cpu().clone() for key, each in source.state_dict().items()}
    target.load_state_dict(pickle.loads(pickle.dumps(copy.deepcopy(state))), strict=False)


def through_distributed_checkpoint(source, target, folder):
    checkpoint.save(source.state_dict(), checkpoint_id=folder)
    checkpoint.load(target.state_dict(), checkpoint_id=folder)


def through_safetensors_file(source, target, folder):
    safetensors = pytest.importorskip("safetensors.torch")
    safetensors.save_file(source.state_dict(), folder / "state")
    target.load_state_dict(safetensors.load_file(folder / "state"), strict=False)


def through_safetensors_model(source, target, folder):
    safetensors = pytest.importorskip("safetensors.torch")
    safetensors.save_model(source, folder / "state")
    safetensors.load_model(target, folder / "state")


def through_accelerate(source, target, folder):
    accelerate = pytest.importorskip("accelerate")
    accelerate.Accelerator().save_model(source, folder, max_shard_size="90KB")
    for shard in folder.glob("*.safetensors"):
        target.load_state_dict(accelerate.utils.load_state_dict(str(shard)), strict=False)


def through_the_hubs_saver(source, target, folder):
    hub = pytest.importorskip("huggingface_hub")
    hub.save_torch_model(source, folder, max_shard_size="90KB")
    assert max(each.stat().st_size for each in folder.iterdir()) < 91_000
    hub.load_torch_model(target, folder, strict=False)


def through_asynchronous_checkpoint(source, target, folder):
    checkpoint.async_save(source.state_dict(), checkpoint_id=folder, no_dist=True).result()
    state = plain().state_dict()
    checkpoint.load(state, checkpoint_id=folder)
    target.load_state_dict(state)


KEEPING_CODES = [through_torch, through_copies, through_distributed_checkpoint]
ROUTES = [
    *KEEPING_CODES,
    through_safetensors_file,
    through_safetensors_model,
    through_accelerate,
    through_the_hubs_saver,
    through_asynchronous_checkpoint,
]


@pytest.mark.parametrize("route", ROUTES)
def test_a_plain_model_gets_the_true_values(device, route, tmp_path):
    source, target = published(device), plain(device)
    route(source, target, tmp_path)
    assert_same_state(target.state_dict(), true_state(source))


@pytest.mark.parametrize("route", ROUTES)
def test_a_frozen_model_resumes_with_its_own_bytes(device, route, tmp_path):
    source = published(device)
    target = frozen(plain(device)) if route in KEEPING_CODES else copy.deepcopy(source)
    target[0].bias.zero_()
    route(source, target, tmp_path)
    assert_same_state(stored_bytes(target), stored_bytes(source))


def test_values_with_scales_that_are_powers_of_two_load_exactly_into_another_model(tmp_path):
    source, target = frozen(plain()), frozen(plain())
    through_safetensors_file(source, target, tmp_path)
    assert is_stored(target)
    assert_same_state(true_state(target), true_state(source))


def test_the_state_has_the_plain_keys_and_a_byte_an_element():
    model = frozen(plain())
    assert list(model.state_dict()) == list(plain().state_dict())
    torch.save(model.state_dict(), buffer := io.BytesIO())
    assert len(buffer.getvalue()) < 1.1 * sum(each.numel() for each in model.parameters())
    assert b"transformer_engine_torch._" not in pickle.dumps(model.state_dict())


def test_a_state_that_is_saved_twice_follows_its_model(tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    model = frozen(plain())
    state = model.state_dict()
    safetensors.save(state)
    model.load_state_dict(published().state_dict())
    assert_same_state(safetensors.load(safetensors.save(state)), true_state(model))


def test_assigned_entries_become_plain_parameters(device):
    source, target = published(device), plain("meta")
    target.load_state_dict(source.state_dict(), assign=True)
    assert {(type(each), each.requires_grad) for each in target.parameters()} == {(nn.Parameter, True)}
    assert_same_state(target.state_dict(), true_state(source))
    target(torch.randn(5, 136, device=device, dtype=torch.bfloat16)).sum().backward()
    torch.optim.SGD(target.parameters(), 1.0).step()
    assert not torch.equal(target[0].weight, source[0].weight)


def test_offloading_is_refused_by_name():
    with names_revert:
        pytest.importorskip("accelerate").cpu_offload(published(), "cpu")


CUTS = [
    lambda w: w[1],
    lambda w: w[-1][130:, 5:140],
    lambda w: w[1:, 127:129].contiguous()[0].t(),
    lambda w: w.chunk(2, 1)[1].contiguous().chunk(3)[2].squeeze(0),
    lambda w: w.split([7, 0, 293], 1)[2].mT.contiguous()[:, 3:],
    lambda w: w[:, 200:100],
]


@pytest.mark.parametrize("cut", CUTS)
def test_cutting_stacked_experts_keeps_them_in_fp8(device, cut):
    from transformer_engine_torch._weights.stored import StoredWeight

    stored = te.quantize(torch.randn(3, 300, 150, device=device), te.Format(block=(128, 128)))
    piece = cut(StoredWeight(stored.data, stored.scale, torch.float32))
    assert type(piece) is StoredWeight
    for each in piece, pickle.loads(pickle.dumps(piece)):
        assert torch.equal(each + 0, cut(stored.dequantize()))


@pytest.mark.parametrize(
    "write",
    [
        lambda entry, other: entry.mul_(2),
        lambda entry, other: entry[:128].copy_(other[:128]),
        lambda entry, other: entry[:150].copy_(other[:150]),  # It reaches every block.
        lambda entry, other: entry.copy_(other * 1.01),
        lambda entry, other: entry.copy_(other.to(torch.float8_e4m3fn)),
        lambda entry, other: entry.apply_(abs),
    ],
)
def test_no_write_to_an_entry_is_lost_or_half_done(write):
    model = published()
    before = stored_bytes(model)
    with names_revert:
        write(model.state_dict()["0.weight"], published().state_dict()["0.weight"])
    assert_same_state(stored_bytes(model), before)


@pytest.mark.parametrize("keep_vars", [False, True])
def test_what_would_follow_a_null_pointer_raises(keep_vars):
    weight, other = published().state_dict(keep_vars=keep_vars)["0.weight"], plain()[0].weight
    other.data = weight
    for use in other.sum, lambda: torch.from_dlpack(weight):
        with names_revert:
            use()


def test_safetensors_refuses_the_parameters_themselves():
    with names_revert:
        pytest.importorskip("safetensors.torch").save(dict(published().named_parameters()))


def test_share_memory(device):
    model = published(device)
    before = stored_bytes(model)
    assert model[0].weight.is_shared() == (device == "cuda")
    model.share_memory()
    assert all(each.is_shared() for each in (model[0].weight, model[0].weight.codes, model[0].weight.scale))
    assert_same_state(stored_bytes(model), before)
