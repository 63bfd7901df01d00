"""`convert(fuse_loss=True)`. With FP8 switched off, the loss and each gradient must match the original's."""

import copy

import pytest
import torch
from common import EXACT, RECIPES, relative_error, through_torch_save
from torch import nn

import transformer_engine_torch as te

transformers = pytest.importorskip("transformers", minversion="5")
from transformers.loss import loss_utils  # noqa: E402
from transformers.modeling_outputs import CausalLMOutputWithPast  # noqa: E402

from qa import check_models  # noqa: E402

FAMILIES = ["llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text", "phi3", "olmo2", "gpt2"]
FAMILIES += ["qwen3_moe", "mixtral", "gpt_oss", "cohere", "granite", "phi"]


def batch(device="cpu"):
    ids = torch.randint(3, check_models.VOCABULARY, (2, 11), device=device)
    labels = ids.clone()
    labels[0, :4] = -100
    return {"input_ids": ids, "labels": labels, "use_cache": False}


def fused(model, recipe=EXACT, **options):
    return te.convert(model, recipe, **({"min_features": 1, "fuse_loss": True} | options))


def pair(family="llama", device="cpu", recipe=EXACT):
    original = check_models.small_model(family, batch(device)["input_ids"]).train()
    return fused(copy.deepcopy(original), recipe), original


def head_reason(model):
    return next(each.reason for each in te.report(model) if "lm_head" in each.name)


def assert_matches(model, original, inputs, is_fused=True, tolerance=1e-4):
    outputs, gradients = [], []
    for each in (model, original):
        each.zero_grad()
        outputs.append(each(**inputs))
        outputs[-1].loss.backward()
        gradients.append(torch.cat([p.grad.flatten() for p in each.parameters() if p.grad is not None]))
    assert (outputs[0].logits is None) == is_fused
    assert ("unfused:" not in head_reason(model)) == is_fused
    assert "fused: " in head_reason(model)
    assert relative_error(outputs[0].loss, outputs[1].loss.double()) < tolerance / 10
    assert relative_error(gradients[0], gradients[1].double()) < tolerance


@pytest.mark.parametrize("family", FAMILIES)
def test_the_loss_keeps_its_meaning(device, family):
    model, original = pair(family, device)
    for each in (model, original):
        each.get_output_embeddings().weight.data *= 10
        each.config.final_logit_softcapping, each.config.logits_scaling = 2.0, 3.0
    routed = {"output_router_logits": True} if hasattr(model, "router_aux_loss_coef") else {}
    assert_matches(model, original, batch(device) | routed)
    assert not next(each for each in te.report(model) if each.name == "lm_head").converted


@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
def test_every_recipe(device, recipe):
    model, original = pair("gpt2", device, recipe)
    assert_matches(model, original, batch(device), tolerance=0.2)
    named = te.Float8CurrentScaling() if isinstance(recipe, te.DelayedScaling) else recipe
    assert head_reason(model).endswith(type(named).__name__)


@pytest.mark.parametrize(
    "extra",
    [
        {"num_items_in_batch": 7},
        {"num_items_in_batch": torch.tensor(50)},
        {"shift_labels": torch.arange(22).view(2, 11)},
        {"ignore_index": 5, "labels": torch.arange(22).view(2, 11)},
        {"logits_to_keep": 3, "labels": torch.arange(6).view(2, 3)},
    ],
    ids=lambda extra: next(iter(extra)),
)
def test_the_arguments_of_the_loss(extra):
    assert_matches(*pair(), batch() | extra)


def test_every_other_call_is_as_before():
    model, original = pair()
    inputs = batch()
    ids = inputs["input_ids"]
    assert model(ids, None, None, None, None, inputs["labels"]).logits is None
    torch.testing.assert_close(model(ids).logits, original(ids).logits)
    torch.testing.assert_close(model(**inputs, return_dict=False)[0], original(**inputs).loss)
    torch.testing.assert_close(model.eval()(**inputs).logits, original.eval()(**inputs).logits)
    assert torch.equal(*(each.generate(ids, max_new_tokens=3, do_sample=False) for each in (model, original)))


def halved_loss(*args, **kwargs):
    return loss_utils.ForCausalLMLoss(*args, **kwargs) / 2


