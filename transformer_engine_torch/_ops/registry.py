"""Presents the extension's operators to eager code and to `torch.compile`."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch.overrides import has_torch_function

from .._base.checks import FP8
from .._base.extension import extension
from .._base.torch_internals import (
    apply_eagerly,
    creates_graph,
    dual_level,
    is_traced,
    refuse_batches,
    refuse_tangents,
    refuse_transforms,
    without_torch_function,
)
from .._base.transforms import (
    SECOND_DERIVATIVES,
    WithoutGradient,
    refuse_double_backward,
    tensors_among,
    unsupported,
)
from .errors import typed, warn_of_emulation

Function = TypeVar("Function", bound=Callable[..., Any])

_native_library = torch.library.Library("_te_native", "FRAGMENT")
_traced_library = torch.library.Library("_te", "FRAGMENT")
_definitions: dict[object, tuple[str, Any]] = {}  # Of each `traceable` function: its signature and its body.


def native_op(
    name: str, fake: Callable[..., Any] = lambda *arguments: None, takes_list: bool = False
) -> Callable[..., Any]:
    """An operator of the extension, which has no gradient. One that returns tensors needs a `fake` kernel.

    If it `takes_list`, its first argument holds the tensors that it reads.
    """
    torch.library.register_fake(f"_te_native::{name}", fake, lib=_native_library)
    _native_library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    op = getattr(torch.ops._te_native, name).default
    plain_op = without_torch_function(op)

    def call(*arguments: Any) -> Any:
        if dual_level() >= 0:
            refuse_tangents(arguments)
        try:
            run = op if has_torch_function(arguments[0] if takes_list else arguments) else plain_op
            results = run(*arguments)
        except RuntimeError as error:
            refuse_batches(arguments)
            raise typed(error) from None
        if (cause := extension.untold_emulation()) is not None:
            warn_of_emulation(cause)
        return results

    return call


def _as_tuple(results: Any) -> Any:
    """An autograd function does not look inside a list."""
    return tuple(results) if isinstance(results, list) else results


def _guarded(function: Callable[..., Any], is_backward: bool) -> Callable[..., Any]:
    """Raises where a gradient would be lost: a recorded program calls the bare operator, not our autograd."""

    def kernel(*arguments: Any) -> Any:
        if is_backward and creates_graph():
            raise unsupported(SECOND_DERIVATIVES)
        if not torch.is_grad_enabled():
            return function(*arguments)
        tracked = [x for x in tensors_among(arguments) if x.requires_grad and x.dtype not in FP8]
        if not tracked:
            return function(*arguments)
        return WithoutGradient.apply(lambda *_: _as_tuple(function(*arguments)), *tracked)

    return kernel


def traceable(signature: str, op_name: str = "") -> Callable[[Function], Function]:
    """Makes a function that calls native operators one node of a compiled graph.

    The function is its own fake kernel. Eager callers skip the extra dispatch.
    """

    def decorate(function: Function) -> Function:
        name = op_name or function.__name__.lstrip("_")
        _traced_library.define(name + signature, tags=[torch.Tag.pt2_compliant_tag])
        is_backward = "_backward" in name or name.endswith("_gradient")
        _traced_library.impl(name, _guarded(function, is_backward), "CompositeExplicitAutograd")
        _traced_library.impl(name, torch.library.fallthrough_kernel, "Autograd")
        torch.library.register_fake(f"_te::{name}", function, lib=_traced_library)
        op = getattr(torch.ops._te, name).default

        @functools.wraps(function)
        def call(*arguments: Any) -> Any:
            return op(*arguments) if is_traced() else function(*arguments)

        _definitions[call] = signature, function
        return cast(Function, call)

    return decorate


def as_gradient(traced: Function) -> Function:
    """A twin of a `traceable` function for compiled backward passes, which refuses a second derivative."""
    signature, function = _definitions[traced]
    return traceable(signature, f"{function.__name__}_gradient")(function)


def _mark_once_differentiable(result: torch.Tensor) -> None:
    if result.requires_grad:
        result.register_hook(refuse_double_backward)


_traced_library.define("mark_once_differentiable(Tensor result) -> ()")
_traced_library.impl("mark_once_differentiable", _mark_once_differentiable, "CompositeImplicitAutograd")


def apply_compiled(function: Any, *arguments: Any) -> Any:
    """`function.apply` under a compiler.

    Dynamo traces `backward` with gradients off, so a back end that runs its graph as it is would lose a
    second derivative. The mark refuses that, and vanishes in a back end that differentiates the graph itself.
    """
    refuse_transforms(arguments)
    results = function.apply(*arguments)
    if torch.compiler.is_dynamo_compiling():
        for result in tensors_among([results]):
            torch.ops._te.mark_once_differentiable(result)
    return results


def _distinct(arguments: tuple[Any, ...]) -> list[Any]:
    """Dynamo drops a gradient when an autograd function gets one tensor twice, so a repeat becomes a view."""
    return [
        argument.view_as(argument)
        if isinstance(argument, torch.Tensor) and any(argument is other for other in arguments[:i])
        else argument
        for i, argument in enumerate(arguments)
    ]


def apply_function(function: Any, records: bool, *arguments: Any) -> Any:
    """`function.apply(*arguments)`. Unless it `records` for backward, `forward` must leave `ctx` alone."""
    if torch.compiler.is_compiling():
        return apply_compiled(function, *_distinct(arguments))
    return apply_eagerly(function, records, *arguments)
