"""How Dynamo is set up while it traces for us. The user's own `torch.compile` shares none of this."""

import contextlib
import functools
import gc
import logging
import warnings
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._C._dynamo.guards import GuardManager, RootGuardManager
from torch._dynamo import (
    config,
    convert_frame,
    exc,
    guards,
    output_graph,
    symbolic_convert,
    trace_rules,
    utils,
)
from torch._dynamo.output_graph import OutputGraph, SubgraphTracer
from torch._dynamo.source import is_from_global_source
from torch._dynamo.variables import ConstantVariable, TorchInGraphFunctionVariable, builder
from torch._logging._internal import trace_log
from torch._ops import HigherOrderOperator
from torch.fx.experimental import _config as shape_config
from torch.fx.experimental import symbolic_shapes
from torch.utils import _python_dispatch

from .dynamo_guards import without_implied_guards
from .graphs import is_zero_linear
from .marks import KNOWN_PACKAGES, OWN_CALLS, Trace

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
    "fake_tensor_cache_enabled": False,  # With symbolic sizes, it takes longer to fill than it saves.
    "use_graph_deduplication": False,
    "track_nodes_for_deduplication": False,
}

# Blocks that differ only in these share a graph. Dynamo would take them for constants.
_LAYER_NUMBERS = r".*\.layer_idx?$"


_COMPILING_QUERIES = (
    torch.compiler.is_compiling,
    torch.compiler.is_dynamo_compiling,
    torch._dynamo.is_compiling,
    torch._utils.is_compiling,
)


def _do_nothing(*arguments: Any) -> None:
    pass


# What only serves compilers and logs, each with its stand-in. Most import Inductor or read source files.
_NEEDLESS: tuple[tuple[object, str, object], ...] = (
    (symbolic_convert.InstructionTranslator, "_throw_if_in_functorch", _do_nothing),  # `Capture` checks this.
    (symbolic_convert, "get_funcname", _do_nothing),
    (output_graph, "GraphRegionTracker", _do_nothing),
    (output_graph, "uninteresting_files", set),
    (symbolic_shapes, "uninteresting_files", set),
    (OutputGraph, "get_replayed_side_effect_source_refs", lambda *args, **kwargs: []),
    (trace_log, "handlers", []),
)


@contextlib.contextmanager
def _without_needless_work() -> Iterator[None]:
    """Stubs out `_NEEDLESS`, and pauses garbage collection: most of a trace's objects live until it ends."""
    with contextlib.ExitStack() as stack:
        for owner, name, stand_in in _NEEDLESS:
            if hasattr(owner, name):
                stack.enter_context(mock.patch.object(owner, name, stand_in))
        if gc.isenabled():
            stack.callback(gc.enable)
            gc.disable()
        yield


