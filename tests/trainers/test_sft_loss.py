"""The fused loss under a prepared `SFTTrainer`, against TRL's own."""

import pytest
import torch
from common import EXACT, nodes_behind, relative_error
from trained_models import WORDS, new_model
from trl_runs import new_data, new_trainer, trl

import transformer_engine_torch as te
from transformer_engine_torch._huggingface.trainers import sft_loss

pytestmark = [pytest.mark.heavy, pytest.mark.usefixtures("fresh_accelerate")]

FUSED = "; fused: TRL's loss and metrics"
CHUNKED = {} if hasattr(trl.trainer, "add_fused_lm_head") else {"loss_type": "chunked_nll"}  # Before 1.15.
SETTINGS = {"bf16": False, "optim": "sgd", "learning_rate": 0.5} | CHUNKED


@pytest.fixture(autouse=True)
def _any_newer_release(monkeypatch):
    """So these tests tell whether `NEWEST` may be raised."""
    monkeypatch.setattr(sft_loss, "NEWEST", (99, 0))


def model_of(kind):
    if kind == "routers":
        return new_model("mixtral", output_router_logits=True, router_aux_loss_coef=0.1)
    if kind == "LoRA":
        return new_model()
    model = new_model(logit_scale=3.0, final_logit_softcapping=2.0)  # TRL reads these of any model.
    model.lm_head.bias = torch.nn.Parameter(torch.randn(WORDS) / 4)
    return model


def weights(trainer):
    return torch.nn.utils.parameters_to_vector(trainer.model.parameters()).detach().cpu()


def logs(trainer):
    timed = ("runtime", "second", "flos")
    rows = trainer.state.log_history
    return [{key: value for key, value in row.items() if not key.endswith(timed)} for row in rows]


def head_note(trainer):
    return next(row.reason for row in te.report(trainer.model) if row.name.endswith("lm_head"))


def first_batch(trainer):
    return next(iter(trainer.get_train_dataloader()))


def is_fused(trainer):
    trainer.model.train()
    return "_EarlyLossBackward" in nodes_behind(trainer.compute_loss(trainer.model, first_batch(trainer)))


@pytest.mark.parametrize("kind", ["bias, scale and cap", "LoRA", "routers"])
def test_training_and_evaluation_log_what_trl_logs(device, tmp_path, kind):
    adapts = kind == "LoRA"

    def build():
        extras = {"eval_dataset": new_data("prompt", "completion")}
        steps = {"max_steps": 3, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
        return new_trainer("SFT", tmp_path, model_of(kind), adapts, extras, device, **steps, **SETTINGS)

    def run(trainer):
        start = weights(trainer)
        trainer.train()
        trainer.evaluate()
        return weights(trainer) - start, trainer

    (change, ours), (expected_change, plain) = run(te.prepare(build(), EXACT, min_features=1)), run(build())
    for row, expected in zip(logs(ours), logs(plain), strict=True):
        assert row == pytest.approx(expected, rel=1e-4)
    assert {"entropy", "num_tokens"} <= logs(ours)[0].keys()
    assert adapts or 0 < logs(ours)[-1]["eval_mean_token_accuracy"] <= 1
    assert relative_error(change, expected_change.double()) < 1e-3
    assert FUSED in head_note(ours)
    assert (is_fused(ours), is_fused(plain)) == (True, False)


def test_a_batch_without_labels_has_no_loss(device, tmp_path):
    trainer = te.prepare(new_trainer("SFT", tmp_path, new_model(), device=device, **CHUNKED), min_features=1)
    batch = first_batch(trainer)
    batch["labels"].fill_(-100)
    loss = trainer.compute_loss(trainer.model.train(), batch)
    loss.backward()
    assert FUSED in head_note(trainer)
    assert loss == 0
    assert not any(weight.grad.any() for weight in trainer.model.parameters())


class OwnLoss(trl.SFTTrainer):
    def compute_loss(self, *args, **kwargs):
        return 2 * super().compute_loss(*args, **kwargs)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"loss_type": "dft"}, "loss_type is 'dft'"),
        ({"label_smoothing_factor": 0.1}, "label smoothing"),
        ({"cls": OwnLoss}, "OwnLoss has its own compute_loss"),
        ({}, "is not known"),
    ],
)
def test_trl_keeps_its_loss_where_ours_might_differ(tmp_path, monkeypatch, caplog, changes, reason):
    pytest.importorskip("trl", minversion="1.15")
    if not changes:
        monkeypatch.setattr(sft_loss, "NEWEST", sft_loss.OLDEST)
    trainer = te.prepare(new_trainer("SFT", tmp_path, new_model(), **changes), min_features=1)
    assert not is_fused(trainer)
    assert "; unfused: TRL computes the loss itself, since" in head_note(trainer)
    assert reason in head_note(trainer)
    assert reason in caplog.text


def test_zero_3_and_offloading_keep_trls_loss(tmp_path):
    """Each is turned on late, since neither would start here."""
    pytest.importorskip("deepspeed")
    from transformers.integrations.deepspeed import HfDeepSpeedConfig

    trainer = new_trainer("SFT", tmp_path, new_model())
    trainer.args.activation_offloading = True
    assert "activation offloading" in sft_loss.skip_reason(trainer)
    config = HfDeepSpeedConfig({"zero_optimization": {"stage": 3}})  # In force while it lives.
    reason = sft_loss.skip_reason(trainer)
    del config
    assert "ZeRO-3" in reason


def test_the_last_call_of_prepare_decides(tmp_path):
    trainer = new_trainer("SFT", tmp_path, new_model(), **CHUNKED)
    assert is_fused(te.prepare(trainer, min_features=1))
    assert not is_fused(te.prepare(trainer, fuse_loss=False))
    assert is_fused(te.prepare(trainer))
    te.revert(trainer.model)
    assert not is_fused(trainer)
