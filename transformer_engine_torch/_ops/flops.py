"""The operators that hold GEMMs, as torch's tools need to know them: by name, and by their FLOPs.

A count is that of the plain layer, whatever the core pads or computes again. Rows past the last group count.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from . import gemm, loss  # noqa: F401  They define the operators.
from .description import DOWN, WANTS_GRADIENT, DenseCode, NodeCode, Shape
from .plan import native_plan, slots_in

PRODUCT_OPS = frozenset([torch.ops._te.plan_forward.default])


def _product_op(name: str) -> Any:
    """Pickles call this as an attribute of the package. Its name and arguments never change."""
    return getattr(torch.ops._te, name).default


# torch cannot pickle an operator, and Trainer pickles its arguments with any policy that lists this one.
vars(_product_op("plan_forward"))["__reduce_ex__"] = lambda protocol: (_product_op, ("plan_forward",))

Formula = Callable[..., int]
Shapes = dict[int, Shape]


def _counting(name: str) -> Callable[[Formula], Formula]:
    """The formula gets the operator's arguments, and gives its multiply-adds."""

    def register(formula: Formula) -> Formula:
        def count(*arguments: Any, out_val: Any) -> int:
            return 2 * formula(*arguments)

        register_flop_formula(getattr(torch.ops._te, name), get_raw=True)(count)
        return formula

    return register


@_counting("gemm")
def _gemm(dtype: Any, fast: bool, bias: Any, sizes: Any, *operands: Any) -> int:
    return operands[0].numel() * operands[5].shape[-2]


def _rows(node: NodeCode, shapes: Shapes) -> int:
    return math.prod(shapes[node.probs] if node.probs else shapes[node.x][:-1])


def _sizes(layer: DenseCode, shapes: Shapes) -> list[int]:
    """The elements in one matrix of the layer's weight, of its LoRA A and of its LoRA B."""
    return [
        math.prod(shapes[slot][-2:]) if slot else 0 for slot in (layer.weight, layer.lora_a, layer.lora_b)
    ]


@_counting("plan_forward")
def _plan_forward(inputs: list[Tensor], *description: Any) -> int:
    plan = native_plan(*description)
    shapes = plan.forward_shapes(inputs)
    return sum(
        _rows(node, shapes) * sum(_sizes(layer, shapes)) for node in plan.nodes for layer in node.layers
    )


def _layer_backward(layer: DenseCode, shapes: Shapes, wanted: set[int], for_input: bool) -> int:
    (weight, a, b), for_a = _sizes(layer, shapes), layer.lora_a in wanted
    of_lora = a * (for_input + for_a) + b * ((layer.lora_b in wanted) + (for_input or for_a))
    return weight * (for_input + (layer.weight in wanted)) + of_lora


@_counting("plan_backward")
def _plan_backward(tensors: list[Tensor], sizes: list[int], given: int, *description: Any) -> int:
    plan = native_plan(*description)
    shapes, reached, total = plan.backward_shapes(tensors, sizes), set(slots_in(given)), 0
    wanted = {slot for slot, code in enumerate(plan.slots) if code & WANTS_GRADIENT}
    for node in reversed(plan.nodes):
        if not any(slot in reached for slot, _ in node.outputs):
            continue
        reached |= wanted & {node.x, node.k, node.probs, node.residual}
        for_input = bool(wanted & {node.x, *node.norms[0][1:]})
        for_inner = for_input or any(wanted & set(layer) for layer in node.layers[:DOWN])
        for layer, goes_on in zip(node.layers, [*[for_input] * DOWN, for_inner], strict=True):
            total += _rows(node, shapes) * _layer_backward(layer, shapes, wanted, goes_on)
    return total


@_counting("plan_backward_writing")
def _plan_backward_writing(
    tensors: list[Tensor], written: Any, sizes: list[int], given: int, *others: Any
) -> int:
    return _plan_backward(tensors, sizes, given, *others[1:])


@_counting("loss_forward")
def _loss_forward(
    x: Tensor, weight: Tensor, bias: Any, target: Any, upstream: Any, wanted: Any, *others: Any
) -> int:
    """With `upstream`, backward is computing the logits a second time."""
    return math.prod(x.shape[:-1]) * weight.numel() * ((upstream is None) + sum(wanted[:2]))
