"""Attention within sequences, against masked attention in float64."""

import itertools

import pytest
import torch
from common import relative_error
from torch.nn.attention import SDPBackend, sdpa_kernel

from transformer_engine_torch._ops import attention as cudnn
from transformer_engine_torch._plan import varlen

WINDOWS = [varlen.CAUSAL, varlen.FULL, (4, 0), (0, 0), (3, 3), (500, 0)]
LENGTHS = [[1] * 6, [1, 130, 7, 262], [64, 64]]


def reference(q, k, v, lengths, window):
    owners = torch.repeat_interleave(torch.tensor(lengths)).to(q.device)
    places = torch.arange(len(owners), device=q.device)
    left, right = (len(owners) if reach == varlen.UNLIMITED else reach for reach in window)
    behind = places[:, None] - places
    seen = (owners[:, None] == owners) & (behind <= left) & (-behind <= right)
    query, key, value = (
        x.transpose(0, 1).flatten(1, 2).repeat_interleave(q.shape[1] // x.shape[1], 0) for x in (q, k, v)
    )
    scores = (query @ key.mT / q.shape[3] ** 0.5).masked_fill(~seen, -torch.inf)
    return (scores.softmax(-1) @ value).unflatten(1, (len(q), -1)).transpose(0, 1)


def problem(lengths, window, device, dtype, sizes, kv_heads=2):
    """Two rows of four heads. Returns the heads, their output's gradient, the sequences and results."""
    shapes = zip((4, kv_heads, kv_heads, 4), (sizes[0], sizes[0], sizes[1], sizes[1]), strict=True)
    *heads, d_out = (
        torch.randn(2, sum(lengths) // 2, count, size).to(device, dtype).transpose(1, 2)
        for count, size in shapes
    )
    numbers = [0, *itertools.accumulate(lengths)]
    sequences = varlen.describe(torch.tensor(numbers, dtype=torch.int32, device=device), numbers, window)
    exact = [x.double().requires_grad_() for x in heads]
    out = reference(*exact, lengths, window)
    return heads, d_out, sequences, [out.detach(), *torch.autograd.grad(out, exact, d_out.double())]


def assert_near(results, expected):
    for actual, wanted in zip(results, expected, strict=True):
        bound = 1e-5 if actual.dtype == torch.float32 else 0.02
        assert relative_error(actual, wanted) < bound if wanted.norm() > 1e-6 else actual.abs().max() < bound


def merged(heads):
    return heads.transpose(1, 2).flatten(2)


@torch.no_grad()
def both_passes(heads, d_out, sequences):
    head_dim = d_out.shape[3]
    results = varlen.forward(heads, head_dim, sequences, None)
    gradients = varlen.backward(merged(d_out), [*heads, *results], head_dim, sequences, None)
    assert [x.shape for x in gradients] == [x.shape for x in heads]
    return [
        x if x.dim() == 4 else x.unflatten(2, (-1, head_dim)).transpose(1, 2)
        for x in (results[0], *gradients)
    ]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("lengths", LENGTHS, ids=str)
@pytest.mark.parametrize("window", WINDOWS, ids=str)
def test_in_a_plan(window, lengths, dtype, device):
    heads, d_out, sequences, expected = problem(lengths, window, device, dtype, (32, 32))
    assert_near(both_passes([*heads[:2], merged(heads[2])], d_out, sequences), expected)
    assert (not varlen.skip_reason_of(sequences)) == (device == "cuda" and dtype == torch.bfloat16)


@pytest.mark.parametrize("sizes", [(32, 32), (24, 16), (10, 10), (264, 264)], ids=str)
@pytest.mark.parametrize("window", [varlen.CAUSAL, (3, 3)], ids=str)
def test_under_autograd_with_any_head_size(window, sizes, device):
    heads, d_out, sequences, expected = problem([3, 20, 9], window, device, torch.bfloat16, sizes)
    out = varlen.attention(*[x.requires_grad_() for x in heads], *sequences, None)
    assert_near([out.detach(), *torch.autograd.grad(out, heads, d_out)], expected)


@pytest.fixture
def hopper():
    if not cudnn.supports(torch.device("cuda"), torch.bfloat16, 64):
        pytest.skip("needs Hopper and cuDNN 9.19")
    return "cuda"


def among_nans(heads):
    """Slices of one projection, with NaN before the first token and after the last."""
    joined = torch.cat([varlen.as_tokens(x) for x in heads], 1)
    framed = torch.nn.functional.pad(joined, (0, 0, 0, 0, 256, 256), value=torch.nan)
    return [varlen.as_heads(x, 2) for x in framed[256:-256].split([x.shape[1] for x in heads], 1)]


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("windows", "dtype", "head_dim", "kv_heads"),
    [
        ([varlen.CAUSAL], torch.bfloat16, 128, 2),
        ([varlen.FULL], torch.float16, 64, 4),
        ([(4, 0), (0, 0), (500, 0)], torch.bfloat16, 64, 1),
    ],
    ids=str,
)
def test_in_cudnn(windows, dtype, head_dim, kv_heads, hopper, monkeypatch):
    """The first batch's plan serves all but the last."""
    monkeypatch.setattr(cudnn, "SHORT", 0)
    for window, lengths in itertools.product(windows, [[704, 1, 193, 2], *LENGTHS, [2], [3] * 70 + [1100]]):
        heads, d_out, sequences, expected = problem(lengths, window, hopper, dtype, [head_dim] * 2, kv_heads)
        assert_near(both_passes(among_nans(heads), d_out, sequences), expected)
        assert varlen.kernel_of(sequences).startswith("cuDNN's")


def misaligned(x):
    return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)


