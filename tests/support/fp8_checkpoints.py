"""Tiny Hugging Face models, and FP8 checkpoints of them that are made and read without the package."""

import json
import re

import pytest
import reference
import torch

import transformer_engine_torch as te

transformers = pytest.importorskip("transformers", minversion="5")
safetensors = pytest.importorskip("safetensors.torch")

E4M3, BLOCK, SCALE = torch.float8_e4m3fn, (128, 128), "_scale_inv"
METHOD = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
SIZES = {
    "vocab_size": 128,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
# Every token takes every expert, so noise cannot change a route. Expert 10 sorts ahead of expert 2 as text.
ROUTED = {"num_experts": 11, "num_experts_per_tok": 11, "moe_intermediate_size": 256}
FAMILIES = {
    "llama": {},
    "qwen2": {"tie_word_embeddings": True},
    "phi3": {},
    "gpt_neox": {},
    "qwen3_moe": ROUTED,
    "qwen2_moe": ROUTED | {"shared_expert_intermediate_size": 128},
    "mixtral": {"num_local_experts": 3, "num_experts_per_tok": 3},
}
OTHERS = {
    "gpt2": {},
    "minimax_m2": {"num_local_experts": 8, "num_experts_per_tok": 2, "head_dim": 64},
    "gpt_oss": {"num_local_experts": 2, "num_experts_per_tok": 2, "head_dim": 64},
    "deepseek_v3": {"q_lora_rank": 128, "kv_lora_rank": 128, "first_k_dense_replace": 1},
}
LAYER = "model.layers.0."
IDS = torch.arange(3, 27).view(2, 12)


def build(family="llama", dtype=torch.float32, **changes):
    """Rows and columns differ in size, so that no two blocks of a weight have one scale."""
    config = transformers.AutoConfig.for_model(family, **SIZES | (FAMILIES | OTHERS)[family] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    for each in model.parameters():
        if each.dim() > 1:
            gains = 2 ** (
                3 * torch.rand(*each.shape[:-2], *(-(-side // 128) for side in each.shape[-2:])) - 2
            )
            each.data.mul_(reference.spread(gains, each.shape, BLOCK))
    return model


def converted(family="llama", dtype=torch.float32, **changes):
    return te.convert(build(family, dtype, **changes), te.Float8BlockScaling(), min_features=2)


def logits(model):
    with torch.no_grad():
        return model(IDS.to(model.device)).logits.cpu()


def tensors_in(folder):
    files = sorted(folder.glob("*.safetensors"))
    return {key: each.clone() for file in files for key, each in safetensors.load_file(file).items()}


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def plain_tensors(model, folder):
    te.revert(model).save_pretrained(folder)
    assert "quantization_config" not in config_in(folder)
    return tensors_in(folder)


def refused(folder, *words, error=ValueError, **options):
    with pytest.raises(error, match=".*".join(re.escape(str(word)) for word in words)):
        te.load_fp8(folder, **options)


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(config_in(folder) | changes))


def edit_tensors(folder, changes):
    """Of a checkpoint in one file. None removes a tensor."""
    tensors = {key: each for key, each in (tensors_in(folder) | changes).items() if each is not None}
    (folder / "model.safetensors").unlink()
    safetensors.save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def is_projection(key):
    last = key.split(".")[-2]
    return key.endswith(".weight") and any(
        word in last for word in ("proj", "dense", "query", "w1", "w2", "w3")
    )


def publish(model, folder, scale_dtype=torch.float32, chosen=is_projection):
    """As publishers do: scales that are no powers of two, on any shape. Gives the tensors' true values."""
    model.save_pretrained(folder)
    values, changes = tensors_in(folder), {}
    kind = "pow2" if scale_dtype.itemsize == 1 else "fp32"
    for key in filter(chosen, list(values)):
        codes, scale = reference.quantize(values[key], (E4M3, BLOCK, kind))
        changes |= {key: codes, key + SCALE: scale.to(scale_dtype)}
        values[key] = reference.values(codes, changes[key + SCALE], BLOCK).to(values[key].dtype)
    edit_tensors(folder, changes)
    edit_config(folder, quantization_config=METHOD | {"fmt": "e4m3"})
    return values


def dequantized_by_transformers(folder):
    method = transformers.FineGrainedFP8Config(dequantize=True)
    return _opened(folder, quantization_config=method)


def kept_in_fp8_by_transformers(folder, **options):
    """With the modules that it builds on a GPU. They load anywhere, though they run only there."""
    with pytest.MonkeyPatch.context() as patch:
        reader = transformers.quantizers.quantizer_finegrained_fp8.FineGrainedFP8HfQuantizer
        patch.setattr(reader, "validate_environment", lambda *args, **kwargs: None)
        return _opened(folder, **options)


def _opened(folder, **options):
    pytest.importorskip("accelerate")
    if transformers.__version__.startswith("5.0.") and any(".experts." in key for key in tensors_in(folder)):
        pytest.skip("this transformers cannot read FP8 experts itself")
    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, **options
    )
    assert not any(info.values()), info
    return model
