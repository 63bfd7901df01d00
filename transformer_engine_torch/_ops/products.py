"""The operators that hold products, as torch's tools need to know them: by name, and by their FLOPs.

A count is that of the plain layer, whatever the core pads or computes again. Rows past the last group count.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from . import gemm, layers, loss  # noqa: F401  They define the operators.

_OPS = torch.ops._te

PRODUCT_OPS = frozenset(
    each.default for each in (_OPS.linear_forward, _OPS.sublayer_forward, _OPS.experts_forward)
)

Formula = Callable[..., int]


def _counting(*names: str) -> Callable[[Formula], None]:
    """The formula gets the operator's arguments."""

    def register(formula: Formula) -> None:
        def count(*arguments: Any, out_val: Any) -> int:
            return 2 * formula(*arguments)

        register_flop_formula([getattr(_OPS, name) for name in names], get_raw=True)(count)

    return register


def _tokens(x: Tensor) -> int:
    return math.prod(x.shape[:-1])


def _size(matrix: Tensor | None) -> int:
    return 0 if matrix is None else matrix.shape[-2] * matrix.shape[-1]


def _wanted(codes: Sequence[int]) -> list[bool]:
    return [each is not None for each in layers.decode(codes).gradients]


@_counting("gemm")
def _gemm(dtype: Any, fast: bool, bias: Any, sizes: Any, *operands: Any) -> int:
    return operands[0].numel() * operands[5].shape[-2]


@_counting("linear_forward")
def _linear_forward(x: Tensor, weight: Tensor, *others: Any) -> int:
    return _tokens(x) * _size(weight)


@_counting(*[each.__name__ for each in layers.LINEAR_BACKWARDS.values()])
def _linear_backward(dy: Tensor, *others: Any) -> int:
    width, codes = others[-2:]
    return dy.numel() * width * sum(_wanted(codes)[:2])


def _adapter_sizes(extras: Sequence[Any] | None, kind: int) -> tuple[int, int]:
    """Of the A (kind 1) or the B (kind 2): those of the first product together, and the down projection's."""
    sizes = [_size(each) for each in (extras or ())[kind * layers.SLOTS :][: layers.SLOTS]]
    return sum(sizes[: layers.MAX_PARTS]), sum(sizes[layers.MAX_PARTS :])


def _all_adapters(extras: Sequence[Any] | None) -> int:
    return sum([*_adapter_sizes(extras, 1), *_adapter_sizes(extras, 2)])


def _trains_first_adapters(extras: Sequence[Any] | None, wanted: Sequence[bool]) -> bool:
    return _adapter_sizes(extras, 1)[0] > 0 and any(wanted[layers.ADAPTERS_A :])


def _adapters_backward(
    extras: Sequence[Any] | None, wanted: Sequence[bool], for_inputs: Sequence[bool]
) -> int:
    """For each token. `for_inputs` says whether each of the two products needs its input's gradient."""
    for_a, for_b = wanted[layers.ADAPTERS_A :]
    products = zip(_adapter_sizes(extras, 1), _adapter_sizes(extras, 2), for_inputs, strict=True)
    return sum([a * (for_input + for_a) + b * (for_b + (for_input or for_a)) for a, b, for_input in products])


@_counting("sublayer_forward")
def _sublayer_forward(x: Tensor, gain: Any, shift: Any, down: Any, *others: Any) -> int:
    return _tokens(x) * (sum(map(_size, (*others[4:7], down))) + _all_adapters(others[-3]))


@_counting(*[each.__name__ for each in layers.SUBLAYER_BACKWARDS])
def _sublayer_backward(dy: Tensor, *others: Any) -> int:
    down, weights, wanted = _size(others[6]), list(map(_size, others[7:10])), _wanted(others[-1])
    extras, of_weights = others[-3], wanted[layers.WEIGHTS : layers.ADAPTERS_A]
    for_input = any(wanted[: layers.DOWN])
    for_inner = (
        for_input or wanted[layers.BIASES] or any(of_weights) or _trains_first_adapters(extras, wanted)
    )
    total = sum([size for size, is_wanted in zip(weights, of_weights, strict=True) if is_wanted])
    total += sum(weights) * for_input + down * (wanted[layers.DOWN] + for_inner)
    return _tokens(dy) * (total + _adapters_backward(extras, wanted, (for_input, for_inner)))


@_counting("experts_forward")
def _experts_forward(x: Tensor, probs: Tensor, gate_up: Tensor, down: Tensor, *others: Any) -> int:
    return probs.numel() * (_size(gate_up) + _size(down) + _all_adapters(others[-3]))


@_counting("experts_backward")
def _experts_backward(dy: Tensor, x: Any, gate_up: Tensor, down: Tensor, top_k: int, *others: Any) -> int:
    wanted, extras = _wanted(others[-1]), others[-3]
    for_x, _, for_gate_up, for_down = wanted[:4]
    for_inner = for_x or for_gate_up or _trains_first_adapters(extras, wanted)
    each_row = _size(gate_up) * (for_x + for_gate_up) + _size(down) * (for_down + for_inner)
    return _tokens(dy) * top_k * (each_row + _adapters_backward(extras, wanted, (for_x, for_inner)))


@_counting("loss_forward")
def _loss_forward(
    x: Tensor, weight: Tensor, bias: Any, target: Any, upstream: Any, wanted: Any, *others: Any
) -> int:
    """With `upstream`, backward is computing the logits a second time."""
    return _tokens(x) * _size(weight) * ((upstream is None) + sum(wanted[:2]))
