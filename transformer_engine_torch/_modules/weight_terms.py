"""A parametrized weight, as its original and the terms that are added to it.

Some adapters hand a layer `W + B @ A` as its weight. Where W lies on FP8's codes, quantizing that sum would
round most of B @ A away. So the layer multiplies by W in FP8, and by each term in high precision.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._base.torch_internals import parametrizations_of
from .._functional.grouped_mlp import LowRank
from .._weights.scaled import ScaledWeight


class Term(NamedTuple):
    """`scaling` times the product of one or two matrices, or stacks of them."""

    factors: tuple[Tensor, ...]
    scaling: float = 1.0

    @property
    def mT(self) -> "Term":
        return Term(tuple([factor.mT for factor in reversed(self.factors)]), self.scaling)

    def dense(self) -> Tensor:
        product = functools.reduce(torch.matmul, self.factors)
        return product if self.scaling == 1 else product * self.scaling


class _Sum:
    """Stands in for the original, to learn what a parametrization adds. Any other use of it raises."""

    def __init__(self, original: Tensor, terms: tuple[Term, ...] = ()) -> None:
        self.original, self.terms = original, terms
        self.shape, self.dtype, self.device = original.shape, original.dtype, original.device

    def __add__(self, delta: Any) -> "_Sum":
        if not isinstance(delta, Tensor) or delta.shape != self.shape:
            raise TypeError("only a tensor of the weight's shape is a term")
        return _Sum(self.original, (*self.terms, Term((delta,))))

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """It never returns `NotImplemented`, at which Dynamo would stop. Dynamo also sends `+` here."""
        options, is_own = dict(kwargs or {}), [type(argument) is cls for argument in args]
        if function in (torch.add, Tensor.add) and len(args) == 2 and not options:
            return args[0].__add__(args[1]) if is_own[0] else args[1].__add__(args[0])
        scaling = options.pop("alpha", 1.0)
        if function is torch.baddbmm and not options and is_own == [True, False, False]:
            total, left, right = args
            if (*left.shape[:-1], right.shape[-1]) == total.shape:
                return cls(total.original, (*total.terms, Term((left, right), scaling)))
        raise TypeError("the parametrization does more than add terms")


def _added_terms(parametrizations: Any) -> tuple[Term, ...] | None:
    """The terms that the parametrizations add, or None if they do anything else."""
    total: Any = _Sum(parametrizations.original)
    try:
        for parametrization in parametrizations:
            total = parametrization(total)
    except (AttributeError, TypeError):
        return None
    return total.terms if type(total) is _Sum else None


def is_parametrized_fp8(module: nn.Module, name: str) -> bool:
    parametrizations = parametrizations_of(module, name)
    return parametrizations is not None and isinstance(
        getattr(parametrizations, "original", None), ScaledWeight
    )


def split_weight(module: nn.Module, name: str) -> tuple[Tensor, tuple[Term, ...]]:
    """One of the module's weights, as what to multiply by in FP8 and the terms that make up the rest."""
    parametrizations = parametrizations_of(module, name)
    if parametrizations is None:
        return getattr(module, name), ()
    if parametrizations.is_tensor and (terms := _added_terms(parametrizations)) is not None:
        return parametrizations.original, terms
    weight = getattr(module, name)
    if not is_parametrized_fp8(module, name):
        return weight, ()
    original = parametrizations.original.detach()  # Its gradient, if any, arrives through the term.
    return original, (Term((weight - original,)),)


def as_adapter(terms: Sequence[Term]) -> LowRank | None:
    """The terms' sum as one LoRA term. Anything but one low-rank term is a dense factor times an identity."""
    if not terms:
        return None
    if len(terms) == 1 and len(terms[0].factors) == 2:
        return terms[0].factors[1], terms[0].factors[0], terms[0].scaling
    dense = functools.reduce(torch.add, [term.dense() for term in terms])
    *stack, rows, columns = dense.shape
    identity = torch.eye(min(rows, columns), dtype=dense.dtype, device=dense.device).expand(*stack, -1, -1)
    return (dense, identity, 1.0) if rows < columns else (identity, dense, 1.0)


def add_terms(
    y: Tensor,
    x: Tensor,
    terms: Iterable[Term],
    multiply: Callable[[Tensor, Tensor], Tensor],
    dtype: torch.dtype,
) -> Tensor:
    """`y`, plus `x` times each term's transpose, in the layer's `dtype`. `multiply` is as `F.linear`.

    `y` should be float32: a term can be far below the last bit of a 16-bit output.
    """
    narrow = torch.bfloat16 if dtype == torch.float16 else dtype  # float16 would flush small terms to zero.
    with torch.autocast(x.device.type, enabled=False):
        for term in terms:
            product = x.to(narrow)
            for factor in reversed(term.factors):
                product = multiply(product, factor.to(narrow))
            y = y.add(product, alpha=term.scaling)
    return y.to(dtype)
