"""The jobs: a Hugging Face model with random weights, its head and its loss, and a batch for it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

IMAGE_SIDE, LORA_RANK = 224, 16


@dataclass(frozen=True)
class Job:
    family: str
    config: dict[str, Any]
    rows: int
    length: int = 2048
    lora: bool = False
    lora_dropout: float = 0.0

    @property
    def is_vision(self) -> bool:
        return self.family == "vit"


def _sizes(hidden: int, intermediate: int, layers: int, heads: int, **others: Any) -> dict[str, Any]:
    names = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
    return dict(zip(names, (hidden, intermediate, layers, heads), strict=True)) | others


_QWEN: dict[str, Any] = {"head_dim": 128, "vocab_size": 151936}
_LLAMA: dict[str, Any] = {"num_key_value_heads": 8, "vocab_size": 128256}
_TIED_QWEN = _QWEN | {"num_key_value_heads": 8, "tie_word_embeddings": True}
_LLAMA_1B = _sizes(2048, 8192, 16, 32, **_LLAMA, tie_word_embeddings=True)
_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
_QWEN_MOE = _QWEN | _EXPERTS | {"num_key_value_heads": 4, "experts_implementation": "grouped_mm"}

JOBS = {
    "qwen-0.6b": Job("qwen3", _sizes(1024, 3072, 28, 16, **_TIED_QWEN), 4),
    "llama-1b-4k": Job("llama", _LLAMA_1B, 2),
    "llama-1b-16k": Job("llama", _LLAMA_1B, 8),
    "qwen-4b": Job("qwen3", _sizes(2560, 9728, 36, 32, **_TIED_QWEN), 2),
    "llama-8b-lora": Job("llama", _sizes(4096, 14336, 32, 32, **_LLAMA), 2, lora=True),
    "qwen-moe": Job("qwen3_moe", _sizes(2048, 6144, 6, 32, **_QWEN_MOE), 4),
    "vit-l": Job("vit", _sizes(1024, 4096, 24, 16, num_labels=1000, image_size=IMAGE_SIDE), 128),
}


def build_model(job: Job, device: str, layers: int | None = None) -> Any:
    """In bfloat16, but for the vision model's float32."""
    import transformers

    depth = {} if layers is None else {"num_hidden_layers": layers}
    config = transformers.AutoConfig.for_model(job.family, **job.config | depth)
    with torch.device(device):
        if job.is_vision:
            return transformers.AutoModelForImageClassification.from_config(config).train()
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()


def with_adapters(job: Job, model: Any) -> Any:
    if not job.lora:
        return model
    import peft

    config = peft.LoraConfig(r=LORA_RANK, target_modules="all-linear", lora_dropout=job.lora_dropout)
    return peft.get_peft_model(model, config)


def make_batch(job: Job, device: str) -> dict[str, Tensor | bool]:
    if job.is_vision:
        side = job.config["image_size"]
        labels = torch.randint(job.config["num_labels"], (job.rows,), device=device)
        return {"pixel_values": torch.randn(job.rows, 3, side, side, device=device), "labels": labels}
    ids = torch.randint(job.config["vocab_size"], (job.rows, job.length), device=device)
    return {"input_ids": ids, "labels": ids, "use_cache": False}
