"""transformers' `Conv1D`, as in GPT-2: a linear layer whose weight is stored transposed."""

import sys
from typing import Any

from torch import Tensor

from ..._functional.linear import linear
from ..class_swap import Subclass
from ..dense import DenseRule


class Conv1DRule(DenseRule):
    kind = "conv1d"

    def base(self) -> Any:
        return getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", ())

    def subclass(self, original: Any) -> Subclass:
        def forward(self: Any, x: Tensor) -> Tensor:
            return linear(x, self.weight.t(), self.bias, recipe=self.recipe)

        return (original,), {"forward": forward, "recipe": None}

    def smaller_side(self, layer: Any) -> int:
        return min(layer.nf, layer.nx if hasattr(layer, "nx") else layer.weight.shape[0])
