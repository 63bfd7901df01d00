"""The table of rules. A new kind of layer is one entry here; `_huggingface` adds its own."""

from typing import Any

from . import class_swap
from .attention import AttentionRule
from .blocks import BlockRule, NormRule
from .dense import LinearRule
from .replaced import ReplacedRule
from .rule import LayerRule, Rule
from .written_out import WrittenOutLinearRule

LAYER_RULES: list[LayerRule] = []  # A module belongs to the first that matches it.
FUSION_RULES: dict[str, Any] = {}  # By kind.


def add_rules(*rules: Rule) -> None:
    """They come ahead of those that were added before."""
    LAYER_RULES[:0] = [rule for rule in rules if isinstance(rule, LayerRule)]
    FUSION_RULES.update({rule.kind: rule for rule in rules if not isinstance(rule, LayerRule)})
    class_swap.BUILDERS.update({rule.kind: rule.subclass for rule in rules if rule.kind})


def all_rules() -> list[Rule]:
    return [*LAYER_RULES, *FUSION_RULES.values()]


add_rules(WrittenOutLinearRule(), LinearRule(), AttentionRule(), ReplacedRule(), BlockRule(), NormRule())
