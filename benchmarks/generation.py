"""Greedy `generate` of converted models, beside the plain model in bfloat16."""

import copy
import dataclasses
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

import transformer_engine_torch as te

from . import peers
from .jobs.definitions import JOBS, Job, build_model
from .measure import Result, Work, label, race

PROMPT_TOKENS, NEW_TOKENS, BATCHES = 128, 16, (1, 32)
# By row, the recipe and whether the model is in training mode. GRPO samples in that mode.
TRAINABLE = {
    "default recipe, eval mode": (None, False),
    "Float8Backward, training mode": (te.Float8Backward(), True),
}


def plain_and_frozen(job: Job, device: str, min_features: int = 1024) -> tuple[Any, Any]:
    plain = build_model(job, device).eval().requires_grad_(False)
    return plain, te.quantize_frozen(te.convert(copy.deepcopy(plain), min_features=min_features))


def plain_and_trainable(job: Job, device: str, row: str, min_features: int = 1024) -> tuple[Any, Any]:
    recipe, is_training = TRAINABLE[row]
    job = dataclasses.replace(job, dtype=torch.bfloat16, checkpointing=False)
    plain = build_model(job, device).train(is_training)
    return plain, te.convert(copy.deepcopy(plain), recipe, min_features=min_features)


def generating(model: Any, batch: int) -> Work:
    ids = torch.randint(model.config.vocab_size, (batch, PROMPT_TOKENS), device=model.device)
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    return partial(
        model.generate,
        ids,
        attention_mask=torch.ones_like(ids),
        pad_token_id=0,
        do_sample=False,
        use_cache=True,
        **lengths,
    )


def _race(row: str, plain: Any, ours: Any) -> Iterator[Result]:
    """Milliseconds for each new token of the batch, with the prompt's time included."""
    for batch in BATCHES:
        times = race(generating(ours, batch), generating(plain, batch), rounds=3)
        shape = label(batch, f"{PROMPT_TOKENS} + {NEW_TOKENS}")
        yield Result(f"generate, {row}", shape, *[each / (batch * NEW_TOKENS) for each in times])


def frozen() -> Iterator[Result]:
    if peers.available("transformers"):
        yield from _race("frozen weights", *plain_and_frozen(JOBS["llama-8b-lora"], "cuda"))


def trainable() -> Iterator[Result]:
    if peers.available("transformers"):
        for row in TRAINABLE:
            yield from _race(row, *plain_and_trainable(JOBS["chat-1.7b"], "cuda", row))
