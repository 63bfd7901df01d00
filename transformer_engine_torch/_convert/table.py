"""The table of rules. A new kind of layer or fusion is one entry here."""

from . import class_swap
from .dense import LinearRule
from .huggingface.causal_loss import LossRule
from .huggingface.conv1d import Conv1DRule
from .huggingface.experts import ExpertsRule
from .norms import NormRule
from .parents import ParentRule
from .rule import LayerRule, Rule

PARENTS, NORMS, LOSSES = ParentRule(), NormRule(), LossRule()

LAYER_RULES: tuple[LayerRule, ...] = (LinearRule(), Conv1DRule(), ExpertsRule())
RULES: tuple[Rule, ...] = (*LAYER_RULES, PARENTS, NORMS, LOSSES)

class_swap.BUILDERS.update({rule.kind: rule.subclass for rule in RULES if rule.kind})
