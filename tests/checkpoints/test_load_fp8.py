"""`te.load_fp8`, on checkpoints that plain torch or transformers wrote."""

import copy
import pickle
import shutil
import tracemalloc

import pytest
import torch
from common import assert_same_bits, assert_same_state, relative_error
from fp8_checkpoints import (
    E4M3,
    FAMILIES,
    IDS,
    LAYER,
    METHOD,
    SCALE,
    build,
    config_in,
    converted,
    dequantized_by_transformers,
    edit_config,
    edit_tensors,
    is_projection,
    kept_in_fp8_by_transformers,
    logits,
    plain_tensors,
    publish,
    refused,
    tensors_in,
    transformers,
)
from frozen_models import stored_bytes
from torch.utils._python_dispatch import TorchDispatchMode

import transformer_engine_torch as te

UP, EXPERT = LAYER + "mlp.up_proj.weight", LAYER + "mlp.experts.3.up_proj.weight"
every_family = pytest.mark.parametrize("family", FAMILIES)


@every_family
def test_a_published_checkpoint_keeps_its_bytes_and_its_meaning(device, tmp_path, family):
    original = build(family)
    values = publish(original, tmp_path / "published")
    model = te.load_fp8(tmp_path / "published", device_map=device)
    assert (type(model).__name__, model.training) == (type(original).__name__, False)
    assert {each.device.type for each in model.parameters()} == {device}
    assert all(each.converted == ("stored in FP8" in each.reason) for each in te.report(model))
    assert relative_error(logits(model), logits(dequantized_by_transformers(tmp_path / "published"))) < 0.06
    te.save_fp8(model, tmp_path / "again")
    assert_same_state(tensors_in(tmp_path / "again"), tensors_in(tmp_path / "published"))
    assert_same_state(plain_tensors(model, tmp_path / "plain"), values)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("original_format", [True, False])
def test_what_transformers_writes_is_read(tmp_path, family, original_format):
    """Its writer drops an axis from the scale of an expert that is only one block wide."""
    build(family, hidden_size=256).save_pretrained(tmp_path / "plain")
    method = transformers.FineGrainedFP8Config()
    theirs = kept_in_fp8_by_transformers(tmp_path / "plain", quantization_config=method)
    theirs.save_pretrained(tmp_path / "fp8", save_original_format=original_format, max_shard_size="300KB")
    state = stored_bytes(te.load_fp8(tmp_path / "fp8"))
    assert sum(each.dtype == E4M3 for each in state.values()) >= 6
    assert_same_state(state, theirs.state_dict())


@pytest.mark.parametrize("scale_dtype", [torch.bfloat16, torch.float16, torch.float8_e8m0fnu], ids=str)
@pytest.mark.parametrize(
    ("family", "changes"),
    [("llama", {"hidden_size": 136, "intermediate_size": 300}), ("qwen3_moe", {"hidden_size": 136})],
)
def test_partial_blocks_and_narrow_scales(tmp_path, family, changes, scale_dtype):
    model = build(family, **changes)
    values = publish(model, tmp_path / "fp8", scale_dtype)
    loaded = te.load_fp8(tmp_path / "fp8")
    assert relative_error(logits(loaded), logits(model)) < 0.1
    assert_same_state(plain_tensors(loaded, tmp_path / "plain"), values)


def test_just_the_fp8_layers_are_converted_and_frozen(tmp_path):
    names = {LAYER + "self_attn.k_proj", LAYER + "mlp.down_proj", "lm_head"}
    original = build()
    publish(original, tmp_path, chosen=lambda key: key.removesuffix(".weight") in names)
    model = te.load_fp8(tmp_path)
    assert {each.name for each in te.report(model) if each.converted} == names
    assert {each.reason for each in te.report(model) if not each.converted} == {"not FP8 in the checkpoint"}
    assert {key for key, each in model.named_parameters() if not each.requires_grad} == {
        name + ".weight" for name in names
    }
    assert relative_error(logits(model), logits(original)) < 0.08


def test_experts_with_only_one_weight_in_fp8(tmp_path):
    original = build("qwen3_moe")
    publish(original, tmp_path, chosen=lambda key: "down_proj" in key)
    assert relative_error(logits(te.load_fp8(tmp_path)), logits(original)) < 0.08


@pytest.mark.parametrize("family", ["llama", "mixtral"])
@pytest.mark.parametrize("dtype", [None, "auto", torch.float32, "float16"], ids=str)
def test_dtype_is_that_of_every_parameter_and_leaves_the_codes(tmp_path, family, dtype):
    publish(build(family, torch.bfloat16), tmp_path)
    model = te.load_fp8(tmp_path, dtype=dtype)
    expected = {torch.float32: torch.float32, "float16": torch.float16}.get(dtype, torch.bfloat16)
    assert {each.dtype for each in model.parameters()} == {expected} == {logits(model).dtype}
    key = LAYER + "self_attn.o_proj.weight"
    for each in key, key + SCALE:
        assert_same_bits(stored_bytes(model)[each], tensors_in(tmp_path)[each])


