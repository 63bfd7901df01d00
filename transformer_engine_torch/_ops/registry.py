"""Presents the extension's operators to eager code and to `torch.compile`."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from .._base import extension  # noqa: F401  Defines the native operators.
from .._base.torch_internals import is_traced

Function = TypeVar("Function", bound=Callable[..., Any])

_native_library = torch.library.Library("_te_native", "FRAGMENT")
_traced_library = torch.library.Library("_te", "FRAGMENT")


def native_op(name: str, fake: Callable[..., Any] = lambda *arguments: None) -> Callable[..., Any]:
    """An operator of the extension, which has no gradient. One that returns tensors needs a `fake` kernel."""
    torch.library.register_fake(f"_te_native::{name}", fake, lib=_native_library)
    _native_library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    op = getattr(torch.ops._te_native, name).default

    def call(*arguments: Any) -> Any:
        try:
            return op(*arguments)
        except RuntimeError as error:
            # The stable ABI cannot carry the allocator's exception, and trainers catch this type.
            if "out of memory. Tried" in str(error):
                raise torch.OutOfMemoryError(str(error)) from None
            raise

    return call


def checking_values(op: Callable[..., Any]) -> Callable[..., Any]:
    """For a native operator that refuses bad values on the host.

    Newer versions of torch give every C++ exception the type `RuntimeError`.
    """

    def call(*arguments: Any) -> Any:
        try:
            return op(*arguments)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            if any(isinstance(each, torch.Tensor) and not each.is_cpu for each in arguments):
                raise
            raise ValueError(str(error)) from None

    return call


def traceable(signature: str) -> Callable[[Function], Function]:
    """Makes a function that calls native operators one node of a compiled graph.

    The function is its own fake kernel. Eager callers skip the extra dispatch.
    """

    def decorate(function: Function) -> Function:
        name = function.__name__.lstrip("_")
        _traced_library.define(name + signature, tags=[torch.Tag.pt2_compliant_tag])
        _traced_library.impl(name, function, "CompositeExplicitAutograd")
        _traced_library.impl(name, torch.library.fallthrough_kernel, "Autograd")
        torch.library.register_fake(f"_te::{name}", function, lib=_traced_library)
        op = getattr(torch.ops._te, name).default

        @functools.wraps(function)
        def call(*arguments: Any) -> Any:
            return op(*arguments) if is_traced() else function(*arguments)

        return cast(Function, call)

    return decorate
