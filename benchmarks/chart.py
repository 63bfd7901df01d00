"""Draws the JSON of the layers or the jobs: `python -m benchmarks.chart FIGURES.json CHART.png`."""

import argparse
import json
import math
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from .jobs.tables import best_peers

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
JOB_PANELS = {"ms": "ms a step", "gib": "peak GiB"}
JOB_BARS = {"plain bfloat16": "lightgray", "the fastest compiled baseline": "gray", "te.convert": "tab:blue"}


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
    peers = best_peers(report["jobs"], "ours")
    if not peers:
        raise ValueError("holds no job that ours and all its peers ran")
    runs = [
        [report["jobs"][job].get(name, {}) for name in ("bfloat16", peer, "ours")]
        for job, peer in peers.items()
    ]
    figure = Figure(figsize=(8, 1.2 + 0.5 * len(peers)), layout="constrained")
    panels = figure.subplots(1, len(JOB_PANELS), sharey=True, width_ratios=(2, 1))
    for axes, (key, title) in zip(panels, JOB_PANELS.items(), strict=True):
        for index, (label, color) in enumerate(JOB_BARS.items()):
            places = [row + 0.28 * (index - 1) for row in range(len(runs))]
            widths = [row[index].get(key, math.nan) for row in runs]
            drawn = axes.barh(places, widths, 0.28, label=label, color=color)
            axes.bar_label(drawn, fmt="%.0f", padding=2, fontsize=8)
        axes.set(xlabel=title, xticks=[], xmargin=0.15)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].set_yticks(range(len(peers)), list(peers))
    panels[0].invert_yaxis()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.suptitle(f"Whole training jobs, {report['gpu']}; lower is better")
    return figure


# By a key that only that benchmark writes.
DRAWINGS = {"rows": draw_layers, "jobs": draw_jobs}


def draw(report: dict[str, Any]) -> Figure:
    for key, drawing in DRAWINGS.items():
        if key in report:
            return drawing(report)
    raise ValueError("holds no layers or jobs")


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
