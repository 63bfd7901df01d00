"""Shows what FP8 costs each layer of a pretrained causal language model, then treats the worst layer.

    python examples/diagnose.py HuggingFaceTB/SmolLM2-135M-Instruct --text book.txt --min-features 512

That layer alone gets row scaling, and then also has its worst GEMM kept in high precision.
"""

import argparse
import dataclasses
import sys
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import transformer_engine_torch as te

ROWS = (te.Format(block=(1, None), scale="pow2"),) * 2


def parse_options(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("--text", type=Path, required=True, help="a UTF-8 text file; its start is the batch")
    parser.add_argument("--min-features", type=int, default=1024, help="narrower layers are not converted")
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--sequence-length", type=int, default=256)
    parser.add_argument("--worst", type=int, default=12, help="how many layers to show")
    parser.add_argument("--plot", type=Path, help="an image file for the plot")
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args(arguments)
    if not options.text.is_file():
        parser.error(f"--text {options.text} is not a file")
    if min(options.batch_size, options.sequence_length - 1, options.worst) < 1:
        parser.error("--batch-size and --worst must be at least 1, and --sequence-length at least 2")
    return options


def read_batch(options: argparse.Namespace) -> Tensor:
    text = options.text.read_text(encoding="utf-8", errors="replace")
    ids = AutoTokenizer.from_pretrained(options.model)(text, verbose=False)["input_ids"]
    needed = options.batch_size * options.sequence_length
    if len(ids) < needed:
        sys.exit(f"{options.text} has {len(ids)} tokens; the batch needs {needed}")
    return torch.tensor(ids[:needed], device=options.device).view(options.batch_size, -1)


def sparing_worst_gemm(layer: te.LayerDiagnosis) -> te.FormatRecipe:
    errors = [layer.output_error or 0, layer.input_gradient_error or 0, layer.weight_gradient_error or 0]
    return te.FormatRecipe(*[None if error == max(errors) else ROWS for error in errors])


def main(arguments: list[str] | None = None) -> list[te.LayerDiagnosis]:
    """Returns the worst layer's figures, at first and after each treatment."""
    options = parse_options(arguments)
    batch = read_batch(options)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).to(options.device)
    te.convert(model, min_features=options.min_features)
    if not any(layer.converted for layer in te.report(model)):
        sys.exit(f"Nothing was converted; try a --min-features below {options.min_features}.")

    def step() -> Tensor:
        return model(input_ids=batch, labels=batch, use_cache=False).loss

    layers = te.diagnose(model, step)
    print(f"The worst of {len(layers)} layers:\n{layers[: options.worst]}", flush=True)
    if options.plot:
        layers[: options.worst].plot().savefig(options.plot, dpi=100)

    worst, stages = layers[0], layers[:1]
    recipes = {"row scaling": te.Float8RowScaling(), "and one exact GEMM": sparing_worst_gemm(worst)}
    for label, recipe in recipes.items():
        te.convert(model, recipe, filter_fn=lambda _, name: name == worst.name)
        treated = next(layer for layer in te.diagnose(model, step) if layer.name == worst.name)
        stages.append(dataclasses.replace(treated, note=label))
    print(f"\nThe worst layer, treated:\n{stages}")
    return stages


if __name__ == "__main__":
    main()
