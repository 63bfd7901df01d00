"""`te.save_fp8`, against a plain-torch quantizer and both of transformers' readers."""

import copy
import json
import os
import sys

import pytest
import reference
import torch
from common import assert_same_bits, assert_same_state, relative_error
from fp8_checkpoints import (
    BLOCK,
    E4M3,
    FAMILIES,
    LAYER,
    METHOD,
    SCALE,
    build,
    config_in,
    contents,
    converted,
    dequantized_by_transformers,
    is_projection,
    kept_in_fp8_by_transformers,
    logits,
    publish,
    tensors_in,
    transformers,
)
from frozen_models import share_arrived, stored_bytes
from torch import nn
from torch.distributed import checkpoint
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.distributed.fsdp import fully_shard

import transformer_engine_torch as te

pytestmark = pytest.mark.filterwarnings("error:te.save_fp8")

every_family = pytest.mark.parametrize("family", FAMILIES)


def frozen(model):
    return te.quantize_frozen(model.requires_grad_(False))


def fp8_names(folder):
    """The last part of each FP8 layer's name."""
    return {key.split(".")[-2] for key, each in tensors_in(folder).items() if each.dtype == E4M3}


def other_modules(folder):
    return config_in(folder)["quantization_config"]["modules_to_not_convert"]


def assert_readers_agree(folder):
    """Transformers' two readers hold what `load_fp8` does."""
    ours = te.load_fp8(folder)
    assert_same_state(kept_in_fp8_by_transformers(folder).state_dict(), stored_bytes(ours))
    assert_same_state(dequantized_by_transformers(folder).state_dict(), te.revert(ours).state_dict())


@every_family
@pytest.mark.parametrize("is_frozen", [False, True])
def test_the_files_hold_the_plain_checkpoint_quantized(device, tmp_path, family, is_frozen):
    model = build(family, torch.bfloat16)
    model.save_pretrained(tmp_path / "plain")
    expected = tensors_in(tmp_path / "plain")
    for key in filter(is_projection, list(expected)):
        expected[key], expected[key + SCALE] = reference.quantize(expected[key], (E4M3, BLOCK, "pow2"))
    te.convert(model.to(device), min_features=2)
    te.save_fp8(frozen(model) if is_frozen else model, tmp_path / "fp8")
    assert_same_state(tensors_in(tmp_path / "fp8"), expected)
    config = config_in(tmp_path / "fp8")
    lists = dict.fromkeys(["modules_to_not_convert", "ignored_layers"], other_modules(tmp_path / "fp8"))
    assert config.pop("quantization_config") == METHOD | lists
    assert config == config_in(tmp_path / "plain")
    assert contents(tmp_path / "fp8").keys() == contents(tmp_path / "plain").keys()


@every_family
@pytest.mark.parametrize("max_shard_size", ["5GB", "60KB"])
def test_every_reader_gets_the_same_model(tmp_path, family, max_shard_size):
    model = converted(family)
    te.save_fp8(model, tmp_path, max_shard_size=max_shard_size)
    assert (len(list(tmp_path.glob("*.safetensors"))) > 3) == (max_shard_size == "60KB")
    assert_readers_agree(tmp_path)
    assert_same_bits(logits(te.load_fp8(tmp_path)), logits(frozen(copy.deepcopy(model))))
    assert relative_error(logits(dequantized_by_transformers(tmp_path)), logits(te.revert(model))) < 0.08


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("llama", []),
        ("qwen2", []),
        ("qwen2_moe", ["mlp.gate", "mlp.shared_expert_gate"]),
        ("mixtral", ["mlp.gate", "block_sparse_moe.gate"]),
    ],
)
def test_the_config_names_every_other_linear_layer_and_router(tmp_path, family, expected):
    te.save_fp8(converted(family), tmp_path)
    assert sorted(other_modules(tmp_path)) == sorted(["lm_head", *(LAYER + name for name in expected)])


@pytest.mark.parametrize("is_frozen", [False, True])
def test_the_model_is_unchanged(tmp_path, is_frozen):
    model = te.convert(build("mixtral"), min_features=2, fuse_loss=True)
    model = frozen(model) if is_frozen else model

    def snapshot():
        return model.config.to_dict(), te.report(model), set(vars(model)), list(map(id, model.parameters()))

    outputs, before, state = logits(model), snapshot(), stored_bytes(model)
    te.save_fp8(model, str(tmp_path))
    assert snapshot() == before
    assert_same_state(stored_bytes(model), state)
    assert_same_bits(logits(model), outputs)
    assert config_in(tmp_path)["architectures"] == ["MixtralForCausalLM"]


