"""Whole layers, one call each way; csrc/core/layers/layers.h is their contract.

Forward returns the output and then the buffers to save, and backward the gradients; what is not needed is
None. The core allocates all of these as it goes, so each operator has a fake kernel that tells their shapes.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base import settings
from .._base.extension import extension
from .._base.formats import Cast, block_count
from .registry import native_op, traceable

LINEAR, BATCHED_LINEAR, GROUPED_LINEAR, EXPERTS, PROJECTIONS, MLP, GATED_MLP = range(7)  # te_layer_kind
ACTIVATIONS = ("silu", "gelu_tanh", "gelu", "quick_gelu", "relu", "relu2")  # te_activation
MAX_PARTS = 3
X, GAIN, SHIFT, DOWN, DOWN_BIAS, BIASES, WEIGHTS = range(7)  # A sublayer's operands.
ADAPTERS_A, ADAPTERS_B, MAX_OPERANDS = range(WEIGHTS + MAX_PARTS, WEIGHTS + MAX_PARTS + 3)
SLOTS = MAX_PARTS + 1  # Of a sublayer's weights. The last is the down projection's.
RANK_STEP = 8
_DTYPES = (
    None,
    torch.float32,
    torch.bfloat16,
    torch.float16,
    torch.float8_e4m3fn,
    torch.float8_e5m2,
)  # te_dtype

Results = tuple[Any, ...]


class Options(NamedTuple):
    """See te_layer. No size is among them."""

    kind: int
    dtype: torch.dtype
    gradients: Sequence[torch.dtype | None]  # Of each operand, if it is wanted.
    sum_dtype: torch.dtype | None = None
    measures_again: bool = False
    activation: int = 0
    norm: int = 0
    column_major: bool = False
    down_column_major: bool = False
    keeps_x: bool = False
    delayed: bool = False
    margin: int = 0
    most_recent: bool = False
    precast: int = 0  # A bit for each product.
    ranks: int = 0  # From `packed_ranks`.


def packed_ranks(ranks: Sequence[int]) -> int:
    return ranks[0] + ranks[1] * 2**31


def encode(options: Options, casts: Sequence[Cast]) -> tuple[int, ...]:
    """As csrc/bindings/options.h reads them. Each integer costs host time, so some are packed."""
    gradients = sum([_DTYPES.index(each) << 4 * i for i, each in enumerate(options.gradients)])
    formats = [
        _DTYPES.index(dtype or options.dtype) | kind << 4 | rows << 8 | columns << 36
        for dtype, rows, columns, kind in casts
    ]
    dtypes = _DTYPES.index(options.dtype), gradients, _DTYPES.index(options.sum_dtype)
    return (options.kind, *dtypes, *[int(each) for each in options[4:]], *formats)


def decode(codes: Sequence[int]) -> Options:
    gradients = [_DTYPES[codes[2] >> 4 * i & 15] for i in range(MAX_OPERANDS)]
    fields: list[Any] = [codes[0], _DTYPES[codes[1]], gradients, _DTYPES[codes[3]], *codes[4:]]
    return Options(*fields[: len(Options._fields)])


def weight_runs(dtypes: Sequence[torch.dtype | None]) -> list[tuple[int, int]]:
    """Where each run of a sublayer's weights that get one joint gradient begins and ends."""
    ends = [i for i in range(1, len(dtypes)) if dtypes[i] != dtypes[i - 1]] + [len(dtypes)]
    return [(begin, end) for begin, end in zip([0, *ends], ends, strict=False) if dtypes[begin] is not None]


def _extended(sizes_at: Callable[..., list[int]], *counts: Any) -> list[Any]:
    """Sizes that are affine in each count follow, for a symbolic one, from their values at 0 and 1."""
    for index, count in enumerate(counts):
        if isinstance(count, torch.SymInt):
            at = [_extended(sizes_at, *counts[:index], value, *counts[index + 1 :]) for value in (0, 1)]
            return [low + count * (high - low) for low, high in zip(*at, strict=True)]
    return sizes_at(*counts)


