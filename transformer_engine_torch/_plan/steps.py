"""Every kind of native node in one form, the core's, so that checks and encoding need not tell them apart."""

from collections.abc import Sequence
from typing import NamedTuple

from .._ops import description as ops
from .nodes import (
    Attention,
    Dense,
    Experts,
    GatedResidual,
    Linear,
    Mlp,
    Node,
    Norm,
    Normalize,
    Precision,
    Projections,
    Slot,
)

_LINEAR_KINDS = {"plain": ops.LINEAR, "batched": ops.BATCHED_LINEAR, "grouped": ops.GROUPED_LINEAR}
ATTENTION = -1  # The kind that runs in Python.


class Step(NamedTuple):
    """See te_node. Its `node` has what only one kind needs."""

    node: Node
    kind: int
    tokens: tuple[Slot, ...]  # x, then the keys or the router's weights, then attention's values.
    outputs: tuple[Slot, ...]
    precision: Precision = Precision(())
    layers: tuple[Dense, ...] = ()
    down: Dense | None = None
    norms: tuple[Norm | None, ...] = (None,)  # For each of the tokens that may have one.
    residual: Slot | None = None
    histories: tuple[Slot | None, ...] = (None, None)
    tables: tuple[Slot | None, ...] = (None, None, None)  # The index or the group sizes, cos, and sin.
    activation: str = "silu"
    head_dim: int = 0
    gate: Slot | None = None


def step_of(node: Node) -> Step:
    if isinstance(node, Linear):
        kind, tables = _LINEAR_KINDS[node.kind], (node.group_sizes, None, None)
        plain = Step(node, kind, (node.x,), (node.output,), node.precision, (node.layer,))
        return plain._replace(histories=(node.history, None), tables=tables)
    if isinstance(node, Projections):
        parts = node.precision, node.layers, None, (node.norm,), node.residual, (node.history, None)
        return Step(node, ops.PROJECTIONS, (node.x,), node.outputs, *parts)
    if isinstance(node, Mlp):
        kind = ops.GATED_MLP if node.is_gated else ops.MLP
        mlp = Step(
            node, kind, (node.x,), (node.output,), node.precision, node.layers, node.down, (node.norm,)
        )
        return mlp._replace(
            residual=node.residual, histories=node.histories or (None, None), activation=node.activation
        )
    if isinstance(node, Experts):
        experts = Step(
            node, ops.EXPERTS, (node.x, node.probs), (node.output,), node.precision, (node.gate_up,)
        )
        return experts._replace(down=node.down, tables=(node.index, None, None), activation=node.activation)
    if isinstance(node, Normalize):
        precision = Precision((), node.dtype)
        return Step(
            node,
            ops.NORMALIZE,
            (node.x,),
            (node.output,),
            precision,
            norms=(node.norm,),
            residual=node.residual,
        )
    if isinstance(node, GatedResidual):
        gated = Step(node, ops.GATED_RESIDUAL, (node.x,), (node.output,), Precision((), node.dtype))
        return gated._replace(residual=node.residual, gate=node.gate)
    if isinstance(node, Attention):
        attention = Step(node, ATTENTION, (node.q, node.k, node.v), (node.output,), head_dim=node.head_dim)
        return attention._replace(tables=node.sequences or ())
    tokens, outputs, norms = zip(*node.heads, strict=True)
    return Step(
        node,
        ops.ROTARY,
        tokens,
        outputs,
        norms=norms,
        tables=(None, node.cos, node.sin),
        head_dim=node.head_dim or 0,
    )


def present(slots: Sequence[Slot | None]) -> list[Slot]:
    return [slot for slot in slots if slot is not None]


def norm_parameters(norm: Norm | None) -> list[Slot]:
    return [] if norm is None else present((norm.weight, norm.bias))


def layer_parameters(layer: Dense | None) -> list[Slot]:
    return [] if layer is None else present((layer.weight, layer.bias, *(layer.lora or ())[:2]))


def parameters(step: Step) -> list[Slot]:
    """The slots of the step's norms, gate and layers."""
    of_norms = [slot for norm in step.norms for slot in norm_parameters(norm)] + present([step.gate])
    return of_norms + [slot for layer in (*step.layers, step.down) for slot in layer_parameters(layer)]


def has_dropout(node: Node) -> bool:
    step = step_of(node)
    if isinstance(node, GatedResidual):
        return node.dropout > 0
    return any(layer and layer.lora and layer.lora.dropout > 0 for layer in (*step.layers, step.down))


def token_reads(step: Step) -> list[Slot]:
    return present((*step.tokens, step.residual))


def other_reads(step: Step) -> list[Slot]:
    return parameters(step) + present((*step.histories, *step.tables))


def sources(step: Step, index: int) -> list[Slot]:
    """The slots that get a gradient from output `index`, but for the residual."""
    if step.kind == ops.ROTARY:
        return [step.tokens[index], *norm_parameters(step.norms[index])]
    if len(step.outputs) > 1 and len(step.layers) > 1:
        return [step.tokens[0], *norm_parameters(step.norms[0]), *layer_parameters(step.layers[index])]
    return [*step.tokens, *parameters(step)]
