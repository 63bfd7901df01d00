"""Whether a LoRA layer's call may be deferred now, as a dense layer that has an adapter."""

from typing import Any

from torch import nn

from ..._base.checks import FLOATS, PLAIN
from ..._base.torch_internals import is_hooked, weight_and_bias
from ..._distributed.tensor_parallel import is_distributed
from ..._functional.adapters import Adapter
from ..._modules.linear import TORCH_LINEAR, DenseLayer
from ..lora import Parts, active_parts
from .callees import Dense, as_dense, dropout_rate


def _matrix_of(layer: Any, will_be_gathered: bool) -> Any:
    """The weight of an adapter's A or B, or why that must be called."""
    cls, forward, code = TORCH_LINEAR
    if (
        type(layer) is not cls
        or cls.forward is not forward
        or forward.__code__ is not code
        or is_hooked(layer)
    ):
        return "has an adapter that is hooked, patched or not an nn.Linear"
    weight, bias = weight_and_bias(layer)
    if bias is not None:
        return "has an adapter with a bias"
    if type(weight) not in PLAIN and not (will_be_gathered and is_distributed(weight)):
        return "has an adapter that is sharded or a tensor subclass"
    return weight if weight.dtype in FLOATS else f"has an adapter in {weight.dtype}"


def _as_adapter(parts: Parts, will_be_gathered: bool) -> Adapter | str:
    dropout, a, b = parts[0], _matrix_of(parts[1], will_be_gathered), _matrix_of(parts[2], will_be_gathered)
    rate = None if is_hooked(dropout) else dropout_rate(dropout)
    if isinstance(a, str) or isinstance(b, str):
        return a if isinstance(a, str) else b
    if rate is None or not isinstance(parts[3], (int, float)):
        return "has an adapter whose dropout or scaling is not a plain one"
    return Adapter(a, b, parts[3], rate)


def as_adapted(module: nn.Module, will_be_gathered: bool = False) -> Dense | str:
    """As `as_dense`, for a module of PEFT's LoRA."""
    found = "is hooked" if is_hooked(module) else active_parts(module)
    if isinstance(found, str):
        return found
    layer, parts = found
    dense = as_dense(layer, will_be_gathered) if isinstance(layer, DenseLayer) else "is not converted"
    if isinstance(dense, str) or parts is None:
        return dense
    adapter = _as_adapter(parts, will_be_gathered)
    return adapter if isinstance(adapter, str) else Dense(*dense[:5], adapter, module)
