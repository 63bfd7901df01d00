"""Saying what became of each layer in a graph, for `report`."""

from collections.abc import Iterator
from typing import Any

from torch.fx import Node

from .._plan.nodes import Experts, GatedResidual, Mlp, Normalize, Projections, Rotary
from .editor import Editor, maker_of, outputs_of, step_of
from .graphs import name_of, walk

_GEMMS = ("linear", "matmul", "mm", "addmm", "bmm", "baddbmm", "einsum", "conv1d")
_VIEWS = (
    "t",
    "transpose",
    "view",
    "reshape",
    "unflatten",
    "permute",
    "getitem",
    "chunk",
    "split",
    "contiguous",
    "to",
)


def _through_views(nodes: list[Node]) -> Iterator[Node]:
    def users(node: Node) -> list[Node]:
        return list(node.users) if node in nodes or name_of(node) in _VIEWS or node.target is getattr else []

    return walk(nodes, users)


def _steps_after(node: Node) -> list[Node]:
    return [later for later in _through_views(outputs_of(node)) if step_of(later)]


def _readers(nodes: list[Node], kind: type) -> list[Node]:
    """The steps of a kind whose x comes from one of these."""
    later = [found for node in nodes for found in _steps_after(node) if step_of(found, kind)]
    return [found for found in later if kind is Rotary or maker_of(step_of(found).x) in nodes]


def _features(node: Node) -> list[str]:
    step, layers = step_of(node), _layers(step_of(node))
    norm, gates = getattr(step, "norm", None), _readers([node], GatedResidual)
    post_norms = [found for found in _readers([node, *gates], Normalize) if len(step_of(found).x.users) == 1]
    rotaries = [
        step_of(found) for found in _readers([node, *post_norms], Rotary) if step_of(node, Projections)
    ]
    sums = [step, *map(step_of, gates + post_norms)]
    found = {
        "modulated norm" if norm and norm.is_modulated else "norm": norm,
        "shared norm": maker_of(step.x, Normalize)
        and all(step_of(user, Projections, Mlp) for user in step.x.users)
        and len(step.x.users) > 1,
        "post-norm": post_norms,
        "dropout": any(step_of(gate).dropout for gate in gates),
        "gate": any(step_of(gate).gate for gate in gates),
        "residual": any(getattr(adding, "residual", None) for adding in sums),
        "LoRA": any(layer.lora for layer in layers) and not isinstance(step, Experts),
        "head norms": any(heads.norm for rotary in rotaries for heads in rotary.heads),
        "rotary": any(rotary.cos for rotary in rotaries),
    }
    return [name for name, is_there in found.items() if is_there]


def _layers(step: Any) -> list[Any]:
    return [*getattr(step, "layers", ()), *([step.down] if hasattr(step, "down") else [])]


def _fusion(node: Node) -> str:
    step, features = step_of(node), _features(node)
    function = "multi_linear" if len(_layers(step)) > 1 else "linear"
    function = "moe_mlp" if isinstance(step, Experts) else function
    function = ("gated_mlp" if step.is_gated else "mlp") if isinstance(step, Mlp) else function
    return f"{function} with {', '.join(features)}" if features else "" if function == "linear" else function


def fusions(editor: Editor) -> dict[int, tuple[str, list[int]]]:
    """By label: what the layer runs as, and the labels of all layers in its GEMM."""
    found = {label: ("", [label]) for labels in editor.labels.values() for label in labels}
    for node in editor.graph.nodes:
        step = step_of(node, Projections, Mlp, Experts)
        joined = [editor.labels[layer.weight][0] for layer in getattr(step, "layers", ())]
        for layer in _layers(step):
            for label in editor.labels[layer.weight]:
                found[label] = _fusion(node) or found[label][0], joined if label in joined else [label]
    return found


def multiplied_inputs(editor: Editor) -> list[Node]:
    """The graph's inputs by which code other than a layer's multiplies."""
    inputs = [node for node in editor.graph.nodes if node.op == "placeholder"]
    return [node for node in inputs if any(name_of(user) in _GEMMS for user in _through_views([node]))]


def norm_weights(editor: Editor) -> list[Node | None]:
    """The weight, or None, of each norm that runs in a kernel."""
    steps = [step for node in editor.graph.nodes if (step := step_of(node))]
    holders = [*steps, *[heads for step in steps for heads in getattr(step, "heads", ())]]
    return [holder.norm.weight for holder in holders if getattr(holder, "norm", None)]
