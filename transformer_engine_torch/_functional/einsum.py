"""General two-operand contractions, as one batched FP8 linear layer between two permutations."""

from string import ascii_letters
from typing import Any

import torch
from torch import Tensor

from .._base.axes import axis_pair, check_paired_sizes, free_axes, merge_axes
from .._base.checks import FLOATS, check_dtype, check_same_device, check_tensor, shape_text
from .._base.layer_checks import output_dtype
from ..recipe import Recipe
from .linear import batched_linear
from .recipes import DENSE_DEFAULT, DOT_DEFAULT, resolve_stateless

AxisPair = tuple[list[int], list[int]]


def _sizes(tensor: Tensor, axes: list[int]) -> list[int]:
    return [tensor.shape[axis] for axis in axes]


def _dot(
    lhs: Tensor, rhs: Tensor, contracted: AxisPair, batch: AxisPair, recipe: Recipe, dtype: torch.dtype
) -> Tensor:
    """The result's axes are batch, then the free axes of lhs, then those of rhs."""
    lhs_free = free_axes("dimension_numbers", lhs.dim(), contracted[0] + batch[0])
    rhs_free = free_axes("dimension_numbers", rhs.dim(), contracted[1] + batch[1])
    check_paired_sizes(
        ("lhs", "rhs"), (lhs.shape, rhs.shape), (contracted[0] + batch[0], contracted[1] + batch[1])
    )
    lhs_k = sorted(contracted[0])
    rhs_k = [contracted[1][contracted[0].index(axis)] for axis in lhs_k]
    x = merge_axes(lhs, batch[0], lhs_free, lhs_k)
    weight = merge_axes(rhs, batch[1], rhs_free, rhs_k)
    y = batched_linear(x, weight, recipe, dtype)
    return y.view(_sizes(lhs, batch[0] + lhs_free) + _sizes(rhs, rhs_free))


def scaled_dot_general(
    lhs: Tensor,
    rhs: Tensor,
    dimension_numbers: Any,
    out_dtype: torch.dtype = torch.float32,
    *,
    recipe: Recipe | None = None,
) -> Tensor:
    """A differentiable FP8 contraction over `((lhs_contract, rhs_contract), (lhs_batch, rhs_batch))`.

    The result's axes are batch, then the free axes of `lhs`, then those of `rhs`. The default recipe is
    MXFP8.
    """
    recipe = resolve_stateless(recipe, DOT_DEFAULT, "te.scaled_dot_general")
    check_tensor("lhs", lhs, FLOATS)
    check_tensor("rhs", rhs, FLOATS)
    check_dtype("out_dtype", out_dtype, FLOATS)
    check_same_device("lhs", lhs, rhs=rhs)
    if not isinstance(dimension_numbers, (tuple, list)) or len(dimension_numbers) != 2:
        raise TypeError(
            f"dimension_numbers is {dimension_numbers!r}; it must be ((lhs_contract, rhs_contract), "
            "(lhs_batch, rhs_batch))"
        )
    contracted, batch = [
        axis_pair("dimension_numbers", pair, (lhs.dim(), rhs.dim())) for pair in dimension_numbers
    ]
    return _dot(lhs, rhs, contracted, batch, recipe, out_dtype)


def _indices(equation: str, term: str, ellipsis_axes: int) -> list[str]:
    """The axes under an ellipsis are named "...2", "...1", counting from its right end."""
    before, ellipsis, after = term.partition("...")
    letters = list(before + after)
    if not all(letter in ascii_letters for letter in letters):
        raise ValueError(f"equation {equation!r} has the term {term!r}; it may hold letters and one '...'")
    if len(set(letters)) != len(letters):
        raise ValueError(f"equation {equation!r} repeats an index in {term!r}; each may appear there once")
    hidden = [f"...{axis}" for axis in range(ellipsis_axes, 0, -1)] if ellipsis else []
    return [*before, *hidden, *after]


def _operand_indices(equation: str, term: str, name: str, operand: Tensor) -> list[str]:
    indices = _indices(equation, term, operand.dim() - len(term.replace("...", "")))
    if len(indices) != operand.dim():
        raise ValueError(
            f"{name} has shape {shape_text(operand.shape)}, which does not fit its term {term!r} in "
            f"{equation!r}"
        )
    return indices


def _parse(equation: str, a: Tensor, b: Tensor) -> tuple[list[str], list[str], list[str]]:
    if not isinstance(equation, str):
        raise TypeError(f"equation is {equation!r}; it must be a string")
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    terms = inputs.split(",")
    if len(terms) != 2:
        raise ValueError(f"equation {equation!r} has {len(terms)} operands; it must have two")
    left, right = _operand_indices(equation, terms[0], "a", a), _operand_indices(equation, terms[1], "b", b)
    if not arrow:
        output = "..." + "".join(
            sorted([i for i in left + right if len(i) == 1 and (left + right).count(i) == 1])
        )
    result = _indices(equation, output, len({i for i in left + right if len(i) > 1}))
    for index in result:
        if index not in left + right:
            raise ValueError(f"equation {equation!r} has {index!r} in its output but in no operand")
    return left, right, result


def _broadcast(a: Tensor, b: Tensor, left: list[str], right: list[str]) -> tuple[Tensor, Tensor]:
    a_shape, b_shape = list(a.shape), list(b.shape)
    for i, j in [(left.index(index), right.index(index)) for index in left if index in right]:
        if a_shape[i] != b_shape[j] and a_shape[i] != 1 and b_shape[j] != 1:
            raise ValueError(
                f"index {left[i]!r} has size {int(a_shape[i])} in a but {int(b_shape[j])} in b; the sizes "
                "must be equal, or one of them 1"
            )
        a_shape[i] = b_shape[j] = b_shape[j] if a_shape[i] == 1 else a_shape[i]
    return a.expand(a_shape), b.expand(b_shape)


def _sum_unused(operand: Tensor, indices: list[str], used: list[str]) -> tuple[Tensor, list[str]]:
    unused = [axis for axis, index in enumerate(indices) if index not in used]
    summed = operand.sum(unused, dtype=operand.dtype) if unused else operand
    return summed, [index for index in indices if index in used]


def einsum(equation: str, a: Tensor, b: Tensor, *, recipe: Recipe | None = None) -> Tensor:
    """A differentiable two-operand `torch.einsum` in FP8; `a` is quantized as an input and `b` as a weight.

    Each batch index has its own scales. The default recipe is token scaling.
    """
    recipe = resolve_stateless(recipe, DENSE_DEFAULT, "te.einsum")
    check_tensor("a", a, FLOATS)
    check_tensor("b", b, FLOATS)
    check_same_device("a", a, b=b)
    dtype = output_dtype(a, b=b)
    left, right, result = _parse(equation, a, b)
    a, b = _broadcast(a, b, left, right)
    a, left = _sum_unused(a, left, right + result)
    b, right = _sum_unused(b, right, left + result)
    batch = [index for index in left if index in right and index in result]
    contracted = [index for index in left if index not in result]
    pairs = [
        ([left.index(i) for i in shared], [right.index(i) for i in shared]) for shared in (contracted, batch)
    ]
    order = batch + [i for i in left if i not in right] + [i for i in right if i not in left]
    return _dot(a, b, pairs[0], pairs[1], recipe, dtype).permute([order.index(index) for index in result])
