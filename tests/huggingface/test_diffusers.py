"""diffusers' gradient checkpointing, which captured blocks take over."""

import copy

import pytest
import torch
from common import EXACT, through_pickle
from torch.utils.checkpoint import checkpoint

import transformer_engine_torch as te

diffusers = pytest.importorskip("diffusers")


def gradients(model, x):
    torch.manual_seed(0)
    loss = model(x, torch.tensor([3, 500], device=x.device), torch.tensor([1, 2], device=x.device))[
        0
    ].square()
    return torch.autograd.grad(loss.mean(), list(model.parameters()))


def test_blocks_recompute_themselves_unless_the_function_is_the_users(device):
    plain = diffusers.DiTTransformer2DModel(2, 16, num_layers=2, sample_size=8, num_embeds_ada_norm=4).to(
        device
    )
    model = through_pickle(te.convert(copy.deepcopy(plain), EXACT, min_features=1))
    x, called = torch.randn(2, 4, 8, 8, device=device), []

    def own(block, *arguments):
        called.append(block)
        return checkpoint(block, *arguments, use_reentrant=False)

    for function, way in (
        (None, "recomputed as a graph"),
        (own, "recomputed by a checkpoint function of your own"),
    ):
        model.enable_gradient_checkpointing(function)
        torch.testing.assert_close(gradients(model, x), gradients(plain, x), rtol=1e-3, atol=1e-5)
        assert list(te.report(model).checkpointing.values()) == [way] * 2
    assert called == list(model.transformer_blocks)
    model.disable_gradient_checkpointing()
    assert not te.report(model).checkpointing
    assert type(te.revert(model)) is type(plain)
