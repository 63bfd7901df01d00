"""Proving that a graph computes each token from that token alone, but for attention within sequences.

The count of tokens is a symbol, so a tensor's shape shows where its tokens lie. Every tensor that depends on
the tokens must have exactly one such axis, and come from an operation that is known to leave that axis alone.
So a sum, a slice or a GEMM along it is caught by its result's shape.
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node

from .._plan import varlen
from .._plan.nodes import Attention
from . import marks
from .editor import step_of
from .graphs import is_same, name_of, value_of, values_of


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Each of these is elementwise or moves whole axes, or else changes the size of any axis that it works along.
_SHOWN_BY_SHAPE = _names(
    "to type type_as float bfloat16 half double long int bool clone copy detach contiguous dropout uniform "
    "where masked_fill fill zero floordiv mod and or invert xor eq ne lt le gt ge isub itruediv ipow "
    "softplus logsigmoid prelu leaky_relu hardswish one_hot view_as_complex view_as_real polar "
    "real imag empty_like zeros_like ones_like full_like transpose permute t movedim unsqueeze squeeze "
    "expand expand_as unbind chunk split narrow stack cat repeat repeat_interleave sum mean var std norm "
    "amax amin max min argmax argmin any all logsumexp topk linear matmul mm bmm"
)
_RESHAPES = _names("view reshape flatten unflatten view_as reshape_as")
_FILLS = _names("zeros ones empty new_zeros new_ones new_empty")
# These keep the size of the axis that they work along, which is their second argument.
_ALONG_DIM = _names("softmax log_softmax cumsum sort argsort gather scatter scatter_add flip glu")
_NORMS = _names("layer_norm rms_norm")


@functools.cache
def _is_pointwise(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None)
    overloads = packet.overloads() if hasattr(packet, "overloads") else ()  # type: ignore[union-attr]
    return any(torch.Tag.pointwise in getattr(packet, overload).tags for overload in overloads)


def _items(value: Any) -> Any:
    return value if isinstance(value, (tuple, list)) else [value]


def _tensors(node: Node) -> list[Tensor]:
    return [value for value in values_of(node) if isinstance(value, Tensor)]


class _Proof:
    def __init__(self, count: torch.SymInt) -> None:
        self.count = count
        self.varying: set[Node] = set()  # The tensors and sizes that depend on the tokens.

    def depends(self, size: object) -> bool:
        is_symbol = isinstance(size, (torch.SymInt, torch.SymFloat, torch.SymBool))
        return is_symbol and bool(size.node.expr.free_symbols & self.count.node.expr.free_symbols)  # type: ignore[attr-defined]

    def axis(self, tensor: Tensor) -> int | None:
        """None unless exactly one axis depends on the count, and equals it."""
        axes = [axis for axis, size in enumerate(tensor.shape) if self.depends(size)]
        return axes[0] if len(axes) == 1 and is_same(tensor.shape[axes[0]], self.count) else None

    def _before(self, tensor: Tensor) -> Any:
        """A reshape keeps each token whole if it keeps the number of elements on the axes before theirs."""
        return math.prod(tensor.shape[: self.axis(tensor)])

    def _spares(self, dims: Any, tensor: Tensor) -> bool:
        return all(isinstance(dim, int) and dim % tensor.dim() != self.axis(tensor) for dim in _items(dims))

    def _is_safe_index(self, source: Any, index: Any) -> bool:
        """Slices, or a look-up in a table that does not depend on the tokens."""
        if isinstance(index, Node) and isinstance(value_of(index), Tensor):
            return source not in self.varying
        parts = index if isinstance(index, tuple) else [index]
        return not any(isinstance(value_of(part), (Tensor, list, tuple)) for part in parts)

    def _is_known(self, node: Node, name: str) -> bool:
        if (step := step_of(node)) is not None:
            is_last = any(self.axis(x) == x.dim() - 1 for x in map(value_of, self._sources(node)))
            return not is_last and not (isinstance(step, Attention) and step.sequences is None)
        if node.target in (varlen.attention, marks.in_any_layout):
            return True
        if node.target is getattr:
            return node.args[1] in ("T", "mT", "real", "imag", "data")
        first: Any = value_of(node.args[0]) if node.args else None
        if name == "embedding":
            return len(node.args) > 1 and node.args[1] not in self.varying
        if node.target is torch.constant_pad_nd:  # With a negative side too, it could shift the tokens.
            return all(isinstance(side, int) and side >= 0 for side in _items((*node.args, None)[1]))
        if name == "getitem":
            return self._is_safe_index(*node.args)
        if name in _RESHAPES:
            return node.args[0] in self.varying and is_same(self._before(first), self._before(value_of(node)))
        if name in _ALONG_DIM:
            dims = node.kwargs.get("dim", node.kwargs.get("dims", (*node.args, None)[1]))
            return node.args[0] in self.varying and self._spares(dims, first)
        if name in _NORMS:
            shape = node.kwargs.get("normalized_shape", (*node.args, ())[1])
            return isinstance(shape, (tuple, list)) and self._spares([*range(-len(shape), 0)], first)
        return name in _SHOWN_BY_SHAPE or name in _FILLS or _is_pointwise(name)

    def _sources(self, node: Node) -> list[Node]:
        return [source for source in node.all_input_nodes if source in self.varying and _tensors(source)]

    def admits(self, node: Node) -> bool:
        inputs = [source for source in node.all_input_nodes if source in self.varying]
        results, name = _tensors(node), name_of(node).removesuffix("_")
        if node.op == "output":
            return len(inputs) == len(self._sources(node))
        if not results and (name in ("size", "numel", "getitem") or not self._sources(node)):
            if any(map(self.depends, values_of(node))):
                self.varying.add(node)
            return name not in ("setitem", "delitem") or not inputs
        if not inputs and not node.meta.get("is_argument"):
            return not any(self.depends(size) for result in results for size in result.shape)
        self.varying.add(node)
        takes_count = len(inputs) > len(self._sources(node))  # As a number, it would change a token's values.
        if takes_count and name not in (*_RESHAPES, *_FILLS, "expand"):
            return False
        is_known = node.op == "placeholder" or bool(results)
        is_known = is_known and all(self.axis(result) is not None for result in results)
        return is_known and (node.op == "placeholder" or self._is_known(node, name))


def mixing_node(graph: fx.Graph, count: Any) -> Node | None:
    """The first node that may mix tokens, or let their count reach a value.

    The tokens come in by the inputs that `sequences.mark_inputs` has marked.
    """
    if not isinstance(count, torch.SymInt) or not count.node.expr.free_symbols:
        return next(iter(graph.nodes))
    proof = _Proof(count)
    return next((node for node in graph.nodes if not proof.admits(node)), None)
