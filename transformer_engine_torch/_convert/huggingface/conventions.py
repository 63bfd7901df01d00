"""How Hugging Face's libraries name and wrap things, for the rules that are not their own."""

import contextlib

from torch import nn

HEAD_NAME = "lm_head"
# A pattern for what PEFT adds to the name of a layer that it wraps.
ADAPTER_SUFFIX = r"\.(base_layer|original_module|modules_to_save\.[^.]+)"
WRAPPED_FORWARD = "_old_forward"  # Where accelerate keeps the method that its hook wrapped.

_ACTIVATIONS = {
    "SiLUActivation": "silu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
    "FastGELUActivation": "gelu_tanh",
    "AccurateGELUActivation": "gelu_tanh",
}


def activation_of(cls: type) -> str | None:
    return _ACTIVATIONS.get(cls.__name__) if cls.__module__ == "transformers.activations" else None


def forward_slot(module: nn.Module) -> str:
    """The attribute that a call of the module ends up calling."""
    state = vars(module)
    return WRAPPED_FORWARD if "_hf_hook" in state and WRAPPED_FORWARD in state else "forward"


def direct_layers(parent: nn.Module) -> list[nn.Module]:
    """The children, with each PEFT adapter replaced by the layer that it wraps."""
    return [dict(child.named_children()).get("base_layer", child) for child in parent.children()]


def output_heads(model: nn.Module) -> set[int]:
    """Ids of the modules in each output head. The model may be wrapped, or hold several models."""
    heads: set[int] = set()
    for module in model.modules():
        if hasattr(type(module), "get_output_embeddings"):
            with contextlib.suppress(AttributeError, NotImplementedError):
                heads.update(map(id, module.get_output_embeddings().modules()))  # type: ignore[operator]
    return heads
