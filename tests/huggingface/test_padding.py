"""A converted model skips padding and attends within packed sequences, with the padded model's results."""

import copy
import importlib.util
import itertools
import random
import warnings

import pytest
import torch
from batches import (
    FAMILIES,
    LENGTH,
    MASKS,
    DenseMasks,
    assert_same_step,
    ids_like,
    mask_of,
    note,
    packed,
    padded,
    pair,
    trained,
)
from common import EXACT, nodes_behind, through_pickle
from tiny_models import SIZES, TOKENS, build, convert, transformers

import transformer_engine_torch as te
from transformer_engine_torch._fuse import capture
from transformer_engine_torch._ops import attention as cudnn
from transformer_engine_torch._ops import loss as loss_ops

# The oldest transformers records results by replacing the forward of each block, which then stays padded.
RECORDS_BY_HOOKS = importlib.util.find_spec("transformers.utils.output_capturing") is not None
REPLACED = "has its forward replaced"


def assert_skipped(model, mask):
    assert note(model).startswith(f"skipped: {int(mask.sum())} of {mask.numel()} positions ran")


def assert_shown_equal_and_hidden_zero(actual, expected, mask):
    torch.testing.assert_close(actual[mask == 1], expected[mask == 1], rtol=1e-3, atol=1e-4)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert not actual[mask == 0].any()


@pytest.mark.parametrize("family", FAMILIES)
def test_every_layout_gives_the_padded_models_step(family, device):
    model, plain = pair(family, device)
    for rows in MASKS:
        batch = padded(rows, device)
        assert_same_step(model, plain, batch)
        if rows == "holes" and "sliding_window" in FAMILIES[family]:
            assert note(model) == "not skipped: the batch has holes under a sliding window"
        else:
            assert_skipped(model, batch["attention_mask"])
    assert f"padding: {note(model)}" in str(te.report(model))


@pytest.mark.parametrize("family", FAMILIES)
def test_packed_rows_attend_apart_with_no_mask(family, device):
    model, plain = pair(family, device)
    assert_same_step(model, plain, packed(device))
    assert "6 sequences attended" in note(model)
    counts = []
    for each in model, plain:
        with DenseMasks() as masks:
            trained(each, packed(device))
        counts.append(masks.count > 0)
    assert counts == [False, True]


def test_reading_a_batch_leaves_its_tensors_resizable():
    model, batch = pair("llama", "cpu")[0], padded("right", "cpu")
    trained(model, batch)
    assert_skipped(model, batch["attention_mask"])
    assert all(batch[name].untyped_storage().resizable() for name in ("attention_mask", "labels"))


@pytest.mark.parametrize("extra", ["use_cache", "attention_mask"])
def test_packed_rows_are_not_separated_where_transformers_does_not(extra):
    model, plain = pair()
    batch = packed(**{extra: True if extra == "use_cache" else torch.ones(3, LENGTH, dtype=torch.int64)})
    output, _ = assert_same_step(model, plain, batch)
    assert note(model) == "none in the last batch"
    assert output.loss != model(**packed()).loss


def test_a_flattening_collators_batch():
    model, plain = pair()
    collator = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    batch = collator([{"input_ids": list(range(3, 3 + length))} for length in (5, 1, 7)])
    assert_same_step(model, plain, {**batch, "use_cache": False})
    assert "3 sequences attended" in note(model)


@pytest.mark.parametrize("make_batch", [padded, packed])
def test_a_block_is_one_node_and_new_lengths_need_no_capture(make_batch, device, monkeypatch):
    torch.compiler.reset()
    (model, plain), captured, trace = pair("qwen3", device), [], capture._trace
    monkeypatch.setattr(capture, "_trace", lambda *args: captured.append(type(args[3])) or trace(*args))
    nodes = nodes_behind(model(**make_batch(device=device)).loss)
    assert captured.count(type(model.model.layers[0])) == 1  # Though only one block has a window.
    assert nodes.count("FusedLayersBackward") == 3  # The last is the final norm.
    monkeypatch.setattr(capture, "_trace", None)
    rng = random.Random(0)
    for _ in range(8):
        length = rng.randint(6, 40)
        lengths = [rng.randint(2, length - 1) for _ in range(rng.randint(2, 4))]
        batch = padded([("1" * shown).ljust(length, "0") for shown in lengths], device)
        if make_batch is packed:
            del batch["attention_mask"]
            batch["position_ids"] = torch.stack([torch.arange(length, device=device) % n for n in lengths])
        assert_same_step(model, plain, batch)
        assert "sequences attended" in note(model)


