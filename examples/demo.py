"""Trains one small transformer in bfloat16 and in FP8, from the same weights on the same batches.

Fails if nothing was converted, or if the final losses are more than 2% apart.
"""

import argparse
import gc
from dataclasses import dataclass
from pathlib import Path

import torch
from demo_data import cut_batches, standard_library_text
from demo_model import WINDOW, Shape, Transformer
from demo_training import Run, train
from matplotlib.figure import Figure
from torch import Tensor

import transformer_engine_torch as te

TOLERANCE = 0.02
RECIPES = {
    "token": te.Float8TokenScaling(),
    "current": te.Float8CurrentScaling(),
    "delayed": te.DelayedScaling(),
    "row": te.Float8RowScaling(),
    "block": te.Float8BlockScaling(),
    "mxfp8": te.MXFP8BlockScaling(),
}


@dataclass(frozen=True)
class Setup:
    shape: Shape
    rows: int
    length: int
    steps: int
    learning_rate: float


SETUPS = {
    "cuda": Setup(Shape(layers=2, width=3072, heads=24, hidden=8192), 64, 256, 200, 1e-4),
    "cpu": Setup(Shape(layers=2, width=128, heads=4, hidden=256), 8, 64, 150, 3e-3),
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipe", choices=[*RECIPES, "all"], help="default: token, or block with --moe")
    parser.add_argument("--moe", action="store_true", help="make each MLP a mixture of experts")
    parser.add_argument("--text", type=Path, metavar="FILE", help="default: Python's standard library")
    parser.add_argument("--steps", type=int, help="of each run")
    parser.add_argument("--output", type=Path, default=Path("demo.png"), help="default: %(default)s")
    parser.add_argument(
        "--device", choices=list(SETUPS), default="cuda" if torch.cuda.is_available() else "cpu"
    )
    arguments = parser.parse_args()
    if arguments.steps is not None and arguments.steps < 1:
        parser.error(f"--steps is {arguments.steps}; it must be at least 1")
    if arguments.text and not arguments.text.is_file():
        parser.error(f"--text is {arguments.text}, which is not a file")
    if not arguments.output.parent.is_dir():
        parser.error(f"--output is in {arguments.output.parent}, which is not a folder")
    if arguments.device == "cuda" and not (torch.cuda.is_available() and te.build_info()["cuda"]):
        parser.error("the GPU run needs a GPU and a build made with nvcc; try --device cpu")
    return arguments


def load_batches(file: Path | None, setup: Setup, steps: int) -> Tensor:
    text, length = file.read_bytes() if file else standard_library_text(), setup.length + WINDOW
    if len(text) < length:
        raise SystemExit(f"the text has {len(text)} bytes; it needs at least {length}")
    batches = cut_batches(text, steps, setup.rows, length)
    print(f"{steps} steps of {setup.rows * setup.length:,} tokens: ", end="")
    print(f"{batches.numel() / len(text):.2f} passes over {len(text):,} bytes")
    return batches


def convert(model: Transformer, recipe: te.recipe.Recipe, min_features: int) -> None:
    te.convert(model, recipe, min_features=min_features)
    if not any(layer.converted for layer in te.report(model)):
        raise SystemExit(f"{te.report(model)}\nnothing was converted")
    # Only dense layers hold a history.
    model.loss_recipe = RECIPES["token"] if isinstance(recipe, te.DelayedScaling) else recipe
    for mixture in model.mixtures():
        mixture.recipe = model.loss_recipe
    if model.mixtures():
        print(f"The experts call te.moe_mlp with {model.mixtures()[0].recipe}.")


def run(recipe: str | None, setup: Setup, moe: bool, batches: Tensor) -> Run:
    gc.collect()  # The previous model must not count towards this one's memory.
    torch.manual_seed(0)
    with batches.device:
        model = Transformer(setup.shape, moe)
    if recipe:
        convert(model, RECIPES[recipe], setup.shape.width)
        print(f"FP8 {recipe} is {te.support(RECIPES[recipe], batches.device)} here.", flush=True)
    name = f"FP8 {recipe}" if recipe else "bfloat16"
    result = train(name, model, batches, setup.learning_rate, setup.rows * setup.length)
    if recipe:
        print(f"{te.report(model)}\n")
    return result


def loss_gap(result: Run, baseline: Run) -> float:
    return result.final_loss / baseline.final_loss - 1


def print_table(runs: list[Run], memory_title: str) -> None:
    print(f"\n{'':12}{'final loss':>12}{'gap':>9}{'tokens/s':>12}{'speed':>8}{memory_title:>22}")
    for result in runs:
        loss = f"{result.final_loss:12.4f}{loss_gap(result, runs[0]):+9.2%}"
        speed = (
            f"{result.tokens_per_second:12,.0f}{result.tokens_per_second / runs[0].tokens_per_second:7.2f}x"
        )
        print(f"{result.name:12}{loss}{speed}{result.peak_bytes / 2**30:18.2f} GiB")


def plot(runs: list[Run], title: str, output: Path) -> None:
    """The curves nearly coincide, so a second panel shows their gaps."""
    figure = Figure(figsize=(8, 6), layout="constrained")
    curves, gaps = figure.subplots(2, sharex=True, height_ratios=[2, 1])
    for result in runs:
        curves.plot(result.losses, linewidth=1, label=f"{result.name}: {result.final_loss:.3f}")
        gaps.plot(100 * (result.losses / runs[0].losses - 1), linewidth=1)
    curves.set(title=title, ylabel="loss (nats a byte)")
    curves.legend(title="final loss")
    gaps.set(xlabel="step", ylabel="gap to bfloat16 (%)")
    figure.savefig(output, dpi=120)


def main() -> None:
    arguments = parse_arguments()
    setup, on_gpu = SETUPS[arguments.device], arguments.device == "cuda"
    title = (
        f"{setup.shape.layers} {'MoE' if arguments.moe else 'dense'} layers, {setup.shape.width} wide, on "
    )
    title += torch.cuda.get_device_name() if on_gpu else "the CPU"
    print(title)
    batches = load_batches(arguments.text, setup, arguments.steps or setup.steps).to(arguments.device)
    choice = arguments.recipe or ("block" if arguments.moe else "token")
    recipes = list(RECIPES) if choice == "all" else [choice]
    runs = [run(recipe, setup, arguments.moe, batches) for recipe in (None, *recipes)]
    print_table(runs, "peak memory" if on_gpu else "process peak memory")
    if not on_gpu:
        print("These speeds say nothing of a GPU: a CPU emulates FP8, and often bfloat16 too.")
    plot(runs, title, arguments.output)
    print(f"\nThe loss curves are in {arguments.output}.")
    if apart := [result.name for result in runs[1:] if not abs(loss_gap(result, runs[0])) <= TOLERANCE]:
        raise SystemExit(f"{', '.join(apart)} ended more than {TOLERANCE:.0%} from bfloat16")


if __name__ == "__main__":
    main()
