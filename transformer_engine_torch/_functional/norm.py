"""What a norm is, and running one apart from any product."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base.checks import FLOATS, check_number, check_same_device, check_shape, check_tensor
from .._base.transforms import refuse_double_backward
from .._ops import norm as ops
from .layer_call import Call, checked_call, gradient_types, run_layer


@dataclass(frozen=True, eq=False)
class NormSpec:
    """An `"rms"` or `"layer"` norm of the last axis, times `weight + weight_offset`, plus `bias`."""

    weight: Tensor | None
    bias: Tensor | None = None
    eps: float = 1e-6
    kind: str = "rms"
    weight_offset: float = 0.0

    def __post_init__(self) -> None:
        for name, tensor in (("weight", self.weight), ("bias", self.bias)):
            if tensor is not None and not isinstance(tensor, Tensor):
                raise TypeError(f"{name} is a {type(tensor).__name__}; it must be a tensor or None")
        if self.kind not in ops.NORM_KINDS[1:]:
            raise ValueError(f"kind is {self.kind!r}; it must be 'rms' or 'layer'")
        if check_number("eps", self.eps) < 0:
            raise ValueError(f"eps is {self.eps}; it must not be negative")
        if check_number("weight_offset", self.weight_offset) != 0 and self.weight is None:
            raise ValueError(f"weight_offset is {self.weight_offset}; without a weight it must be 0")


class Norm(NamedTuple):
    """A `NormSpec` as the operators take it."""

    gain: Tensor | None
    shift: Tensor | None
    kind: int
    epsilon: float
    offset: float


NO_NORM = Norm(None, None, 0, 0.0, 0.0)


def check_spec(name: str, spec: object) -> Norm:
    if spec is None:
        return NO_NORM
    if not isinstance(spec, NormSpec):
        raise TypeError(f"{name} is a {type(spec).__name__}; it must be a te.NormSpec or None")
    return Norm(
        spec.weight, spec.bias, ops.NORM_KINDS.index(spec.kind), float(spec.eps), float(spec.weight_offset)
    )


def check_affine(name: str, x_name: str, x: Tensor, gain: Tensor | None, shift: Tensor | None) -> None:
    for field, tensor in ((f"{name}.weight", gain), (f"{name}.bias", shift)):
        if tensor is not None:
            check_tensor(field, tensor, FLOATS)
            check_shape(field, tensor, x.shape[-1:])
            check_same_device(x_name, x, **{field: tensor})


def check_residual(
    x: Tensor, residual: Tensor | None, features: int, dtype: torch.dtype
) -> torch.dtype | None:
    """Returns the dtype of its sum with a result of `dtype`."""
    if residual is None:
        return None
    check_tensor("residual", residual, FLOATS)
    check_shape("residual", residual, (*x.shape[:-1], features))
    check_same_device("x", x, residual=residual)
    return torch.promote_types(residual.dtype, dtype)


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        call: Call,
        x: Tensor,
        residual: Tensor | None,
        gain: Tensor | None,
        shift: Tensor | None,
        kind: int,
        epsilon: float,
        offset: float,
    ) -> Tensor:
        saves = True in call.wanted[:3]
        y, moments = ops.normalize(x, residual, gain, shift, kind, epsilon, offset, call.plan, saves)
        if saves:
            ctx.save_for_backward(x, moments, gain, shift)
        if True in call.wanted:
            ctx.others = kind, offset, call.wanted
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        wanted = ctx.others[2]
        dx = d_gain = d_shift = None
        if True in wanted[:3]:
            dx, d_gain, d_shift = ops.normalize_gradient(dy, *ctx.saved_tensors, *ctx.others)
        return None, dx, dy if wanted[3] else None, d_gain, d_shift, None, None, None


def _check(
    dtype: torch.dtype, x: Tensor, residual: Tensor | None, gain: Tensor | None, shift: Tensor | None
) -> Call:
    check_tensor("x", x, FLOATS)
    check_affine("norm", "x", x, gain, shift)
    wanted = tuple([each is not None for each in gradient_types(x, gain, shift, residual)])
    return Call((), wanted, check_residual(x, residual, x.shape[-1], dtype) or dtype)


def normalize(x: Tensor, norm: Norm, dtype: torch.dtype, residual: Tensor | None = None) -> Tensor:
    """`residual + norm(x).to(dtype)`, rounded once."""
    call = checked_call(_check, dtype, x, residual, norm[0], norm[1])
    return run_layer(_Normalize, call, x, residual, *norm)
