"""Subclasses of `nn.Linear` whose `forward` writes its GEMM out, perhaps in the input's dtype."""

import functools
import re
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from .._base.checks import FLOATS
from .._base.layer_checks import autocast_dtype
from .._base.patches import Replaced, as_it_is
from .._modules.linear import Linear, run_dense
from .class_swap import Subclass, kind_of, original_class, own_class, plain_forward
from .dense import LinearRule

_LINEAR = functional.linear  # As it is before anyone patches it.
_FUNCTIONAL = SimpleNamespace(linear=lambda input, weight, bias=None: _LINEAR(input, weight, bias))
_NN = SimpleNamespace(functional=_FUNCTIONAL)
_VISIBLE = {id(functional): _FUNCTIONAL, id(nn): _NN, id(torch): SimpleNamespace(nn=_NN)}

# These match the text that `_spelled` gives.
_CAST = re.compile(r"(?:to|type|type_as)\((weight|bias), (?:x|getattr\(x, dtype\))\)")
_GEMMS = ("linear(x, weight, None)", "matmul(x, getattr(weight, T))", "matmul(x, t(weight))")
_WITH_BIAS = ("linear(x, weight, bias)", *[f"add({gemm}, bias)" for gemm in _GEMMS])

Casts = tuple[str, ...]  # The parameters that a `forward` casts to its input's dtype.


class _Layer(NamedTuple):
    weight: fx.Proxy
    bias: fx.Proxy | None


def _spelled(node: object) -> str:
    if not isinstance(node, fx.Node):
        return str(node)
    name = getattr(node.target, "__name__", str(node.target))
    arguments = ", ".join(map(_spelled, [*node.args, *node.kwargs.values()]))
    return f"{name}({arguments})" if arguments else name


@functools.lru_cache(maxsize=128)
def _traced_casts(forward: FunctionType, code: CodeType, has_bias: bool) -> Casts | None:
    """It is traced with only `F.linear` in reach, so that reading a mode or having an effect raises.

    So does a branch on a proxy's data or shape.
    """
    scope: dict[str, object] = {"__builtins__": {}}
    scope |= {
        name: _VISIBLE[id(value)] for name, value in forward.__globals__.items() if id(value) in _VISIBLE
    }
    names, graph = set(scope), fx.Graph()
    tracer = fx.proxy.GraphAppendingTracer(graph)
    x, weight, bias = (fx.Proxy(graph.placeholder(name), tracer) for name in ("x", "weight", "bias"))
    try:
        result = FunctionType(code, scope)(_Layer(weight, bias if has_bias else None), x).node
    except Exception:
        return None
    is_pure = all(node.users or node is result or node.op == "placeholder" for node in graph.nodes)
    is_linear = _CAST.sub(r"\1", _spelled(result)) in (_WITH_BIAS if has_bias else _GEMMS)
    return tuple(_CAST.findall(_spelled(result))) if is_pure and is_linear and set(scope) == names else None


def _casts_of(cls: type, has_bias: bool) -> Casts | None:
    """None unless the class has a `forward` of its own, which computes just a linear layer."""
    forward = plain_forward(cls)
    if forward is None or forward is nn.Linear.forward:
        return None
    if forward.__closure__:  # It cannot be traced, and caching it could keep its class alive.
        return None
    return _traced_casts(forward, forward.__code__, has_bias)


def _is_taken(x: Tensor, parameter: Tensor | None, is_cast: bool) -> bool:
    """Whether the written `forward` would neither move the parameter nor meet it in another dtype."""
    if parameter is None:
        return True
    agrees = is_cast or parameter.dtype == x.dtype or autocast_dtype(x) is not None
    return agrees and parameter.device == x.device and x.dtype in FLOATS


class WrittenOutLinearRule(LinearRule):
    kind = "written-out linear"

    def matches(self, module: nn.Module) -> bool:
        if self.is_applied(module) or not isinstance(module, nn.Linear) or isinstance(module, Linear):
            return self.is_applied(module)
        has_bias = "bias" in getattr(module, "parametrizations", ()) or module.bias is not None
        return _casts_of(original_class(module), has_bias) is not None

    def is_applied(self, module: Any) -> bool:
        return kind_of(module) == self.kind

    def forward_skip_reason(self, cls: Any) -> str:
        return ""

    def is_fp8_forward(self, layer: Any, function: FunctionType) -> bool:
        return function is own_class(layer)._te_forward

    def subclass(self, original: Any) -> Subclass:
        unbiased, biased = _casts_of(original, False), _casts_of(original, True)

        def forward(self: Any, input: Tensor) -> Tensor:
            weight, bias = self.weight, self.bias
            casts = unbiased if bias is None else biased
            if casts == ():
                return run_dense(self, input, weight, bias)
            if (
                casts
                and _is_taken(input, weight, "weight" in casts)
                and _is_taken(input, bias, "bias" in casts)
            ):
                differs = weight.dtype != input.dtype or (bias is not None and bias.dtype != input.dtype)
                return run_dense(self, input, weight, bias, differs and autocast_dtype(input) is None)
            return original.forward(self, input)

        replaced = Replaced(original) if unbiased is biased is None else as_it_is(original)
        return (original, Linear), {"forward": forward, "_te_replaces": replaced}
