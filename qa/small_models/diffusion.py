"""The transformers of diffusers, 64 wide and two blocks deep. Sizes and inputs go by the arguments' names."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import diffusers
import torch
from diffusers.models import transformers as diffusion_transformers

from .sample import MOST_PARAMETERS, Sample, by_name, perturbed, step

WAN, FLUX, SD3 = "WanTransformer3DModel", "FluxTransformer2DModel", "SD3Transformer2DModel"
QWEN_IMAGE, DIT = "QwenImageTransformer2DModel", "DiTTransformer2DModel"
NAMES = sorted(
    name
    for name, member in vars(diffusion_transformers).items()
    if inspect.isclass(member) and issubclass(member, diffusers.ModelMixin)
)

_BATCH, _CHANNELS, _SIDE, _FRAMES, _IMAGE_TOKENS, _TEXT_TOKENS, _WIDTH = 2, 16, 8, 2, 16, 5, 64
_SIZES = by_name(
    {
        96: "intermediate_size ffn_dim ffn_hidden_size ff_dim ff_inner_dim moe_intermediate_dim "
        "text_intermediate_size",
        _WIDTH: "hidden_size dim model_dim embed_dim dit_dim caption_projection_dim time_embed_dim time_dim "
        "adaln_dim approximator_hidden_dim text_dim text_embed_dim joint_attention_dim cross_attention_dim "
        "caption_channels cap_feat_dim pooled_projection_dim text_in_dim context_in_dim in_text_dim "
        "in_text_dim2 text_encoder_dim cross_attention_dim_t5 text_embed_2_dim image_embed_dim dit_text_dim "
        "condition_dim cond_token_dim global_cond_dim global_states_input_dim cross_attention_input_dim "
        "embedding_dim text_hidden_dim llm_features_dim text_emb_dim audio_cross_attention_dim",
        32: "multiple_of adaln_lora_dim",
        _CHANNELS: "in_channels out_channels in_visual_dim out_visual_dim latent_dim io_channels "
        "vace_in_channels audio_in_channels audio_out_channels attention_head_dim head_dim "
        "cross_attention_head_dim audio_attention_head_dim",
        _SIDE: "sample_size sample_height sample_width norm_num_groups rotary_dim",
        _TEXT_TOKENS: "max_text_seq_length text_len text_len_t5 num_embeddings",
        4: "num_attention_heads num_heads n_heads n_kv_heads dit_heads num_cross_attention_heads num_experts "
        "text_num_attention_heads text_num_key_value_heads audio_num_attention_heads",
        2: "num_layers num_single_layers num_hidden_layers n_layers depth dit_depth num_mmdit_layers "
        "num_single_dit_layers mmdit_layers num_visual_blocks num_key_value_heads num_kv_heads "
        "num_key_value_attention_heads num_text_layers",
        1: "num_refiner_layers n_refiner_layers num_text_blocks approximator_layers",
    }
)
_ROTARY_AXES = ["axes_dims_rope", "axes_dim_rope", "axes_dims", "rope_axes_dim", "rope_dim", "rope_dim_list"]
_SECOND_CONDITIONS = ("image_embeds", "encoder_hidden_states_2", "encoder_attention_mask_2")
_AXES_OF_A_HEAD = {2: (8, 8), 3: (4, 6, 6), 4: (4, 4, 4, 4)}
_PARTICULARS: dict[str, dict[str, Any]] = {
    QWEN_IMAGE: {"out_channels": _CHANNELS // 4},
    "AuraFlowTransformer2DModel": {"pos_embed_max_size": 16},
    "CogVideoXTransformer3DModel": {"sample_frames": 5},
    "CogView4Transformer2DModel": {"rope_axes_dim": (256, 256)},
    "ConsisIDTransformer3DModel": {"sample_frames": 5},
    "CosmosTransformer3DModel": {"concat_padding_mask": False},
    "EasyAnimateTransformer3DModel": {"patch_size": 2, "mmdit_layers": 2},
    "HiDreamImageTransformer2DModel": {
        "patch_size": 2,
        "caption_channels": [_WIDTH] * 2,
        "llama_layers": [0, 1, 0, 1],
        "max_resolution": (_SIDE, _SIDE),
        "axes_dims_rope": (4, 6, 6),
        "num_activated_experts": 4,
    },
    "HunyuanDiT2DModel": {"patch_size": 2, "use_style_cond_and_image_meta_size": False},
    "LatteTransformer3DModel": {
        "patch_size": 2,
        "norm_type": "ada_norm_single",
        "video_length": _FRAMES,
    },
    "LuminaNextDiT2DModel": {"num_kv_heads": 4},
    "PRXTransformer2DModel": {"axes_dim": [8, 8]},
    "PixArtTransformer2DModel": {"use_additional_conditions": False},
    "TransformerTemporalModel": {"cross_attention_dim": None},
    "WanVACETransformer3DModel": {"vace_layers": [0]},
}


def _config(name: str) -> dict[str, Any]:
    config: dict[str, Any] = {}
    for key, parameter in inspect.signature(getattr(diffusers, name).__init__).parameters.items():
        if key in _SIZES:
            config[key] = _SIZES[key]
        elif key in _ROTARY_AXES:
            config[key] = _AXES_OF_A_HEAD[len(parameter.default)]
        elif "dropout" in key and isinstance(parameter.default, float):
            config[key] = 0.0
    return config | _PARTICULARS.get(name, {})


def _conditions(axes: int) -> dict[str, Any]:
    """All that goes with the latents, under each of its names. A position has this many axes."""
    text, mask = torch.randn(_BATCH, _TEXT_TOKENS, _WIDTH), torch.ones(_BATCH, _TEXT_TOKENS, dtype=torch.bool)
    values = {
        text: "encoder_hidden_states text_bth",
        mask: "encoder_attention_mask encoder_mask text_embedding_mask text_embedding_mask_t5",
        torch.randn(_BATCH, _WIDTH): "pooled_projections pooled_embeds proj_embedding",
        torch.tensor([0.3, 0.8]): "timestep timesteps r_timestep",
        torch.tensor([1, 3]): "class_labels",
        torch.full((_BATCH,), _TEXT_TOKENS): "text_lens",
        torch.randint(4, (_IMAGE_TOKENS, axes)).float(): "img_ids",
        torch.zeros(_TEXT_TOKENS, axes): "txt_ids",
        torch.full((_BATCH, 2), 64.0): "original_size target_size crop_coords",
        torch.randn(_BATCH, _CHANNELS, _FRAMES, _SIDE, _SIDE): "control_hidden_states",
        4: "height width",
        1: "num_frames",
        (torch.arange(_FRAMES), torch.arange(4), torch.arange(4)): "visual_rope_pos",
        torch.arange(_TEXT_TOKENS): "text_rope_pos",
        torch.randn(_BATCH, 1, _WIDTH): "global_hidden_states",
        torch.randn(_BATCH, 3, _WIDTH): "image_embeds encoder_hidden_states_2",
        torch.ones(_BATCH, 3, dtype=torch.bool): "encoder_attention_mask_2",
    }
    return by_name(values) | {"img_shapes": [[(1, 4, 4)]] * _BATCH}


def _particular_inputs() -> dict[str, dict[str, Any]]:
    """What these models take besides, or in place of, the guessed inputs."""
    text, image = torch.randn(_BATCH, _TEXT_TOKENS, _WIDTH), torch.randn(_BATCH, _CHANNELS, _SIDE, _SIDE)
    last = {"hidden_states": torch.randn(_BATCH, _FRAMES, _SIDE, _SIDE, _CHANNELS)}
    frames = torch.rand(_BATCH, _FRAMES)
    return {
        "AnyFlowTransformer3DModel": {"timestep": frames, "r_timestep": frames / 2},
        "BriaFiboTransformer2DModel": {"text_encoder_layers": [text] * 4},
        "GlmImageTransformer2DModel": {
            "prior_token_id": torch.randint(64, (_BATCH, _IMAGE_TOKENS)),
            "prior_token_drop": torch.zeros(_BATCH, dtype=torch.bool),
        },
        "HiDreamImageTransformer2DModel": {
            "encoder_hidden_states_t5": text,
            "encoder_hidden_states_llama3": torch.stack([text, -text]),
            "img_ids": None,
        },
        "HunyuanDiT2DModel": {"encoder_hidden_states_t5": text},
        "Kandinsky5Transformer3DModel": last,
        "Krea2Transformer2DModel": {
            "encoder_hidden_states": torch.stack([text, -text], 2),
            "position_ids": torch.randint(4, (_TEXT_TOKENS + _IMAGE_TOKENS, 3)),
        },
        "LTX2VideoTransformer3DModel": {
            "audio_hidden_states": torch.randn(_BATCH, 6, _CHANNELS),
            "audio_encoder_hidden_states": text,
            "audio_num_frames": 6,
        },
        "LuminaNextDiT2DModel": {"image_rotary_emb": torch.polar(torch.ones(8, 8, 8), torch.rand(8, 8, 8))},
        "TransformerTemporalModel": {"encoder_hidden_states": None},
        "ZImageTransformer2DModel": {
            "x": list(image[:, :, None]),
            "t": torch.rand(_BATCH),
            "cap_feats": list(text),
        },
    }


def _guessed_inputs(model: Any) -> Iterator[dict[str, Any]]:
    """Latents come as images, as videos in two orders, as tokens or as sound."""
    axes = next((len(model.config[key]) for key in _ROTARY_AXES if model.config.get(key)), 3)
    wanted = inspect.signature(model.forward).parameters
    conditions = {key: value for key, value in _conditions(axes).items() if key in wanted}
    optional = {key for key in conditions if "mask" in key or key in _SECOND_CONDITIONS}
    usual = {key: value for key, value in conditions.items() if key not in optional}
    masked = {key: value for key, value in conditions.items() if key not in _SECOND_CONDITIONS}
    particular = _particular_inputs().get(type(model).__name__, {})
    for shape in (
        (_CHANNELS, _SIDE, _SIDE),
        (_CHANNELS, _FRAMES, _SIDE, _SIDE),
        (_FRAMES, _CHANNELS, _SIDE, _SIDE),
        (_IMAGE_TOKENS, _CHANNELS),
        (_WIDTH,),
    ):
        for others in usual, masked, conditions, masked | {"guidance": torch.tensor([3.0, 4.0])}:
            inputs = {"hidden_states": torch.randn(_BATCH, *shape), **others, **particular}
            yield {key: value for key, value in inputs.items() if key in wanted}


def _moved(value: Any, device: str) -> Any:
    if isinstance(value, (list, tuple)):
        return type(value)(_moved(item, device) for item in value)
    return value.to(device) if isinstance(value, torch.Tensor) else value


def build(name: str, device: str = "cpu", **changes: Any) -> Sample | None:
    """One of `NAMES` in float32, with these changes to its config. None unless the original runs."""
    with contextlib.suppress(Exception):
        config = _config(name) | changes
        with torch.device("meta"):
            if getattr(diffusers, name)(**config).num_parameters() > MOST_PARAMETERS:
                return None
        torch.manual_seed(0)
        model = perturbed(getattr(diffusers, name)(**config))
        for inputs in _guessed_inputs(model):
            with contextlib.suppress(Exception):
                if all(result.isfinite().all() for result in step(model, inputs)):
                    model.zero_grad()
                    return Sample(model.to(device), {key: _moved(x, device) for key, x in inputs.items()})
    return None
