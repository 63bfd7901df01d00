"""What rewritten code calls.

An operation first gets `live`: the variables that are read after it, which may be deferred. It returns
DECLINED to have all of those and its operands computed, and the original expression run.
"""

import functools
import operator
from typing import Any

import torch
from torch import Tensor, nn

from ..._base.torch_internals import forward_hooks, is_hooked
from ..._layers.linear import DenseLayer
from ..._ops.layers import MAX_PARTS
from ..proofs.activations import Activation
from ..proofs.meanings import function_activation, function_rotary, module_meaning
from ..proofs.norms import NormForm
from .callees import DROPOUT, Dense, block_obstacle, dense_now, passes_input
from .deferred import Deferred, Normed, Several, computed, is_plain, settle
from .heads import Rearranged, rotated
from .placeholder import Placeholder
from .products import Activated, Cut, Gated, Group, Product

DECLINED = object()
imul = operator.imul

Live = tuple[Any, ...]

_DEEPEST = 16  # Bounds the recursion in computing a value.
_ADD, _MUL, _SPLIT, _CHUNK = torch.add, torch.mul, torch.split, torch.chunk


def shaped(x: Any) -> Any:
    """A tensor with the shape and the device of x."""
    while type(x) is Normed and x.value is None:
        x = x.source
    return computed(x) if isinstance(x, Deferred) else x


def _is_waiting(x: object, *kinds: type) -> bool:
    return isinstance(x, kinds) and x.value is None and x.depth < _DEEPEST  # type: ignore[attr-defined]


def _may_be_aliased(live: Live) -> bool:
    """Whether a change in place could show through another variable."""
    return any([isinstance(each, Deferred) and type(each) is not Normed for each in live])  # noqa: C419


def project(live: Live, dense: Dense, x: Any) -> Any:
    if isinstance(x, Deferred) and (x.value is not None or type(x) not in (Normed, Activated, Gated)):
        x = settle(x, *live)[0] if x.value is None else x.value
    if not (isinstance(x, (Deferred, Placeholder)) or is_plain(x)):
        return DECLINED
    for each in live:
        if isinstance(each, Deferred) and each.group is not None and each.group.takes(x, dense):
            each.group.layers.append(dense)
            return Product(each.group, len(each.group.layers) - 1)
    return Product(Group(x, dense), 0)


def normalize(module: Any, form: NormForm, x: Any) -> Any:
    if isinstance(x, Deferred):
        return Normed(x, module, form) if type(x) is not Several and x.depth < _DEEPEST else DECLINED
    return Normed(x, module, form) if type(x) is Placeholder or is_plain(x) else DECLINED


def activate(live: Live, activation: Activation, function: Any, x: Any) -> Any:
    """The second layer of an MLP does not begin another."""
    if not _is_waiting(x, Product, Cut) or isinstance(x.group.source, (Activated, Gated)):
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
    items = result.items if type(result) is Several else (result,)
    if type(x) is Normed and x.passage is not None and isinstance(items[0], Deferred):
        items[0].passage = x.passage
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
        and _is_waiting(args[0], Product, Cut)
        and (found := function_activation(function, kwargs))
    ):
        return activate(live, found, functools.partial(function, **kwargs), args[0])
    return DECLINED


def call(live: Live, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(callee, nn.Module):
        return call_function(live, callee, args, kwargs)
    is_simple = len(args) == 1 and not kwargs
    if isinstance(callee, DenseLayer):
        dense = dense_now(callee) if is_simple else None
        return DECLINED if dense is None else project(live, dense, args[0])
    block = getattr(type(callee), "_te_block", None)
    if block is not None:
        return DECLINED if block_obstacle(callee, block) else _call_block(live, callee, block, args, kwargs)
    if not is_simple or is_hooked(callee):
        return DECLINED
    meaning = module_meaning(callee)
    if meaning is None:
        return args[0] if passes_input(callee) else DECLINED
    if isinstance(meaning, Activation):
        return activate(live, meaning, callee.forward, args[0])
    return normalize(callee, meaning, args[0])


def add(live: Live, a: Any, b: Any, /) -> Any:
    for x, other in ((b, a), (a, b)):
        if isinstance(x, (Product, Normed)) and x.value is None:
            residual = settle(other, *live)[0]
            total = x.added_to(residual) if x.value is None and residual is not None else None
            return DECLINED if total is None else total
    return DECLINED


def multiply(live: Live, a: Any, b: Any, /) -> Any:
    for x, other in ((a, b), (b, a)):
        if _is_waiting(x, Activated) and _is_waiting(other, Product, Cut) and x.group is other.group:
            return Gated(x, other)
        if isinstance(other, (int, float)) and _is_waiting(x, Product, Rearranged):
            return Rearranged(x, "mul", (other,))
    return DECLINED


def multiply_in_place(live: Live, a: Any, b: Any, /) -> Any:
    return (
        DECLINED
        if _may_be_aliased(live) or not _is_waiting(b, Product, Cut, Activated)
        else multiply(live, a, b)
    )


def rearrange(live: Live, x: Any, method: str, /, *args: Any) -> Any:
    if not isinstance(x, (Product, Cut, Normed, Rearranged)) or x.value is not None or x.depth >= _DEEPEST:
        return DECLINED
    for each in args:
        if isinstance(each, (torch.dtype, Tensor)):
            return DECLINED
    return Rearranged(x, method, args)


def _lone_width(x: Any) -> int | None:
    is_lone = _is_waiting(x, Product) and len(x.group.layers) == 1 and x.group.outputs is None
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
        or not all([isinstance(each, int) and each > 0 for each in sizes])
        or sum(sizes) != width
    ):  # noqa: C419
        return DECLINED
    return Several(tuple([Cut(x, (sum(sizes[:i]), sum(sizes[: i + 1]))) for i in range(len(sizes))]))


def item(live: Live, x: Any, index: Any, /) -> Any:
    if _is_waiting(x, Several) and isinstance(index, int):
        return x.items[index]
    width = _lone_width(x)
    if width is None or not (isinstance(index, tuple) and len(index) == 2 and index[0] is Ellipsis):
        return DECLINED
    if not isinstance(index[1], slice) or index[1].step is not None:
        return DECLINED
    begin = 0 if index[1].start is None else index[1].start
    end = width if index[1].stop is None else index[1].stop
    fits = isinstance(begin, int) and isinstance(end, int) and 0 <= begin < end <= width
    return Cut(x, (begin, end)) if fits else DECLINED


def pack(live: Live, /, *items: Any) -> Any:
    for each in items:
        if isinstance(each, Deferred):
            return Several(items)
    return items


def unpack(live: Live, x: Any, /) -> Any:
    if type(x) is Several:
        return x.items if x.value is None else x.value
    return x if type(x) is tuple else DECLINED
