"""Calls whose results are stored. Inputs come from integer arithmetic, so they are the same everywhere."""

import hashlib
import math

import torch

import transformer_engine_torch as te

RECIPES = {
    "current": te.Float8CurrentScaling(),
    "row": te.Float8RowScaling(),
    "block": te.Float8BlockScaling(),
    "mxfp8": te.MXFP8BlockScaling(),
}
FORMATS = {
    f"{dtype} {block} {scale}": te.Format(dtype, block, scale)
    for dtype in (torch.float8_e4m3fn, torch.float8_e5m2)
    for block in ((None, None), (1, None), (1, 128), (128, 128), (1, 32), (3, 5))
    for scale in ("fp32", "pow2", "e8m0")
}
TOKENS, WIDTH, FEATURES = 133, 131, 6

# Each layer's function of (recipe, operands), and the shapes of its operands.
LAYERS = {
    "linear": (
        lambda recipe, x, weight, bias: te.linear(x, weight, bias, recipe=recipe),
        [(TOKENS, WIDTH), (FEATURES, WIDTH), (FEATURES,)],
    ),
    "grouped_linear": (
        lambda recipe, x, weight, bias: te.grouped_linear(x, weight, [130, 0, 2], bias, recipe=recipe),
        [(TOKENS, WIDTH), (3, FEATURES, WIDTH), (3, FEATURES)],
    ),
    "einsum": (
        lambda recipe, a, b: te.einsum("ecm,emh->ech", a, b, recipe=recipe),
        [(2, TOKENS, WIDTH), (2, WIDTH, FEATURES)],
    ),
}


def values(shape, seed, device="cpu"):
    """Exact in bfloat16, and of many magnitudes."""
    index = torch.arange(math.prod(shape)) + 7919 * seed
    mixed = (index * index * 40503 + index * 2654435761) % 1000003
    return ((mixed % 255 - 127) / (1 << mixed % 7 + 4)).view(shape).to(device)


def sample(tensor):
    """Enough of a result to show any change, in little space."""
    return tensor.detach().flatten()[:: max(tensor.numel() // 200, 1) | 1].cpu().clone()


def quantized_digest(format, device="cpu"):
    pair = te.quantize_pair(values((2, 150, 140), 0, device), FORMATS[format])
    parts = [part.contiguous().flatten() for each in pair for part in (each.data, each.scale)]
    return hashlib.sha256(b"".join(bytes(part.view(torch.uint8).tolist()) for part in parts)).hexdigest()


def layer_results(layer, recipe, device="cpu"):
    """Samples of the output and of each gradient."""
    function, shapes = LAYERS[layer]
    operands = [values(shape, seed, device).requires_grad_() for seed, shape in enumerate(shapes)]
    y = function(RECIPES[recipe], *operands)
    return [sample(each) for each in (y, *torch.autograd.grad(y, operands, values(y.shape, 9, device)))]


def model_results(model, x):
    """The output, then the gradients of the input and of each parameter."""
    x = x.detach().requires_grad_()
    y = model(x)
    return [y.detach(), *torch.autograd.grad(y, [x, *model.parameters()], values(y.shape, 9, x.device))]
