"""Tiny Hugging Face models for the tests beside other trainers, and what those tests ask of them."""

import torch
from common import relative_error

WORDS = 64
_SIZES = {
    "vocab_size": WORDS,
    "hidden_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "use_cache": False,
    "pad_token_id": None,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_LLAMA = {"intermediate_size": 128, "num_key_value_heads": 2, "head_dim": 24, "tie_word_embeddings": False}
_MOE = _LLAMA | {"num_local_experts": 4, "num_experts_per_tok": 2}
_FAMILIES = {
    "llama": _LLAMA,
    "qwen3": _LLAMA,
    "phi3": _LLAMA,
    "gpt2": {"n_positions": 32, "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},
    "mixtral": _MOE,
    "gpt_oss": _MOE,
    "llama4_text": _MOE | {"intermediate_size_mlp": 128, "num_experts_per_tok": 1},
}


def new_model(family="llama", **changes):
    """The same one each time."""
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **(_SIZES | _FAMILIES[family] | changes))
    return transformers.AutoModelForCausalLM.from_config(config).train()


def lora_config():
    import peft

    return peft.LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")


def with_lora(model):
    import peft

    torch.manual_seed(0)
    return peft.get_peft_model(model, lora_config())


def new_ids(*leading):
    return torch.randint(3, WORDS, (*leading, 9))


def count_converted(table):
    return sum(each.converted for each in table)


def fused_names(table):
    return [each.name for each in table if "fused: " in each.reason.replace("unfused: ", "")]


def assert_gradients(model, original, tolerance, gradient_of=lambda parameter: parameter.grad):
    for (name, actual), expected in zip(model.named_parameters(), original.parameters(), strict=True):
        if expected.requires_grad:
            assert relative_error(gradient_of(actual).cpu(), expected.grad.double()) < tolerance, name
