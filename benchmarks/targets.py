"""The rows of the benchmark, and the figure that each should reach."""

from typing import NamedTuple


class Target(NamedTuple):
    """Speed rows are baseline time over ours; memory rows are our peak over the baseline's."""

    against: str
    required: float | None = None
    goal: float | None = None
    is_memory: bool = False
    allowance: float = 0.15  # How far a single shape may fall short of the required figure.


TARGETS = {
    "quantize_pair, per tensor": Target("copy of the input", 0.57, 0.66),
    "quantize_pair, 1x128": Target("copy of the input", 0.80, 0.92),
    "gemm, per tensor": Target("torch._scaled_mm", 0.97, 1.02),
    "gemm, per tensor, fast accumulation": Target("torch._scaled_mm", 0.97, 1.02),
    "gemm, 1x128 by 128x128": Target("torch._scaled_mm", 1.05, 1.17),
    "Linear step, current scaling": Target("torchao tensorwise, compiled", 1.00, 1.12),
    "Linear step, delayed scaling": Target("torchao tensorwise, compiled", 1.03, 1.12),
    "Linear step, row scaling": Target("torchao rowwise, compiled", 1.15, 1.30),
    "Linear step, current scaling (bfloat16)": Target("nn.Linear"),
    "Linear step, delayed scaling (bfloat16)": Target("nn.Linear"),
    "Linear step, row scaling (bfloat16)": Target("nn.Linear"),
    "Linear step, block scaling": Target("nn.Linear", 1.30, 1.55),
    "Linear step, MXFP8": Target("nn.Linear", 0.70, 0.85),
    "Linear step, host cost": Target("nn.Linear", 0.60, 0.85),
    "Host time, Linear": Target("bfloat16, eager", 0.85, 1.10),
    "Host time, LlamaMLP": Target("bfloat16, eager", 1.20, 1.80),
    "Host time, MoE block": Target("bfloat16, eager", 1.80, 2.50),
    "Host time, LlamaModel": Target("bfloat16, eager", 2.20, 3.20),
    "Host time, LlamaModel with gradient checkpointing": Target("bfloat16, eager", 2.60, 4.00),
    "Host time, LlamaModel, one token": Target("bfloat16, eager", 0.95, 1.40),
    "Linear step, square layers": Target("nn.Linear"),
    "moe_permute": Target("copy of the bytes it must move", 0.83, 0.95),
    "moe_unpermute": Target("copy of the bytes it must move", 0.92, 1.00),
    "chunk sort": Target("clone", 0.93, 0.99),
    "grouped_gemm, 1x128 by 128x128": Target("torch._grouped_mm", 1.95, 2.15),
    "grouped weight gradient": Target("torch._grouped_mm", 1.30, 1.65),
    "GroupedLinear step": Target("torch._grouped_mm step", 1.20, 1.50),
    "Linear step, dequantized engine": Target("nn.Linear", 0.75, 0.88),
    "GroupedLinear step, portable engine": Target("torch._grouped_mm step", 0.55, 0.80),
    "Linear step, current scaling, sharing": Target("the same with the whole GPU"),
    "Linear step, block scaling, sharing": Target("the same with the whole GPU"),
    "GroupedLinear step, sharing": Target("the same with the whole GPU"),
    "einsum step": Target("grouped_linear on equal groups", 0.87, 1.00),
    "MoE block step": Target("bfloat16, compiled", 1.50, 1.80),
    "Llama step": Target("bfloat16, eager", 1.40, 1.60),
    "Llama step (fused norms)": Target("bfloat16 with nn.RMSNorm, eager"),
    "Llama step, compiled": Target("torchao tensorwise, compiled", 0.97, 1.05),
    "Llama step (torchao)": Target("torchao tensorwise, compiled", 1.10, 1.20),
    "linear_cross_entropy step": Target("compiled", 1.20, 1.40),
    "linear_cross_entropy step, FP8 logits": Target("compiled", 1.45, 1.75),
    "AdamW with clipping, bfloat16": Target("copy of 16 bytes a parameter", 0.85, 0.97),
    "AdamW with clipping, float32": Target("copy of 32 bytes a parameter", 0.85, 0.97),
    "AdamW with clipping, bfloat16 (torch)": Target("fused AdamW and clip_grad_norm_"),
    "AdamW with clipping, float32 (torch)": Target("fused AdamW and clip_grad_norm_"),
    "Host time, AdamW": Target("1 ms", 1, 1),
    "Host time, AdamW (torch)": Target("fused AdamW and clip_grad_norm_"),
    "generate, frozen weights": Target("bfloat16, eager"),
    "generate, default recipe, eval mode": Target("bfloat16, eager"),
    "generate, Float8Backward, training mode": Target("bfloat16, eager"),
    "CPU gemm": Target("float32 torch.mm", 0.50, 0.80),
    "Llama step, memory": Target("bfloat16, eager", 0.85, 0.70, is_memory=True),
    "Llama step, memory (fused norms)": Target("bfloat16 with nn.RMSNorm, eager", is_memory=True),
    "Llama step, memory (torchao)": Target("torchao tensorwise, compiled", 1.00, 0.85, is_memory=True),
    "MoE block step, memory": Target("bfloat16, eager", 1.00, 0.75, is_memory=True),
    "linear_cross_entropy, scratch": Target("compiled", 0.85, 0.50, is_memory=True, allowance=1),
    "linear_cross_entropy, scratch for 10x the tokens": Target("4 GiB", 1, 1, is_memory=True, allowance=0),
}

# The most that each of host.py's counts should be.
BUDGETS = {
    "Native calls, Linear": 2,
    "Native calls, LlamaMLP": 2,
    "Native calls, MoE block": 2,
    "Native calls, LlamaModel": 6,
    "Native calls, LlamaModel with gradient checkpointing": 8,
    "Autograd nodes, Llama block": 1,
}
