"""Running a function through the graphs that Dynamo captured from it, each with its layers in plans.

Dynamo's guards choose among those graphs, so a call that hits checks little else. The rest happens on a miss:
looking for hooks, preparing the module, and capturing. Code that cannot be captured runs as written.
"""

import functools
import importlib
import re
import threading
import weakref
from collections.abc import Callable, Sequence
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from .._base.functions import copy_function
from .._base.torch_internals import count_dispatch_modes, has_global_hooks, is_fake, is_transformed, jit_trace
from . import marks, tracing
from .budget import Budget, charge
from .checkpointing import refuse_unless_whole
from .records import Record, begin_call

dynamo: Any = None  # The module of that name, once a function is captured.

_PRIVATE = " of a converted module"  # Ends the name of a private code object, and of those that resume it.
_SEES_ITS_FRAME = {"locals", "vars", "eval", "exec", "_getframe", "currentframe"}
_SEES_GRADIENTS = re.compile("requires_grad|grad_fn|is_leaf|register_hook|retain_grad|grad$")

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
# Given a module and its call's arguments: why it must run as written, or "". It may raise `Retry`.
Inspector = Callable[[nn.Module, Record, list[Any]], str]


class Retry(Exception):
    """Something has been prepared for capturing, and the call must begin again. None of it has run."""


class Declined(Exception):
    """The block cannot run on a packed or flat batch, for this reason. None of it has run."""


class _Copy:
    """A function with a code object of its own, on which Dynamo keeps its graphs.

    A graph that ends in a break has no guard on the break's cause, and would also serve calls that need no
    break. So only whole graphs go on the first copy, and each cause has another.
    """

    def __init__(self, function: FunctionType, cause: str) -> None:
        code = function.__code__.replace(co_name=function.__code__.co_name + _PRIVATE)
        self.function = copy_function(function, code)
        self.cause, self.budget, self.epoch = cause, Budget(), Capture.epoch
        self.failures: dict[object, str] = {}


class _Running(threading.local):
    call: tuple["Capture", _Copy, nn.Module, Record, Arguments] | Any = None


_running = _Running()


