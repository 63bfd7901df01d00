"""Sizes and indices on the host may be reused as soon as a call returns."""

import pytest
import torch
from common import assert_same_bits

import transformer_engine_torch as te
from transformer_engine_torch._ops.group_sizes import sent_to

CALLS = {
    "sort": lambda x, sizes, index: te.moe_sort_chunks_by_index(x, sizes, index),
    "sort probs": lambda x, sizes, index: te.moe_sort_chunks_by_index_with_probs(x, x[:, 0], sizes, index)[1],
    "grouped_gemm": lambda x, sizes, _: te.grouped_gemm(x, x.view(2, 8, 16), sizes),
    "grouped_linear": lambda x, sizes, _: te.grouped_linear(x, x.view(2, 8, 16), sizes),
}


def test_what_is_sent_is_a_private_copy(device):
    values = torch.tensor([3, 13])
    sent = sent_to(torch.device(device), values)
    values.zero_()
    assert sent.tolist() == [3, 13]


@pytest.mark.parametrize("name", CALLS)
def test_a_buffer_is_reused_at_once(device, name):
    x = torch.randn(16, 16, device=device, requires_grad=True)
    sizes, index = [torch.tensor(each, pin_memory=device == "cuda") for each in ([3, 13], [1, 0])]
    expected = CALLS[name](x, sizes.tolist(), index.tolist())
    if device == "cuda":
        torch.cuda.synchronize()
        torch.cuda._sleep(200_000_000)  # Holds back the transfers.
    actual = CALLS[name](x, sizes, index)
    sizes.copy_(sizes.flip(0))
    index.copy_(index.flip(0))
    assert_same_bits(actual, expected)
    if actual.requires_grad:
        assert_same_bits(*[torch.autograd.grad(each, x, expected.detach()) for each in (actual, expected)])