def test_other_options_reach_from_pretrained(tmp_path):
    original = build()
    original.generation_config.max_new_tokens = 3
    publish(original, tmp_path / "inner")
    options = {"subfolder": "inner", "attn_implementation": "eager", "use_cache": False}
    model, info = te.load_fp8(tmp_path, output_loading_info=True, **options)
    assert (model.config._attn_implementation, model.config.use_cache) == ("eager", False)
    assert not any(info.values())
    assert model.generate(IDS, min_new_tokens=3).shape == (2, 15)
    config = transformers.AutoConfig.from_pretrained(tmp_path / "inner")
    assert_same_bits(
        logits(te.load_fp8(tmp_path / "inner", config=config)), logits(te.load_fp8(tmp_path / "inner"))
    )
    assert config.quantization_config["quant_method"] == "fp8"


def test_a_name_and_a_revision_are_found_in_the_hub_cache(tmp_path):
    repository, models = tmp_path / "models--someone--tiny", {"main": converted(), "old": converted()}
    (repository / "refs").mkdir(parents=True)
    for digit, (revision, model) in enumerate(models.items()):
        (repository / "refs" / revision).write_text(str(digit) * 40)
        te.save_fp8(model, repository / "snapshots" / (str(digit) * 40), max_shard_size="100KB")
    for revision, model in models.items():
        loaded = te.load_fp8("someone/tiny", revision=revision, cache_dir=tmp_path, local_files_only=True)
        assert loaded.name_or_path == "someone/tiny"
        assert_same_bits(loaded.lm_head.weight, model.lm_head.weight)


class WideStorages(TorchDispatchMode):
    """Adds up the elements of every real tensor that is made wider than a byte."""

    def __init__(self):
        super().__init__()
        self.seen = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if type(result) is torch.Tensor and not result.is_meta and result.itemsize > 1 and not op.is_view:
            self.seen[result.data_ptr()] = result  # Held, so that no address is used twice.
        return result


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_no_weight_is_ever_widened(tmp_path, monkeypatch, family):
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # A mode sees only its own thread.
    publish(build(family, torch.bfloat16, vocab_size=8, hidden_size=512, intermediate_size=512), tmp_path)
    with WideStorages() as mode:
        te.load_fp8(tmp_path, dtype=torch.float32)
    assert 8 * 512 <= max(each.numel() for each in mode.seen.values()) < 256 * 512


def test_a_loaded_model_copies_pickles_and_saves_its_values(tmp_path):
    publish(build("mixtral"), tmp_path / "fp8")
    model = te.load_fp8(tmp_path / "fp8")
    shutil.rmtree(tmp_path / "fp8")
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert_same_bits(logits(twin), logits(model))
    model.save_pretrained(tmp_path / "plain")
    plain = type(model).from_pretrained(tmp_path / "plain")
    assert_same_state(plain.state_dict(), te.revert(copy.deepcopy(model)).state_dict())
    assert not any(getattr(model, name, None) for name in ("is_quantized", "hf_quantizer"))


def test_adapters_train_on_it_fused(device, tmp_path):
    peft = pytest.importorskip("peft")
    publish(build(), tmp_path)
    config = peft.LoraConfig(r=4, target_modules="all-linear")
    model, ids = peft.get_peft_model(te.load_fp8(tmp_path, device_map=device), config), IDS.to(device)
    assert not any("unfused" in each.reason for each in te.report(model))
    optimizer, losses = (
        torch.optim.Adam([each for each in model.parameters() if each.requires_grad], 0.01),
        [],
    )
    for _ in range(8):
        optimizer.zero_grad()
        losses.append(model(ids, labels=ids).loss)
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] - 0.1


@pytest.mark.parametrize(
    ("method", "words"),
    [
        (None, ["no quantization_config", "te.quantize_frozen"]),
        ({"quant_method": "gptq", "bits": 4}, ["quant_method is 'gptq'"]),
        ({"quant_method": "compressed-tensors"}, ["quant_method is 'compressed-tensors'"]),
        ({"quant_method": "fp8"}, ["no tensor is FP8"]),
        (METHOD | {"weight_block_size": [0, 32]}, ["weight_block_size is [0, 32]"]),
        (
            {"quant_method": "compressed-tensors", "transform_config": {"a": 1}},
            ["rotates", "from_pretrained"],
        ),
    ],
)
def test_another_kind_of_checkpoint_is_named(tmp_path, method, words):
    build().save_pretrained(tmp_path)
    if method:
        edit_config(tmp_path, quantization_config=method)
    refused(tmp_path, tmp_path / "config.json", *words)


