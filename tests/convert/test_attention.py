"""`nn.MultiheadAttention`, and torch's transformer modules around it."""

import copy
import itertools
import pickle

import pytest
import torch
from common import EXACT, relative_error
from torch import nn
from torch.nn import functional

import transformer_engine_torch as te

WIDTH, HEADS, BATCH, TARGETS = 32, 4, 3, 5


def pair(original, recipe=EXACT):
    for each in original.parameters():
        each.data += 0.1 * torch.randn_like(each)
    return te.convert(copy.deepcopy(original), recipe, min_features=1), original


def inputs(attention, sharing, is_batched, device):
    def tokens(count, width):
        shape = (BATCH, count) if attention.batch_first else (count, BATCH)
        return torch.randn(*shape if is_batched else (count,), width, device=device, requires_grad=True)

    query, key = tokens(TARGETS, WIDTH), tokens(7, attention.kdim)
    return {
        "all": (query,) * 3,
        "memory": (query, key, key),
        "none": (query, key, tokens(7, attention.vdim)),
    }[sharing]


def masks(sources, is_batched, device):
    batch = (BATCH,) if is_batched else ()
    padding = (torch.arange(sources) >= torch.randint(1, sources, (*batch, 1))).to(device)
    causal = torch.ones(TARGETS, sources, dtype=torch.bool, device=device).triu(1)
    scores = torch.randn((BATCH if is_batched else 1) * HEADS, TARGETS, sources, device=device)
    return [
        {},
        {"key_padding_mask": padding},
        {"attn_mask": causal, "is_causal": True},
        {"attn_mask": causal, "is_causal": True, "key_padding_mask": padding},
        {"attn_mask": scores, "key_padding_mask": -3.0 * padding, "average_attn_weights": False},
    ]


def results(attention, tensors, **options):
    outputs = attention(*tensors, **options)
    loss = sum(each.square().sum() for each in outputs if each is not None)
    return outputs, torch.autograd.grad(loss, [*tensors, *attention.parameters()])


@pytest.mark.parametrize(
    ("options", "sharing"),
    [
        *itertools.product([{}, {"batch_first": True}], ["all", "memory", "none"]),
        ({"bias": False}, "memory"),
        ({"kdim": 24, "vdim": 40}, "none"),
        ({"add_bias_kv": True, "batch_first": True}, "all"),
        ({"add_bias_kv": True, "add_zero_attn": True}, "memory"),
    ],
    ids=str,
)
@pytest.mark.parametrize("is_batched", [False, True])
def test_without_fp8_it_is_torchs(device, options, sharing, is_batched):
    attention, original = pair(nn.MultiheadAttention(WIDTH, HEADS, device=device, **options))
    tensors = inputs(original, sharing, is_batched, device)
    for mask in masks(TARGETS if sharing == "all" else 7, is_batched, device):
        for need_weights in (False, True):
            both = [
                results(each, tensors, need_weights=need_weights, **mask) for each in (attention, original)
            ]
            torch.testing.assert_close(*both, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("training", [False, True])
def test_both_projections_run_in_fp8(device, training):
    recipe = te.Float8RowScaling()
    attention, original = pair(nn.MultiheadAttention(WIDTH, HEADS, batch_first=True, device=device), recipe)
    x = torch.randn(BATCH, TARGETS, WIDTH, device=device)
    qkv = te.linear(x, original.in_proj_weight, original.in_proj_bias, recipe=recipe)
    heads = functional.scaled_dot_product_attention(*qkv.unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4))
    expected = te.linear(heads.transpose(1, 2).flatten(2), *original.out_proj.parameters(), recipe=recipe)
    with torch.set_grad_enabled(training):
        torch.testing.assert_close(attention.train(training)(x, x, x, need_weights=False)[0], expected)
    assert te.report(attention) == [
        te.LayerReport("out_proj", True, recipe, "unfused: no pattern takes this kind of layer")
    ]
    assert list(attention.state_dict()) == list(original.state_dict())
    assert torch.equal(pickle.loads(pickle.dumps(attention))(x, x, x)[0], attention(x, x, x)[0])
    assert torch.equal(te.revert(attention).train()(x, x, x)[0], original(x, x, x)[0])
    assert (type(attention), vars(attention).keys()) == (type(original), vars(original).keys())


def test_out_proj_stands_for_both():
    model, asked = nn.ModuleList(nn.MultiheadAttention(WIDTH, HEADS) for _ in range(3)), []
    te.convert(
        model, te.DelayedScaling(), filter_fn=lambda *each: asked.append(each) or each[1] != "0.out_proj"
    )
    assert asked == [(each.out_proj, f"{index}.out_proj") for index, each in enumerate(model)]
    assert "current scaling in place of DelayedScaling" in te.report(model)[1].reason
    te.convert(model, skip="1.out_proj")
    assert [each.converted for each in te.report(model)] == [False, False, True]
    assert type(model[0]) is type(model[1]) is nn.MultiheadAttention


