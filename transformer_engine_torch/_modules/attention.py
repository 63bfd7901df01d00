"""What `nn.MultiheadAttention` computes, with its projections in FP8."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .._base.checks import check_shape, shape_text
from .._functional.linear import run_linear
from .._fuse.choices import WITHOUT_FP8, recipe_for
from .detours import is_foreign


def _project(module: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    recipe = recipe_for(module, weight)
    if recipe._choice in WITHOUT_FP8 or is_foreign(weight):
        return functional.linear(x, weight, bias)
    return run_linear(x, weight, bias, recipe)


def _project_inputs(module: Any, inputs: tuple[Tensor, Tensor, Tensor]) -> list[Tensor]:
    """Projections of one tensor are one GEMM, if their weights are one tensor too."""
    if module.in_proj_weight is None:
        counts, weights = [1, 1, 1], [module.q_proj_weight, module.k_proj_weight, module.v_proj_weight]
    else:
        counts = [1, 1, 1] if inputs[1] is not inputs[2] else [3] if inputs[0] is inputs[1] else [1, 2]
        weights = _parts(module.in_proj_weight, counts)
    biases = _parts(module.in_proj_bias, counts)
    outputs: list[Tensor] = []
    for count, weight, bias in zip(counts, weights, biases, strict=True):
        outputs += _project(module, inputs[len(outputs)], weight, bias).chunk(count, -1)
    return outputs


def _parts(joined: Any, counts: list[int]) -> list[Any]:
    if joined is None or len(counts) == 1:
        return [joined] * len(counts)
    return list(joined.split([count * joined.shape[0] // 3 for count in counts]))


def _additive(name: str, mask: Tensor, dtype: torch.dtype) -> Tensor:
    if mask.dtype == torch.bool:
        return torch.zeros_like(mask, dtype=dtype).masked_fill(mask, -math.inf)
    if not mask.is_floating_point():
        raise TypeError(f"{name} is {mask.dtype}; it must be boolean or floating")
    return mask.to(dtype)


def _joined_mask(q: Tensor, sources: int, padding: Tensor | None, mask: Tensor | None) -> Tensor | None:
    """What is added to the scores of q, which is [batch, heads, targets, width]."""
    batch, heads, targets, _ = q.shape
    if mask is not None:
        check_shape(
            "attn_mask", mask, (targets, sources) if mask.dim() == 2 else (batch * heads, targets, sources)
        )
        mask = _additive("attn_mask", mask, q.dtype)
        mask = mask[None, None] if mask.dim() == 2 else mask.unflatten(0, (batch, heads))
    if padding is None:
        return mask
    check_shape("key_padding_mask", padding, (batch, sources))
    padding = _additive("key_padding_mask", padding, q.dtype)[:, None, None]
    return padding if mask is None else mask + padding


def _heads(module: Any, x: Tensor, extra: Tensor | None, adds_zero: bool) -> Tensor:
    """Splits [batch, tokens, width] into heads, after appending any learned token and token of zeros."""
    if extra is not None:
        x = torch.cat([x, extra.to(x.dtype).expand(x.shape[0], 1, -1)], 1)
    x = functional.pad(x, (0, 0, 0, 1)) if adds_zero else x
    return x.unflatten(-1, (module.num_heads, module.head_dim)).transpose(1, 2)


def _check_inputs(query: Tensor, key: Tensor, value: Tensor, batch_first: bool) -> None:
    batch = 0 if batch_first else 1
    fits = query.dim() in (2, 3) and key.dim() == query.dim() and key.shape[:-1] == value.shape[:-1]
    if not fits or (query.dim() == 3 and query.shape[batch] != key.shape[batch]):
        raise ValueError(
            f"query, key and value have shapes {shape_text(query.shape)}, {shape_text(key.shape)} and "
            f"{shape_text(value.shape)}; they must have 2 axes, or 3 and one batch size, and as many keys "
            "as values"
        )


def _nested_forward(
    module: Any, x: Tensor, need_weights: bool, averages: bool
) -> tuple[Tensor, Tensor | None]:
    """Self-attention on a nested tensor, which `nn.TransformerEncoder` makes of a padded batch."""
    lengths = [sequence.shape[0] for sequence in x.unbind()]
    padded = torch.nested.to_padded_tensor(x, 0.0)
    padding = (
        torch.arange(padded.shape[1], device=x.device) >= torch.tensor(lengths, device=x.device)[:, None]
    )
    y, weights = attention_forward(
        module, padded, padded, padded, padding, need_weights, None, averages, False
    )
    if weights is not None:
        weights = weights.masked_fill(padding[:, :, None] if averages else padding[:, None, :, None], 0.0)
    rows = [row[:length] for row, length in zip(y, lengths, strict=True)]
    return torch.nested.as_nested_tensor(rows, layout=x.layout), weights


def attention_forward(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_padding_mask: Tensor | None,
    need_weights: bool,
    attn_mask: Tensor | None,
    average_attn_weights: bool,
    is_causal: bool,
) -> tuple[Tensor, Tensor | None]:
    if query.is_nested:
        if not (query is key is value and module.batch_first and key_padding_mask is attn_mask is None):
            raise ValueError("query is nested, which needs batch_first, self-attention and no mask")
        return _nested_forward(module, query, need_weights, average_attn_weights)
    _check_inputs(query, key, value, module.batch_first)
    if is_causal and attn_mask is None:
        raise RuntimeError("is_causal only describes attn_mask, which is None; pass the causal mask too")
    is_batched, swaps = query.dim() == 3, query.dim() == 3 and not module.batch_first
    projected = _project_inputs(module, (query, key, value))
    q, k, v = [x.transpose(0, 1) if swaps else x if is_batched else x[None] for x in projected]
    padding = key_padding_mask if is_batched or key_padding_mask is None else key_padding_mask[None]
    is_causal = is_causal and padding is None and not need_weights
    q, sources = _heads(module, q, None, False), k.shape[1]
    k, v = (
        _heads(module, k, module.bias_k, module.add_zero_attn),
        _heads(module, v, module.bias_v, module.add_zero_attn),
    )
    mask = _joined_mask(q, sources, padding, None if is_causal else attn_mask)
    if mask is not None and k.shape[2] > sources:
        mask = functional.pad(mask, (0, k.shape[2] - sources))
    y, weights = _attend(q, k, v, mask, module.dropout if module.training else 0.0, is_causal, need_weights)
    y = (y.permute(2, 0, 1, 3) if swaps else y.transpose(1, 2)).flatten(2)
    y = _project(module, y if is_batched else y[0], module.out_proj.weight, module.out_proj.bias)
    if weights is None:
        return y, None
    weights = weights.mean(1) if average_attn_weights else weights
    return y, weights if is_batched else weights[0]


def _attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float, is_causal: bool, need_weights: bool
) -> tuple[Tensor, Tensor | None]:
    if not need_weights:
        return functional.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal), None
    scores = (q * q.shape[-1] ** -0.5) @ k.mT
    weights = functional.dropout((scores if mask is None else scores + mask).softmax(-1), dropout)
    return weights @ v, weights
