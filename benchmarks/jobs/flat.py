"""The expert's way with ragged batches: one row without padding, and variable-length attention."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn

from .batches import Batch

NAME = "torch_varlen"
_PARAMETERS = inspect.signature(varlen_attn).parameters
IS_SUPPORTED = "window_size" in _PARAMETERS  # From torch 2.11 on.
# torch 2.11 takes grouped keys without being asked.
_GROUPED_KEYS: dict[str, Any] = {"enable_gqa": True} if "enable_gqa" in _PARAMETERS else {}


def flatten(batch: Batch, limit: int) -> Batch:
    """A padded or packed batch as one row. No chat's first token has a label, so none predicts the next chat.

    The kernel needs only a bound on the chats' lengths. The limit is one, and never causes a recompilation.
    """
    ids = batch["input_ids"]
    kept = batch.get("attention_mask", torch.ones_like(ids)).bool()
    positions = batch.get("position_ids", kept.cumsum(1) - 1)[kept]
    starts = (positions == 0).nonzero().flatten()
    return batch | {
        "input_ids": ids[kept][None],
        "labels": batch["labels"][kept][None],
        "position_ids": positions[None],
        # Without a mask, transformers would wait for the GPU to look for packed sequences.
        "attention_mask": kept[kept][None],
        "cu_seq_lens_q": nn.functional.pad(starts, (0, 1), value=len(positions)).int(),
        "max_length_q": limit,
    }


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    scaling: float,
    cu_seq_lens_q: Tensor,
    max_length_q: int,
    sliding_window: int | None = None,
    **_: object,
) -> tuple[Tensor, None]:
    # Autocast does not know this operator, and float32 norms and rotary tables widen the query and key.
    q, k, v = (heads[0].transpose(0, 1).to(value.dtype).contiguous() for heads in (query, key, value))
    bounds = cu_seq_lens_q, cu_seq_lens_q, max_length_q, max_length_q
    window = (sliding_window or 0) - 1, 0
    output: Any = varlen_attn(q, k, v, *bounds, scale=scaling, window_size=window, **_GROUPED_KEYS)
    return output[None], None


def use_varlen_attention(model: Any) -> None:
    import transformers

    if not IS_SUPPORTED:
        raise RuntimeError("the flat peers need torch 2.11 or later")
    transformers.AttentionInterface.register(NAME, _attention)
    transformers.AttentionMaskInterface.register(NAME, lambda *_, **__: None)
    model.set_attn_implementation(NAME)
