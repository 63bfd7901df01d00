"""Running the backward of every observed GEMM, and handing no gradient to a parameter or a trainer."""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from .._base.checks import shape_text
from .observer import Run


def check_loss(loss: object, needs_gradient: bool) -> None:
    if not isinstance(loss, Tensor):
        raise TypeError(f"step returned a {type(loss).__name__}; it must return the loss, a tensor")
    if loss.numel() != 1:
        raise ValueError(f"step returned a tensor of shape {shape_text(loss.shape)}; it must return a scalar")
    if needs_gradient and not loss.requires_grad:
        raise ValueError("step returned a detached loss; it must return one that can be differentiated")


def _nodes_behind(loss: Tensor) -> set[Any]:
    pending = [get_gradient_edge(loss).node]
    seen = set(pending)
    while pending:
        fresh = {node for node, _ in pending.pop().next_functions if node is not None} - seen
        seen |= fresh
        pending += fresh
    return seen


def mute_accumulation_hooks(stack: contextlib.ExitStack, parameter: Tensor) -> None:
    """Post-accumulate-grad hooks run even without a gradient, and may step an optimizer."""
    with parameter.register_post_accumulate_grad_hook(lambda _: None) as handle:
        hooks = handle.hooks_dict_ref()
    stack.callback(hooks.update, dict(hooks))
    hooks.clear()


def _backward_discarding(model: nn.Module, loss: Tensor, nodes: set[Any]) -> None:
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    leaves = {node for node in nodes if hasattr(node, "variable")}
    leaves.update(get_gradient_edge(weight).node for weight in trained)
    with contextlib.ExitStack() as stack:
        for node in leaves:
            stack.enter_context(node.register_prehook(lambda gradients: (None,) * len(gradients)))
        for parameter in trained:
            mute_accumulation_hooks(stack, parameter)
        loss.backward()


def differentiate(model: nn.Module, loss: Tensor, run: Run) -> None:
    """Reentrant checkpointing allows only a whole backward, and hides its layers until then."""
    check_loss(loss, run.is_anchored)
    if not loss.requires_grad:
        return
    run.is_recomputing = True
    nodes = _nodes_behind(loss)
    if run.ran_without_grad or any("Checkpoint" in node.name() for node in nodes):
        _backward_discarding(model, loss, nodes)
    else:
        torch.autograd.grad(loss, run.anchor, allow_unused=True)
