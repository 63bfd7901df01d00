"""The result of `diagnose`, as records, as a table and as a plot."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from .measures import largest

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_GEMMS = ("output", "input gradient", "weight gradient")


@dataclass(frozen=True)
class LayerDiagnosis:
    """One converted layer. Errors are relative, in the 2-norm, and None for a GEMM that was not computed.

    `underflow` is the largest share of an operand's non-zero elements that became zero. `note` says why a
    layer was not measured, or not wholly.
    """

    name: str
    output_error: float | None
    input_gradient_error: float | None
    weight_gradient_error: float | None
    underflow: float
    note: str = ""


def _errors(layer: LayerDiagnosis) -> tuple[float | None, ...]:
    return layer.output_error, layer.input_gradient_error, layer.weight_gradient_error


def _figures(layer: LayerDiagnosis) -> tuple[float | None, ...]:
    return *_errors(layer), None if layer.output_error is None else layer.underflow


def badness(layer: LayerDiagnosis) -> float:
    """NaN is the worst, and a layer with no figure comes after all others."""
    worst = largest(error for error in _errors(layer) if error is not None)
    return -1.0 if worst is None else math.inf if math.isnan(worst) else worst


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.2%}" if math.isfinite(share) else str(share)


def _draw_bars(axes: Any, shares: list[float | None], offset: float, height: float, **style: Any) -> None:
    """What is not finite has no bar, and is written out."""
    places = [row + offset for row in range(len(shares))]
    widths = [100 * share if share is not None and math.isfinite(share) else 0 for share in shares]
    axes.barh(places, widths, height, **style)
    for place, share in zip(places, shares, strict=True):
        if share is not None and not math.isfinite(share):
            axes.text(0, place, f" {share}", va="center", color="red", fontsize="x-small")


class _DiagnosisTable(list[LayerDiagnosis]):
    """A list that prints as a table and can be plotted, as can its slices."""

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return _DiagnosisTable(found) if isinstance(index, slice) else found

    def __repr__(self) -> str:
        rows: list[tuple[str, ...]] = [("layer", *_GEMMS, "underflow", "")]
        rows += [(layer.name or "(root)", *map(_percent, _figures(layer)), layer.note) for layer in self]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        cells = [
            [name.ljust(widths[0]), *map(str.rjust, figures, widths[1:]), note]
            for name, *figures, note in rows
        ]
        return "\n".join("  ".join(line).rstrip() for line in cells)

    def plot(self) -> "Figure":
        """A row of bars for each layer. The figure is not pyplot's: save it, or let a notebook show it."""
        try:
            from matplotlib.figure import Figure
        except ImportError as error:
            raise ImportError("plotting a diagnosis needs matplotlib: pip install matplotlib") from error
        figure = Figure(figsize=(10, min(1.3 + 0.25 * len(self), 300)), layout="constrained")
        errors, lost = figure.subplots(1, 2, sharey=True, gridspec_kw={"width_ratios": [3, 1]})
        for index, gemm in enumerate(_GEMMS):
            _draw_bars(
                errors, [_errors(layer)[index] for layer in self], 0.27 * (index - 1), 0.27, label=gemm
            )
        _draw_bars(lost, [_figures(layer)[-1] for layer in self], 0, 0.6, color="gray")
        names = [(layer.name or "(root)") + (layer.note and f" ({layer.note})") for layer in self]
        errors.set_yticks(range(len(self)), names, fontsize="small")
        errors.set(xlabel="relative error (%)", xlim=(0, None), ylim=(max(len(self), 1) - 0.5, -0.5))
        lost.set(xlabel="underflow (%)", xlim=(0, None))
        errors.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncol=3, frameon=False)
        return figure
