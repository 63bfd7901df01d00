"""Values that rewritten code has asked for, and that are not computed yet.

Each can be computed as the original code would have. A kernel takes in several only while none of them has a
value, and `settle` gives one to all that the code will read again, so nothing is computed twice.

Nothing here may refer to itself in a cycle, or its tensors would wait for the garbage collector.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..._base.checks import FLOATS, PLAIN
from ..._base.layer_checks import autocast_dtype
from ..._functional.norm import Norm, normalize
from ..proofs.norms import NormForm
from .placeholder import Fusion, Placeholder


class Deferred:
    source: Any
    value: Any = None
    # A norm's input, and the alias of it that a fused product passed on. A residual that is taken from the
    # alias has its gradient added inside that product's backward.
    passed: tuple[Tensor, Tensor] | None = None

    def compute(self) -> Any:
        raise NotImplementedError


def computed(each: Any) -> Any:
    if not isinstance(each, Deferred):
        return each
    if each.value is None:
        each.value = each.compute()
    return each.value


def _depth(each: Any) -> int:
    """More than that of all it depends on."""
    if type(each) is Several:
        return 1 + max([_depth(item) for item in each.source])
    depth = 0
    while isinstance(each, Deferred):
        each, depth = each.source, depth + 1
    return depth


def settle(*values: Any) -> list[Any]:
    """Computes them, each after those that it depends on."""
    results, waiting = list(values), []
    for index, each in enumerate(values):
        if isinstance(each, Deferred):
            results[index] = each.value
            if each.value is None:
                waiting.append(index)
    if len(waiting) > 1:
        waiting = [index for _, index in sorted([(_depth(values[index]), index) for index in waiting])]
    for index in waiting:
        each = values[index]
        if each.value is None:
            each.value = each.compute()
        results[index] = each.value
    return results


def are_plain(*tensors: Any) -> bool:
    """Whether the kernels take all of them that are not None. The first must not be."""
    device = None
    for x in tensors:
        if x is None:
            continue
        if type(x) not in PLAIN or x.dtype not in FLOATS or x.layout is not torch.strided or x.is_nested:
            return False
        if device is None and (x.is_cuda or x.is_cpu):
            device = x.device
        elif x.device != device:
            return False
    return True


def suits_residual(residual: Any, x: Tensor, width: int) -> bool:
    if not are_plain(x, residual):
        return False
    own, theirs = x.shape, residual.shape
    return theirs == own if own and own[-1] == width else theirs == (*own[:-1], width)


def alias_of(residual: Any, result: Any) -> Any:
    """The one that was passed on along the way to `result`, or else the residual itself."""
    while isinstance(result, Deferred):
        if result.passed is not None and result.passed[0] is residual:
            return result.passed[1]
        result = result.source
    return residual


@dataclass(eq=False)
class Several(Deferred):
    source: tuple[Any, ...]  # Some of them deferred.

    def compute(self) -> Any:
        return tuple(settle(*self.source))


def _mixed_dtype(form: NormForm, x: Tensor, gain: Any, shift: Any) -> torch.dtype | None:
    if form.mixed is None or gain is None or not (shift is None or shift.dtype == gain.dtype):
        return None
    return x.dtype if form.mixed == "input" else torch.promote_types(x.dtype, gain.dtype)


@dataclass(eq=False)
class Normed(Deferred):
    source: Any
    module: Any
    form: NormForm

    def operands(
        self, x: Any, shape: tuple[int, ...] = (), is_alone: bool = False
    ) -> tuple[Norm, torch.dtype] | None:
        """With the dtype of the original's result. None unless a kernel can stand in for the original.

        A kernel that does more than the norm gives the dtype of x, or the one that autocast chooses.
        With a `shape`, the norm is of that view of x.
        """
        form = self.form
        gain = None if form.gain is None else getattr(self.module, form.gain)
        shift = None if form.shift is None else getattr(self.module, form.shift)
        if type(x) not in PLAIN or not are_plain(x, gain, shift):
            return None
        shape = shape or x.shape
        if not shape or 0 in shape or (form.width is not None and form.width != shape[-1]):
            return None
        own = x.dtype
        is_mixed = (gain is not None and gain.dtype != own) or (shift is not None and shift.dtype != own)
        dtype = _mixed_dtype(form, x, gain, shift) if is_mixed else own
        if is_alone:
            fits = dtype is not None and (form.ignores_autocast or autocast_dtype(x) is None)
        else:
            fits = dtype == own or autocast_dtype(x) is not None
        return (Norm(gain, shift, form.kind, form.epsilon, form.offset), dtype or own) if fits else None

    def run_alone(self, x: Any, residual: Any = None) -> Tensor | None:
        operands = self.operands(x, is_alone=True)
        if operands is None or not (residual is None or suits_residual(residual, x, x.shape[-1])):
            return None
        return normalize(x, *operands, residual)

    def compute(self) -> Any:
        x = computed(self.source)
        return x.derived() if type(x) is Placeholder else self.module.forward(x)

    def added_to(self, residual: Any) -> Any:
        """None if no kernel takes both."""
        x = computed(self.source)
        if type(x) is Placeholder:
            x.record(Fusion(x.made_by, None, ["post-norm", "residual"], [self]))
            return Placeholder(x.record)
        return self.run_alone(x, alias_of(residual, self))
