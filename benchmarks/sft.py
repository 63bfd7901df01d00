"""TRL's SFTTrainer with its defaults, on the model and the chats of the job chat-1.7b.

    python -m benchmarks.sft
    python -m benchmarks.sft --only plain te.prepare --json sft.json

Each contender has a process of its own and the same batches. The trainer logs every ten steps, and waits for
the GPU then. The first interval warms up, and the speed is the median of the next ones.
"""

import argparse
import dataclasses
import itertools
import json
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers

import transformer_engine_torch as te

from .jobs.batches import PROMPT_PERCENT, SEED, chat_length
from .jobs.definitions import JOBS, Job, build_model

CONTENDERS: dict[str, dict[str, bool]] = {
    "plain": {},
    "liger": {"use_liger_kernel": True},
    "torch_compile": {"torch_compile": True},
    "te.prepare": {},
}
_TINY = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "head_dim": 8, "vocab_size": 64}


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


class Clock(transformers.TrainerCallback):  # type: ignore[misc]
    """Notes the time and the tokens at each log."""

    def __init__(self) -> None:
        self.peak_bytes = 0
        self.marks: list[tuple[float, float]] = []

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if "loss" not in kwargs["logs"]:  # The summary, at the end.
            return
        self.marks.append((now(), kwargs["logs"]["num_tokens"]))
        if torch.cuda.is_available():
            self.peak_bytes = torch.cuda.max_memory_allocated()


def new_data(job: Job, steps: int) -> Any:
    import datasets

    rng, vocabulary = random.Random(SEED), range(job.config["vocab_size"])
    lengths = [chat_length(job.length, rng) for _ in range(steps * job.rows)]
    masks = [[int(100 * place >= PROMPT_PERCENT * length) for place in range(length)] for length in lengths]
    ids = [rng.choices(vocabulary, k=length) for length in lengths]
    return datasets.Dataset.from_dict({"input_ids": ids, "completion_mask": masks})


def new_tokenizer() -> Any:
    """The chats are token ids already, so it only names the padding."""
    import tokenizers

    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"pad": 0, "end": 1}, "pad"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="pad", eos_token="end")


def figures(clock: Clock, trainer: Any) -> dict[str, float]:
    spans = [(end[0] - start[0], end[1] - start[1]) for start, end in itertools.pairwise(clock.marks)]
    steps = trainer.args.logging_steps
    found = {
        "tokens/s": statistics.median(tokens / seconds for seconds, tokens in spans),
        "step ms": 1e3 * statistics.median(seconds for seconds, _ in spans) / steps,
        "last loss": trainer.state.log_history[-2]["loss"],
    }
    if clock.peak_bytes:
        found["peak GiB"] = clock.peak_bytes / 2**30
    return found


def run(name: str, intervals: int, is_tiny: bool) -> dict[str, float]:
    import trl

    job, on_gpu, clock = JOBS["chat-1.7b"], torch.cuda.is_available(), Clock()
    job = dataclasses.replace(job, checkpointing=False)  # The trainer turns it on.
    job = dataclasses.replace(job, config=job.config | _TINY, length=32) if is_tiny else job
    torch.manual_seed(SEED)
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True, "use_cpu": not on_gpu}
        settings = trl.SFTConfig(folder, completion_only_loss=True, **quiet, **CONTENDERS[name])
        settings.max_steps = (intervals + 1) * int(settings.logging_steps)
        trainer = trl.SFTTrainer(
            build_model(job, "cuda" if on_gpu else "cpu"),
            args=settings,
            train_dataset=new_data(job, settings.max_steps),
            processing_class=new_tokenizer(),
            callbacks=[clock],
        )
        if name == "te.prepare":
            te.prepare(trainer, min_features=1 if is_tiny else 1024)
        trainer.train()
    if name == "te.prepare":
        print(te.report(trainer.model))
    return figures(clock, trainer)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--intervals", type=int, choices=range(1, 100), default=3, metavar="N", help="timed")
    parser.add_argument("--tiny", action="store_true", help="a toy model, to try the program out")
    parser.add_argument("--json", type=Path, help="a file for the figures")
    options, results = parser.parse_args(), {}
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # Or TRL would report each run.
    for name in options.only:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            outcome = pool.submit(run, name, options.intervals, options.tiny)
        if error := outcome.exception():
            print(f"{name} failed: {error!r}\n{error.__cause__ or ''}", flush=True)
            continue
        results[name] = outcome.result()
        if options.json:
            options.json.write_text(json.dumps(results, indent=1))
    for name, found in results.items():
        print(f"{name:<14}" + ", ".join(f"{value:.5g} {unit}" for unit, value in found.items()))
    raise SystemExit(len(results) < len(options.only))


if __name__ == "__main__":
    main()
