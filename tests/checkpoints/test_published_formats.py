"""`te.load_fp8` on each publisher's names and shapes of scales, written here in plain torch."""

import json
from typing import NamedTuple

import pytest
import torch
from common import assert_same_bits, assert_same_state, relative_error
from fp8_checkpoints import (
    E4M3,
    LAYER,
    METHOD,
    SCALE,
    SIZES,
    build,
    config_in,
    dequantized_by_transformers,
    edit_config,
    edit_tensors,
    is_projection,
    logits,
    plain_tensors,
    refused,
    tensors_in,
    transformers,
)

import transformer_engine_torch as te

ALL = 10_000  # As a block's side.
UP = LAYER + "mlp.up_proj"


class Format(NamedTuple):
    method: dict | None
    scale_name: str
    block: tuple[int, int] = (128, 128)
    stored: object = None  # Makes the stored scale from the grid of float32 powers of two, or of any values.
    beside: tuple[str, ...] = ()  # Static scales of activations.
    dtype: torch.dtype = E4M3


def compressed(**weights):
    group = {"targets": ["Linear"], "weights": {"num_bits": 8, "type": "float", "symmetric": True} | weights}
    return {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": {"0": group}}


def exponents(scale):
    return (scale.log2() + 127).to(torch.uint8)


def e8m0(scale):
    return scale.to(torch.float8_e8m0fnu)


STATIC = {"quant_method": "fp8", "activation_scheme": "static"}
EXACT = {
    "compressed-tensors blocks": Format(
        compressed(strategy="block", block_structure=[128, 128]), "weight_scale"
    ),
    "compressed-tensors tensor": Format(
        compressed(strategy="tensor"), "weight_scale", (ALL, ALL), torch.flatten, ("input_scale",)
    ),
    "Mistral": Format(
        STATIC | {"weight_block_size": None},
        "weight_scale_inv",
        (ALL, ALL),
        torch.squeeze,
        ("activation_scale",),
    ),
    "Mistral's own names": Format(STATIC, "qscale_weight", (ALL, ALL), torch.squeeze, ("qscale_act",)),
    "ModelOpt tensor": Format(None, "weight_scale", (ALL, ALL), torch.squeeze, ("input_scale", "k_scale")),
    "ModelOpt blocks": Format(
        {"quant_method": "modelopt"}, "weight_scale", stored=lambda scale: scale[:, None, :, None]
    ),
    "E8M0 as uint8": Format(METHOD | {"scale_fmt": "ue8m0"}, "weight_scale_inv", stored=exponents),
    "DeepSeek-V4": Format(METHOD | {"scale_fmt": "ue8m0"}, "scale", stored=e8m0),
    "larger blocks": Format(METHOD | {"weight_block_size": [256, 256]}, "weight_scale_inv", (256, 256)),
}
FINER = {
    "compressed-tensors rows": Format(compressed(strategy="channel"), "weight_scale", (1, ALL)),
    "compressed-tensors groups": Format(compressed(strategy="group", group_size=64), "weight_scale", (1, 64)),
    "ModelOpt rows": Format(None, "weight_scale", (1, ALL), torch.flatten),
    "FBGEMM": Format({"quant_method": "fbgemm_fp8"}, "weight_scale", (1, ALL)),
    "MXFP8": Format(METHOD | {"weight_block_size": [1, 32]}, "weight_scale_inv", (1, 32), exponents),
    "smaller blocks": Format(METHOD | {"weight_block_size": [64, 64]}, "weight_scale_inv", (64, 64)),
    "E5M2": Format(METHOD, "weight_scale_inv", dtype=torch.float8_e5m2),
    "AMD's E4M3": Format(STATIC, "weight_scale", (ALL, ALL), torch.squeeze, dtype=torch.float8_e4m3fnuz),
}
both_kinds = pytest.mark.parametrize("family", ["llama", "mixtral"])


def quantized(weight, form):
    """Codes, the stored scale, and the true values."""
    rows, columns = form.block
    amax = [[block.abs().max() for block in strip.split(columns, 1)] for strip in weight.split(rows)]
    scale = torch.tensor(amax) / torch.finfo(form.dtype).max
    scale = scale.log2().ceil().exp2() if form.stored in (exponents, e8m0) else scale
    spread = scale[torch.arange(len(weight)) // rows][:, torch.arange(weight.shape[1]) // columns]
    codes = (weight / spread).to(form.dtype)
    return codes, (form.stored or torch.clone)(scale), codes.float() * spread


def publish_as(form, model, folder, chosen=is_projection):
    model.save_pretrained(folder)
    values, changes = tensors_in(folder), {}
    for key in filter(chosen, list(values)):
        layer = key.removesuffix("weight")
        changes[key], changes[layer + form.scale_name], values[key] = quantized(values[key], form)
        changes |= {layer + name: torch.tensor(0.25) for name in form.beside}
    edit_tensors(folder, changes)
    if form.method:
        edit_config(folder, quantization_config=form.method)
    else:
        (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "FP8"}}))
    return values


