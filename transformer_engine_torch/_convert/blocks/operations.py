"""What rewritten code calls.

An operation first gets `live`: the variables that are read after it, which may be deferred. It returns
DECLINED to have all of those and its operands computed, and the original expression run.
"""

import functools
import operator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from ..._base.checks import PLAIN
from ..._base.torch_internals import forward_hooks, is_hooked
from ..._modules.linear import DenseLayer
from ..._ops.description import MAX_PARTS
from ..hub_functions import running_function
from ..lora import LORA_MODULE
from ..proofs.activations import Activation
from ..proofs.meanings import function_activation, function_rotary, module_meaning
from .adapted import as_adapted
from .callees import DROPOUT, Dense, as_dense, block_obstacle, dropout_rate
from .deferred import Deferred, Normed, Several, computed, settle
from .heads import SWAPS, Rearranged, rotated
from .placeholder import Placeholder
from .products import Activated, Cut, Gated, Group, Product

DECLINED = object()
imul = operator.imul

Live = tuple[Any, ...]

# What may have a module or a function as an attribute. A compiler cannot tell the type of just any attribute.
OWNERS, is_a = (nn.Module, ModuleType), isinstance

_ADD, _MUL, _SPLIT, _CHUNK = torch.add, torch.mul, torch.split, torch.chunk


def shaped(x: Any) -> Any:
    """A tensor with the shape and the device of x."""
    while type(x) is Normed and x.value is None:
        x = x.source
    return computed(x) if isinstance(x, Deferred) else x


def _may_be_aliased(live: Live) -> bool:
    """Whether a change in place could show through another variable."""
    return any([isinstance(each, Deferred) and type(each) is not Normed for each in live])  # noqa: C419


def project(live: Live, dense: Dense, x: Any) -> Any:
    if isinstance(x, Deferred):
        # Only what its kernel takes in stays deferred, which bounds the recursion in computing a value.
        behind = x.source if type(x) is Normed else None if isinstance(x, (Activated, Gated)) else x
        if isinstance(behind, Deferred) and behind.value is None:
            settle(behind, *live)
        x = x if x.value is None else x.value
    for each in live:
        while isinstance(each, Deferred) and type(each) is not Product and each is not x:
            each = each.source
        if type(each) is Product and each.source is x:
            group = each.group
            is_open = group.outputs is None and not group.spans and len(group.layers) < MAX_PARTS
            first = group.layers[0]
            is_like = getattr(first.weight, "origin", None) == getattr(dense.weight, "origin", None)
            if is_open and is_like and first.recipe == dense.recipe:
                group.layers.append(dense)
                return Product(x, group, len(group.layers) - 1)
    is_tensor = isinstance(x, (Deferred, Placeholder)) or type(x) in PLAIN
    return Product(x, Group(x, [dense]), 0) if is_tensor else DECLINED


def activate(live: Live, activation: Activation, function: Any, x: Any) -> Any:
    """The second layer of an MLP does not begin another."""
    if (
        not isinstance(x, (Product, Cut))
        or x.value is not None
        or isinstance(x.group.source, (Activated, Gated))
    ):
        return DECLINED
    if activation.in_place and _may_be_aliased(live):
        return DECLINED
    return Activated(x, activation.name, function)


class _ComputedOnReading(tuple[Any, ...]):
    def __getitem__(self, index: Any) -> Any:
        return computed(super().__getitem__(index if len(self) > 1 else 0))


