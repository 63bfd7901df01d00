"""Converted transformers models, all tiny and built from configs."""

import copy
import pickle
import pickletools
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import transformer_engine_torch as te

transformers = pytest.importorskip("transformers", minversion="5")
moe = pytest.importorskip("transformers.integrations.moe")

VOCABULARY, WIDTH, EXPERTS = 96, 64, 4
TOKENS = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": None, "pad_token_id": 0}
SIZES = {
    "hidden_size": WIDTH,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
}
CONFIGS = {
    "llama": SIZES,
    "gpt2": {
        "n_embd": WIDTH,
        "n_layer": 2,
        "n_head": 4,
        "resid_pdrop": 0.0,
        "embd_pdrop": 0.0,
        "attn_pdrop": 0.0,
    },
    "qwen3_moe": {**SIZES, "num_experts": EXPERTS, "num_experts_per_tok": 2, "moe_intermediate_size": 48},
    "mixtral": {**SIZES, "num_local_experts": EXPERTS, "num_experts_per_tok": 2},
    "gpt_oss": {**SIZES, "num_local_experts": EXPERTS, "num_experts_per_tok": 2},
}
OTHER_CONFIGS = {
    "falcon": {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 4, "bias": True},
    "llama4_text": {
        **SIZES,
        "intermediate_size_mlp": 96,
        "num_local_experts": EXPERTS,
        "num_experts_per_tok": EXPERTS,
    },
}
ROOT = Path(__file__).parents[3]
every_family = pytest.mark.parametrize("family", CONFIGS)


def build(family, device="cpu", **changes):
    config = transformers.AutoConfig.for_model(
        family, **{**TOKENS, **(CONFIGS | OTHER_CONFIGS)[family], **changes}
    )
    return transformers.AutoModelForCausalLM.from_config(config).to(device)


def build_steady(family, device="cpu", **changes):
    """Each token takes every expert, so noise cannot change its route."""
    routes = {"num_experts_per_tok": EXPERTS} if "num_experts_per_tok" in CONFIGS[family] else {}
    return build(family, device, **routes, **changes)


def convert(model, recipe=None, **options):
    return te.convert(model, recipe, min_features=32, **options)


def tokens(device="cpu", length=24, batch=2):
    return torch.randint(2, VOCABULARY, (batch, length)).to(device)


def step(model, ids, call=None):
    """The loss, and every gradient in one vector."""
    model.zero_grad()
    loss = (model if call is None else call)(input_ids=ids, labels=ids, use_cache=False).loss
    loss.backward()
    return loss.detach(), torch.cat(
        [each.grad.flatten() for each in model.parameters() if each.requires_grad]
    )


def error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def assert_tracks(actual, expected):
    assert error(actual[0], expected[0]) < 0.01
    assert error(actual[1], expected[1]) < 0.25


def last_reason(model):
    return [layer.reason for layer in te.report(model) if layer.converted][-1]


@every_family
def test_loss_and_gradients_track_and_revert_is_exact(device, family):
    model, ids = build_steady(family, device), tokens(device)
    config, keys, logits = model.config.to_dict(), list(model.state_dict()), model(ids).logits
    classes, expected = [type(each) for each in model.modules()], step(model, ids)
    gradients = [each.grad for each in model.parameters()]
    assert_tracks(step(convert(model), ids), expected)
    for (name, parameter), gradient in zip(model.named_parameters(), gradients, strict=True):
        assert parameter.dim() == 1 or error(parameter.grad, gradient) < 0.5, name
    assert not torch.equal(model(ids).logits, logits)
    assert (model.config.to_dict(), list(model.state_dict())) == (config, keys)
    assert [type(each).__name__ for each in model.modules()] == [each.__name__ for each in classes]
    assert [layer.name for layer in te.report(model) if not layer.converted] == ["lm_head"]
    assert len(te.report(model).fused_norms) == sum(each.__name__.endswith("RMSNorm") for each in classes)
    assert torch.equal(te.revert(model)(ids).logits, logits)
    assert [type(each) for each in model.modules()] == classes


