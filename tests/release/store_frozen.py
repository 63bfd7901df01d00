"""As store.py, for weights in FP8: `python tests/release/store_frozen.py FOLDER`, once for each folder."""

import copy
import sys
from pathlib import Path

import store
import stored_models
import torch
import transformers
from stored_calls import values
from stored_frozen import frozen_results, logits
from stored_models import INNER, WIDTH
from torch import nn

import transformer_engine_torch as te


def own_models():
    return {
        "linear": nn.Sequential(nn.Linear(WIDTH, 130), nn.Linear(130, 8)),
        "mlp": stored_models.Mlp(),
        "siblings": stored_models.Siblings(),
    }


def huggingface_models():
    return {"conv1d": transformers.pytorch_utils.Conv1D(INNER, WIDTH), "experts": store.experts()}


def record(original):
    x = values((20, WIDTH), 1)
    model = te.quantize_frozen(te.convert(copy.deepcopy(original).requires_grad_(False), min_features=8))
    return {
        "model": model,
        "original": original,
        "state_dict": {key: each.clone() for key, each in model.state_dict().items()},
        "reverted": te.revert(copy.deepcopy(model)).state_dict(),
        "x": x,
        "results": frozen_results(copy.deepcopy(model), x),
    }


def store_checkpoint(folder):
    """In shards, with renamed experts, a tied head, and attention of which only the output is FP8."""
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "vocab_size": 16}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 1}
    config = transformers.MixtralConfig(num_local_experts=2, tie_word_embeddings=True, **sizes, **heads)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    te.save_fp8(te.convert(model, min_features=8), folder / "checkpoint", max_shard_size="100KB")
    loaded = te.load_fp8(folder / "checkpoint", dtype=torch.float32)
    results = {"logits": logits(loaded), "dequantized_logits": logits(te.revert(loaded))}
    torch.save(results, folder / "checkpoint_results.pt")


def main():
    folder = Path(sys.argv[1])
    torch.manual_seed(0)
    store_checkpoint(folder)
    for name, models in ("frozen_models", own_models()), ("frozen_huggingface_models", huggingface_models()):
        torch.save({kind: record(each) for kind, each in models.items()}, folder / f"{name}.pt")


if __name__ == "__main__":
    main()
