"""PEFT's LoRA inside fused blocks, on plain weights and on weights that are stored in FP8."""

import copy
import re

import pytest
import torch
from common import EXACT, RECIPES, assert_same_bits, relative_error, through_pickle
from frozen_models import is_stored, share_arrived
from torch import nn

import transformer_engine_torch as te
from benchmarks.counts import autograd_nodes
from transformer_engine_torch._weights.frozen import FrozenWeight

transformers = pytest.importorskip("transformers", minversion="5")
peft = pytest.importorskip("peft")
from qa import check_models  # noqa: E402

BLOCK = te.Float8BlockScaling()


def tokens(device="cpu"):
    generator = torch.Generator().manual_seed(3)
    return torch.randint(3, check_models.VOCABULARY, (2, 11), generator=generator).to(device)


def base(family="llama", device="cpu"):
    torch.manual_seed(0)
    return check_models.small_model(family, tokens(device))


def shallow():
    model = base()
    del model.model.layers[1:]
    return model


def config_of(model, targets="all-linear", **options):
    options = {"r": 4, "lora_alpha": 2, "init_lora_weights": False, **options}
    return peft.LoraConfig(
        target_modules=targets, fan_in_fan_out=model.config.model_type == "gpt2", **options
    )


def adapted(model, *args, **options):
    torch.manual_seed(1)
    return peft.get_peft_model(model, config_of(model, *args, **options))


def convert(model, recipe=EXACT):
    return te.convert(model, recipe, min_features=1)


def frozen(model):
    return te.quantize_frozen(convert(model))


def results(model, call=None, **options):
    """The logits, and every gradient in one vector."""
    ids = tokens(model.device)
    model.zero_grad()
    output = (model if call is None else call)(input_ids=ids, labels=ids, use_cache=False, **options)
    gradients = [each for each in model.parameters() if each.requires_grad]
    if output.loss.requires_grad:
        output.loss.backward()
    gradients = [each.grad.flatten() for each in gradients if each.grad is not None]
    return output.logits.detach(), *([torch.cat(gradients)] if gradients else [])


def assert_near(actual, expected, tolerance=1e-4):
    for one, other in zip(actual, expected, strict=True):
        assert relative_error(one, other.double()) < tolerance


def reasons(model):
    """After a step."""
    results(model)
    return [each.reason for each in te.report(model) if each.converted]


def is_all_fused(model):
    return {each.partition(" ")[0] for each in reasons(model)} == {"fused:"}


def functions(model):
    return [found[1] if (found := re.match(r"fused: (\w+)", each)) else "linear" for each in reasons(model)]


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "gemma2", "phi3", "olmo2", "gpt2", "opt"])
@pytest.mark.parametrize("converts_first", [False, True])
def test_adapters_unfuse_nothing(device, family, converts_first):
    original = adapted(base(family, device))
    model = (
        adapted(convert(base(family, device))) if converts_first else convert(adapted(base(family, device)))
    )
    assert functions(model) == functions(convert(base(family)))
    assert all("LoRA" in each for each in reasons(model)) or family == "opt"
    assert not any(each.converted for each in te.report(model) if "lora_" in each.name)
    assert_near(results(model), results(original))


@pytest.mark.parametrize(
    "options",
    [
        {"targets": ["q_proj", "v_proj"]},
        {"targets": ["down_proj"]},
        {"targets": ["up_proj", "o_proj"], "layers_to_transform": [1]},
        {"use_rslora": True, "r": 9},
        {"rank_pattern": {"k_proj": 1, "up_proj": 17}, "alpha_pattern": {"v_proj": 7}},
    ],
    ids=str,
)
def test_plain_variants_stay_fused(device, options):
    model = convert(adapted(base(device=device), **options))
    assert is_all_fused(model)
    assert_near(results(model), results(adapted(base(device=device), **options)))


def test_a_block_is_one_autograd_node():
    states = frozen(adapted(base()))(tokens(), output_hidden_states=True, use_cache=False).hidden_states
    assert autograd_nodes(states[2]) - autograd_nodes(states[1]) == 1