ATTENTION, MLP = {"q_proj", "k_proj", "v_proj", "o_proj"}, {"gate_proj", "up_proj", "down_proj"}
DECLINED = {
    "narrow keys": ("llama", {"num_key_value_heads": 1}, (), "merged with.*no multiple", MLP | {"o_proj"}),
    "skipped value": ("llama", {}, "*.v_proj", "merged with", MLP | {"o_proj"}),
    "skipped up": ("llama", {}, "*.up_proj", "merged with", ATTENTION | {"down_proj"}),
    "uneven MLP": ("llama", {"intermediate_size": 200}, (), "no multiple of 128", ATTENTION),
    "uneven experts": ("qwen3_moe", {"moe_intermediate_size": 64}, (), "no multiple of 128", ATTENTION),
    "uneven renamed experts": ("mixtral", {"intermediate_size": 192}, (), "no multiple of 128", ATTENTION),
    "stacked experts": ("gpt_oss", {}, (), "one by one", ATTENTION),
    "latent attention": ("deepseek_v3", {}, (), "merged with", MLP | {"q_b_proj", "kv_b_proj", "o_proj"}),
}


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("case", DECLINED)
def test_what_readers_cannot_take_is_written_plain(tmp_path, case, is_frozen):
    family, changes, skip, reason, expected = DECLINED[case]
    model = te.convert(build(family, **changes), min_features=2, skip=skip)
    with pytest.warns(UserWarning, match=reason) as caught:
        te.save_fp8(frozen(model) if is_frozen else model, tmp_path)
    assert [each.filename for each in caught if "save_fp8" in str(each.message)] == [__file__]
    assert fp8_names(tmp_path) == expected
    assert_readers_agree(tmp_path)
    state = te.revert(model).state_dict()
    for key, each in stored_bytes(te.load_fp8(tmp_path)).items():
        if each.dtype != E4M3 and not key.endswith(SCALE):
            assert_same_bits(each, state[key])


def test_conv1d_is_never_fp8(tmp_path):
    model = frozen(converted("gpt2"))
    with pytest.warns(UserWarning, match=r"none in FP8.*Conv1D, not nn.Linear \(4"):
        te.save_fp8(model, tmp_path)
    assert len(other_modules(tmp_path)) == 5
    assert_same_state(kept_in_fp8_by_transformers(tmp_path).state_dict(), te.revert(model).state_dict())
    with pytest.warns(UserWarning, match="no FP8 weight"):
        assert_same_state(te.load_fp8(tmp_path).state_dict(), model.state_dict())


@pytest.mark.parametrize("tied", [False, True])
def test_a_converted_head_is_written_plain(tmp_path, tied):
    model = te.convert(build(tie_word_embeddings=tied), filter_fn=lambda module, name: True)
    with pytest.warns(UserWarning, match="output head"):
        te.save_fp8(model, tmp_path)
    assert ("lm_head.weight" in tensors_in(tmp_path)) != tied
    loaded = te.load_fp8(tmp_path)
    assert (loaded.lm_head.weight is loaded.model.embed_tokens.weight) == tied
    assert_same_bits(loaded.lm_head.weight, model.lm_head.weight)


def test_layers_that_transformers_keeps_in_float32_are_written_plain(tmp_path):
    config = transformers.T5Config(vocab_size=32, d_model=128, d_ff=128, num_layers=1, num_heads=2)
    model = te.convert(transformers.T5ForConditionalGeneration(config), min_features=2)
    with pytest.warns(UserWarning, match="float32"):
        te.save_fp8(model, tmp_path)
    assert fp8_names(tmp_path) == {"q", "k", "v", "o", "wi"}
    loaded = te.load_fp8(tmp_path, dtype=torch.float16)
    assert type(loaded) is transformers.T5ForConditionalGeneration
    assert loaded.encoder.block[0].layer[1].DenseReluDense.wo.weight.dtype == torch.float32


def test_a_name_that_begins_another_takes_that_layer_with_it(tmp_path):
    model = build()
    model.model.layers[0].self_attn.o = nn.Linear(128, 1)
    with pytest.warns(UserWarning, match="by its name.*o_proj"):
        te.save_fp8(te.convert(model, min_features=2), tmp_path)
    assert LAYER + "self_attn.o_proj" in other_modules(tmp_path)


def test_experts_that_were_read_stacked_are_written_one_by_one(tmp_path):
    build("qwen3_moe").save_pretrained(tmp_path, save_original_format=False)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    te.save_fp8(te.convert(model, min_features=2), tmp_path, overwrite=True)
    assert tensors_in(tmp_path)[LAYER + "mlp.experts.10.up_proj.weight"].dtype == E4M3


