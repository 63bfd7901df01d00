"""Norms that are written out in elementwise steps, run as one kernel where no product takes them in."""

import functools
from collections.abc import Iterator
from typing import Any

from torch import nn

from .blocks.deferred import Normed
from .class_swap import Subclass, follows_class
from .proofs.meanings import module_meaning
from .proofs.norms import NormForm
from .rule import FusionRule


def written_out_form(module: nn.Module) -> NormForm | None:
    form = module_meaning(module)
    return form if isinstance(form, NormForm) and not form.is_one_kernel else None


def norms_beside(model: nn.Module, layers: set[int]) -> Iterator[nn.Module]:
    """The written-out norms of each parent that holds one of these layers, at any depth."""
    for parent in model.modules():
        if any(id(module) in layers for module in parent.modules()):
            yield from filter(written_out_form, parent.children())


class NormRule(FusionRule):
    kind = "norm"

    def runs_fused(self, module: nn.Module) -> bool:
        return self.is_applied(module) and follows_class(module) and written_out_form(module) is not None

    def subclass(self, original: Any) -> Subclass:
        @functools.wraps(original.forward, updated=())
        def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
            form = written_out_form(self) if len(args) == 1 and not kwargs else None
            y = None if form is None else Normed(args[0], self, form).run_alone(args[0])
            return original.forward(self, *args, **kwargs) if y is None else y

        return (original,), {"forward": forward}
