"""The fine-tuned models of store_tuning.py, and the calls that its tests repeat on them."""

import peft
import torch
import transformers
from stored_frozen import IDS

import transformer_engine_torch as te

_SIZES = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 8,
    "vocab_size": 16,
    "initializer_range": 0.2,
}
_EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
_BLOCKS = te.Format(block=(1, 32), scale="pow2"), te.Format(block=(128, 128))
FORMAT_RECIPE = te.FormatRecipe(_BLOCKS, (te.Format(torch.float8_e5m2), te.Format()), None)


def language_model(family):
    config = transformers.AutoConfig.for_model(family, **_SIZES, **(_EXPERTS if "moe" in family else {}))
    return transformers.AutoModelForCausalLM.from_config(config).train()


def with_adapters(model):
    return peft.get_peft_model(
        model, peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    )


def frozen(model):
    return te.quantize_frozen(te.convert(model.requires_grad_(False), min_features=8))


def loss_and_gradients(model):
    """The loss, whether the logits were left out, and every gradient in one vector."""
    ids = IDS.to(model.device)
    output = model(input_ids=ids, labels=ids, use_cache=False)
    gradients = torch.autograd.grad(output.loss, [each for each in model.parameters() if each.requires_grad])
    return output.loss.detach(), output.logits is None, torch.cat([each.flatten() for each in gradients])
