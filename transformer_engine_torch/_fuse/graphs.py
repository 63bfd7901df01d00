"""Reading a graph of Dynamo's: what a node calls however it is spelled, and what its result is like."""

import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional

from .._base.checks import FLOATS
from .._base.torch_internals import FakeTensor, is_pure_operator
from . import marks

_HOMES = ("torch", "torch.functional", "torch.nn.functional", "torch._C._nn", "_operator")
_SYNONYMS = {
    "multiply": "mul",
    "subtract": "sub",
    "truediv": "div",
    "true_divide": "div",
    "divide": "div",
    "negative": "neg",
    "concat": "cat",
    "concatenate": "cat",
    "swapaxes": "transpose",
    "swapdims": "transpose",
    "iadd": "add_",
    "imul": "mul_",
}
_WRITES = re.compile(
    r"i(sub|truediv|floordiv|mod|pow|and|or|xor|matmul|[lr]shift)|[sd]e[tl]item|\w+_norm_|\w*_"
)
_WRITES_BUFFERS = ("batch_norm", "instance_norm", "embedding", "embedding_bag")
_RANDOM = re.compile("dropout|rand|bernoulli|multinomial|normal|gumbel|rrelu|poisson|attention")
_ELEMENTWISE = {"add", "sub", "mul", "div", "neg", "pow", "square", "sqrt", "rsqrt", "addcmul", "exp", "erf"}
_ELEMENTWISE |= {"tanh", "sigmoid", "silu", "gelu", "relu", "softplus"}
_ATTRIBUTES = (getattr, torch.ops.aten.mT, torch.ops.aten.numpy_T)  # Newer versions call these for `x.mT`.
_CASTS = ("to", "type", "type_as", "float", "double", "bfloat16", "half")


def is_zero_linear(function: object) -> bool:
    """Whether this is what DeepSpeed's ZeRO-3 puts in the place of `F.linear`, for the whole process."""
    return getattr(function, "__module__", None) == "deepspeed.runtime.zero.linear"


def name_of(node: object) -> str:
    """The name of the torch function, tensor method or operator that a node calls, or ""."""
    if not isinstance(node, Node):
        return ""
    name: Any = ""
    if node.op == "call_method" and isinstance(value_of(node.args[0]), Tensor):
        name = node.target
    elif node.op == "call_function" and getattr(node.target, "__module__", None) in _HOMES:
        name = getattr(node.target, "__name__", "")
    elif is_zero_linear(node.target):
        name = "linear"
    return _SYNONYMS.get(name, name)


def call(node: object, name: str, *required: str, **optional: Any) -> list[Any] | None:
    """The arguments in the order of these parameters, if the node is such a call and has no others."""
    if name_of(node) != name:
        return None
    assert isinstance(node, Node)
    names = [*required, *optional]
    given = optional | dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
    return (
        [given[key] for key in names]
        if len(node.args) <= len(names) == len(given) and set(names) == set(given)
        else None
    )


def operands(node: object, name: str) -> list[tuple[Any, Any]]:
    """The operands of an `add` or a `mul`, in both orders. Empty for any other node."""
    found = call(node, name, "input", "other")
    return [] if found is None else [(found[0], found[1]), (found[1], found[0])]


def value_of(node: object) -> Any:
    """A fake tensor or a symbol in place of a node. Any other argument is its own value."""
    return node.meta.get("example_value") if isinstance(node, Node) else node


def values_of(node: object) -> Sequence[Any]:
    """`value_of` as a sequence, whether the node has one result or several."""
    value = value_of(node)
    return value if isinstance(value, (tuple, list)) else [value]


def needs_gradient(node: Node) -> bool:
    return any(getattr(value, "requires_grad", False) for value in values_of(node))


def dropout_arguments(node: object) -> list[Any] | None:
    """The input, `p`, `training` and `inplace`, if the node is a dropout."""
    return call(node, "dropout", "input", p=0.5, training=True, inplace=False)


def number_of(value: object) -> float | None:
    return value if isinstance(value, (int, float)) and not isinstance(value, bool) else None


def is_same(a: Any, b: Any) -> bool:
    """Whether two sizes, or two shapes, are equal at every call."""
    if isinstance(a, Sequence):
        return len(a) == len(b) and all(map(is_same, a, b))
    return statically_known_true(a == b)


def width_of(node: Node) -> int:
    """The size of the last axis. If that was symbolic, the graph is now guarded on it."""
    return int(value_of(node).shape[-1])


def is_last_axis(dim: Any, node: Node) -> bool:
    dims = dim if isinstance(dim, (list, tuple)) else [dim]
    return len(dims) == 1 and isinstance(dims[0], int) and dims[0] in (-1, value_of(node).dim() - 1)


