"""The operators that run a native plan, one each way. csrc/bindings/plan.cpp says what their lists hold.

Eager code names a plan by its handle. A handle means nothing to another process, so a traced graph, which
Inductor may store on disk, holds the plan's description instead.
"""

import functools
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base import settings
from .._base.extension import extension
from .._base.formats import block_count
from .._base.torch_internals import constant_when_compiled, count_dispatch_modes, is_fake
from .description import COLUMN_MAJOR, DTYPES, MAX_SLOTS, Shape, decode, infer_shapes, node_sizes
from .registry import native_op, traceable

Slots = tuple[int, ...]


def slots_in(mask: int) -> Slots:
    return tuple(slot for slot in range(mask.bit_length()) if mask >> slot & 1)


class PassLayout(NamedTuple):
    """The results of forward, or of a replay."""

    values: tuple[Slots, ...]
    buffer_count: int


class Layout(NamedTuple):
    """What the core has decided for a plan. See te_plan_layout."""

    inputs: Slots
    saved: Slots
    histories: Slots
    freed_buffers: tuple[int, ...]
    forward: PassLayout
    replay: PassLayout


# Where backward leaves the gradients, among its results, then the given gradients, then the parts that are
# cut from results. It is whether the operator has work, each (result, weights whose rows cut it), and each
# (slot, position). These are plain tuples, which Dynamo can hold as constants.
Routes = tuple[bool, tuple[tuple[int, Slots], ...], tuple[tuple[int, int], ...]]