def test_dropout_is_fused_unbiased_and_only_for_training(device):
    original = adapted(base(device=device), lora_dropout=0.3)
    model = convert(copy.deepcopy(original)).train()
    assert is_all_fused(model)
    with torch.no_grad():
        draws, theirs = (
            torch.stack([each.train()(tokens(device)).logits for _ in range(40)])
            for each in (model, original)
        )
    assert 0.85 < draws.std(0).mean() / theirs.std(0).mean() < 1.15
    assert (draws.mean(0) - theirs.mean(0)).std() < 0.3 * theirs.std(0).mean()
    assert_near(results(model.eval()), results(original.eval()))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_draws_the_same_masks(device, reentrant):
    model = frozen(adapted(base(device=device), lora_dropout=0.3)).train()
    torch.manual_seed(2)
    expected = results(model)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.enable_input_require_grads()
    torch.manual_seed(2)
    assert_near(results(model), expected, 1e-6)


def test_disabling_switching_scaling_and_merging_stay_fused(device):
    original = adapted(base(device=device))
    original.add_adapter("other", config_of(original, ["q_proj", "down_proj"], r=2))
    model = convert(copy.deepcopy(original))

    def check():
        assert is_all_fused(model)
        with torch.no_grad():
            assert_near(*[[each(tokens(device)).logits] for each in (model, original)])

    with model.disable_adapter(), original.disable_adapter():
        check()
        assert not any("LoRA" in each for each in reasons(model))
    for change in (
        lambda each: each.set_adapter("other"),
        lambda each: each.model.model.layers[0].mlp.down_proj.set_scale("other", 3.0),
        lambda each: each.merge_adapter(),
    ):
        change(model), change(original)
        check()
    with model.disable_adapter(), original.disable_adapter():  # The next call unmerges.
        assert_near(*[[each(tokens(device)).logits] for each in (model, original)])


def first_layer(model):
    return model.model.model.layers[0].self_attn.q_proj


def activate_two(model):
    torch.manual_seed(4)
    model.add_adapter("other", config_of(model))
    model.base_model.set_adapter(["default", "other"])


def doubling(module):
    module.register_forward_hook(lambda module, args, y: 2 * y)


OTHER_VARIANTS = {
    "DoRA": ({"use_dora": True}, lambda model: None),
    "a bias": ({"lora_bias": True}, lambda model: None),
    "two adapters": ({}, activate_two),
    "q_proj is hooked": ({}, lambda model: doubling(first_layer(model))),
    "lora_B.default is hooked": ({}, lambda model: doubling(first_layer(model).lora_B["default"])),
    "another dropout": ({}, lambda model: first_layer(model).lora_dropout.update({"default": nn.Tanh()})),
}


@pytest.mark.filterwarnings("ignore:.*lora_bias")
@pytest.mark.parametrize("variant", OTHER_VARIANTS)
def test_anything_else_keeps_its_meaning_and_is_reported(variant):
    options, change = OTHER_VARIANTS[variant]
    original, model = [adapted(shallow(), **options) for _ in range(2)]
    change(original), change(convert(model))
    assert_near(results(model), results(original))
    reason = reasons(model)[0]
    assert ("LoRA" in reason) == (variant in ("two adapters", "another dropout"))
    assert "hooked" not in variant or variant in reason


@pytest.mark.parametrize("patched", [peft.tuners.lora.Linear, nn.Linear])
def test_a_patched_class_is_honoured(monkeypatch, patched):
    original, model = adapted(base()), convert(adapted(base()))
    assert is_all_fused(model)
    forward = patched.forward
    monkeypatch.setattr(
        patched, "forward", lambda self, x: forward(self, x) * (1.5 if len(x[0, 0]) == 4 else 1)
    )
    assert_near(results(model), results(original))


def test_a_reloaded_lora_layer_is_followed(monkeypatch):
    def forward(self, x):
        return 2 * self.base_layer(x)

    original, model = adapted(base()), convert(adapted(base()))
    assert is_all_fused(model)
    monkeypatch.setattr(peft.tuners.lora.Linear.forward, "__code__", forward.__code__)
    with torch.no_grad():
        torch.testing.assert_close(model(tokens()).logits, original(tokens()).logits)


