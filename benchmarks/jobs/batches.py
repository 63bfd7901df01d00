"""The jobs' batches, as a collator makes them."""

import math
import random
from typing import Any

import torch
from torch import Tensor

from .definitions import Job

Batch = dict[str, Any]
NO_LABEL = -100
SEED = 23  # The timed chat batches then match the distribution's mean tokens and padding within 2%.
SIGMA, MEDIAN_SHARE, PROMPT_PERCENT, LENGTH_MULTIPLE = 0.7, 0.4, 30, 16


def chat_length(limit: int, rng: random.Random) -> int:
    length = min(limit, rng.lognormvariate(math.log(MEDIAN_SHARE * limit), SIGMA))
    return LENGTH_MULTIPLE * max(1, round(length / LENGTH_MULTIPLE))


def _padded(job: Job, rng: random.Random) -> Batch:
    """To the longest chat, on the right."""
    lengths = torch.tensor([chat_length(job.length, rng) for _ in range(job.rows)])[:, None]
    positions = torch.arange(int(lengths.max()))
    mask = positions < lengths
    ids = torch.randint(job.config["vocab_size"], mask.shape) * mask
    labels = ids.masked_fill(~mask | (100 * positions < PROMPT_PERCENT * lengths), NO_LABEL)
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": labels, "use_cache": False}


def _packed(job: Job, rng: random.Random) -> Batch:
    """The last chat is cut to fit the row."""
    lengths: list[int] = []
    while room := job.packed_length - sum(lengths):
        lengths.append(min(room, chat_length(job.length, rng)))
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    is_prompt = torch.cat([100 * torch.arange(length) < PROMPT_PERCENT * length for length in lengths])
    ids = torch.randint(job.config["vocab_size"], positions.shape)
    labels = ids.masked_fill(is_prompt, NO_LABEL)
    return {"input_ids": ids, "position_ids": positions, "labels": labels, "use_cache": False}


def _normal(job: Job, device: str, *shape: int) -> Tensor:
    return torch.randn(job.rows, *shape, device=device, dtype=job.dtype)


def _video(job: Job, device: str) -> Batch:
    return {
        "hidden_states": _normal(job, device, job.config["in_channels"], *job.latent),
        "timestep": torch.randint(1000, (job.rows,), device=device),
        "encoder_hidden_states": _normal(job, device, job.length, job.config["text_dim"]),
    }


def _image(job: Job, device: str) -> Batch:
    """Each token's position has three axes: a zero, its row and its column. The prompt's are all zero."""
    positions = torch.cartesian_prod(*[torch.arange(size, device=device) for size in (1, *job.latent)])
    return {
        "hidden_states": _normal(job, device, len(positions), job.config["in_channels"]),
        "timestep": torch.rand(job.rows, device=device),
        "encoder_hidden_states": _normal(job, device, job.length, job.config["joint_attention_dim"]),
        "pooled_projections": _normal(job, device, job.config["pooled_projection_dim"]),
        "img_ids": positions,
        "txt_ids": positions.new_zeros(job.length, 3),
    }


def make_batch(job: Job, device: str, rng: random.Random) -> Batch:
    """Chats' lengths come from `rng`, and all else from torch's generators."""
    if job.is_ragged:
        batch = (_padded if job.layout == "padded" else _packed)(job, rng)
        return {key: value.to(device) if torch.is_tensor(value) else value for key, value in batch.items()}
    if job.is_diffusion:
        batch = (_video if job.family == "wan" else _image)(job, device)
        return batch | {"target": torch.randn_like(batch["hidden_states"])}
    if job.family == "vit":
        side = job.config["image_size"]
        labels = torch.randint(job.config["num_labels"], (job.rows,), device=device)
        return {"pixel_values": torch.randn(job.rows, 3, side, side, device=device), "labels": labels}
    ids = torch.randint(job.config["vocab_size"], (job.rows, job.length), device=device)
    return {"input_ids": ids, "labels": ids, "use_cache": False}


def make_steps(job: Job, device: str, steps: int) -> list[list[Batch]]:
    """Each step's microbatches. It seeds torch, so that every process gets the same ones."""
    torch.manual_seed(SEED)
    rng = random.Random(SEED)
    return [[make_batch(job, device, rng) for _ in range(job.microbatches)] for _ in range(steps)]
