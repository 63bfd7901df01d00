"""Each layer as a function of its operands, for the tests that treat them all alike."""

import torch
from common import leaf, step

import transformer_engine_torch as te

KINDS = ["linear", "grouped_linear", "einsum", "gated_mlp", "moe_mlp", "multi_linear", "mlp"]


def operands_of(kind, tokens, device, width=136, inner=144, matrices=3):
    """Differentiable operands, then the others."""
    shapes = {
        "linear": [(2, tokens, width), (inner, width), (inner,)],
        "grouped_linear": [(tokens, width), (matrices, inner, width), (matrices, inner)],
        "einsum": [(matrices, tokens, width), (matrices, width, inner)],
        "gated_mlp": [(tokens, width), (inner, width), (inner, width), (width, inner)],
        "moe_mlp": [(tokens, width), (tokens, 2), (matrices, 2 * inner, width), (matrices, width, inner)],
        "multi_linear": [(2, tokens, width), (width,), (inner, width), (24, width), (24, width), (24,)],
        "mlp": [(tokens, width), (width,), (width,), (inner, width), (inner,), (width, inner), (width,)],
    }
    others = {
        "grouped_linear": [torch.tensor([5, *[0] * (matrices - 2), tokens - 7], device=device)],
        "moe_mlp": [torch.rand(tokens, matrices, device=device).argsort(1)[:, :2].contiguous()],
    }
    return [leaf(shape, device, torch.bfloat16) for shape in shapes[kind]], others.get(kind, [])


def function_of(kind, recipe):
    def multi_linear(x, gain, q, k, v, bias):
        return torch.cat(
            te.multi_linear(x, [q, k, v], [None, bias, None], recipe=recipe, norm=te.NormSpec(gain)), -1
        )

    def mlp(x, gain, shift, up, up_bias, down, down_bias):
        norm = te.NormSpec(gain, shift, kind="layer")
        return te.mlp(x, up, down, recipe=recipe, up_bias=up_bias, down_bias=down_bias, norm=norm, residual=x)

    return {
        "multi_linear": multi_linear,
        "mlp": mlp,
        "linear": lambda x, w, b: te.linear(x, w, b, recipe=recipe),
        "grouped_linear": lambda x, w, b, sizes: te.grouped_linear(x, w, sizes, b, recipe=recipe),
        "einsum": lambda x, w: te.einsum("ecm,emh->ech", x, w, recipe=recipe),
        "gated_mlp": lambda *operands: te.gated_mlp(*operands, recipe=recipe),
        "moe_mlp": lambda x, p, up, down, index: te.moe_mlp(x, index, p, up, down, recipe=recipe),
    }[kind]


def run(function, leaves, others, dy):
    return step(lambda: function(*leaves, *others), leaves, dy)
