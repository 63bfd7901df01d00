"""How Hugging Face's libraries name and wrap things, for the rules that are not their own."""

import contextlib
import functools
import re
import sys
from typing import Any

from torch import nn

from .._base.torch_internals import is_class_forward, is_hooked

# A pattern for what PEFT adds to the name of a layer that it wraps.
ADAPTER_SUFFIX = r"\.(base_layer|original_module|modules_to_save\.[^.]+)"
_TASK_HEAD = re.compile(
    r"(\w+_)?(heads?|classifier|score|predictor|predictions)|cls|qa_outputs|logits_proj|sequence_summary"
    r"|(start|end)_logits|answer_class|(class|bbox)_embed"
)
_TIMESTEP_EMBEDDING = re.compile(
    r"(^|\.)((t|time|timestep|guidance)_embed(der|ding)?|time_proj(ection)?|time_in|guidance_in)(\.|$)"
)
_HOOKS = "accelerate.hooks"
WRAPPED_FORWARD = "_old_forward"  # Where accelerate keeps the method that its hook wrapped.
PARALLEL_FORWARD = "original_forward"  # The variable in which transformers' parallel styles keep theirs.


def is_defined_as(function: object, module: str, name: str) -> bool:
    """Unlike its `__name__`, a function's code and globals are not copied by a wrapper."""
    code = getattr(function, "__code__", None)
    return code is not None and code.co_name == name and function.__globals__.get("__name__") == module  # type: ignore[attr-defined]


def is_whole_model(module: nn.Module) -> bool:
    return isinstance(module, getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ()))


def checkpoints(module: nn.Module, parent_does: bool) -> bool:
    """transformers has the flag on each block, and diffusers on the model around them."""
    return bool(getattr(module, "gradient_checkpointing", parent_does))


def is_parallel_wrapper(function: Any) -> bool:
    """Whether this is the `forward` that a `tp_plan` gives a module, around the one that it had."""
    home = getattr(function, "__globals__", {}).get("__name__", "")
    return home.startswith("transformers.distributed.") and PARALLEL_FORWARD in function.__code__.co_freevars


def wraps_subclasses_only(cls: type) -> bool:
    """Whether the class's `__init_subclass__` is known to register nothing, and to allow for nesting."""
    return (cls.__module__, cls.__name__) in (
        ("transformers.modeling_layers", "GradientCheckpointingLayer"),
        ("transformers.modeling_utils", "PreTrainedModel"),
    )


def forward_slot(module: nn.Module) -> str:
    """The attribute that a call of the module ends up calling."""
    state = vars(module)
    return WRAPPED_FORWARD if "_hf_hook" in state and WRAPPED_FORWARD in state else "forward"


def only_moves_inputs(module: nn.Module) -> bool:
    """Whether its `forward` is replaced by accelerate's hook, and that just sends the inputs to a device."""
    hook, forward = module.__dict__.get("_hf_hook"), module.__dict__.get("forward")
    if hook is None or type(forward) is not functools.partial:
        return False
    if type(hook) is not getattr(sys.modules.get(_HOOKS), "AlignDevicesHook", None):
        return False
    does_more = hook.offload or hook.io_same_device or hook.no_grad or hook.execution_device is None
    is_hooks = hasattr(forward.func, "_te_is_traceable") or is_defined_as(forward.func, _HOOKS, "new_forward")
    return is_hooks and not does_more and is_class_forward(module, module.__dict__.get(WRAPPED_FORWARD))


def is_hooked_beyond_moves(module: nn.Module, by_forward_hooks: bool = True) -> bool:
    return is_hooked(module, by_forward_hooks, by_forward=not only_moves_inputs(module))


def adapted_layer(module: nn.Module) -> nn.Module | None:
    """The layer inside, if the module is a PEFT adapter."""
    return dict(module.named_children()).get("base_layer")


def is_adapter(name: str) -> bool:
    """Whether a module's full name is that of an adapter's A or B."""
    return re.search(r"(^|\.)lora_[AB]\.[^.]+$", name) is not None


def embeds_timesteps(name: str) -> bool:
    """Whether a layer's full name lies in a diffusion model's embedding of each sample's timestep.

    The blocks broadcast that over their tokens, but it is made outside them, so no captured graph shows both.
    """
    return _TIMESTEP_EMBEDDING.search(name) is not None


def may_read_weight(module: nn.Module) -> bool:
    """Whether it is an adapter that may compute with its base layer's weight, as DoRA does."""
    if adapted_layer(module) is None:
        return False
    return type(module).__module__ != "peft.tuners.lora.layer" or bool(getattr(module, "lora_variant", True))


def is_trained_copy(key: str) -> bool:
    """Whether a tensor's full name lies in the copy of a module that PEFT trains in full."""
    return ".modules_to_save." in key


def output_heads(model: nn.Module) -> set[int]:
    """Ids of the modules in each output head. The model may be wrapped, or hold several models."""
    heads: set[int] = set()
    for module in model.modules():
        if hasattr(type(module), "get_output_embeddings"):
            with contextlib.suppress(AttributeError, NotImplementedError):
                heads.update(map(id, module.get_output_embeddings().modules()))  # type: ignore[operator]
    return heads


def task_heads(model: nn.Module) -> set[int]:
    """Ids of the modules in each head that a Hugging Face model has for its task, beside its base model."""
    heads: set[int] = set()
    for module in model.modules():
        for name, child in module.named_children() if is_whole_model(module) else ():
            # A base model's own `head` pools, and can be as large as a block.
            if _TASK_HEAD.fullmatch(name) and (name != "head" or module.base_model is not module):
                heads.update(map(id, child.modules()))
    return heads
