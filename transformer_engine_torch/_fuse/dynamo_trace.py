"""Reading and changing the trace that Dynamo is making, for our capture or for the user's compiler."""

from collections.abc import Callable
from types import CodeType
from typing import Any

import torch
from torch._dynamo.guards import install_guard
from torch._dynamo.source import GlobalStateSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch.fx import GraphModule


def current_output() -> Any:
    """What Dynamo builds the graph in. It is made anew when tracing starts over after a graph break."""
    return InstructionTranslator.current_tx().output


def traced_local(name: str) -> Any:
    """The object in a variable of the function that is being traced. No guard is put on its identity.

    None for an argument of the captured function itself that it never reads, since Dynamo may drop those.
    """
    variable = current_output().current_tx.symbolic_locals.get(name)
    return None if variable is None else variable.realize().value


def guarded(predicate: Callable[[], bool]) -> bool:
    """Evaluates the predicate, and guards the graph on its result."""
    answers = vars(current_output()).setdefault("_te_answers", {})

    def add_guard(builder: Any, guard: Any) -> None:
        code = [f"{predicate.__name__}() is {answer}"]
        builder.add_python_lambda_leaf_guard_to_root(code, code, {predicate.__name__: predicate})

    if predicate not in answers:
        answer = answers[predicate] = predicate()
        install_guard(GlobalStateSource().make_guard(add_guard))
    return answers[predicate]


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


def traced_code() -> set[CodeType]:
    """In a back end: the code of every function that was inlined into the graph."""
    return set(torch._guards.TracingContext.get().traced_code)


def drop_unused_sizes(module: GraphModule) -> None:
    """In a back end: removes unused size inputs, which Dynamo would otherwise read at every call."""
    for node in list(current_output().graph.nodes) if module.graph is current_output().graph else ():
        if (
            node.op == "placeholder"
            and not node.users
            and isinstance(node.meta.get("example_value"), torch.SymInt)
        ):
            module.graph.erase_node(node)


def ends_in_break(module: GraphModule) -> bool:
    return bool(getattr(getattr(module, "compile_subgraph_reason", None), "graph_break", False))
