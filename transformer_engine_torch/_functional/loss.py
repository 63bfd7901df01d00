"""The output head and its cross-entropy as one layer, whose logits exist only a chunk at a time."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base.checks import INDICES, check_count, check_number, check_same_device, check_shape, check_tensor
from .._base.formats import HIGH_PRECISION
from .._base.layer_checks import check_layer
from .._base.torch_internals import is_traced, refuse_transforms, saves_privately, take_saved
from .._base.transforms import refuse_double_backward
from .._ops import loss as ops
from .._ops.description import DTYPES, cast_codes
from .._plan.accumulation import grads_to_add_to, is_worthwhile, placeholder_for
from ..recipe import Recipe
from .layer_call import Call, gradient_types, run_layer
from .recipes import DENSE_DEFAULT, resolve_stateless

# The room for a chunk's logits. On a GPU it holds 4,096 tokens of the usual vocabularies, enough to keep
# the GEMMs at full speed and to hide each chunk's pass over the weight's gradient.
LOGIT_BYTES = {"cuda": 5 << 28, "cpu": 1 << 26}
# The room for the logits' whole gradient in FP8. If it fits, backward computes the weight's gradient from it.
# No chunk then passes over that gradient, so chunks can be smaller.
DEFERRED_BYTES = {"cuda": 1 << 31, "cpu": 1 << 27}
_TOKEN_STEP, _MAX_STEPS, _MAX_DEFERRED_STEPS = 128, 128, 16
_WEIGHT = 1  # Its place among the operands.


class LossForm(NamedTuple):
    """In the order of the operator's arguments."""

    scale: float  # Of the logits, ahead of the cap.
    softcap: float  # 0 for none.
    smoothing: float
    ignore_index: int
    reduction: int


def _device_kind(x: Tensor) -> str:
    return "cuda" if x.is_cuda else "cpu"


def _can_defer(weight: Tensor, tokens: int, form: LossForm, recipe: Recipe) -> bool:
    if ops.REDUCTIONS[form.reduction] == "none" or recipe._casts[2:] != DENSE_DEFAULT._casts[2:]:
        return False
    fits = weight.shape[1] > 0 and 0 < tokens * weight.shape[0] <= DEFERRED_BYTES[_device_kind(weight)]
    return True if fits else False  # noqa: SIM210  Not symbolic.


def _chunk_tokens(weight: Tensor, dtype: torch.dtype, defers: bool) -> int:
    steps = LOGIT_BYTES[_device_kind(weight)] // (max(weight.shape[0], 1) * dtype.itemsize * _TOKEN_STEP)
    return _TOKEN_STEP * min(max(steps, 1), _MAX_DEFERRED_STEPS if defers else _MAX_STEPS)


def _add_to(total: Tensor, gradient: Tensor | None, deferred: list[Tensor], upstream: Any) -> Tensor:
    if gradient is None:
        ops.add_wgrad(total, deferred, upstream)
    else:
        ops.add_gradient(total, gradient, upstream)
    return placeholder_for(total)


def _finished(ctx: Any, computed: list[Any], upstream: Any, may_overwrite: bool) -> list[Tensor | None]:
    """Each operand's gradient, from what `ops.loss_forward` gave beside the loss."""
    dtypes, _, is_large = ctx.call.setup
    sums = grads_to_add_to(ctx, [(_WEIGHT, _WEIGHT)]) if is_large else {}
    gradients, deferred = computed[: len(dtypes)], computed[len(dtypes) :]
    results: list[Tensor | None] = []
    for place, (gradient, dtype) in enumerate(zip(gradients, dtypes, strict=True)):
        if dtype is None:
            results.append(None)
        elif place in sums:
            results.append(_add_to(sums[place], gradient, deferred, upstream))
        elif gradient is None:
            results.append(ops.loss_backward_wgrad(deferred, upstream, dtype))
        else:
            results.append(ops.loss_backward(gradient, upstream, dtype, may_overwrite))
    return results


