"""The table of rules. A new kind of layer or fusion is one entry here."""

from .._huggingface.batched_experts import BatchedExpertsRule
from .._huggingface.causal_loss import LossRule
from .._huggingface.experts import ExpertsRule
from .._huggingface.falcon import WrittenOutLinearRule
from .._huggingface.positions import PositionsRule
from . import class_swap
from .attention import AttentionRule
from .conv1d import Conv1DRule
from .dense import LinearRule
from .norms import NormRule
from .parents import ParentRule
from .replaced import ReplacedRule
from .rule import LayerRule, Rule

PARENTS, NORMS, POSITIONS, LOSSES = ParentRule(), NormRule(), PositionsRule(), LossRule()

# A module belongs to the first that matches it.
LAYER_RULES: tuple[LayerRule, ...] = (
    WrittenOutLinearRule(),
    LinearRule(),
    Conv1DRule(),
    AttentionRule(),
    BatchedExpertsRule(),
    ExpertsRule(),
    ReplacedRule(),
)
RULES: tuple[Rule, ...] = (*LAYER_RULES, PARENTS, NORMS, POSITIONS, LOSSES)

class_swap.BUILDERS.update({rule.kind: rule.subclass for rule in RULES if rule.kind})
