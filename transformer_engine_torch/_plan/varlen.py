"""Attention within each of several sequences that lie end to end, with no mask.

k and v may have fewer heads than q. A batch's rows count as one long row.
On Hopper, a plan runs cuDNN's kernel. Otherwise a GPU runs torch's variable-length FlashAttention, or
whichever version of that is registered with torch.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from .._base.torch_internals import VARLEN_KERNEL, no_autocast
from .._ops import attention as cudnn

UNLIMITED = -1
Window = tuple[int, int]  # How many tokens a query sees before itself, and after itself.
CAUSAL, FULL = (UNLIMITED, 0), (UNLIMITED, UNLIMITED)

_MAX_HEAD_DIM, _HEAD_DIM_STEP = 256, 8
_NOTE, _KERNEL = "_te_skip_reason", "_te_kernel"
_TORCH, _CUDNN = "torch's variable-length kernel", "cuDNN's variable-length kernel"


class Sequences(NamedTuple):
    """Where the sequences lie. The window is data too, so layers with and without one share a plan."""

    starts: Tensor  # On the device, in int32: each sequence's first token, and then the count of tokens.
    layout: Tensor  # On the host: the window, a bound on the lengths, whether cuDNN may run, and `starts`.


def describe(starts: Tensor, numbers: Sequence[int], window: Window) -> Sequences:
    """`numbers` are those in `starts`. No sequence is empty."""
    # The kernel takes a bound of 1 for decoding, and then lays out its results in another way.
    longest = max(2, *[end - start for start, end in itertools.pairwise(numbers)])
    # It is settled here, since a checkpoint's replay may run outside the caller's `sdpa_kernel`.
    may_use_cudnn = (window == FULL or window[1] == 0) and longest > cudnn.SHORT and cudnn.is_allowed()
    return Sequences(starts, torch.tensor([*window, longest, may_use_cudnn, *numbers], device="cpu"))


def skip_reason_of(sequences: Sequences) -> str:
    """Why attention over these sequences ran one sequence at a time, or ""."""
    return getattr(sequences.layout, _NOTE, "")


def kernel_of(sequences: Sequences) -> str:
    return getattr(sequences.layout, _KERNEL, _TORCH)


@functools.cache
def _lasting_skip_reason(device: torch.device, dtype: torch.dtype, head_dim: int) -> str:
    if device.type != "cuda":
        return "it runs on the CPU"
    if dtype not in (torch.bfloat16, torch.float16):
        return f"its heads are {dtype}"
    if head_dim > _MAX_HEAD_DIM:
        return f"its heads are wider than {_MAX_HEAD_DIM}"
    is_built = torch.backends.cuda.is_flash_attention_available()
    has_kernel = is_built and torch.cuda.get_device_capability(device) >= (8, 0)
    return "" if has_kernel else "torch has no FlashAttention for this GPU"


def _skip_reason(q: Tensor, head_dim: int) -> str:
    reason = _lasting_skip_reason(q.device, q.dtype, head_dim)
    return reason or ("" if torch.backends.cuda.flash_sdp_enabled() else "FlashAttention is switched off")


def as_tokens(heads: Tensor) -> Tensor:
    """[B, heads, S, head_dim] as [tokens, heads, head_dim]."""
    return heads.transpose(1, 2).flatten(0, 1)


def as_heads(tokens: Tensor, rows: int) -> Tensor:
    count, heads, head_dim = tokens.shape
    return tokens.view(rows, count // rows, heads, head_dim).transpose(1, 2)


def _options(layout: Tensor, scale: float | None) -> tuple[int, bool, dict[str, Any]]:
    left, right, longest, *_ = layout.tolist()
    options = {"scale": scale, "window_size_left": left, "window_size_right": right}
    return longest, (left, right) == CAUSAL, options


def _flash(
    q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, scale: float | None, dropout: float
) -> tuple[Tensor, ...]:
    """The output, and what else backward needs. Each is [tokens, heads, a multiple of `_HEAD_DIM_STEP`]."""
    starts, (longest, is_causal, options) = sequences.starts, _options(sequences.layout, scale)
    return VARLEN_KERNEL.forward(
        q, k, v, starts, starts, longest, longest, dropout, is_causal, False, **options
    )[:4]


def _window_mask(length: int, window: Window, device: torch.device) -> Tensor:
    left, right = (length if bound == UNLIMITED else bound for bound in window)
    return torch.ones(length, length, dtype=torch.bool, device=device).tril(right).triu(-left)


def _one_by_one(
    q: Tensor, k: Tensor, v: Tensor, layout: Tensor, scale: float | None, dropout: float
) -> Tensor:
    """The fallback for the variable-length kernel: one call of torch's attention for each sequence."""
    left, right, _, _, *starts = layout.tolist()
    window, lengths = (left, right), [end - start for start, end in itertools.pairwise(starts)]
    options: dict[str, Any] = {
        "is_causal": window == CAUSAL,
        "scale": scale,
        "enable_gqa": q.shape[1] != k.shape[1],
    }
    outputs = []
    for length, *parts in zip(lengths, q.split(lengths), k.split(lengths), v.split(lengths), strict=True):
        mask = None if window in (CAUSAL, FULL) else _window_mask(length, window, q.device)
        query, key, value = (as_heads(part, 1) for part in parts)
        outputs.append(as_tokens(F.scaled_dot_product_attention(query, key, value, mask, dropout, **options)))
    return torch.cat(outputs)