def own_loss(model, patch):
    model.loss_function = halved_loss


def patched_helper(model, patch):
    patch.setattr(loss_utils, "fixed_cross_entropy", lambda source, *args, **kwargs: source.square().mean())


def hooked_head(model, patch):
    model.lm_head.register_forward_hook(lambda module, args, output: output * 2)


def reloaded_head(model, patch):
    def forward(self, x):
        return getattr(self, "factor", 1) * x @ self.weight.T

    model.lm_head.factor = 2
    patch.setattr(nn.Linear.forward, "__code__", forward.__code__)


def wrapped_head(model, patch):
    model.lm_head = nn.Sequential(model.lm_head, nn.Tanh())


def parametrized_head(model, patch):
    nn.utils.parametrize.register_parametrization(model.lm_head, "weight", nn.Tanh())


def learnt_scale(model, patch):
    model.logit_scale = nn.Parameter(torch.tensor(0.5))


def patched_class(model, patch):
    before = transformers.CohereForCausalLM.forward
    patch.setattr(transformers.CohereForCausalLM, "forward", lambda *args, **kwargs: before(*args, **kwargs))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (own_loss, "its own loss function"),
        (patched_helper, "its own loss function"),
        (hooked_head, "the head is hooked"),
        (reloaded_head, "the head is patched"),
        (wrapped_head, "the head is wrapped"),
        (parametrized_head, "parametrized"),
        (learnt_scale, "logit_scale is not a plain factor"),
        (patched_class, "forward is patched"),
    ],
    ids=lambda each: getattr(each, "__name__", ""),
)
def test_a_later_change_unfuses_it_and_is_reported(change, cause, monkeypatch):
    model, original = pair("cohere")
    for each in (model, original):
        change(each, monkeypatch)
    assert_matches(model, original, batch(), is_fused=False)
    assert cause in head_reason(model)


class WithPenalty(transformers.LlamaForCausalLM):
    def forward(self, input_ids, labels=None, use_cache=False):
        logits = self.lm_head(self.model(input_ids).last_hidden_state)
        loss = self.loss_function(logits, labels, self.config.vocab_size) + logits.logsumexp(-1).mean()
        return CausalLMOutputWithPast(loss=loss, logits=logits)


class Reloaded(transformers.LlamaForCausalLM):
    def forward(self, input_ids, labels=None, use_cache=False):
        logits = self.lm_head(self.model(input_ids).last_hidden_state)
        loss = self.loss_function(logits, labels, self.config.vocab_size)
        return CausalLMOutputWithPast(loss=loss, logits=logits)


def test_a_forward_that_a_notebook_reloads_is_followed(monkeypatch):
    original = Reloaded(pair()[1].config).train()
    model = fused(copy.deepcopy(original))
    assert_matches(model, original, batch())
    monkeypatch.setattr(Reloaded.forward, "__code__", WithPenalty.forward.__code__)
    assert_matches(model, original, batch(), is_fused=False)
    assert "forward is patched" in head_reason(model)


class Delegating(transformers.LlamaForCausalLM):
    def forward(self, input_ids, labels=None, use_cache=False):
        output = super().forward(input_ids, labels=labels)
        output.loss = output.loss + output.logits.mean()
        return output


class CappedTwice(transformers.LlamaForCausalLM):
    def forward(self, input_ids, labels=None, use_cache=False):
        logits = torch.tanh(self.lm_head(self.model(input_ids).last_hidden_state).tanh() * 2)
        loss = self.loss_function(logits, labels, self.config.vocab_size)
        return CausalLMOutputWithPast(loss=loss, logits=logits)


class Bent(transformers.LlamaForCausalLM):
    def forward(self, input_ids, labels=None, use_cache=False):
        scores = 7 * self.lm_head(self.model(input_ids).last_hidden_state).float()
        scores /= 2
        scores = scores.tanh() * self.config.factor
        loss = self.loss_function(labels=labels, logits=scores, vocab_size=self.config.vocab_size)
        return CausalLMOutputWithPast(loss=loss, logits=scores)


