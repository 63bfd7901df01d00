"""Draws the README's chart from the benchmark's JSON: `python -m benchmarks.chart FIGURES.json CHART.png`."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figures", type=Path)
    parser.add_argument("chart", type=Path)
    arguments = parser.parse_args()
    report = json.loads(arguments.figures.read_text())
    ratios = {row["row"]: row["ratio"] for row in report["rows"]}
    bars = {label: ratios[name] for name, label in BARS.items() if name in ratios}
    if not bars:
        parser.error(f"{arguments.figures} holds no row that is measured against bfloat16")
    figure = Figure(figsize=(7.5, 3), layout="constrained")
    axes = figure.subplots()
    drawn = axes.barh(list(bars), list(bars.values()))
    axes.bar_label(drawn, fmt="%.2fx", padding=3, bbox={"color": "white", "pad": 1})
    axes.axvline(1, color="black", linewidth=1)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title(f"Eager FP8 against bfloat16, {report['gpu']}")
    figure.savefig(arguments.chart, dpi=100)


if __name__ == "__main__":
    main()
