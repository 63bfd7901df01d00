"""`convert(fuse_loss=True)`. With FP8 switched off, the loss and each gradient must match the original's."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from common import EXACT, RECIPES, relative_error, through_torch_save
from torch import nn
from torch.utils.checkpoint import checkpoint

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
    assert ("unfused:" not in head_reason(model) and ", but" not in head_reason(model)) == is_fused
    assert outputs[0].keys() == outputs[1].keys() - ({"logits"} if is_fused else set())
    if not is_fused:
        assert type(outputs[0].logits) is torch.Tensor
        torch.testing.assert_close(outputs[0].logits, outputs[1].logits, atol=1e-4, rtol=1e-3)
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
    def forward(self, input):  # Dynamo remembers a function's parameter names after its code is restored.
        return getattr(self, "factor", 1) * input @ self.weight.T

    model.lm_head.factor = 2
    patch.setattr(nn.Linear.forward, "__code__", forward.__code__)


def wrapped_head(model, patch):
    model.lm_head = nn.Sequential(model.lm_head, nn.Tanh())


def parametrized_head(model, patch):
    nn.utils.parametrize.register_parametrization(model.lm_head, "weight", nn.Tanh())


def learnt_scale(model, patch):
    model.logit_scale = nn.Parameter(torch.tensor(0.5))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (own_loss, "its own loss function"),
        (patched_helper, "its own loss function"),
        (hooked_head, "the head is hooked"),
        (reloaded_head, "the head is patched"),
        (wrapped_head, "the head is wrapped"),
        (parametrized_head, "parametrized"),
        (learnt_scale, "needs its logits (mul)"),
    ],
    ids=lambda each: getattr(each, "__name__", ""),
)
def test_a_later_change_unfuses_it_and_is_reported(change, cause, monkeypatch):
    model, original = pair("cohere")
    for each in (model, original):
        change(each, monkeypatch)
    assert_matches(model, original, batch(), is_fused=False)
    assert cause in head_reason(model)


@pytest.mark.filterwarnings("ignore:te.convert converted nothing")
def test_a_float64_model_computes_its_logits():
    original = pair()[1].double()
    model = fused(copy.deepcopy(original))
    assert head_reason(model).endswith("unfused: the head is torch.float64")
    assert_matches(model, original, batch(), is_fused=False)


def test_a_head_that_was_trimmed_by_hand():
    model, original = pair()
    for each in (model, original):
        each.lm_head.weight = nn.Parameter(each.lm_head.weight[:100].detach().clone())
        each.config.vocab_size = 100
    inputs = batch()
    assert_matches(model, original, inputs | {"labels": inputs["labels"].clamp(max=99)})
    model.config.vocab_size = 128
    with pytest.raises(RuntimeError, match="invalid for input of size"):  # As the plain model does.
        model(**inputs)


class OwnForCausalLM(transformers.LlamaForCausalLM):
    """`work` gives the loss and the logits."""

    def forward(self, input_ids, labels=None, use_cache=False):
        def score(logits):
            return self.loss_function(labels=labels, logits=logits, vocab_size=self.config.vocab_size)

        result = self.work(self, self.model(input_ids).last_hidden_state * 5, score)
        loss, logits = result if isinstance(result, tuple) else (score(result), result)
        return CausalLMOutputWithPast(loss=loss, logits=logits)


def own_pair(work, device="cpu"):
    original = OwnForCausalLM(pair()[1].config).to(device).train()
    original.work = work
    return fused(copy.deepcopy(original)), original


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, upstream):
        return upstream * 2


def bent(model, x, score):
    logits = 7 * model.lm_head(x).float().contiguous()
    logits /= 2
    return logits.tanh() * -3.0


def looked_at(model, x, score):
    logits = model.lm_head(x.to(model.lm_head.weight.dtype))
    assert isinstance(logits, torch.Tensor)
    assert (logits.shape, logits.size(-1), logits.dtype, logits.device) == (
        (2, 11, 128),
        128,
        x.dtype,
        x.device,
    )
    return logits


def input_overwritten(model, x, score):
    model.lm_head.requires_grad_(False)
    logits = model.lm_head(x)
    x.zero_()
    return logits


def penalized(model, x, score):
    logits = model.lm_head(x)
    return score(logits) + logits.logsumexp(-1).mean(), logits


def capped_twice(model, x, score):
    return torch.tanh(model.lm_head(x).tanh() * 2)


def written_through_an_alias(model, x, score):
    logits = model.lm_head(x)
    earlier, alias = logits * 2, logits.float()
    alias *= 3
    alias[..., 0] = -1
    return torch.stack([logits, earlier]).sum(0)


def read_without_gradients(model, x, score):
    logits = model.lm_head(x)
    with torch.no_grad():
        top = (logits * 2).amax()
    return score(logits) * top, logits


def given_to_a_function(model, x, score):
    logits = model.lm_head(x)
    logits *= 3
    return Doubled.apply(logits.tanh()) + Doubled.apply(logits)


def given_to_checkpoints(model, x, score):
    logits = model.lm_head(x)
    return sum(checkpoint(score, logits, use_reentrant=kind) for kind in (False, True)), logits


def head_in_checkpoints(model, x, score):
    return sum(checkpoint(model.lm_head, x, use_reentrant=kind) for kind in (False, True))


def scored_by_hand(model, x, score):
    logits = x @ model.lm_head.weight.T
    return logits.square().mean(), logits


FUSED_WORK = [bent, looked_at, input_overwritten]
OTHER_WORK = [penalized, capped_twice, written_through_an_alias, read_without_gradients, given_to_a_function]
OTHER_WORK += [given_to_checkpoints, head_in_checkpoints, scored_by_hand]


@pytest.mark.parametrize("work", FUSED_WORK + OTHER_WORK)
def test_a_forward_of_ones_own(device, work):
    assert_matches(*own_pair(work, device), batch(device), is_fused=work in FUSED_WORK)


@pytest.mark.parametrize("is_fused", [True, False])
def test_the_head_keeps_the_autocast_state_of_its_call(device, is_fused):
    def work(model, x, score):
        with torch.autocast(device, enabled=False):
            logits = model.lm_head(x.float() * 10)
        return logits if is_fused else logits + 1

    (model, original), inputs = own_pair(work, device), batch(device)
    te.revert(model.model)  # For the same hidden states.
    with torch.autocast(device, torch.bfloat16):
        output, expected = model(**inputs), original(**inputs)
    assert (output.logits is None) == is_fused
    assert relative_error(output.loss, expected.loss.double()) < 1e-6


def test_logits_that_the_model_keeps_are_those_of_the_call():
    def work(model, x, score):
        model.kept = model.lm_head(x)
        return model.kept

    (model, original), inputs = own_pair(work), batch()
    for each in (model, original):
        each(**inputs)
        each.lm_head.weight.data.zero_()
    torch.testing.assert_close(model.kept + 0, original.kept, atol=1e-4, rtol=1e-3)


class Delegating(transformers.LlamaForCausalLM):
    def forward(self, input_ids, labels=None, use_cache=False):
        output = super().forward(input_ids, labels=labels)
        output.loss = output.loss + output.logits.mean()
        return output


def test_a_subclass_and_a_patch_of_the_class(monkeypatch):
    original = Delegating(pair()[1].config).train()
    model = fused(copy.deepcopy(original))
    assert_matches(model, original, batch(), is_fused=False)
    assert head_reason(model).endswith("but the model's forward needs its logits (mean)")
    monkeypatch.setattr(Delegating, "forward", transformers.LlamaForCausalLM.forward)
    assert_matches(model, original, batch())


def test_the_report_tells_what_ran_and_copies_hold_no_record():
    model = pair()[0]
    model(batch()["input_ids"])
    assert "not known" in head_reason(model)
    model(**batch())
    for twin in (copy.deepcopy(model), through_torch_save(model)):
        assert "not known" in head_reason(twin)
    assert "; fused: the loss" in head_reason(model)


def test_another_thread_and_an_exception_leave_the_model_as_it_is():
    inside, may_go_on = threading.Event(), threading.Event()

    def work(model, x, score):
        if threading.current_thread() is not threading.main_thread():
            inside.set()
            may_go_on.wait(60)
            raise KeyError
        return model.lm_head(x)

    def look():
        return type(model.lm_head), model.loss_function

    model, original = own_pair(work)
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(model, **batch())
        try:
            assert inside.wait(60)
            assert look() == (nn.Linear, loss_utils.ForCausalLMLoss)
            assert_matches(model, original, batch())
        finally:
            may_go_on.set()
        assert isinstance(call.exception(), KeyError)
        assert pool.submit(look).result() == look() == (nn.Linear, loss_utils.ForCausalLMLoss)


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
@pytest.mark.parametrize(("family", "is_whole"), [("llama", True), ("gemma2", True), ("gemma2", False)])
def test_the_model_compiles(family, is_whole):
    model, original = pair(family)
    if not is_whole:
        model.model.norm.register_forward_hook(torch.compiler.disable(lambda *_: None))
    torch.compiler.reset()
    model.compile(fullgraph=is_whole, backend="aot_eager")
    assert_matches(model, original, batch())


@pytest.mark.heavy
@pytest.mark.parametrize("work", [bent, written_through_an_alias])
def test_a_forward_of_ones_own_is_compiled_with_its_logits(work):
    model, original = own_pair(work)
    model.config.num_hidden_layers = original.config.num_hidden_layers = 0  # They are slow to compile.
    te.revert(model.model)
    torch.compiler.reset()
    model.compile(fullgraph=True, backend="aot_eager")
    assert_matches(model, original, batch(), is_fused=False)
