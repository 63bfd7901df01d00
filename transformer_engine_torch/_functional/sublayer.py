"""Half of a transformer block as a plan of one node: a norm, projections or an MLP, and a residual."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .._ops.description import DOWN, GATED_MLP, PROJECTIONS
from .._plan.cache import have_like_tokens, plan_for
from .._plan.nodes import Graph, Mlp, Precision, Projections
from .adapters import Adapter, flatten_layers, layers_from
from .norm import Norm, norm_in_slots
from .recipes import precision_fields


class Down(NamedTuple):
    """The second half of an MLP."""

    kind: int
    activation: str
    weight: Tensor
    bias: Tensor | None
    history: Tensor | None = None


NO_DOWN: Any = (PROJECTIONS, "silu", None, None, None)

_X, _RESIDUAL, _NORM, _HISTORY, _LAYERS = 0, 1, 2, 4, 6  # The norm and the histories take two slots each.


def _describe(setting: tuple[Any, ...], *tensors: Any) -> Graph:
    precision = Precision(*setting[0])
    kind, activation, numbers, settings, first_index, adds_x, saves_x = setting[1:]
    layers, norm = layers_from(_LAYERS, settings), norm_in_slots(numbers, _NORM, tensors)
    residual = _X if adds_x else None if tensors[_RESIDUAL] is None else _RESIDUAL
    history, output = None if tensors[_HISTORY] is None else _HISTORY, len(tensors)
    if kind == PROJECTIONS:
        outputs = tuple(range(output, output + (len(layers) if residual is None else 1)))
        node = Projections(
            _X, tuple(layers), outputs, precision, norm, residual, None, history, saves_x, first_index
        )
        return Graph((node,), outputs)
    histories = None if history is None else (history, history + 1)
    mlp = Mlp(
        _X,
        tuple(layers[:-1]),
        activation,
        kind == GATED_MLP,
        layers[-1],
        output,
        precision,
        norm,
        residual,
        histories,
    )
    return Graph((mlp,), (output,))


def run_sublayer(
    recipe: Any,
    x: Tensor,
    norm: Norm,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    residual: Tensor | None = None,
    down: Down = NO_DOWN,
    history: Tensor | None = None,
    first_index: int | None = None,
    keeps_x: bool = False,
    adapters: Sequence[Adapter | None] = (),
) -> tuple[Tensor, ...]:
    """The outputs: an MLP's, or one for each weight.

    A gated MLP's gate and up may be one weight. `DelayedScaling` needs a history for each GEMM.
    `keeps_x` saves x in place of its FP8 copy, for a caller that knows it to be saved already.
    `adapters`, if there are any, has an entry for each of three weights, and then for the down projection.
    """
    kind, activation, down_weight, down_bias, down_history = down
    if kind != PROJECTIONS:
        adapters = (*adapters[: len(weights)], adapters[DOWN]) if adapters else ()
        weights, biases = (*weights, down_weight), (*biases, down_bias)
    parameters, layers = flatten_layers(weights, biases, adapters)
    adds_x = residual is x
    options = first_index, adds_x, keeps_x
    setting = precision_fields(recipe, history), kind, activation, norm[2:], layers, *options
    tokens, others = (x, None if adds_x else residual), (norm[0], norm[1], history, down_history, *parameters)
    fits = tokens[1] is None or have_like_tokens(x, residual)
    return plan_for(_describe, setting, tokens, others, fits)(*tokens, *others)
