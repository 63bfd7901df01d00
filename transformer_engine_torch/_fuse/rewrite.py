"""From a graph of Dynamo's to one that runs plans: simplify, match each pattern, take notes, and emit."""

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.fx import GraphModule, Node

from . import dynamo_trace, marks, notes, sequences
from .checkpointing import checkpointable
from .dynamo import Failure
from .editor import Editor
from .emit import emit
from .patterns.table import PATTERNS
from .records import Note, Notes, record_of
from .row_major import keep_row_major
from .simplify import simplify

# Dynamo still reads these. The rest of what it knows of a node would keep the user's classes alive.
_KEPT = {"grapharg", "example_value"}


def _matched(module: GraphModule, trace: marks.Trace) -> Editor:
    simplify(module.graph)
    if trace.is_ours:
        keep_row_major(module.graph)
    editor = Editor(module.graph, trace, dynamo_trace.ends_in_break(module))
    for pattern in PATTERNS:
        for node in list(reversed(module.graph.nodes) if pattern.runs_backwards else module.graph.nodes):
            if node not in editor.erased:
                pattern.match(editor, node)
        editor.prune()
    return editor


def _finish(module: GraphModule, editor: Editor) -> None:
    emit(editor)
    for node in list(module.graph.nodes):
        if node.target is marks.in_any_layout:
            node.replace_all_uses_with(node.args[0])
            module.graph.erase_node(node)
    module.graph.lint()
    module.recompile()


def _notes(editor: Editor, inputs: list[Any], owner: nn.Module) -> Notes:
    paths = {id(module): path for path, module in owner.named_modules()} | {id(None): ""}
    labelled = [paths.get(id(marked.layer), "?") for marked in editor.trace.marked]
    holders = {
        id(tensor): path for path, module in owner.named_modules() for tensor in module.parameters(False)
    }
    homes = {node: holders.get(id(tensor)) for node, tensor in zip(editor.graph.nodes, inputs, strict=False)}
    read = {homes[node] for node in notes.multiplied_inputs(editor)} - {None}
    layers: dict[Any, Note] = dict.fromkeys(read, Note("", is_called=False, is_weight_read=True))
    for label, (fusion, joined) in notes.fusions(editor).items():
        merged = tuple(labelled[member] for member in joined) if len(joined) > 1 else ()
        layers[labelled[label]] = Note(
            fusion, merged, True, labelled[label] in read, editor.trace.marked[label].recipe._choice
        )
    return Notes(layers, tuple(homes.get(weight) or "" for weight in notes.norm_weights(editor)))


def _with_own_plans(module: GraphModule) -> Callable[..., Any]:
    for node in module.graph.nodes:
        if hasattr(node.target, "anew"):
            node.target = node.target.anew()
    return GraphModule(module, module.graph).forward


def _forward(module: GraphModule, either_way: Node | None) -> Callable[..., Any]:
    """A plan is built for the gradients that its first call needs, so each case has its own plans."""
    if either_way is None:
        return _with_own_plans(module)
    index = list(module.graph.nodes).index(either_way)
    forwards = _with_own_plans(module), _with_own_plans(module)
    return lambda *tensors: forwards[tensors[index].requires_grad](*tensors)


def fuse_block(
    module: GraphModule, inputs: list[Any], trace: marks.Trace, owner: nn.Module
) -> tuple[Callable[..., Any], Notes]:
    """Rewrites a graph that we captured. Whatever no pattern takes runs as torch's own operators."""
    placeholders = dict(zip(map(id, inputs), module.graph.nodes, strict=False))
    sequences.mark_inputs(module.graph, inputs, trace.arguments)
    editor = _matched(module, trace)
    if trace.batch and (reason := sequences.skip_reason(editor)):
        raise Failure(reason)
    found = _notes(editor, inputs, owner)
    _finish(module, editor)
    dynamo_trace.drop_unused_sizes(module)
    for node in module.graph.nodes:
        node.meta = {key: node.meta[key] for key in node.meta.keys() & _KEPT}
    return checkpointable(module.graph, _forward(module, placeholders.get(id(trace.either_way)))), found


def fuse_for_compiler(module: GraphModule, trace: marks.Trace) -> None:
    """Rewrites a graph of the user's `torch.compile`, and each checkpointed region, ahead of the back end."""
    for graph_module in [inner for inner in module.modules() if isinstance(inner, GraphModule)]:
        editor = _matched(graph_module, trace)
        for label, (fusion, _) in notes.fusions(editor).items():
            if (layer := trace.marked[label].layer) is not None:
                record_of(layer).compiled = Note(fusion, choice=trace.marked[label].recipe._choice)
        _finish(graph_module, editor)