FAULTS = {
    "no scale": (lambda codes, scale: (codes, None), f"{SCALE} is missing"),
    "no codes": (lambda codes, scale: (None, scale), " is missing"),
    "scale transposed": (
        lambda codes, scale: (codes, scale.T.contiguous()),
        f"{SCALE} is torch.float32 of shape [1, 2]",
    ),
    "one scale": (lambda codes, scale: (codes, scale[0, 0]), f"{SCALE} is torch.float32 of shape []"),
    "integer scale": (lambda codes, scale: (codes, scale.int()), f"{SCALE} is torch.int32"),
    "NaN scale": (lambda codes, scale: (codes, scale * torch.nan), f"{SCALE} holds a NaN"),
    "E5M2": (lambda codes, scale: (codes.view(torch.float8_e5m2), scale), " is torch.float8_e5m2"),
    "packed": (lambda codes, scale: (codes.view(torch.int8), scale), " is torch.int8"),
    "plain with a scale": (lambda codes, scale: (codes.float(), scale), " is not torch.float8_e4m3fn"),
    "vector": (lambda codes, scale: (codes[0], scale), " is torch.float8_e4m3fn, but it is no matrix"),
    "too few rows": (lambda codes, scale: (codes[:128], scale[:1]), " has shape [128, 128]"),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(("family", "key"), [("llama", UP), ("qwen3_moe", EXPERT)])
def test_a_bad_tensor_is_named_with_its_file(tmp_path, family, key, fault):
    publish(build(family), tmp_path)
    tensors, (change, words) = tensors_in(tmp_path), FAULTS[fault]
    edit_tensors(
        tmp_path, dict(zip((key, key + SCALE), change(tensors[key], tensors[key + SCALE]), strict=True))
    )
    refused(tmp_path, tmp_path / "model.safetensors", key + words)


def test_missing_and_misshapen_tensors_are_named(tmp_path):
    def damaged(changes):
        publish(build("qwen3_moe"), tmp_path)
        edit_tensors(tmp_path, changes)
        return tmp_path

    file, norm = tmp_path / "model.safetensors", "model.norm.weight"
    refused(damaged({norm: None}), tmp_path, norm)
    refused(damaged({norm: torch.ones(5)}), file, f"{norm} has shape [5]", "[128]")
    refused(damaged({EXPERT: None, EXPERT + SCALE: None}), file, "experts.gate_up_proj", "[11, 512, 128]")
    refused(damaged({EXPERT: torch.ones(256, 128), EXPERT + SCALE: None}), file, f"{EXPERT} is not")


def test_tensors_that_the_model_has_no_place_for_are_left_to_transformers(tmp_path):
    publish(build(num_hidden_layers=2), tmp_path)
    model, info = te.load_fp8(tmp_path, num_hidden_layers=1, output_loading_info=True)
    assert len(model.model.layers) == 1
    assert "model.layers.1.mlp.up_proj.weight" in info["unexpected_keys"]


@pytest.mark.parametrize(
    ("family", "changes", "chosen", "words"),
    [
        (
            "llama",
            {},
            lambda key: "embed" in key,
            ["embed_tokens.weight", "not the weight of a linear layer"],
        ),
        ("qwen3_moe", {"moe_intermediate_size": 100}, is_projection, ["gate_proj.weight", "[100, 128]"]),
    ],
)
def test_a_weight_that_cannot_keep_its_bytes_is_refused(tmp_path, family, changes, chosen, words):
    values = publish(build(family, **changes), tmp_path / "fp8", chosen=chosen)
    refused(tmp_path / "fp8", "model.safetensors", *words, "dequantize=True")
    assert_same_state(
        plain_tensors(te.load_fp8(tmp_path / "fp8", dequantize=True), tmp_path / "plain"), values
    )


def test_an_fp8_head_that_the_config_ties_is_refused(tmp_path):
    values = publish(build(), tmp_path, chosen=lambda key: "lm_head" in key)
    refused(tmp_path, "model.safetensors", "lm_head.weight", "ties it", tie_word_embeddings=True)
    assert_same_bits(te.load_fp8(tmp_path, dequantize=True).lm_head.weight, values["lm_head.weight"])


@pytest.mark.parametrize("kept", [0, 5, 40, -1, -20000])
@pytest.mark.parametrize("max_shard_size", ["5GB", "100KB"])
def test_a_truncated_file_is_named(tmp_path, kept, max_shard_size):
    te.save_fp8(converted(), tmp_path, max_shard_size=max_shard_size)
    edit_config(tmp_path, dtype=None)  # transformers would now look for the dtype in the first file.
    file = min(tmp_path.glob("*.safetensors"))
    file.write_bytes(file.read_bytes()[:kept])
    refused(tmp_path, file, "truncated", *["ends before the end of", ".weight"] * (kept < 0))


def test_a_missing_shard_and_a_bad_index_are_named(tmp_path):
    te.save_fp8(converted(), tmp_path, max_shard_size="100KB")
    file = max(tmp_path.glob("*.safetensors"))
    file.unlink()
    refused(tmp_path, file, "missing", error=FileNotFoundError)
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map"')
    refused(tmp_path, "model.safetensors.index.json", tmp_path, "truncated")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (b'{"metadata": {}}', "no object named weight_map"),
        (b'{"metadata": {}, "weight_map": []}', "no object named weight_map"),
        (b'{"weight_map": {"a": "b"}}', "no object named metadata"),
        (b'{"metadata": {}, "weight_map": {}}', "a file's name for each tensor"),
        (b'{"metadata": {}, "weight_map": {"a": 1}}', "a file's name for each tensor"),
        (b"[]", "no object named weight_map"),
        (b"\xff\x00\xfe", "truncated or damaged"),
    ],
)
def test_a_damaged_index_is_named(tmp_path, text, words):
    te.save_fp8(converted(), tmp_path, max_shard_size="100KB")
    (tmp_path / "model.safetensors.index.json").write_bytes(text)
    refused(tmp_path, "model.safetensors.index.json", tmp_path, words)


