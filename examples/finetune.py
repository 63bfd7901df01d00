"""Fine-tunes a pretrained causal language model on a text file, in bfloat16 and in FP8, and compares them.

    python examples/finetune.py distilbert/distilgpt2 --text book.txt --min-features 512
    python examples/finetune.py Qwen/Qwen3-0.6B --text book.txt --lora --save-fp8 tuned

Both runs use transformers' Trainer, under bfloat16 autocast and with te.optim.AdamW. They start from the
same weights and see the same batches, and the FP8 run calls te.prepare.
The weights have --dtype. With --lora the adapters are float32, and the other weights bfloat16 or stored in
FP8. The model may be an FP8 checkpoint.
"""

import argparse
import gc
import importlib.util
import math
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    FineGrainedFP8Config,
    Trainer,
    TrainingArguments,
)
from transformers.utils import cached_file

import transformer_engine_torch as te

RECIPES = {
    "token": te.Float8TokenScaling(),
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
    perplexities: dict[str, float]


class InOrder(torch.utils.data.IterableDataset[dict[str, Tensor]]):
    def __init__(self, rows: Tensor) -> None:
        self.rows = rows

    def __iter__(self) -> Iterator[dict[str, Tensor]]:
        return ({"input_ids": row, "labels": row} for row in self.rows)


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
    parser.add_argument(
        "--dtype", choices=["float32", "bfloat16"], default="float32", help="of the weights, without --lora"
    )
    parser.add_argument("--steps", type=positive, default=100)
    parser.add_argument("--batch-size", type=positive, default=8)
    parser.add_argument("--sequence-length", type=positive, default=256)
    parser.add_argument("--learning-rate", type=float, help="default: 5e-5, or 2e-4 with --lora")
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument("--save", type=Path, help="a folder for the FP8 run's model, an ordinary checkpoint")
    parser.add_argument("--save-fp8", type=Path, help="a folder for the FP8 run's model, an FP8 checkpoint")
    parser.add_argument(
        "--lora", type=positive, nargs="?", const=16, metavar="RANK", help="train only adapters; rank 16"
    )
    parser.add_argument(
        "--eval-text", type=Path, help="a text file on which to measure each stage's perplexity"
    )
    options = parser.parse_args(arguments)
    for flag, file in ("--text", options.text), ("--eval-text", options.eval_text):
        if file and not file.is_file():
            parser.error(f"{flag} {file} is not a file")
    for flag, folder in ("--save", options.save), ("--save-fp8", options.save_fp8):
        if folder and folder.is_file():
            parser.error(f"{flag} {folder} is a file, not a folder")
    if options.save_fp8 and options.save_fp8.resolve() in [
        Path(folder).resolve() for folder in (options.model, options.save) if folder
    ]:
        parser.error("--save-fp8 needs another folder than the model's and that of --save")
    if options.save_fp8 and holds_other_weights(options.save_fp8):
        parser.error(f"--save-fp8 {options.save_fp8} holds an adapter, or weights that are not FP8")
    if options.lora and options.recipe not in (None, "block"):
        parser.error("--lora stores weights in FP8, which uses --recipe block")
    if options.lora and not importlib.util.find_spec("peft"):
        parser.error("--lora needs PEFT: pip install 'te-torch-fp8[lora]'")
    if options.learning_rate is None:
        options.learning_rate = 2e-4 if options.lora else 5e-5
    if options.sequence_length < 2:
        parser.error("--sequence-length must be at least 2")
    return options


def read_tokens(tokenizer: Any, file: Path, length: int) -> Tensor:
    text = file.read_text(encoding="utf-8", errors="replace")
    ids = torch.tensor(tokenizer(text, verbose=False)["input_ids"], dtype=torch.int64)
    if len(ids) < length:
        sys.exit(f"{file} has {len(ids)} tokens; --sequence-length needs {length}")
    return ids


def make_rows(tokenizer: Any, options: argparse.Namespace) -> Tensor:
    """[steps * batch size, sequence length] token ids, from random places in the text."""
    length = options.sequence_length
    windows = read_tokens(tokenizer, options.text, length).unfold(0, length, 1)
    generator = torch.Generator().manual_seed(0)
    return windows[torch.randint(len(windows), (options.steps * options.batch_size,), generator=generator)]


def make_held_out(tokenizer: Any, options: argparse.Namespace) -> list[Tensor]:
    """Batches of consecutive windows of --eval-text, or none."""
    if not options.eval_text:
        return []
    length = options.sequence_length
    windows = read_tokens(tokenizer, options.eval_text, length).unfold(0, length, length)
    return list(windows.to(options.device).split(options.batch_size))


def is_quantized(name: str) -> bool:
    """ModelOpt says so in a file of its own."""
    if getattr(AutoConfig.from_pretrained(name), "quantization_config", None):
        return True
    try:
        return bool(cached_file(name, "hf_quant_config.json"))
    except OSError:
        return False


def holds_other_weights(folder: Path) -> bool:
    """The usual reasons for which te.save_fp8 would refuse the folder, once training is over."""
    has_weights = any(folder.glob("*.safetensors")) or any(folder.glob("pytorch_model*"))
    is_fp8 = (folder / "config.json").exists() and is_quantized(str(folder))
    return any(folder.glob("adapter_*")) or (has_weights and not is_fp8)


def open_model(options: argparse.Namespace, keep_fp8: bool) -> Any:
    dtype = torch.bfloat16 if options.lora else getattr(torch, options.dtype)
    if not is_quantized(options.model):
        return AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype)
    model = te.load_fp8(options.model, dtype=dtype)
    return model if keep_fp8 else te.revert(model).requires_grad_()


