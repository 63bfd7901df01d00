"""The two linear layers of sequence parallelism. Each one's input gradient is the other's forward.

A rank's chunk of the tokens always has scales of its own, so no rank waits to learn a scale.
"""

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, distributed

from .._base import settings
from .._base.checks import shape_text
from .._base.formats import Cast
from .._base.layer_checks import check_layer
from .._base.transforms import refuse_double_backward
from .._functional.layer_call import Call, Casts, gradient_types, run_layer
from .._functional.recipes import DENSE_DEFAULT, resolve_stateless
from .._ops.quantize import Operand, quantize
from ..recipe import Recipe
from .chunked_gemms import ABSENT, gather_and_multiply, multiply_and_scatter, sum_all_rows

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_X, _W, _DY, _W_T, _DY_T, _X_T = range(6)  # In a recipe's casts.


class _Setup(NamedTuple):
    group: str
    ranks: int
    casts: Casts
    dtype: torch.dtype  # Of the output, and of the operands of a GEMM in high precision.
    gradients: list[Any]  # The dtype of that of x, the weight and the bias, or None where nobody needs one.


def _cast(matrix: Tensor, cast: Cast, setup: _Setup) -> Operand:
    if cast.dtype is None:
        return Operand(matrix.detach().to(setup.dtype).contiguous())
    data, scale, _, _ = quantize(matrix.detach(), False, cast.dtype, *cast[1:])
    return Operand(data, scale, *cast[1:])


def _cast_both_ways(
    matrix: Tensor, straight: Cast | None, transposed: Cast | None, setup: _Setup
) -> tuple[Operand, Operand]:
    """The matrix and its transpose, each if it has a cast, from one read if they have the same."""
    if straight is not None and straight.dtype is not None and straight == transposed:
        data, scale, data_t, scale_t = quantize(matrix.detach(), True, straight.dtype, *straight[1:])
        block = straight[1:]
        return Operand(data, scale, *block), Operand(data_t, scale if scale_t is None else scale_t, *block)
    return (
        ABSENT if straight is None else _cast(matrix, straight, setup),
        ABSENT if transposed is None else _cast(matrix.mT, transposed, setup),
    )


