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

LINEAR, BATCHED_LINEAR, GROUPED_LINEAR, GATED_MLP, EXPERTS = range(5)  # te_layer_kind
SHARES_NOTHING, GIVES_INPUT, TAKES_INPUT = range(3)  # te_sharing
ACTIVATIONS = ("silu", "gelu_tanh")  # te_activation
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
    measures_again: bool
    activation: int = 0
    column_major: bool = False
    delayed: bool = False
    margin: int = 0
    most_recent: bool = False


def encode(options: Options, casts: Sequence[Cast]) -> tuple[int, ...]:
    """As csrc/bindings/options.h reads them. Each integer costs host time, so a cast is packed into one."""
    dtypes = [_DTYPES.index(each) for each in (options.dtype, *options.gradients, None)[:5]]
    formats = [
        _DTYPES.index(dtype) | kind << 4 | rows << 8 | columns << 36 for dtype, rows, columns, kind in casts
    ]
    return (options.kind, *dtypes, *[int(each) for each in options[3:]], *formats)


def _decode(codes: Sequence[int]) -> Options:
    dtypes: list[Any] = [_DTYPES[code] for code in codes[1:6]]
    return Options(codes[0], dtypes[0], dtypes[1:], bool(codes[6]), codes[7], bool(codes[8]))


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
    sharing: int = 0,
    inner: int = 0,
    top_k: int = 0,
) -> Results:
    kind, dtype, *_ = _decode(codes)
    tokens = x.shape[1] if kind == BATCHED_LINEAR else math.prod(x.shape[:-1])
    steps = block_count(tokens, extension.token_step(kind))
    sizes_at = functools.partial(extension.saved_bytes, codes, sharing)
    counts = matrices, steps, x.shape[-1], inner, top_k
    present = [size >= 0 for size in sizes_at(*[0] * len(counts))]
    sizes = zip(_extended(sizes_at, *counts), present, strict=True)
    buffers = [x.new_empty(size, dtype=torch.uint8) if is_present else None for size, is_present in sizes]
    return x.new_empty((*x.shape[:-1], features), dtype=dtype), *buffers


def _fake_gradients(dy: Tensor, codes: list[int], *shapes: Sequence[int]) -> list[Any]:
    wanted = zip(shapes, _decode(codes).gradients, strict=False)
    return [None if dtype is None else dy.new_empty(shape, dtype=dtype) for shape, dtype in wanted]


def _fake_linear_forward(x: Tensor, weight: Tensor, *others: Any) -> Results:
    sharing, codes = others[4:6]
    return _fake_forward(x, weight.shape[-2], codes, math.prod(weight.shape[:-2]), sharing)[:4]


def _fake_linear_backward(dy: Tensor, *others: Any) -> Results:
    main_grad, matrices, width, codes = others[4:8]
    options = _decode(codes)
    features = (dy.shape[-1],) if options.kind == LINEAR else (matrices, dy.shape[-1])
    dx, dw, db = _fake_gradients(dy, codes, (*dy.shape[:-1], width), (*features, width), features)
    if dw is not None and options.column_major:
        dw = dw.new_empty_strided(dw.shape, dw.mT.contiguous().mT.stride())
    return dx, dw if main_grad is None else None, db


def _fake_mlp_forward(
    x: Tensor, gate: Tensor, up: Tensor, down: Tensor, codes: list[int], *_: Any
) -> Results:
    return _fake_forward(x, down.shape[0], codes, 1, inner=gate.shape[0])


def _fake_mlp_backward(dy: Tensor, gate: Tensor, up: Tensor, down: Tensor, *others: Any) -> Results:
    dx_shape = (*dy.shape[:-1], gate.shape[1])
    return tuple(_fake_gradients(dy, others[5], dx_shape, gate.shape, up.shape, down.shape))


def _fake_experts_forward(x: Tensor, probs: Tensor, gate_up: Tensor, down: Tensor, *others: Any) -> Results:
    return _fake_forward(x, x.shape[1], others[1], down.shape[0], inner=down.shape[2], top_k=probs.shape[1])


def _fake_experts_backward(
    dy: Tensor, x: Any, gate_up: Tensor, down: Tensor, top_k: int, *others: Any
) -> Results:
    return tuple(_fake_gradients(dy, others[5], dy.shape, (dy.shape[0], top_k), gate_up.shape, down.shape))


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
    "Tensor x, Tensor weight, Tensor? bias, Tensor? group_sizes, Tensor? history, Tensor? sibling_rows, "
    "int sharing",
    4,
)

# By whether it writes to a history and to a main_grad. Parts of torch fail on None for a written one.
_linear_backward = native_op("linear_backward", _fake_linear_backward)
LINEAR_BACKWARDS = {
    (records, adds): _layer_op(
        "linear_backward" + "_recording" * records + "_adding" * adds,
        _linear_backward,
        "Tensor dy, Tensor? weight, Tensor? records, Tensor? input, "
        f"Tensor{'(a!)' if records else '?'} history, Tensor{'(b!)' if adds else '?'} main_grad, "
        "SymInt matrices, SymInt width",
        3,
    )
    for records in (False, True)
    for adds in (False, True)
}

# Traced code never spends what was saved, so these are functional.
_SAVED = "Tensor? records, Tensor? input, Tensor? inner, Tensor? hidden, bool spends_saved"
_MLP, _EXPERTS = "Tensor gate, Tensor up, Tensor down", "Tensor gate_up, Tensor down"

mlp_forward, mlp_backward, experts_forward, experts_backward = (
    _layer_op(name, native_op(name, fake), parameters, results)
    for name, fake, parameters, results in (
        ("mlp_forward", _fake_mlp_forward, f"Tensor x, {_MLP}", 5),
        ("mlp_backward", _fake_mlp_backward, f"Tensor dy, {_MLP}, {_SAVED}", 4),
        ("experts_forward", _fake_experts_forward, f"Tensor x, Tensor probs, {_EXPERTS}, Tensor index", 5),
        (
            "experts_backward",
            _fake_experts_backward,
            f"Tensor dy, Tensor? x, {_EXPERTS}, SymInt top_k, {_SAVED}",
            4,
        ),
    )
)
