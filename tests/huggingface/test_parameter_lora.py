"""Adapters that reach a layer as a parametrization of its weight, as PEFT's do for experts."""

import copy

import pytest
import torch
from common import EXACT, relative_error
from frozen_models import share_arrived
from tiny_models import build_steady, convert, tokens, transformers
from torch import nn
from torch.nn.utils import parametrize

import transformer_engine_torch as te
from transformer_engine_torch._weights.scaled import ScaledWeight

peft = pytest.importorskip("peft")

FAMILIES = ["qwen3_moe", "gpt_oss", "llama4_text"]  # Fused; with biases and transposed; and batched.
CASES = [*[(family, 1) for family in FAMILIES], ("qwen3_moe", 2)]  # With the number of active adapters.
HAS_FACTORS = hasattr(peft.tuners.lora.layer.ParamWrapper, "get_delta_factors")


def config_of(targets=("experts.gate_up_proj", "experts.down_proj")):
    return peft.LoraConfig(r=4, lora_alpha=8, target_modules=[], target_parameters=list(targets))


def frozen(model):
    return te.quantize_frozen(convert(model.requires_grad_(False)))


def set_b(model, deviation):
    torch.manual_seed(2)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.copy_(deviation * torch.randn(parameter.shape))
    return model


def adapted(family, device, adapters=1, dtype=torch.float32, **options):
    model = peft.get_peft_model(
        frozen(build_steady(family, device, num_hidden_layers=1).to(dtype)), config_of(**options)
    )
    for index in range(1, adapters):
        model.add_adapter(f"other{index}", config_of(**options))
    model.base_model.set_adapter(list(model.peft_config))
    return model


def feed_forward(model, x):
    layer = model.get_base_model().model.layers[0]
    y = (layer.mlp if hasattr(layer, "mlp") else layer.feed_forward)(x)
    return y[0] if isinstance(y, tuple) else y


def effect(model, x):
    with torch.no_grad():
        with model.disable_adapter():
            without = feed_forward(model, x)
        return feed_forward(model, x).double() - without


def reasons(model):
    return [each.reason for each in te.report(model) if each.name.endswith("experts.base_layer.base_layer")]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("family", "adapters"), CASES)
def test_a_small_adapter_arrives_whole(device, family, adapters, dtype):
    model = set_b(adapted(family, device, adapters, dtype), 3e-4)
    x = torch.randn(4, 500, 64).to(device, dtype)
    wanted = effect(te.revert(copy.deepcopy(model)).float(), x.float())
    assert share_arrived(effect(model, x), wanted) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(("family", "adapters"), CASES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_new_adapter_changes_nothing(device, family, adapters, dtype):
    assert not effect(
        adapted(family, device, adapters, dtype), torch.randn(2, 30, 64).to(device, dtype)
    ).any()


def gradients(model, ids):
    model(input_ids=ids, labels=ids).loss.backward()
    return [each.grad for each in model.parameters() if each.requires_grad]


@pytest.mark.parametrize(("family", "adapters"), CASES)
@pytest.mark.parametrize("stored", [False, True])
def test_gradients_are_pefts_own(device, family, adapters, stored):
    model, ids = set_b(adapted(family, device, adapters), 0.02), tokens(device)
    plain = te.revert(copy.deepcopy(model))
    model = model if stored else convert(copy.deepcopy(plain), EXACT)
    model.gradient_checkpointing_enable()
    model.enable_input_require_grads()
    for actual, expected in zip(gradients(model.train(), ids), gradients(plain, ids), strict=True):
        assert relative_error(actual, expected.double()) < (0.2 if stored else 1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_experts_are_never_dequantized(monkeypatch, family):
    model = adapted(family, "cpu")
    monkeypatch.setattr(ScaledWeight, "read", lambda weight: pytest.fail("a weight was dequantized"))
    assert any(each.any() for each in gradients(model, tokens()))


@pytest.mark.parametrize("freezes_first", [False, True])
def test_all_linear_reaches_the_experts_and_the_report_says_how(freezes_first):
    model, config = build_steady("qwen3_moe"), peft.LoraConfig(r=4, target_modules="all-linear")
    model = peft.get_peft_model(frozen(model) if freezes_first else model, config)
    te.quantize_frozen(convert(model))
    how = (
        "with LoRA"
        if HAS_FACTORS
        else "LoRA runs as a dense 16-bit matrix: PEFT before 0.21 multiplies its factors out"
    )
    model(tokens())
    ends = [(fusion, lora, form) for fusion, *_, lora, form in (each.split("; ") for each in reasons(model))]
    assert ends == [("fused: moe_mlp", how, "stored in FP8")] * 2
    assert "as a dense 16-bit matrix" in reasons(adapted("qwen3_moe", "cpu", adapters=2))[0]
    with model.disable_adapter():
        model(tokens())
        assert all(each.startswith("fused: moe_mlp") and "LoRA" not in each for each in reasons(model))


def test_a_dense_layers_parameter(device):
    model = set_b(adapted("llama", device, targets=["up_proj.weight", "down_proj.weight"]), 3e-4)
    x = torch.randn(4, 500, 64, device=device)
    wanted = effect(te.revert(copy.deepcopy(model)), x)
    assert share_arrived(effect(model, x), wanted) == pytest.approx(1, abs=0.05)


class Nudged(nn.Module):
    def __init__(self, like, adds):
        super().__init__()
        self.delta, self.adds = (
            nn.Parameter(1e-3 * like.std() * torch.randn(like.shape).to(like.device)),
            adds,
        )

    def forward(self, weight):
        return weight + self.delta if self.adds else weight * (1 + 50 * self.delta)


@pytest.mark.parametrize("adds", [True, False])
@pytest.mark.parametrize("kind", [nn.Linear, transformers.pytorch_utils.Conv1D])
def test_anyones_parametrization_of_a_frozen_weight(device, kind, adds):
    layer, x = frozen(kind(96, 96).to(device)), torch.randn(300, 96, device=device)
    plain, before = te.revert(copy.deepcopy(layer)), layer(x)
    plain_before, nudge = plain(x), Nudged(plain.weight, adds)
    for each in layer, plain:
        parametrize.register_parametrization(each, "weight", nudge)
    assert relative_error(layer(x) - before, (plain(x) - plain_before).double()) < 2e-3
    assert relative_error(layer.weight + 0, plain.weight.double()) == 0
    actual, expected = (torch.autograd.grad(each(x), nudge.delta, x)[0] for each in (layer, plain))
    assert relative_error(actual, expected.double()) < 1e-5


@pytest.mark.heavy
@pytest.mark.skipif(torch.__version__ < "2.16", reason="it cannot parametrize a compiled tensor subclass")
def test_compiled(device):
    model, ids = set_b(adapted("qwen3_moe", device), 0.02), tokens(device)
    twin = copy.deepcopy(model)
    torch.compiler.reset()
    twin.get_base_model().model.layers[0].compile(backend="aot_eager")
    for actual, expected in zip(gradients(twin, ids), gradients(model, ids), strict=True):
        assert relative_error(actual, expected.double()) < 0.1
