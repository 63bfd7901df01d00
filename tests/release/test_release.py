"""What was written against, or stored by, an earlier release still works. store.py made the fixtures."""

import copy
import dataclasses
import json
from pathlib import Path

import public_interface
import pytest
import stored_calls
import torch
from common import assert_same_bits, relative_error
from stored_calls import FORMATS, LAYERS, RECIPES, model_results

import transformer_engine_torch as te

FOLDER = Path(__file__).parent / "v1"
INTERFACE = json.loads((FOLDER / "interface.json").read_text())
OWN_KINDS = ["linear", "subclass", "built", "delayed", "skipped", "mlp", "siblings", "norm", "grouped"]
HUGGINGFACE_KINDS = ["conv1d", "conv1d_delayed", "experts", "experts_unfused"]
# In these, one product's last bits can move an element of the next one's operand to another FP8 code.
CHAINED = {"skipped", "mlp", "siblings", "norm", "grouped", "experts", "experts_unfused"}


def load(name):
    return torch.load(FOLDER / f"{name}.pt", weights_only=False)


@pytest.fixture(params=OWN_KINDS + HUGGINGFACE_KINDS)
def stored(request):
    if request.param in OWN_KINDS:
        return load("models")[request.param] | {"kind": request.param}
    pytest.importorskip("transformers", minversion="5")
    return load("huggingface_models")[request.param] | {"kind": request.param}


def assert_near(results, expected, device, chained=False):
    """FP8 tensor cores keep some 14 bits of a sum, and may round a bias. Another scale would cost 4%."""
    tolerance = 0.02 if chained else 3e-3 if device == "cuda" else 2e-6
    for result, wanted in zip(results, expected, strict=True):
        assert relative_error(result.cpu(), wanted.double()) < tolerance


def test_a_stored_model_gives_its_results_and_its_report(device, stored):
    model = stored["model"].to(device)
    if stored["kind"] == "delayed":  # `to` leaves a history behind, and the next call would start a new one.
        model._amax_history = model._amax_history.to(device)
    results = model_results(model, stored["x"].to(device))
    report = te.report(model)
    assert report.fused_norms == stored["report"].fused_norms
    for row, released in zip(report, stored["report"], strict=True):
        assert dataclasses.replace(row, reason="") == dataclasses.replace(released, reason="")
        assert released.reason in row.reason
    assert str(report).splitlines()[-1] == str(stored["report"]).splitlines()[-1]
    if stored["kind"] != "mlp":
        assert_near(results, stored["results"], device, stored["kind"] in CHAINED)
        return
    # Gate and up share their scales, which gives other noise of the same size.
    exact = model_results(stored["original"].double(), stored["x"].double())
    for result, released, wanted in zip(results, stored["results"], exact, strict=True):
        assert relative_error(result.cpu(), wanted) < 1.3 * relative_error(released, wanted)


def test_a_stored_model_trains(device, stored):
    model, x, losses = stored["model"].to(device), stored["x"].to(device), []
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(8):
        optimizer.zero_grad()
        losses.append(model(x).square().mean())
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.7 * losses[0]


def test_a_stored_model_reverts_and_converts_again(stored):
    model, original, x = copy.deepcopy(stored["model"]), stored["original"], stored["x"]
    te.revert(model)
    for ours, theirs in zip(model.modules(), original.modules(), strict=True):
        assert (type(ours), vars(ours).keys()) == (type(theirs), vars(theirs).keys())
    assert_same_bits(model(x), original(x))
    assert_same_bits(*(te.convert(each, min_features=8)(x) for each in (model, original)))


def test_a_stored_state_dict_loads_plain_and_converted(stored):
    for model in stored["original"], stored["model"]:
        for parameter in model.parameters():
            parameter.data = torch.zeros_like(parameter)
        model.load_state_dict(stored["state_dict"], strict=True)
        assert all(each.any() for name, each in model.named_parameters() if "bias" not in name)


def test_the_stored_history_is_in_use():
    stored = load("models")["delayed"]
    model, x = stored["model"], stored["x"]
    assert relative_error(te.linear(x, model.weight, model.bias), stored["results"][0].double()) > 0.01


def test_stored_records():
    objects = load("objects")
    assert objects["recipes"] == [*RECIPES.values(), te.DelayedScaling(2, 16, "most_recent")]
    assert objects["config"] == te.GemmConfig(torch.float32, True, True)
    for quantized, values in objects["quantized"]:
        assert_same_bits(quantized.dequantize(), values)


def test_quantized_bytes_are_the_released_ones(device):
    digests = {format: stored_calls.quantized_digest(format, device) for format in FORMATS}
    assert digests == load("objects")["digests"]


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("layer", LAYERS)
def test_lone_layers_give_the_released_results(device, layer, recipe):
    results = stored_calls.layer_results(layer, recipe, device)
    assert_near(results, load("objects")["layers"][layer, recipe], device)


@pytest.fixture(scope="module")
def interface():
    return public_interface.describe()


@pytest.mark.parametrize("name", INTERFACE["signatures"])
def test_a_released_call_still_binds(interface, name):
    """Old parameters keep their names, kinds, defaults and places. New ones have defaults."""
    released, now = INTERFACE["signatures"][name], interface["signatures"][name]
    if name == "moe_unpermute":  # As the changelog says: `probs` is gone, so `pad_offsets` takes a keyword.
        released = [*released[:-2], ["pad_offsets", "KEYWORD_ONLY", "None"]]
    positional = [each for each in released if each[1] == "POSITIONAL_OR_KEYWORD"]
    assert now[: len(positional)] == positional
    assert all(each in now for each in released)
    assert all(each[2] is not None or each[1].startswith("VAR") for each in now if each not in released)


def test_released_fields_keys_and_flags_remain(interface):
    for name, fields in INTERFACE["fields"].items():
        assert interface["fields"][name][: len(fields)] == fields
    for part in "build_info", "path_counts", "lint_flags":
        assert set(INTERFACE[part]) <= set(interface[part])
