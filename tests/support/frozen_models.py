"""Looking at the weights of a model that are stored in FP8."""

import copy

import torch

import transformer_engine_torch as te
from transformer_engine_torch._weights.frozen import FrozenWeight


def is_stored(model):
    return any(type(each) is FrozenWeight for each in model.parameters())


def true_state(model):
    return te.revert(copy.deepcopy(model)).state_dict()


def stored_bytes(model):
    """A copy of its state, with each such weight as its codes and its scales."""
    state = {}
    for key, tensor in model.state_dict(keep_vars=True).items():
        is_fp8 = type(tensor) is FrozenWeight
        state |= {key: tensor.codes, f"{key}_scale_inv": tensor.scale} if is_fp8 else {key: tensor}
    return {key: tensor.detach().clone().contiguous() for key, tensor in state.items()}


def with_published_scales(model):
    """Gives each such weight scales of amax / 448, as published checkpoints have."""
    state = {}
    for key, weight in model.named_parameters():
        if type(weight) is FrozenWeight:
            values = 0.05 * torch.randn(weight.shape).to(weight.device)
            stored = te.quantize(values, te.Format(block=(128, 128)))
            state |= {key: stored.data, f"{key}_scale_inv": stored.scale}
    model.load_state_dict(state, strict=False)
    return model


def share_arrived(actual, wanted):
    """How much of the wanted change is in the actual one."""
    actual, wanted = actual.detach().double(), wanted.detach().double()
    return ((actual * wanted).sum() / wanted.square().sum()).item()