def test_reloaded_adapter_matrices_are_called(monkeypatch):
    def forward(self, x):
        return (1.5 if self.out_features == 4 else 1) * x @ self.weight.T

    def build():
        model = adapted(base())
        for each in model.modules():
            if isinstance(each, peft.tuners.lora.Linear):  # One that is built in FP8 follows no patch.
                built = te.Linear(each.in_features, each.out_features, bias=False, recipe=EXACT)
                built.weight, each.base_layer = each.base_layer.weight, built
        return model

    original, model = build(), convert(build())
    assert is_all_fused(model)
    monkeypatch.setattr(nn.Linear.forward, "__code__", forward.__code__)
    assert_near(results(model), results(original))


def test_a_batch_of_mixed_adapters():
    original, model = adapted(base()).eval(), convert(adapted(base())).eval()
    logits = [each(tokens(), adapter_names=["default", "__base__"]).logits for each in (model, original)]
    assert_near(logits[:1], logits[1:])


@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
def test_every_recipe(device, recipe):
    model = convert(adapted(base(device=device)), recipe)
    assert is_all_fused(model)
    for _ in range(2):
        assert_near(results(model), results(adapted(base(device=device))), 0.3)


def test_no_filter_converts_an_adapter():
    model = te.convert(adapted(base()), filter_fn=lambda module, name: "lm_head" not in name)
    assert is_all_fused(model)
    assert all(
        "adapter" in each.reason and not each.converted for each in te.report(model) if "lora_" in each.name
    )


# ---- On weights that are stored in FP8 ----


@pytest.mark.parametrize("family", ["llama", "phi3", "gpt2", "qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_freezing_before_or_after_peft(device, family, dtype):
    targets = ["q_proj", "o_proj"] if family in ("qwen3_moe", "gpt_oss") else "all-linear"
    models = [base(family, device).to(dtype) for _ in range(3)]
    before = adapted(frozen(models[0].requires_grad_(False)), targets)
    after = frozen(adapted(models[1], targets))
    assert all("stored in FP8" in each for each in reasons(before) + reasons(after))
    assert all(each.startswith("fused: ") or family == "gpt_oss" for each in reasons(after))
    assert {each.dtype for each in before.parameters() if each.requires_grad} == {torch.float32}
    assert_same_bits(results(before), results(after))
    assert_near(results(after), results(adapted(models[2], targets)), 0.35)


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3_moe", "gpt_oss", "llama4_text"])
def test_no_layer_reads_a_frozen_weights_values(monkeypatch, family):
    model = frozen(base(family).requires_grad_(False))
    assert all("stored in FP8" in each.reason for each in te.report(model) if each.converted)
    model.get_input_embeddings().requires_grad_()
    monkeypatch.setattr(FrozenWeight, "read", lambda weight: pytest.fail("a weight was dequantized"))
    for fuse in (True, False):
        assert results(te.convert(model, min_features=1, fuse=fuse))[1].any()


def test_dora_reads_the_true_values():
    model = frozen(adapted(base(), use_dora=True))
    thawed = te.convert(te.revert(copy.deepcopy(model)), BLOCK, min_features=1, fuse=False)
    assert_near(results(te.convert(model, min_features=1, fuse=False)), results(thawed))


def test_weights_that_are_only_partly_frozen_are_not_joined():
    model = base().requires_grad_(False)
    model.model.layers[0].self_attn.k_proj.requires_grad_()
    expected = results(model)
    te.quantize_frozen(convert(model, BLOCK))
    assert [each.partition(" with")[0].partition(";")[0] for each in reasons(model)[:2]] == [
        "fused: multi_linear",
        "fused: linear",
    ]
    assert_near(results(model), expected, 0.3)


@pytest.mark.parametrize("safe_merge", [False, True])
def test_merging_raises_and_works_after_revert(safe_merge):
    model = frozen(adapted(base()))
    before = results(model)
    with pytest.raises(RuntimeError, match=r"te\.revert"):
        model.merge_and_unload(safe_merge=safe_merge)
    assert_same_bits(results(model), before)
    expected = te.revert(model)(tokens()).logits
    assert_near([model.merge_and_unload(safe_merge=safe_merge)(tokens()).logits], [expected])


def test_adapters_are_saved_and_loaded_unrounded(tmp_path):
    model = frozen(adapted(base()))
    model.save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(frozen(base().requires_grad_(False)), tmp_path, is_trainable=True)
    assert_same_bits(*[list(peft.get_peft_model_state_dict(each).values()) for each in (model, loaded)])
    assert_same_bits(results(loaded), results(model))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_pickle])
