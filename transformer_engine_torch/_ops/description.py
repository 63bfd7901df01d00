"""A native plan as numbers, which is how it reaches the core and how a traced graph holds it.

te.h is its contract, and csrc/bindings/description.h reads it. No token count is in it, and no size of a
weight. Slots count from 1, and 0 is absent.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from .._base.checks import FLOATS, FP8
from .._base.formats import Cast

# te_node_kind
LINEAR, BATCHED_LINEAR, GROUPED_LINEAR, EXPERTS, PROJECTIONS, MLP, GATED_MLP = range(7)
NORMALIZE, ROTARY, GATED_RESIDUAL = range(7, 10)
ACTIVATIONS = ("silu", "gelu_tanh", "gelu", "quick_gelu", "relu", "relu2")  # te_activation
NORM_KINDS = (None, "rms", "layer")  # te_norm_kind
DTYPES = (None, *FLOATS, *FP8)  # te_dtype
MAX_SLOTS, MAX_NODES, MAX_PARTS, RANK_STEP = 63, 16, 3, 8
DOWN = MAX_PARTS  # The down projection's place among a node's layers.
# A slot's code is the sum of these flags and the index of its dtype.
WANTS_GRADIENT, IS_OUTPUT, COLUMN_MAJOR, IS_REPLAYED = 16, 32, 64, 128
RECOMPUTE_NONE, RECOMPUTE_CAST, RECOMPUTE_GEMMS, RECOMPUTE_LORA = range(4)  # te_recompute

Shape = tuple[Any, ...]  # Sizes may be symbolic.


class DenseCode(NamedTuple):
    weight: int = 0
    scale: int = 0
    bias: int = 0
    lora_a: int = 0
    lora_b: int = 0
    lora_mask: int = 0


class NodeCode(NamedTuple):
    """A te_node, less its floats. Those are the LoRA factors, each norm's eps and offset, and `factor`."""

    kind: int
    x: int
    k: int
    probs: int
    residual: int
    indices: int
    cos: int
    sin: int
    margin: int
    most_recent: int
    dtype: int
    activation: int
    measures_again: int
    recompute: int
    interleaved: int
    head_dim: int
    gate: int
    mask: int
    outputs: Sequence[Sequence[int]]  # Three of (slot, width).
    gemms: Sequence[Sequence[int]]  # Two of (history, rank, precast).
    layers: Sequence[DenseCode]  # Four.
    norms: Sequence[Sequence[int]]  # Two of (kind, weight, bias).
    casts: Sequence[int]


_SCALARS = NodeCode._fields.index("outputs")


def cast_codes(casts: Sequence[Cast], high_precision: torch.dtype) -> list[int]:
    return [
        DTYPES.index(dtype or high_precision) | kind << 4 | rows << 8 | columns << 36
        for dtype, rows, columns, kind in casts
    ]


def encode(slots: Sequence[int], nodes: Sequence[NodeCode]) -> list[int]:
    codes: list[Any] = [len(slots), *slots]
    for node in nodes:
        codes.extend(node[:_SCALARS])
        for group in (*node.outputs, *node.gemms, *node.layers, *node.norms, node.casts):
            codes.extend(group)
    return codes


def decode(codes: Sequence[int]) -> tuple[Sequence[int], list[NodeCode]]:
    """The slots' codes, and the nodes."""
    rest: Iterator[int] = iter(codes[1 + codes[0] :])

    def groups(count: int, length: int) -> list[Any]:
        return [tuple(itertools.islice(rest, length)) for _ in range(count)]

    nodes = []
    while scalars := groups(1, _SCALARS)[0]:
        outputs, gemms, layers = groups(3, 2), groups(2, 3), [DenseCode(*layer) for layer in groups(4, 6)]
        nodes.append(NodeCode._make((*scalars, outputs, gemms, layers, groups(2, 3), groups(1, 6)[0])))
    return codes[1 : 1 + codes[0]], nodes


def _output_shapes(node: NodeCode, shapes: dict[int, Shape]) -> list[Shape]:
    if node.kind == ROTARY:
        heads, dim = [shapes[slot] for slot in (node.x, node.k) if slot], node.head_dim
        return [(shape[0], shape[2] // dim, shape[1], dim) if dim else shape for shape in heads]
    if node.kind in (NORMALIZE, GATED_RESIDUAL):
        return [shapes[node.x]]
    widths = [shapes[layer.weight][-2] for layer in node.layers if layer.weight]
    if node.layers[DOWN].weight:
        widths = widths[-1:]
    elif not node.outputs[1][0]:
        widths = [sum(widths)]
    elif len(widths) == 1:
        widths = [width for _, width in node.outputs]
    return [(*shapes[node.x][:-1], width) for width in widths]


def infer_shapes(nodes: Sequence[NodeCode], inputs: dict[int, Shape]) -> dict[int, Shape]:
    """The shape of every slot, from those of the inputs."""
    shapes = dict(inputs)
    for node in nodes:
        outputs = [slot for slot, _ in node.outputs if slot]
        shapes.update(zip(outputs, _output_shapes(node, shapes), strict=False))
    return shapes


def node_sizes(node: NodeCode, shapes: dict[int, Shape]) -> Shape:
    """The node's te_node_sizes."""
    x, weight, down = shapes[node.x], node.layers[0].weight, node.layers[DOWN].weight
    return (
        math.prod(shapes[weight][:-2]) if weight else 1,
        x[1] if node.kind == BATCHED_LINEAR else math.prod(x[:-1]),
        x[-1],
        shapes[down][-1] if down else 0,
        shapes[node.probs][-1] if node.probs else 0,
        shapes[down][-2] if down else sum(shapes[layer.weight][-2] for layer in node.layers if layer.weight),
    )
