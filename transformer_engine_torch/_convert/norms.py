"""RMS norms that are written out in elementwise steps, run as torch's one fused kernel instead.

Beside FP8 products, their float32 temporaries would take a seventh of an eager Llama step.
"""

import functools
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from .._base.checks import FLOATS
from .._distributed.tensor_parallel import is_distributed
from .class_swap import Subclass, can_derive, follows_class, original_class, original_forward
from .rule import FusionRule
from .tracer import evaluate, trace

FUSING_DEVICES = ("cuda",)  # Elsewhere torch has no fused kernel.


def _standard_form(epsilon: str, rounds_last: bool, norm: Any, x: Any) -> Any:
    """Normalized in float32, and rounded to the input's type before or after the weight is applied."""
    wide = x.float()
    unit = wide * (wide.pow(2).mean(-1, True) + getattr(norm, epsilon)).rsqrt()
    return (norm.weight * unit).type_as(x) if rounds_last else norm.weight * unit.type_as(x)


_FORMS = [
    (evaluate(functools.partial(_standard_form, epsilon, rounds_last)).terms, epsilon)
    for epsilon in ("variance_epsilon", "eps")
    for rounds_last in (False, True)
]


def _epsilon_name(forward: object) -> str | None:
    """The attribute that holds the epsilon, if this `forward` is exactly that of an RMS norm."""
    traced = trace(forward)
    if traced is None or "call" in traced.steps:
        return None
    return next((epsilon for terms, epsilon in _FORMS if terms == traced.terms), None)


def _suits_kernel(x: object, weight: object, epsilon: object) -> bool:
    if not (isinstance(x, Tensor) and isinstance(weight, Tensor) and isinstance(epsilon, float)):
        return False
    if x.device.type not in FUSING_DEVICES or x.is_nested or is_distributed(x) or is_distributed(weight):
        return False
    return x.dtype == weight.dtype and x.dtype in FLOATS and x.numel() > 0 and weight.shape == x.shape[-1:]


class NormRule(FusionRule):
    kind = "norm"

    def affected(self, parent: nn.Module, chosen: set[int]) -> Iterable[nn.Module]:
        """The norms of a parent that holds a chosen layer, at any depth."""
        norms = [child for child in parent.children() if _epsilon_name(original_forward(child))]
        return norms if norms and any(id(module) in chosen for module in parent.modules()) else ()

    def obstacle(self, module: Any) -> str:
        if not follows_class(module) or not _epsilon_name(original_forward(module)):
            return "its forward was replaced"
        return "" if can_derive(original_class(module)) else "its class cannot be subclassed safely"

    def subclass(self, original: Any) -> Subclass:
        proven = original.forward
        name = _epsilon_name(proven)

        @functools.wraps(proven, updated=())
        def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
            if name is not None and original.forward is proven and len(args) == 1 and not kwargs:
                x, weight, epsilon = args[0], self.weight, getattr(self, name)
                if _suits_kernel(x, weight, epsilon):
                    # Autocast may widen this operator's result, which it never does to the written-out steps.
                    return functional.rms_norm(x, x.shape[-1:], weight, epsilon).to(x.dtype)
            return original.forward(self, *args, **kwargs)

        return (original,), {"forward": forward}
