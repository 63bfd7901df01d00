"""Draws any benchmark's JSON: `python -m benchmarks.chart FIGURES.json CHART.png`."""

import argparse
import json
import math
import statistics
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from .jobs.tables import beside_best_peer

# Rows that are measured against bfloat16, and their labels.
BARS = {
    "Linear step, current scaling (bfloat16)": "Linear step, current scaling",
    "Linear step, delayed scaling (bfloat16)": "Linear step, delayed scaling",
    "Linear step, row scaling (bfloat16)": "Linear step, row scaling",
    "Linear step, block scaling": "Linear step, block scaling",
    "Linear step, MXFP8": "Linear step, MXFP8 (emulated)",
    "GroupedLinear step": "GroupedLinear step",
    "MoE block step": "MoE block step (bfloat16 compiled)",
    "Llama step": "Llama 8B layers, step",
}
JOB_PANELS = {"ms": "ms a step", "gib": "peak GiB", "first_step_seconds": "seconds to the first step's end"}


def draw_layers(report: dict[str, Any]) -> Figure:
    ratios = {row["row"]: row["ratio"] for row in report["rows"]}
    bars = {label: ratios[name] for name, label in BARS.items() if name in ratios}
    if not bars:
        raise ValueError("holds no row that is measured against bfloat16")
    figure = Figure(figsize=(7.5, 3), layout="constrained")
    axes = figure.subplots()
    drawn = axes.barh(list(bars), list(bars.values()))
    axes.bar_label(drawn, fmt="%.2fx", padding=3, bbox={"color": "white", "pad": 1})
    axes.axvline(1, color="black", linewidth=1)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title(f"Eager FP8 against bfloat16, {report['gpu']}")
    return figure


def draw_jobs(report: dict[str, Any]) -> Figure:
    pairs = beside_best_peer(report["jobs"], "ours")
    if not pairs:
        raise ValueError("holds no job that ours and all its peers ran")
    figure = Figure(figsize=(9, 1.4 + 0.4 * len(pairs)), layout="constrained")
    panels = figure.subplots(1, len(JOB_PANELS), sharey=True)
    for axes, (key, title) in zip(panels, JOB_PANELS.items(), strict=True):
        for side, label in enumerate(("te.convert, eager", "the fastest peer")):
            places = [row + 0.4 * side - 0.2 for row in range(len(pairs))]
            widths = [pair[side].get(key, math.nan) for pair in pairs.values()]
            drawn = axes.barh(places, widths, 0.4, label=label)
            axes.bar_label(drawn, fmt="%.0f" if key == "ms" else "%.1f", padding=2, fontsize=8)
        axes.set(xlabel=title, xticks=[], xmargin=0.15)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].set_yticks(range(len(pairs)), list(pairs))
    panels[0].invert_yaxis()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    figure.suptitle(f"Whole training jobs, {report['gpu']}; lower is better")
    return figure


def draw_curves(report: dict[str, Any]) -> Figure:
    """The curves nearly coincide, so a second panel shows the held-out gaps, with a line for each seed."""
    figure = Figure(figsize=(8, 6), layout="constrained")
    curves, gaps = figure.subplots(2, sharex=True)
    baselines = [dict(run["held_out"]) for run in report["runs"]["bfloat16"]]
    steps = list(baselines[0])
    means = {step: statistics.mean(each[step] for each in baselines) for step in steps}
    for name, runs in report["runs"].items():
        losses = runs[0]["losses"]
        (curve,) = curves.plot(range(1, len(losses) + 1), losses, linewidth=0.7, label=name)
        for run in runs:
            above = [100 * (loss / means[step] - 1) for step, loss in run["held_out"]]
            gaps.plot(steps, above, ".-", linewidth=0.9, color=curve.get_color())
    title = f"A Llama of {report['parameters'] / 1e6:.0f}M parameters, {report['gpu'] or 'CPU'}"
    curves.set(title=title, ylabel="training loss (nats a token)")
    curves.legend(title="first seed")
    gaps.set(xlabel="step", ylabel="held-out gap to bfloat16's mean (%)")
    return figure


# By a key that only that benchmark writes.
DRAWINGS = {"rows": draw_layers, "jobs": draw_jobs, "runs": draw_curves}


def draw(report: dict[str, Any]) -> Figure:
    for key, drawing in DRAWINGS.items():
        if key in report:
            return drawing(report)
    raise ValueError("holds no layers, jobs or training runs")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figures", type=Path)
    parser.add_argument("chart", type=Path)
    arguments = parser.parse_args()
    try:
        figure = draw(json.loads(arguments.figures.read_text()))
    except ValueError as error:
        parser.error(f"{arguments.figures}: {error}")
    figure.savefig(arguments.chart, dpi=100)


if __name__ == "__main__":
    main()