@pytest.mark.parametrize(
    ("family", "recipe", "reason"),
    [
        ("llama", te.Float8CurrentScaling(), "fused: gated_mlp with norm, residual"),
        ("gpt2", te.Float8CurrentScaling(), "fused: mlp with norm, residual"),
        ("qwen3_moe", te.Float8BlockScaling(), "fused: moe_mlp"),
        ("mixtral", te.Float8BlockScaling(), "fused: moe_mlp"),
        ("gpt_oss", te.Float8BlockScaling(), "unfused: the experts have biases"),
    ],
)
def test_default_recipes_and_paths(family, recipe, reason):
    layer = te.report(convert(build(family)))[-2]
    assert (layer.recipe, layer.reason) == (recipe, reason)


@pytest.mark.parametrize(
    "act",
    [
        "silu",
        "swish",
        "gelu_pytorch_tanh",
        "gelu_new",
        "gelu_fast",
        "gelu_accurate",
        "gelu",
        "quick_gelu",
        "relu",
        "relu2",
        "mish",
        "gelu_10",
    ],
)
def test_activations(act):
    model, ids = build("llama", hidden_act=act), tokens()
    expected = step(convert(model, fuse=False), ids)
    assert error(step(convert(model), ids)[1], expected[1]) < 0.1
    assert last_reason(model).startswith("unfused" if act in ("mish", "gelu_10") else "fused")


@pytest.mark.parametrize(
    "recipe", [te.DelayedScaling(), te.FormatRecipe(*[(te.Format(block=(128, 128)),) * 2] * 3)]
)
def test_experts_fall_back_from_a_recipe_and_say_so(device, recipe):
    model, ids = build_steady("mixtral", device), tokens(device)
    expected = step(model, ids)
    layer = te.report(convert(model, recipe))[-2]
    assert layer.recipe == te.Float8CurrentScaling()
    assert type(recipe).__name__ in layer.reason
    assert_tracks(step(model, ids), expected)
    assert type(recipe).__name__ not in last_reason(convert(model))


@pytest.mark.parametrize("family", OTHER_CONFIGS)
def test_falcons_layers_and_llama_4s_experts(device, family):
    model, ids = build(family, device), tokens(device)
    before, expected = [(type(each), set(vars(each))) for each in model.modules()], step(model, ids)
    exact = step(convert(model, te.FormatRecipe(None, None, None)), ids)
    assert error(exact[1], expected[1]) < 1e-4
    assert_tracks(step(convert(model), ids), expected)
    assert {each.name.split(".")[-1] for each in te.report(model) if not each.converted} <= {
        "lm_head",
        "router",
    }
    assert torch.equal(pickle.loads(pickle.dumps(model))(ids).logits, model(ids).logits)
    assert [(type(each), set(vars(each))) for each in te.revert(model).modules()] == before


def test_falcons_layer_is_te_linear_unless_it_is_patched(monkeypatch):
    model, x = convert(build("falcon")), torch.randn(5, WIDTH)
    layer = model.transformer.h[0].mlp.dense_h_to_4h
    assert torch.equal(layer(x), te.linear(x, layer.weight, layer.bias))
    assert last_reason(model).startswith("fused: mlp")
    monkeypatch.setattr(transformers.models.falcon.modeling_falcon.FalconLinear, "forward", lambda self, x: x)
    assert layer(x) is x
    assert not any(each.converted for each in te.report(model))


def test_a_layer_that_only_resembles_falcons_is_skipped():
    class Twice(nn.Linear):
        def forward(self, x):
            y = x @ self.weight.T
            return y if self.bias is None else y + self.bias + self.bias

    assert te.report(Twice(4, 4))[0].reason == "Twice has its own forward"


