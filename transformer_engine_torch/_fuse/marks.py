"""What a converted layer leaves in a graph while Dynamo traces it, for our capture or the user's compiler.

A mark only gives the shape of its result. Before the graph runs, each becomes part of a plan.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._base.layer_checks import check_layer, output_dtype
from .._base.torch_internals import FakeTensor
from .._functional.linear import run_stateless
from .._functional.moe_mlp import run_moe
from .._functional.rotary import run_rotary
from .._functional.sublayer import run_sublayer
from ..recipe import Recipe

# A graph may have this many nodes, and so many more for each layer.
_MAX_NODES, _NODES_PER_LAYER = 250, 40

PACKED, FLAT = "packed", "flat"


class Marked(NamedTuple):
    layer: nn.Module | None  # None for the module that is being captured.
    recipe: Recipe


@dataclass
class Trace:
    """One graph in the making. A mark's label is its place in `marked`."""

    is_ours: bool
    either_way: Tensor | None = None  # An input that is traced as if it needed a gradient, which it does not.
    marked: list[Marked] = field(default_factory=list)
    batch: str = ""  # `PACKED` or `FLAT`, if the block is given a mask from `sequences.stand_in`.
    arguments: list[Tensor] = field(default_factory=list)  # With a `batch`, the block's tensors.
    calls: int = 0  # How many have been traced, also in attempts that were given up.
    left_because: str = ""  # Why a layer or the like has asked for a graph break.

    def max_nodes(self) -> int:
        return _MAX_NODES + _NODES_PER_LAYER * len(self.marked)


class _Shaped(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shape: tuple[int, ...], dtype: torch.dtype, x: Tensor, *others: Any) -> Tensor:
        return x.new_empty(shape, dtype=dtype)


def _shaped(shape: tuple[int, ...], dtype: torch.dtype, x: Tensor, *others: Any) -> Tensor:
    if type(x) is not FakeTensor:
        raise RuntimeError("a graph with FP8 layers is running before their plans were made")
    return _Shaped.apply(shape, dtype, x, *others)


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    history: Tensor | None,
    label: int,
    key: object,
    *,
    casts: bool,
) -> Tensor:
    """With `casts`, the parameters count as cast to the input's dtype."""
    dtype = x.dtype if casts else check_layer(x, weight, bias, 2)
    return _shaped((*x.shape[:-1], weight.shape[0]), dtype, x, weight, bias)


def experts_up(x: Tensor, index: Tensor, weight: Tensor, lora: Any, label: int, key: object) -> Tensor:
    """A row for each of a token's experts, in the experts' order. `lora` is None, or A, B and a scaling."""
    shape = index.shape[0] * index.shape[1], weight.shape[1]
    return _shaped(shape, output_dtype(x, weight=weight), x, weight, *(lora or ()))


def experts_down(rows: Tensor, index: Tensor, probs: Tensor, weight: Tensor, lora: Any, label: int) -> Tensor:
    """Each token's sum of its rows' results."""
    shape = index.shape[0], weight.shape[1]
    return _shaped(shape, output_dtype(rows, weight=weight), rows, probs, weight, *(lora or ()))


def in_any_layout(x: Tensor) -> Tensor:
    """Says that a tensor leaves the graph only to be copied, so that its strides do not matter."""
    return x.view_as(x)


MARKS = (linear, experts_up, experts_down, in_any_layout)

# Packages that use `is_compiling()` only to choose code that is equivalent and can be traced.
KNOWN_PACKAGES = {"torch", __name__.partition(".")[0]}

# What the public functions call. Our capture takes each as one call, so that the layers around it still fuse.
OWN_CALLS = (run_stateless, run_sublayer, run_moe, run_rotary)
