"""Deferred products, what may lie between two of them, and running them as one sublayer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor
from torch.compiler import is_compiling

from ..._base.checks import PLAIN
from ..._functional.norm import NO_NORM, Norm
from ..._functional.sublayer import NO_DOWN, Down, run_sublayer
from ..._modules.linear import history_of
from ..._ops.description import GATED_MLP, MAX_PARTS, MLP
from ...recipe import DelayedScaling
from .callees import Dense
from .deferred import Deferred, Normed, alias_of, computed, suits_residual
from .placeholder import Fusion, Placeholder

Span = tuple[int, int]

_MANY_ELEMENTS = 1 << 18


class Hidden(NamedTuple):
    """The first half of an MLP."""

    kind: int
    activation: str
    group: "Group"
    layers: list[Dense]  # The gate comes first.


@dataclass(eq=False)
class Group:
    """Layers that were called on one input, under one recipe. A lone layer's output may be cut into spans."""

    source: Any
    layers: list[Dense]
    spans: tuple[Span, ...] = ()
    outputs: Any = None  # One for each layer...
    tiles: Any = None  # ...or for each span, where nothing asks for the whole.
    is_spent: bool = False  # Whether backward needs no more of its buffer than the outputs yet to be taken.

    def tiling(self) -> tuple[int, ...] | None:
        """The spans' widths, if they cover the output once."""
        ends = [0, *[span[1] for span in sorted(self.spans)]]
        if [span[0] for span in sorted(self.spans)] != ends[:-1] or ends[-1] != self.layers[0].width:
            return None
        return tuple([b - a for a, b in sorted(self.spans)]) if len(self.spans) <= MAX_PARTS else None

    def run(self, residual: Any = None, widths: tuple[int, ...] | None = None) -> Any:
        """The outputs, or None if the residual does not suit them."""
        source, own, hidden = self.source, self.layers[0], None
        if (
            isinstance(source, (Activated, Gated))
            and source.value is None
            and len(self.layers) == 1
            and not widths
        ):
            hidden = source.hidden(own.recipe)
        x = source if hidden is None else hidden.group.source
        normed = x if type(x) is Normed and x.value is None else None
        x = x if normed is None else normed.source
        x = computed(x) if isinstance(x, Deferred) else x
        if type(x) is Placeholder:
            return self._rehearse(x, normed, hidden, residual, widths)
        operands = None if normed is None else normed.operands(x)
        if normed is not None and operands is None:
            x = computed(normed)
        if residual is not None and not (type(x) in PLAIN and suits_residual(residual, x, own.width)):
            return None
        is_bare = operands is None and hidden is None and widths is None and residual is None
        if (is_bare and len(self.layers) == 1 and own.adapter is None) or type(x) not in PLAIN or x.is_nested:
            return self._run_apart(widths)
        outputs = self._launch(x, NO_NORM if operands is None else operands[0], hidden, residual, widths)
        if normed is not None and operands is not None and residual is None:
            normed.passed = x, outputs[-1]
        return outputs

    def _run_apart(self, widths: tuple[int, ...] | None) -> Any:
        x = computed(self.source)
        outputs = [(each.layer if each.adapter is None else each.wrapper).forward(x) for each in self.layers]
        return outputs if widths is None else outputs[0].split(widths, -1)

    def _launch(self, x: Tensor, norm: Norm, hidden: Hidden | None, residual: Any, widths: Any) -> Any:
        own, layers = self.layers[0], self.layers if hidden is None else hidden.layers
        recipe, history, down_history = own.recipe, None, None
        if isinstance(recipe, DelayedScaling):
            history = history_of(layers[0].layer, recipe, x.device)
            down_history = None if hidden is None else history_of(own.layer, recipe, x.device)
        down = NO_DOWN if hidden is None else Down(*hidden[:2], own.weight, own.bias, down_history)
        _, _, _, weights, biases, adapters, _ = zip(*layers, strict=True)
        adapters += (*(None,) * (MAX_PARTS - len(layers)), None if hidden is None else own.adapter)
        adapters = () if adapters.count(None) == len(adapters) else adapters
        passes_x = norm.kind != NO_NORM.kind and residual is None
        # Too narrow for an MLP's, it ends an attention, which saves its own output anyway.
        keeps_x = (
            hidden is None and residual is not None and _is_worth_memory(x) and x.shape[-1] <= 2 * own.width
        )
        return run_sublayer(
            recipe,
            x,
            norm,
            weights,
            biases,
            residual,
            down,
            history,
            None,
            widths,
            passes_x,
            keeps_x,
            adapters,
        )

    def _rehearse(
        self, x: Placeholder, normed: Any, hidden: Hidden | None, residual: Any, widths: Any
    ) -> Any:
        members = (*(hidden.layers if hidden else ()), *self.layers)
        layers = [each.layer for each in members]
        function = "multi_linear" if len(layers) > 1 else "linear"
        function = function if hidden is None else "mlp" if hidden.kind == MLP else "gated_mlp"
        features = ["norm"] * (normed is not None) + ["residual"] * (residual is not None)
        features += ["LoRA"] * any(each.adapter is not None for each in members)
        x.record(Fusion(layers, function, features, [normed, self.source if hidden else None]))
        makers = [[each.layer] for each in self.layers] if hidden is None else [layers]
        return [Placeholder(x.record, each) for each in makers * len(widths or [None])]