@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=pytest.mark.heavy)])
def test_each_of_llama_4s_experts_is_two_fp8_layers(device, compiles):
    experts = convert(build("llama4_text", device)).model.layers[0].feed_forward.experts
    x, expected = torch.randn(EXPERTS, 9, WIDTH, device=device), []
    for rows, gate_up, down in zip(x, experts.gate_up_proj, experts.down_proj, strict=True):
        gate, up = te.linear(rows, gate_up.T, recipe=te.Float8BlockScaling()).chunk(2, -1)
        expected.append(te.linear(up * experts.act_fn(gate), down.T, recipe=te.Float8BlockScaling()))
    call = torch.compile(experts, fullgraph=True, backend="aot_eager") if compiles else experts
    assert error(call(x.flatten(0, 1)).detach(), torch.cat(expected).detach()) < 1e-3


class KernelExperts(nn.Module):
    """As a kernel library has them."""

    def forward(self, hidden_states, *routing):
        return hidden_states


@pytest.mark.parametrize("family", ["mixtral", "llama4_text"])
@pytest.mark.parametrize("way", ["instance", "class", "patch", "module"])
def test_experts_that_another_library_replaced_are_listed_as_not_in_fp8(monkeypatch, family, way):
    model = convert(build(family))
    name, experts = next(each for each in model.named_modules() if each[0].endswith("experts"))
    if way == "instance":
        experts.forward = KernelExperts.forward.__get__(experts)
    elif way == "class":
        experts.__class__ = KernelExperts
    elif way == "patch":
        monkeypatch.setattr(
            next(each for each in type(experts).__mro__[::-1] if each.__name__.endswith("Experts")),
            "forward",
            KernelExperts.forward,
        )
    else:
        model.set_submodule(name, other := KernelExperts())
        other.gate_up_proj, other.down_proj = experts.gate_up_proj, experts.down_proj
    assert [each.converted for each in te.report(model) if each.name == name] == [False]


@pytest.mark.parametrize(
    ("family", "task", "heads"),
    [
        ("vit", "ImageClassification", {"classifier"}),
        ("llama", "SequenceClassification", {"score"}),
        ("llama", "QuestionAnswering", {"qa_outputs"}),
        ("roberta", "SequenceClassification", {"classifier.dense", "classifier.out_proj"}),
    ],
)
def test_task_heads_are_skipped(family, task, heads):
    config = transformers.AutoConfig.for_model(family, **TOKENS, **SIZES, image_size=32, num_labels=WIDTH)
    model = te.convert(getattr(transformers, f"AutoModelFor{task}").from_config(config), min_features=1)
    assert {(each.name, each.reason) for each in te.report(model) if not each.converted} == {
        (name, "task head") for name in heads
    }


def test_a_model_that_shares_the_config_is_untouched():
    model, ids = build("mixtral"), tokens()
    other = type(model)(model.config)
    expected, implementation = other(ids).logits, model.config._experts_implementation
    convert(model)
    assert other.config is model.config
    assert model.config._experts_implementation == implementation
    assert torch.equal(other(ids).logits, expected)


def test_switching_the_experts_implementation_changes_nothing():
    model, ids = convert(build("mixtral")), tokens()
    expected = model(ids).logits
    for implementation in ("batched_mm", "eager"):
        model.set_experts_implementation(implementation)
        assert torch.equal(model(ids).logits, expected)
    assert te.revert(model).model.layers[0].mlp.experts.config is model.config