@pytest.mark.parametrize("family", ["llama", "mistral", "gpt2"])
@pytest.mark.parametrize("make_batch", [padded, packed])
def test_sixteen_bit_heads(family, make_batch, device):
    model, plain = pair(family, device)
    with torch.autocast(device, torch.bfloat16):
        assert_same_step(model, plain, make_batch(device=device), tolerance=0.03)
        assert ("variable-length kernel" in note(model)) == (device == "cuda")


@pytest.mark.cuda
@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("make_batch", [padded, packed])
def test_heads_that_cudnn_takes(make_batch, reentrant, monkeypatch):
    monkeypatch.setattr(cudnn, "SHORT", 0)
    model, plain = pair("llama", "cuda", head_dim=64)
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with torch.autocast("cuda", torch.bfloat16):
        assert_same_step(model, plain, make_batch(device="cuda"), tolerance=0.03)
    assert ("in cuDNN's" in note(model)) == cudnn.supports(torch.device("cuda"), torch.bfloat16, 64)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("make_batch", [padded, packed])
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_under_checkpointing(family, make_batch, reentrant, device):
    model, plain = pair(family, device, num_hidden_layers=3)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_step(model, plain, make_batch(device=device))
    assert "sequences attended" in note(model)


def test_attention_dropout_repeats_under_checkpointing(device):
    model, _ = pair(device=device, attention_dropout=0.5)
    steps = []
    for seed in 1, 0, 0:
        if len(steps) == 2:
            model.gradient_checkpointing_enable()
        torch.manual_seed(seed)
        with torch.autocast(device, torch.bfloat16):
            steps.append(trained(model, padded(device=device))[1])
        assert note(model).startswith("skipped")
    assert (steps[2] - steps[1]).norm() < 0.02 * steps[1].norm() < (steps[0] - steps[1]).norm()


@pytest.mark.parametrize("is_frozen", [False, True])
def test_lora(is_frozen, device):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
    plain = peft.get_peft_model(build("llama", device), config).train()
    model = convert(copy.deepcopy(plain), None if is_frozen else EXACT, fuse_loss=True)
    if is_frozen:
        te.quantize_frozen(model)
    batch = padded("left", device)
    assert_same_step(model, plain, batch, tolerance=0.2 if is_frozen else 1e-4)
    assert_skipped(model, batch["attention_mask"])


def test_hidden_tokens_reach_no_scale(device):
    model, batch = convert(build("llama", device), fuse_loss=True), padded("holes", device)
    other = batch | {"input_ids": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, 50)}
    model.model.embed_tokens.weight.data[50] = float("nan")
    (output, gradients), (other_output, other_gradients) = trained(model, batch), trained(model, other)
    assert torch.equal(output.loss, other_output.loss)
    torch.testing.assert_close(gradients, other_gradients)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_a_routers_loss_and_the_recorded_results(family, device):
    model, plain = pair(family, device, router_aux_loss_coef=1.0)
    batch = padded("left", device, output_router_logits=True, output_hidden_states=True)
    (output, expected), mask = assert_same_step(model, plain, batch), batch["attention_mask"]
    torch.testing.assert_close(output.aux_loss, expected.aux_loss)
    if not RECORDS_BY_HOOKS:
        assert REPLACED in note(model)
        return
    assert_skipped(model, mask)
    for actual, wanted in zip(output.hidden_states, expected.hidden_states, strict=True):
        assert_shown_equal_and_hidden_zero(actual, wanted, mask)
    for actual, wanted in zip(output.router_logits, expected.router_logits, strict=True):
        assert_shown_equal_and_hidden_zero(actual, wanted, mask.flatten())


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_the_models_own_cache_keeps_its_padded_shape(family):
    (model, plain), batch = pair(family), padded("left", use_cache=True)
    output, expected = assert_same_step(model, plain, batch)
    assert_skipped(model, batch["attention_mask"])
    assert output.past_key_values.get_seq_length() == LENGTH
    for layer, wanted in zip(output.past_key_values.layers, expected.past_key_values.layers, strict=True):
        mask = batch["attention_mask"][:, -wanted.keys.shape[2] :]
        for actual, heads in (layer.keys, wanted.keys), (layer.values, wanted.values):
            assert_shown_equal_and_hidden_zero(actual.transpose(1, 2), heads.transpose(1, 2), mask)