def _fake_forward(
    x: Tensor,
    features: int,
    codes: list[int],
    matrices: int,
    inner: int = 0,
    top_k: int = 0,
) -> Results:
    kind, dtype, _, sum_dtype, *_ = decode(codes)
    tokens = x.shape[1] if kind == BATCHED_LINEAR else math.prod(x.shape[:-1])
    steps = block_count(tokens, extension.token_step(kind))
    sizes_at = functools.partial(extension.saved_bytes, codes)
    counts = matrices, steps, x.shape[-1], inner, top_k
    present = [size >= 0 for size in sizes_at(*[0] * len(counts))]
    sizes = zip(_extended(sizes_at, *counts), present, strict=True)
    buffers = [x.new_empty(size, dtype=torch.uint8) if is_present else None for size, is_present in sizes]
    return x.new_empty((*x.shape[:-1], features), dtype=sum_dtype or dtype), *buffers


def _fake_gradients(dy: Tensor, codes: list[int], *shapes: Sequence[int]) -> list[Any]:
    wanted = zip(shapes, decode(codes).gradients, strict=False)
    return [None if dtype is None else dy.new_empty(shape, dtype=dtype) for shape, dtype in wanted]


def _laid_out(dw: Tensor | None, column_major: bool) -> Tensor | None:
    if dw is None or not column_major:
        return dw
    return dw.new_empty_strided(dw.shape, dw.mT.contiguous().mT.stride())


def _fake_linear_forward(x: Tensor, weight: Tensor, *others: Any) -> Results:
    return _fake_forward(x, weight.shape[-2], others[-3], math.prod(weight.shape[:-2]))[:3]


def _fake_linear_backward(dy: Tensor, *others: Any) -> Results:
    main_grad, matrices, width, codes = others[-6:-2]
    options = decode(codes)
    features = (dy.shape[-1],) if options.kind == LINEAR else (matrices, dy.shape[-1])
    dx, dw, db = _fake_gradients(dy, codes, (*dy.shape[:-1], width), (*features, width), features)
    return dx, _laid_out(dw, options.column_major) if main_grad is None else None, db


def _fake_sublayer_forward(x: Tensor, gain: Any, shift: Any, down: Tensor | None, *others: Any) -> Results:
    weights, codes = others[4:7], others[-3]
    if down is not None:
        return _fake_forward(x, down.shape[0], codes, 1, inner=down.shape[1])
    return _fake_forward(x, sum([each.shape[0] for each in weights if each is not None]), codes, 1)


def _fake_adapter_gradients(dy: Tensor, extras: Sequence[Any] | None, codes: list[int]) -> list[Any]:
    """The vectors of every A's gradient and of every B's."""
    factors = [(extras or [])[kind * SLOTS :][:SLOTS] for kind in (1, 2)]
    lengths = [sum([matrix.numel() for matrix in kind if matrix is not None]) for kind in factors]
    wanted = zip(lengths, decode(codes).gradients[ADAPTERS_A:], strict=True)
    return [None if dtype is None else dy.new_empty(length, dtype=dtype) for length, dtype in wanted]


def _fake_sublayer_backward(dy: Tensor, *others: Any) -> Results:
    down, weights, codes = others[6], [each for each in others[7:10] if each is not None], others[-3]
    options, width, rows = decode(codes), weights[0].shape[1], [each.shape[0] for each in weights]
    down_shape = (0, 0) if down is None else down.shape
    shapes = (*dy.shape[:-1], width), (width,), (width,), down_shape, down_shape[:1], (sum(rows),)
    results = _fake_gradients(dy, codes, *shapes) + [None] * (MAX_OPERANDS - WEIGHTS)
    results[DOWN] = _laid_out(results[DOWN], options.down_column_major)
    for begin, end in weight_runs(options.gradients[WEIGHTS:ADAPTERS_A]):
        dw = dy.new_empty((sum(rows[begin:end]), width), dtype=options.gradients[WEIGHTS + begin])
        results[WEIGHTS + begin] = _laid_out(dw, options.column_major)
    return *results[:ADAPTERS_A], *_fake_adapter_gradients(dy, others[-5], codes)


def _fake_experts_forward(x: Tensor, probs: Tensor, gate_up: Tensor, down: Tensor, *others: Any) -> Results:
    return _fake_forward(x, x.shape[1], others[-3], down.shape[0], inner=down.shape[2], top_k=probs.shape[1])


