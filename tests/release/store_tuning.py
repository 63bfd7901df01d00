"""As store.py, for what a fine-tune leaves: `python tests/release/store_tuning.py FOLDER`, once a folder."""

import copy
import sys
from pathlib import Path

import safetensors.torch
import stored_models
import torch
from stored_tuning import FORMAT_RECIPE, frozen, language_model, loss_and_gradients, with_adapters
from torch.distributed import checkpoint

import transformer_engine_torch as te


def models():
    def converted(recipe=None, **options):
        return te.convert(language_model("llama"), recipe, min_features=8, **options)

    partly_frozen = frozen(language_model("llama"))
    partly_frozen.model.norm.requires_grad_()
    return {
        "fused_loss": converted(fuse_loss=True),
        "format_recipe": converted(FORMAT_RECIPE, fuse_loss=True),
        "lora": with_adapters(converted()),
        "frozen_lora": te.quantize_frozen(with_adapters(converted(fuse_loss=True))),
        "partly_frozen": partly_frozen,
    }


def record(model):
    return {"model": model, "report": te.report(model), "results": loss_and_gradients(copy.deepcopy(model))}


def store_states(folder, name, model):
    """The state in each of three savers' files, and the values that it stands for."""
    torch.save(model.state_dict(), folder / f"{name}.pt")
    safetensors.torch.save_file(model.state_dict(), folder / f"{name}.safetensors")
    checkpoint.save(model.state_dict(), checkpoint_id=folder / f"{name}.dcp")
    torch.save(te.revert(model).state_dict(), folder / f"{name}_values.pt")


def main():
    folder = Path(sys.argv[1])
    torch.manual_seed(0)
    torch.save({kind: record(each) for kind, each in models().items()}, folder / "tuned_models.pt")
    torch.save(FORMAT_RECIPE, folder / "format_recipe.pt")
    (folder / "states").mkdir()
    store_states(folder / "states", "layers", frozen(stored_models.Mlp()))
    store_states(folder / "states", "experts", frozen(language_model("qwen3_moe")))


if __name__ == "__main__":
    main()
