"""Logits that are not computed until something other than the loss needs their values."""

import contextlib
import functools
import math
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base.layer_checks import autocast_dtype
from .._base.torch_internals import (
    NoSubclassFunctions,
    is_compiler_looking,
    saves_privately,
    version_of,
)
from .._convert.conventions import is_hooked_beyond_moves
from .._functional.embedding import TiedWeight
from .._functional.loss import LossForm, run_loss
from .._modules.linear import Linear
from ..recipe import Recipe
from .wrapping import OPERATORS

_MULTIPLY = ("mul", "mul_", "__mul__", "__rmul__", "__imul__")
_DIVIDE = ("div", "div_", "__truediv__", "__itruediv__", "__idiv__")
_IN_PLACE = ("mul_", "__imul__", "div_", "__itruediv__", "__idiv__", "tanh_")
_STEPS = (*_MULTIPLY, *_DIVIDE, "tanh", "tanh_", "float", "to", "contiguous")
_METADATA = ("shape", "dtype", "device", "ndim", "is_cuda", "size", "dim", "numel")


class _Formula:
    """`scale * head(x)`, or with a cap `cap * tanh(scale * head(x))`. `value` is that, once computed."""

    def __init__(self, dtype: torch.dtype, scale: float, cap: float | None) -> None:
        self.dtype, self.scale, self.cap = dtype, scale, cap
        self.value: Any = None
        self.writes = 0  # The steps in place that have led to it.

    def after(self, name: str, operands: tuple[Any, ...]) -> "_Formula | None":
        """The formula for a tensor method's result, if there is one."""
        dtype, scale, cap = self.dtype, self.scale, self.cap
        if not operands and name in ("tanh", "tanh_") and cap is None:
            return _Formula(dtype, scale, 1.0)
        if not operands and name == "contiguous":
            return self
        operand = operands[0] if len(operands) == 1 else None
        cast = torch.float32 if name == "float" else operand if name == "to" else None
        if isinstance(cast, torch.dtype) and cast in (dtype, torch.float32):
            return self if cast == dtype else _Formula(cast, scale, cap)
        if name in _MULTIPLY + _DIVIDE and isinstance(operand, (int, float)) and 0 < abs(operand) < math.inf:
            factor = operand if name in _MULTIPLY else 1 / operand
            return (
                _Formula(dtype, scale * factor, None) if cap is None else _Formula(dtype, scale, cap * factor)
            )
        return None


class _Request(NamedTuple):
    """The input of a head that FSDP2 shards by itself. `F.linear` hands it the gathered weight."""

    x: Tensor
    finish: Callable[..., Tensor]

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> Tensor:
        request, weight, bias = args
        return request.finish(request.x, weight, bias)


def autograd_state() -> tuple[bool, bool]:
    """What differs inside `no_grad` or a checkpoint."""
    return torch.is_grad_enabled(), saves_privately()


