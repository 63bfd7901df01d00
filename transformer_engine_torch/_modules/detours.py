"""What a dense layer does when another tool has changed its weight, its class or its input."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._base.checks import PLAIN

# Where the tensor subclasses are defined that stand for a plain weight, or that the GEMMs know.
_KNOWN_HOMES = ("torch._subclasses", "torch.distributed", __name__.partition(".")[0])


def is_foreign(weight: Any) -> bool:
    """Whether only the weight's own class knows how to multiply by it, as with torchao's int8 tensors."""
    return (
        type(weight) not in PLAIN
        and weight is not None
        and not type(weight).__module__.startswith(_KNOWN_HOMES)
    )


def run_nested(x: Tensor, run: Callable[[Tensor], Tensor]) -> Tensor:
    """Applies a function of rows to all the rows of a nested tensor at once."""
    if x.layout == torch.jagged:
        return torch.nested.nested_tensor_from_jagged(run(x.values()), x.offsets(), x.lengths())  # type: ignore[attr-defined]
    parts = x.unbind()
    rows = [part.reshape(-1, part.shape[-1]) for part in parts]
    outputs = run(torch.cat(rows)).split([len(matrix) for matrix in rows])
    return torch.nested.as_nested_tensor(
        [y.reshape(*part.shape[:-1], y.shape[-1]) for y, part in zip(outputs, parts, strict=True)]
    )
