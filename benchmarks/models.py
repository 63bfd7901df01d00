"""Whole Hugging Face layers, converted with one call."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

import transformer_engine_torch as te

from . import peers
from .measure import Result, Work, label, peak_gib, race, random, step_of

BATCH, LENGTH = 4, 4096
MOE_SHAPES = [(2048, 768, 128, 8), (4096, 14336, 8, 2)]  # Hidden, intermediate, experts, top-k.


def llama_model() -> Any:
    from transformers import LlamaConfig, LlamaModel

    config = LlamaConfig(
        hidden_size=4096,
        intermediate_size=14336,
        num_attention_heads=32,
        num_key_value_heads=8,
        num_hidden_layers=4,
        max_position_embeddings=LENGTH,
        use_cache=False,
    )
    with torch.device("cuda"):
        return LlamaModel(config).to(torch.bfloat16)


def llama_step(model: Any, compiled: bool = False) -> Work:
    for layer in model.layers if compiled else []:
        layer.compile(fullgraph=True)
    tokens = torch.randint(model.config.vocab_size, (BATCH, LENGTH), device="cuda")
    dy = random(BATCH, LENGTH, model.config.hidden_size)
    return step_of(lambda: model(tokens).last_hidden_state, list(model.parameters()), dy)


def with_fused_norms(plain: nn.Module) -> nn.Module:
    """A bfloat16 copy with torch's one-kernel norms: a gain of `convert` that owes nothing to FP8."""
    model: Any = copy.deepcopy(plain)
    for name, module in list(model.named_modules()):
        if type(module).__name__.endswith("RMSNorm"):
            norm = nn.RMSNorm(module.weight.shape, module.variance_epsilon)
            norm.weight = module.weight
            model.set_submodule(name, norm)
    return model


def llama() -> Iterator[Result]:
    if not peers.available("transformers"):
        return
    plain, shape = llama_model(), label(BATCH, LENGTH)
    steps = [llama_step(each) for each in (te.convert(copy.deepcopy(plain)), plain, with_fused_norms(plain))]
    for row, (ours, theirs, fused) in (
        ("Llama step", race(*steps)),
        ("Llama step, memory", map(peak_gib, steps)),
    ):
        yield Result(row, shape, ours, theirs)
        yield Result(f"{row} (fused norms)", shape, ours, fused)


def llama_compiled() -> Iterator[Result]:
    if not (peers.available("transformers") and peers.available("torchao")):
        return
    plain = llama_model()
    theirs = llama_step(peers.torchao_copy(plain, "tensorwise"), compiled=True)
    compiled, shape = llama_step(te.convert(copy.deepcopy(plain)), compiled=True), label(BATCH, LENGTH)
    yield Result("Llama step, compiled", shape, *race(compiled, theirs))
    eager = llama_step(te.convert(plain))
    yield Result("Llama step (torchao)", shape, *race(eager, theirs))
    yield Result("Llama step, memory (torchao)", shape, peak_gib(eager), peak_gib(theirs))


def moe_block(hidden: int, intermediate: int, experts: int, top_k: int) -> nn.Module:
    from transformers import Qwen3MoeConfig
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

    config = Qwen3MoeConfig(
        hidden_size=hidden,
        moe_intermediate_size=intermediate,
        num_experts=experts,
        num_experts_per_tok=top_k,
        experts_implementation="grouped_mm",
    )
    block = Qwen3MoeSparseMoeBlock(config).to(torch.bfloat16)
    for parameter in block.parameters():
        nn.init.normal_(parameter, std=0.02)
    return block


def moe_step(block: Any, hidden: int) -> Work:
    x = random(BATCH, LENGTH, hidden, requires_grad=True)
    return step_of(lambda: block(x), [x, *block.parameters()], random(BATCH, LENGTH, hidden))


def moe() -> Iterator[Result]:
    for shape in MOE_SHAPES if peers.available("transformers") else []:
        with torch.device("cuda"):
            plain = moe_block(*shape)
        ours = moe_step(te.convert(copy.deepcopy(plain)), shape[0])
        yield Result(
            "MoE block step, memory", label(*shape), peak_gib(ours), peak_gib(moe_step(plain, shape[0]))
        )
        torch.compiler.reset()
        yield Result(
            "MoE block step",
            label(*shape),
            *race(ours, moe_step(torch.compile(plain, dynamic=False), shape[0])),
        )
