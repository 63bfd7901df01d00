"""Transformers' blocks, fused. With FP8 switched off, each must match its original to rounding error."""

import copy
import inspect
import types

import pytest
import torch
from common import EXACT, RECIPES, relative_error, saved_tensors
from torch import nn

import transformer_engine_torch as te
from benchmarks.counts import autograd_nodes
from transformer_engine_torch._fuse import dynamo

transformers = pytest.importorskip("transformers", minversion="5")
from qa import check_models  # noqa: E402

DENSE = ["llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text", "phi3", "olmo2", "gpt2"]
FAMILIES = [*DENSE, "qwen3_moe", "mixtral", "gpt_oss"]
OTHERS = ["bloom", "cohere", "deepseek_v3", "gpt_neox", "opt"]


def tokens(device="cpu", shape=(2, 11)):
    return torch.randint(3, check_models.VOCABULARY, shape, device=device)


def pair(family, device="cpu", recipe=EXACT):
    original = check_models.small_model(family, tokens(device))
    return te.convert(copy.deepcopy(original), recipe, min_features=1), original


def assert_matches(model, original, device="cpu", tolerance=1e-4):
    ids = tokens(device)
    for actual, expected in zip(
        *(check_models.results(each, ids) for each in (model, original)), strict=True
    ):
        assert actual.dtype == expected.dtype
        assert relative_error(actual, expected.double()) < tolerance


def reasons(model):
    return {each.name: each.reason for each in te.report(model) if each.converted}


@pytest.mark.parametrize("family", ["qwen3_moe", *OTHERS])
def test_a_sample_of_all_model_types(device, family):
    assert check_models.check(family, device).error < check_models.TOLERANCE


@pytest.mark.parametrize("family", ["minicpm3", "moshi"])
def test_rotary_of_split_heads_or_after_a_change_of_grad_mode(device, family):
    model, original = pair(family, device)
    assert_matches(model, original, device)
    assert "rotary" in " ".join(reasons(model).values())


@pytest.mark.parametrize("family", FAMILIES)
def test_every_layer_is_fused_and_each_gradient_right(device, family):
    model, original = pair(family, device)
    assert_matches(model, original, device)
    assert all(reason.startswith("fused: ") or "experts" in name for name, reason in reasons(model).items())
    assert ("rotary" in " ".join(reasons(model).values())) == (family != "gpt2")
    largest = max(each.grad.norm() for each in original.parameters())
    for (name, actual), expected in zip(model.named_parameters(), original.parameters(), strict=True):
        assert (actual.grad - expected.grad).norm() < 1e-3 * expected.grad.norm() + 1e-6 * largest, name


@pytest.mark.parametrize("family", [name for name in DENSE if name != "gemma2"])  # It may attend eagerly.
@pytest.mark.parametrize("use_cache", [False, True])
def test_a_block_is_one_autograd_node(device, family, use_cache):
    states = pair(family, device)[0](
        tokens(device), output_hidden_states=True, use_cache=use_cache
    ).hidden_states
    assert autograd_nodes(states[2]) - autograd_nodes(states[1]) == 1


