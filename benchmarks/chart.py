"""Draws the figures of `benchmarks.jobs`: `python -m benchmarks.chart JOBS.json CHART.png`."""

import argparse
import json
import math
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from .jobs.tables import best_peers

PANELS = {"ms": "ms a step", "gib": "peak GiB"}
BARS = {"plain bfloat16": "lightgray", "the fastest compiled baseline": "gray", "te.convert": "tab:blue"}


def draw(report: dict[str, Any]) -> Figure:
    peers = best_peers(report.get("jobs", {}), "ours")
    if not peers:
        raise ValueError("holds no job that ours and all its peers ran")
    runs = [
        [report["jobs"][job].get(name, {}) for name in ("bfloat16", peer, "ours")]
        for job, peer in peers.items()
    ]
    figure = Figure(figsize=(8, 1.2 + 0.5 * len(peers)), layout="constrained")
    panels = figure.subplots(1, len(PANELS), sharey=True, width_ratios=(2, 1))
    for axes, (key, title) in zip(panels, PANELS.items(), strict=True):
        for index, (label, color) in enumerate(BARS.items()):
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
