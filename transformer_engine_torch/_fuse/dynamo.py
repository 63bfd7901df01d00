"""Every private API of Dynamo in use. Importing Dynamo takes a second, so this file is imported late.

Dynamo is a front end only. It traces private copies of functions, under settings that hold only while it
does, so the user's own `torch.compile` shares no cache, limit or setting with ours.
"""

import contextlib
import functools
import logging
import warnings
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any
from unittest import mock

import torch
from torch._C._dynamo.eval_frame import _debug_get_cache_entry_list, set_eval_frame
from torch._C._dynamo.guards import set_is_in_mode_without_ignore_compile_internals
from torch._dynamo import config, convert_frame, exc, guards, trace_rules, utils
from torch._dynamo.hooks import Hooks
from torch._dynamo.output_graph import OutputGraph, SubgraphTracer
from torch._dynamo.resume_execution import TORCH_DYNAMO_RESUME_IN_PREFIX
from torch._dynamo.source import is_from_global_source
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.types import ConvertFrameReturn, FrameAction, FrameExecStrategy
from torch._dynamo.variables import builder
from torch._ops import HigherOrderOperator
from torch.fx import GraphModule
from torch.fx._symbolic_trace import is_fx_symbolic_tracing
from torch.fx.experimental import _config as shape_config
from torch.utils import _python_dispatch

from .graphs import is_zero_linear

__all__ = ["set_eval_frame"]

Backend = Callable[[GraphModule, list[Any]], Callable[..., Any]]
Verdict = ConvertFrameReturn

# The frame, and all that it calls, runs as plain Python this time.
RUN_PLAIN = Verdict(
    frame_exec_strategy=FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP), apply_to_code=False
)

# For what follows a graph break, if that computes nothing.
_ALWAYS_PLAIN = Verdict(frame_exec_strategy=RUN_PLAIN.frame_exec_strategy)

_SETTINGS = {
    # Every size of an input is symbolic from the start, so that no token count is captured.
    "assume_static_by_default": False,
    "automatic_dynamic_shapes": False,
    "specialize_float": True,
    "specialize_int": False,
    # A hook that is added later must miss the cache.
    "skip_nnmodule_hook_guards": False,
    "use_recursive_dict_tags_for_guards": False,
    # So must a parameter that changes in place, as in `requires_grad_` or `Module.to`.
    "skip_tensor_guards_with_matching_dict_tags": False,
    "skip_guards_on_constant_func_defaults": False,
    "skip_fsdp_guards": False,
    # These run as plain Python, between two graphs.
    "capture_scalar_outputs": False,
    "capture_dynamic_output_shape_ops": False,
    "nested_graph_breaks": False,
    # `Capture` has its own limit.
    "recompile_limit": 1 << 30,
    "accumulated_recompile_limit": 1 << 30,
    "error_on_recompile": False,
    # These cost host time.
    "use_lamba_guard_for_object_aliasing": False,
    "record_runtime_overhead": False,
    "log_compilation_metrics": False,
    "invalidate_compile_context_weakrefs": False,  # By default, this imports every back end.
}


class Failure(Exception):
    """A frame could not be captured. Unless it `is_lasting`, the next call like it may well be."""

    def __init__(self, reason: str, is_lasting: bool = True) -> None:
        super().__init__(reason)
        self.is_lasting = is_lasting