@pytest.mark.parametrize("cls", [WithPenalty, Delegating, CappedTwice, Bent])
def test_a_forward_of_ones_own(cls):
    config = pair()[1].config
    config.factor = -3.0
    original = cls(config).train()
    assert_matches(fused(copy.deepcopy(original)), original, batch(), is_fused=cls is Bent)


def test_a_head_that_was_converted_keeps_its_fp8_logits():
    original = te.convert(pair()[1], filter_fn=lambda module, name: name == "lm_head")
    model = fused(copy.deepcopy(original), None, filter_fn=lambda module, name: name == "lm_head")
    inputs = batch()
    assert_matches(model, original, inputs, tolerance=0.1)
    torch.testing.assert_close(model(**inputs).loss, original(**inputs).loss)


def test_switching_on_and_off():
    model, original = pair()
    assert te.convert(model, te.Float8BlockScaling(), min_features=1)(**batch()).logits is None
    assert "Float8BlockScaling" in head_reason(model)
    for undone in (fused(copy.deepcopy(model), fuse_loss=False), te.revert(model)):
        assert type(undone) is type(original)
        assert vars(undone).keys() == vars(original).keys()
        assert undone(**batch()).logits is not None
        assert "fused" not in head_reason(undone)


def test_it_needs_a_causal_model_and_changes_nothing_without_one():
    for model in (nn.Sequential(nn.Linear(8, 8)), pair()[1].model):
        with pytest.raises(ValueError, match=r"fuse_loss is True.*no Hugging Face causal language model"):
            fused(model)
        assert not any(each.converted for each in te.report(model))
    with pytest.raises(TypeError, match="fuse_loss is 1"):
        fused(model, fuse_loss=1)


def test_pickles_copies_and_checkpoints(tmp_path):
    model, original = pair("gemma2")
    for twin in (copy.deepcopy(model), through_torch_save(model)):
        assert_matches(twin, original, batch())
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert type(loaded) is type(original)
    assert loaded.config.architectures == ["Gemma2ForCausalLM"]
    assert_matches(model, loaded.train(), batch())


@pytest.mark.parametrize("converts_first", [True, False])
@pytest.mark.parametrize("adapts_head", [False, True])
def test_peft(converts_first, adapts_head):
    peft = pytest.importorskip("peft")
    model, original = pair()
    targets = ["q_proj", *["lm_head"] * adapts_head]

    def adapted(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=targets, init_lora_weights=False)
        return peft.get_peft_model(model, config)

    model = (
        adapted(model)
        if converts_first
        else fused(adapted(te.revert(model)), filter_fn=lambda _, name: "mlp" in name)
    )
    assert_matches(model, adapted(original), batch(), is_fused=not adapts_head)


@pytest.mark.heavy
@pytest.mark.parametrize("autocast", [False, True])
def test_trainer_accumulates_and_evaluates(tmp_path, autocast):
    pytest.importorskip("accelerate")
    ids = torch.randint(3, check_models.VOCABULARY, (16, 12))
    data = [
        {"input_ids": row, "labels": row.where(torch.arange(12) >= i % 9, -100)} for i, row in enumerate(ids)
    ]
    logs = []
    for model in pair():
        arguments = transformers.TrainingArguments(
            tmp_path,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=4,
            max_steps=2,
            logging_steps=1,
            learning_rate=0.1,
            optim="sgd",
            use_cpu=True,
            bf16=autocast,
            report_to=[],
            save_strategy="no",
        )
        trainer = transformers.Trainer(
            model,
            arguments,
            train_dataset=data,
            eval_dataset=data,
            compute_metrics=lambda result: {"logits": float(abs(result.predictions).mean())},
        )
        trainer.train()
        metrics, steps = trainer.evaluate(), trainer.state.log_history[:2]
        logs.append(
            [
                metrics["eval_loss"],
                metrics["eval_logits"],
                *(each[key] for each in steps for key in ("loss", "grad_norm")),
            ]
        )
        assert ("; fused: the loss" in head_reason(model)) == (len(logs) == 1)
    assert logs[0] == pytest.approx(logs[1], rel=0.02 if autocast else 1e-4)


@pytest.mark.heavy
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_the_whole_model_compiles(family):
    model, original = pair(family)
    torch.compiler.reset()
    model.compile(fullgraph=True, backend="aot_eager")
    assert_matches(model, original, batch())
