"""Recognising a layer with one row for each sample, which is broadcast over another tensor's tokens."""

from torch import Tensor
from torch.fx import Node

from ..graphs import cast_source, is_same, name_of, value_of, walk

_ARITHMETIC = {"add", "add_", "sub", "mul", "mul_", "div", "addcmul", "addcmul_"}
_KEEP_ROWS = {"getitem", "chunk", "split", "unbind", "view", "reshape", "flatten", "unflatten", "unsqueeze"}
_KEEP_ROWS |= {"squeeze", "expand", "expand_as", "contiguous", "tanh", "sigmoid", "silu", "neg"}


def _repeated_axes(small: Tensor, result: Tensor) -> list[int]:
    """The result's axes along which this operand is broadcast, counted from the end."""
    return [
        axis
        for axis in range(-result.dim(), 0)
        if not is_same(result.shape[axis], 1)
        and (axis < -small.dim() or is_same(small.shape[axis], 1) or is_same(small.stride(axis), 0))
    ]


def _spreads(node: Node, user: Node) -> bool:
    """Whether the user applies this tensor to each token of another. An image's tokens are its last axes."""
    small, result = value_of(node), value_of(user)
    if name_of(user) not in _ARITHMETIC or not isinstance(small, Tensor) or result.dim() < 3:
        return False
    operands = [value for value in map(value_of, user.all_input_nodes) if isinstance(value, Tensor)]
    axes = _repeated_axes(small, result)
    has_tokens = any(not _repeated_axes(operand, result) for operand in operands)
    return has_tokens and bool(axes) and (axes[-1] < -1 or axes[-2:] == [-2, -1])


def is_broadcast(output: Node) -> bool:
    """Whether a layer's output, [samples, features] or [samples, 1, features], is broadcast over tokens."""

    def users(node: Node) -> list[Node]:
        alike = [
            user for user in node.users if name_of(user) in _KEEP_ROWS | _ARITHMETIC or cast_source(user)
        ]
        return [user for user in alike if not _spreads(node, user)]

    if not all(is_same(size, 1) for size in value_of(output).shape[1:-1]):
        return False
    return any(_spreads(node, user) for node in walk([output], users) for user in node.users)