def test_padded_batches_of_new_lengths_are_not_captured_again(device, monkeypatch):
    model = pair("qwen3", device, None)[0].train()
    model.gradient_checkpointing_enable()

    def step(shape):
        ids = tokens(device, shape)
        mask = torch.ones_like(ids).tril(shape[1] // 2)
        with torch.autocast(device, torch.bfloat16):
            model(ids, attention_mask=mask, labels=ids, use_cache=False).loss.backward()

    step((3, 32))
    monkeypatch.setattr(dynamo, "trace_frame", lambda *arguments: pytest.fail("it was captured again"))
    for shape in (3, 48), (2, 21), (5, 64), (4, 9):
        step(shape)
    assert all(reason.startswith("fused: ") for reason in reasons(model).values())


@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
@pytest.mark.parametrize("family", ["qwen3", "gemma2", "phi3", "gpt2"])
def test_every_recipe_is_fused(device, family, recipe):
    model, original = pair(family, device, recipe)
    for _ in range(2):
        assert_matches(model, original, device, 0.3)
    assert all(reason.startswith("fused: ") and ";" not in reason for reason in reasons(model).values())


@pytest.mark.parametrize("family", ["qwen3", "gemma3_text", "olmo2", "gpt2", "gpt_oss"])
@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("autocasts", [False, True])
def test_dtypes_are_the_originals(device, family, weights, autocasts):
    models, ids = [each.to(weights) for each in pair(family, device)], tokens(device)
    with torch.autocast(device, torch.bfloat16, autocasts):
        states = [each(ids, output_hidden_states=True).hidden_states for each in models]
    for actual, expected in zip(*states, strict=True):
        assert actual.dtype == expected.dtype
        assert relative_error(actual, expected.double()) < 0.03


@pytest.mark.parametrize("autocasts", [False, True])
def test_vit(device, autocasts):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    original = transformers.ViTModel(transformers.ViTConfig(image_size=32, **sizes), False).to(device)
    model, images = (
        te.convert(copy.deepcopy(original), EXACT, min_features=1),
        torch.randn(3, 3, 32, 32).to(device),
    )
    outputs = []
    for each in model, original:
        with torch.autocast(device, torch.bfloat16, autocasts):
            y = each(images).last_hidden_state
        (y * torch.linspace(-1, 1, 64, device=device)).sum().backward()
        outputs.append([y, torch.cat([p.grad.flatten() for p in each.parameters()])])
    assert all(reason.startswith("fused: ") for reason in reasons(model).values())
    for actual, expected in zip(*outputs, strict=True):
        assert actual.dtype == expected.dtype
        assert relative_error(actual, expected.double()) < (0.03 if autocasts else 1e-3)


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gpt2"])
@pytest.mark.parametrize("checkpoints", [False, True])
def test_captured_outputs_are_right_and_unfuse_nothing(family, checkpoints):
    models, ids = pair(family), tokens()
    for each in models:
        each.set_attn_implementation("eager")
    nodes = autograd_nodes(models[0](ids, use_cache=False).logits)
    before, outputs = te.report(models[0]), []
    for each in models:
        if checkpoints:
            each.gradient_checkpointing_enable()
        output = each(ids, output_hidden_states=True, output_attentions=True, use_cache=False)
        output.logits.sum().backward()
        outputs.append([*output.hidden_states, *output.attentions])
    torch.testing.assert_close(*outputs, rtol=1e-4, atol=1e-4)
    assert te.report(models[0]) == before
    models[0].gradient_checkpointing_disable()
    assert autograd_nodes(models[0](ids, use_cache=False).logits) == nodes


@pytest.mark.parametrize("family", ["qwen3", "phi3", "gpt2"])
def test_masks_positions_and_the_cache(device, family):
    ids, outputs = tokens(device, (3, 9)), []
    mask = torch.ones_like(ids).triu(-1).flip(0)
    positions = torch.arange(9, device=device) * torch.arange(1, 4, device=device)[:, None]
    for each in pair(family, device):
        first = each(ids[:, :8], attention_mask=mask[:, :8], position_ids=positions[:, :8], use_cache=True)
        options = {"position_ids": positions[:, 8:], "past_key_values": first.past_key_values}
        outputs.append([first.logits[:, 2:], each(ids[:, 8:], attention_mask=mask, **options).logits])
    torch.testing.assert_close(*outputs, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gpt2"])
def test_decoding_is_fused_and_fills_the_cache_as_the_original_does(device, family):
    ids, caches = tokens(device, (2, 4)), []
    for model in (models := pair(family, device)):
        if family == "gemma3_text":
            model.config.sliding_window = 5
        output = model.eval().generate(
            ids, min_new_tokens=6, max_new_tokens=6, do_sample=False, return_dict_in_generate=True
        )
        cache = output.get("past_key_values") or output["cache"]
        caches.append([output.sequences, *[(layer.keys, layer.values) for layer in cache.layers]])
    torch.testing.assert_close(*caches, rtol=1e-3, atol=1e-3)
    assert all(
        reason.startswith("fused: ") and "since" not in reason for reason in reasons(models[0]).values()
    )


def test_a_static_cache_runs_as_written():
    ids, options = tokens(), {"max_new_tokens": 2, "cache_implementation": "static", "disable_compile": True}
    model, original = pair("llama")
    assert torch.equal(*[each.eval().generate(ids, do_sample=False, **options) for each in (model, original)])
    assert "StaticCache" in reasons(model)["model.layers.0.self_attn.o_proj"]


def test_router_logits_reach_the_auxiliary_loss_and_unfuse_nothing():
    ids, models = tokens(), pair("mixtral")
    outputs = [model(ids, labels=ids, output_router_logits=True, use_cache=False) for model in models]
    for output in outputs:
        output.aux_loss.backward()
    routers = [model.model.layers[1].mlp.gate.weight.grad for model in models]
    torch.testing.assert_close(
        (outputs[0].router_logits, routers[0]), (outputs[1].router_logits, routers[1]), rtol=1e-3, atol=1e-4
    )
    assert models[0].model.layers[-1].mlp.experts.down_proj.grad is None
    assert reasons(models[0])["model.layers.1.self_attn.o_proj"].startswith("fused: linear with residual")


def test_partial_rotation():
    rope = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5}
    config = check_models.small_model("phi3", tokens()).config
    config.rope_parameters = rope
    original = transformers.AutoModelForCausalLM.from_config(config)
    model = te.convert(copy.deepcopy(original), EXACT, min_features=1)
    assert_matches(model, original)
    assert autograd_nodes(model(tokens()).logits) == autograd_nodes(pair("phi3")[0](tokens()).logits)


@pytest.mark.parametrize("family", ["qwen3", "phi3"])
def test_a_hook_on_any_module_has_its_effect_and_is_reported(family):
    models = pair(family)
    assert_matches(*models)
    fused = reasons(models[0])

    def change(module, args, output):
        return (output[0].sin(), *output[1:]) if isinstance(output, tuple) else output.sin()

    for name, module in models[1].model.layers[1].named_modules():
        with (
            module.register_forward_hook(change),
            models[0].model.layers[1].get_submodule(name).register_forward_hook(change),
        ):
            assert_matches(*models)
            changed = {
                layer: reason for layer, reason in reasons(models[0]).items() if reason != fused[layer]
            }
        assert bool(changed) == bool(name)
        assert all(
            ".1." in layer and f"{name.rpartition('.')[2]} is hooked" in why for layer, why in changed.items()
        )


@pytest.mark.parametrize("name", ["apply_rotary_pos_emb", "rotate_half"])
def test_a_patched_function_is_followed(monkeypatch, name):
    model, original = pair("llama")
    assert_matches(model, original)
    patches = {"apply_rotary_pos_emb": lambda q, k, cos, sin: (q * 9, k), "rotate_half": lambda x: x * 9}
    monkeypatch.setattr(inspect.getmodule(original), name, patches[name])
    assert_matches(model, original)
    assert "rotary" not in next(iter(reasons(model).values()))


def test_changed_attributes_and_replaced_children_are_followed():
    model, original = pair("qwen3")
    assert_matches(model, original)
    for each in model, original:
        layer = each.model.layers[0]
        layer.input_layernorm.variance_epsilon, layer.self_attn.k_norm.variance_epsilon = 0.5, 0.25
        layer.self_attn.q_norm, layer.mlp.act_fn = nn.Identity(), nn.ReLU()
        layer.post_attention_layernorm = nn.LayerNorm(64)
    assert_matches(model, original)
    assert all(reason.startswith("fused: ") for reason in reasons(model).values())


def test_tables_that_need_a_gradient_get_one():
    model, original = pair("llama")
    factors = [torch.ones((), requires_grad=True) for _ in range(2)]
    for each, factor in zip((model, original), factors, strict=True):
        each.model.rotary_emb.register_forward_hook(
            lambda _, args, tables, f=factor: (tables[0] * f, tables[1])
        )
    assert_matches(model, original)
    torch.testing.assert_close(factors[0].grad, factors[1].grad, rtol=1e-3, atol=0)


def test_narrow_keys_and_values_join_the_query():
    model = te.convert(check_models.small_model("llama", tokens()), min_features=64)
    assert [each.name for each in te.report(model) if not each.converted] == ["lm_head"]


def test_a_large_block_saves_no_tensor_twice(device):
    """The two norms' inputs, q, k, v, attention's output, and the gate and up outputs."""
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "num_hidden_layers": 1}
    original = transformers.LlamaModel(transformers.LlamaConfig(vocab_size=8, **sizes)).to(device)
    model, ids = (
        te.convert(copy.deepcopy(original), min_features=1),
        torch.randint(8, (16, 64), device=device),
    )
    parameters = {each.data_ptr() for each in model.parameters()}
    with saved_tensors() as saved:
        y = model(ids, use_cache=False).last_hidden_state
    held = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in saved}
    final_norm = 1
    assert sum(held[each] for each in held.keys() - parameters) < (8.2 + final_norm) * y.nbytes
    for each in model, original:
        each(ids, use_cache=False).last_hidden_state[..., 0].sum().backward()
    ours, theirs = (each.layers[0].self_attn.o_proj.weight.grad for each in (model, original))
    assert relative_error(ours, theirs.double()) < 0.2


def test_a_kernel_from_the_hub_is_followed():
    """With the `kernels` package, the rotary function is a module whose `forward` a model may replace."""
    model, original = pair("llama")
    for each in (model, original):
        stand_ins = list(getattr(each.model.layers[1].self_attn, "_kernel_funcs", {}).values())
        if not stand_ins:
            pytest.skip("this transformers has no rotary function of a model's own")
        stand_ins[0].forward = types.MethodType(lambda self, q, k, cos, sin: (2 * q, k), stand_ins[0])
    assert_matches(model, original)
    said = reasons(model)
    assert "rotary" not in said["model.layers.1.self_attn.q_proj"]
    assert said["model.layers.0.self_attn.q_proj"].startswith("fused: multi_linear with norm, rotary;")
