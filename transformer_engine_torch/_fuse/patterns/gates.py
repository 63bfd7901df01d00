"""`residual + gate * dropout(y)` after a step: a gated residual, layer scale, drop path or plain dropout."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.fx import Node

from ..._plan.nodes import GatedResidual
from ..editor import Editor, maker_of
from ..graphs import (
    Casts,
    call,
    cast_source,
    dropout_arguments,
    is_plain,
    is_same,
    number_of,
    operands,
    value_of,
    width_of,
)
from .dense import is_residual, scaled_by
from .modulation import is_per_token, is_shared_by_rows


class _Branch(NamedTuple):
    """A step's output, and all that multiplies it."""

    y: Any
    gates: tuple[Any, ...] = ()
    scaling: float = 1.0
    dropout: Any = None  # Its node.


def dropout_rate(node: object) -> float:
    """0 unless the node is a dropout that keeps some elements and drops others."""
    found = dropout_arguments(node)
    rate = number_of(found[1]) if found and found[2:] == [True, False] else None
    return rate if rate is not None and 0 < rate < 1 else 0.0


def _products(y: Any, factor: Any, casts: Casts) -> Iterator[_Branch]:
    for branch in _branches(y, casts):
        if is_plain(casts(factor), branch.y):
            yield branch._replace(gates=(*branch.gates, casts(factor)))


def _branches(node: Any, casts: Casts) -> Iterator[_Branch]:
    if maker_of(node := casts(node)) is not None:
        yield _Branch(node)
    elif dropout_rate(node):
        inner = _branches(node.all_input_nodes[0], casts)
        yield from [branch._replace(dropout=node) for branch in inner if branch.dropout is None]
    elif scaled := scaled_by(node):
        yield from [
            branch._replace(scaling=branch.scaling * scaled[1]) for branch in _branches(scaled[0], casts)
        ]
    for y, factor in operands(node, "mul"):
        yield from _products(y, factor, casts)


def _sums(node: Any, casts: Casts) -> Iterator[tuple[_Branch, Any]]:
    for term, residual in operands(node, "add"):
        yield from [(branch, casts(residual)) for branch in _branches(term, casts)]
    if (found := call(node, "addcmul", "input", "tensor1", "tensor2")) is not None:
        for y, factor in (found[1:], found[:0:-1]):
            yield from [(branch, casts(found[0])) for branch in _products(y, factor, casts)]


def _one_gate(editor: Editor, before: Node, branch: _Branch) -> Any:
    """The product of the gates, with a value for each channel. None if making that would cost a pass."""
    gate, *others = branch.gates
    for other in others:
        gate = editor.add(before, "mul", gate, other)
    if is_same(value_of(gate).shape[-1], 1):
        gate = editor.add(before, "repeat", gate, *[1] * (value_of(gate).dim() - 1), width_of(branch.y))
    is_cheap = gate is branch.gates[0] or not is_per_token(gate)
    return gate if is_cheap and is_shared_by_rows(gate, branch.y) else None


def _step(editor: Editor, node: Node, branch: _Branch, residual: Any) -> GatedResidual | None:
    if branch == _Branch(branch.y) or not is_residual(residual, branch.y, node):
        return None
    if branch.dropout is not None and editor.draws_between(branch.dropout, node):
        return None
    gate = _one_gate(editor, node, branch) if branch.gates else None
    if (branch.gates and gate is None) or not is_same(value_of(node).shape, value_of(branch.y).shape):
        return None
    dtype, rate = value_of(node).dtype, dropout_rate(branch.dropout)
    return GatedResidual(branch.y, residual, dtype, -1, gate, float(branch.scaling), rate)


def gated_residual(editor: Editor, node: Node) -> None:
    """Fuses a gated sum. Under the user's `torch.compile`, the compiler makes one kernel of it itself."""
    casts, total = Casts(), cast_source(node) or node
    if not editor.trace.is_ours or not is_plain(node) or (total is not node and len(total.users) > 1):
        return
    for branch, residual in _sums(total, casts):
        step = _step(editor, node, branch, residual)
        if step and casts.are_within(node, branch.y, residual) and editor.replace([node], step):
            return
