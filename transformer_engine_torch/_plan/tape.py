"""Making the plans in a function recompute, and pairing their calls when torch's checkpoint repeats it."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.utils.checkpoint import CheckpointError

from .._base.torch_internals import saving_hooks
from .nodes import Graph
from .plan import Outputs
from .recompute import Memo, RecomputingPlan

Key = tuple[bool, ...]  # Whether each input needs a gradient.
Plans = dict[Key, RecomputingPlan]  # Of one graph.


def _unpacking_hook() -> object:
    """The innermost unpack hook, which identifies the innermost checkpoint."""
    hooks = saving_hooks()
    return hooks and hooks[1]


class Tape:
    """One call of a taped function."""

    def __init__(self, entries: list[tuple[Graph, Key, Memo]]) -> None:
        self.entries, self.position = entries, 0  # The first call adds an entry for each plan that it runs.
        self.hook = _unpacking_hook()

    def takes_plans(self) -> bool:
        """False within an inner checkpoint, which would recompute the plans without this tape."""
        return _unpacking_hook() is self.hook

    def run(self, graph: Graph, plans: Plans, tensors: Sequence[Tensor]) -> Outputs:
        key = tuple([tensor.requires_grad for tensor in tensors])
        plan = plans.get(key) or plans.setdefault(key, RecomputingPlan(graph, tensors))
        self.position += 1
        if self.position > len(self.entries):
            self.entries.append((graph, key, memo := Memo()))
            return plan.run(memo, tensors)
        *first, memo = self.entries[self.position - 1]
        if first != [graph, key]:
            raise CheckpointError("a checkpointed block runs other layers in backward than it ran in forward")
        return plan.run_again(memo, tensors)  # type: ignore[arg-type]


class _Running(threading.local):
    tape: Tape | None = None


running = _Running()


def taped(function: Callable[..., Any]) -> Callable[..., Any]:
    """To be called once, and then only by the non-reentrant checkpoint that made that call, if any."""
    entries: list[tuple[Graph, Key, Memo]] = []

    def call(*args: Any) -> Any:
        outer, running.tape = running.tape, Tape(entries)
        try:
            return function(*args)
        finally:
            running.tape = outer

    return call
