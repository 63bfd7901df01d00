"""TRL's SFT and DPO trainers on a converted model, against the same runs on the plain one."""

import math

import pytest
import torch
from common import EXACT, nodes_behind, relative_error
from trained_models import count_converted, fused_names, lora_config, new_model
from trl_runs import new_data, new_tokenizer, new_trainer

import transformer_engine_torch as te

trl = pytest.importorskip("trl", minversion="1.20")
transformers = pytest.importorskip("transformers", minversion="5")

pytestmark = [pytest.mark.heavy, pytest.mark.usefixtures("fresh_accelerate")]

STEPS = 3


def train(method, folder, model, adapts=False, **extras):
    """The loss of each step, what training did to the weights, and the trainer."""
    settings = getattr(trl, f"{method}Config")(
        str(folder),
        max_steps=STEPS,
        per_device_train_batch_size=4,
        learning_rate=0.05,
        optim="sgd",
        logging_steps=1,
        bf16=False,
        use_cpu=True,
        report_to=[],
        save_strategy="no",
        disable_tqdm=True,
    )
    data = new_data("prompt", "completion") if method == "SFT" else new_data("prompt", "chosen", "rejected")
    torch.manual_seed(0)
    trainer = getattr(trl, f"{method}Trainer")(
        model,
        args=settings,
        train_dataset=data,
        processing_class=new_tokenizer(),
        peft_config=lora_config() if adapts else None,
        **extras,
    )
    before = torch.nn.utils.parameters_to_vector(trainer.model.parameters()).detach()
    trainer.train()
    change = torch.nn.utils.parameters_to_vector(trainer.model.parameters()).detach() - before
    return [each["loss"] for each in trainer.state.log_history[:STEPS]], change, trainer


def convert(recipe):
    return te.convert(new_model(), recipe, min_features=1, fuse_loss=True)


@pytest.mark.parametrize("adapts", [False, True], ids=["whole", "LoRA"])
@pytest.mark.parametrize("method", ["SFT", "DPO"])
def test_training_follows_the_plain_run(tmp_path, method, adapts):
    has_reference = method == "DPO" and not adapts  # With LoRA, the reference is the model without adapters.
    extras = {"ref_model": new_model()} if has_reference else {}
    expected, moved, _ = train(method, tmp_path, new_model(), adapts, **extras)
    for recipe, least, most in (EXACT, 0, 1e-3), (te.Float8BlockScaling(), 1e-3, 0.3):
        extras = {"ref_model": convert(recipe)} if has_reference else {}
        losses, change, trainer = train(method, tmp_path, convert(recipe), adapts, **extras)
        assert losses == pytest.approx(expected, rel=most / 3)
        assert least <= relative_error(change, moved.double()) < most
        assert not has_reference or losses[0] == pytest.approx(math.log(2), abs=1e-4)
        for each in trainer.model, *extras.values():
            assert te.report(each).padding.startswith("skipped")
        model, batch = trainer.model.train(), next(iter(trainer.get_train_dataloader()))
        nodes = nodes_behind(trainer.compute_loss(model, batch))
        assert ("FusedLayersBackward" in nodes, "_EarlyLossBackward" in nodes) == (True, False)
    table = te.report(model)
    assert count_converted(table) == len(fused_names(table)) == 7
    assert "TRL computes the loss itself" in table[-1].reason


def first_log(trainer):
    trainer.train()
    return trainer.state.log_history[0]


def recipes_of(model):
    return {type(row.recipe) for row in te.report(model) if row.converted}


@pytest.mark.parametrize(("method", "adapts"), [("SFT", False), ("SFT", True), ("Reward", False)])
def test_prepare_keeps_the_logged_metrics(device, tmp_path, method, adapts):
    def build():
        model = new_model(num_labels=1)
        if method == "Reward":
            model = transformers.AutoModelForSequenceClassification.from_config(model.config)
        return new_trainer(method, tmp_path, model, adapts, device=device)

    trainer = te.prepare(build(), min_features=1)
    assert first_log(trainer) == pytest.approx(first_log(build()), rel=0.1, abs=0.02)
    assert type(trainer.optimizer.optimizer) is te.optim.AdamW
    assert recipes_of(trainer.model) == {te.Float8TokenScaling}
    assert method != "SFT" or te.report(trainer.model).padding.startswith("skipped")


@pytest.mark.parametrize(
    ("method", "converted", "fuse", "precomputes"),
    [
        ("DPO", "policy", True, False),
        ("DPO", "policy", False, False),
        ("DPO", "reference", True, True),
        ("KTO", "policy and reference", True, False),
        ("DPO", "by prepare", True, True),
    ],
)
def test_preference_training_starts_level(device, tmp_path, method, converted, fuse, precomputes):
    models = {"policy": new_model(), "reference": new_model()}
    for name in models.keys() & converted.split():
        te.convert(models[name], min_features=1, fuse=fuse)
    extras = {"ref_model": models["reference"]}
    settings = {"bf16": False, "precompute_ref_log_probs": precomputes}
    trainer = new_trainer(method, tmp_path, models["policy"], extras=extras, device=device, **settings)
    log = first_log(te.prepare(trainer, min_features=1) if converted == "by prepare" else trainer)
    assert (log["rewards/chosen"], log["rewards/rejected"]) == pytest.approx((0, 0), abs=1e-5)
    for name, model in models.items():
        if name in converted or converted == "by prepare":
            assert recipes_of(model) == {te.Float8Backward}


def test_prepare_gives_the_reference_a_named_recipe_of_the_policy(tmp_path):
    policy = te.convert(new_model(), te.Float8RowScaling(), min_features=1, skip="*.o_proj")
    trainer = te.prepare(new_trainer("DPO", tmp_path, policy, extras={"ref_model": new_model()}))
    assert first_log(trainer)["loss"] == pytest.approx(math.log(2), abs=1e-4)
    for model in policy, trainer.ref_model:
        assert (recipes_of(model), count_converted(te.report(model))) == ({te.Float8RowScaling}, 6)


@pytest.mark.parametrize("adapts", [False, True], ids=["whole, by convert", "LoRA, by prepare"])
def test_grpo_samples_and_scores_as_the_plain_model_does(device, tmp_path, adapts):
    def build(model):
        extras = {"reward_funcs": lambda completion_ids, **_: [float(ids[0]) for ids in completion_ids]}
        sampling = {"num_generations": 2, "max_completion_length": 4, "bf16": False}
        return new_trainer("GRPO", tmp_path, model, adapts, extras, device, **sampling)

    expected = first_log(build(new_model()))
    trainer = build(new_model() if adapts else te.convert(new_model(), min_features=1))
    log = first_log(te.prepare(trainer, min_features=1) if adapts else trainer)
    for key, tolerance in ("reward", 0), ("entropy", 1e-5), ("grad_norm", 0.1):
        assert log[key] == pytest.approx(expected[key], rel=tolerance)
    assert recipes_of(trainer.model) == {te.Float8Backward}
