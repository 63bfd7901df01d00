"""DeepSpeed's ZeRO-3, which gives a parameter data only while its module runs, forward or backward."""

from collections.abc import Callable
from typing import Any

from torch import Size, Tensor

from .._base.checks import PARTITIONED
from .._base.torch_internals import saves_privately


def whole_shape(tensor: Tensor) -> Size:
    return getattr(tensor, PARTITIONED, tensor.shape)


def is_zero_class_hook(hook: object) -> bool:
    """Whether this is the `__init_subclass__` of `zero.Init`. It only wraps a subclass's own `__init__`."""
    home = getattr(getattr(hook, "__func__", None), "__module__", None)
    return home == "deepspeed.runtime.zero.partition_parameters"


def with_transpose(weight: Tensor, recipe: Any, multiply: Callable[[Tensor], Tensor]) -> Tensor:
    """`multiply(weight.mT)`, for a partitioned weight and a GEMM that is one autograd node.

    The view that it saves would keep a gathered weight alive. So the view is emptied as the parameter is, and
    has the parameter's data again while the node runs. A saved-tensor hook decides for itself what is kept.
    """
    view = weight.mT
    y = multiply(view)
    if not saves_privately() or y.grad_fn is None or y.is_nested or getattr(recipe, "_observe", None):
        return y

    def fill(*gradients: object) -> None:
        view.data = weight.data.mT

    def empty(*gradients: object) -> None:
        view.data = view.new_empty(0)

    y.grad_fn.register_prehook(fill)
    y.grad_fn.register_hook(empty)
    empty()
    return y