def _call_block(live: Live, module: Any, block: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    x, input_name = args[0] if args else None, block.program.input_name
    for name, each in kwargs.items():
        if name == input_name and not args:
            x = each
        elif isinstance(each, Deferred):
            return DECLINED
    for each in args[1:]:
        if isinstance(each, Deferred):
            return DECLINED
    if live:
        settle(*live)  # The callee cannot see them.
    result = block.opened(module, *args, **kwargs)
    items = result.source if type(result) is Several else (result,)
    if type(x) is Normed and isinstance(items[0], Deferred) and items[0].passed is None:
        items[0].passed = x.passed
    for hook in forward_hooks(module):  # They only capture, and read nothing while idle.
        hook(
            module,
            _ComputedOnReading(args),
            _ComputedOnReading(items) if isinstance(result, Deferred) else result,
        )
    return result


def call_function(live: Live, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if len(args) == 2 and not kwargs and (function is _ADD or function is _MUL):
        return (add if function is _ADD else multiply)(live, *args)
    if args and (function is _SPLIT or function is _CHUNK):
        return cut(live, args[0], "split" if function is _SPLIT else "chunk", *args[1:], **kwargs)
    if args and function is DROPOUT:
        options = {**dict(zip(("p", "training"), args[1:], strict=False)), **kwargs}
        return args[0] if options.get("training") is False or options.get("p") == 0 else DECLINED
    if (
        len(args) == 4
        and isinstance(args[2], Tensor)
        and (form := function_rotary(function, kwargs, args[2].dim()))
    ):
        return rotated(form, *args) or DECLINED
    if (
        len(args) == 1
        and isinstance(args[0], (Product, Cut))
        and (found := function_activation(function, kwargs))
    ):
        return activate(live, found, functools.partial(function, **kwargs), args[0])
    return DECLINED


def call(live: Live, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(callee, nn.Module):
        return call_function(live, callee, args, kwargs)
    is_simple = len(args) == 1 and not kwargs
    if (is_dense := isinstance(callee, DenseLayer)) or type(callee).__module__ == LORA_MODULE:
        dense = as_dense(callee) if is_dense else as_adapted(callee)
        return DECLINED if isinstance(dense, str) or not is_simple else project(live, dense, args[0])
    block = getattr(type(callee), "_te_block", None)
    if block is not None:
        return DECLINED if block_obstacle(callee, block) else _call_block(live, callee, block, args, kwargs)
    if len(args) == 4 and (function := running_function(callee)) is not None:
        return call_function(live, function, args, kwargs)
    if not is_simple or is_hooked(callee):
        return DECLINED
    meaning = module_meaning(callee)
    if meaning is None:
        return args[0] if dropout_rate(callee) == 0 else DECLINED
    if isinstance(meaning, Activation):
        return activate(live, meaning, callee.forward, args[0])
    return Normed(args[0], callee, meaning)


def add(live: Live, a: Any, b: Any, /) -> Any:
    for x, other in ((b, a), (a, b)):
        if isinstance(x, (Product, Normed)) and x.value is None:
            residual = settle(other, *live)[0]
            total = x.added_to(residual) if x.value is None and residual is not None else None
            return DECLINED if total is None else total
    return DECLINED


def multiply(live: Live, a: Any, b: Any, /) -> Any:
    for x, other in ((a, b), (b, a)):
        if type(x) is Activated and isinstance(other, (Product, Cut)) and x.source.group is other.group:
            return Gated(x, other)
        if isinstance(other, (int, float)) and isinstance(x, (Product, Rearranged)):
            return Rearranged(x, "mul", (other,))
    return DECLINED


def multiply_in_place(live: Live, a: Any, b: Any, /) -> Any:
    """Only a value that nothing else can have seen."""
    is_unseen = isinstance(a, (Activated, Product)) and a.value is None and not _may_be_aliased(live)
    return multiply(live, a, b) if is_unseen and isinstance(b, Deferred) else DECLINED


def rearrange(live: Live, x: Any, method: str, /, *args: Any) -> Any:
    if not isinstance(x, (Product, Cut, Normed, Rearranged)) or x.value is not None:
        return DECLINED
    if len(args) == 1 and type(args[0]) is tuple and args[0]:
        args = args[0]  # Torch reads sizes faster as separate arguments.
    for each in args:
        if type(each) is not int and isinstance(each, (torch.dtype, Tensor)):
            return DECLINED
    return Rearranged(x, method, args, args in SWAPS.get(method, ()))


def _cut(x: Product, begin: int, end: int) -> Cut:
    x.group.spans += ((begin, end),)
    return Cut(x, x.group, (begin, end))


def _lone_width(x: Any) -> int | None:
    is_lone = type(x) is Product and len(x.group.layers) == 1 and x.group.outputs is None
    return x.group.layers[0].width if is_lone else None


def _is_last_axis(x: Product, dim: object) -> bool:
    if not isinstance(dim, int) or dim < 0:
        return isinstance(dim, int) and dim == -1
    like = shaped(x.group.source)
    return dim > 0 if type(like) is Placeholder else dim == like.dim() - 1


def cut(live: Live, x: Any, method: str, /, *args: Any, **kwargs: Any) -> Any:
    width, given = _lone_width(x), (*args, kwargs["dim"]) if list(kwargs) == ["dim"] else args
    if (
        width is None
        or len(given) != 2
        or len(given) != len(args) + len(kwargs)
        or not _is_last_axis(x, given[1])
    ):
        return DECLINED
    sizes = given[0]
    if isinstance(sizes, int) and 0 < sizes <= width and width % sizes == 0:
        sizes = [width // sizes] * sizes if method == "chunk" else [sizes] * (width // sizes)
    elif method == "chunk" or not isinstance(sizes, (list, tuple)):
        return DECLINED
    if (
        len(sizes) > MAX_PARTS
        or not all(isinstance(each, int) and each > 0 for each in sizes)
        or sum(sizes) != width
    ):
        return DECLINED
    return Several(tuple([_cut(x, sum(sizes[:i]), sum(sizes[: i + 1])) for i in range(len(sizes))]))


def item(live: Live, x: Any, index: Any, /) -> Any:
    if type(x) is Several and isinstance(index, int):
        return (x.source if x.value is None else x.value)[index]
    width = _lone_width(x)
    if width is None or not (isinstance(index, tuple) and len(index) == 2 and index[0] is Ellipsis):
        return DECLINED
    if not isinstance(index[1], slice) or index[1].step is not None:
        return DECLINED
    begin = 0 if index[1].start is None else index[1].start
    end = width if index[1].stop is None else index[1].stop
    fits = isinstance(begin, int) and isinstance(end, int) and 0 <= begin < end <= width
    return _cut(x, begin, end) if fits else DECLINED


def pack(live: Live, /, *items: Any) -> Any:
    for each in items:
        if isinstance(each, Deferred):
            return Several(items)
    return items


def unpack(live: Live, x: Any, /) -> Any:
    if type(x) is Several:
        return x.source if x.value is None else x.value
    return x if type(x) is tuple else DECLINED