class NativePlan:
    """Owns a plan in the core."""

    def __init__(self, codes: tuple[int, ...], numbers: tuple[float, ...]) -> None:
        self.handle: int = extension.plan_create(codes, numbers)
        weakref.finalize(self, extension.plan_destroy, self.handle).atexit = False
        _by_handle[self.handle] = self
        self.description, (self.slots, self.nodes) = (codes, numbers), decode(codes)
        *masks, forward, replay = extension.plan_layout(self.handle)
        passes = [PassLayout(tuple(map(slots_in, values)), count) for values, count in (forward, replay)]
        self.layout = Layout._make((*map(slots_in, masks), *passes))
        self._routes: dict[tuple[int, int], Routes] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy must not outlive the handle, or take it to another process."""
        return native_plan, self.description

    def routes(self, given: int, accumulated: int) -> Routes:
        if (routes := self._routes.get((given, accumulated))) is None:
            routes = self._routes[given, accumulated] = self._find_routes(given, accumulated)
        return routes

    def _find_routes(self, given: int, accumulated: int) -> Routes:
        runs, results, places = extension.plan_gradients(self.handle, given | accumulated)
        cuts = tuple((index, slots_in(parts)) for index, (_, _, parts) in enumerate(results) if parts)
        order = [(index, 0, 0) for index in range(len(results))] + [(-1, 0, slot) for slot in slots_in(given)]
        order += [(index, part, 0) for index, parts in cuts for part in parts]
        return runs, cuts, tuple((slot, order.index(tuple(source))) for slot, *source in places)

    def forward_shapes(self, inputs: Sequence[Tensor]) -> dict[int, Shape]:
        shapes = {slot: tuple(tensor.shape) for slot, tensor in zip(self.layout.inputs, inputs, strict=True)}
        return infer_shapes(self.nodes, shapes)

    def backward_shapes(self, tensors: Sequence[Tensor], sizes: Sequence[int]) -> dict[int, Shape]:
        layout = self.layout
        shapes = {slot: tuple(tensor.shape) for slot, tensor in zip(layout.saved, tensors, strict=False)}
        for slot in layout.inputs:
            if slot not in layout.saved + layout.histories:
                axes = int(sizes[0])
                shapes[slot], sizes = tuple(sizes[1 : 1 + axes]), sizes[1 + axes :]
        return infer_shapes(self.nodes, shapes)


_by_handle: "weakref.WeakValueDictionary[int, NativePlan]" = weakref.WeakValueDictionary()
_native_plan = functools.lru_cache(maxsize=1024)(NativePlan)


def native_plan(codes: Sequence[int], numbers: Sequence[float] = ()) -> NativePlan:
    return _native_plan(tuple(codes), tuple(numbers))


# ---- Fake kernels ----


def _extended(sizes_at: Callable[..., list[int]], *counts: Any) -> list[Any]:
    """Evaluates `sizes_at` at symbolic counts. It is affine in each, so its values at 0 and 1 suffice."""
    for index, count in enumerate(counts):
        if isinstance(count, torch.SymInt):
            at = [_extended(sizes_at, *counts[:index], value, *counts[index + 1 :]) for value in (0, 1)]
            return [low + count * (high - low) for low, high in zip(*at, strict=True)]
    return sizes_at(*counts)


def _saved_bytes(plan: NativePlan, index: int, shapes: dict[int, Shape]) -> list[Any]:
    """The size of each buffer that a node may save, or None for one that it does not."""
    matrices, tokens, *others = node_sizes(plan.nodes[index], shapes)
    step = extension.token_step(plan.nodes[index].kind)

    def sizes_at(steps: int, matrices: int, *others: int) -> list[int]:
        return extension.plan_saved_bytes(plan.handle, index, matrices, steps * step, *others)

    sizes = _extended(sizes_at, block_count(tokens, step), matrices, *others)
    return [
        None if least < 0 else size for size, least in zip(sizes, sizes_at(0, 0, 0, 0, 0, 0), strict=True)
    ]


def _fake_forward(inputs: list[Tensor], handle: int, *config: object) -> list[Tensor]:
    plan, like, results = _by_handle[handle], inputs[0], []
    shapes = plan.forward_shapes(inputs)
    heads_first = [slot for node in plan.nodes if node.head_dim for slot, _ in node.outputs]
    for slots in plan.layout.forward.values:
        shape = (*shapes[slots[0]][:-1], sum(shapes[slot][-1] for slot in slots))
        dtype = DTYPES[plan.slots[slots[0]] & 15]
        results.append(_empty(like, shape, dtype, (1, 2) if slots[0] in heads_first else None))
    parts = [_saved_bytes(plan, index, shapes) for index in range(len(plan.nodes))]
    records = [sizes[0] for sizes in parts if sizes[0] is not None]
    buffers = [sum(records)] * bool(records) + [
        size for sizes in parts for size in sizes[1:] if size is not None
    ]
    return results + [like.new_empty(size, dtype=torch.uint8) for size in buffers]


def _empty(like: Tensor, shape: Shape, dtype: torch.dtype | None, swapped: tuple[int, int] | None) -> Tensor:
    """An empty tensor that is contiguous once the `swapped` axes, if any, are transposed."""
    tensor = like.new_empty(shape, dtype=dtype)
    if swapped is None:
        return tensor
    stored = tensor.new_empty(tensor.transpose(*swapped).shape)
    return tensor.new_empty_strided(shape, stored.transpose(*swapped).stride())


def _fake_backward(
    tensors: list[Tensor], written: list[Tensor], sizes: list[int], given: int, accumulated: int, *others: Any
) -> list[Tensor]:
    plan, results = _by_handle[others[1]], []
    shapes = plan.backward_shapes(tensors, sizes)
    for like, dtype, parts in extension.plan_gradients(plan.handle, given | accumulated)[1]:
        shape = (
            (sum(shapes[part][0] for part in slots_in(parts)), *shapes[like][1:]) if parts else shapes[like]
        )
        results.append(
            _empty(tensors[-1], shape, DTYPES[dtype], (-2, -1) if plan.slots[like] & COLUMN_MAJOR else None)
        )
    return results


# ---- The operators ----

_native_forward = native_op("plan_forward", _fake_forward, takes_list=True)
_native_replay = native_op("plan_replay", takes_list=True)  # No compiler is given a plan that recomputes.
_native_backward = native_op("plan_backward", _fake_backward, takes_list=True)


def _forward(inputs: list[Tensor], codes: Sequence[int], numbers: Sequence[float]) -> list[Tensor]:
    plan = native_plan(codes, numbers)  # Keeps the handle alive.
    return _native_forward(inputs, plan.handle, settings.fast_forward, settings.engine)


def _backward(tensors: list[Tensor], sizes: list[int], given: int, *description: Any) -> list[Tensor]:
    return list(_backward_writing(tensors, [], sizes, given, 0, *description, is_padded=False))


def _backward_writing(*arguments: Any, is_padded: bool = True) -> tuple[Any, ...]:
    """torch functionalizes no operator that both writes and returns a list, so this pads a tuple."""
    plan = native_plan(*arguments[-2:])
    # The native operator takes plain sizes, which parse faster, and would pin symbolic ones.
    backward = _fake_backward if is_fake(arguments[0][-1]) else _native_backward
    results = backward(*arguments[:-2], False, plan.handle, settings.fast_elsewhere, settings.engine)
    return *results, *[None] * (MAX_SLOTS - len(results) if is_padded else 0)


_DESCRIPTION = "int[] codes, float[] numbers"
_traced_forward = traceable(f"(Tensor[] inputs, {_DESCRIPTION}) -> Tensor[]", "plan_forward")(_forward)
# Selective checkpointing chooses by operator, and should compute a plan that has no GEMM again.
_traced_pointwise = traceable(f"(Tensor[] inputs, {_DESCRIPTION}) -> Tensor[]", "plan_forward_no_gemm")(
    _forward
)
_traced_backward = traceable(
    f"(Tensor[] tensors, SymInt[] sizes, int given, {_DESCRIPTION}) -> Tensor[]", "plan_backward"
)(_backward)
_traced_writing = traceable(
    f"(Tensor[] tensors, Tensor(a!)[] written, SymInt[] sizes, int given, int accumulated, {_DESCRIPTION}) "
    f"-> ({', '.join(['Tensor'] * MAX_SLOTS)})",
    "plan_backward_writing",
)(_backward_writing)


@constant_when_compiled
def _layout_of(codes: tuple[int, ...]) -> tuple[Any, ...]:
    layout = native_plan(codes).layout
    return *layout[:4], tuple(layout.forward), tuple(layout.replay)


@constant_when_compiled
def _routes_of(codes: tuple[int, ...], given: int, accumulated: int) -> Routes:
    return native_plan(codes).routes(given, accumulated)


class Program(NamedTuple):
    """A native plan for eager and traced code alike."""

    codes: tuple[int, ...]
    numbers: tuple[float, ...]
    has_gemm: bool
    native: NativePlan | None  # None while Dynamo traces, which cannot call the extension.
    is_replay: bool = False  # Whether `forward` runs te_plan_replay.

    def layout(self) -> Layout:
        if self.native is not None:
            return self.native.layout
        inputs, saved, histories, freed_buffers, forward, replay = _layout_of(self.codes)
        return Layout(inputs, saved, histories, freed_buffers, PassLayout(*forward), PassLayout(*replay))

    def routes(self, given: int, accumulated: int) -> Routes:
        if self.native is None:
            return _routes_of(self.codes, given, accumulated)
        return self.native.routes(given, accumulated)

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        if self.native is not None and self.is_replay:
            return _native_replay(inputs, self.native.handle, settings.fast_forward, settings.engine)
        if self.native is None or count_dispatch_modes():
            return (_traced_forward if self.has_gemm else _traced_pointwise)(inputs, self.codes, self.numbers)
        return _native_forward(inputs, self.native.handle, settings.fast_forward, settings.engine)

    def backward(
        self,
        tensors: list[Tensor],
        written: Sequence[Tensor],
        sizes: list[int],
        given: int,
        accumulated: int,
        frees_saved: bool,
    ) -> list[Tensor]:
        if self.native is not None and not count_dispatch_modes():
            config = self.native.handle, settings.fast_elsewhere, settings.engine
            return _native_backward(tensors, written, sizes, given, accumulated, frees_saved, *config)
        if not written:
            return list(_traced_backward(tensors, sizes, given, self.codes, self.numbers))
        results = _traced_writing(tensors, written, sizes, given, accumulated, self.codes, self.numbers)
        return [result for result in results if result is not None]


def new_program(codes: Sequence[int], numbers: Sequence[float], has_gemm: bool) -> Program:
    """`operator.index` pins an option that a compiler has made symbolic."""
    pinned = tuple([operator.index(code) for code in codes])
    native = None if torch.compiler.is_dynamo_compiling() else native_plan(pinned, numbers)
    return Program(pinned, tuple(numbers), has_gemm, native)