def _fake_experts_backward(dy: Tensor, x: Any, gate_up: Tensor, down: Tensor, *others: Any) -> Results:
    probs_shape, codes = (dy.shape[0], others[0]), others[-3]
    results = _fake_gradients(dy, codes, dy.shape, probs_shape, gate_up.shape, down.shape)
    return *results, *[None] * (ADAPTERS_A - len(results)), *_fake_adapter_gradients(dy, others[-5], codes)


def _layer_op(
    name: str, native: Callable[..., Results], parameters: str, results: int
) -> Callable[..., Results]:
    """Its last argument is the encoded options. The settings are read when it runs."""
    is_forward = name.endswith("forward")

    def call(*arguments: Any) -> Results:
        fast = settings.fast_forward if is_forward else settings.fast_elsewhere
        return native(*arguments, fast, settings.engine)

    call.__name__ = name
    return traceable(f"({parameters}, int[] options) -> ({', '.join(['Tensor'] * results)})")(call)


linear_forward = _layer_op(
    "linear_forward",
    native_op("linear_forward", _fake_linear_forward),
    "Tensor x, Tensor weight, Tensor? scale, Tensor? bias, Tensor? group_sizes, Tensor? history",
    3,
)

# By whether it writes to a history and to a main_grad. Parts of torch fail on None for a written one.
_linear_backward = native_op("linear_backward", _fake_linear_backward)
LINEAR_BACKWARDS = {
    (records, adds): _layer_op(
        "linear_backward" + "_recording" * records + "_adding" * adds,
        _linear_backward,
        "Tensor dy, Tensor? weight, Tensor? scale, Tensor? records, Tensor? input, "
        f"Tensor{'(a!)' if records else '?'} history, Tensor{'(b!)' if adds else '?'} main_grad, "
        "SymInt matrices, SymInt width",
        3,
    )
    for records in (False, True)
    for adds in (False, True)
}

# Traced code never spends what was saved, so these are functional.
_SAVED = "Tensor? records, Tensor? input, Tensor? inner, Tensor? hidden, bool spends_saved"
_EXTRAS = "Tensor?[]? extras, float[] factors"
_WEIGHTS = "Tensor weight0, Tensor? weight1, Tensor? weight2"
_REST = f"float epsilon, float gain_offset, {_EXTRAS}"

experts_forward = _layer_op(
    "experts_forward",
    native_op("experts_forward", _fake_experts_forward),
    f"Tensor x, Tensor probs, Tensor gate_up, Tensor down, Tensor index, {_EXTRAS}",
    5,
)
experts_backward = _layer_op(
    "experts_backward",
    native_op("experts_backward", _fake_experts_backward),
    f"Tensor dy, Tensor? x, Tensor gate_up, Tensor down, SymInt top_k, {_SAVED}, {_EXTRAS}",
    MAX_OPERANDS,
)
sublayer_forward = _layer_op(
    "sublayer_forward",
    native_op("sublayer_forward", _fake_sublayer_forward),
    "Tensor x, Tensor? gain, Tensor? shift, Tensor? down, Tensor? down_bias, Tensor? bias0, Tensor? bias1, "
    f"Tensor? bias2, {_WEIGHTS}, Tensor? residual, Tensor? history, Tensor? down_history, {_REST}",
    5,
)

# By the number of histories that it writes to.
_sublayer_backward = native_op("sublayer_backward", _fake_sublayer_backward)
SUBLAYER_BACKWARDS = [
    _layer_op(
        "sublayer_backward" + ("", "_recording", "_recording_both")[histories],
        _sublayer_backward,
        "Tensor dy0, Tensor? dy1, Tensor? dy2, Tensor? carried, Tensor? x, Tensor? gain, Tensor? shift, "
        f"Tensor? down, {_WEIGHTS}, {_SAVED}, Tensor{'(a!)' if histories else '?'} history, "
        f"Tensor{'(b!)' if histories == 2 else '?'} down_history, {_REST}",
        MAX_OPERANDS,
    )
    for histories in range(3)
]
