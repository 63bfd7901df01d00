"""Recognising the activations that the fused kernels compute."""

from typing import Any

from torch import nn
from torch.nn import functional

from .._base.torch_internals import is_hooked
from .huggingface.conventions import activation_of


def activation_name(act: Any) -> str | None:
    """The fused kernels' name for a module or function, if they compute the same."""
    if not isinstance(act, nn.Module):
        return "silu" if act is functional.silu else None
    cls = type(act)
    if cls is nn.SiLU:
        return "silu"
    if cls is nn.GELU:
        return "gelu_tanh" if act.approximate == "tanh" else None  # type: ignore[comparison-overlap]
    return activation_of(cls)


def activation_obstacle(act: Any) -> str:
    if activation_name(act) is None:
        return "the activation is not a known SiLU or tanh GELU"
    return "the activation is hooked" if isinstance(act, nn.Module) and is_hooked(act) else ""
