"""Accumulating weight gradients straight into `weight.main_grad`, by Megatron's convention.

A trainer that hooks the weight's gradient gives it the attribute `grad_added_to_main_grad`, and discards
`.grad` once that is set. So what other modules have for that weight is added to `main_grad` too, and a zero
gradient makes the hook fire. Without the attribute, only those other modules write `.grad`.

Megatron-FSDP has no buffer until backward, when the weight's `get_main_grad()` gives it. With
`overwrite_main_grad`, what the buffer held before the pass is discarded.

An eager pass that would not write `.grad`, as `torch.autograd.grad` does not, leaves `main_grad` alone too.
Compiled code refuses such a pass.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from .._base.checks import FLOATS, check_same_device, check_shape, check_tensor
from .._base.torch_internals import (
    accumulates_everywhere,
    is_captured,
    is_empty_sparse,
    is_fake,
    pipeline_step,
    will_accumulate,
)
from .._ops.registry import traceable

_ADDED = "grad_added_to_main_grad"
# In the metadata of the weight's node: whether `main_grad` has been written since that node last ran.
_IS_WRITTEN = "te_main_grad_is_written"


def _is_prepared_in_backward(weight: Tensor) -> bool:
    return hasattr(weight, "get_main_grad") or getattr(weight, "overwrite_main_grad", False)


def is_decided_late(weight: Tensor) -> bool:
    """Whether backward has to run Python, which compiled code cannot.

    Under `zero_out_wgrad` the trainer itself adds what other modules leave in `.grad`.
    """
    discards_grad = hasattr(weight, _ADDED) and not getattr(weight, "zero_out_wgrad", False)
    return _is_prepared_in_backward(weight) or (discards_grad and _has_lasting_buffer(weight))


def _has_lasting_buffer(weight: Tensor) -> bool:
    return getattr(weight, "main_grad", None) is not None


def _checked(name: str, main_grad: Any, weight: Tensor) -> Tensor:
    check_tensor(name, main_grad, FLOATS)
    check_shape(name, main_grad, weight.shape)
    check_same_device("weight", weight, main_grad=main_grad)
    return main_grad


# ---- Megatron-FSDP ----


def _megatron_fsdp_needs_grad(weight: Tensor) -> bool:
    """Whether only `.grad` is safe: for a tied weight, or if it is not known how gradients are sharded.

    A tied weight's gradient is collected after all nested passes, between which `_ADDED` is cleared.
    """
    is_managed = getattr(weight, "__fsdp_param__", False)
    return is_managed and (getattr(weight, "_is_shared", False) or _shards_gradient(weight) is None)


def _shards_gradient(weight: Tensor) -> bool | None:
    return getattr(getattr(weight, "_gbuf", None), "is_data_distributed", None)


def _overwrites(weight: Tensor) -> bool:
    """Whether to zero the buffer first. An unsharded Megatron-FSDP one holds earlier microbatches."""
    is_sharded = _shards_gradient(weight)
    return getattr(weight, "overwrite_main_grad", False) if is_sharded is None else is_sharded


# ---- Backward ----


def _check_schedule(scales_gradients: bool) -> None:
    if scales_gradients:
        raise RuntimeError(
            "this pipeline schedule has scale_grads=True, which would divide each .grad but not main_grad; "
            "with fuse_wgrad_accumulation, pass scale_grads=False and divide the loss instead"
        )


def _buffer_of(weight: Any) -> Tensor:
    if hasattr(weight, "get_main_grad"):
        weight.main_grad = _checked("weight.get_main_grad()", weight.get_main_grad(), weight)
    return weight.main_grad


def _finish_pass(
    weight: Tensor, metadata: dict[str, bool], gradients: tuple[Tensor | None]
) -> tuple[Tensor] | None:
    """Runs after a pass's last use of the weight, on the sum of all that its uses gave autograd."""
    [gradient] = gradients
    is_written, metadata[_IS_WRITTEN] = metadata[_IS_WRITTEN], False
    if not hasattr(weight, _ADDED) or not (is_written or getattr(weight, _ADDED)):
        return None
    setattr(weight, _ADDED, True)  # Megatron-FSDP clears it whenever it gathers the weight.
    if gradient is None or is_empty_sparse(gradient):
        return None
    _buffer_of(weight).add_(gradient)
    return (torch.zeros_like(gradient),)


