"""Weights that are stored in FP8 under DDP and FSDP2, against the same model in one process."""

import copy

import pytest
import torch
from common import assert_same_bits, assert_same_state, relative_error
from frozen_models import stored_bytes, with_published_scales
from shards import whole
from torch import distributed, nn
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

import transformer_engine_torch as te

transformers = pytest.importorskip("transformers", minversion="5")
peft = pytest.importorskip("peft")

pytestmark = pytest.mark.heavy


def lora_model(mesh, seed=0):
    """Its MLPs shard unevenly, and across a block."""
    torch.manual_seed(seed)
    sizes = {"hidden_size": 64, "intermediate_size": 201, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, use_cache=False, **sizes))
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(model.to(mesh.device_type), config)
    return te.quantize_frozen(te.convert(model, min_features=1))


def sharded(mesh, model, **options):
    for block in model.model.model.layers:
        fully_shard(block, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def check(mesh, model, alone, tolerance=1e-5):
    """Two steps, whose gradients add up."""
    model.zero_grad(), alone.zero_grad()
    for seed in range(2):
        torch.manual_seed(seed)
        ids = torch.randint(50, (mesh.size(), 2, 9), device=mesh.device_type)
        model(ids[mesh.get_rank()], labels=ids[mesh.get_rank()]).loss.backward()
        for each in ids:
            (alone(each, labels=each).loss / mesh.size()).backward()
    assert all(each.reason.startswith("fused: ") for each in te.report(model) if each.converted)
    for (name, actual), expected in zip(model.named_parameters(), alone.parameters(), strict=True):
        assert (actual.grad is None) == (expected.grad is None)
        if actual.grad is not None:
            gradient = whole(actual.grad.to(mesh.device_type))
            assert relative_error(gradient, expected.grad.double()) < tolerance, name


def ddp_case(mesh):
    """Each rank begins with other weights, and gets the first one's."""
    model = nn.parallel.DistributedDataParallel(lora_model(mesh, mesh.get_rank()))
    check(mesh, model, lora_model(mesh))
    layer = nn.parallel.DistributedDataParallel(lone_layer(mesh, mesh.get_rank())).module
    assert_same_bits(layer.weight.clone(), lone_layer(mesh, 0).weight.clone())
    with pytest.raises(RuntimeError, match=r"te\.revert"):
        distributed.all_reduce(layer.weight.data)


def lone_layer(mesh, seed, rows=24):
    """Its bias has another type, so that the weight is broadcast alone."""
    torch.manual_seed(seed)
    layer = te.Linear(40, rows, device=mesh.device_type)
    layer.weight = nn.Parameter(layer.weight.detach().bfloat16(), requires_grad=False)
    return te.quantize_frozen(layer)


def test_ddp(ranks):
    ranks.run(ddp_case)


def fsdp_case(mesh, kind):
    alone, options = lora_model(mesh), {"reshard_after_forward": kind != "kept"}
    model = copy.deepcopy(alone)
    if kind == "mixed":
        options["mp_policy"] = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    if kind == "offloaded":
        options["offload_policy"] = CPUOffloadPolicy(pin_memory=mesh.device_type == "cuda")
    if kind == "checkpointed":
        model.gradient_checkpointing_enable({"use_reentrant": False})
    sharded(mesh, model.train(), **options)
    if kind == "compiled":
        for block in model.model.model.layers:
            block.compile(backend="aot_eager")
    check(mesh, model, alone, {"mixed": 0.2, "compiled": 0.1}.get(kind, 1e-5))
    codes = (
        model.state_dict()["base_model.model.model.layers.0.mlp.up_proj.base_layer.weight"].to_local().codes
    )
    assert codes.dtype == torch.float8_e4m3fn
    assert len(codes) <= -(-201 // mesh.size())


@pytest.mark.parametrize("kind", ["resharded", "kept", "mixed", "offloaded", "checkpointed", "compiled"])
def test_fsdp(ranks, kind):
    ranks.run(fsdp_case, kind)


def lone_group_case(mesh, rows):
    """A group of nothing but FP8. With one row, a rank has none."""
    layer = te.quantize_frozen(te.Linear(40, rows, False, mesh.device_type).requires_grad_(False))
    x = torch.randn(5, 40, device=mesh.device_type)
    expected = layer(x)
    fully_shard(layer, mesh=mesh, reshard_after_forward=True)
    for _ in range(2):
        assert_same_bits(layer(x), expected)


@pytest.mark.parametrize("rows", [1, 256])
def test_a_group_of_only_frozen_weights(ranks, rows):
    ranks.run(lone_group_case, rows)


def checkpoint_case(mesh, folder):
    checkpoint.save(get_model_state_dict(sharded(mesh, lora_model(mesh))), checkpoint_id=folder)
    for model in (sharded(mesh, lora_model(mesh, 1)), lora_model(mesh, 1)):
        with torch.no_grad():
            model(torch.zeros(1, 3, dtype=torch.long, device=mesh.device_type))
        state = get_model_state_dict(model)
        checkpoint.load(state, checkpoint_id=folder)
        set_model_state_dict(model, state)
        if isinstance(next(model.parameters()), DTensor):
            check(mesh, model, lora_model(mesh))
        else:
            assert_same_state(stored_bytes(model), stored_bytes(lora_model(mesh)))


def test_a_distributed_checkpoint_loads_sharded_or_whole(ranks, tmp_path):
    ranks.run(checkpoint_case, str(tmp_path))


def published_layer(mesh, rows, seed=0):
    torch.manual_seed(seed)
    layer = te.Linear(140, rows, False, mesh.device_type).requires_grad_(False)
    return with_published_scales(te.quantize_frozen(layer))


def true_values_case(mesh, rows, folder):
    """With one row, a rank has none, and still needs the scales."""
    whole_layer, x = published_layer(mesh, rows), torch.randn(5, 140, device=mesh.device_type)
    layer = fully_shard(published_layer(mesh, rows), mesh=mesh)
    checkpoint.save(layer.state_dict(), checkpoint_id=folder)
    plain = nn.Linear(140, rows, False, mesh.device_type)
    for target in plain, fully_shard(copy.deepcopy(plain), mesh=mesh):
        checkpoint.load(target.state_dict(), checkpoint_id=folder)
        assert_same_bits(whole(target.weight), whole_layer.weight + 0)
    other = fully_shard(published_layer(mesh, rows, 1), mesh=mesh)
    checkpoint.load(other.state_dict(), checkpoint_id=folder)
    assert_same_bits(other(x), whole_layer(x))
    options = StateDictOptions(full_state_dict=True)
    full = get_model_state_dict(layer, options=options)
    assert_same_bits(full["weight"] + 0, whole_layer.weight + 0)
    set_model_state_dict(layer, full, options=options)
    assert_same_bits(layer(x), whole_layer(x))


@pytest.mark.parametrize("rows", [1, 300])
def test_a_sharded_state_has_the_true_values(ranks, tmp_path, rows):
    ranks.run(true_values_case, rows, str(tmp_path))


def refusals_case(mesh):
    model = sharded(mesh, lora_model(mesh))
    with pytest.raises(ValueError, match="stored in FP8 and sharded"):
        te.revert(model)
    weight = model.model.model.layers[0].mlp.up_proj.weight
    read = weight.full_tensor if mesh.size() > 1 else weight.full_tensor().sum  # One rank gathers nothing.
    with pytest.raises(RuntimeError, match="has no values by itself"):
        read()
    check(mesh, te.quantize_frozen(model), lora_model(mesh))
    layer = fully_shard(te.Linear(8, 8, device=mesh.device_type).requires_grad_(False), mesh=mesh)
    with pytest.raises(ValueError, match="before fully_shard"):
        te.quantize_frozen(layer)


def test_what_shards_cannot_do_is_refused(ranks):
    ranks.run(refusals_case)