@contextlib.contextmanager
def _breaking_graphs(most_nodes: Callable[[], int]) -> Iterator[None]:
    """At a call that takes the graph past a limit, as an unrolled loop would; and at a higher-order operator.

    Outside a compiler, such an operator need not do what its call did. A checkpoint, for one, would not save.
    """
    create_node = SubgraphTracer.create_node

    def checked(tracer: Any, op: str, target: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(target, HigherOrderOperator):
            exc.unimplemented(
                gb_type=f"a call that needs {target.name()}", context="", explanation="", hints=[]
            )
        if op.startswith("call") and len(tracer.graph.nodes) > most_nodes():
            exc.unimplemented(gb_type="a loop that is too long", context="", explanation="", hints=[])
        return create_node(tracer, op, target, *args, **kwargs)

    with mock.patch.object(SubgraphTracer, "create_node", checked):
        yield


@contextlib.contextmanager
def _leaving_no_weak_references() -> Iterator[None]:
    """Dynamo's tables refer weakly to each tensor that it saw, and `swap_tensors` refuses such a tensor.

    `Module.to` and parametrizations swap parameters. torch 2.10 never clears those tables itself.
    """
    outputs, initialize = [], OutputGraph.__init__

    def noting(output: Any, *args: Any, **kwargs: Any) -> None:
        initialize(output, *args, **kwargs)
        outputs.append((output.tracing_context, output.tracing_context.fake_mode, output.graph))

    try:
        with mock.patch.object(OutputGraph, "__init__", noting):
            yield
    finally:
        for context, first_mode, graph in outputs:
            context.guards_context.dynamo_guards.inner.clear()
            for node in graph.nodes:
                node.meta.pop("grapharg", None)
            context.tensor_to_context.clear()
            for mode in first_mode, context.fake_mode:
                mode.fake_tensor_converter.meta_converter.describer.lookup_tensor.clear()
                mode.fake_tensor_converter.meta_converter.describer.lookup_storage.clear()


@contextlib.contextmanager
def _keeping_linear_whole() -> Iterator[None]:
    """Traced into, ZeRO-3's `F.linear` would break the graph at each LoRA adapter."""
    linear, allowed = torch.nn.functional.linear, trace_rules._allowed_callable_ids
    is_added = is_zero_linear(linear) and id(linear) not in allowed
    if is_added:
        allowed.add(id(linear))
    try:
        yield
    finally:
        if is_added:
            allowed.remove(id(linear))


def _guard_of_alias(found: Any, first: Any) -> Any:
    """For an object that is reached in two ways. Dynamo has no guard if just one is through a global."""
    guard = guards.make_dupe_guard(found, first)
    if guard is None and first and is_from_global_source(found) != is_from_global_source(first):
        return functools.partial(guards.GuardBuilder.DUPLICATE_INPUT, source_b=first)
    return guard


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """What Dynamo has to say is about a compiler that the user never called. `report` says it instead."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)


@contextlib.contextmanager
def _raising_at_breaks(raises: bool) -> Iterator[None]:
    """Unlike `fullgraph`, this does not make Dynamo trace through `.item()` and the like."""
    before, count = utils._get_error_on_graph_break(), len(utils.graph_break_reasons)
    utils._set_error_on_graph_break(raises)
    try:
        yield
    finally:
        utils._set_error_on_graph_break(before)
        del utils.graph_break_reasons[count:]


def _do_nothing(*arguments: Any) -> None:
    pass


def _failure(error: Exception) -> Failure:
    if (cause := getattr(error, "inner_exception", None)) is not None:
        return Failure(f"a fault in matching it: {cause!r}")
    text, stack = str(error).strip().partition("\n")[0], getattr(error, "real_stack", None)
    place = f", in {stack[-1].name.partition(' of ')[0]}" if stack else ""
    is_of_inputs = isinstance(error, exc.TorchRuntimeError)  # The plain code will probably raise too.
    return Failure(f"Dynamo stops at: {text}{place}", is_lasting=not is_of_inputs)


def trace_frame(
    frame: Any, entry: Any, state: Any, backend: Backend, most_nodes: Callable[[], int], may_break: bool
) -> Verdict:
    """Captures a frame as far as its first graph break, or else whole."""
    settings = {name: value for name, value in _SETTINGS.items() if hasattr(config, name)}
    with (
        convert_frame.compile_lock,
        _python_dispatch._disable_current_modes(),
        config.patch(settings),
        shape_config.patch(use_duck_shape=False),  # type: ignore[attr-defined]
        _breaking_graphs(most_nodes),
        _raising_at_breaks(not may_break),
        mock.patch.object(builder, "make_dupe_guard", _guard_of_alias),
        # Only AOTAutograd takes saved-tensor hooks into a graph.
        mock.patch.object(guards.GuardBuilder, "AUTOGRAD_SAVED_TENSORS_HOOKS", _do_nothing),
        _keeping_linear_whole(),
        _leaving_no_weak_references(),
        _silenced(),
    ):
        try:
            verdict = convert_frame.convert_frame_assert(backend, one_graph=False)(
                frame, entry, Hooks(), state
            )
        except Exception as error:
            raise _failure(error) from None
    if verdict.guarded_code is None and not frame.f_code.co_name.startswith(TORCH_DYNAMO_RESUME_IN_PREFIX):
        raise Failure("it has no graph to capture")
    return _ALWAYS_PLAIN if verdict.guarded_code is None else verdict


def verdict_for_others(code: CodeType) -> Verdict:
    """For a frame that a captured function calls. Dynamo is told to skip torch's wrappers for good."""
    return Verdict() if trace_rules.check(code) else RUN_PLAIN


def has_no_graph(code: CodeType) -> bool:
    """As after `torch.compiler.reset()`."""
    return not _debug_get_cache_entry_list(code)


def is_other_tracer_active() -> bool:
    return is_fx_symbolic_tracing() or torch.compiler.is_compiling() or _has_infrastructure_mode()


def _has_infrastructure_mode() -> bool:
    modes = _python_dispatch._get_current_dispatch_mode_stack()
    return any(mode.is_infra_mode() for mode in modes)


@contextlib.contextmanager
def guards_ignoring_modes() -> Iterator[None]:
    """A captured graph runs ordinary operators, so a dispatch mode needs no capture of its own."""
    set_is_in_mode_without_ignore_compile_internals(False)
    try:
        yield
    finally:
        set_is_in_mode_without_ignore_compile_internals(
            _python_dispatch.is_in_any_mode_without_ignore_compile_internals()
        )


def traced_code() -> set[CodeType]:
    """In a back end: that of every function which the graph has taken in."""
    return set(torch._guards.TracingContext.get().traced_code)


def drop_unused_sizes(module: GraphModule) -> None:
    """In a back end. Dynamo then does not read them at each call, which takes longer than a launch."""
    for node in list(current_output().graph.nodes) if module.graph is current_output().graph else ():
        if (
            node.op == "placeholder"
            and not node.users
            and isinstance(node.meta.get("example_value"), torch.SymInt)
        ):
            module.graph.erase_node(node)


def ends_in_break(module: GraphModule) -> bool:
    return bool(getattr(getattr(module, "compile_subgraph_reason", None), "graph_break", False))


# ---- While Dynamo traces, for whichever compiler ----


def current_output() -> Any:
    """What Dynamo builds the graph in. It is made anew when tracing starts over after a graph break."""
    return InstructionTranslator.current_tx().output


def traced_local(name: str) -> Any:
    """The object in a variable of the function that is being traced. No guard is put on its identity.

    None for an argument of the captured function itself that it never reads, since Dynamo may drop those.
    """
    variable = current_output().current_tx.symbolic_locals.get(name)
    return None if variable is None else variable.realize().value


def is_exporting() -> bool:
    return bool(current_output().export)


def rewrite_before_backend(rewrite: Callable[[GraphModule], object]) -> None:
    output = current_output()
    backend = output.compiler_fn

    def rewriting(module: GraphModule, inputs: list[Any]) -> Any:
        rewrite(module)
        return backend(module, inputs)

    rewriting.__name__ = getattr(backend, "__name__", "backend")
    output.compiler_fn = rewriting