def make_experts(device, own_gate=False, **layout):
    """Experts in any of the interface's layouts, whose reference is transformers' `batched_mm`."""

    class Experts(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.num_experts, self.act_fn = EXPERTS, nn.SiLU()
            up = ("gate_up_proj", 96) if layout.get("has_gate", True) else ("up_proj", 48)
            for name, outputs, inputs in ((*up, WIDTH), ("down_proj", WIDTH, 48)):
                shape = (inputs, outputs) if layout.get("is_transposed") else (outputs, inputs)
                setattr(self, name, nn.Parameter(torch.randn(EXPERTS, *shape) / 8))
                if layout.get("has_bias"):
                    setattr(self, name + "_bias", nn.Parameter(torch.randn(EXPERTS, outputs)))

        def forward(self, hidden_states, top_k_index, top_k_weights):
            raise AssertionError

        def _apply_post_expert_norm(self, rows, expert_ids):
            return rows * (1 + expert_ids[:, None])

    if own_gate:
        Experts._apply_gate = lambda self, both: both[..., ::2].tanh() * both[..., 1::2]
    try:
        decorated = moe.use_experts_implementation(Experts, **layout)
    except TypeError:
        pytest.skip("this transformers lacks the layout")
    return decorated(transformers.PreTrainedConfig(experts_implementation="batched_mm")).to(device)


def routing(device, count):
    index = torch.rand(count, EXPERTS).argsort()[:, :2].contiguous()
    return torch.randn(count, WIDTH).to(device), index.to(device), torch.rand(count, 2).to(device)


def experts_step(experts, x, index, weights):
    x, weights = x.clone().requires_grad_(), weights.clone().requires_grad_()
    y = experts(x, index, weights)
    return y.detach(), *torch.autograd.grad(y.square().sum(), (x, weights, *experts.parameters()))


LAYOUTS = [
    {},
    {"is_transposed": True},
    {"has_bias": True},
    {"has_gate": False},
    {"own_gate": True},
    {"own_gate": True, "is_concatenated": False, "is_transposed": True, "has_bias": True},
    {"has_post_expert_norm": True},
]
every_layout = pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: "-".join(layout) or "standard")


@every_layout
@pytest.mark.parametrize("count", [1, 70])
def test_expert_layouts(device, layout, count):
    experts, inputs = make_experts(device, **layout), routing(device, count)
    expected = experts_step(experts, *inputs)
    for actual, reference in zip(experts_step(te.convert(experts), *inputs), expected, strict=True):
        assert error(actual, reference) < (0.2 if count > 1 else 0.3)  # One token averages out less noise.
    assert last_reason(experts).startswith("unfused" if layout else "fused")


@every_layout
def test_ids_beyond_the_experts_add_nothing(device, layout):
    experts, (x, index, weights) = make_experts(device, **layout), routing(device, 70)
    dropped = torch.rand(index.shape, device=device) < 0.4
    expected = experts(x, index, weights * ~dropped).detach()
    y, _, of_weights, *others = experts_step(te.convert(experts), x, index + EXPERTS * dropped, weights)
    assert error(y, expected) < 0.15
    assert not of_weights[dropped].any()
    assert all(each.isfinite().all() for each in others)


@pytest.mark.parametrize("fuse", [False, True])
def test_experts_under_autocast_with_no_tokens_and_with_bad_ids(device, fuse):
    experts, (x, index, weights) = te.convert(make_experts(device), fuse=fuse), routing(device, 9)
    with torch.autocast(device, torch.bfloat16):
        assert experts(x, index, weights).dtype == torch.float32
    assert experts(x[:0], index[:0], weights[:0]).shape == (0, WIDTH)
    with pytest.raises(ValueError, match="top_k_index"):
        experts(x, index[:5], weights[:5])


def test_a_hook_on_the_experts_activation_fires():
    experts, calls = te.convert(make_experts("cpu")), []
    experts.act_fn.register_forward_hook(lambda *arguments: calls.append(1))
    experts(*routing("cpu", 5))
    assert calls == [1]
    assert last_reason(experts) == "unfused: the activation is hooked"


def test_experts_that_would_not_call_the_interface_are_skipped():
    class OwnInterface(moe.ExpertsInterface):
        _global_mapping = {}  # noqa: RUF012

    replaced = make_experts("cpu")
    replaced.forward = lambda *arguments: None
    for experts in (make_experts("cpu", experts_interface=OwnInterface()), replaced):
        with pytest.warns(UserWarning, match="converted nothing"):
            te.convert(experts)
        assert "forward" in te.report(experts)[0].reason


