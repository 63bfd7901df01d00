"""The rows of the benchmark, and the figure that each should reach."""

from typing import NamedTuple


class Target(NamedTuple):
    """Speed rows are baseline time over ours; memory rows are our peak over the baseline's."""

    against: str
    required: float | None = None
    goal: float | None = None
    is_memory: bool = False


TARGETS = {
    "quantize_pair, per tensor": Target("copy of the input", 0.57, 0.66),
    "quantize_pair, 1x128": Target("copy of the input", 0.80, 0.92),
    "gemm, per tensor": Target("torch._scaled_mm", 0.97, 1.02),
    "gemm, per tensor, fast accumulation": Target("torch._scaled_mm", 0.97, 1.02),
    "gemm, 1x128 by 128x128": Target("torch._scaled_mm", 0.97, 1.17),
    "Linear step, current scaling": Target("torchao tensorwise, compiled", 1.00, 1.06),
    "Linear step, delayed scaling": Target("torchao tensorwise, compiled", 1.03, 1.12),
    "Linear step, row scaling": Target("torchao rowwise, compiled", 1.15, 1.30),
    "Linear step, current scaling (bfloat16)": Target("nn.Linear"),
    "Linear step, delayed scaling (bfloat16)": Target("nn.Linear"),
    "Linear step, row scaling (bfloat16)": Target("nn.Linear"),
    "Linear step, block scaling": Target("nn.Linear", 1.35, 1.60),
    "Linear step, MXFP8": Target("nn.Linear", 0.70, 0.85),
    "Linear step, host cost": Target("nn.Linear", 0.60, 0.85),
    "Linear step, square layers": Target("nn.Linear"),
    "moe_permute": Target("copy of the bytes it must move", 0.65, 0.85),
    "moe_unpermute": Target("copy of the bytes it must move", 0.92, 1.00),
    "chunk sort": Target("clone", 0.93, 0.99),
    "grouped_gemm, 1x128 by 128x128": Target("torch._grouped_mm", 1.75, 2.10),
    "grouped weight gradient": Target("torch._grouped_mm", 1.30, 1.65),
    "GroupedLinear step": Target("torch._grouped_mm step", 1.20, 1.40),
    "einsum step": Target("grouped_linear on equal groups", 0.87, 1.00),
    "MoE block step": Target("bfloat16, compiled", 1.35, 1.70),
    "Llama step": Target("bfloat16, eager", 1.40, 1.60),
    "Llama step (fused norms)": Target("bfloat16 with nn.RMSNorm, eager"),
    "Llama step, compiled": Target("torchao tensorwise, compiled", 0.97, 1.05),
    "CPU gemm": Target("float32 torch.mm", 0.50, 0.80),
    "Llama step, memory": Target("bfloat16, eager", 0.85, 0.70, is_memory=True),
    "Llama step, memory (fused norms)": Target("bfloat16 with nn.RMSNorm, eager", is_memory=True),
    "MoE block step, memory": Target("bfloat16, eager", 1.00, 0.75, is_memory=True),
}

# No single shape may fall further than this short of the required figure.
SHAPE_ALLOWANCE = 0.15