def test_wrappers_leave_no_trace(tmp_path):
    model = frozen(converted())
    te.save_fp8(model, tmp_path / "bare")
    block = model.model.layers[0]
    block.mlp, block.self_attn.q_proj = checkpoint_wrapper(block.mlp), torch.compile(block.self_attn.q_proj)
    model.model.layers[0], model.lm_head = torch.compile(block), torch.compile(model.lm_head)
    te.save_fp8(torch.compile(model), tmp_path / "wrapped")
    assert contents(tmp_path / "wrapped") == contents(tmp_path / "bare")


@pytest.mark.parametrize("in_place", [False, True])
def test_adapters_are_refused_until_merged(tmp_path, in_place):
    peft = pytest.importorskip("peft")
    wrapped = peft.get_peft_model(build(), peft.LoraConfig(r=4, init_lora_weights=False))
    te.quantize_frozen(te.convert(wrapped, min_features=2))
    with pytest.raises(ValueError, match=r"q_proj.*adapter.*te\.revert.*merge_and_unload"):
        te.save_fp8(wrapped.get_base_model() if in_place else wrapped, tmp_path / "saved")
    assert not (tmp_path / "saved").exists()
    expected = logits(te.revert(wrapped))
    te.save_fp8(te.convert(wrapped.merge_and_unload(), min_features=2), tmp_path)
    assert relative_error(logits(dequantized_by_transformers(tmp_path)), expected) < 0.05


@pytest.mark.parametrize("size", [0, 1e-3, 1e-2])
@pytest.mark.parametrize(
    ("family", "name"), [("llama", "up_proj.weight"), ("mixtral", "experts.gate_up_proj")]
)
def test_a_small_update_to_reverted_weights_survives(device, tmp_path, family, name, size):
    model = te.revert(frozen(converted(family, hidden_size=256, intermediate_size=1152))).to(device)
    weight = model.get_parameter(f"{LAYER}mlp.{name}")
    before = weight.clone()
    update = size * before.std() * torch.randn_like(before)
    weight += update
    random_state = torch.get_rng_state()
    for folder in "first", "second":
        te.save_fp8(te.convert(model, min_features=2), tmp_path / folder)
    assert contents(tmp_path / "first") == contents(tmp_path / "second")
    assert torch.equal(torch.get_rng_state(), random_state)
    saved = dequantized_by_transformers(tmp_path / "first").get_parameter(f"{LAYER}mlp.{name}").to(device)
    if size:
        assert ((saved - before) * update).sum().item() == pytest.approx(
            update.square().sum().item(), rel=0.1
        )
    assert relative_error(saved, weight) <= 0.03 * bool(size)


@pytest.mark.parametrize("family", ["llama", "mixtral"])
@pytest.mark.parametrize("in_float32", [False, True])
def test_a_fine_tune_changes_only_what_it_adapted(device, tmp_path, family, in_float32):
    """The source's scales are amax / 448. In float32, an adapter below bfloat16's last bit arrives too."""
    peft = pytest.importorskip("peft")
    publish(build(family, torch.bfloat16), tmp_path / "source")
    config = peft.LoraConfig(
        r=4, lora_alpha=0.01 if in_float32 else 1, target_modules=["q_proj"], init_lora_weights=False
    )
    model = peft.get_peft_model(te.load_fp8(tmp_path / "source").to(device), config)
    adapted = model.get_base_model().get_submodule(f"{LAYER}self_attn.q_proj")
    before, update = adapted.weight.float().clone(), adapted.get_delta_weight("default")
    merged = te.convert(te.revert(model.float() if in_float32 else model).merge_and_unload(), min_features=2)
    te.save_fp8(te.quantize_frozen(merged).bfloat16() if in_float32 else merged, tmp_path / "tuned")
    source, tuned = (
        {key: tensor for key, tensor in tensors_in(tmp_path / name).items() if "q_proj" not in key}
        for name in ("source", "tuned")
    )
    assert_same_state(tuned, source)
    after = te.load_fp8(tmp_path / "tuned", dtype=torch.float32).get_parameter(
        f"{LAYER}self_attn.q_proj.weight"
    )
    assert share_arrived(after.to(device) - before, update) == pytest.approx(1, abs=0.15)


def test_a_pruned_weight_is_rounded_to_nearest(tmp_path):
    model = converted()
    weight = model.model.layers[0].mlp.up_proj.weight.data
    weight[:, ::2] = 0
    te.save_fp8(model, tmp_path)
    expected, _ = reference.quantize(weight, (E4M3, BLOCK, "pow2"))
    assert_same_bits(tensors_in(tmp_path)[LAYER + "mlp.up_proj.weight"], expected)


