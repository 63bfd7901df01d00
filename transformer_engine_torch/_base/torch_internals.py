"""Every private API of torch that the package uses. tests/base/test_torch_internals.py checks each."""

import functools
import importlib
from collections.abc import Callable
from types import MethodType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as torch_module

Function = TypeVar("Function", bound=Callable[..., Any])


def _find(module: str, path: str) -> Any:
    try:
        return functools.reduce(getattr, path.split("."), importlib.import_module(module))
    except (AttributeError, ImportError):
        raise ImportError(
            f"transformer_engine_torch uses {module}.{path}, which torch {torch.__version__} lacks"
        ) from None


FakeTensor = _find("torch._subclasses", "FakeTensor")
is_fake = _find("torch._subclasses.fake_tensor", "is_fake")
_count_dispatch_modes = _find("torch._C", "_len_torch_dispatch_stack")
_is_func_transforming = _find("torch._C", "_are_functorch_transforms_active")
_is_func_wrapper = _find("torch._C", "_functorch.is_functorch_wrapped_tensor")
_retains_graph = _find("torch._C", "_autograd._get_current_graph_task_keep_graph")
_saving_hooks = _find("torch._C", "_autograd._top_saved_tensors_default_hooks")


def is_traced() -> bool:
    """Whether a compiler or a dispatch mode watches the operators.

    Either must see functional ones. Selective checkpointing, for one, skips an operator whose result it kept,
    and a skipped native one would leave its output unwritten.
    """
    return torch.compiler.is_dynamo_compiling() or _count_dispatch_modes() > 0


def apply_eagerly(function: Any, records: bool, *arguments: Any) -> Any:
    """`function.apply`, with less host time. Unless it `records` for backward, `forward` gets no context.

    `apply` is a slow wrapper that only torch.func and forward-mode AD need. There it raises, where a bare
    call would drop a gradient.
    """
    needs_wrapper = _is_func_transforming() or forward_ad._current_level >= 0
    for each in arguments if records else ():  # A wrapper that outlived its transform.
        if type(each) is Tensor and _is_func_wrapper(each):
            needs_wrapper = True
    if needs_wrapper:
        return function.apply(*arguments)
    if records:
        return super(torch.autograd.Function, function).apply(*arguments)  # type: ignore[misc]
    return function.forward(None, *arguments)


def take_saved(ctx: Any) -> tuple[list[Any], bool]:
    """In backward: the saved tensors, and whether this is their last use.

    If so, the last two are aliases that nothing else holds. Emptying one frees its memory, unless a hook that
    saved the original still has that.
    """
    saved = list(ctx.saved_tensors)
    if is_traced() or _retains_graph():
        return saved, False
    ctx.maybe_clear_saved_tensors()
    for index in range(len(saved))[-2:]:
        saved[index] = None if saved[index] is None else saved[index].data
    return saved, True


def saves_privately() -> bool:
    """In forward: whether autograd alone will hold what is saved. A hook may give back memory of its own."""
    return not is_traced() and _saving_hooks(True) is None


def local_shard(dtensor: Any) -> Tensor:
    """The very tensor that it holds, of whatever class."""
    return dtensor._local_tensor


def constant_when_compiled(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without the second that importing the compiler takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def is_class_forward(module: nn.Module, method: object) -> bool:
    return (
        isinstance(method, MethodType)
        and method.__self__ is module
        and method.__func__ is type(module).forward
    )


def is_hooked(module: nn.Module, by_forward_hooks: bool = True, by_pre_hooks: bool = True) -> bool:
    """Whether calling the module would run more than its class's `forward`."""
    return bool(
        (by_forward_hooks and module._forward_hooks)
        or (by_pre_hooks and module._forward_pre_hooks)
        or module._backward_hooks
        or module._backward_pre_hooks
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
        or ("forward" in module.__dict__ and not is_class_forward(module, module.__dict__["forward"]))
        or module._compiled_call_impl is not None
        or type(module).__call__ is not nn.Module.__call__
        or type(module)._call_impl is not nn.Module._call_impl
    )


def weight_and_bias(layer: nn.Module) -> tuple[Any, Any]:
    """As its attributes give them, in a fraction of the time, unless its class has properties for them."""
    own = layer._parameters
    return (own["weight"], own["bias"]) if "weight" in own and "bias" in own else (layer.weight, layer.bias)


def forward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    return list(module._forward_hooks.values())


def forward_pre_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    return list(module._forward_pre_hooks.values())


class NotifiedOfLoads(nn.Module):
    """A module whose `_te_after_load` runs when a `state_dict` was loaded into it.

    Unlike a registered hook, this reaches a module that got its class without being built.
    """

    def _te_after_load(self) -> None:
        raise NotImplementedError

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._te_after_load()
