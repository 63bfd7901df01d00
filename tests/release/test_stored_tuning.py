"""What a fine-tune left behind still opens. store_tuning.py made the fixtures."""

from pathlib import Path

import pytest
import stored_models
import torch
from common import assert_same_state, relative_error

import transformer_engine_torch as te

pytest.importorskip("transformers", minversion="5.17")
pytest.importorskip("peft")
import safetensors.torch
from stored_tuning import FORMAT_RECIPE, frozen, language_model, loss_and_gradients, with_adapters

FOLDER = Path(__file__).parent / "v2"
STATES = FOLDER / "states"
KINDS = ["fused_loss", "format_recipe", "lora", "frozen_lora", "partly_frozen"]
BUILDERS = {"layers": stored_models.Mlp, "experts": lambda: language_model("qwen3_moe")}


def stored_model(kind):
    """With the attributes that transformers and PEFT have added since, which a plain pickle lacks too."""
    stored = torch.load(FOLDER / "tuned_models.pt", weights_only=False)[kind]
    model, fresh = stored["model"], language_model("llama")
    fresh = with_adapters(fresh) if "lora" in kind else fresh
    pairs = [(model.get_submodule(name), each) for name, each in fresh.named_modules()]
    for old, new in [*pairs, (model.config, fresh.config)]:
        vars(old).update(vars(new) | vars(old))
    return stored


@pytest.mark.parametrize("kind", KINDS)
def test_a_stored_model_gives_its_loss_and_gradients(device, kind):
    """One product's last bits can move an element of the next one's operand to another FP8 code."""
    stored = stored_model(kind)
    model = stored["model"].to(device)
    loss, has_no_logits, gradients = loss_and_gradients(model)
    assert has_no_logits == stored["results"][1]
    assert relative_error(loss.cpu(), stored["results"][0].double()) < 0.01
    assert relative_error(gradients.cpu(), stored["results"][2].double()) < (
        0.02 if device == "cpu" else 0.15
    )
    rows = [
        [(each.name, each.converted, each.recipe) for each in table]
        for table in (te.report(model), stored["report"])
    ]
    assert rows[0] == rows[1]


def test_a_stored_format_recipe():
    recipe = torch.load(FOLDER / "format_recipe.pt", weights_only=False)
    assert (recipe, recipe._casts) == (FORMAT_RECIPE, FORMAT_RECIPE._casts)


@pytest.mark.parametrize("name", BUILDERS)
@pytest.mark.parametrize("saver", ["pt", "safetensors"])
def test_a_stored_frozen_state_loads(name, saver):
    load = torch.load if saver == "pt" else safetensors.torch.load_file
    model = frozen(BUILDERS[name]())
    model.load_state_dict(load(STATES / f"{name}.{saver}"))
    assert_same_state(te.revert(model).state_dict(), torch.load(STATES / f"{name}_values.pt"))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("name", BUILDERS)
def test_a_stored_distributed_checkpoint_names_its_migration_and_loads_through_it(tmp_path, name):
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    model = frozen(BUILDERS[name]())
    with pytest.raises(checkpoint.CheckpointException, match="dcp_to_torch_save"):
        checkpoint.load(model.state_dict(), checkpoint_id=STATES / f"{name}.dcp")
    dcp_to_torch_save(STATES / f"{name}.dcp", tmp_path / "state.pt")
    model.load_state_dict(torch.load(tmp_path / "state.pt"))
    assert_same_state(te.revert(model).state_dict(), torch.load(STATES / f"{name}_values.pt"))


@pytest.mark.parametrize("cure", [te.quantize_frozen, te.revert])
def test_a_stored_model_that_refused_save_pretrained_can_be_saved(tmp_path, cure):
    model = stored_model("partly_frozen")["model"]
    with pytest.raises(RuntimeError, match=cure.__name__):
        model.save_pretrained(tmp_path)
    cure(model).save_pretrained(tmp_path)
    assert_same_state(type(model).from_pretrained(tmp_path).state_dict(), te.revert(model).state_dict())
