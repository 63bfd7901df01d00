"""GEMMs of quantized or plain operands. None of them is differentiable."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._base import settings
from .._base.axes import axis_pair, check_paired_sizes, free_axes, merge_axes
from .._base.checks import (
    FLOATS,
    FP8,
    check_count,
    check_dtype,
    check_same_device,
    check_shape,
    check_tensor,
    shape_text,
)
from .._base.formats import E8M0, block_count
from .._ops import gemm as ops
from .._ops.group_sizes import GroupSizes, sizes_beside
from .._ops.quantize import Operand
from .quantize import Quantized, checked_operand, raw_scale


@dataclass(frozen=True)
class GemmConfig:
    """`high_precision_accumulation=None` follows NVTE_FP8_GEMM_HIGH_PRECISION_ACCUMULATION, else is True."""

    out_dtype: torch.dtype = torch.bfloat16
    high_precision_accumulation: bool | None = None
    accumulate: bool = False

    def __post_init__(self) -> None:
        check_dtype("out_dtype", self.out_dtype, FLOATS)
        if self.high_precision_accumulation not in (None, True, False):
            raise TypeError(
                f"high_precision_accumulation is {self.high_precision_accumulation!r}; it must be a bool "
                "or None"
            )
        if self.accumulate not in (True, False):
            raise TypeError(f"accumulate is {self.accumulate!r}; it must be a bool")


_DEFAULT_CONFIG = GemmConfig()


def _resolve(config: GemmConfig | None) -> tuple[GemmConfig, bool]:
    """The config, and whether it allows fast accumulation."""
    config = _DEFAULT_CONFIG if config is None else config
    if not isinstance(config, GemmConfig):
        raise TypeError(f"config is {config!r}; it must be a te.GemmConfig")
    precise = config.high_precision_accumulation
    return config, settings.fast_elsewhere if precise is None else not precise


def _spread_scale(operand: Operand, axis: int) -> Tensor:
    """The scales with one entry for each index along matrix axis -2 or -1."""
    assert operand.scale is not None
    size = operand.data.shape[axis]
    side = (operand.rows if axis == -2 else operand.columns) or max(size, 1)
    return operand.scale.index_select(axis, torch.arange(size, device=operand.data.device) // side)


def _as_matrix(operand: Operand, free: list[int], contracted: list[int]) -> Operand:
    """The operand as [free, contracted]. Where axes merge, blocks shrink to one element along them."""
    if free == [0] and contracted == [1]:
        return operand
    data = merge_axes(operand.data, free, contracted)
    if operand.scale is None:
        return Operand(data)
    rank = operand.data.dim()
    sides = []
    for axes in (free, contracted):
        matrix_axes = [axis - rank for axis in axes if axis >= rank - 2]
        if len(axes) == 1 and matrix_axes:
            sides.append(operand.rows if matrix_axes[0] == -2 else operand.columns)
            continue
        sides.append(1)
        for axis in matrix_axes:
            operand = operand._replace(scale=_spread_scale(operand, axis))
    assert operand.scale is not None
    return Operand(data, merge_axes(operand.scale, free, contracted), sides[0], sides[1], operand.kind)


def _check_bias(bias: Tensor | None, shape: list[int]) -> None:
    if bias is not None:
        check_tensor("bias", bias, FLOATS)
        check_shape("bias", bias, shape)


def _may_overlap(tensor: Tensor) -> bool:
    """False if each axis steps past all that the finer ones span."""
    axes = [(stride, size) for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]
    return tensor.numel() > 0 and any(
        stride
        <= sum([step * (count - 1) for j, (step, count) in enumerate(axes) if j != i and step <= stride])
        for i, (stride, _) in enumerate(axes)
    )


def _check_out(out: Tensor | None, shape: list[int], config: GemmConfig) -> None:
    if out is None:
        if config.accumulate:
            raise ValueError("out is None, but config.accumulate needs a tensor to add into")
        return
    check_tensor("out", out, (config.out_dtype,))
    check_shape("out", out, shape)
    if out.requires_grad and torch.is_grad_enabled():
        raise ValueError("out requires a gradient, but gemm is not differentiable")
    if _may_overlap(out):
        raise ValueError(f"out has strides {shape_text(out.stride())}; its elements must not overlap")


def _can_write_directly(out: Tensor, rows: int, inputs: list[Tensor | None]) -> bool:
    if torch.compiler.is_compiling() or not (
        out.is_contiguous() or (out.dim() == 2 and out.shape[0] == rows)
    ):
        return False
    storage = out.untyped_storage()
    return not any(tensor is not None and tensor.untyped_storage() is storage for tensor in inputs)


def _multiply_into(
    out: Tensor, a: Operand, b: Operand, bias: Tensor | None, fast: bool, accumulate: bool
) -> Tensor:
    shape = (a.data.shape[0], b.data.shape[0])
    if _can_write_directly(out, shape[0], [a.data, a.scale, b.data, b.scale, bias]):
        ops.gemm_into(out.view(shape), a, b, fast, accumulate, bias)
        torch.autograd.graph.increment_version(out)
        return out
    result = ops.gemm_onto(out.reshape(shape), fast, accumulate, bias, *a, *b)
    return out.copy_(result.view(out.shape))


def gemm(
    a: Quantized | Tensor,
    b: Quantized | Tensor,
    *,
    bias: Tensor | None = None,
    contracting_dims: Any = ((-1,), (-1,)),
    out: Tensor | None = None,
    config: GemmConfig | None = None,
) -> Tensor:
    """`torch.tensordot` of the operands' values. The default, `a @ b.T`, is the fast layout.

    `bias` has the shape of `b`'s free axes. The result goes into `out` if that is given.
    """
    config, fast = _resolve(config)
    left, right = checked_operand("a", a), checked_operand("b", b)
    shapes = (left.data.shape, right.data.shape)
    contracted = axis_pair("contracting_dims", contracting_dims, (len(shapes[0]), len(shapes[1])))
    free = [free_axes("contracting_dims", len(shapes[side]), contracted[side]) for side in (0, 1)]
    check_paired_sizes(("a", "b"), shapes, contracted)
    free_shapes = [[shapes[side][axis] for axis in free[side]] for side in (0, 1)]
    shape = free_shapes[0] + free_shapes[1]
    _check_bias(bias, free_shapes[1])
    _check_out(out, shape, config)
    check_same_device("a", left.data, b=right.data, bias=bias, out=out)
    left, right = _as_matrix(left, free[0], contracted[0]), _as_matrix(right, free[1], contracted[1])
    bias = None if bias is None else bias.detach().flatten()
    if out is not None:
        return _multiply_into(out, left, right, bias, fast, bool(config.accumulate))
    result = ops.gemm(config.out_dtype, fast, bias, None, *left, *right)
    return result if len(free[0]) == len(free[1]) == 1 else result.view(shape)


def grouped_gemm(
    a: Quantized | Tensor,
    b: Quantized | Tensor,
    group_sizes: GroupSizes,
    *,
    bias: Tensor | None = None,
    config: GemmConfig | None = None,
) -> Tensor:
    """Multiplies consecutive groups of the rows of `a` [M, K], each by its own matrix of `b` [G, N, K].

    Rows past the last group give zeros. A CUDA `group_sizes` is never read by the host.
    """
    config, fast = _resolve(config)
    if config.accumulate:
        raise ValueError("config.accumulate is True; only gemm accumulates")
    left, right = checked_operand("a", a), checked_operand("b", b)
    check_tensor("a", left.data, FLOATS + FP8, axes=2)
    check_tensor("b", right.data, FLOATS + FP8, axes=3)
    check_paired_sizes(("a", "b"), (left.data.shape, right.data.shape), ([1], [2]))
    _check_bias(bias, list(right.data.shape[:2]))
    check_same_device("a", left.data, b=right.data, bias=bias)
    sizes = sizes_beside("a", left.data, group_sizes, right.data.shape[0])
    return ops.gemm(config.out_dtype, fast, None if bias is None else bias.detach(), sizes, *left, *right)


def _block_size(k: int, blocks: int, given: int | None) -> int:
    if given is None:
        if (k == 0) != (blocks == 0) or k % max(blocks, 1):
            raise ValueError(
                f"K is {int(k)} and lhs_scales has {int(blocks)} blocks; they must divide it, or "
                "block_size must be given"
            )
        return k // blocks if blocks else 1
    return check_count("block_size", given, 1)


def _block_scaled(name: str, data: Tensor, scales: Tensor, block_size: int) -> Operand:
    check_shape(f"{name}_scales", scales, (*data.shape[:2], block_count(data.shape[2], block_size)))
    return Operand(
        data.detach(), raw_scale(scales), 1, block_size, 0 if scales.dtype == torch.float32 else E8M0
    )


def scaled_matmul(
    lhs: Tensor,
    rhs: Tensor,
    lhs_scales: Tensor,
    rhs_scales: Tensor,
    out_dtype: torch.dtype = torch.float32,
    *,
    block_size: int | None = None,
) -> Tensor:
    """[B, M, K] by [B, N, K], with E8M0 or float32 scales [B, M, Kb] and [B, N, Kb], gives [B, M, N].

    `block_size=None` means `K / Kb`; pass it when the last block is partial.
    """
    for name, data, scales in (("lhs", lhs, lhs_scales), ("rhs", rhs, rhs_scales)):
        check_tensor(name, data, FP8 + FLOATS, axes=3)
        check_tensor(f"{name}_scales", scales, (torch.float8_e8m0fnu, torch.float32), axes=3)
    check_dtype("out_dtype", out_dtype, FLOATS)
    check_paired_sizes(("lhs", "rhs"), (lhs.shape, rhs.shape), ([0, 2], [0, 2]))
    check_same_device("lhs", lhs, rhs=rhs, lhs_scales=lhs_scales, rhs_scales=rhs_scales)
    size = _block_size(lhs.shape[2], lhs_scales.shape[2], block_size)
    left, right = _block_scaled("lhs", lhs, lhs_scales, size), _block_scaled("rhs", rhs, rhs_scales, size)
    return ops.gemm(out_dtype, settings.fast_elsewhere, None, None, *left, *right)