@both_kinds
@pytest.mark.parametrize("name", EXACT)
def test_codes_that_our_blocks_hold_stay_as_they_are(device, tmp_path, family, name):
    folder, original = tmp_path / "fp8", build(family, hidden_size=256, intermediate_size=384)
    values, before = publish_as(EXACT[name], original, folder), tensors_in(folder)
    model, info = te.load_fp8(folder, device_map=device, output_loading_info=True)
    assert not any(info.values())
    assert relative_error(logits(model), logits(original)) < 0.15
    te.save_fp8(model, folder)
    after, fp8_keys = tensors_in(folder), list(filter(is_projection, values))
    assert after.keys() == {*values, *(key + SCALE for key in fp8_keys)}
    assert_same_state({key: after[key] for key in values}, {key: before[key] for key in values})
    assert config_in(folder)["quantization_config"].items() >= METHOD.items()
    assert not (folder / "hf_quant_config.json").exists()
    assert_same_state(plain_tensors(model, tmp_path / "plain"), values)
    assert_same_state(plain_tensors(te.load_fp8(folder), tmp_path / "again"), values)


def test_one_scale_covers_partial_blocks(tmp_path):
    original = build(hidden_size=136, intermediate_size=300)
    values = publish_as(EXACT["ModelOpt tensor"], original, tmp_path / "fp8")
    assert_same_state(plain_tensors(te.load_fp8(tmp_path / "fp8"), tmp_path / "plain"), values)


@both_kinds
@pytest.mark.parametrize("name", FINER)
def test_any_other_format_names_a_route_that_works(device, tmp_path, family, name):
    folder = tmp_path / "fp8"
    values = publish_as(FINER[name], build(family), folder)
    refused(folder, folder / "model.safetensors", ".weight", "dequantize=True", "te.quantize_frozen")
    model = te.load_fp8(folder, dequantize=True, device_map=device)
    assert not any(layer.converted for layer in te.report(model))
    assert all(parameter.requires_grad for parameter in model.parameters())
    assert_same_state(plain_tensors(model, tmp_path / "plain"), values)
    expected = logits(model)
    te.quantize_frozen(te.convert(model.requires_grad_(False), min_features=2))
    assert relative_error(logits(model), expected) < 0.15


def test_finer_scales_that_are_constant_in_our_blocks_stay_in_fp8(tmp_path):
    form = Format(
        compressed(strategy="channel"), "weight_scale", (128, ALL), lambda s: s.repeat_interleave(128, 0)
    )
    values = publish_as(form, build(), tmp_path / "fp8")
    assert_same_state(plain_tensors(te.load_fp8(tmp_path / "fp8"), tmp_path / "plain"), values)


@pytest.mark.parametrize("name", ["pre_quant_scale", "weight_scale_2", "weight_zero_point", "unheard_of"])
@pytest.mark.parametrize("dequantize", [False, True])
def test_a_tensor_that_may_change_a_weight_is_not_ignored(tmp_path, name, dequantize):
    publish_as(EXACT["ModelOpt tensor"], build(), tmp_path)
    edit_tensors(tmp_path, {f"{UP}.{name}": torch.ones(128)})
    refused(tmp_path, f"{UP}.{name}", "not FP8 codes times one scale", dequantize=dequantize)


def test_a_zero_point_of_zero_is_dropped(tmp_path):
    publish_as(EXACT["compressed-tensors tensor"], build(), tmp_path)
    edit_tensors(tmp_path, {f"{UP}.weight_zero_point": torch.zeros(1).to(E4M3)})
    te.save_fp8(te.load_fp8(tmp_path), tmp_path)
    assert not any("zero_point" in key for key in tensors_in(tmp_path))


def test_fp8_tensors_are_never_called_plain(tmp_path):
    """Not even without a config or a scale. Nor are packed integers."""
    build().save_pretrained(tmp_path)
    edit_tensors(tmp_path, {f"{UP}.weight": torch.ones(256, 128).to(E4M3)})
    refused(tmp_path, f"{UP}.weight{SCALE} is missing")
    edit_tensors(tmp_path, {f"{UP}.weight": None, f"{UP}.weight_packed": torch.ones(256, 16).int()})
    refused(tmp_path, "weight_packed belongs to a quantized weight")


