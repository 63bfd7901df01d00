"""Stored frozen models and FP8 checkpoints still work. store_frozen.py made the fixtures."""

import json
from pathlib import Path

import pytest
import torch
from common import assert_same_state, relative_error
from frozen_models import stored_bytes
from stored_frozen import frozen_results, logits

import transformer_engine_torch as te

FOLDER = Path(__file__).parent / "v2"
CHECKPOINT = FOLDER / "checkpoint"


def load(name):
    return torch.load(FOLDER / f"{name}.pt", weights_only=False)


@pytest.fixture(params=["linear", "mlp", "siblings", "conv1d", "experts"])
def stored(request):
    if request.param not in ("conv1d", "experts"):
        return load("frozen_models")[request.param]
    pytest.importorskip("transformers", minversion="5")
    return load("frozen_huggingface_models")[request.param]


def test_a_stored_frozen_model_gives_its_results(device, stored):
    """One product's last bits can move an element of the next one's operand to another FP8 code."""
    model = stored["model"].to(device)
    assert all(each.reason.endswith("stored in FP8") for each in te.report(model))
    for result, wanted in zip(frozen_results(model, stored["x"].to(device)), stored["results"], strict=True):
        assert relative_error(result.cpu(), wanted.double()) < 0.02


def test_a_stored_frozen_model_gives_its_state_and_reverts(stored):
    assert_same_state(stored_bytes(stored["model"]), stored["state_dict"])
    assert_same_state(te.revert(stored["model"]).state_dict(), stored["reverted"])


def test_a_stored_frozen_state_loads_and_is_what_freezing_gives(stored):
    model = te.quantize_frozen(te.convert(stored["original"].requires_grad_(False), min_features=8))
    assert_same_state(stored_bytes(model), stored["state_dict"])
    for each in model, stored["model"]:
        each.load_state_dict({key: torch.zeros_like(value) for key, value in stored["reverted"].items()})
        each.load_state_dict(stored["state_dict"])
        assert_same_state(stored_bytes(each), stored["state_dict"])


def test_the_stored_checkpoint_gives_its_logits(device):
    pytest.importorskip("transformers", minversion="5")
    model, expected = te.load_fp8(CHECKPOINT, dtype=torch.float32).to(device), load("checkpoint_results")
    assert [each.name.rpartition(".")[2] for each in te.report(model) if each.converted] == [
        "o_proj",
        "experts",
    ]
    assert relative_error(logits(model), expected["logits"].double()) < 0.02
    assert relative_error(logits(te.revert(model)), expected["dequantized_logits"].double()) < 1e-4


def test_the_stored_checkpoint_is_written_again_as_it_is(tmp_path):
    pytest.importorskip("transformers", minversion="5")
    from fp8_checkpoints import tensors_in

    te.save_fp8(te.load_fp8(CHECKPOINT), tmp_path)
    assert_same_state(tensors_in(tmp_path), tensors_in(CHECKPOINT))
    ours, released = (json.loads((each / "config.json").read_text()) for each in (tmp_path, CHECKPOINT))
    method = released["quantization_config"]
    assert ours["quantization_config"] == method | {"ignored_layers": method["modules_to_not_convert"]}