@every_family
def test_generate(device, family):
    model, ids = convert(build_steady(family, device)).eval(), tokens(device, 5)
    before, logits = te.report(model), model(ids).logits
    options = {
        "max_new_tokens": 3,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    output = model.generate(ids, attention_mask=torch.ones_like(ids), **options)
    assert output.sequences.shape == (2, 8)
    assert error(output.logits[0], logits[:, -1].detach()) < 0.1
    assert all(each.isfinite().all() for each in output.logits)
    assert te.report(model) == before
    assert torch.equal(model(ids).logits, logits)


@every_family
def test_save_pretrained_writes_a_plain_model(family, tmp_path):
    model, ids = build(family).eval(), tokens()
    model.save_pretrained(tmp_path / "plain")
    convert(model).save_pretrained(tmp_path / "converted")
    for file in (tmp_path / "plain").iterdir():
        assert (tmp_path / "converted" / file.name).read_bytes() == file.read_bytes()
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "converted")
    assert torch.equal(convert(loaded)(ids).logits, model(ids).logits)


@every_family
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(device, family, reentrant):
    model, ids = convert(build(family, device, attn_implementation="eager")), tokens(device)
    expected = step(model, ids)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    torch.testing.assert_close(step(model, ids), expected)


@every_family
def test_deepcopy_and_pickle(family):
    model, ids = convert(build(family)), tokens()
    data = pickle.dumps(model, protocol=2)
    modules = {argument.split()[0] for op, argument, _ in pickletools.genops(data) if op.name == "GLOBAL"}
    assert {name for name in modules if name.startswith(te.__name__)} == {te.__name__}
    for other in (copy.deepcopy(model), pickle.loads(data)):
        assert torch.equal(other(ids).logits, model(ids).logits)
        configs = [each.config for each in te.revert(other).modules() if hasattr(each, "config")]
        assert all(config is other.config for config in configs)


@pytest.mark.heavy
def test_a_fresh_process_loads_converted_models(tmp_path):
    models, ids = [convert(build(family)) for family in CONFIGS], tokens()
    torch.save([(model, ids, model(ids).logits) for model in models], tmp_path / "models.pt")
    script = (
        "import sys, torch\n"
        "for model, ids, logits in torch.load(sys.argv[1], weights_only=False):\n"
        "    assert torch.equal(model(ids).logits, logits)\n"
    )
    assert subprocess.run([sys.executable, "-c", script, tmp_path / "models.pt"], cwd=ROOT).returncode == 0


@every_family
@pytest.mark.parametrize("converts_first", [False, True])
def test_lora(device, family, converts_first):
    peft = pytest.importorskip("peft")
    targets = {"gpt2": ["c_attn", "c_fc"], "llama": ["q_proj", "up_proj"]}.get(family, ["q_proj", "v_proj"])

    def adapt(model):
        torch.manual_seed(1)
        options = {"init_lora_weights": False, "fan_in_fan_out": family == "gpt2"}
        return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=targets, **options))

    model, ids = build_steady(family, device), tokens(device)
    expected = step(adapt(copy.deepcopy(model)), ids)
    model = adapt(convert(model)) if converts_first else convert(adapt(model))
    assert_tracks(step(model, ids), expected)
    assert all(layer.converted for layer in te.report(model) if layer.name.endswith("base_layer"))
    if family == "llama":
        assert last_reason(model) == "fused: gated_mlp with norm, residual, LoRA"
        assert last_reason(model.merge_and_unload()) == "fused: gated_mlp with norm, residual"


def test_lora_on_expert_weights_and_on_the_head():
    peft = pytest.importorskip("peft")
    options = {"target_modules": ["lm_head"], "target_parameters": ["experts.down_proj"]}
    model = peft.get_peft_model(
        build_steady("qwen3_moe"), peft.LoraConfig(r=4, init_lora_weights=False, **options)
    )
    ids = tokens()
    expected = step(model, ids)
    assert_tracks(step(convert(model), ids), expected)
    assert last_reason(model) == "fused: moe_mlp"


