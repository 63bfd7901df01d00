"""Compiles each block and the loss, and checks that they stay compiled."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo import maybe_mark_dynamic
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

from .definitions import Job

# Without it, Inductor guards a norm's backward on having 4096 rows or more, and chats fall on both sides.
_ANY_ROW_COUNT = "triton.mix_order_reduction_non_strict_mode"


def blocks_of(model: nn.Module) -> nn.ModuleList:
    """Those in the outermost lists. Flux has two."""
    if isinstance(model, nn.ModuleList):
        return model
    return nn.ModuleList(block for child in model.children() for block in blocks_of(child))


def _checkpointed(block: Any, hidden_states: Tensor, **inputs: Any) -> Tensor:
    return checkpoint(partial(type(block).forward, block, **inputs), hidden_states, use_reentrant=False)


def _plain(block: Any, hidden_states: Tensor, **inputs: Any) -> Tensor:
    return type(block).forward(block, hidden_states, **inputs)


def _mark_what_varies(job: Job, hidden_states: Tensor, inputs: dict[str, Any]) -> None:
    """Widths stay static, which gives better kernels than `dynamic=True`, in one compilation."""
    if job.layout == "packed":
        if "cu_seq_lens_q" in inputs:
            maybe_mark_dynamic(inputs["cu_seq_lens_q"], 0)
        return
    for tensor in (hidden_states, inputs["position_ids"], *inputs["position_embeddings"]):
        maybe_mark_dynamic(tensor, 1)
    if inputs["attention_mask"] is not None:
        maybe_mark_dynamic(inputs["attention_mask"], (2, 3))


def _compile_ragged_blocks(model: Any, job: Job) -> None:
    """The checkpoint goes inside the graph, where it skips the GEMM whose output backward does not need."""
    # With `kernels` installed, attention sets and resets a variable, which would leave the block eager.
    torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
    varies = job.layout == "padded" and _ANY_ROW_COUNT in torch._inductor.list_options()
    options: dict[str, Any] = {_ANY_ROW_COUNT: True} if varies else {}
    compiled = torch.compile(_checkpointed if job.checkpointing else _plain, dynamic=False, options=options)

    def forward(block: nn.Module, hidden_states: Tensor, **inputs: Any) -> Tensor:
        _mark_what_varies(job, hidden_states, inputs)
        return compiled(block, hidden_states, **inputs)

    for block in list[Any](blocks_of(model)):
        block.gradient_checkpointing = False
        block.forward = partial(forward, block)


def compile_blocks(model: Any, job: Job) -> None:
    if job.is_ragged:
        _compile_ragged_blocks(model, job)
        return
    for block in blocks_of(model):
        block.compile(dynamic=False)


def compile_loss(loss_function: Callable[..., Tensor], job: Job) -> Callable[..., Tensor]:
    compiled = torch.compile(loss_function, dynamic=False)

    def ragged_loss(logits: Tensor, labels: Tensor, vocab_size: int, **_: object) -> Tensor:
        if job.layout == "padded":
            maybe_mark_dynamic(logits, 1)
            maybe_mark_dynamic(labels, 1)
        return compiled(logits, labels, vocab_size)

    return ragged_loss if job.is_ragged else compiled


def compilations() -> int:
    """How many frames Dynamo has tried in this process."""
    return counters["frames"]["total"]


@contextmanager
def watch(strict: bool, whole_graphs: bool = False) -> Iterator[dict[str, int]]:
    """Around timed steps. Fills the record; if strict, raises unless they only ran compiled code."""
    record: dict[str, int] = {}
    before = compilations()
    yield record
    at_limit = sum(count for why, count in counters["unimplemented"].items() if "recompile limit" in why)
    record |= {
        "graphs": counters["stats"]["unique_graphs"],
        "graph breaks": counters["graph_break"].total(),
        "compilations while timed": compilations() - before,
        "frames left eager at the recompile limit": at_limit,
    }
    is_broken = whole_graphs and record["graph breaks"]
    if strict and (compilations() > before or at_limit or is_broken or not record["graphs"]):
        raise RuntimeError(f"the timed steps did not just run compiled code: {record}")
