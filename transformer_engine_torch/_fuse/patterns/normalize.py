"""Giving a norm to the GEMM that reads it, or else a kernel of its own."""

from typing import Any

import torch
from torch.fx import Node

from ..._plan.nodes import Mlp, Normalize, Projections
from ..editor import Editor, maker_of, outputs_of, step_of
from ..graphs import Casts, memory_of, operands, value_of
from .dense import is_residual
from .layouts import uncopied
from .modulation import modulated_norm_of
from .norms import Normed, norm_of


def kept_for_backward(editor: Editor, normed: Normed, result: Node) -> Any:
    """The kernels save x, where the original may have saved a wider copy. So x is copied if it may change.

    Code outside the graph may change it if it can see x, as in `x += branch(x)`. It will not where the graph
    itself adds x to a branch.
    """
    x = normed.x
    if not value_of(result).requires_grad:
        return x
    memory = memory_of(x)
    is_written = any(memory in map(memory_of, node.all_input_nodes) for node in editor.barriers_after(result))
    views = [node for node in editor.graph.nodes if memory_of(node) == memory]
    is_visible = any(
        node.op == "placeholder" or "output" in [user.op for user in node.users] for node in views
    )
    is_added = any(operands(user, "add") or getattr(step_of(user), "residual", None) is x for user in x.users)
    was_widened = value_of(x).dtype != torch.float32 and any(Casts()(user) is x for user in x.users)
    is_at_risk = editor.trace.is_ours and is_visible and was_widened and not is_added
    return editor.add(result, "clone", x) if is_written or is_at_risk else x


def before_layers(editor: Editor, node: Node) -> None:
    """A norm that only one GEMM reads is never stored."""
    step = step_of(node, Projections, Mlp)
    if step is None or step.norm is not None or len(step.x.users) > 1:
        return
    if normed := norm_of(step.x) or modulated_norm_of(editor, step.x):
        editor.replace(
            outputs_of(node), step._replace(x=kept_for_backward(editor, normed, step.x), norm=normed.norm)
        )


def _dtype_to_store(node: Node) -> torch.dtype:
    """Autocast widens a norm's result, and each GEMM that reads it would round it again."""
    steps, own = [step_of(user, Projections, Mlp) for user in node.users], value_of(node).dtype
    dtypes: set[Any] = {
        step and step.norm is None and step.residual is not node and step.precision.dtype for step in steps
    }
    return dtypes.pop() if own == torch.float32 and len(dtypes) == 1 and all(dtypes) else own


def _is_worth_a_step(editor: Editor, normed: Normed) -> bool:
    """torch's own norm is one kernel already. After a step, it would still cut the block's plan in two."""
    return normed.is_written_out or (editor.trace.is_ours and maker_of(uncopied(normed.x)) is not None)


def alone(editor: Editor, node: Node) -> None:
    """One kernel for a norm, or for a norm and a sum with it."""
    for y, other in [(node, None), *operands(node, "add")]:
        normed = norm_of(y) or modulated_norm_of(editor, y)
        if normed is None or not value_of(node).is_contiguous():
            continue
        if not (
            _is_worth_a_step(editor, normed)
            if other is None
            else len(y.users) == 1 and is_residual(other, y, node)
        ):
            continue
        dtype = _dtype_to_store(node) if other is None else value_of(y).dtype
        step = Normalize(kept_for_backward(editor, normed, y), normed.norm, dtype, -1, other)
        if outputs := editor.replace(
            [node], step, [value_of(node).to(dtype) if other is None else value_of(node)]
        ):
            editor.take_over([node], outputs)
            return
