"""Loading and saving keeps what the model has no place for, and what it holds rounded."""

import copy
import pickle
import shutil

import pytest
import torch
from common import assert_same_bits, assert_same_state
from fp8_checkpoints import (
    LAYER,
    SCALE,
    build,
    config_in,
    edit_config,
    edit_tensors,
    logits,
    publish,
    refused,
    tensors_in,
    transformers,
)

import transformer_engine_torch as te

DRAFT = "model.layers.1."
BIAS = torch.linspace(7.0, 7.01, 8)


def drafts_in(folder, prefix=DRAFT):
    return {
        key.removeprefix(prefix): each for key, each in tensors_in(folder).items() if key.startswith(prefix)
    }


def publish_with_draft(folder, depth=1):
    """As DeepSeek does: one layer more than the model has, of which some parts are not FP8."""
    publish(build(num_hidden_layers=depth + 1), folder)
    prefix = f"model.layers.{depth}."
    extra = {"eh_proj.weight": torch.randn(128, 256), "enorm.weight": torch.randn(128)}
    edit_tensors(folder, {prefix + key: each for key, each in extra.items()})
    edit_config(folder, num_hidden_layers=depth, num_nextn_predict_layers=1)
    return drafts_in(folder, prefix)


def merged(model):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, init_lora_weights=False))
    return te.convert(te.revert(model).merge_and_unload(), min_features=2)


JOURNEYS = {
    "none": lambda model: model,
    "merge": merged,
    "deepcopy": copy.deepcopy,
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
    "cast": lambda model: model.bfloat16(),
}


@pytest.mark.parametrize("journey", JOURNEYS)
def test_a_draft_layer_is_carried_though_its_source_is_gone(device, tmp_path, journey):
    expected = publish_with_draft(tmp_path / "source")
    model = te.load_fp8(tmp_path / "source", device_map=device)
    shutil.rmtree(tmp_path / "source")
    te.save_fp8(JOURNEYS[journey](model), tmp_path)
    assert_same_state(drafts_in(tmp_path), expected)
    config = config_in(tmp_path)
    assert config["num_nextn_predict_layers"] == 1
    for name in "modules_to_not_convert", "ignored_layers":
        assert sorted(config["quantization_config"][name]) == ["lm_head", DRAFT + "eh_proj"]


def test_saving_into_the_loaded_folder_again_and_again(tmp_path):
    expected, model = publish_with_draft(tmp_path), te.load_fp8(tmp_path)
    for max_shard_size in "100KB", "5GB":
        te.save_fp8(model, tmp_path, max_shard_size=max_shard_size)
        assert_same_state(drafts_in(tmp_path), expected)


def test_matrices_stay_on_disk_and_a_rewritten_source_is_refused(tmp_path):
    expected, file = publish_with_draft(tmp_path / "source"), tmp_path / "source" / "model.safetensors"
    model, intact = copy.deepcopy(te.load_fp8(tmp_path / "source")), file.read_bytes()
    codes = expected["mlp.up_proj.weight"].view(torch.uint8).numpy().tobytes()
    with file.open("r+b") as stream:
        stream.seek(intact.index(codes))
        stream.write(bytes(100))
    with pytest.raises(
        OSError, match=r"source/model\.safetensors no longer holds.*up_proj.*put the original"
    ):
        te.save_fp8(model, tmp_path / "saved")
    assert not (tmp_path / "saved").exists()
    file.unlink()
    file.write_bytes(intact)
    te.save_fp8(model, tmp_path / "saved")
    assert_same_state(drafts_in(tmp_path / "saved"), expected)


def test_a_draft_layer_follows_the_last_layer_that_is_left(tmp_path):
    expected = publish_with_draft(tmp_path / "source", depth=2)
    te.save_fp8(te.load_fp8(tmp_path / "source", num_hidden_layers=1), tmp_path)
    assert_same_state(drafts_in(tmp_path), expected)
    assert not drafts_in(tmp_path, "model.layers.2.")


