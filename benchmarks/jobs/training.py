"""A job's training step, and its rehearsal for the compiler."""

import dataclasses
import gc
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from torch import Tensor

import transformer_engine_torch as te

from .batches import Batch, make_steps
from .compiling import compile_loss
from .contenders import Contender, prepare
from .definitions import Job, build_model
from .flat import flatten

Step = Callable[[list[Batch]], Tensor]  # From its microbatches to its loss.
LEARNING_RATE, MAX_GRAD_NORM, REHEARSAL_VOCABULARY = 1e-5, 1.0, 256


def feed(job: Job, contender: Contender, device: str, steps: int) -> list[list[Batch]]:
    made = make_steps(job, device, steps)
    return [[flatten(batch, job.length) for batch in step] for step in made] if contender.flat else made


def loss_of(model: Any, batch: Batch) -> Tensor:
    if "target" not in batch:
        return model(**batch).loss
    inputs = {key: value for key, value in batch.items() if key != "target"}
    return model.loss_function(model(**inputs).sample, batch["target"])


def _backward(model: Any, batch: Batch, device: str, microbatches: int) -> Tensor:
    with torch.autocast(device, torch.bfloat16):
        loss = loss_of(model, batch)
    if microbatches > 1:
        loss = loss / microbatches
    loss.backward()
    return loss.detach()


def training_step(model: Any, job: Job, device: str, our_adamw: bool = False) -> Step:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = (
        te.optim.AdamW(trained, LEARNING_RATE, max_grad_norm=MAX_GRAD_NORM if job.real else None)
        if our_adamw
        else torch.optim.AdamW(trained, LEARNING_RATE, fused=True)
    )

    def step(microbatches: list[Batch]) -> Tensor:
        first, *others = [_backward(model, batch, device, len(microbatches)) for batch in microbatches]
        if job.real and not our_adamw:
            torch.nn.utils.clip_grad_norm_(trained, MAX_GRAD_NORM)
        optimizer.step()
        optimizer.zero_grad()
        return sum(others, first)

    return step


class GraphedStep:
    """A step on these microbatches, replayed from a CUDA graph."""

    def __init__(self, step: Step, microbatches: list[Batch]) -> None:
        self.operands = step, microbatches  # A graph keeps nothing alive, and the step holds the optimizer.
        stream, self.graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step(microbatches)
        with torch.cuda.graph(self.graph, stream=stream):
            self.loss = step(microbatches)

    def __call__(self, same_microbatches: list[Batch]) -> Tensor:
        self.graph.replay()
        return self.loss.clone()


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def _rehearse_blocks(job: Job, contender: Contender, device: str) -> Callable[..., Tensor]:
    """Returns the model's own loss function.

    A first block may differ from the rest: under LoRA its input is frozen, and in Flux it is no slice.
    """
    if job.is_text:
        job = dataclasses.replace(job, config=job.config | {"vocab_size": REHEARSAL_VOCABULARY})
    first_differs = job.family == "flux" or (job.lora and not job.checkpointing)
    model = build_model(job, device, layers=2 if first_differs else 1)
    loss_function = model.loss_function
    adapted = prepare(model, job, contender)
    if job.is_text and contender.compiles_loss:
        model.loss_function = loss_function
    _backward(adapted, feed(job, contender, device, 1)[0][0], device, 1)
    return loss_function


def _rehearse_loss(loss_function: Callable[..., Tensor], job: Job, labels: Tensor) -> None:
    vocabulary = job.config["vocab_size"]
    logits = torch.randn(*labels.shape, vocabulary, dtype=torch.bfloat16, device=labels.device)
    with torch.autocast(labels.device.type, torch.bfloat16):
        loss = compile_loss(loss_function, job)(
            logits=logits.requires_grad_(), labels=labels, vocab_size=vocabulary
        )
    loss.backward()


def rehearse(name: str, job: Job, contender: Contender, device: str) -> None:
    """Compiles all that the whole model will need, in little memory, so that many can do so at once.

    Only the logits are large. A job's contenders take turns with them, and share the cached kernels.
    """
    loss_function = _rehearse_blocks(job, contender, device)
    release_memory()
    if job.is_text and contender.compiles_loss:
        with FileLock(Path(tempfile.gettempdir(), f"te-benchmark-{name}.lock")):
            labels = feed(job, contender, device, 1)[0][0]["labels"]
            _rehearse_loss(loss_function, job, labels)
            if job.layout == "padded" and job.length * job.config["vocab_size"] >= 2**31:
                # Inductor compiles the loss again when its indices need 64 bits.
                _rehearse_loss(loss_function, job, labels.new_zeros(1, job.length))
            release_memory()
