"""What code may ask or do while Dynamo traces it. Each answer is a constant of the graph, with no guard.

Under the user's own `torch.compile`, the first question puts our rewriting ahead of that back end.
"""

import threading

import torch

from .._base.torch_internals import constant_when_compiled
from .marks import MARKS, Marked, Trace


class _Current(threading.local):
    ours: Trace | None = None


current = _Current()


def _join_trace() -> Trace:
    from . import dynamo_trace, rewrite

    output = dynamo_trace.current_output()
    if "_te_trace" not in vars(output):
        torch.compiler.allow_in_graph(list(MARKS))
        trace = output._te_trace = current.ours or Trace(is_ours=False)
        if not trace.is_ours:
            dynamo_trace.rewrite_before_backend(lambda module: rewrite.fuse_for_compiler(module, trace))
    return output._te_trace


@constant_when_compiled
def is_our_capture() -> bool:
    return current.ours is not None and _join_trace().is_ours


@constant_when_compiled
def takes_marks() -> bool:
    from . import dynamo_trace

    return not dynamo_trace.is_exporting()


@constant_when_compiled
def new_label() -> int:
    """Labels the caller's variables `layer` and `recipe`. Layers that are alike share one captured graph.

    So nothing may depend on which layer it is, and the mark must also be given the recipe's `_key`.
    """
    from . import dynamo_trace

    trace = _join_trace()
    trace.marked.append(Marked(dynamo_trace.traced_local("layer"), dynamo_trace.traced_local("recipe")))
    return len(trace.marked) - 1


@constant_when_compiled
def _leaves(reason: str) -> bool:
    if current.ours is not None:
        current.ours.left_because = reason
    return current.ours is not None


def leave_graph(reason: str) -> None:
    """In our capture, makes the call that is being traced run as plain Python."""
    if _leaves(reason):
        torch._dynamo.graph_break()