def test_leftovers_take_the_format_that_is_written(tmp_path):
    publish(build(), tmp_path)
    codes, rows = torch.randn(256, 128).to(torch.float8_e4m3fn), torch.rand(256, 1)
    tensors = {"a.weight": codes, "a.weight_scale": torch.tensor(0.5), "a.input_scale": torch.tensor(2.0)}
    tensors |= {"b.weight": codes.clone(), "b.weight_scale": rows, "norm.scale": torch.ones(3)}
    edit_tensors(tmp_path, {"mtp." + key: each for key, each in tensors.items()})
    edit_config(tmp_path, quantization_config={"quant_method": "modelopt"})
    te.save_fp8(te.load_fp8(tmp_path), tmp_path)
    expected = {"a.weight": codes, "a.weight" + SCALE: torch.full((2, 1), 0.5), "norm.scale": torch.ones(3)}
    assert_same_state(drafts_in(tmp_path, "mtp."), expected | {"b.weight": codes.float() * rows})
    assert config_in(tmp_path)["quantization_config"]["ignored_layers"] == ["lm_head", "mtp.b"]


def test_a_damaged_leftover_is_refused_before_training(tmp_path):
    publish_with_draft(tmp_path)
    edit_tensors(tmp_path, {DRAFT + "mlp.up_proj.weight" + SCALE: None})
    refused(tmp_path, DRAFT, SCALE + " is missing")


@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_a_config_does_not_declare_drafts_that_from_pretrained_dropped(tmp_path, family):
    build(family).save_pretrained(tmp_path / "plain")
    edit_config(tmp_path / "plain", num_nextn_predict_layers=1, use_mtp=True, mtp_num_hidden_layers=2)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "plain")
    te.save_fp8(te.convert(model, min_features=2), tmp_path)
    config = config_in(tmp_path)
    assert [config[name] for name in ("num_nextn_predict_layers", "mtp_num_hidden_layers")] == [0, 0]
    assert config["use_mtp"] is False
    assert model.config.num_nextn_predict_layers == 1


def publish_with_wide_tensors(folder, dtype=torch.bfloat16):
    publish(build("minimax_m2", dtype), folder)
    (bias_key,) = (key for key in tensors_in(folder) if key.endswith("e_score_correction_bias"))
    wide = {bias_key: BIAS, bias_key.replace("e_score_correction_bias", "gate.weight"): torch.randn(8, 128)}
    wide["model.norm.weight"] = torch.rand(128)
    edit_tensors(folder, wide)
    return wide


def test_a_router_chooses_by_its_bias_as_stored(device, tmp_path):
    publish_with_wide_tensors(tmp_path)
    model = te.load_fp8(tmp_path, device_map=device)
    assert_same_bits(model.get_buffer(LAYER + "mlp.e_score_correction_bias").cpu(), BIAS)
    assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16} == {logits(model).dtype}


@pytest.mark.parametrize("journey", ["none", "cast", "pickle"])
@pytest.mark.parametrize("dtype", [None, torch.float32], ids=str)
def test_wide_tensors_are_saved_as_they_were_stored(device, tmp_path, dtype, journey):
    wide = publish_with_wide_tensors(tmp_path)
    te.save_fp8(JOURNEYS[journey](te.load_fp8(tmp_path, dtype=dtype, device_map=device)), tmp_path)
    assert_same_state({key: tensors_in(tmp_path)[key] for key in wide}, wide)


def test_a_cast_of_a_float32_model_rounds_all_but_the_bias(tmp_path):
    bias_key, *others = publish_with_wide_tensors(tmp_path, torch.float32)
    te.save_fp8(te.load_fp8(tmp_path).bfloat16(), tmp_path)
    assert_same_bits(tensors_in(tmp_path)[bias_key], BIAS)
    assert {tensors_in(tmp_path)[key].dtype for key in others} == {torch.bfloat16}


def test_a_wide_tensor_that_was_trained_is_saved_as_trained(tmp_path):
    publish_with_wide_tensors(tmp_path)
    model = te.load_fp8(tmp_path)
    model.model.norm.weight.data[3] += 1
    te.save_fp8(model, tmp_path)
    assert_same_bits(tensors_in(tmp_path)["model.norm.weight"], model.model.norm.weight)