class _EarlyLoss(torch.autograd.Function):
    """Differentiates in forward, while it has the logits. Backward scales, and runs any deferred GEMM."""

    @staticmethod
    def forward(
        ctx: Any, call: Call, x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor
    ) -> Tensor:
        loss, *gradients = ops.loss_forward(x, weight, bias, target, None, call.wanted, *call.setup[1])
        if True in call.wanted:
            ctx.save_for_backward(*gradients)
            ctx.call, ctx.is_private = call, saves_privately()
        return loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        gradients, is_last_use = take_saved(ctx)
        return None, *_finished(ctx, gradients, upstream, is_last_use and ctx.is_private), None


class _LateLoss(torch.autograd.Function):
    """Computes the logits again in backward, for a sum over tokens whose weights forward cannot know."""

    @staticmethod
    def forward(
        ctx: Any, call: Call, x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor
    ) -> Tensor:
        ctx.save_for_backward(x, weight, bias, target)
        ctx.call = call
        return ops.loss_forward(x, weight, bias, target, None, (False, False, False), *call.setup[1])[0]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        call, (x, weight, bias, target) = ctx.call, ctx.saved_tensors
        _, *gradients = ops.loss_forward(x, weight, bias, target, upstream, call.wanted, *call.setup[1])
        return None, *_finished(ctx, gradients, None, not is_traced()), None


def run_loss(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    form: LossForm,
    recipe: Recipe,
    fp8_logits: bool,
) -> Tensor:
    refuse_transforms(())
    dtype = check_layer(x, weight, bias, 2)
    check_tensor("target", target, INDICES)
    check_shape("target", target, x.shape[:-1])
    check_same_device("x", x, target=target)
    casts = recipe._casts if fp8_logits else (HIGH_PRECISION, HIGH_PRECISION, *recipe._casts[2:])
    types = gradient_types(x, weight, bias)
    defers = types[_WEIGHT] is not None and _can_defer(weight, target.numel(), form, recipe)
    chunk = _chunk_tokens(weight, dtype, defers)
    options = DTYPES.index(dtype), *cast_codes(casts, dtype)
    # When it defers, this only makes the bias's gradient float32, which is not worth a guard on the tokens.
    in_chunks = True if defers or target.numel() > chunk else False  # noqa: SIM210  Not symbolic.
    is_large = types[_WEIGHT] is not None and is_worthwhile(weight)
    setup = types, (in_chunks, defers, *form, chunk, options), is_large
    call = Call(tuple([wanted is not None for wanted in types]), setup)
    is_late = ops.REDUCTIONS[form.reduction] == "none" and True in call.wanted[1:]
    return run_layer(_LateLoss if is_late else _EarlyLoss, call, x, weight, bias, target)


def checked_form(
    ignore_index: int, reduction: str, label_smoothing: float, softcap: float | None
) -> LossForm:
    if reduction not in ops.REDUCTIONS:
        raise ValueError(f"reduction is {reduction!r}; it must be one of {ops.REDUCTIONS}")
    smoothing = check_number("label_smoothing", label_smoothing)
    if not 0 <= smoothing <= 1:
        raise ValueError(f"label_smoothing is {smoothing}; it must be from 0 to 1")
    cap = 0.0 if softcap is None else check_number("softcap", softcap)
    if softcap is not None and not 1e-30 <= cap <= 1e30:
        raise ValueError(f"softcap is {softcap}; it must be None or positive, from 1e-30 to 1e30")
    ignored = check_count("ignore_index", ignore_index, -(2**63), 2**63 - 1)
    return LossForm(1.0, cap, smoothing, ignored, ops.REDUCTIONS.index(reduction))


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    recipe: Recipe | None = None,
    fp8_logits: bool = False,
) -> Tensor:
    """`F.cross_entropy(F.linear(x, weight, bias).float(), target)`, in bounded scratch memory.

    `x` is [..., H] and `target` [...]. `softcap` makes the logits `softcap * tanh(z / softcap)`. The logits
    keep the operands' precision unless `fp8_logits` is set; the two gradient GEMMs run in FP8. A target
    outside the vocabulary raises on the CPU, and on CUDA makes that token's loss NaN.
    """
    recipe = resolve_stateless(recipe, DENSE_DEFAULT, "te.linear_cross_entropy")
    if not isinstance(fp8_logits, bool):
        raise TypeError(f"fp8_logits is {fp8_logits!r}; it must be True or False")
    form = checked_form(ignore_index, reduction, label_smoothing, softcap)
    return run_loss(x, weight, bias, target, form, recipe, fp8_logits)