def is_plain(node: object, like: Node | None = None) -> bool:
    """Whether the kernels can take this tensor, on the device of `like` if that is given."""
    x = value_of(node)
    if type(x) is not FakeTensor:
        return False
    is_near = x.device.type in ("cpu", "cuda") if like is None else x.device == value_of(like).device
    return is_near and x.dtype in FLOATS and x.layout is torch.strided and x.dim() > 0


def cast_source(node: object) -> Node | None:
    """The tensor of which this node changes at most the dtype."""
    if name_of(node) not in _CASTS:
        return None
    assert isinstance(node, Node)
    source, result = node.args[0], value_of(node)
    if (
        not isinstance(result, Tensor)
        or "memory_format" in node.kwargs
        or result.device != value_of(source).device
    ):
        return None
    return source if result.is_floating_point() and value_of(source).is_floating_point() else None  # type: ignore[return-value]


class Casts:
    """Looks through casts, and remembers their dtypes."""

    def __init__(self) -> None:
        self.dtypes: set[torch.dtype] = set()

    def __call__(self, node: Any) -> Any:
        while (source := cast_source(node)) is not None:
            self.dtypes.add(value_of(node).dtype)
            node = source
        return node

    def are_within(self, *nodes: Node) -> bool:
        """Whether every cast seen was to float32, to float64 or to the dtype of one of these tensors."""
        return self.dtypes <= {torch.float32, torch.float64, *(value_of(node).dtype for node in nodes)}


def piece_of(node: object) -> tuple[Node, range] | None:
    """The tensor and the channels, if the node is a slice, a chunk or a split of a last axis."""
    found = call(node, "getitem", "input", "index")
    if found is None:
        return None
    source, index = found
    if isinstance(index, int) and name_of(source) in ("chunk", "split"):
        cut = call(source, name_of(source), "input", "size", dim=0)
        if cut is None or not is_last_axis(cut[2], cut[0]):
            return None
        widths = [int(part.shape[-1]) for part in value_of(source)]
        start = sum(widths[:index])
        return cut[0], range(start, start + widths[index])
    if not isinstance(value_of(source), Tensor) or not isinstance(index, tuple) or not index:
        return None
    *leading, last = index
    is_whole = leading == [Ellipsis] or leading == [slice(None)] * (value_of(source).dim() - 1)
    if not is_whole or not isinstance(last, slice):
        return None
    bounds = [value_of(bound) for bound in (last.start, last.stop, last.step)]
    if any(isinstance(bound, Tensor) for bound in bounds):
        return None
    return source, range(width_of(source))[slice(*[None if end is None else int(end) for end in bounds])]


def memory_of(node: object) -> object:
    """A key that is equal for a tensor and its views."""
    x = value_of(node)
    return (
        StorageWeakRef(x.untyped_storage()).cdata
        if type(x) is FakeTensor and x.layout is torch.strided
        else node
    )


def is_in_place(node: Node) -> bool:
    if node.kwargs.get("inplace") or node.kwargs.get("out") is not None:
        return True
    if inspect.isfunction(node.target) and "inplace" in (names := node.target.__code__.co_varnames):
        return len(node.args) > names.index("inplace") and bool(node.args[names.index("inplace")])
    return _WRITES.fullmatch(name_of(node)) is not None


def is_barrier(node: Node) -> bool:
    """Whether it may write to a tensor or switch a mode, so that nothing can be moved past it."""
    if node.op in ("placeholder", "get_attr", "output") or node.target in (*marks.MARKS, *marks.OWN_CALLS):
        return False
    if node.target is functional.embedding:
        return node.kwargs.get("max_norm", (*node.args, None, None)[3]) is not None
    if name_of(node):
        return is_in_place(node) or name_of(node) in _WRITES_BUFFERS
    is_number = isinstance(value_of(node), (torch.SymInt, torch.SymFloat, torch.SymBool))
    return not (is_number or node.target in _ATTRIBUTES or is_pure_operator(node.target))


def is_random(node: Node) -> bool:
    return _RANDOM.search(name_of(node)) is not None


def draws(node: Node) -> bool:
    """Whether it may advance a generator. Attention does so only with dropout."""
    if name_of(node) == "scaled_dot_product_attention":
        return bool(node.kwargs.get("dropout_p", (*node.args, 0, 0)[4]) != 0)
    return is_random(node) or node.target in marks.OWN_CALLS or is_pure_operator(node.target)


def is_elementwise(node: Node) -> bool:
    """Whether it makes a new tensor whose axes lie in memory in the order of its operands' axes."""
    return name_of(node) in _ELEMENTWISE and not is_in_place(node)


def walk(starts: Iterable[Node], neighbours: Callable[[Node], Iterable[Node]]) -> Iterator[Node]:
    """Each node that can be reached, once."""
    pending = list(dict.fromkeys(starts))
    seen = set(pending)
    while pending:
        yield (node := pending.pop())
        pending += (found := [other for other in dict.fromkeys(neighbours(node)) if other not in seen])
        seen.update(found)
