"""Importing this file teaches `convert` Hugging Face's modules."""

from .._convert.blocks import EXTENSIONS, INSPECTORS
from .._convert.table import add_rules
from .._fuse.choices import BEFORE_FIRST_CALL
from .._fuse.marks import KNOWN_PACKAGES
from . import caches, checkpointing, device_hooks, level, output_hooks
from .batched_experts import BatchedExpertsRule
from .causal_loss import LossRule
from .conv1d import Conv1DRule
from .experts import ExpertsRule
from .padding.rule import PaddingRule

add_rules(Conv1DRule(), BatchedExpertsRule(), ExpertsRule(), PaddingRule(), LossRule())
add_rules(checkpointing.CheckpointingRule())
INSPECTORS.extend([level.inspect_block, caches.inspect, output_hooks.inspect, device_hooks.inspect])
BEFORE_FIRST_CALL.append(level.level_callers_models)
EXTENSIONS.append(checkpointing.attributes)
KNOWN_PACKAGES.update({"transformers", "diffusers", "peft", "accelerate", "kernels"})
