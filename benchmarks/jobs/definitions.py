"""The jobs: a Hugging Face model with random weights, its head and its loss, and how it is trained."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

IMAGE_SIDE, LORA_RANK = 224, 16
DIFFUSERS_CLASSES = {"wan": "WanTransformer3DModel", "flux": "FluxTransformer2DModel"}  # By family.


@dataclass(frozen=True)
class Job:
    family: str
    config: dict[str, Any]
    rows: int
    length: int = 2048  # Tokens in a row; for chats, the most in one chat; for diffusion, the prompt's.
    lora: bool = False
    lora_dropout: float = 0.0
    dtype: torch.dtype = torch.bfloat16
    real: bool = False  # Clips its gradients, and gets a new batch at every step.
    layout: Literal["full", "padded", "packed"] = "full"
    packed_length: int = 0
    latent: tuple[int, ...] = ()  # A video's frames, height and width; or an image's, in tokens.
    microbatches: int = 1
    checkpointing: bool = False
    cudnn_attention: bool = True  # Otherwise every contender gets torch's next choice, FlashAttention.

    @property
    def is_diffusion(self) -> bool:
        return self.family in DIFFUSERS_CLASSES

    @property
    def is_text(self) -> bool:
        return self.family != "vit" and not self.is_diffusion

    @property
    def is_ragged(self) -> bool:
        return self.layout != "full"

    @property
    def adapts_experts(self) -> bool:
        """PEFT then parametrizes the experts at each call, which no compiler takes whole."""
        return self.lora and "num_experts" in self.config

    @property
    def modules(self) -> list[str]:
        """What building it imports."""
        if self.is_diffusion:
            return [f"diffusers.models.transformers.transformer_{self.family}"]
        return [f"transformers.models.{self.family}.modeling_{self.family}", *["peft"] * self.lora]


def _sizes(hidden: int, intermediate: int, layers: int, heads: int, **others: Any) -> dict[str, Any]:
    names = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
    return dict(zip(names, (hidden, intermediate, layers, heads), strict=True)) | others


_QWEN: dict[str, Any] = {"head_dim": 128, "vocab_size": 151936}
_LLAMA: dict[str, Any] = {"num_key_value_heads": 8, "vocab_size": 128256}
_TIED_QWEN = _QWEN | {"num_key_value_heads": 8, "tie_word_embeddings": True}
_LLAMA_1B = _sizes(2048, 8192, 16, 32, **_LLAMA, tie_word_embeddings=True)
_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
_QWEN_MOE = _QWEN | _EXPERTS | {"num_key_value_heads": 4, "experts_implementation": "grouped_mm"}
_QWEN_2B = _sizes(2048, 6144, 28, 16, **_TIED_QWEN)
_LLAMA_8B = _sizes(4096, 14336, 32, 32, **_LLAMA)
_VIT = _sizes(1024, 4096, 24, 16, num_labels=1000, image_size=IMAGE_SIDE)
_QWEN_HALF_B = _sizes(896, 4864, 24, 14, num_key_value_heads=2, vocab_size=151936, tie_word_embeddings=True)
_GPT2 = {"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12, "vocab_size": 50257}
_WAN = {"num_layers": 30, "num_attention_heads": 12, "attention_head_dim": 128, "ffn_dim": 8960}
_WAN_INPUTS = {"in_channels": 16, "text_dim": 4096}
_FLUX = {"num_layers": 4, "num_single_layers": 8, "num_attention_heads": 24, "attention_head_dim": 128}
_FLUX_INPUTS = {"in_channels": 64, "joint_attention_dim": 4096, "pooled_projection_dim": 768}
_FLUX_ROTARY = {"axes_dims_rope": (16, 56, 56)}
_real = partial(Job, real=True)
# With cuDNN's attention, plain Flux ends in an illegal memory access under torch 2.11. Its two kinds of block
# lay out the output's gradient differently, which torch's cache of cuDNN plans does not tell apart.
_flux = partial(_real, "flux", _FLUX | _FLUX_INPUTS | _FLUX_ROTARY, cudnn_attention=False)
_chat = partial(_real, rows=8, length=1024, layout="padded", checkpointing=True)

REAL_JOBS = {
    "chat-1.7b": _chat("qwen3", _QWEN_2B, dtype=torch.float32),
    "chat-8b-lora": _chat("llama", _LLAMA_8B, lora=True),
    "packed-1.7b": _real("qwen3", _QWEN_2B, 1, dtype=torch.float32, layout="packed", packed_length=8192),
    "pretrain-1b": _real("llama", _LLAMA_1B, 2, dtype=torch.float32, microbatches=4),
    "wan-1.3b": _real("wan", _WAN | _WAN_INPUTS, 2, length=512, latent=(4, 64, 64)),
}
# The same kinds of job in other shapes, which show whether the real ones' gains are owed to their sizes.
SHAPE_JOBS = {
    "chat-few": replace(REAL_JOBS["chat-1.7b"], rows=2),
    "chat-vocabulary": replace(REAL_JOBS["chat-1.7b"], config=_QWEN_2B | {"vocab_size": 262144}),
    "chat-long": replace(REAL_JOBS["chat-1.7b"], rows=1, length=16384),
    "packed-window": replace(
        REAL_JOBS["packed-1.7b"], family="mistral", config=_LLAMA_1B | {"sliding_window": 512}
    ),
}
STATIC_JOBS = {
    "qwen-0.6b": Job("qwen3", _sizes(1024, 3072, 28, 16, **_TIED_QWEN), 4),
    "llama-1b-4k": Job("llama", _LLAMA_1B, 2),
    "llama-1b-16k": Job("llama", _LLAMA_1B, 8),
    "qwen-4b": Job("qwen3", _sizes(2560, 9728, 36, 32, **_TIED_QWEN), 2),
    "llama-8b-lora": Job("llama", _LLAMA_8B, 2, lora=True),
    "qwen-moe": Job("qwen3_moe", _sizes(2048, 6144, 6, 32, **_QWEN_MOE), 4),
    "vit-l": Job("vit", _VIT, 128, dtype=torch.float32),
}
# In neither mean. The last three are narrower than `min_features`, and are fused without FP8.
OTHER_JOBS = {
    "flux-blocks": _flux(2, length=512, latent=(64, 64)),
    "qwen-moe-lora": replace(STATIC_JOBS["qwen-moe"], lora=True),
    "qwen-0.5b": Job("qwen2", _QWEN_HALF_B, 4),
    "gpt2": Job("gpt2", _GPT2, 16, length=1024, dtype=torch.float32),
    "vit-b": Job("vit", _VIT | _sizes(768, 3072, 12, 12), 128, dtype=torch.float32),
}
JOBS = REAL_JOBS | SHAPE_JOBS | STATIC_JOBS | OTHER_JOBS


def _mean_square(prediction: Tensor, target: Tensor) -> Tensor:
    return torch.nn.functional.mse_loss(prediction.float(), target.float())


def _build_diffusion(job: Job, layers: int | None) -> Any:
    import diffusers

    depth = {} if layers is None else {key: layers for key in job.config if key.endswith("_layers")}
    model = getattr(diffusers, DIFFUSERS_CLASSES[job.family])(**job.config | depth).type(job.dtype)
    model.loss_function = _mean_square  # Where transformers' models have theirs.
    return model


def _build_transformer(job: Job, layers: int | None) -> Any:
    import transformers

    depth = {} if layers is None else {"num_hidden_layers": layers}
    config = transformers.AutoConfig.for_model(job.family, **job.config | depth)
    head = transformers.AutoModelForCausalLM if job.is_text else transformers.AutoModelForImageClassification
    model = head.from_config(config, dtype=job.dtype)
    if job.checkpointing:
        model.gradient_checkpointing_enable()
    return model


def build_model(job: Job, device: str, layers: int | None = None) -> Any:
    with torch.device(device):
        return (_build_diffusion if job.is_diffusion else _build_transformer)(job, layers).train()


def with_adapters(job: Job, model: Any) -> Any:
    if not job.lora:
        return model
    import peft

    config = peft.LoraConfig(r=LORA_RANK, target_modules="all-linear", lora_dropout=job.lora_dropout)
    return peft.get_peft_model(model, config)
