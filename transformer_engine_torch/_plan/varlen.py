"""Attention within each of several sequences that lie end to end, with no mask.

q is [tokens, heads, head_dim], and k and v may have fewer heads. A batch's rows count as one long row.
On Hopper, a plan runs cuDNN's kernel. Otherwise a GPU runs torch's variable-length FlashAttention, or
whichever version of that is registered with torch.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from .._base.torch_internals import VARLEN_KERNEL, no_autocast
from .._ops import attention as cudnn

UNLIMITED = -1
Window = tuple[int, int]  # How many tokens a query sees before itself, and after itself.
CAUSAL, FULL = (UNLIMITED, 0), (UNLIMITED, UNLIMITED)

_MOST_CHANNELS, _CHANNEL_STEP = 256, 8
_NOTE, _KERNEL = "_te_skip_reason", "_te_kernel"
_TORCH, _CUDNN = "torch's variable-length kernel", "cuDNN's variable-length kernel"


class Sequences(NamedTuple):
    """The window is data too, so that layers with and without one share a plan."""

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
    """Why some attention within these has taken one at a time, or ""."""
    return getattr(sequences.layout, _NOTE, "")


def kernel_of(sequences: Sequences) -> str:
    return getattr(sequences.layout, _KERNEL, _TORCH)


@functools.cache
def _lasting_skip_reason(device: torch.device, dtype: torch.dtype, head_dim: int) -> str:
    if device.type != "cuda":
        return "it runs on the CPU"
    if dtype not in (torch.bfloat16, torch.float16):
        return f"its heads are {dtype}"
    if head_dim > _MOST_CHANNELS:
        return f"its heads are wider than {_MOST_CHANNELS}"
    is_built = torch.backends.cuda.is_flash_attention_available()
    has_kernel = is_built and torch.cuda.get_device_capability(device) >= (8, 0)
    return "" if has_kernel else "torch has no FlashAttention for this GPU"


def _skip_reason(q: Tensor, head_dim: int) -> str:
    reason = _lasting_skip_reason(q.device, q.dtype, head_dim)
    return reason or ("" if torch.backends.cuda.flash_sdp_enabled() else "FlashAttention is switched off")


def as_tokens(heads: Tensor) -> Tensor:
    """From [B, heads, S, head_dim]."""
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
    """The output, and what else backward needs. All heads have one size, a multiple of `_CHANNEL_STEP`."""
    starts, (longest, is_causal, options) = sequences.starts, _options(sequences.layout, scale)
    return VARLEN_KERNEL.forward(
        q, k, v, starts, starts, longest, longest, dropout, is_causal, False, **options
    )[:4]


def _window_mask(length: int, window: Window, device: torch.device) -> Tensor:
    left, right = (length if reach == UNLIMITED else reach for reach in window)
    return torch.ones(length, length, dtype=torch.bool, device=device).tril(right).triu(-left)


def _one_by_one(
    q: Tensor, k: Tensor, v: Tensor, layout: Tensor, scale: float | None, dropout: float
) -> Tensor:
    """The plain twin of the kernel."""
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
    width = -(-max(q.shape[2], v.shape[2]) // _CHANNEL_STEP) * _CHANNEL_STEP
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
    """Under autograd, for [B, heads, S, head_dim] of any size. All have one dtype, despite autocast."""
    tokens = as_tokens(q), as_tokens(k), as_tokens(v)
    return as_heads(_differentiable(*tokens, Sequences(starts, layout), scale, dropout), len(q))


def _in_cudnn(
    run: Callable[..., tuple[Tensor, ...]],
    tensors: Sequence[Tensor],
    sequences: Sequences,
    scale: float | None,
) -> tuple[Tensor, ...]:
    """The results of one of its passes, or none."""
    first, (left, right, longest, may_use_cudnn, *_) = tensors[0], sequences.layout.tolist()
    head_dim = first.shape[2]
    if not (may_use_cudnn and cudnn.supports(first.device, first.dtype, head_dim)):
        return ()
    scale = head_dim**-0.5 if scale is None else scale
    try:
        results = run(*tensors, (sequences.starts, longest, left, right == 0, scale))
    except NotImplementedError as refusal:
        setattr(sequences.layout, _KERNEL, f"{_TORCH}, since {refusal}")
        return ()
    vars(sequences.layout).setdefault(_KERNEL, _CUDNN)
    return results


def forward(q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, scale: float | None) -> tuple[Tensor, ...]:
    """With gradient mode off: the output, and then what else `backward` needs. All heads have one size."""
    if results := _in_cudnn(cudnn.forward, (q, k, v), sequences, scale):
        return results
    if q.shape[2] % _CHANNEL_STEP or _skip_reason(q, q.shape[2]):
        return (_differentiable(q, k, v, sequences, scale, 0.0),)
    return _flash(q, k, v, sequences, scale, 0.0)


def backward(
    d_out: Tensor, saved: Sequence[Tensor], sequences: Sequences, scale: float | None
) -> Sequence[Tensor]:
    """The gradients of q, k and v. `saved` has those three, and then what `forward` returned."""
    if len(saved) == 5 and (gradients := _in_cudnn(cudnn.backward, (d_out, *saved), sequences, scale)):
        return gradients
    if len(saved) <= 5:
        q, k, v = (x.detach().requires_grad_() for x in saved[:3])
        with torch.enable_grad():
            return torch.autograd.grad(_differentiable(q, k, v, sequences, scale, 0.0), (q, k, v), d_out)
    starts, (longest, is_causal, options) = sequences.starts, _options(sequences.layout, scale)
    bounds = starts, starts, longest, longest
    return VARLEN_KERNEL.backward(d_out, *saved[:5], *bounds, 0.0, is_causal, *saved[5:], **options)
