"""Results as a table and as JSON."""

import json
import statistics
from collections.abc import Iterable, Sequence
from importlib import metadata, util
from pathlib import Path
from typing import Any

import torch

import transformer_engine_torch as te

from .measure import Result
from .targets import BUDGETS, TARGETS, Target


def _verdict(target: Target, mean: float, ratios: list[float]) -> str:
    if target.required is None or target.goal is None:
        return ""
    power = -1 if target.is_memory else 1
    worst = min((ratio / target.required) ** power for ratio in ratios)
    if (mean / target.required) ** power < 1 or worst < 1 - target.allowance:
        return "SHORT"
    return "goal" if (mean / target.goal) ** power >= 1 else "required"


def _summarise(name: str, results: list[Result]) -> dict[str, Any]:
    target = TARGETS[name]
    ratios = [
        each.ours / each.baseline if target.is_memory else each.baseline / each.ours for each in results
    ]
    mean = statistics.geometric_mean(ratios)
    shapes = [
        {"shape": each.shape, "ours": each.ours, "baseline": each.baseline, "ratio": ratio}
        for each, ratio in zip(results, ratios, strict=True)
    ]
    return {
        "row": name,
        **target._asdict(),
        "ratio": mean,
        "reached": _verdict(target, mean, ratios),
        "shapes": shapes,
    }


def setting() -> dict[str, Any]:
    """What figures were measured on."""
    packages = [
        name
        for name in ("torch", "torchao", "transformers", "peft", "diffusers", "liger_kernel")
        if util.find_spec(name)
    ]
    return {
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "cpu_threads": torch.get_num_threads(),
        "versions": {name: metadata.version(name) for name in packages},
        "build": te.build_info(),
    }


def summary(results: list[Result], counts: dict[str, int]) -> dict[str, Any]:
    by_row: dict[str, list[Result]] = {name: [] for name in TARGETS}
    for result in results:
        by_row[result.row].append(result)
    rows = [_summarise(name, shapes) for name, shapes in by_row.items() if shapes]
    return {**setting(), "rows": rows, "counts": counts}


def save(file: Path, figures: dict[str, Any]) -> None:
    file.write_text(json.dumps(figures, indent=1, default=str) + "\n")


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join("| " + " | ".join(row) + " |" for row in (header, ["---"] * len(header), *rows))


def _cells(row: dict[str, Any]) -> list[str]:
    shapes = ", ".join(f"{shape['ratio']:.2f}" for shape in row["shapes"])
    targets = [f"{row[key]:.2f}" if row[key] else "" for key in ("required", "goal")]
    return [row["row"], row["against"], f"{row['ratio']:.3f}", shapes, *targets, row["reached"]]


def table(report: dict[str, Any]) -> str:
    header = ["Ours", "Against", "Ratio", "Each shape", "Required", "Goal", "Reached"]
    tables = [markdown(header, map(_cells, report["rows"]))] if report["rows"] else []
    counts = [[name, str(count), str(BUDGETS.get(name, ""))] for name, count in report["counts"].items()]
    return "\n\n".join(tables + ([markdown(["Count", "Now", "Budget"], counts)] if counts else []))
