"""A low-rank term that is added to a layer: `y + scaling * linear(linear(dropout(x), a), b)`."""

from typing import Any

from torch.fx import Node

from ..._plan.nodes import Lora
from ..editor import Editor
from ..graphs import Casts, call, cast_source, dropout_arguments, is_plain, number_of, operands, value_of
from .dense import lone_layer, scaled_by, with_layer


def _unbiased_linear(node: Any) -> list[Any] | None:
    found = call(node, "linear", "input", "weight", bias=None)
    is_matrix = found is not None and is_plain(found[1], node) and value_of(found[1]).dim() == 2
    return found if is_matrix and found and found[2] is None else None


def _lora_of(term: Any, x: Node, casts: Casts) -> Lora | None:
    term, scaling = scaled_by(casts(term)) or (term, 1.0)
    outer = _unbiased_linear(casts(term))
    inner = outer and _unbiased_linear(casts(outer[0]))
    if not outer or not inner:
        return None
    source, rate = inner[0] if inner[0] is x else casts(inner[0]), 0.0
    dropout = dropout_arguments(source)
    if dropout is not None and number_of(dropout[1]) is not None and dropout[2:] == [True, False]:
        source, rate = dropout[:2]
    return Lora(inner[1], outer[1], scaling, rate) if casts(source) is casts(x) else None


def adapter(editor: Editor, node: Node) -> None:
    """Fuses a LoRA term into its layer, looking through the cast that follows a float32 adapter's sum."""
    casts = Casts()
    for y, term in operands(cast_source(node) or node, "add"):
        step = lone_layer(y)
        if step is None or step.layers[0].lora is not None:
            continue
        lora, result = _lora_of(term, step.x, casts), value_of(y)
        if lora is None:
            continue
        is_alike = (
            value_of(node).dtype == result.dtype and value_of(casts(term)).shape[-1:] == result.shape[-1:]
        )
        if is_alike and casts.are_within(y, step.x):
            editor.replace([node], with_layer(step, lora=lora))
            return