@contextlib.contextmanager
def _breaking_graphs(trace: Trace) -> Iterator[None]:
    """Breaks the graph at a higher-order operator, or when it grows too long, as an unrolled loop does.

    Outside a compiler, such an operator need not do what its call did. A checkpoint, for one, would not save.
    """
    create_node = SubgraphTracer.create_node

    def checked(tracer: Any, op: str, target: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(target, HigherOrderOperator):
            exc.unimplemented(
                gb_type=f"a call that needs {target.name()}", context="", explanation="", hints=[]
            )
        if op.startswith("call") and len(tracer.graph.nodes) > trace.max_nodes():
            exc.unimplemented(gb_type="a loop that is too long", context="", explanation="", hints=[])
        trace.calls += op.startswith("call")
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
def _keeping_calls_whole() -> Iterator[None]:
    """Stops Dynamo tracing into the public functions and ZeRO-3's `F.linear`, which would break the graph."""
    linear, allowed = torch.nn.functional.linear, trace_rules._allowed_callable_ids
    functions = (*OWN_CALLS, linear) if is_zero_linear(linear) else OWN_CALLS
    with contextlib.ExitStack() as stack:
        for key in [id(function) for function in functions if id(function) not in allowed]:
            allowed.add(key)
            stack.callback(allowed.remove, key)
        yield


@contextlib.contextmanager
def _answering_as_eager() -> Iterator[None]:
    """Code may skip a check or a side effect, or compute something else, if it is compiled or exported.

    A captured block must do what it did, so only `KNOWN_PACKAGES` learn that Dynamo is tracing.
    """
    call = TorchInGraphFunctionVariable.call_function

    def answer(function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        package = tx.f_globals.get("__name__", "").partition(".")[0]
        if function.value is torch.compiler.is_exporting or (
            function.value in _COMPILING_QUERIES and package not in KNOWN_PACKAGES
        ):
            return ConstantVariable.create(False)
        return call(function, tx, args, kwargs)

    with mock.patch.object(TorchInGraphFunctionVariable, "call_function", answer):
        yield


def _guard_of_alias(found: Any, first: Any) -> Any:
    """Guards an object that is reached in two ways. Dynamo does not if just one is through a global."""
    guard = guards.make_dupe_guard(found, first)
    if guard is None and first and is_from_global_source(found) != is_from_global_source(first):
        return functools.partial(guards.GuardBuilder.DUPLICATE_INPUT, source_b=first)
    return guard


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """Hides Dynamo's logs and warnings, since the user never called a compiler. `report` says why."""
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
    """Sets whether a graph break raises. `fullgraph` would also trace through `.item()` and the like."""
    before, count = utils._get_error_on_graph_break(), len(utils.graph_break_reasons)
    utils._set_error_on_graph_break(raises)
    try:
        yield
    finally:
        utils._set_error_on_graph_break(before)
        del utils.graph_break_reasons[count:]


@contextlib.contextmanager
def _with_or_without_gradient(x: Tensor) -> Iterator[None]:
    """Traces an input as if it needed a gradient, and guards it on all but that."""
    make_fake, add_guard = builder.wrap_to_fake_tensor_and_record, GuardManager.add_tensor_match_guard

    def faking(value: Any, *args: Any, **kwargs: Any) -> Any:
        fake = make_fake(value, *args, **kwargs)
        return fake.requires_grad_() if value is x else fake

    def guarding(manager: Any, value: Any, *args: Any) -> None:
        if value is not x:
            return add_guard(manager, value, *args)
        roots: list[Any] = [RootGuardManager(), RootGuardManager()]
        for requires_grad, root in enumerate(roots):
            add_guard(root, x.detach().requires_grad_(bool(requires_grad)), *args)
        description = args[3:4] if torch.__version__ < "2.11" else args[3:5]
        manager.add_lambda_guard(
            lambda tensor: type(tensor) is Tensor and roots[tensor.requires_grad].check(tensor), *description
        )

    with (
        mock.patch.object(builder, "wrap_to_fake_tensor_and_record", faking),
        mock.patch.object(GuardManager, "add_tensor_match_guard", guarding),
    ):
        yield


@contextlib.contextmanager
def as_front_end(trace: Trace, may_break: bool) -> Iterator[None]:
    settings = {name: value for name, value in _SETTINGS.items() if hasattr(config, name)}
    with (
        convert_frame.compile_lock,
        _without_needless_work(),
        _python_dispatch._disable_current_modes(),
        config.patch(settings),
        shape_config.patch(use_duck_shape=False),  # type: ignore[attr-defined]
        torch.compiler.config.patch(dynamic_sources=_LAYER_NUMBERS),  # type: ignore[attr-defined]
        _breaking_graphs(trace),
        _raising_at_breaks(not may_break),
        mock.patch.object(builder, "make_dupe_guard", _guard_of_alias),
        # Only AOTAutograd takes saved-tensor hooks into a graph.
        mock.patch.object(guards.GuardBuilder, "AUTOGRAD_SAVED_TENSORS_HOOKS", _do_nothing),
        contextlib.nullcontext() if trace.either_way is None else _with_or_without_gradient(trace.either_way),
        without_implied_guards(),
        _keeping_calls_whole(),
        _answering_as_eager(),
        _leaving_no_weak_references(),
        _silenced(),
    ):
        yield
