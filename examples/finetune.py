"""Fine-tunes a pretrained causal language model on a text file, in bfloat16 and in FP8, and compares them.

    python examples/finetune.py distilbert/distilgpt2 --text book.txt --min-features 512

Both runs start from the same weights and see the same batches. Weights are float32, under bfloat16 autocast.
"""

import argparse
import gc
import statistics
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import transformer_engine_torch as te

RECIPES = {
    "current": te.Float8CurrentScaling(),
    "delayed": te.DelayedScaling(),
    "row": te.Float8RowScaling(),
    "block": te.Float8BlockScaling(),
    "mxfp8": te.MXFP8BlockScaling(),
}


class Run(NamedTuple):
    losses: list[float]
    tokens_per_second: float
    peak_bytes: int | None


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return int(text)


def parse_options(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("--text", type=Path, required=True, help="a UTF-8 text file to train on")
    parser.add_argument("--recipe", choices=RECIPES, help="default: that of te.convert")
    parser.add_argument("--min-features", type=positive, default=1024, help="narrower layers stay bfloat16")
    parser.add_argument("--steps", type=positive, default=100)
    parser.add_argument("--batch-size", type=positive, default=8)
    parser.add_argument("--sequence-length", type=positive, default=256)
    parser.add_argument("--learning-rate", type=float, default=5e-5)
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--save", type=Path, help="a folder for the FP8 run's model, an ordinary checkpoint")
    options = parser.parse_args(arguments)
    if not options.text.is_file():
        parser.error(f"--text {options.text} is not a file")
    if options.sequence_length < 2:
        parser.error("--sequence-length must be at least 2")
    return options


def make_batches(tokenizer: Any, options: argparse.Namespace) -> Tensor:
    """[steps, batch size, sequence length] token ids, from random places in the text."""
    text = options.text.read_text(encoding="utf-8", errors="replace")
    ids = torch.tensor(tokenizer(text, verbose=False)["input_ids"], dtype=torch.int64)
    if len(ids) < options.sequence_length:
        sys.exit(f"{options.text} has {len(ids)} tokens; --sequence-length needs {options.sequence_length}")
    windows = ids.unfold(0, options.sequence_length, 1)
    generator = torch.Generator().manual_seed(0)
    return windows[torch.randint(len(windows), (options.steps, options.batch_size), generator=generator)]


def load_model(options: argparse.Namespace, fp8: bool) -> Any:
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    longest = getattr(model.config, "max_position_embeddings", None)
    if longest is not None and options.sequence_length > longest:
        sys.exit(f"--sequence-length is {options.sequence_length}; the model takes at most {longest}")
    if fp8:
        te.convert(model, RECIPES.get(options.recipe), min_features=options.min_features, fuse_loss=True)
        report = te.report(model)
        print(report)
        if not any(layer.converted for layer in report):
            sys.exit(f"Nothing was converted; try a --min-features below {options.min_features}.")
    return model.to(options.device).train()


def train(label: str, model: Any, batches: Tensor, options: argparse.Namespace) -> Run:
    device, on_gpu = options.device, options.device.type == "cuda"
    optimizer = torch.optim.AdamW(model.parameters(), lr=options.learning_rate, fused=True)
    torch.manual_seed(0)
    if on_gpu:
        torch.cuda.reset_peak_memory_stats(device)
    losses, seconds = [], []
    for step, batch in enumerate(batches.to(device), 1):
        start = time.perf_counter()
        with torch.autocast(device.type, torch.bfloat16):
            loss = model(input_ids=batch, labels=batch, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
        if step % max(len(batches) // 10, 1) == 0:
            print(f"{label} step {step}/{len(batches)}: loss {losses[-1]:.4f}", flush=True)
    peak = torch.cuda.max_memory_allocated(device) if on_gpu else None
    return Run(losses, batches[0].numel() / statistics.median(seconds), peak)


def print_summary(runs: dict[str, Run]) -> None:
    """The final loss is the mean over the last tenth of the steps."""
    print(f"\n{'':<9}{'first loss':>12}{'final loss':>12}{'tokens/s':>12}{'peak GiB':>12}")
    for label, (losses, speed, peak) in runs.items():
        final = statistics.mean(losses[-max(len(losses) // 10, 1) :])
        memory = "-" if peak is None else f"{peak / 2**30:.2f}"
        print(f"{label:<9}{losses[0]:>12.4f}{final:>12.4f}{speed:>12.0f}{memory:>12}")


def main(arguments: list[str] | None = None) -> dict[str, Run]:
    options = parse_options(arguments)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    batches = make_batches(tokenizer, options)
    runs = {}
    for label in ("fp8", "bfloat16"):  # FP8 first, so that converting nothing fails at once.
        model = load_model(options, label == "fp8")
        runs[label] = train(label, model, batches, options)
        if label == "fp8" and options.save:
            model.save_pretrained(options.save)
            tokenizer.save_pretrained(options.save)
        del model
        gc.collect()
    print_summary(runs)
    return runs


if __name__ == "__main__":
    main()
