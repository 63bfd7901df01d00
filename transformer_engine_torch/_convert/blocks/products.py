"""Deferred products, what may lie between two of them, and running them as one sublayer."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from ..._functional.norm import NO_NORM
from ..._functional.sublayer import NO_DOWN, Down, run_sublayer
from ..._layers.linear import history_of
from ..._ops.layers import GATED_MLP, MAX_PARTS, MLP
from ...recipe import DelayedScaling
from .callees import Dense
from .deferred import Deferred, Normed, Passage, computed, suits_residual, through
from .placeholder import Fusion, Placeholder

Span = tuple[int, int]


class Hidden(NamedTuple):
    """The first half of an MLP."""

    kind: int
    activation: str
    group: "Group"
    layers: list[Dense]  # The gate comes first.


class Group:
    """Layers that were called on one input. A lone layer's output may have been cut into spans."""

    outputs: Any = None  # One for each layer...
    tiles: Any = None  # ...or for each span, where nothing asks for the whole.
    is_spent = False  # Whether backward will need no more of its buffer than the outputs yet to be taken.

    def __init__(self, source: Any, dense: Dense) -> None:
        self.source, self.layers = source, [dense]
        self.spans: list[Span] = []
        self.passage: Passage | None = source.passage if isinstance(source, Deferred) else None
        if type(source) is Normed:
            self.passage = source.passage = Passage()

    def takes(self, source: Any, dense: Dense) -> bool:
        is_open = self.outputs is None and not self.spans and len(self.layers) < MAX_PARTS
        recipe = self.layers[0].recipe
        return is_open and self.source is source and (recipe is dense.recipe or recipe == dense.recipe)

    def part(self, index: int) -> Any:
        if self.outputs is None:
            self.outputs = self.run()
        return self.taken(self.outputs[index])

    def taken(self, y: Any) -> Any:
        """A view would keep the whole buffer until backward."""
        return y.contiguous() if self.is_spent and isinstance(y, Tensor) and y.requires_grad else y

    def tiling(self) -> tuple[int, ...] | None:
        """The spans' widths, if they cover the output once."""
        ends = [0, *[span[1] for span in sorted(self.spans)]]
        if [span[0] for span in sorted(self.spans)] != ends[:-1] or ends[-1] != self.layers[0].width:
            return None
        return tuple([b - a for a, b in sorted(self.spans)]) if len(self.spans) <= MAX_PARTS else None

    def _hidden(self) -> Hidden | None:
        source = self.source
        if len(self.layers) > 1 or not isinstance(source, (Activated, Gated)) or source.value is not None:
            return None
        hidden = source.hidden()
        if hidden is None or hidden.group.outputs is not None:
            return None
        own, other = self.layers[0].recipe, hidden.layers[0].recipe
        return hidden if own is other or own == other else None

    def run(self, residual: Any = None, widths: tuple[int, ...] | None = None) -> Any:
        """The outputs, or None if the residual does not suit them."""
        hidden = None if widths else self._hidden()
        first = self if hidden is None else hidden.group
        normed = first.source if type(first.source) is Normed and first.source.value is None else None
        x = computed(first.source if normed is None else normed.source)
        if type(x) is Placeholder:
            return self._rehearse(x, normed, hidden, residual, widths)
        norm = NO_NORM if normed is None else normed.for_kernel(x)
        if norm is None:
            x, norm = computed(normed), NO_NORM
        if residual is not None and not suits_residual(residual, x, self.layers[0].width):
            return None
        if norm is NO_NORM and not (hidden or widths or len(self.layers) > 1 or residual is not None):
            return (self.layers[0].layer.forward(x),)
        return self._launch(x, norm, hidden, residual, widths)

    def _launch(self, x: Tensor, norm: Any, hidden: Hidden | None, residual: Any, widths: Any) -> Any:
        own, layers = self.layers[0], self.layers if hidden is None else hidden.layers
        recipe, history, down_history = own.recipe, None, None
        if isinstance(recipe, DelayedScaling):
            history = history_of(layers[0].layer, recipe, x.device)
            down_history = hidden and history_of(own.layer, recipe, x.device)
        down = NO_DOWN if hidden is None else Down(*hidden[:2], own.weight, own.bias, down_history)
        passage = self.passage if norm is not NO_NORM and residual is None else None
        _, _, _, weights, biases = zip(*layers, strict=True)
        outputs = run_sublayer(
            recipe, x, norm, weights, biases, residual, down, history, None, widths, passage is not None
        )
        if passage is not None:
            passage.x, passage.alias = x, outputs[-1]
        return outputs

    def _rehearse(
        self, x: Placeholder, normed: Any, hidden: Hidden | None, residual: Any, widths: Any
    ) -> Any:
        layers = [each.layer for each in (*(hidden.layers if hidden else ()), *self.layers)]
        function = "multi_linear" if len(layers) > 1 else "linear"
        function = function if hidden is None else "mlp" if hidden.kind == MLP else "gated_mlp"
        features = ["norm"] * (normed is not None) + ["residual"] * (residual is not None)
        x.record(Fusion(layers, function, features, [normed, self.source if hidden else None]))
        makers = [[each.layer] for each in self.layers] if hidden is None else [layers]
        return [Placeholder(x.record, each) for each in makers * len(widths or [None])]


