"""Stores a release's fixtures: `python tests/release/store.py FOLDER`, with that release installed.

A folder is written once, by the release that it stands for, and never again.
"""

import copy
import json
import sys
from pathlib import Path

import public_interface
import stored_calls
import stored_models
import torch
import transformers
from stored_calls import FORMATS, LAYERS, RECIPES, model_results, values
from stored_experts import Experts
from stored_models import INNER, WIDTH
from torch import nn

import transformer_engine_torch as te


def experts():
    return stored_models.Routed(Experts(transformers.PreTrainedConfig(experts_implementation="eager")))


def own_models():
    """Each with the arguments to convert it with."""
    built = te.Linear(WIDTH, INNER, recipe=te.Float8RowScaling())
    skipping = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 4))
    return {
        "linear": (nn.Linear(WIDTH, INNER), {}),
        "subclass": (stored_models.Tagged(WIDTH, INNER), {"recipe": te.Float8RowScaling()}),
        "built": (built, {"recipe": te.MXFP8BlockScaling()}),
        "delayed": (nn.Linear(WIDTH, INNER), {"recipe": te.DelayedScaling(1, 4)}),
        "skipped": (skipping, {}),
        "mlp": (stored_models.Mlp(), {}),
        "siblings": (stored_models.Siblings(), {"recipe": te.Float8BlockScaling()}),
        "norm": (nn.Sequential(stored_models.Norm(), nn.Linear(WIDTH, INNER)), {}),
        "grouped": (nn.Sequential(skipping[0], stored_models.Grouped(te.GroupedLinear(3, WIDTH, 8))), {}),
    }


def huggingface_models():
    conv1d = transformers.pytorch_utils.Conv1D
    return {
        "conv1d": (conv1d(INNER, WIDTH), {}),
        "conv1d_delayed": (conv1d(INNER, WIDTH), {"recipe": te.DelayedScaling()}),
        "experts": (experts(), {}),
        "experts_unfused": (experts(), {"recipe": te.Float8RowScaling(), "fuse": False}),
    }


def record(original, options):
    x = values((20, WIDTH), 1)
    model = te.convert(copy.deepcopy(original), min_features=8, **options)
    for factor in (3.0, 0.4):  # Gives delayed scaling a history.
        model_results(model, x * factor)
    return {
        "model": model,
        "original": original,
        "state_dict": model.state_dict(),
        "report": te.report(model),
        "x": x,
        "results": model_results(copy.deepcopy(model), x),
    }


def objects():
    x = values((5, 70), 2)
    quantized = [te.quantize(x, te.Format(block=(1, 32), scale=scale)) for scale in ("fp32", "e8m0")]
    return {
        "recipes": [*RECIPES.values(), te.DelayedScaling(2, 16, "most_recent")],
        "config": te.GemmConfig(torch.float32, True, True),
        "quantized": [(each, each.dequantize()) for each in quantized],
        "digests": {format: stored_calls.quantized_digest(format) for format in FORMATS},
        "layers": {
            (layer, recipe): stored_calls.layer_results(layer, recipe)
            for layer in LAYERS
            for recipe in RECIPES
        },
    }


def main():
    folder = Path(sys.argv[1])
    torch.manual_seed(0)
    for name, models in (("models", own_models()), ("huggingface_models", huggingface_models())):
        torch.save({kind: record(*each) for kind, each in models.items()}, folder / f"{name}.pt")
    torch.save(objects(), folder / "objects.pt")
    (folder / "interface.json").write_text(json.dumps(public_interface.describe(), indent=1) + "\n")


if __name__ == "__main__":
    main()
