"""A small stack of layers for the tests of what `convert` chooses, and what `report` says of it."""

from torch import nn
from torch.nn import functional

import transformer_engine_torch as te

WIDTH = 32

NOT_CALLED_YET = "fusions are not known until the first call"


class Tagged(nn.Linear):
    def __init__(self, width):
        super().__init__(width, width)

    def extra_repr(self):
        return "tagged"


NOT_CALLED_YET = "fusions are not known until the first call"


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.w1, self.w2, self.w3 = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3))

    def forward(self, x):
        return self.w2(functional.silu(self.w1(x)) * self.w3(x))


def stack(device="cpu"):
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), Tagged(WIDTH), Mlp()).to(device)


def convert(model, recipe=None, **options):
    return te.convert(model, recipe, min_features=1, **options)


def reasons(model):
    return {layer.name: layer.reason for layer in te.report(model)}


def converted_names(model):
    return [layer.name for layer in te.report(model) if layer.converted]