class Product(Deferred):
    def __init__(self, group: Group, index: int) -> None:
        self.group, self.index, self.passage = group, index, group.passage
        self.depth = group.source.depth + 1 if isinstance(group.source, Deferred) else 0

    def strided(self) -> Any:
        """For a reader that takes any strides."""
        return self.group.part(self.index) if self.value is None else self.value

    def compute(self) -> Any:
        y = self.group.part(self.index)
        return y.contiguous() if len(self.group.layers) > 1 and type(y) is not Placeholder else y

    def added_to(self, residual: Any) -> Any:
        """None if no kernel takes both."""
        group = self.group
        is_lone = group.outputs is None and len(group.layers) == 1
        outputs = group.run(through(self.passage, residual)) if is_lone else None
        return None if outputs is None else outputs[0]


class Cut(Deferred):
    """A span of the last axis of a lone product."""

    def __init__(self, source: Product, span: Span) -> None:
        super().__init__(source)
        self.span = span
        self.group.spans.append(span)

    def compute(self) -> Any:
        group = self.group
        if group.outputs is None and group.tiles is None and (widths := group.tiling()):
            group.tiles = dict(zip(sorted(group.spans), group.run(widths=widths), strict=False))
        if group.outputs is None and group.tiles is not None and self.span in group.tiles:
            return group.taken(group.tiles[self.span])
        whole = computed(self.source)
        return whole.derived() if type(whole) is Placeholder else whole[..., self.span[0] : self.span[1]]

    def strided(self) -> Any:
        return computed(self)


class Activated(Deferred):
    def __init__(self, source: Product | Cut, name: str, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__(source)
        self.name, self.function = name, function

    def hidden(self) -> Hidden | None:
        is_lone = type(self.source) is Product and len(self.group.layers) == 1
        return Hidden(MLP, self.name, self.group, self.group.layers) if is_lone else None

    def compute(self) -> Any:
        x = computed(self.source)
        return Placeholder(x.record) if type(x) is Placeholder else self.function(x)


class Gated(Deferred):
    """An activated product times another of its group."""

    def __init__(self, source: Activated, factor: Product | Cut) -> None:
        super().__init__(source)
        self.factor = factor

    def hidden(self) -> Hidden | None:
        gate, up, layers = self.source.source, self.factor, self.group.layers
        if type(gate) is Cut and type(up) is Cut:
            half = layers[0].width // 2
            fits = (gate.span, up.span) == ((0, half), (half, 2 * half)) and 2 * half == layers[0].width
        elif type(gate) is Product and type(up) is Product:
            fits = len(layers) == 2 and gate.index != up.index and layers[0].width == layers[1].width
            layers = [layers[gate.index], layers[up.index]]
        else:
            return None
        return Hidden(GATED_MLP, self.source.name, self.group, layers) if fits else None

    def compute(self) -> Any:
        x, factor = computed(self.source), computed(self.factor)
        return Placeholder(x.record) if type(x) is Placeholder else x * factor