def save_on_ranks(mesh, folder, is_frozen):
    def made():
        torch.manual_seed(0)
        model = converted().to(mesh.device_type)
        return frozen(model) if is_frozen else model

    model = made()
    model.model.norm.requires_grad_()
    te.save_fp8(nn.parallel.DistributedDataParallel(model), folder / "whole")
    model = made()
    fully_shard(model.model.layers[0], mesh=mesh)
    with pytest.raises(ValueError, match=r"is sharded.*distributed\.checkpoint"):
        te.save_fp8(fully_shard(model, mesh=mesh), folder / "gathered")
    checkpoint.save(get_model_state_dict(model), checkpoint_id=folder / "shards")
    whole = frozen(converted()) if is_frozen else converted()
    state = whole.state_dict()
    checkpoint.load(state, checkpoint_id=folder / "shards")
    whole.load_state_dict(state)
    te.save_fp8(whole, folder / "gathered")


@pytest.mark.heavy
@pytest.mark.parametrize("is_frozen", [False, True])
def test_ddp_saves_and_fsdp_names_a_way_that_works(ranks, tmp_path, is_frozen):
    ranks.run(save_on_ranks, tmp_path, is_frozen)
    assert contents(tmp_path / "gathered") == contents(tmp_path / "whole")


def test_bad_arguments_write_nothing(tmp_path):
    folder, file, broken = tmp_path / "new", tmp_path / "file", converted()
    file.write_text("kept")
    broken.model.layers[0].mlp.up_proj.weight.data[3, 4] = torch.inf
    headed = nn.Sequential(converted(), nn.Linear(4, 4))
    for model, directory, error, words in [
        ({}, folder, TypeError, "model is a dict"),
        (te.Linear(128, 128), folder, TypeError, "must be a transformers.PreTrainedModel"),
        (headed, folder, TypeError, "model is a Sequential"),
        (build(), folder, ValueError, "call te.convert"),
        (converted().to("meta"), folder, ValueError, "meta device"),
        (broken, folder, ValueError, r"mlp\.up_proj\.weight holds a NaN or an infinity"),
        (converted(), None, TypeError, "directory is a NoneType"),
        (converted(), "", ValueError, "directory is empty"),
        (converted(), file, NotADirectoryError, "is a file"),
    ]:
        with pytest.raises(error, match=words):
            te.save_fp8(model, directory)
    with pytest.raises(ValueError, match="unit"):
        te.save_fp8(converted(), folder, max_shard_size="large")
    with pytest.raises(TypeError, match="overwrite is a str"):
        te.save_fp8(converted(), folder, overwrite="no")
    assert contents(tmp_path) == {"file": b"kept"}


def test_without_transformers_the_error_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    for call in (lambda: te.save_fp8(nn.Linear(1, 1), tmp_path), lambda: te.load_fp8(tmp_path)):
        with pytest.raises(ImportError, match=r"transformers 5.*\[huggingface\]"):
            call()


@pytest.mark.parametrize(("first", "second"), [("5GB", "60KB"), ("60KB", "5GB"), ("60KB", "100KB")])
def test_saving_again_leaves_no_stale_weights_and_keeps_other_files(tmp_path, first, second):
    te.save_fp8(converted(), tmp_path / "used", max_shard_size=first)
    (tmp_path / "used" / "tokenizer.json").write_text("kept")
    open_model, model = te.load_fp8(tmp_path / "used"), converted()
    outputs = logits(open_model)
    for name in "used", "fresh":
        te.save_fp8(model, tmp_path / name, max_shard_size=second)
    assert contents(tmp_path / "used") == contents(tmp_path / "fresh") | {"tokenizer.json": b"kept"}
    assert_same_bits(logits(open_model), outputs)


def test_a_shard_index_names_every_tensor(tmp_path):
    te.save_fp8(converted("mixtral"), tmp_path, max_shard_size="60KB")
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    assert index["weight_map"].keys() == tensors_in(tmp_path).keys()


@pytest.mark.parametrize("error", [OSError("No space left on device"), KeyboardInterrupt()], ids=repr)
@pytest.mark.parametrize(
    ("module", "name"), [(transformers.modeling_utils, "safe_save_file"), (os, "fsync"), (os, "replace")]
)
def test_a_failure_at_any_call_leaves_the_earlier_checkpoint(tmp_path, monkeypatch, module, name, error):
    te.save_fp8(converted(), tmp_path, max_shard_size="200KB")
    before, model, real = contents(tmp_path), converted(intermediate_size=128), getattr(module, name)
    for allowed in range(100):
        calls = iter(range(1000))

        def failing(*args, calls=calls, allowed=allowed, **kwargs):
            if next(calls) == allowed:
                raise error
            return real(*args, **kwargs)

        monkeypatch.setattr(module, name, failing)
        try:
            te.save_fp8(model, tmp_path, max_shard_size="150KB")
            break
        except type(error):
            assert contents(tmp_path) == before
    assert allowed > 1
    assert config_in(tmp_path)["intermediate_size"] == 128
