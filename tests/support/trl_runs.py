"""TRL's trainers for a few steps on short texts."""

import pytest
import torch
from trained_models import WORDS, lora_config

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")
tokenizers = pytest.importorskip("tokenizers")
transformers = pytest.importorskip("transformers", minversion="5")


def new_tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(WORDS)}, "w3"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="w0", bos_token="w1", eos_token="w2"
    )


def new_data(*columns):
    """The rows differ in length."""
    ids = torch.randint(30, WORDS, (len(columns), 4, 6), generator=torch.Generator().manual_seed(0))
    texts = [
        ["".join(f" w{i}" for i in row[cut:]) + " " for cut, row in enumerate(column)]
        for column in ids.tolist()
    ]
    return datasets.Dataset.from_dict(dict(zip(columns, texts, strict=True)))


def new_trainer(method, folder, model, adapts=False, extras=None, device="cpu", **changes):
    """With TRL's own optimizer, precision and checkpointing."""
    quiet = {"use_cpu": device == "cpu", "report_to": [], "save_strategy": "no", "disable_tqdm": True}
    steps = {"max_steps": 1, "per_device_train_batch_size": 4, "logging_steps": 1}
    settings = getattr(trl, f"{method}Config")(str(folder), **quiet | steps | changes)
    columns = {"SFT": ["completion"], "GRPO": []}.get(method, ["chosen", "rejected"])
    torch.manual_seed(0)
    return getattr(trl, f"{method}Trainer")(
        model,
        args=settings,
        train_dataset=new_data("prompt", *columns),
        processing_class=new_tokenizer(),
        peft_config=lora_config() if adapts else None,
        **extras or {},
    )