@pytest.mark.parametrize("need_weights", [False, True])
def test_dropout_and_autocast(device, need_weights):
    attention, original = pair(nn.MultiheadAttention(WIDTH, HEADS, dropout=0.5, device=device))
    x, outputs = torch.randn(TARGETS, BATCH, WIDTH, device=device), []
    for each in attention, original:
        torch.manual_seed(1)
        with torch.autocast(device, torch.bfloat16):
            outputs.append(each(x, x, x, need_weights=need_weights))
    torch.testing.assert_close(*outputs, rtol=0.05, atol=0.05)


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"attn_mask": torch.zeros(1, TARGETS)}, "attn_mask has shape"),
        ({"key_padding_mask": torch.zeros(1, TARGETS)}, "key_padding_mask has shape"),
        ({"attn_mask": torch.zeros(TARGETS, TARGETS, dtype=torch.int64)}, "boolean or floating"),
        ({"key": torch.zeros(TARGETS, 1, WIDTH), "value": torch.zeros(TARGETS, 1, WIDTH)}, "one batch size"),
        ({"is_causal": True}, "pass the causal mask"),
    ],
)
def test_bad_arguments(options, text):
    attention, x = pair(nn.MultiheadAttention(WIDTH, HEADS))[0], torch.randn(TARGETS, BATCH, WIDTH)
    with pytest.raises((RuntimeError, TypeError, ValueError), match=text):
        attention(**{"query": x, "key": x, "value": x, **options})


def test_a_patch_of_torchs_class_is_followed(monkeypatch):
    attention, x = pair(nn.MultiheadAttention(WIDTH, HEADS))[0], torch.randn(TARGETS, WIDTH)
    monkeypatch.setattr(nn.MultiheadAttention, "forward", lambda self, query, *rest, **options: query)
    assert attention(x, x, x) is x
    assert te.report(attention)[0].reason == "not in FP8: MultiheadAttention.forward is patched"


@pytest.mark.parametrize("converts_first", [False, True])
def test_lora(converts_first):
    peft = pytest.importorskip("peft")

    def adapt(model):
        torch.manual_seed(1)
        return peft.get_peft_model(
            model, peft.LoraConfig(target_modules=["self_attn"], init_lora_weights=False)
        )

    def convert(model):
        return te.convert(model, EXACT, filter_fn=lambda module, name: name.endswith("out_proj"))

    layer, x = encoder("cpu").layers[0], torch.randn(BATCH, TARGETS, WIDTH)
    expected = adapt(copy.deepcopy(layer))(x)
    model = adapt(convert(layer)) if converts_first else convert(adapt(layer))
    torch.testing.assert_close(model(x), expected, rtol=1e-3, atol=1e-3)
    assert [each.name[-8:] for each in te.report(model) if each.converted] == ["out_proj"]


def encoder(device):
    layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 48, dropout=0.0, batch_first=True, device=device)
    return nn.TransformerEncoder(layer, 2)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("hooked", ["layers.0", "layers.1.linear1", "layers.0.self_attn"])
@pytest.mark.parametrize(("recipe", "tolerance"), [(None, 1e-4), (te.Float8CurrentScaling(), 0.15)])
def test_an_encoder_with_a_hook_and_a_padding_mask_in_eval(device, hooked, recipe, tolerance):
    x, padding = torch.randn(BATCH, TARGETS, WIDTH, device=device), masks(TARGETS, True, device)[1]
    outputs = []
    for model in pair(encoder(device).eval(), recipe):
        model.get_submodule(hooked).register_forward_hook(lambda *arguments: None)
        with torch.no_grad():
            outputs.append(model(x, src_key_padding_mask=padding["key_padding_mask"]))
    assert (outputs[0] - outputs[1]).norm() < tolerance * outputs[1].norm()


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged], ids=str)
def test_a_nested_input_of_an_mlp(device, layout):
    models = pair(nn.Sequential(nn.Linear(WIDTH, 48), nn.ReLU(), nn.Linear(48, 8)).to(device))
    models[0](torch.randn(2, 5, WIDTH, device=device))  # Dynamo's guards for this must not see the next.
    x = torch.nested.nested_tensor(
        [torch.randn(count, WIDTH) for count in (2, 5)], layout=layout, device=device
    )
    torch.testing.assert_close(*[each(x).unbind() for each in models], rtol=1e-3, atol=1e-3)


def test_the_report_names_the_fast_path():
    report = te.report(pair(encoder("cpu"), None)[0])
    assert [each.name for each in report[:3]] == [
        f"layers.0.{name}" for name in ("self_attn.out_proj", "linear1", "linear2")
    ]
    assert all(each.converted and "not in FP8 on" in each.reason for each in report)


@pytest.mark.heavy
def test_a_transformer_compiles(device):
    torch.compiler.reset()
    model = pair(nn.Transformer(WIDTH, HEADS, 1, 1, 48, 0.0, batch_first=True, device=device), None)[0]
    source, target = (torch.randn(BATCH, count, WIDTH, device=device) for count in (7, TARGETS))
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    both = [
        torch.autograd.grad(each(source, target).sin().sum(), [*model.parameters()])
        for each in (compiled, model)
    ]
    # The compiler keeps torch's norms, whose last bit may tip a rounding to FP8.
    assert relative_error(*[nn.utils.parameters_to_vector(each).double() for each in both]) < 0.02
