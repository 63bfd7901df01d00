"""What rules out a packed or a flat batch, and shows before any block runs. Each gives a reason, or ""."""

import sys
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..._base.torch_internals import is_compiled, module_hooks, torch_function_modes
from ..._convert.blocks import BlockRule
from ..._convert.class_swap import kind_of, original_class
from ..._convert.conventions import is_defined_as, is_whole_model, only_moves_inputs
from ..._distributed.fsdp import is_fsdp_hook
from ..output_hooks import is_collecting_hook
from .watch import SDPA

_ATTENTION = functional.scaled_dot_product_attention  # Before anyone patches it.
_WRAPPED = "_checkpoint_wrapped_module"  # The child of torch's `checkpoint_wrapper`.
_ATTENTION_TYPES = {"full_attention", "sliding_attention"}
# Tensors that a model embeds, or that only its loss or another attention kernel reads.
_KNOWN_INPUTS = {"input_ids", "inputs_embeds", "attention_mask", "position_ids", "token_type_ids"}
_KNOWN_INPUTS |= {"cache_position", "labels", "shift_labels", "cu_seq_lens_q", "cu_seq_lens_k", "seq_idx"}
_KNOWN_OUTPUTS = {"output_hidden_states", "output_router_logits"}


def block_lists(module: nn.Module) -> list[tuple[nn.Module, nn.ModuleList]]:
    """A model's outermost lists of modules, each with its holder, less those of the models inside it."""
    found = []
    for child in module.children():
        if isinstance(child, nn.ModuleList):
            found.append((module, child))
        elif not is_whole_model(child):
            found += block_lists(child)
    return found


def _attention_reason(model: Any) -> str:
    name = model.config._attn_implementation
    if name != SDPA:
        return f"its attention is {name}, and not {SDPA}"
    function = sys.modules["transformers.modeling_utils"].ALL_ATTENTION_FUNCTIONS[SDPA]
    is_stock = is_defined_as(function, "transformers.integrations.sdpa_attention", "sdpa_attention_forward")
    is_parallel = any(
        type(mode).__module__.startswith("torch.distributed") for mode in torch_function_modes()
    )
    is_patched = not is_stock or functional.scaled_dot_product_attention is not _ATTENTION
    return "its attention function is patched" if is_patched or is_parallel else ""


def _block_reason(block: nn.Module) -> str:
    """Only a captured block knows a mask that is not built, and a hook might read any position."""
    name, hooks = type(block).__name__, module_hooks(block)
    if not all(is_fsdp_hook(hook) or is_collecting_hook(hook) for hook in hooks):
        return f"a {name} is hooked"
    if is_compiled(block) or name == "OptimizedModule":
        return "its blocks are compiled"
    if _WRAPPED in dict(block.named_children()):
        return _block_reason(getattr(block, _WRAPPED))
    if kind_of(block) != BlockRule.kind:
        return f"a {name} is not fused"
    is_replaced = "forward" in vars(block) and not only_moves_inputs(block)
    return f"a {name} has its forward replaced" if is_replaced else ""


def blocks_of(model: nn.Module) -> list[nn.Module]:
    return [getattr(block, _WRAPPED, block) for _, blocks in block_lists(model)[:1] for block in blocks]


def ragged_reason(model: Any) -> str:
    """The code around the blocks is not captured, so it must be transformers' own."""
    lists = block_lists(model)
    if reason := _attention_reason(model):
        return reason
    if len(lists) != 1:
        return "its blocks are not in one list"
    for module in model, lists[0][0]:
        if not original_class(module).forward.__module__.startswith("transformers."):
            return f"the forward of {type(module).__name__} is not transformers' own"
    return next(filter(None, map(_block_reason, lists[0][1])), "")


def structure_reason(model: Any) -> str:
    """Capturing would find these too, but perhaps only after some blocks had run."""
    others = set(getattr(model.config, "layer_types", None) or ()) - _ATTENTION_TYPES
    inside = [module for block in blocks_of(model) for module in block.modules()]
    if any(isinstance(module, torch.nn.Conv1d) for module in inside):
        return "its blocks mix tokens by a convolution"
    return f"it has layers of {min(others)}" if others else ""


def are_blocks_alike(model: nn.Module) -> bool:
    return (
        len({tuple(type(module).__name__ for module in block.modules()) for block in blocks_of(model)}) == 1
    )


def arguments_reason(model: Any, arguments: dict[str, Any]) -> str:
    for name, value in arguments.items():
        tensors = value if isinstance(value, (tuple, list)) else [value]
        if name not in _KNOWN_INPUTS and any(isinstance(x, Tensor) and x.dim() for x in tensors):
            return f"it is given {name}"
        if name.startswith("output_") and name not in _KNOWN_OUTPUTS and value:
            return f"it is asked for {name}"
    return "it is asked for output_attentions" if getattr(model.config, "output_attentions", False) else ""