@pytest.mark.cuda
@pytest.mark.parametrize("form", [merged, torch.Tensor.contiguous, lambda x: misaligned(merged(x))])
def test_cudnn_takes_heads_in_any_layout(form, hopper):
    heads, d_out, sequences, expected = problem([30, 270], varlen.CAUSAL, hopper, torch.bfloat16, (128, 128))
    assert_near(both_passes(list(map(form, heads)), misaligned(d_out), sequences), expected)
    assert varlen.kernel_of(sequences).startswith("cuDNN's")


@pytest.mark.cuda
@pytest.mark.parametrize("form", [merged, torch.Tensor.detach])
def test_the_fake_kernel_describes_cudnns_results(form, hopper):
    heads, d_out, sequences, _ = problem([30, 270], varlen.CAUSAL, hopper, torch.bfloat16, (128, 128))
    tensors, options = list(map(form, heads)), (128, 270, -1, True, 1.0)
    for _ in "forward", "backward":
        real = cudnn.attend([*tensors, sequences.starts], *options)
        fake = cudnn.attend([x.to("meta") for x in (*tensors, sequences.starts)], *options)
        assert [(x.shape, x.stride(), x.dtype) for x in real] == [
            (x.shape, x.stride(), x.dtype) for x in fake
        ]
        tensors += [*real, merged(d_out)]


@pytest.mark.cuda
@pytest.mark.parametrize("refused", [4, 7], ids=["forward", "backward"])
def test_a_pass_that_cudnn_refuses_runs_in_torch(refused, hopper, monkeypatch):
    heads, d_out, sequences, expected = problem([30, 270], varlen.CAUSAL, hopper, torch.bfloat16, (128, 128))
    attend = cudnn.attend

    def too_large(tensors, *options):
        if len(tensors) == refused:
            tensors = [tensors[0][:1, :, :1].expand(-1, -1, 1 << 22, -1), *tensors[1:]]
        return attend(tensors, *options)

    monkeypatch.setattr(cudnn, "attend", too_large)
    assert_near(both_passes(among_nans(heads), d_out, sequences), expected)
    assert "torch's variable-length kernel, since the batch is too large" in varlen.kernel_of(sequences)


@pytest.mark.cuda
@pytest.mark.parametrize(
    "setting",
    [
        lambda: sdpa_kernel(SDPBackend.FLASH_ATTENTION),
        lambda: torch.backends.cudnn.flags(True, deterministic=True),
    ],
    ids=["flash", "deterministic"],
)
def test_a_setting_that_rules_out_cudnn_holds_for_the_whole_batch(setting, hopper):
    with setting():
        heads, d_out, sequences, expected = problem(
            [30, 270], varlen.CAUSAL, hopper, torch.bfloat16, (64, 64)
        )
    assert_near(both_passes(heads, d_out, sequences), expected)
    assert varlen.kernel_of(sequences) == "torch's variable-length kernel"
