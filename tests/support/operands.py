"""Operands for the tests of dense and grouped products."""

import torch
from common import uneven
from reference import E4M3, E5M2, MX, PER_ROW, PER_TENSOR, TILE_128, VECTOR_128

import transformer_engine_torch as te

GRADIENT = (E5M2, (None, None), "fp32")
PAIRS = {
    "tensor": (PER_TENSOR, PER_TENSOR),
    "e5m2-e4m3": (GRADIENT, PER_TENSOR),
    "e4m3-e5m2": (PER_TENSOR, GRADIENT),
    "e5m2-e5m2": (GRADIENT, GRADIENT),
    "row": (PER_ROW, PER_ROW),
    "row-tensor": ((E4M3, (1, None), "fp32"), PER_TENSOR),
    "vector-tile": (VECTOR_128, TILE_128),
    "tile-vector": (TILE_128, VECTOR_128),
    "vector-vector": ((E5M2, (1, 128), "fp32"), VECTOR_128),
    "tile-tile": (TILE_128, TILE_128),
    "tensor-vector": (PER_TENSOR, VECTOR_128),
    "mx": (MX, MX),
    "general": ((E4M3, (3, 5), "fp32"), (E5M2, (None, 1), "pow2")),
    "plain-tensor": (torch.bfloat16, PER_TENSOR),
    "plain-vector": (torch.bfloat16, (E4M3, (1, 128), "fp32")),
    "e8m0-vector-tensor": ((E4M3, (1, 128), "e8m0"), (E4M3, (None, None), "e8m0")),
    "odd-rows": ((E4M3, (3, 128), "fp32"), (E5M2, (5, None), "fp32")),
    "bfloat16": (torch.bfloat16, torch.bfloat16),
    "float16": (torch.float16, torch.float16),
    "float32": (torch.float32, torch.float16),
}
FLOAT32 = te.GemmConfig(torch.float32)


def operand(shape, kind, device):
    if isinstance(kind, torch.dtype):
        return uneven(shape, device, kind)
    return te.quantize(uneven(shape, device), te.Format(*kind))


def exact_bias(shape, device, dtype=torch.float32):
    """Rounding it to bfloat16, which a product may do, changes nothing."""
    return (torch.randint(-64, 64, shape) / 16).to(device, dtype)
