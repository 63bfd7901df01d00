"""Subclasses of `nn.Linear` that write its GEMM out as `x @ weight.T + bias`, as Falcon's does."""

import functools
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import fx, nn
from torch.nn import functional

from .._base.patches import Replaced, as_it_is
from .._convert.class_swap import Subclass, kind_of, original_class, own_class, plain_forward
from .._convert.dense import LinearRule
from .._modules.linear import Linear

_LINEAR = functional.linear  # As it is before anyone patches it.
_FUNCTIONAL = SimpleNamespace(linear=_LINEAR)
_NN = SimpleNamespace(functional=_FUNCTIONAL)
_VISIBLE = {id(functional): _FUNCTIONAL, id(nn): _NN, id(torch): SimpleNamespace(nn=_NN)}
_SPELLINGS = (
    lambda self, x: x @ self.weight.T if self.bias is None else x @ self.weight.T + self.bias,
    lambda self, x: x @ self.weight.t() if self.bias is None else x @ self.weight.t() + self.bias,
    lambda self, x: _LINEAR(x, self.weight, self.bias),
)


class _Layer(NamedTuple):
    weight: fx.Proxy
    bias: fx.Proxy | None


def _graph(forward: Any, has_bias: bool) -> str:
    """A proxy raises at a branch on its data or its shape."""
    graph = fx.Graph()
    tracer = fx.proxy.GraphAppendingTracer(graph)
    x, weight, bias = (fx.Proxy(graph.placeholder(name), tracer) for name in ("x", "weight", "bias"))
    graph.output(forward(_Layer(weight, bias if has_bias else None), x).node)
    return str(graph)


@functools.lru_cache(maxsize=64)
def _computes_linear(forward: FunctionType, code: CodeType) -> bool:
    """It is traced with only `F.linear` in reach, so that reading a mode or having an effect raises."""
    scope = {
        name: _VISIBLE[id(value)] for name, value in forward.__globals__.items() if id(value) in _VISIBLE
    }
    scope["__builtins__"] = {}  # type: ignore[assignment]
    names = set(scope)
    try:
        graphs = [_graph(FunctionType(code, scope), has_bias) for has_bias in (False, True)]
    except Exception:
        return False
    known = [[_graph(spelling, has_bias) for has_bias in (False, True)] for spelling in _SPELLINGS]
    return graphs in known and set(scope) == names


def _is_written_out(cls: type) -> bool:
    """Of a `forward` other than that of `nn.Linear` itself, or a patch of it."""
    forward = plain_forward(cls)
    return forward not in (None, nn.Linear.forward) and _computes_linear(forward, forward.__code__)


class WrittenOutLinearRule(LinearRule):
    kind = "written-out linear"

    def matches(self, module: nn.Module) -> bool:
        is_subclass = isinstance(module, nn.Linear) and not isinstance(module, Linear)
        return self.is_applied(module) or (is_subclass and _is_written_out(original_class(module)))

    def is_applied(self, module: Any) -> bool:
        return kind_of(own_class(module)) == self.kind

    def forward_obstacle(self, cls: Any) -> str:
        return ""

    def subclass(self, original: Any) -> Subclass:
        replaced = as_it_is(original) if _is_written_out(original) else Replaced(original)
        return (original, Linear), {"forward": Linear.forward, "_te_replaces": replaced}