@pytest.mark.parametrize("family", ["llama", "gpt2", "phi"])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_unpad_true_skips_in_any_call(family, mode):
    model, plain = pair(family, options={"unpad": True, "fuse_loss": family == "gpt2"})
    with mode():
        batch = padded("holes", labels=None)
        logits, expected = model.eval()(**batch).logits, plain.eval()(**batch).logits
        as_tuple = model(**batch, return_dict=False)
    assert_skipped(model, batch["attention_mask"])
    assert_shown_equal_and_hidden_zero(logits, expected, batch["attention_mask"])
    assert torch.equal(as_tuple[0], logits)


def test_generation_is_as_before_under_unpad_true():
    (model, plain), batch = pair(options={"unpad": True}), padded("left")
    texts = [
        each.eval().generate(batch["input_ids"], attention_mask=batch["attention_mask"], max_new_tokens=3)
        for each in (model, plain)
    ]
    assert torch.equal(*texts)


@pytest.mark.parametrize("family", ["bert", "roberta", "modernbert"])
def test_an_encoder(family, device):
    if family == "modernbert" and transformers.__version__.startswith("5.0."):
        pytest.skip("it builds its own masks")
    sizes = {name: size for name, size in SIZES.items() if name not in ("num_key_value_heads", "head_dim")}
    config = transformers.AutoConfig.for_model(family, **TOKENS | sizes, local_attention=6)
    plain = transformers.AutoModelForMaskedLM.from_config(config).to(device).eval()
    model, mask = convert(copy.deepcopy(plain), EXACT, unpad=True), mask_of("left", device)
    ids = ids_like(mask) * mask
    batch = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}
    output, expected = assert_same_step(model, plain, batch)
    assert_skipped(model, mask)
    assert_shown_equal_and_hidden_zero(output.logits, expected.logits, mask)
    assert_same_step(model, plain, batch | {"labels": ids})
    assert note(model) == "not skipped: a hidden position is scored"


def test_a_vision_language_model():
    vision = {"model_type": "clip_vision_model", "hidden_size": 32, "intermediate_size": 32, "image_size": 8}
    vision |= {"patch_size": 4, "num_hidden_layers": 2, "num_attention_heads": 2}
    text = {"model_type": "llama", **TOKENS, **SIZES}
    config = transformers.LlavaConfig(vision_config=vision, text_config=text, image_token_index=90)
    plain = transformers.LlavaForConditionalGeneration(config)
    model, batch = convert(copy.deepcopy(plain), EXACT, fuse_loss=True), padded("right")
    batch["input_ids"][:, 1:5] = 90
    assert_same_step(model, plain, batch | {"pixel_values": torch.randn(3, 3, 8, 8)})
    assert_skipped(model, batch["attention_mask"])


def scoring_a_hidden_position():
    batch = padded("left")
    return batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


@pytest.mark.parametrize(
    ("options", "make_batch", "reason"),
    [
        ({"unpad": False}, padded, "unpad=False"),
        ({"fuse_loss": False}, padded, "unpad is not True"),
        ({}, scoring_a_hidden_position, "a hidden position is scored"),
        ({"unpad": True}, scoring_a_hidden_position, "a hidden position is scored"),
        ({"unpad": True, "fuse_loss": False}, scoring_a_hidden_position, "a hidden position is scored"),
        ({"skip": "model.layers.1"}, padded, "a LlamaDecoderLayer is not fused"),
        ({"fuse": False}, padded, "no model inside has fused blocks"),
        ({}, lambda: padded(output_attentions=True), "it is asked for output_attentions"),
        ({}, lambda: padded(past_key_values=transformers.DynamicCache()), "key-value cache"),
    ],
)
def test_what_stays_padded_says_why(options, make_batch, reason):
    model, plain = pair(options=options)
    (output, gradients), (expected, wanted) = (
        trained(each, make_batch() | {"output_hidden_states": True}) for each in (model, plain)
    )
    torch.testing.assert_close(gradients, wanted, rtol=1e-3, atol=1e-5)
    torch.testing.assert_close(output.hidden_states, expected.hidden_states, rtol=1e-3, atol=1e-4)
    assert note(model).startswith("not skipped: ")
    assert reason in note(model) or (not RECORDS_BY_HOOKS and REPLACED in note(model))


def test_evaluation_stays_padded_by_default():
    model, plain = pair()
    torch.testing.assert_close(model.eval()(**padded()).logits, plain.eval()(**padded()).logits)


def test_nothing_shown():
    (model, plain), batch = pair(), padded(["0000", "0000"])
    assert model(**batch).loss.isnan() == plain(**batch).loss.isnan()
    assert model(**batch, num_items_in_batch=3).loss == 0
    assert "fewer than two tokens" in note(model)


