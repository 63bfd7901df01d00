"""transformers' `Conv1D`, as in GPT-2: a linear layer whose weight is stored transposed."""

import sys
from typing import Any

import torch
from torch import Tensor

from .._base.checks import PARTITIONED
from .._base.patches import Replaced, as_it_is
from .._convert.class_swap import Subclass
from .._convert.dense import DenseRule
from .._distributed.zero import whole_shape, with_transpose
from .._fuse import tracing
from .._modules.linear import DenseLayer, run_dense


def transposed_forward(self: Any, x: Tensor) -> Tensor:
    weight, bias = self.weight, self.bias
    if hasattr(weight, PARTITIONED):
        if torch.compiler.is_dynamo_compiling():
            tracing.leave_graph("its transposed weight is partitioned by ZeRO-3")
        return with_transpose(weight, self.recipe, lambda view: run_dense(self, x, view, bias))
    return run_dense(self, x, weight.t(), bias)


class Conv1DRule(DenseRule):
    kind = "conv1d"

    def base(self) -> Any:
        return getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", ())

    def subclass(self, original: Any) -> Subclass:
        replaced = Replaced(original) if self.forward_skip_reason(original) else as_it_is(original)
        return (original, DenseLayer), {
            "forward": transposed_forward,
            "_te_replaces": replaced,
            "_te_is_transposed": True,
        }

    def sides(self, layer: Any) -> tuple[int, int]:
        return layer.nx if hasattr(layer, "nx") else whole_shape(layer.weight)[0], layer.nf