class Capture:
    """One function, for every module that runs it. Modules that are alike share its graphs.

    With a `batch` (see `marks.Trace`), a call runs as one graph or else raises `Declined`.
    """

    epoch = 0  # A failure is remembered until this changes, which it does when a model is converted.

    def __init__(self, function: FunctionType, inspector: Inspector, batch: str = "") -> None:
        global dynamo
        dynamo = importlib.import_module(".dynamo", __package__)
        self.function, self.inspector, self.batch = function, inspector, batch
        self._begin_anew()

    def _begin_anew(self) -> None:
        self.code = self.function.__code__
        self.copies: dict[str, _Copy] = {}
        self.methods: dict[tuple[int, str], tuple[Any, str, Any, CodeType]] = {}

    def watch(self, module: nn.Module, traced: set[CodeType]) -> None:
        """Records the traced methods, which tools patch and notebooks reload. Dynamo has no guard on them."""
        names = ({code.co_name for code in traced} - vars(nn.Module).keys()) | {"forward"}
        for cls in {base for inner in module.modules() for base in type(inner).__mro__} - {nn.Module}:
            for name in names:
                if isinstance(method := getattr(cls, name, None), FunctionType):
                    self.methods[id(cls), name] = weakref.ref(cls), name, weakref.ref(method), method.__code__

    def _is_current(self) -> bool:
        for cls, name, method, code in self.methods.values():
            if (cls := cls()) is not None and (
                (now := getattr(cls, name, None)) is not method() or now is None or now.__code__ is not code
            ):
                return False
        return self.function.__code__ is self.code

    def give_up(self, record: Record, reason: str) -> None:
        """Records why the call must run as written, or raises if it may not."""
        if self.batch:
            raise Declined(reason)
        record.skip_reason = reason
        refuse_unless_whole()

    def run(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """`function(*args, **kwargs)`, on behalf of the module."""
        record = begin_call(module)
        if reason := _call_reason(args, kwargs):
            self.give_up(record, reason)
            return self.function(*args, **kwargs)
        if not self._is_current():
            self._begin_anew()
        while True:
            call = functools.partial(
                self._enter_under_modes if count_dispatch_modes() else self._enter, module, record
            )
            for detour in record.detours.values():
                call = functools.partial(detour, call)
            try:
                return call(args, kwargs)
            except Retry:
                continue

    def _enter_under_modes(self, *arguments: Any) -> Any:
        with dynamo.guards_ignoring_modes():
            return self._enter(*arguments)

    def _enter(self, module: nn.Module, record: Record, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        cause = record.skip_reason = "" if self.batch else record.breaks[torch.is_grad_enabled()]
        if cause:
            refuse_unless_whole()
        copy = self.copies.get(cause) or self.copies.setdefault(cause, _Copy(self.function, cause))
        outer, _running.call = _running.call, (self, copy, module, record, (args, kwargs))
        callback = dynamo.set_eval_frame(_on_miss)
        try:
            result = copy.function(*args, **kwargs)
        finally:
            dynamo.set_eval_frame(callback)
            _running.call = outer
        record.is_new = False
        return result


def _call_reason(args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    """Why the call cannot be captured, or "". Dynamo's guards would abort at a strided nested tensor."""
    if has_global_hooks():
        return "a global module hook is registered"
    is_nested = any([tensor.is_nested for tensor in _tensors_in([*args, *kwargs.values()])])  # noqa: C419
    return "its input is a nested tensor" if is_nested else ""


def _context_reason(code: CodeType, arguments: list[Any]) -> str:
    tensors = [value for value in arguments if isinstance(value, Tensor)]
    if _SEES_ITS_FRAME.intersection(code.co_names):
        return "its forward reads its own frame"
    if dynamo.is_other_tracer_active() or jit_trace() is not None or any(map(is_fake, tensors)):
        return "another tracer is running"
    if is_transformed():
        return "a transform of torch.func or forward-mode AD is running"
    if any(tensor.is_cuda for tensor in tensors) and torch.cuda.is_current_stream_capturing():
        return "no call like it came before the CUDA graph's capture"
    return ""


def _signature(code: CodeType, module: nn.Module, arguments: list[Any]) -> object:
    """The key under which a failure to capture is remembered."""
    kinds = [(id(type(inner)), inner.training) for inner in module.modules()]
    given = [
        (id(type(value)), *((value.dtype, value.dim()) if isinstance(value, Tensor) else ()))
        for value in arguments
    ]
    return code.co_name, torch.is_grad_enabled(), *kinds, *given


def _on_miss(frame: Any, entry: Any, state: Any) -> Any:
    """Dynamo calls this for each frame that has no graph whose guards hold."""
    if _PRIVATE not in frame.f_code.co_name:
        return dynamo.verdict_for_others(frame.f_code)
    capture, copy, module, record, (args, kwargs) = _running.call
    arguments, is_start = [*args, *kwargs.values()], frame.f_code is copy.function.__code__
    reason = _context_reason(frame.f_code, arguments) or (
        is_start and capture.inspector(module, record, arguments)
    )
    if reason:
        capture.give_up(record, reason)
        return dynamo.RUN_PLAIN
    if copy.epoch != Capture.epoch:
        copy.epoch, copy.failures = Capture.epoch, {}
    signature = _signature(frame.f_code, module, arguments)
    try:
        if signature in copy.failures:
            raise dynamo.Failure(copy.failures[signature])
        if reason := copy.budget.take(module, record.is_new, dynamo.has_graph(copy.function.__code__)):
            raise dynamo.Failure(reason, is_lasting=False)
        trace = functools.partial(_trace, frame, entry, state, module, bool(copy.cause))
        if not copy.cause and (x := _awaiting_gradient(module, arguments)) is not None:
            try:
                return trace(x)
            except dynamo.Failure as failure:
                if failure.is_lasting:
                    raise
        return trace(None)
    except dynamo.Failure as failure:
        if failure.is_lasting:
            copy.failures[signature] = str(failure)
        if failure.is_lasting and not copy.cause and not capture.batch:
            record.breaks[torch.is_grad_enabled()] = str(failure)
            raise Retry from None
        capture.give_up(record, copy.cause or str(failure))
        return dynamo.RUN_PLAIN


def _awaiting_gradient(block: nn.Module, arguments: list[Any]) -> Tensor | None:
    """The input to trace as if it needed a gradient, so the first block with adapters shares a graph.

    What is fused rightly for an input that needs a gradient is also right without one.
    """
    x = next((value for value in arguments if isinstance(value, Tensor)), None)
    if type(x) is not Tensor or x.requires_grad or not x.is_floating_point() or x.is_inference():
        return None
    is_adapted = len({parameter.requires_grad for parameter in block.parameters()}) == 2
    return x if is_adapted and torch.is_grad_enabled() else None


def _tensors_in(values: Sequence[Any]) -> list[Tensor]:
    """The tensors among the values, and inside their tuples and lists."""
    tensors = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
        elif type(value) in (tuple, list):
            tensors += _tensors_in(value)
    return tensors


def _trace(
    frame: Any, entry: Any, state: Any, owner: nn.Module, may_break: bool, either_way: Tensor | None
) -> Any:
    trace = tracing.current.ours = marks.Trace(is_ours=True, either_way=either_way)
    capture, *_, (args, kwargs) = _running.call
    if capture.batch:
        trace.batch, trace.arguments = capture.batch, _tensors_in([*args, *kwargs.values()])
    backend = functools.partial(_backend, owner, trace)
    try:
        return dynamo.trace_frame(frame, entry, state, backend, trace, may_break)
    except dynamo.Failure as failure:
        raise dynamo.Failure(trace.left_because or str(failure), failure.is_lasting) from None
    finally:
        tracing.current.ours = trace.either_way = None
        trace.arguments.clear()
        charge(owner, trace.calls)


def _backend(owner: nn.Module, trace: marks.Trace, module: GraphModule, inputs: list[Any]) -> Any:
    from .dynamo_trace import traced_code
    from .rewrite import fuse_block

    names = (name for code in traced_code() for name in (*code.co_names, *code.co_consts))
    if trace.either_way is not None and any(
        isinstance(name, str) and _SEES_GRADIENTS.match(name) for name in names
    ):
        raise dynamo.Failure("it asks whether a tensor needs a gradient", is_lasting=False)
    forward, notes = fuse_block(module, inputs, trace, owner)
    capture, copy, *_ = _running.call
    capture.watch(owner, traced_code())
    copy.budget.made_graph = True

    def run_graph(*tensors: Any) -> Any:
        _running.call[3].graphs.append(notes)
        return forward(*tensors)

    return run_graph
