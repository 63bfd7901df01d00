"""`te.prepare` on two gloo ranks, against the same ranks without it."""

import os

import pytest
import torch
from common import EXACT, relative_error
from torch.distributed.tensor import DTensor
from trained_models import new_model
from trainer_runs import logged, new_trainer

import transformer_engine_torch as te

transformers = pytest.importorskip("transformers", minversion="5.17")
pytest.importorskip("accelerate")

pytestmark = pytest.mark.heavy


def whole_weights(model):
    weights = [
        weight.full_tensor() if isinstance(weight, DTensor) else weight for weight in model.parameters()
    ]
    return torch.cat([weight.detach().flatten() for weight in weights])


def with_accelerates_fsdp2(trainer):
    """What `fsdp=True` sets up. Accelerate does so only on a GPU, though the rest runs on the CPU."""
    from accelerate.utils import DistributedType, FullyShardedDataParallelPlugin

    state = trainer.accelerator.state
    state.fsdp_plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap"
    )
    state.distributed_type, trainer.is_fsdp_enabled = DistributedType.FSDP, True
    return trainer


def new_sft_trainer(folder, model, **steps):
    import trl_runs

    settings = {"bf16": False, "learning_rate": 1e-2, "adam_epsilon": 1e-3}
    return trl_runs.new_trainer("SFT", folder, model, **settings, **steps)


def case(mesh, folder, sharding, is_sft):
    rank, size = str(mesh.get_rank()), str(mesh.size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size, OMP_NUM_THREADS="1")
    os.environ["MASTER_ADDR"] = "127.0.0.1"  # Accelerate asks for it, though the group exists.

    def build():
        options = {}
        if sharding == "FSDP2 at loading":
            options["distributed_config"] = transformers.distributed.DistributedConfig(fsdp_size=2)
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
        steps = {"max_steps": 2, "per_device_train_batch_size": 1}
        trainer = new_sft_trainer(folder, model, **steps) if is_sft else new_trainer(folder, model, **steps)
        return with_accelerates_fsdp2(trainer) if sharding == "FSDP2 by Accelerate" else trainer

    start = whole_weights(new_model())
    plain = build()
    plain.train()
    trainer = te.prepare(build(), EXACT, min_features=1)
    trainer.train()
    assert trainer.args.world_size == 2
    assert isinstance(trainer.model.model.layers[0].mlp.up_proj.weight, DTensor) == (sharding != "DDP")
    assert isinstance(trainer.optimizer.optimizer, te.optim.AdamW)
    for key in ["loss", "grad_norm"] + ["entropy", "mean_token_accuracy", "num_tokens"] * is_sft:
        assert logged(trainer, key) == pytest.approx(logged(plain, key), rel=1e-3), key
    moved = whole_weights(plain.model) - start
    assert relative_error(whole_weights(trainer.model) - start, moved.double()) < 2e-3


@pytest.mark.parametrize(
    ("sharding", "is_sft"),
    [
        ("DDP", False),
        ("FSDP2 at loading", False),
        ("FSDP2 by Accelerate", False),
        ("FSDP2 by Accelerate", True),
    ],
)
def test_training_follows_the_plain_run(ranks, tmp_path, sharding, is_sft):
    if is_sft:
        pytest.importorskip("trl", minversion="1.20")
    if sharding != "DDP":
        pytest.importorskip("transformers", minversion="5.27")
    new_model().save_pretrained(tmp_path)
    ranks.run(case, tmp_path, sharding, is_sft)
