"""`convert(fuse_loss=True)` under DDP, FSDP2 and tensor parallelism, against the original in one process."""

import copy

import pytest
import torch
from common import EXACT, relative_error
from shards import whole
from tied_weights import adding_rows
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import transformer_engine_torch as te

transformers = pytest.importorskip("transformers", minversion="5")

pytestmark = pytest.mark.heavy


def models(mesh, tied):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=131, tie_word_embeddings=tied, use_cache=False, **sizes)
    original = transformers.LlamaForCausalLM(config).to(mesh.device_type).train()
    return te.convert(copy.deepcopy(original), EXACT, min_features=1, fuse_loss=True), original


def check(mesh, model, original, reason, tolerance=1e-4, shares_batch=False):
    """Two steps, whose gradients add up."""
    for _ in range(2):
        ids = torch.randint(131, (1 if shares_batch else mesh.size(), 2, 9), device=mesh.device_type)
        own = ids[0 if shares_batch else mesh.get_rank()]
        with adding_rows() as added:
            output = model(own, labels=own)
            output.loss.backward()
        assert added.call_count == original.config.tie_word_embeddings
        original(ids.flatten(0, 1), labels=ids.flatten(0, 1)).loss.backward()
        assert (output.logits is None) == reason.startswith("; fused")
    assert reason in te.report(model)[-1].reason
    for (name, actual), expected in zip(model.named_parameters(), original.parameters(), strict=True):
        assert relative_error(whole(actual.grad), expected.grad.double()) < tolerance, name


def ddp_case(mesh, tied):
    model, original = models(mesh, tied)
    check(mesh, torch.nn.parallel.DistributedDataParallel(model), original, "; fused")


@pytest.mark.parametrize("tied", [False, True])
def test_ddp(ranks, tied):
    ranks.run(ddp_case, tied)


GROUPS = {
    "tied, in the root": lambda model: [],
    "tied, with the embedding": lambda model: [[model.model.embed_tokens, model.lm_head]],
    "alone": lambda model: [model.lm_head],
    "with the norm": lambda model: [[model.model.norm, model.lm_head]],
}


def fsdp_case(mesh, head, dtype):
    model, original = models(mesh, head.startswith("tied"))
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)
    for group in (*model.model.layers, *GROUPS[head](model), model):
        fully_shard(group, mesh=mesh, mp_policy=policy)
    check(mesh, model, original, "; fused", 1e-4 if dtype == torch.float32 else 0.05)


@pytest.mark.parametrize("head", GROUPS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_fsdp2(ranks, head, dtype):
    ranks.run(fsdp_case, head, dtype)


def vocabulary_case(mesh):
    model, original = models(mesh, False)
    parallelize_module(model, mesh, {"lm_head": ColwiseParallel(output_layouts=Replicate())})
    check(mesh, model, original, "unfused: the head is hooked", shares_batch=True)


def test_a_head_sharded_along_the_vocabulary_is_left_unfused(ranks):
    ranks.run(vocabulary_case)
