"""A tiny Llama with its tokenizer in a folder, for the programs that take a model by name."""

import pytest

transformers = pytest.importorskip("transformers", minversion="5")
tokenizers = pytest.importorskip("tokenizers")

SENTENCE = "the quick brown fox jumps over the lazy dog "


def new_tokenizer(**special_tokens):
    """It has one token for each word of SENTENCE."""
    words = {word: index for index, word in enumerate(sorted(set(SENTENCE.split())))}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="the"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special_tokens)


def save_llama(folder, width):
    new_tokenizer().save_pretrained(folder)
    sizes = {
        "hidden_size": width,
        "intermediate_size": width,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=16, **sizes))
    model.save_pretrained(folder)
    return model
