"""`diagnose` on each rank of a model that is replicated or sharded, which then trains as before."""

import copy

import pytest
import torch
from common import assert_same_bits
from diagnoses import figures
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

import transformer_engine_torch as te

pytestmark = pytest.mark.heavy


def fsdp(model, mesh):
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


WRAPPERS = {
    "ddp": lambda model, mesh: nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True),
    "fsdp": fsdp,
    "tp": lambda model, mesh: parallelize_module(
        model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()}
    ),
}


def gradients(model):
    return [
        each.grad.to_local() if isinstance(each.grad, DTensor) else each.grad for each in model.parameters()
    ]


def case(mesh, kind, is_reentrant):
    alone = te.convert(nn.Sequential(nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 32)), min_features=1)
    alone.to(mesh.device_type)
    model, twin = (WRAPPERS[kind](copy.deepcopy(alone), mesh) for _ in range(2))
    x = torch.randn(40, 32, device=mesh.device_type, requires_grad=True)

    def loss(each):
        return (checkpoint(each, x, use_reentrant=True) if is_reentrant else each(x)).square().sum()

    wanted = te.diagnose(alone, lambda: loss(alone))
    for _ in range(3):  # With no gradients, then with some.
        rows = te.diagnose(model, lambda: loss(model))
        if kind == "tp":
            assert [0.005 < error < 0.1 for row in rows for error in figures(row)[:3]] == [True] * 6
        else:
            assert list(map(figures, rows)) == list(map(figures, wanted))
        for each in (model, twin):
            loss(each).backward()
            with torch.no_grad():
                each(x)  # FSDP2 leaves the root's weights gathered.
                if kind == "fsdp" and each is twin:
                    each.reshard()
    te.diagnose(model, lambda: loss(model))
    assert_same_bits(gradients(model), gradients(twin))


@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("kind", WRAPPERS)
def test_each_rank_is_diagnosed_and_trains_on(ranks, kind, is_reentrant):
    ranks.run(case, kind, is_reentrant)
