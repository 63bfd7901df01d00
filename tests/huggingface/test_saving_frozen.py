"""Hugging Face's savers and its Trainer, on models with weights that are stored in FP8."""

import copy

import pytest
import torch
from common import assert_same_state
from frozen_models import stored_bytes, true_state, with_published_scales
from tiny_models import build, convert, tokens, transformers
from torch import nn

import transformer_engine_torch as te


def frozen(model):
    return with_published_scales(te.quantize_frozen(convert(model.requires_grad_(False))))


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3_moe", "mixtral", "gpt_oss", "llama4_text"])
@pytest.mark.parametrize("hands_state", [False, True])
def test_save_pretrained_writes_the_true_values(device, tmp_path, family, hands_state):
    model = frozen(build(family, device).bfloat16())
    state = model.state_dict() if hands_state else None
    model.save_pretrained(tmp_path, state_dict=state, max_shard_size="50KB")
    assert_same_state(type(model).from_pretrained(tmp_path).bfloat16().state_dict(), true_state(model))


@pytest.mark.parametrize("safe_serialization", [True, False])
def test_diffusers_writes_the_true_values(tmp_path, safe_serialization):
    diffusers = pytest.importorskip("diffusers")
    model = frozen(
        diffusers.DiTTransformer2DModel(2, 16, num_layers=1, sample_size=8, num_embeds_ada_norm=4).eval()
    )
    model.save_pretrained(tmp_path, safe_serialization=safe_serialization)
    loaded = type(model).from_pretrained(tmp_path, use_safetensors=safe_serialization)
    inputs = torch.randn(1, 4, 8, 8), torch.tensor([1]), torch.tensor([2])
    torch.testing.assert_close(loaded(*inputs).sample, te.revert(copy.deepcopy(model))(*inputs).sample)
    assert {type(each) for each in loaded.parameters()} == {nn.Parameter}
    assert_same_state(loaded.state_dict(), true_state(model))


def test_accelerate_saves_and_loads_its_state(tmp_path):
    accelerator = pytest.importorskip("accelerate").Accelerator()
    model = accelerator.prepare(frozen(build("llama")))
    before = stored_bytes(model)
    accelerator.save_state(tmp_path)
    model.model.norm.weight.zero_()
    accelerator.load_state(tmp_path)
    assert_same_state(stored_bytes(model), before)


def partly_frozen():
    model = frozen(build("llama"))
    model.model.embed_tokens.requires_grad_()
    return model


class OwnModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = partly_frozen()

    def forward(self, input_ids, labels):
        return {"loss": self.inner(input_ids, labels=labels).loss}


def trained(make, device, folder, resume=None):
    pytest.importorskip("accelerate")
    torch.manual_seed(1)
    model, rows = make(), [{"input_ids": each, "labels": each} for each in tokens()]
    before = stored_bytes(model)
    options = {"max_steps": 4, "save_steps": 2, "learning_rate": 1e-2, "use_cpu": device == "cpu"}
    arguments = transformers.TrainingArguments(folder, report_to=[], **options)
    transformers.Trainer(model, arguments, train_dataset=rows).train(resume_from_checkpoint=resume)
    assert any(not torch.equal(each.cpu(), before[key]) for key, each in stored_bytes(model).items())
    return stored_bytes(model)


@pytest.mark.parametrize("make", [partly_frozen, OwnModel])
def test_the_trainer_saves_and_resumes_a_partly_frozen_model(device, tmp_path, make):
    expected = trained(make, device, tmp_path)
    assert_same_state(trained(make, device, tmp_path, str(tmp_path / "checkpoint-2")), expected)


def test_the_trainer_saves_an_added_adapter(device, tmp_path):
    """Its `resume_from_checkpoint` cannot read such a checkpoint for any model, so `load_adapter` does."""
    config = pytest.importorskip("peft").LoraConfig(r=4, target_modules="all-linear")

    def make():
        model = frozen(build("llama"))
        model.add_adapter(config)
        return model

    expected = trained(make, device, tmp_path)
    torch.manual_seed(1)
    model = frozen(build("llama"))
    model.load_adapter(str(tmp_path / "checkpoint-4"), is_trainable=True)
    assert_same_state(stored_bytes(model), expected)


def test_an_adapters_trained_copy_of_a_frozen_layer_is_not_rounded(tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules=["q_proj"], modules_to_save=["down_proj"])
    peft.get_peft_model(build("llama"), config).save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match=r"down_proj.*trained copy.*te\.revert"):
        peft.PeftModel.from_pretrained(frozen(build("llama")), tmp_path)


def test_an_adapters_unchanged_copy_of_a_frozen_layer_loads(tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules=["q_proj"], modules_to_save=["down_proj"])
    model = frozen(build("llama"))
    plain = peft.get_peft_model(te.revert(copy.deepcopy(model)), config)
    plain.save_pretrained(tmp_path)
    assert_same_state(true_state(peft.PeftModel.from_pretrained(model, tmp_path)), plain.state_dict())
