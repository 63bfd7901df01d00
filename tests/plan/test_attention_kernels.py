"""Attention's kernels, called directly, against `scaled_dot_product_attention` under autograd."""

import contextlib

import pytest
import torch
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from transformer_engine_torch._plan import attention

BACKENDS = {
    "default": None,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "math": SDPBackend.MATH,
}
# The arguments of `operands`, then is_causal and scale. One tile of keys makes CUDA's backward repeatable.
CASES = {
    "plain": ({}, True, None),
    "grouped": ({"key_heads": 2}, True, 0.3),
    "cross": ({"keys": 24}, False, 0.3),
    "float16": ({"dtype": torch.float16}, False, None),
    "float32": ({"dtype": torch.float32}, True, None),
    "one_query": ({"queries": 1}, False, None),
    "odd_head": ({"head_dim": 20}, True, None),
    "wide_head": ({"head_dim": 256}, True, None),
}


class Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v, is_causal, scale):
        out, saved, ctx.state = attention.attend(q, k, v, is_causal, scale)
        ctx.save_for_backward(q, k, v, out, *saved)
        return out

    @staticmethod
    def backward(ctx, d_out):
        q, k, v, out, *saved = ctx.saved_tensors
        return *attention.attend_backward(d_out, q, k, v, out, tuple(saved), ctx.state), None, None


class Recorder(TorchDispatchMode):
    """Notes each attention kernel with its arguments. A tensor stands as its shape and dtype."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if "scaled_dot_product" in op.name():
            self.calls.append((op, [(a.shape, a.dtype) if torch.is_tensor(a) else a for a in args]))
        return op(*args, **(kwargs or {}))


def operands(device, batch=2, key_heads=4, queries=32, keys=32, head_dim=64, dtype=torch.bfloat16):
    """q, k, v and the output's gradient, with the strides that projections leave."""
    sizes = [(queries, 4), (keys, key_heads), (keys, key_heads), (queries, 4)]
    made = [torch.randn(batch, *size, head_dim, device=device, dtype=dtype).transpose(1, 2) for size in sizes]
    return [tensor.requires_grad_() for tensor in made[:3]], made[3]


def reference(q, k, v, is_causal, scale):
    is_grouped = q.shape[1] != k.shape[1]
    return F.scaled_dot_product_attention(q, k, v, is_causal=is_causal, scale=scale, enable_gqa=is_grouped)


def only(backend):
    """torch's math stays allowed, for what the back end cannot do."""
    if BACKENDS[backend] is None:
        return contextlib.nullcontext()
    return sdpa_kernel([BACKENDS[backend], SDPBackend.MATH], set_priority=True)


def run(function, backend, qkv, d_out, *options):
    with only(backend):  # Backward is outside it, as in most programs.
        out = function(*qkv, *options)
    return [out, *torch.autograd.grad(out, qkv, d_out)]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("case", CASES)
def test_both_ways_have_the_bits_of_torch(device, backend, case):
    sizes, *options = CASES[case]
    qkv, d_out = operands(device, **sizes)
    expected = run(reference, backend, qkv, d_out, *options)
    torch.testing.assert_close(run(Attend.apply, backend, qkv, d_out, *options), expected, rtol=0, atol=0)
    with torch.no_grad(), only(backend):
        out = attention.attend(*qkv, *options, needs_gradient=False)[0]
        assert torch.equal(out, reference(*qkv, *options))


@pytest.mark.parametrize("sizes", [{"batch": 0}, {"keys": 0}], ids=["no_batch", "no_keys"])
def test_empty_tensors_give_what_torchs_math_gives(device, sizes):
    qkv, d_out = operands(device, **sizes)
    expected = run(reference, "math", qkv, d_out, False, None)
    torch.testing.assert_close(
        run(Attend.apply, "default", qkv, d_out, False, None), expected, rtol=0, atol=0
    )


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_dispatch_mode_sees_the_kernels_that_torch_calls_and_no_second_forward(device, backend):
    qkv, d_out = operands(device, key_heads=4 if backend == "efficient" else 2)
    with Recorder() as theirs:
        run(reference, backend, qkv, d_out, True, None)
    with Recorder() as ours:
        run(Attend.apply, backend, qkv, d_out, True, None)
    assert ours.calls == theirs.calls
    assert len(ours.calls) == 2 or backend not in ("default", "flash")


@pytest.mark.parametrize("backend", ["flash", "math"])
def test_autocast_changes_nothing(device, backend):
    qkv, d_out = operands(device, dtype=torch.float16)
    expected = run(reference, backend, qkv, d_out, True, None)
    with torch.autocast(device, torch.bfloat16):
        found = run(Attend.apply, backend, qkv, d_out, True, None)
        assert torch.is_autocast_enabled(device)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_the_choice_is_made_as_if_autograd_recorded(monkeypatch):
    """On some GPUs a kernel has a forward for wide heads, but no backward."""
    records = []

    def choose(q, *others, **options):
        records.append(q.requires_grad and torch.is_grad_enabled())
        return SDPBackend.FLASH_ATTENTION.value

    monkeypatch.setattr(attention, "attention_backend", choose)
    q = torch.randn(1, 2, 4, 8)
    with torch.no_grad():
        for needs_gradient in True, False:
            attention.attend(q, q, q, True, None, needs_gradient)
            assert (q.requires_grad, torch.is_grad_enabled()) == (False, False)
    assert records == [True, False]


def test_channels_may_be_strided(device):
    qkv, d_out = operands(device)
    qkv, d_out = [tensor[..., ::2] for tensor in qkv], d_out[..., ::2]
    expected = run(reference, "default", qkv, d_out, True, None)
    torch.testing.assert_close(run(Attend.apply, "default", qkv, d_out, True, None), expected, rtol=0, atol=0)


@pytest.mark.parametrize("kernel", ["cudnn", "flash", "efficient"])
def test_a_cuda_backward_gets_the_arguments_that_autograd_gives_it(monkeypatch, kernel):
    """On the meta device, so that it needs no GPU."""
    monkeypatch.setattr(attention, "_kernel_for", lambda backend, q: kernel)
    qkv, d_out = operands("meta", keys=24)
    op = getattr(torch.ops.aten, f"_scaled_dot_product_{kernel}_attention")
    bias_and_logsumexp = () if kernel == "flash" else (None, True)
    with Recorder() as theirs:
        run(lambda *qkv: op(*qkv, *bias_and_logsumexp, is_causal=True)[0], "default", qkv, d_out)
    with Recorder() as ours:
        run(Attend.apply, "default", qkv, d_out, True, None)
    assert ours.calls == theirs.calls
    assert len(ours.calls) == 2
