"""The budgets of native calls and autograd nodes, which follow host time without a clock."""

import pytest
import torch

from benchmarks import counts, host
from benchmarks.targets import BUDGETS

pytest.importorskip("transformers", minversion="5")


@pytest.mark.parametrize("name", host.CHAINS)
def test_a_step_keeps_to_its_native_calls(device, name):
    ours = host.training_step(host.plain_and_converted(name, 1, device)[1], device)
    assert 0 < counts.native_calls(ours) <= BUDGETS[f"Native calls, {name}"]


def test_a_block_keeps_to_its_autograd_nodes(device):
    name = "Autograd nodes, Llama block"
    assert 0 < host.counts(device)[name] <= BUDGETS[name]


def test_nodes_are_counted_once_and_leaves_not_at_all():
    doubled = torch.ones(1, requires_grad=True) * 2
    assert counts.autograd_nodes(doubled.sin() + doubled) == 3
