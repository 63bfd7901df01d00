"""Calls on models whose weights are stored in FP8, for store_frozen.py and its tests."""

import torch
from stored_calls import values

IDS = (torch.arange(10) * 7 % 16)[None]


def frozen_results(model, x):
    """The output, and the input's gradient."""
    x = x.detach().requires_grad_()
    y = model(x)
    return [y.detach(), *torch.autograd.grad(y, x, values(y.shape, 9, x.device))]


def logits(model):
    with torch.no_grad():
        return model(IDS.to(model.device)).logits.cpu()
