"""Blocks that are too narrow for FP8, and still gain from their fusions."""

from torch import nn

from .blocks import BlockRule, modules_around
from .candidates import TOO_SMALL, Candidate
from .dense import DenseRule
from .table import FUSION_RULES


def in_narrow_blocks(model: nn.Module, layers: list[Candidate], reasons: dict[int, str]) -> set[int]:
    """Ids of the layers that are too small, in a block that has several such and no dense layer in FP8.

    `reasons` says by layer id why it is not in FP8, or "".
    """
    dense = [candidate for candidate in layers if isinstance(candidate.rule, DenseRule)]
    small = {id(candidate.layer) for candidate in dense if reasons[id(candidate.layer)].startswith(TOO_SMALL)}
    wide = {key for key, reason in reasons.items() if not reason}
    wide_dense = wide & {id(candidate.layer) for candidate in dense}
    found: set[int] = set()
    for kind, block in modules_around(model, small | wide, small):
        inside = set(map(id, block.modules()))
        is_block = kind == BlockRule.kind and not FUSION_RULES[kind].skip_reason(block)
        if is_block and len(inside & small) > 1 and not inside & wide_dense:
            found |= inside & small
    return found
