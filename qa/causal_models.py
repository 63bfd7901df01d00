"""What only a causal model is checked for: its loss, on ragged batches too, and what it generates."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .small_models.sample import gradients


def _takes(model: Any, options: dict[str, Any]) -> bool:
    return "output_router_logits" not in options or hasattr(model.config, "router_aux_loss_coef")


def training_pairs(converted: Any, model: Any, ids: Tensor) -> list[tuple[Tensor, Tensor]]:
    pairs: list[tuple[Tensor, Tensor]] = []
    for batch in {"input_ids": ids, "labels": ids, "use_cache": False}, *_ragged_batches(ids):
        for options in {"output_router_logits": True}, {}, {"use_cache": False}:
            try:
                expected = _trained_on(model, batch | options) if _takes(model, options) else None
            except Exception:  # Not every original takes labels, positions or these options.
                continue
            if expected is not None:
                pairs += zip(_trained_on(converted, batch | options), expected, strict=True)
                break
    return pairs


def has_head(model: Any) -> bool:
    is_decoder = model.can_generate() and not getattr(model.config, "is_encoder_decoder", False)
    return is_decoder and isinstance(model.get_output_embeddings(), nn.Module)


def _generated(model: Any, ids: Tensor) -> Tensor:
    options = {
        "min_new_tokens": 2,
        "max_new_tokens": 2,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    return (
        model.eval().generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **options).logits[1]
    )


def _ragged_batches(ids: Tensor) -> Iterator[dict[str, Any]]:
    """Packed, then padded on both sides. The model makes its cache, if it has one, in the last."""
    columns = torch.arange(ids.shape[1], device=ids.device)
    yield {
        "input_ids": ids,
        "labels": ids,
        "position_ids": torch.stack([columns % 4, columns]),
        "use_cache": False,
    }
    mask = torch.stack([columns >= 3, columns < 7])
    labels = ids.masked_fill(~(mask & mask.roll(1, 1)), -100)
    yield {"input_ids": ids, "labels": labels, "attention_mask": mask.long()}


def _trained_on(model: Any, batch: dict[str, Any]) -> list[Tensor]:
    """The loss with any router's auxiliary one, and every gradient in one vector."""
    model.zero_grad()
    torch.manual_seed(0)
    output = model.train()(**batch)
    loss = output.loss + (getattr(output, "aux_loss", None) or 0)
    loss.backward()
    return [loss.detach(), gradients(model)]


def generated_pairs(converted: Any, model: Any, ids: Tensor) -> list[tuple[Tensor, Tensor]]:
    expected = None
    with contextlib.suppress(Exception):  # Not every original generates.
        expected = _generated(model, ids)
    return [] if expected is None else [(_generated(converted, ids), expected)]