@pytest.mark.parametrize("length", [2**63, 2**40, 50_000_000, 3_000_000, 100, 0])
def test_a_damaged_header_length_is_named_without_reading_the_shard(tmp_path, length):
    te.save_fp8(converted(vocab_size=4096), tmp_path)
    te.load_fp8(tmp_path)  # So that its imports are not counted.
    file = tmp_path / "model.safetensors"
    file.write_bytes(length.to_bytes(8, "little") + file.read_bytes()[8:])
    tracemalloc.start()
    try:
        refused(tmp_path, file, "damaged")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < file.stat().st_size / 4


def test_bad_arguments(tmp_path):
    publish(build(), tmp_path)
    refused(3, "name_or_directory is a int", error=TypeError)
    refused(tmp_path, "dequantize is a int", error=TypeError, dequantize=1)
    refused(tmp_path, "does not take tp_plan", error=TypeError, tp_plan="auto")
    refused(tmp_path, "cannot offload", device_map={"model": "cpu", "lm_head": "disk"})
    refused(tmp_path, "cannot offload", device_map="auto", max_memory={"cpu": 50_000})
    edit_config(tmp_path, architectures=["Unheard"])
    refused(tmp_path, "config.json", "architectures names Unheard")


def test_progress_is_shown(tmp_path, capsys):
    te.save_fp8(converted(), tmp_path)
    assert "100%" in capsys.readouterr().err
    te.load_fp8(tmp_path)
    assert "100%" in capsys.readouterr().err


def test_a_model_of_several_parts_round_trips(tmp_path):
    """Transformers renames all its layers as it loads."""
    vision = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision = transformers.CLIPVisionConfig(image_size=16, patch_size=8, **vision)
    config = transformers.LlavaConfig(vision_config=vision, text_config=build().config, image_token_index=127)
    model = te.convert(transformers.LlavaForConditionalGeneration(config).eval(), min_features=2)
    te.save_fp8(model, tmp_path)
    expected = stored_bytes(te.quantize_frozen(model.requires_grad_(False)))
    assert sum(each.dtype == E4M3 for each in expected.values()) == 15
    assert_same_state(stored_bytes(te.load_fp8(tmp_path)), expected)
    method = config_in(tmp_path)["quantization_config"]
    edit_config(
        tmp_path,
        quantization_config=None,
        text_config=config_in(tmp_path)["text_config"] | {"quantization_config": method},
    )
    assert_same_state(stored_bytes(te.load_fp8(tmp_path)), expected)


OWN_CODE = """
import transformers

class OwnConfig(transformers.LlamaConfig):
    model_type = "own"

class OwnForCausalLM(transformers.LlamaForCausalLM):
    config_class = OwnConfig
"""


@pytest.mark.heavy
def test_a_model_with_its_own_code_round_trips(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    first, second = tmp_path / "first", tmp_path / "second"
    publish(build(), first)
    expected = logits(te.load_fp8(first))
    (first / "own.py").write_text(OWN_CODE)
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    edit_config(first, model_type="own", architectures=["OwnForCausalLM"], auto_map=classes)
    refused(first, "trust_remote_code", trust_remote_code=False)
    te.save_fp8(te.convert(te.load_fp8(first, trust_remote_code=True), fuse_loss=True), second)
    model = te.load_fp8(second, trust_remote_code=True)
    assert type(model).__name__ == "OwnForCausalLM"
    assert_same_bits(logits(model), expected)
