"""cuDNN's attention within sequences; te_attention in csrc/cuda/attention/attention.h is its contract.

It raises `NotImplementedError` if cuDNN cannot run a call.
"""

import functools

import torch
from torch import Tensor
from torch.backends import cudnn
from torch.nn.attention import current_flash_attention_impl

from .registry import native_op

SHORT = 256  # FlashAttention is quicker on short sequences, so some must be longer than this.


def _fake_attend(tensors: list[Tensor], head_dim: int, *options: object) -> list[Tensor]:
    def dense_like(x: Tensor) -> Tensor:
        return x.new_empty(x.shape) if x.dim() == 3 else x.new_empty(x.transpose(1, 2).shape).transpose(1, 2)

    if len(tensors) > 4:
        return [dense_like(x) for x in tensors[:3]]
    q = tensors[0] if tensors[0].dim() == 3 else tensors[0].transpose(1, 2).flatten(2)
    rows, length, width = q.shape
    return [dense_like(q), q.new_empty((rows * length, width // head_dim, 1), dtype=torch.float32)]


attend = native_op("attend", _fake_attend, takes_list=True)  # See csrc/bindings/attention.cpp.


def is_allowed() -> bool:
    """Whether torch's settings allow cuDNN. A FlashAttention that the user registered takes precedence."""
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