@every_family
def test_trainer(device, family, tmp_path):
    pytest.importorskip("accelerate")
    model, ids = convert(build(family, device)), tokens(device, batch=4)
    before = step(model, ids)[0]
    arguments = transformers.TrainingArguments(
        tmp_path,
        max_steps=4,
        learning_rate=3e-3,
        per_device_train_batch_size=4,
        save_steps=4,
        use_cpu=device == "cpu",
        report_to=[],
        disable_tqdm=True,
    )
    data = [{"input_ids": row, "labels": row} for row in ids.cpu()]
    transformers.Trainer(model, arguments, train_dataset=data).train()
    assert step(model, ids)[0] < before - 0.2
    assert (tmp_path / "checkpoint-4" / "model.safetensors").exists()


@pytest.mark.heavy
@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3_moe", "gpt_oss"])
def test_fullgraph_compile_with_changing_token_counts(device, family):
    from torch._dynamo.testing import CompileCounterWithBackend

    torch.compiler.reset()
    depth = {"n_layer" if family == "gpt2" else "num_hidden_layers": 1}
    model = convert(build_steady(family, device, **depth))
    model.loss_type = "ForCausalLM"  # Without it GPT-2 logs a warning, which breaks the graph.
    counter = CompileCounterWithBackend("inductor" if device == "cuda" else "aot_eager")
    compiled = torch.compile(model, fullgraph=True, backend=counter)
    for length in (32, 48, 17, 100):
        ids = tokens(device, length, batch=1)
        assert_tracks(step(model, ids, compiled), step(model, ids))
    # Static, then dynamic; on the GPU, attention may also specialise on whether the length is aligned.
    assert counter.frame_count <= (3 if device == "cuda" else 2)
    operator = {"llama": "rotate", "gpt2": "sublayer_forward", "qwen3_moe": "experts_forward"}.get(
        family, "route_top_k"
    )
    assert f"_te.{operator}" in counter.graphs[0].print_readable(print_output=False)


@pytest.mark.cuda
@every_layout
def test_experts_never_wait_for_the_gpu(layout):
    experts, inputs = te.convert(make_experts("cuda", **layout)), routing("cuda", 70)
    expected = experts_step(experts, *inputs)
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = experts_step(experts, *inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


class Blocks(nn.Module):
    """A dense MLP and an MoE block, without the mask building around them, which reads the GPU."""

    def __init__(self, family):
        super().__init__()
        self.dense, self.sparse = (build(each).model.layers[0].mlp for each in ("llama", family))

    def forward(self, x):
        x = x + self.dense(x)
        y = self.sparse(x)
        return (x + (y[0] if isinstance(y, tuple) else y)).square().mean()


def training_step(model, call=None):
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)

    def run(x):
        optimizer.zero_grad()
        loss = (model if call is None else call)(x)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return run


def weights_of(model):
    return torch.cat([each.detach().flatten() for each in model.parameters()])


@pytest.mark.cuda
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_a_cuda_graph_captures_a_training_step(family):
    model, x = convert(Blocks(family).cuda()), torch.randn(2, 40, WIDTH, device="cuda")
    run, graph, side = training_step(model), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            run(x)
    torch.cuda.current_stream().wait_stream(side)
    eager = copy.deepcopy(model)
    run_eager, start = training_step(eager), weights_of(model)
    with torch.cuda.graph(graph):
        loss = run(x)
    for _ in range(3):
        x.normal_()
        graph.replay()
        assert error(loss, run_eager(x)) < 1e-4
    assert error(weights_of(model) - start, weights_of(eager) - start) < 0.02


@pytest.mark.heavy
@pytest.mark.cuda
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_reduce_overhead_trains(family):
    from torch._dynamo.utils import counters

    torch.compiler.reset()
    counters.clear()
    model = convert(Blocks(family).cuda())
    eager, start = copy.deepcopy(model), weights_of(model)
    run = training_step(model, torch.compile(model, fullgraph=True, mode="reduce-overhead"))
    run_eager = training_step(eager)
    for _ in range(5):
        torch.compiler.cudagraph_mark_step_begin()
        x = torch.randn(2, 40, WIDTH, device="cuda")
        assert error(run(x), run_eager(x)) < 1e-3
    assert error(weights_of(model) - start, weights_of(eager) - start) < 0.1
    assert not counters["inductor"]["cudagraph_skips"]
