"""Two counts that follow host time, and need no GPU."""

import sys
from pathlib import Path
from types import FrameType

import torch
from torch import Tensor

import transformer_engine_torch as te

from .measure import Work

_PACKAGE = str(Path(te.__file__).parent)


def python_calls(step: Work) -> int:
    """Inside the package, in a step that repeats an earlier one."""
    calls = 0

    def count(frame: FrameType, event: str, argument: object) -> None:
        nonlocal calls
        calls += event == "call" and frame.f_code.co_filename.startswith(_PACKAGE)

    step()
    with torch.autograd.set_multithreading_enabled(False):  # Only this thread is watched.
        sys.setprofile(count)
        try:
            step()
        finally:
            sys.setprofile(None)
    return calls


def autograd_nodes(output: Tensor) -> int:
    """Not counting those that stand for leaves."""
    seen, pending = set(), [output.grad_fn]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen and not hasattr(node, "variable"):
            seen.add(node)
            pending += [each for each, _ in node.next_functions]
    return len(seen)
