"""Values that rewritten code has asked for, and that are not computed yet.

Each can be computed as the original code would have. A kernel takes in several only while none of them has a
value, and `settle` gives one to all that the code will read again, so nothing is computed twice.

Nothing here may refer to itself in a cycle, or its tensors would wait for the garbage collector.
"""

from typing import Any

import torch
from torch import Tensor

from ..._base.checks import FLOATS, PLAIN
from ..._base.layer_checks import autocast_dtype
from ..._functional.norm import Norm, normalize
from ..proofs.norms import NormForm
from .placeholder import Fusion, Placeholder


class Passage:
    """A norm's input, and the alias of it that the fused product passed on.

    A residual that is taken from the alias has its gradient added inside that product's backward.
    """

    x: Any = None
    alias: Any = None


class Deferred:
    value: Any = None
    source: Any = None
    depth = 0  # More than that of all it depends on.
    group: Any = None  # The products that it comes from, which a sibling layer may join.
    passage: Passage | None = None

    def __init__(self, source: Any) -> None:
        self.source = source
        if isinstance(source, Deferred):
            self.depth, self.group, self.passage = source.depth + 1, source.group, source.passage

    def compute(self) -> Any:
        raise NotImplementedError


def computed(each: Any) -> Any:
    if not isinstance(each, Deferred):
        return each
    if each.value is None:
        each.value = each.compute()
    return each.value


def _depth(each: Deferred) -> int:
    return each.depth


def settle(*values: Any) -> list[Any]:
    """Computes them, each after those that it depends on."""
    results, waiting = list(values), []
    for each in values:
        if isinstance(each, Deferred) and each.value is None:
            waiting.append(each)  # noqa: PERF401  A comprehension is one more call for each block.
    for each in sorted(waiting, key=_depth) if len(waiting) > 1 else waiting:
        computed(each)
    for index, each in enumerate(values):
        if isinstance(each, Deferred):
            results[index] = each.value
    return results


def is_plain(x: object) -> bool:
    return type(x) in PLAIN and x.dtype in FLOATS and x.layout == torch.strided and not x.is_nested  # type: ignore[attr-defined]


def suits_residual(residual: Any, x: Tensor, width: int) -> bool:
    return is_plain(residual) and residual.shape == (*x.shape[:-1], width) and residual.device == x.device


def through(passage: Passage | None, residual: Any) -> Any:
    return passage.alias if passage is not None and passage.x is residual else residual


class Several(Deferred):
    """A tuple that holds deferred values."""

    def __init__(self, items: tuple[Any, ...]) -> None:
        self.items = items
        for each in items:
            if isinstance(each, Deferred):
                self.depth, self.group = max(self.depth, each.depth + 1), self.group or each.group

    def compute(self) -> Any:
        return tuple(settle(*self.items))


class Normed(Deferred):
    def __init__(self, source: Any, module: Any, form: NormForm) -> None:
        self.source, self.module, self.form = source, module, form
        if isinstance(source, Deferred):
            self.depth, self.group, self.passage = source.depth + 1, source.group, source.passage

    def operands(self, x: Any) -> Norm | None:
        """None unless a kernel would take x, and the original code would too."""
        form = self.form
        if not is_plain(x) or x.dim() == 0 or x.numel() == 0 or not (x.is_cuda or x.is_cpu):
            return None
        gain = None if form.gain is None else getattr(self.module, form.gain)
        shift = None if form.shift is None else getattr(self.module, form.shift)
        for each in (gain, shift):
            if each is not None and (
                type(each) not in PLAIN or each.dtype not in FLOATS or each.device != x.device
            ):
                return None
        if form.width is not None and form.width != x.shape[-1]:
            return None
        return Norm(gain, shift, form.kind, form.epsilon, form.offset)

    def dtype(self, x: Tensor, norm: Norm) -> torch.dtype | None:
        """Of the original's result, autocast aside. None if that is not known."""
        dtype = x.dtype
        for each in (norm.gain, norm.shift):
            if each is not None and each.dtype != x.dtype:
                if self.form.mixed is None or (norm.gain is not None and each.dtype != norm.gain.dtype):
                    return None
                dtype = x.dtype if self.form.mixed == "input" else torch.promote_types(x.dtype, each.dtype)
        return dtype

    def for_kernel(self, x: Any) -> Norm | None:
        """For a kernel whose result's dtype is that of x, or else is autocast's to choose."""
        norm = self.operands(x)
        return norm if norm and (self.dtype(x, norm) == x.dtype or autocast_dtype(x)) else None

    def run_alone(self, x: Any, residual: Any = None) -> Tensor | None:
        norm = self.operands(x)
        if norm is None or not (self.form.ignores_autocast or autocast_dtype(x) is None):
            return None
        dtype = self.dtype(x, norm)
        if dtype is None or not (residual is None or suits_residual(residual, x, x.shape[-1])):
            return None
        return normalize(x, norm, dtype, residual)

    def compute(self) -> Any:
        x = computed(self.source)
        return x.derived() if type(x) is Placeholder else self.module.forward(x)

    def added_to(self, residual: Any) -> Any:
        """None if no kernel takes both."""
        x = computed(self.source)
        if type(x) is Placeholder:
            x.record(Fusion(x.made_by, None, ["a norm and the residual after it"], [self]))
            return Placeholder(x.record)
        return self.run_alone(x, through(self.passage, residual))