def _differentiable(
    q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, scale: float | None, dropout: float
) -> Tensor:
    width = -(-max(q.shape[2], v.shape[2]) // _HEAD_DIM_STEP) * _HEAD_DIM_STEP
    with no_autocast():
        if reason := _skip_reason(q, width):
            setattr(sequences.layout, _NOTE, reason)
            return _one_by_one(q, k, v, sequences.layout, scale, dropout)
        scale = q.shape[2] ** -0.5 if scale is None else scale
        padded = [x if x.shape[2] == width else F.pad(x, (0, width - x.shape[2])) for x in (q, k, v)]
        query, key, value = (x if x.stride(2) == 1 else x.contiguous() for x in padded)
        out = _flash(query, key, value, sequences, scale, dropout)[0]
    return out if v.shape[2] == width else out[..., : v.shape[2]].contiguous()


def attention(
    q: Tensor, k: Tensor, v: Tensor, starts: Tensor, layout: Tensor, scale: float | None, dropout: float = 0.0
) -> Tensor:
    """Differentiable attention for [B, heads, S, head_dim] of any size. q, k and v have one dtype."""
    tokens = as_tokens(q), as_tokens(k), as_tokens(v)
    return as_heads(_differentiable(*tokens, Sequences(starts, layout), scale, dropout), len(q))


def _in_cudnn(
    tensors: Sequence[Tensor], head_dim: int, sequences: Sequences, scale: float | None
) -> list[Tensor]:
    """The results of cuDNN's forward or backward, or an empty list if cuDNN cannot run it."""
    first, (left, right, longest, may_use_cudnn, *_) = tensors[0], sequences.layout.tolist()
    if not (may_use_cudnn and cudnn.supports(first.device, first.dtype, head_dim)):
        return []
    scale = head_dim**-0.5 if scale is None else scale
    try:
        results = cudnn.attend([*tensors, sequences.starts], head_dim, longest, left, right == 0, scale)
    except NotImplementedError as refusal:
        setattr(sequences.layout, _KERNEL, f"{_TORCH}, since {refusal}")
        return []
    vars(sequences.layout).setdefault(_KERNEL, _CUDNN)
    return results


def _tokens_of(x: Tensor, head_dim: int) -> Tensor:
    """[B, heads, S, head_dim] or [B, S, heads * head_dim] as [tokens, heads, head_dim]."""
    return as_tokens(x) if x.dim() == 4 else x.reshape(-1, x.shape[2] // head_dim, head_dim)


def forward(
    heads: Sequence[Tensor], head_dim: int, sequences: Sequences, scale: float | None
) -> Sequence[Tensor]:
    """With gradient mode off: the output, as [B, S, heads * head_dim], and then what else `backward` needs.

    Each of q, k and v has that form too, or else is [B, heads, S, head_dim].
    """
    if results := _in_cudnn(heads, head_dim, sequences, scale):
        return results
    q, k, v = [_tokens_of(x, head_dim) for x in heads]
    if head_dim % _HEAD_DIM_STEP or _skip_reason(q, head_dim):
        out, others = _differentiable(q, k, v, sequences, scale, 0.0), []
    else:
        out, *others = _flash(q, k, v, sequences, scale, 0.0)
    # A view could not be written to once it is returned.
    return out.view(len(heads[0]), -1, q.shape[1] * head_dim).detach(), *others


def _backward_in_torch(
    d_out: Tensor,
    tokens: Sequence[Tensor],
    others: Sequence[Tensor],
    sequences: Sequences,
    scale: float | None,
) -> Sequence[Tensor]:
    """`tokens` are q, k, v and the output. Only FlashAttention's forward leaves several `others`."""
    if len(others) <= 1:
        q, k, v = (x.detach().requires_grad_() for x in tokens[:3])
        with torch.enable_grad():
            return torch.autograd.grad(_differentiable(q, k, v, sequences, scale, 0.0), (q, k, v), d_out)
    starts, (longest, is_causal, options) = sequences.starts, _options(sequences.layout, scale)
    bounds = starts, starts, longest, longest
    return VARLEN_KERNEL.backward(d_out, *tokens, others[0], *bounds, 0.0, is_causal, *others[1:], **options)


def backward(
    d_out: Tensor, saved: Sequence[Tensor], head_dim: int, sequences: Sequences, scale: float | None
) -> Sequence[Tensor]:
    """The gradients of q, k and v, in their forms. `saved` has those three, then what `forward` returned."""
    if len(saved) == 5 and (gradients := _in_cudnn((*saved, d_out), head_dim, sequences, scale)):
        return gradients
    d_out, *tokens = [_tokens_of(x, head_dim) for x in (d_out, *saved[:4])]
    pairs = zip(_backward_in_torch(d_out, tokens, saved[4:], sequences, scale), saved, strict=False)
    return [as_heads(dx, len(x)) if x.dim() == 4 else dx.reshape(x.shape) for dx, x in pairs]
