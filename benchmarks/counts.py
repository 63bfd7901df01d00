"""Two counts that follow host time, and need no GPU."""

import torch
from torch import Tensor
from torch.autograd.profiler import profile

from .measure import Work


def native_calls(step: Work) -> int:
    """Of the extension's operators, in a step that repeats an earlier one."""
    step()
    with torch.autograd.set_multithreading_enabled(False), profile() as run:
        step()
    return sum(event.name.startswith("_te_native::") for event in run.function_events)


def autograd_nodes(output: Tensor) -> int:
    """Not counting those that stand for leaves."""
    seen, pending = set(), [output.grad_fn]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen and not hasattr(node, "variable"):
            seen.add(node)
            pending += [each for each, _ in node.next_functions]
    return len(seen)