class HeadCall:
    """A call of the head that was put off, with the steps that have followed it."""

    def __init__(self, head: Any, x: Tensor, tied: TiedWeight | None) -> None:
        self.head, self.tied, self.autocast = head, tied, autocast_dtype(x)
        self.has_grad, self.saves_privately = autograd_state()
        self.x = x.clone(memory_format=torch.contiguous_format)  # The caller may yet change its own.
        self.shape = (*x.shape[:-1], head.weight.shape[0])
        self.first = _Formula(self.autocast or x.dtype, 1.0, None)
        self.steps: list[tuple[Any, _Formula, tuple[Any, ...], _Formula]] = []
        self.used_by = ""  # The name of the function that needed the values, once one has.
        self.handed_out: list[weakref.ref[Tensor]] = []

    def as_called(self) -> Any:
        """A context with the autocast state of the head's call."""
        if autocast_dtype(self.x) == self.autocast:
            return contextlib.nullcontext()
        return torch.autocast(self.x.device.type, self.autocast, enabled=self.autocast is not None)

    def is_pending(self) -> bool:
        """Whether the logits are still lazy, and autograd is in the state of the head's call."""
        return not self.used_by and (self.has_grad, self.saves_privately) == autograd_state()

    def logits(self, formula: _Formula) -> Any:
        logits: Any
        if torch.compiler.is_compiling():
            logits = _TracedLogits()
        else:
            blank = _Blank.apply(self, formula, self.x, self.head.weight, self.head.bias)
            logits = blank.as_subclass(_EagerLogits)
            self.handed_out.append(weakref.ref(logits))
        logits.head_call, logits.formula = self, formula
        return logits

    def compute(self, used_by: str) -> None:
        """Runs the head and each step in order, so that writes and aliases are the plain model's."""
        if self.used_by:
            return
        saving: Any = contextlib.nullcontext()
        if self.saves_privately and not saves_privately():  # A checkpoint would not run the head again.
            saving = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
        with torch.set_grad_enabled(self.has_grad), self.as_called(), saving:
            self.first.value = self.head(self.x)
            while self.steps:
                function, operand, others, result = self.steps.pop(0)
                result.value = function(operand.value, *others)
        self.used_by = used_by

    def compute_if_kept(self) -> None:
        """After the model's call: whoever still holds the logits must not see those of a later weight."""
        if not torch.compiler.is_compiling() and any(held() is not None for held in self.handed_out):
            self.compute("later use")

    def cross_entropy(
        self, formula: _Formula, target: Tensor, rows: Tensor | None, form: LossForm, recipe: Recipe
    ) -> Tensor:
        """`target` is flat, and `rows` picks tokens to score. A converted head keeps its FP8 logits."""
        head, scale, cap = self.head, formula.scale, formula.cap
        form = form._replace(scale=float(scale * (cap or 1)), softcap=float(abs(cap or 0)))

        def finish(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            tokens, scored = x.flatten(0, -2), target
            if rows is not None:
                tokens, scored = tokens.index_select(0, rows), target.index_select(0, rows)
            weight = weight if self.tied is None else self.tied.for_loss(weight)
            return run_loss(tokens, weight, bias, scored, form, recipe, isinstance(head, Linear))

        with self.as_called():
            if is_hooked_beyond_moves(head):
                return head(_Request(self.x, finish)).float()
            return finish(self.x, head.weight, head.bias)


class _Blank(torch.autograd.Function):
    """Ties lazy logits into the graph, for an autograd function: its `apply` skips `__torch_function__`."""

    @staticmethod
    def forward(ctx: Any, call: HeadCall, formula: _Formula, x: Tensor, *parameters: Tensor | None) -> Tensor:
        ctx.call, ctx.formula = call, formula
        return x.new_empty_strided(call.shape, [0] * len(call.shape), dtype=formula.dtype)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        call, formula = ctx.call, ctx.formula
        if formula.value is not None and version_of(formula.value) > formula.writes:
            raise RuntimeError(
                "logits that were changed in place went to an autograd function; use fuse_loss=False"
            )
        x = call.x.detach().requires_grad_()
        with torch.enable_grad(), call.as_called():
            logits = call.head(x).to(formula.dtype) * formula.scale
            logits = logits if formula.cap is None else logits.tanh() * formula.cap
        logits.backward(upstream)
        return None, None, x.grad, None, None


class LazyLogits:
    """Notes scaling, soft-capping and widening casts. At any other use it becomes the true logits."""

    head_call: HeadCall
    formula: _Formula

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.__name__
        name = getattr(function.__self__, "__name__", name) if name == "__get__" else name
        is_blank = len(args) > 0 and type(args[0]) is _EagerLogits and not args[0].head_call.used_by
        if (is_blank and name in _METADATA) or is_compiler_looking():
            with NoSubclassFunctions():
                return function(*args, **(kwargs or {}))
        return _apply(name, function, args, kwargs or {})


def _apply(name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    logits = args[0] if args and not kwargs else None
    if isinstance(logits, LazyLogits) and logits.head_call.is_pending():
        call, formula = logits.head_call, logits.formula
        result = formula.after(name, args[1:])
        if result is not None and name in _IN_PLACE:
            formula.scale, formula.cap, formula.writes = result.scale, result.cap, formula.writes + 1
            result = formula
        if result is not None:
            call.steps.append((function, formula, args[1:], result))
            return logits if result is formula else call.logits(result)
    return function(*computed(args, name), **computed(kwargs, name))


class _EagerLogits(LazyLogits, Tensor):
    pass


class _TracedLogits(LazyLogits):
    """Under torch.compile. Dynamo takes some operators past a Tensor subclass, and would read its blank."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        if name in _METADATA and not self.head_call.used_by:
            return getattr(
                self.head_call.x.new_empty((), dtype=self.formula.dtype).expand(self.head_call.shape), name
            )
        if name in _STEPS:
            return functools.partial(_method(name), self)
        return getattr(computed(self, name), name)


def _method(name: str) -> Callable[..., Any]:
    def run(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        return getattr(tensor, name)(*args, **kwargs)

    return lambda *args, **kwargs: _apply(name, run, args, kwargs)


for _operator in OPERATORS:
    setattr(_TracedLogits, _operator, _method(_operator))


def computed(value: Any, used_by: str) -> Any:
    """With the true logits in place of lazy ones, also inside plain containers."""
    if isinstance(value, LazyLogits):
        value.head_call.compute(used_by)
        return value.formula.value
    if type(value) in (tuple, list):
        return type(value)([computed(item, used_by) for item in value])
    return {key: computed(item, used_by) for key, item in value.items()} if type(value) is dict else value