@pytest.mark.parametrize("name", ["attention_mask", "labels"])
@pytest.mark.parametrize("cut", [lambda x: x[:2], lambda x: x.repeat(1, 2), lambda x: x[:, 1:]])
def test_a_wrong_shape_does_what_it_does_in_the_plain_model(name, cut):
    (model, plain), batch = pair(), padded()
    batch[name], outcomes = cut(batch[name]), []
    for each in model, plain:
        try:
            outcomes.append(round(float(each(**batch).loss), 4))
        except (ValueError, RuntimeError, IndexError) as error:
            outcomes.append((type(error), str(error)))
    assert outcomes[0] == outcomes[1]
    model(**padded())
    assert note(model).startswith("skipped")


def test_bad_options():
    with pytest.raises(TypeError, match="unpad is 1"):
        convert(build("llama"), unpad=1)
    model = torch.nn.Sequential(torch.nn.Linear(32, 32))
    with pytest.raises(ValueError, match="holds no Hugging Face model"):
        convert(model, unpad=True)
    assert type(model[0]) is torch.nn.Linear


@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_pickle])
def test_a_copy_keeps_the_option_and_revert_removes_it(duplicate):
    model, plain = pair(options={"unpad": True, "fuse_loss": False})
    model(**padded())
    model = duplicate(model)
    assert not model(**padded()).logits[1, -1].any()
    te.revert(model)
    for module, original in zip(model.modules(), plain.modules(), strict=True):
        assert (type(module), [name for name in vars(module) if name.startswith("_te")]) == (
            type(original),
            [],
        )


def test_transformers_and_the_config_are_left_as_they_were():
    model, _ = pair()
    interface, config = transformers.masking_utils.ALL_MASK_ATTENTION_FUNCTIONS, model.config.to_dict()
    before = dict(interface)
    model(**padded())
    with pytest.raises(IndexError):
        model(**padded(input_ids=torch.full((3, LENGTH), 10**6)))
    assert (dict(interface), model.config.to_dict()) == (before, config)


@pytest.mark.parametrize("labels", ["labels", "shift_labels"])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_the_loss_multiplies_only_scored_tokens(labels, attention, device, monkeypatch):
    model, plain = pair(device=device, attn_implementation=attention)
    batch, counts, forward = padded(device=device), [], loss_ops.loss_forward
    batch["labels"][:, :3] = -100
    batch[labels] = batch["labels"] if labels == "labels" else batch["labels"].roll(-1, 1)
    monkeypatch.setattr(loss_ops, "loss_forward", lambda x, *rest: counts.append(len(x)) or forward(x, *rest))
    assert_same_step(model, plain, batch)
    assert counts == [int((batch["labels"] != -100).sum())]


@pytest.mark.cuda
@pytest.mark.parametrize("family", ["llama", "qwen3", "qwen3_moe"])
def test_a_forward_waits_for_the_gpu_once(family, recwarn):
    model, _ = pair(family, "cuda", {"unpad": None})
    batches = [
        padded("left", "cuda"),
        packed("cuda"),
        padded(["1" * 9] * 2, "cuda"),
        scoring_a_hidden_position(),
    ]
    warnings.simplefilter("always")  # Or a line that has warned would not again.
    for batch, mode in itertools.product(batches, ["default", "warn"]):
        on_gpu = {name: x.cuda() if torch.is_tensor(x) else x for name, x in batch.items()}
        recwarn.clear()
        try:
            torch.cuda.set_sync_debug_mode(mode)
            with torch.autocast("cuda", torch.bfloat16):
                loss = model(**on_gpu).loss
            loss.backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert sum("called a synchronizing" in str(warning.message) for warning in recwarn) == (
            mode == "warn"
        )


@pytest.mark.cuda
@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_a_step_in_a_cuda_graph_builds_no_mask(family):
    model, plain = (each.bfloat16() for each in pair(family, "cuda"))
    ids = ids_like(mask_of("right", "cuda"))
    batch, stream, graph = (
        {"input_ids": ids, "labels": ids, "use_cache": False},
        torch.cuda.Stream(),
        torch.cuda.CUDAGraph(),
    )
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        trained(model, batch)
    with torch.cuda.graph(graph, stream=stream), DenseMasks() as masks:
        output, gradients = trained(model, batch)
    ids.copy_(ids.flip(1))
    graph.replay()
    expected, wanted = trained(plain, batch)
    assert masks.count == 0
    assert abs(output.loss - expected.loss) < 0.02
    assert (gradients - wanted).float().norm() < 0.05 * wanted.float().norm()
