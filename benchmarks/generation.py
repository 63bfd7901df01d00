"""Greedy `generate` with weights stored in FP8, beside bfloat16."""

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

import transformer_engine_torch as te

from . import peers
from .jobs.definitions import JOBS, Job, build_model
from .measure import Result, Work, label, race

PROMPT_TOKENS, NEW_TOKENS, BATCHES = 128, 16, (1, 32)


def plain_and_frozen(job: Job, device: str, min_features: int = 1024) -> tuple[Any, Any]:
    plain = build_model(job, device).eval().requires_grad_(False)
    return plain, te.quantize_frozen(te.convert(copy.deepcopy(plain), min_features=min_features))


def generating(model: Any, batch: int) -> Work:
    ids = torch.randint(model.config.vocab_size, (batch, PROMPT_TOKENS), device=model.device)
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    return partial(
        model.generate, ids, attention_mask=torch.ones_like(ids), pad_token_id=0, do_sample=False, **lengths
    )


def tokens() -> Iterator[Result]:
    """Milliseconds for each new token of the batch, with the prompt's time included."""
    if not peers.available("transformers"):
        return
    plain, ours = plain_and_frozen(JOBS["llama-8b-lora"], "cuda")
    for batch in BATCHES:
        times = race(generating(ours, batch), generating(plain, batch), rounds=3)
        shape = label(batch, f"{PROMPT_TOKENS} + {NEW_TOKENS}")
        yield Result("generate, frozen weights", shape, *[each / (batch * NEW_TOKENS) for each in times])