def test_copies_and_generate(device, duplicate):
    model = frozen(adapted(base(device=device))).eval()
    twin = duplicate(model)
    assert is_stored(twin)
    assert_same_bits(results(twin), results(model))
    made = twin.generate(tokens(device), max_new_tokens=3, min_new_tokens=3, do_sample=False)
    assert torch.equal(made[:, 11], model(tokens(device)).logits[:, -1].argmax(-1))


def test_the_trainer_learns_and_resumes(tmp_path):
    pytest.importorskip("accelerate")
    rows = [{"input_ids": each, "labels": each} for each in tokens()]

    def train(resume):
        model = te.quantize_frozen(te.convert(adapted(base()), min_features=1, fuse_loss=True))
        options = {"max_steps": 6, "save_steps": 3, "logging_steps": 1, "learning_rate": 1e-2}
        arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, report_to=[], **options)
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
        trainer.train(resume_from_checkpoint=resume)
        return [each["loss"] for each in trainer.state.log_history if "loss" in each]

    losses = train(None)
    assert losses[-1] < losses[0] - 0.05
    assert train(str(tmp_path / "checkpoint-3")) == pytest.approx(losses, rel=1e-3)


@pytest.mark.heavy
@pytest.mark.parametrize(("family", "dropout"), [("llama", 0.0), ("llama", 0.2), ("gpt2", 0.0)])
def test_compiled(device, family, dropout):
    model = frozen(adapted(base(family, device), lora_dropout=dropout)).train()
    model.get_base_model().loss_type = "ForCausalLM"  # Or transformers logs, which breaks the graph.
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    steps = [(torch.manual_seed(2), results(model, call))[1] for call in (compiled, model)]
    assert_near(*steps, 0.1)


def test_float32_adapters_of_a_float16_model_get_their_gradients(device):
    """B is as small as it is after the first steps."""
    exact = adapted(base(device=device).half())
    for name, parameter in exact.named_parameters():
        parameter.data *= 1e-4 if "lora_B" in name else 1
    model = convert(copy.deepcopy(exact))
    results(model), results(exact.double())
    for (name, actual), expected in zip(model.named_parameters(), exact.parameters(), strict=True):
        assert actual.grad is None or relative_error(actual.grad, expected.grad) < 0.02, name


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_a_new_adapter_changes_no_bit(device, family):
    model = frozen(adapted(base(family, device).bfloat16(), init_lora_weights=True))
    with model.disable_adapter():
        expected = model(tokens(device)).logits
    assert torch.equal(model(tokens(device)).logits, expected)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_a_merged_adapter_survives_converting_and_freezing_again(family):
    model = te.revert(frozen(adapted(base(family), lora_alpha=1e-3)))
    before = copy.deepcopy(model).unload().state_dict()
    merged = model.merge_and_unload()
    wanted = copy.deepcopy(merged.state_dict())
    exact = merged(tokens()).logits
    assert relative_error(te.convert(merged, min_features=1)(tokens()).logits, exact.double()) < 1e-5
    after = te.revert(frozen(merged)).state_dict()
    changes = [
        torch.cat([(state[key] - before[key]).flatten() for key in before]) for state in (after, wanted)
    ]
    assert 1e-4 < changes[1].norm() / torch.cat([each.flatten() for each in before.values()]).norm() < 0.01
    assert share_arrived(*changes) == pytest.approx(1, abs=0.15)
