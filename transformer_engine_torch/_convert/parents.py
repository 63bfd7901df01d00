"""The modules around converted layers, whose `forward` runs rewritten: blocks, attention and MLPs."""

from typing import Any

from .blocks import operations
from .blocks.callees import Block
from .blocks.deferred import computed
from .blocks.program import as_forward_of, decorators_of, program_of, redecorated, rewritten, with_own_code
from .class_swap import Subclass, plain_forward
from .conventions import passes_values_on
from .rule import FusionRule


def _block(original: type) -> Block | None:
    """None for a class that a stored model names, and whose code can no longer be read."""
    proven = plain_forward(original)
    program, chain = program_of(proven), decorators_of(proven)
    if isinstance(program, str) or chain is None:
        return None
    deferring = rewritten(chain[-1], program, operations)

    def finishing(*args: Any, **kwargs: Any) -> Any:
        return computed(deferring(*args, **kwargs))

    closed = redecorated(chain, with_own_code(finishing, original))
    opened = redecorated(chain, deferring) if all(map(passes_values_on, chain[:-1])) else None
    return Block(original, proven, chain[-1], chain[-1].__code__, program, closed, opened)


class ParentRule(FusionRule):
    kind = "parent"

    def subclass(self, original: Any) -> Subclass:
        block = _block(original)
        if block is None:
            return (original,), {}

        def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
            return (block.closed if block.is_current() else original.forward)(self, *args, **kwargs)

        return (original,), {"forward": as_forward_of(original, forward), "_te_block": block}