def _as_chunks(matrix: Tensor, setup: _Setup) -> Tensor:
    return matrix.unflatten(0, (setup.ranks, matrix.shape[0] // setup.ranks))


def _forward_operands(ctx: Any, call: Call, x: Tensor, weight: Tensor) -> tuple[Operand, Operand]:
    """Q(x) and Q(w). Saves Q(x^T) if the weight needs a gradient, and the weight itself if x does."""
    setup, (for_x, for_weight, _) = call.setup, call.wanted
    straight, transposed = _cast_both_ways(
        x, setup.casts[_X], setup.casts[_X_T] if for_weight else None, setup
    )
    if True in call.wanted:
        ctx.save_for_backward(weight if for_x else None, transposed.data, transposed.scale)
        ctx.call = call
    return straight, _cast(weight, setup.casts[_W], setup)


def _saved_operands(ctx: Any) -> tuple[Operand, Operand]:
    """Q(w^T) and Q(x^T), or `ABSENT`."""
    setup, (weight, data, scale) = ctx.call.setup, ctx.saved_tensors
    return (
        ABSENT if weight is None else _cast(weight.mT, setup.casts[_W_T], setup),
        ABSENT if data is None else Operand(data, scale, *setup.casts[_X_T][1:]),
    )


def _gradient_casts(call: Call) -> tuple[Cast | None, Cast | None]:
    casts = call.setup.casts
    return casts[_DY] if call.wanted[0] else None, casts[_DY_T] if call.wanted[1] else None


def _finished(setup: _Setup, *gradients: Any) -> tuple[Tensor | None, ...]:
    pairs = zip(gradients, setup.gradients, strict=True)
    return None, *[None if dtype is None else gradient.to(dtype) for gradient, dtype in pairs]


class _AllGatherLinear(torch.autograd.Function):
    """Saves only this rank's Q(x^T), and gathers the others' in backward."""

    @staticmethod
    def forward(ctx: Any, call: Call, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        setup, (own, w) = call.setup, _forward_operands(ctx, call, x, weight)
        how = setup.group, setup.ranks, setup.dtype, settings.fast_forward, True
        return gather_and_multiply(*how, bias, *own, *w, *ABSENT, *ABSENT)[0]

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        (wanted, setup), fast = ctx.call, settings.fast_elsewhere
        w_t, x_t = _saved_operands(ctx)
        chunks, chunks_t = _cast_both_ways(_as_chunks(dy, setup), *_gradient_casts(ctx.call), setup)
        dx = dw = None
        if wanted[0]:
            dx = multiply_and_scatter(setup.group, setup.gradients[0], fast, None, *chunks, *w_t)
        if wanted[1]:
            how = setup.group, setup.ranks, setup.dtype, fast, False
            dw = gather_and_multiply(*how, None, *ABSENT, *ABSENT, *x_t, *chunks_t)[1]
        return _finished(setup, dx, dw, dy.sum(0, dtype=torch.float32) if wanted[2] else None)


class _LinearReduceScatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        setup = call.setup
        chunks, w = _forward_operands(ctx, call, _as_chunks(x, setup), weight)
        return multiply_and_scatter(setup.group, setup.dtype, settings.fast_forward, bias, *chunks, *w)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        wanted, setup = ctx.call
        dx = dw = None
        if wanted[0] or wanted[1]:
            w_t, chunks_t = _saved_operands(ctx)
            straight, transposed = _gradient_casts(ctx.call)
            if straight is not None and straight == transposed and straight.rows == straight.columns:
                transposed = None  # Square blocks transpose exactly, so one orientation travels.
            own, own_t = _cast_both_ways(dy, straight, transposed, setup)
            how = setup.group, setup.ranks, setup.gradients[0] or setup.dtype, settings.fast_elsewhere, True
            dx, dw = gather_and_multiply(*how, None, *own, *w_t, *own_t, *chunks_t)
        return _finished(setup, dx, dw, sum_all_rows(setup.group, dy) if wanted[2] else None)


def _checked_group(group: Any) -> Any:
    if group is None:
        if not (distributed.is_available() and distributed.is_initialized()):
            raise ValueError("group is None, but there is no default group; call init_process_group first")
        return distributed.group.WORLD
    if not (distributed.is_available() and isinstance(group, distributed.ProcessGroup)):
        raise TypeError(
            f"group is {group!r}; it must be None or a ProcessGroup that this rank is in, such as a mesh's "
            "get_group()"
        )
    return group


def _checked_call(x: Tensor, weight: Tensor, bias: Tensor | None, group: Any, recipe: Recipe) -> Call:
    dtype = check_layer(x, weight, bias, 2)
    if x.dim() < 2:
        raise ValueError(f"x has shape {shape_text(x.shape)}; it must have at least two axes")
    group, gradients = _checked_group(group), gradient_types(x, weight, bias)
    setup = _Setup(group.group_name, distributed.get_world_size(group), recipe._casts, dtype, gradients)
    return Call(tuple([wanted_dtype is not None for wanted_dtype in gradients]), setup)


def _run(function: Any, call: Call, x: Tensor, weight: Tensor, bias: Tensor | None, first: int) -> Tensor:
    """`first` is the size of the result's first axis."""
    y = run_layer(function, call, x.reshape(math.prod(x.shape[:-1]), x.shape[-1]), weight, bias)
    return y if x.dim() == 2 else y.view(first, *x.shape[1:-1], weight.shape[0])


def all_gather_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    group: "ProcessGroup | None" = None,
    recipe: Recipe | None = None,
) -> Tensor:
    """`linear` of every rank's `x`, joined along the first axis: [T / ranks, ..., K] to [T, ..., N / ranks].

    `weight` and `bias` are this rank's output features. `x` travels as FP8, and must have the same shape on
    every rank. The default recipe is token scaling.
    """
    recipe = resolve_stateless(recipe, DENSE_DEFAULT, "te.all_gather_linear")
    call = _checked_call(x, weight, bias, group, recipe)
    return _run(_AllGatherLinear, call, x, weight, bias, x.shape[0] * call.setup.ranks)


def linear_reduce_scatter(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    group: "ProcessGroup | None" = None,
    recipe: Recipe | None = None,
) -> Tensor:
    """This rank's part of the sum of every rank's `linear`: [T, ..., K / ranks] to [T / ranks, ..., N].

    `weight` is this rank's input features. `bias` is whole: it is added once, and every rank gets all of its
    gradient. The output's gradient travels as FP8. The default recipe is token scaling.
    """
    recipe = resolve_stateless(recipe, DENSE_DEFAULT, "te.linear_reduce_scatter")
    call = _checked_call(x, weight, bias, group, recipe)
    ranks = call.setup.ranks
    if x.shape[0] % ranks:
        raise ValueError(
            f"x has shape {shape_text(x.shape)}; its first axis must divide evenly among the {ranks} ranks"
        )
    return _run(_LinearReduceScatter, call, x, weight, bias, x.shape[0] // ranks)
