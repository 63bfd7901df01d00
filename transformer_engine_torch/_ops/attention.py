"""cuDNN's attention within sequences; te_attention in csrc/cuda/attention/attention.h is its contract.

Both passes raise `NotImplementedError` if cuDNN cannot run them.
"""

import functools

import torch
from torch import Tensor
from torch.backends import cudnn
from torch.nn.attention import current_flash_attention_impl

from .registry import native_op

Options = tuple[Tensor, int, int, bool, float]  # starts, longest, window, is_causal and scale.

SHORT = 256  # FlashAttention is quicker on short sequences, so some must be longer than this.

_attend = native_op("attend")


def is_allowed() -> bool:
    """By the user's settings. One who has registered a later FlashAttention with torch gets that."""
    is_enabled = torch.backends.cuda.cudnn_sdp_enabled() and cudnn.enabled
    is_deterministic = torch.are_deterministic_algorithms_enabled() or cudnn.deterministic
    return is_enabled and not is_deterministic and current_flash_attention_impl() is None


@functools.cache
def supports(device: torch.device, dtype: torch.dtype, head_dim: int) -> bool:
    if device.type != "cuda" or dtype not in (torch.bfloat16, torch.float16) or head_dim not in (64, 128):
        return False
    try:
        version = cudnn.version() or 0
    except RuntimeError:  # The library that torch found is older than the one it was built for.
        return False
    return 9_19_00 <= version < 10_00_00 and torch.cuda.get_device_capability(device) == (9, 0)


def _packed(x: Tensor) -> Tensor:
    """With each token's heads together."""
    return x if x.stride()[1:] == (x.shape[2], 1) else x.contiguous()


def forward(q: Tensor, k: Tensor, v: Tensor, options: Options) -> tuple[Tensor, Tensor]:
    """The output and the logsumexp."""
    tokens, heads, _ = shape = q.shape
    out, logsumexp = q.new_empty(shape), q.new_empty((tokens, heads, 1), dtype=torch.float32)
    _attend(_packed(q), _packed(k), _packed(v), out, logsumexp, None, None, None, None, *options)
    return out, logsumexp


def backward(
    d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, logsumexp: Tensor, options: Options
) -> tuple[Tensor, ...]:
    gradients = q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)
    _attend(*[x.contiguous() for x in (q, k, v, out, logsumexp, d_out)], *gradients, *options)
    return gradients
