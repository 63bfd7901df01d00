"""torch's own attention kernels, called directly each way by an autograd function.

The kernel is the one that `scaled_dot_product_attention` would choose, so the bits are the same. q is
[B, heads, S, head_dim], and k and v may have fewer heads. They have one dtype, whatever autocast says.
"""

import contextlib
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from .._base.torch_internals import ATTENTION_KERNELS, attention_backend, no_autocast, set_grad_mode

Saved = tuple[Tensor | None, ...]
Gradients = tuple[Tensor, Tensor, Tensor]

_FLASH, _MATH = SDPBackend.FLASH_ATTENTION.value, SDPBackend.MATH.value
_EMPTY = "empty"
_CUDA_KERNELS = {
    _FLASH: "flash",
    SDPBackend.CUDNN_ATTENTION.value: "cudnn",
    SDPBackend.EFFICIENT_ATTENTION.value: "efficient",
}


class State(NamedTuple):
    """What backward must know of a forward, besides tensors."""

    backend: int  # An `SDPBackend`.
    kernel: str | None  # A key of `ATTENTION_KERNELS`, or `_EMPTY`. With None, backward recomputes.
    is_causal: bool
    scale: float | None
    max_lengths: tuple[int, ...] = ()


def attend(
    q: Tensor, k: Tensor, v: Tensor, is_causal: bool, scale: float | None, needs_gradient: bool = True
) -> tuple[Tensor, Saved, State]:
    """The output, the further tensors to save for backward, and the state. Gradient mode must be off."""
    if q.numel() == 0 or k.numel() == 0:  # For an empty batch, cuDNN returns no tensor at all.
        return q.new_zeros(*q.shape[:3], v.shape[3]), (), State(_MATH, _EMPTY, is_causal, scale)
    with no_autocast():
        backend = _choose(q, k, v, is_causal, scale, needs_gradient)
        kernel = _kernel_for(backend, q)
        if kernel is None:
            state = State(backend, None, is_causal, scale)
            return _through_torch(q, k, v, state), (), state
        forward, max_lengths = ATTENTION_KERNELS[kernel].forward, ()
        if kernel in ("cudnn", "efficient"):
            results = forward(q, k, v, None, needs_gradient, 0.0, is_causal, scale=scale)
        else:
            results = forward(q, k, v, 0.0, is_causal, scale=scale)
    if kernel in ("cudnn", "flash"):
        saved, max_lengths = results[1:4] + results[6:8], results[4:6]
    else:
        saved = results[1:]
    return results[0], saved, State(backend, kernel, is_causal, scale, max_lengths)


def attend_backward(
    d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None, saved: Saved, state: State
) -> Gradients:
    """The gradients of q, k and v, after an `attend` with `needs_gradient`. Gradient mode must be off."""
    _, kernel, is_causal, scale, max_lengths = state
    if kernel is None:
        return _recompute(d_out, q, k, v, state)
    if kernel == _EMPTY:
        return torch.zeros_like(q), torch.zeros_like(k), torch.zeros_like(v)
    rest: tuple[object, ...]
    if kernel == "cudnn":
        logsumexp, starts_q, starts_k, seed, offset = saved
        rest = (out, logsumexp, seed, offset, None, starts_q, starts_k, *max_lengths, 0.0, is_causal)
    elif kernel == "flash":
        logsumexp, starts_q, starts_k, seed, offset = saved
        rest = (out, logsumexp, starts_q, starts_k, *max_lengths, 0.0, is_causal, seed, offset)
    elif kernel == "efficient":
        rest = (None, out, *saved, 0.0, (True, True, True, False), is_causal)
    else:
        rest = (out, *saved, 0.0, is_causal)
    with no_autocast():
        return ATTENTION_KERNELS[kernel].backward(d_out, q, k, v, *rest, scale=scale)[:3]


def _choose(
    q: Tensor, k: Tensor, v: Tensor, is_causal: bool, scale: float | None, needs_gradient: bool
) -> int:
    is_grouped = q.shape[1] != k.shape[1]
    was_recording = torch.is_grad_enabled()
    try:
        if needs_gradient:  # torch passes over a kernel that lacks this backward only if autograd records.
            q = q if q.requires_grad else q.detach().requires_grad_()
            set_grad_mode(True)
        return attention_backend(q, k, v, None, 0.0, is_causal, scale=scale, enable_gqa=is_grouped)
    finally:
        set_grad_mode(was_recording)


def _kernel_for(backend: int, q: Tensor) -> str | None:
    """None where torch does more than call one kernel: it pads odd head sizes, for one."""
    if q.is_cpu:
        return "cpu_flash" if backend == _FLASH else None
    return _CUDA_KERNELS.get(backend) if q.is_cuda and q.shape[3] % 8 == 0 else None


def _through_torch(q: Tensor, k: Tensor, v: Tensor, state: State) -> Tensor:
    """Runs the back end that forward chose, since backward may run outside the caller's `sdpa_kernel`."""
    backend, _, is_causal, scale, _ = state
    # `sdpa_kernel` sets flags that all threads share, so enter it only where it changes the choice.
    is_chosen = backend == _choose(q, k, v, is_causal, scale, torch.is_grad_enabled())
    with contextlib.nullcontext() if is_chosen else sdpa_kernel(SDPBackend(backend)):
        return F.scaled_dot_product_attention(
            q, k, v, is_causal=is_causal, scale=scale, enable_gqa=q.shape[1] != k.shape[1]
        )


def _recompute(d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, state: State) -> Gradients:
    q, k, v = (tensor.detach().requires_grad_() for tensor in (q, k, v))
    with torch.enable_grad(), no_autocast():
        dq, dk, dv = torch.autograd.grad(_through_torch(q, k, v, state), (q, k, v), d_out)
    return dq, dk, dv