def _is_worth_memory(x: Any) -> bool:
    """Whether backward will hold x, and its bytes are worth a launch. Compiled code always says so."""
    return isinstance(x, Tensor) and x.requires_grad and (is_compiling() or x.numel() >= _MANY_ELEMENTS)


def _released(y: Any) -> Any:
    """A view would keep the whole of a spent buffer until backward."""
    return y.contiguous() if _is_worth_memory(y) else y


@dataclass(eq=False)
class Product(Deferred):
    source: Any
    group: Group
    index: int

    def compute(self, may_be_strided: bool = False) -> Any:
        group = self.group
        if group.outputs is None:
            group.outputs = group.run()
        y = group.outputs[self.index]
        if len(group.layers) == 1 or type(y) is Placeholder:
            return y
        return y.contiguous() if not may_be_strided else _released(y) if group.is_spent else y

    def added_to(self, residual: Any) -> Any:
        """None if no kernel takes both."""
        is_lone = self.group.outputs is None and len(self.group.layers) == 1
        outputs = self.group.run(alias_of(residual, self)) if is_lone else None
        return None if outputs is None else outputs[0]


@dataclass(eq=False)
class Cut(Deferred):
    """One of the spans of its group."""

    source: Product
    group: Group
    span: Span

    def compute(self, may_be_strided: bool = True) -> Any:
        group = self.group
        if group.outputs is None and group.tiles is None and (widths := group.tiling()):
            group.tiles = dict(zip(sorted(group.spans), group.run(widths=widths), strict=False))
        if group.outputs is None and group.tiles is not None and self.span in group.tiles:
            return _released(group.tiles[self.span]) if group.is_spent else group.tiles[self.span]
        whole = computed(self.source)
        return whole.derived() if type(whole) is Placeholder else whole[..., self.span[0] : self.span[1]]


@dataclass(eq=False)
class Activated(Deferred):
    source: Product | Cut
    name: str
    function: Callable[[Tensor], Tensor]

    def hidden(self, recipe: object) -> Hidden | None:
        """None unless a layer with this recipe completes an MLP."""
        group = self.source.group
        fits = type(self.source) is Product and len(group.layers) == 1 and group.outputs is None
        return (
            Hidden(MLP, self.name, group, group.layers) if fits and group.layers[0].recipe == recipe else None
        )

    def compute(self) -> Any:
        x = computed(self.source)
        return Placeholder(x.record) if type(x) is Placeholder else self.function(x)


@dataclass(eq=False)
class Gated(Deferred):
    """An activated product times another of its group."""

    source: Activated
    factor: Product | Cut

    def hidden(self, recipe: object) -> Hidden | None:
        gate, up, group = self.source.source, self.factor, self.factor.group
        layers = group.layers
        if type(gate) is Cut and type(up) is Cut:
            half = layers[0].width // 2
            fits = (gate.span, up.span) == ((0, half), (half, 2 * half)) and 2 * half == layers[0].width
        elif type(gate) is Product and type(up) is Product:
            fits = len(layers) == 2 and gate.index != up.index and layers[0].width == layers[1].width
            layers = [layers[gate.index], layers[up.index]]
        else:
            return None
        fits = fits and group.outputs is None and group.tiles is None and layers[0].recipe == recipe
        return Hidden(GATED_MLP, self.source.name, group, layers) if fits else None

    def compute(self) -> Any:
        x, factor = computed(self.source), computed(self.factor)
        return Placeholder(x.record) if type(x) is Placeholder else x * factor
