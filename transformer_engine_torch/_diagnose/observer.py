"""A stand-in for a layer's recipe, which runs the layer's GEMMs and measures them.

`run_linear`, `batched_linear` and `grouped_linear` hand their operands to a recipe's `_observe`. So an
observer sees a GEMM wherever its layer makes one, and needs to know no kind of layer.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .._base.checks import PLAIN
from .._base.formats import HIGH_PRECISION, Cast
from .._base.layer_checks import autocast_dtype
from .._base.transforms import refuse_double_backward
from .._functional.linear import batched_linear, grouped_linear, run_linear
from .._ops.group_sizes import GroupSizes
from ..recipe import DelayedScaling, Recipe
from .measures import Operand, Tally

FORWARD, INPUT_GRADIENT, WEIGHT_GRADIENT = GEMMS = range(3)


@dataclass
class Run:
    """What the observers of one step share."""

    # A leaf that each differentiable GEMM depends on, so that its gradient needs all of their backwards.
    anchor: Tensor = field(default_factory=lambda: torch.zeros((), device="cpu", requires_grad=True))
    is_anchored: bool = False
    ran_without_grad: bool = False
    is_recomputing: bool = False


class Observer(Recipe):
    def __init__(self, recipe: Recipe, run: Run) -> None:
        vars(self).update(vars(recipe), _choice="")  # For code that reads DelayedScaling's options.
        self.recipe, self.run = recipe, run
        self.rows = 0
        self.was_called = self.missed_gemms = False
        # By GEMM, and by projection: a layer's are told apart by their order in a call.
        self.tallies: list[dict[int, Tally]] = [defaultdict(Tally) for _ in GEMMS]
        self.projections: Iterator[int] = itertools.repeat(0)

    @property
    def _casts(self) -> tuple[Cast, ...]:  # type: ignore[override]
        """No kernel runs without these, and those that are observed get them from the real recipe."""
        self.missed_gemms = True
        return self.recipe._casts

    def pre_hook(self, layer: object, arguments: object) -> None:
        self.was_called, self.projections = True, itertools.count()

    def _observe(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        sizes: GroupSizes | None = None,
        history: Tensor | None = None,
        batched_dtype: torch.dtype | None = None,
    ) -> Tensor:
        wants = any(isinstance(tensor, Tensor) and tensor.requires_grad for tensor in (x, weight, bias))
        anchor = self.run.anchor if wants and torch.is_grad_enabled() else None
        self.run.is_anchored |= anchor is not None
        self.run.ran_without_grad |= not torch.is_grad_enabled()
        sizes = sizes.clone() if isinstance(sizes, Tensor) else sizes
        if batched_dtype is not None:
            sizes = [x.shape[1]] * len(x)
        call = _Call(self, next(self.projections), sizes, history, batched_dtype)
        return _Observed.apply(call, x, weight, bias, anchor)


class _DelayedObserver(Observer, DelayedScaling):  # type: ignore[override]
    """Layers give a history only to an instance of `DelayedScaling`."""


def observer_of(recipe: Recipe, run: Run) -> Observer:
    return (_DelayedObserver if isinstance(recipe, DelayedScaling) else Observer)(recipe, run)


def _matrix(tensor: Tensor) -> Tensor:
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


@dataclass
class _Call:
    observer: Observer
    projection: int
    sizes: GroupSizes | None  # Of the groups of rows, or of the matrices in a batch.
    history: Tensor | None
    batched_dtype: torch.dtype | None

    def multiply(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """As the layer does, but it writes to no history and no `main_grad`."""
        recipe = self.observer.recipe
        if self.batched_dtype is not None:
            return batched_linear(x, weight, recipe, self.batched_dtype)
        if self.sizes is not None:
            return grouped_linear(x, weight, self.sizes, bias, recipe=recipe)
        return run_linear(x, weight, bias, recipe, None if self.history is None else self.history.clone())

    def _groups(self, rows: int) -> Iterator[tuple[int, slice]]:
        """The index and the rows of each group that is not empty."""
        sizes = [rows] if self.sizes is None else torch.as_tensor(self.sizes).clamp(min=0).tolist()
        ends = [min(end, rows) for end in itertools.accumulate(sizes, initial=0)]
        return ((i, slice(*span)) for i, span in enumerate(itertools.pairwise(ends)) if span[0] < span[1])

    def measure(self, gemm: int, result: Tensor, x: Tensor, weight: Tensor, dy: Tensor | None) -> None:
        """A recomputation is measured and dropped: selective checkpointing needs the same operators again."""
        observer = self.observer
        is_repeat = gemm == FORWARD and observer.run.is_recomputing
        tally = Tally() if is_repeat else observer.tallies[gemm][self.projection]
        first, second = observer.recipe._casts[2 * gemm : 2 * gemm + 2]
        of_weight = second if type(weight) in PLAIN else HIGH_PRECISION  # It is stored in FP8 already.
        x_amax, _, dy_amax = (0.0,) * 3 if self.history is None else self.history[:, 0].tolist()
        weights = [weight] if self.sizes is None else weight.unbind()
        for group, rows in self._groups(len(x)):
            observer.rows += rows.stop - rows.start
            w = weights[group]
            if dy is None:
                tally.add(result[rows], Operand(x[rows], first, x_amax), Operand(w, of_weight))
            elif gemm == INPUT_GRADIENT:
                tally.add(result[rows], Operand(dy[rows], first, dy_amax), Operand(w.mT, of_weight))
            else:
                dw = result if self.sizes is None else result[group]
                tally.add(dw, Operand(dy[rows].mT, first, dy_amax), Operand(x[rows].mT, second, x_amax))


class _Observed(torch.autograd.Function):
    """Backward runs the layer again, to get this call's gradients before others are added to them."""

    @staticmethod
    def forward(
        ctx: Any, call: _Call, x: Tensor, weight: Tensor, bias: Tensor | None, anchor: Tensor | None
    ) -> Tensor:
        y = call.multiply(x, weight, bias)
        bare = y if bias is None else call.multiply(x, weight, None)
        call.measure(FORWARD, _matrix(bare), _matrix(x), weight, None)
        if anchor is not None:
            ctx.save_for_backward(x.clone(), weight, bias)  # An FP8 layer lets its caller overwrite x.
            ctx.call, ctx.wanted, ctx.autocast = call, ctx.needs_input_grad[1:4], autocast_dtype(x)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        saved = list(zip(ctx.saved_tensors, ctx.wanted, strict=True))
        x, weight, _ = operands = [
            tensor.detach().requires_grad_() if wanted else tensor for tensor, wanted in saved
        ]
        with torch.enable_grad(), torch.autocast(x.device.type, ctx.autocast, ctx.autocast is not None):
            y = ctx.call.multiply(*operands)
        found = iter(torch.autograd.grad(y, list(itertools.compress(operands, ctx.wanted)), dy))
        dx, dw, db = (next(found) if wanted else None for wanted in ctx.wanted)
        if dx is not None:
            ctx.call.measure(INPUT_GRADIENT, _matrix(dx), _matrix(x), weight, _matrix(dy))
        if dw is not None:
            ctx.call.measure(WEIGHT_GRADIENT, dw, _matrix(x), weight, _matrix(dy))
        return None, dx, dw, db, None