@traceable("(Tensor(a!) main_grad) -> ()")
def _check_compiled_pass(main_grad: Tensor) -> None:
    """It claims to write `main_grad`, so that it runs ahead of the GEMM that does."""
    if is_fake(main_grad):
        return
    if not accumulates_everywhere():
        raise RuntimeError(
            "a compiled layer with fuse_wgrad_accumulation adds to main_grad in every backward pass, so it "
            "cannot run under torch.autograd.grad, backward(inputs=...) or a zero-bubble schedule; leave the "
            "layer uncompiled, or turn the option off"
        )
    _check_schedule(pipeline_step().scales_gradients)


class CompiledAccumulator(NamedTuple):
    main_grad: Tensor
    placeholder_dtype: torch.dtype | None  # None if no trainer hooks the weight.

    def begin(self) -> tuple[Tensor | None, Tensor | None]:
        _check_compiled_pass(self.main_grad)
        dtype = self.placeholder_dtype
        return self.main_grad, None if dtype is None else torch.zeros_like(self.main_grad, dtype=dtype)


class EagerAccumulator(NamedTuple):
    weight: Any
    main_grad: Tensor | None  # None if the weight gives it in backward.
    node: Any  # The weight's gradient accumulator in the autograd graph.

    def begin(self) -> tuple[Tensor | None, Tensor | None]:
        """Where this backward pass adds the weight's gradient, if anywhere, and what autograd then gets."""
        step = pipeline_step()
        if step.in_weight_pass and is_captured(self.node):
            _check_schedule(step.scales_gradients)
            return self._begin_weight_pass()
        if not will_accumulate(self.node):
            return None, None
        _check_schedule(step.scales_gradients)
        return self._opened_buffer(), self._placeholder()

    def _begin_weight_pass(self) -> tuple[Tensor | None, Tensor]:
        """A zero-bubble schedule adds the result to `.grad` itself, and runs no hook."""
        if _is_prepared_in_backward(self.weight):
            raise RuntimeError(
                "a zero-bubble schedule runs no gradient hooks, so nothing would collect the main_grad of a "
                "weight with get_main_grad or overwrite_main_grad; use a schedule such as Schedule1F1B"
            )
        return self.main_grad, torch.zeros_like(self.weight)

    def _opened_buffer(self) -> Tensor:
        weight, metadata = self.weight, self.node.metadata
        main_grad = _buffer_of(weight) if self.main_grad is None else self.main_grad
        if _IS_WRITTEN not in metadata:
            self.node.register_prehook(functools.partial(_finish_pass, weight, metadata))
        if not metadata.get(_IS_WRITTEN) and _overwrites(weight):
            main_grad.zero_()
        metadata[_IS_WRITTEN] = True
        if hasattr(weight, _ADDED):
            setattr(weight, _ADDED, True)
        return main_grad

    def _placeholder(self) -> Tensor | None:
        """Sparse zeros take no memory and no fill. Under `zero_out_wgrad` the trainer reads them."""
        weight = self.weight
        if not hasattr(weight, _ADDED):
            return None
        layout = torch.strided if getattr(weight, "zero_out_wgrad", False) else torch.sparse_coo
        return torch.zeros(weight.shape, dtype=weight.dtype, layout=layout, device=weight.device)


Accumulator = CompiledAccumulator | EagerAccumulator


# ---- Forward ----


def refuse(weight: Tensor) -> None:
    """Raises if a weight that is not a plain tensor has a `main_grad`."""
    if hasattr(weight, "main_grad") or hasattr(weight, "get_main_grad"):
        raise ValueError(
            f"weight is a {type(weight).__name__} with a main_grad; fuse_wgrad_accumulation needs a plain "
            "weight"
        )


def accumulator_of(weight: Any) -> Accumulator | None:
    """For a call that gives `weight` a gradient. None if that goes to `.grad` as usual."""
    if hasattr(weight, "get_main_grad"):
        if _megatron_fsdp_needs_grad(weight):
            return None
        # A `main_grad` beside that is from an earlier pass, and may be freed.
        return EagerAccumulator(weight, None, get_gradient_edge(weight).node)
    if not _has_lasting_buffer(weight):
        return None
    main_grad = _checked("weight.main_grad", weight.main_grad, weight)
    if not torch.compiler.is_compiling():
        return EagerAccumulator(weight, main_grad, get_gradient_edge(weight).node)
    if not hasattr(weight, _ADDED):
        return CompiledAccumulator(main_grad, None)
    weight.grad_added_to_main_grad = True  # A compiled backward cannot set attributes.
    return CompiledAccumulator(main_grad, weight.dtype)