def with_adapters(model: Any, rank: int) -> Any:
    import peft

    torch.manual_seed(0)
    return peft.get_peft_model(
        model, peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
    )


def load_model(options: argparse.Namespace, fp8: bool) -> Any:
    model = open_model(options, keep_fp8=fp8 and bool(options.lora))
    longest = getattr(model.config, "max_position_embeddings", None)
    if longest is not None and options.sequence_length > longest:
        sys.exit(f"--sequence-length is {options.sequence_length}; the model takes at most {longest}")
    if options.lora:
        model = with_adapters(model, options.lora)
    if fp8:
        te.convert(model, RECIPES.get(options.recipe), min_features=options.min_features, fuse_loss=True)
        if not any(layer.converted for layer in te.report(model)):
            print(te.report(model))
            sys.exit(f"Nothing was converted; try a --min-features below {options.min_features}.")
        if options.lora:
            te.quantize_frozen(model)
    return model.to(options.device)


def measure(stage: str, model: Any, held_out: list[Tensor]) -> dict[str, float]:
    """The stage's perplexity, if there is a text to measure it on."""
    if not held_out:
        return {}
    model.eval()
    with torch.no_grad(), torch.autocast(held_out[0].device.type, torch.bfloat16):
        total = sum(model(input_ids=batch, labels=batch).loss.item() * len(batch) for batch in held_out)
    perplexity = math.exp(total / sum(map(len, held_out)))
    print(f"perplexity {stage}: {perplexity:.2f}", flush=True)
    return {stage: perplexity}


def new_trainer(model: Any, rows: Tensor, folder: str, options: argparse.Namespace) -> Any:
    settings = TrainingArguments(
        folder,
        max_steps=options.steps,
        per_device_train_batch_size=options.batch_size,
        learning_rate=options.learning_rate,
        lr_scheduler_type="constant",
        weight_decay=0.01,
        bf16=True,
        use_cpu=options.device == "cpu",
        logging_steps=max(options.steps // 10, 1),
        save_strategy="no",
    )
    return Trainer(model, settings, train_dataset=InOrder(rows))


def train(fp8: bool, model: Any, rows: Tensor, held_out: list[Tensor], options: argparse.Namespace) -> Run:
    on_gpu = options.device == "cuda"
    perplexities = measure("before training", model, held_out)
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    with tempfile.TemporaryDirectory() as folder:
        trainer = new_trainer(model, rows, folder, options)
        if fp8:
            te.prepare(trainer)
        else:  # Torch's AdamW would round the updates of bfloat16 weights away.
            trainer.optimizer_cls_and_kwargs = te.optim.AdamW, {"lr": options.learning_rate}
        seconds = trainer.train().metrics["train_runtime"]
    peak = torch.cuda.max_memory_allocated() if on_gpu else None
    trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False)  # Takes the trainer's autocast off.
    if fp8:
        print(te.report(model))  # It says what ran.
    perplexities |= measure("after training", model, held_out)
    losses = [log["loss"] for log in trainer.state.log_history if "loss" in log]
    return Run(losses, rows.numel() / seconds, peak, perplexities)


def save(model: Any, tokenizer: Any, held_out: list[Tensor], options: argparse.Namespace) -> dict[str, float]:
    """Gives the perplexities of what it saved."""
    layers = {model.get_submodule(layer.name) for layer in te.report(model) if layer.converted}
    model = te.revert(model.float())  # A merge in bfloat16 would round small updates away.
    if options.lora:
        model = model.merge_and_unload()
    perplexities = measure("merged" if options.lora else "reverted", model, held_out)
    if options.save:
        model.save_pretrained(options.save)
        tokenizer.save_pretrained(options.save)
    if options.save_fp8:
        te.convert(model, filter_fn=lambda layer, name: layer in layers)
        if options.lora:
            te.quantize_frozen(model)  # While the merged weights are still float32.
        for name, parameter in model.named_parameters():
            if not name.endswith(("correction_bias", "expert_bias")):  # A router's bias needs float32.
                parameter.data = parameter.data.bfloat16()
        te.save_fp8(model, options.save_fp8)
        tokenizer.save_pretrained(options.save_fp8)
    if options.save_fp8 and held_out:
        model.cpu()
        method = FineGrainedFP8Config(dequantize=True)
        model = AutoModelForCausalLM.from_pretrained(options.save_fp8, quantization_config=method)
        perplexities |= measure("reopened in transformers", model.to(options.device), held_out)
    return perplexities


def print_summary(runs: dict[str, Run]) -> None:
    """Each loss is the mean over a tenth of the steps. The speed includes the first step."""
    print(f"\n{'':<9}{'first loss':>12}{'final loss':>12}{'tokens/s':>12}{'peak GiB':>12}")
    for label, (losses, speed, peak, _) in runs.items():
        memory = "-" if peak is None else f"{peak / 2**30:.2f}"
        print(f"{label:<9}{losses[0]:>12.4f}{losses[-1]:>12.4f}{speed:>12.0f}{memory:>12}")


def main(arguments: list[str] | None = None) -> dict[str, Run]:
    options = parse_options(arguments)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    rows, held_out = make_rows(tokenizer, options), make_held_out(tokenizer, options)
    runs = {}
    for label in ("fp8", "bfloat16"):  # FP8 first, so that converting nothing fails at once.
        model = load_model(options, label == "fp8")
        runs[label] = train(label == "fp8", model, rows, held_out, options)
        if label == "fp8" and (options.save or options.save_fp8):
            runs[label].perplexities.update(save(model, tokenizer, held_out, options))
        del model
        gc.collect()
    print_summary(runs)
    return runs


if __name__ == "__main__":
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")  # Trainer would split each batch over all GPUs.
    main()
