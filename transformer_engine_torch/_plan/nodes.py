"""What a plan computes. All of it is hashable data, with no tensor and no token count.

A slot is a number that stands for a tensor. The plan's inputs are the first slots, in order, and each other
slot is written by one node. Tokens lie along the leading axes of a tensor, and features along its last.
"""

from typing import NamedTuple

import torch

from .._base.formats import Cast

Slot = int


class Norm(NamedTuple):
    """`(x - mean) * rstd * (weight + weight_offset) + bias` over the last axis. An RMS norm has no mean."""

    kind: str  # "rms" or "layer".
    eps: float
    weight: Slot | None = None
    bias: Slot | None = None
    weight_offset: float = 0.0
    is_modulated: bool = False  # The weight and any bias have one shape, which `checks.shares_rows` accepts.


class Lora(NamedTuple):
    """Adds `scaling * linear(linear(dropout(x), a), b)`. Experts have stacks of both, and no dropout."""

    a: Slot
    b: Slot
    scaling: float
    dropout: float = 0.0


class Dense(NamedTuple):
    """One layer's parameters. The weight is [out, in], and may be stored or gathered in FP8."""

    weight: Slot
    bias: Slot | None = None
    lora: Lora | None = None
    is_transposed: bool = False  # The weight is [in, out] instead.


class Precision(NamedTuple):
    """How a node's GEMMs run."""

    casts: tuple[Cast, ...]  # A recipe's six.
    dtype: torch.dtype | None = None  # Of their results. None is autocast's, or else that of the operands.
    # Under delayed scaling: the margin, and whether only the most recent amax counts.
    delayed: tuple[int, bool] | None = None


class Linear(NamedTuple):
    """One layer without LoRA. "plain" takes a weight [N, K], and the other kinds a stack of them.

    "batched" takes x [B, M, K]. "grouped" takes x [M, K], whose rows `group_sizes` divide among the weights.
    """

    x: Slot
    layer: Dense
    output: Slot
    precision: Precision
    kind: str = "plain"
    group_sizes: Slot | None = None
    history: Slot | None = None  # Of delayed scaling, for a plain one.


class Projections(NamedTuple):
    """Up to three layers on `norm(x)`, as one GEMM each way. With a residual there is one output.

    The outputs lie side by side in one buffer, one for each layer. A lone layer's is cut into `widths`, if
    those are given.
    """

    x: Slot
    layers: tuple[Dense, ...]
    outputs: tuple[Slot, ...]
    precision: Precision
    norm: Norm | None = None
    residual: Slot | None = None
    widths: tuple[int, ...] | None = None
    history: Slot | None = None  # Of delayed scaling.
    saves_x: bool = False  # Backward gets x in place of its FP8 copy, since attention has saved x anyway.
    first_index: int | None = None  # Of the first layer in the caller's list, by which errors then name them.


class Mlp(NamedTuple):
    """`residual + down(activation(gate(n)) * up(n))`, where n is `norm(x)`. Unless it `is_gated`, no `up`.

    Gate and up may be one layer, with the gate's rows first.
    """

    x: Slot
    layers: tuple[Dense, ...]
    activation: str
    is_gated: bool
    down: Dense
    output: Slot
    precision: Precision
    norm: Norm | None = None
    residual: Slot | None = None
    histories: tuple[Slot, Slot] | None = None  # Of delayed scaling, for each GEMM.


class Experts(NamedTuple):
    """The sum of each token's experts, each a gated MLP, weighted by `probs`. `x` is [tokens, width]."""

    x: Slot
    index: Slot  # type: ignore[assignment]
    probs: Slot
    gate_up: Dense
    activation: str
    down: Dense
    output: Slot
    precision: Precision


class Normalize(NamedTuple):
    """`residual + norm(x).to(dtype)`, rounded once."""

    x: Slot
    norm: Norm
    dtype: torch.dtype
    output: Slot
    residual: Slot | None = None


class GatedResidual(NamedTuple):
    """`(residual + dropout(x) * scaling * gate).to(dtype)`, rounded once."""

    x: Slot
    residual: Slot
    dtype: torch.dtype
    output: Slot
    gate: Slot | None = None  # Of a shape that `checks.shares_rows` accepts.
    scaling: float = 1.0
    dropout: float = 0.0


class Heads(NamedTuple):
    """The queries or the keys of a rotary embedding. The output has the dtype of `x`."""

    x: Slot
    output: Slot
    norm: Norm | None = None  # Over each head, ahead of the rotation.


class Rotary(NamedTuple):
    """Rotates one or two `Heads` by tables [S, R], [1, S, R] or [B, S, R], which get no gradient.

    Each is [..., S, heads, channels] both in and out. With a `head_dim` it comes as [B, S, heads * head_dim],
    and leaves as [B, heads, S, head_dim], with the strides of a transposed contiguous tensor. Without tables,
    only the norms apply.
    """

    heads: tuple[Heads, ...]
    cos: Slot | None
    sin: Slot | None
    interleaved: bool = False
    head_dim: int | None = None


class Attention(NamedTuple):
    """torch's `scaled_dot_product_attention` without a mask or dropout. Keys may have fewer heads.

    Each of q, k and v is [B, heads, S, head_dim] or [B, S, heads * head_dim], and they have one dtype. The
    output is [B, S, heads * head_dim].
    """

    q: Slot
    k: Slot
    v: Slot
    output: Slot
    head_dim: int
    is_causal: bool
    scale: float | None
    sequences: tuple[Slot, Slot] | None = None  # See `varlen.Sequences`. They take the place of `is_causal`.


Node = Linear | Projections | Mlp | Experts | Normalize | GatedResidual | Rotary | Attention


class Graph(NamedTuple):
    """Nodes in the order in which they run, and the slots that the plan returns.

    An input may be returned too. A gradient that comes back to that alias is added inside the plan's own
    kernels, which saves a residual path a pass.
    """

    nodes: tuple[Node, ...]
    outputs: tuple[Slot, ...]