def test_the_e8m0_nan_is_refused(tmp_path):
    publish_as(EXACT["E8M0 as uint8"], build(), tmp_path)
    edit_tensors(tmp_path, {f"{UP}.weight{SCALE}": torch.full((2, 1), 255, dtype=torch.uint8)})
    refused(tmp_path, "holds a NaN")


def test_deepseek_v4_opens_with_its_grouped_projection_widened(tmp_path):
    if not hasattr(transformers, "DeepseekV4Config"):
        pytest.skip("this transformers has no DeepSeek-V4")
    sizes = {"head_dim": 128, "q_lora_rank": 128, "o_lora_rank": 128, "o_groups": 2, "num_key_value_heads": 1}
    experts = {"n_routed_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
    config = transformers.DeepseekV4Config(**SIZES | sizes | experts)
    original, folder = transformers.DeepseekV4ForCausalLM(config), tmp_path / "fp8"
    last = ("wq_a", "wq_b", "wkv", "wo_a", "wo_b", "w1", "w2", "w3", "q_b_proj", "o_a_proj")
    values = publish_as(
        EXACT["DeepSeek-V4"], original, folder, lambda key: key.endswith(tuple(f"{n}.weight" for n in last))
    )
    with pytest.warns(UserWarning, match="widens 1 FP8 weights.*o_a_proj"):
        model = te.load_fp8(folder)
    assert {"experts", "q_b_proj"} <= {
        layer.name.split(".")[-1] for layer in te.report(model) if layer.converted
    }
    assert_same_state(plain_tensors(model, tmp_path / "plain"), values)


@pytest.mark.parametrize("dequantize", [False, True])
@pytest.mark.parametrize("width", [384, 256, 128], ids=["oblong", "square down", "square gate and up"])
def test_qwen3_vl_stores_its_experts_transposed(device, tmp_path, width, dequantize):
    if transformers.__version__.startswith("5.0."):
        pytest.skip("this transformers cannot read Qwen3-VL's layout")
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 12, 12]}
    text = SIZES | {"hidden_size": 256, "head_dim": 64, "rope_parameters": rope}
    text |= {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": width}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "patch_size": 2}
    vision |= {"out_hidden_size": 256, "deepstack_visual_indexes": [], "num_position_embeddings": 4}
    config = transformers.Qwen3VLMoeConfig(text_config=text, vision_config=vision)
    original = transformers.Qwen3VLMoeForConditionalGeneration(config).eval()
    original.save_pretrained(tmp_path, save_original_format=False)
    for key, weight in original.state_dict().items():
        if ".experts." in key:
            parts = [quantized(matrix.T, Format(METHOD, "")) for matrix in weight]
            codes, scale, values = map(torch.stack, zip(*parts, strict=True))
            edit_tensors(tmp_path, {key: codes.contiguous(), key + SCALE: scale})
            weight.copy_(values.mT)
    edit_config(tmp_path, quantization_config=METHOD)
    model = te.load_fp8(tmp_path, dequantize=dequantize, device_map=device)
    assert sum(layer.converted for layer in te.report(model)) == (not dequantize)
    assert relative_error(logits(model), logits(original)) < 0.05
    assert_same_state(te.revert(model).cpu().state_dict(), original.state_dict())


def test_a_weight_that_transformers_splits_is_dequantized_whole(tmp_path):
    if not hasattr(transformers, "NomicBertConfig"):
        pytest.skip("this transformers has no NomicBERT")
    original, folder = transformers.NomicBertModel(transformers.NomicBertConfig(**SIZES)), tmp_path / "fp8"
    values = publish_as(EXACT["compressed-tensors blocks"], original, folder, lambda key: "Wqkv" in key)
    refused(folder, "Wqkv.weight", "Chunk", "dequantize=True")
    assert_same_state(plain_tensors(te.load_fp8(folder, dequantize=True), tmp_path / "plain"), values)


def test_transformers_reads_what_came_from_another_format(tmp_path):
    values = publish_as(EXACT["ModelOpt tensor"], build(), tmp_path)
    te.save_fp8(te.load_fp8(tmp_path), tmp_path)
    assert_same_bits(
        dequantized_by_transformers(tmp_path).get_parameter(f"{UP}.weight"), values[f"{UP}.weight"]
    )
