"""The causal model types of transformers, and a sample of its encoders. Sizes go by their configs' names."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from .sample import MOST_PARAMETERS, Sample, by_name, perturbed, step

VOCABULARY = 128
_SIZES = by_name(
    {
        VOCABULARY: "vocab_size vocab_size_per_layer_input",
        96: "intermediate_size ffn_dim n_inner d_ff dff ffn_hidden_size decoder_ffn_dim encoder_ffn_dim "
        "d_inner dense_intermediate_size intermediate_size_mlp shared_intermediate_size",
        64: "hidden_size d_model n_embd emb_dim d_embed embedding_size word_embed_proj_dim lru_width",
        32: "moe_intermediate_size shared_expert_intermediate_size expert_ffn_hidden_size "
        "q_lora_rank kv_lora_rank",
        16: "head_dim v_head_dim global_head_dim kv_channels linear_key_head_dim linear_value_head_dim "
        "mamba_d_state mamba_d_head mamba_head_dim mamba_chunk_size chunk_size ssm_state_size state_size",
        8: "rotary_dim qk_rope_head_dim qk_nope_head_dim mamba_n_heads mamba_num_heads",
        4: "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads "
        "num_experts num_local_experts n_routed_experts moe_num_experts num_experts_per_tok moe_topk moe_k "
        "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers linear_num_value_heads",
        2: "num_key_value_heads linear_num_key_heads",
        1: "n_group topk_group first_k_dense_replace mamba_n_groups n_groups",
    }
)
_EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 4, "n_shared_experts": 1}
_PARTICULARS: dict[str, dict[str, Any]] = {
    "deepseek_v2": _EXPERTS,
    "dots1": _EXPERTS,
    "falcon_h1": {"mamba_d_ssm": 128},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "kimi_linear": {"num_experts_per_token": 4},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2, "local_attn_chunk_length": 16},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}

_IMAGES = {"image_size": 32, "patch_size": 8}
_ENCODERS: dict[str, dict[str, Any]] = {
    "albert": {},
    "bert": {},
    "clip_text_model": {},
    "clip_vision_model": _IMAGES,
    "deberta-v2": {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]},
    "dinov2": _IMAGES,
    "dinov3_vit": _IMAGES,
    "distilbert": {"dim": 64, "hidden_dim": 96},
    "modernbert": {
        "num_hidden_layers": 2,
        "layer_types": ["full_attention", "sliding_attention"],
        "local_attention": 8,
    },
    "mt5": {"d_kv": 16, "num_decoder_layers": 2},
    "roberta": {},
    "siglip_vision_model": _IMAGES,
    "t5": {"d_kv": 16, "num_decoder_layers": 2},
    "vit": _IMAGES | {"pooler_output_size": 64},
    "whisper": {"num_mel_bins": 8, "max_source_positions": 12},
}
ENCODERS = sorted(_ENCODERS)


def _shrunk(defaults: dict[str, Any], is_decoder: bool) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    for name, value in defaults.items():
        if name in _SIZES and (isinstance(value, int) or name in ("num_key_value_heads", "head_dim")):
            changes[name] = _SIZES[name]
        elif name.endswith("_token_id") and isinstance(value, int) and value >= VOCABULARY:
            changes[name] = 1
        elif ("drop" in name or "jitter" in name) and isinstance(value, float):
            changes[name] = 0.0
        elif name.endswith("_config") and isinstance(value, dict):
            kept = {key: item for key, item in value.items() if not key.endswith("layer_types")}
            changes[name] = kept | _shrunk(value, is_decoder)
    if "kv_lora_rank" in defaults:
        changes |= {"num_key_value_heads": 4} | ({"head_dim": 8} if "head_dim" in changes else {})
    return changes | ({"is_decoder": is_decoder} if "is_decoder" in defaults else {})


def _configs(model_type: str, is_decoder: bool, particulars: dict[str, Any]) -> Iterator[Any]:
    """Some configs compute their head size, and some have one list entry for each layer."""
    changes = _shrunk(transformers.AutoConfig.for_model(model_type).to_dict(), is_decoder) | particulars
    for left_out in ((), ("head_dim",), ("num_hidden_layers",), ("num_key_value_heads", "head_dim")):
        with contextlib.suppress(Exception):
            yield transformers.AutoConfig.for_model(
                model_type, **{name: value for name, value in changes.items() if name not in left_out}
            )


def tokens(device: str = "cpu") -> Tensor:
    return torch.randint(3, VOCABULARY, (2, 11), generator=torch.Generator().manual_seed(0)).to(device)


def causal_inputs(model: Any, ids: Tensor) -> dict[str, Any]:
    """Only GIT takes images without tokens that stand for them."""
    inputs = {"input_ids": ids, "use_cache": False}
    if model.config.model_type == "git":
        images = torch.randn(len(ids), 3, 224, 224, generator=torch.Generator().manual_seed(0))
        inputs["pixel_values"] = images.to(ids.device)
    return inputs


def results(model: nn.Module, ids: Tensor) -> list[Tensor]:
    """The logits, and every gradient in one vector."""
    return step(model, causal_inputs(model, ids))


def small_model(model_type: str, ids: Tensor) -> nn.Module | None:
    """A causal one. None unless the original builds and runs."""
    with contextlib.suppress(Exception):
        for config in _configs(model_type, True, _PARTICULARS.get(model_type, {})):
            with contextlib.suppress(Exception):
                with torch.device("meta"):
                    size = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
                if size > MOST_PARAMETERS:
                    continue
                torch.manual_seed(0)
                model = perturbed(transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32))
                if all(
                    result.isfinite().all() for result in results(copy.deepcopy(model.to(ids.device)), ids)
                ):
                    return model
    return None


def encoder(model_type: str, device: str = "cpu", **changes: Any) -> Sample:
    """One of `ENCODERS` without a head, and with its decoder if it has one."""
    config = next(_configs(model_type, False, _ENCODERS[model_type] | changes))
    torch.manual_seed(0)
    model: Any = perturbed(transformers.AutoModel.from_config(config, dtype=torch.float32)).to(device)
    choices = {
        "input_ids": tokens(),
        "pixel_values": torch.randn(2, 3, 32, 32),
        "input_features": torch.randn(2, 8, 24),
    }
    inputs = {model.main_input_name: choices[model.main_input_name].to(device)}
    decoder = {"decoder_input_ids": tokens(device)[:, :7].clone()} if config.is_encoder_decoder else {}
    return Sample(model, inputs | decoder)
