"""The jobs' figures as tables."""

import itertools
import statistics
from collections.abc import Callable
from typing import Any

from ..report import markdown
from .contenders import CONTENDERS, best_peer_among
from .definitions import JOBS, OTHER_JOBS, REAL_JOBS, SHAPE_JOBS, STATIC_JOBS
from .kernels import KINDS, by_kind
from .worker import Measured

Figures = dict[str, dict[str, Measured]]  # By job, then by contender.
OURS = ("ours", "ours-torch-adamw", "ours-compiled", "ours-graphed")
SECTIONS = {
    "Real jobs": REAL_JOBS,
    "Other shapes": SHAPE_JOBS,
    "Static jobs": STATIC_JOBS,
    "Other jobs": OTHER_JOBS,
}


def merge(reports: list[dict[str, Any]]) -> dict[str, Any]:
    """A later run replaces an earlier one, unless it failed."""
    if not all("jobs" in report for report in reports):
        raise ValueError("a file holds no jobs")
    for key in ("gpu", "lora_dropout"):
        if len(values := {report.get(key) for report in reports}) > 1:
            raise ValueError(f"the runs differ in {key}: {values}")
    figures: Figures = {}
    for report in reports:
        for job, runs in report["jobs"].items():
            kept = figures.setdefault(job, {})
            kept |= {name: run for name, run in runs.items() if "failed" not in run or name not in kept}
    return reports[-1] | {"jobs": figures}


def _succeeded(runs: dict[str, Measured]) -> dict[str, Measured]:
    return {name: run for name, run in runs.items() if "failed" not in run}


def _wall_over_kernels(run: Measured) -> str:
    return f"{run['ms'] / sum(run['kernels'].values()):.2f}" if run["kernels"] else ""


CELLS: dict[str, Callable[[Measured], str]] = {
    "ms / GiB": lambda run: f"{run['ms']:.0f} / {run['gib']:.1f}",
    "wall / kernels": _wall_over_kernels,
    "mean loss": lambda run: f"{statistics.mean(run['losses']):.4f}" if "losses" in run else "",
    "seconds to the first step's end": lambda run: (
        f"{run['first_step_seconds']:.1f}" if "first_step_seconds" in run else ""
    ),
}


def _by_contender(figures: Figures, title: str) -> str:
    def cell(run: Measured | None) -> str:
        return "" if run is None else "failed" if "failed" in run else CELLS[title](run)

    names = [name for name in CONTENDERS if any(name in runs for runs in figures.values())]
    rows = [[job, *[cell(runs.get(name)) for name in names]] for job, runs in figures.items()]
    return markdown([title, *names], rows)


def best_peers(figures: Figures, ours: str) -> dict[str, str]:
    """By job that ours ran: the fastest peer. A job is left out unless every peer that applies was tried."""
    best = {}
    for job, runs in figures.items():
        names, succeeded = best_peer_among(JOBS[job]), _succeeded(runs)
        times = [(succeeded[name]["ms"], name) for name in names if name in succeeded]
        if ours in succeeded and times and all(name in runs for name in names):
            best[job] = min(times)[1]
    return best


def against_best_peer(figures: Figures, ours: str) -> dict[str, tuple[float, float]]:
    """By job: the speed-up, and our peak memory over the peer's."""
    pairs = {job: (figures[job][ours], figures[job][peer]) for job, peer in best_peers(figures, ours).items()}
    return {job: (best["ms"] / run["ms"], run["gib"] / best["gib"]) for job, (run, best) in pairs.items()}


def _ratios(figures: Figures, ours: str) -> str:
    ratios, rows = against_best_peer(figures, ours), []
    for job, peer in best_peers(figures, ours).items():
        runs = figures[job]
        failed = ", ".join(name for name in best_peer_among(JOBS[job]) if "failed" in runs[name])
        cells = [*[f"{ratio:.2f}" for ratio in ratios[job]], _wall_over_kernels(runs[ours])]
        rows.append([job, *cells, f"{peer} ({failed} failed)" if failed else peer])
    if len(ratios) > 1:
        means = map(statistics.geometric_mean, zip(*ratios.values(), strict=True))
        rows.append([f"geometric mean of {len(ratios)}", *[f"{mean:.2f}" for mean in means], "", ""])
    header = [f"{ours} against the best peer", "speed", "memory", "wall / kernels", "best peer"]
    return markdown(header, rows) if rows else ""


def _kinds(figures: Figures, ours: str) -> str:
    rows = []
    for job, run in ((job, runs[ours]) for job, runs in figures.items() if ours in _succeeded(runs)):
        kinds = by_kind(run["kernels"]).values()
        rows.append([job, *[f"{ms:.0f}" for ms in (*kinds, sum(kinds), run["ms"])]])
    return markdown([f"{ours}, ms", *KINDS, "all kernels", "wall"], rows) if rows else ""


def _sources_of_gain(figures: Figures) -> str:
    """The four factors whose product is the speed-up over eager bfloat16."""
    rows = []
    for job, runs in figures.items():
        padded = "fusions-padded" if CONTENDERS["fusions-padded"].takes(JOBS[job]) else "fusions"
        names = "bfloat16", padded, "fusions", "ours-torch-adamw", "ours"
        if set(names) <= _succeeded(runs).keys():
            times = [runs[name]["ms"] for name in names]
            pairs = *itertools.pairwise(times), (times[0], times[-1])
            rows.append([job, *[f"{before / after:.2f}" for before, after in pairs]])
    header = [
        "speed-up over eager bfloat16",
        "fusions",
        "then no padding",
        "then FP8",
        "then our AdamW",
        "all",
    ]
    return markdown(header, rows) if rows else ""


def _remark(run: Measured) -> str:
    """Why it failed, or how it fell short of whole graphs."""
    counts = run.get("compiler", {})
    if any(count for name, count in counts.items() if name != "graphs"):
        return "; ".join(f"{name}: {count}" for name, count in counts.items())
    return run.get("failed", "")


def _remarks(figures: Figures) -> str:
    remarks = [(job, name, _remark(run)) for job, runs in figures.items() for name, run in runs.items()]
    return "\n".join(f"- {job}, {name}: {remark}" for job, name, remark in remarks if remark)


def _section(title: str, figures: Figures) -> list[str]:
    return [
        f"## {title}",
        *[_by_contender(figures, heading) for heading in CELLS],
        _sources_of_gain(figures),
        *[table(figures, ours) for table in (_ratios, _kinds) for ours in OURS],
        _remarks(figures),
    ]


def tables(figures: Figures) -> str:
    parts = []
    for title, jobs in SECTIONS.items():
        if chosen := {job: figures[job] for job in jobs if job in figures}:
            parts += _section(title, chosen)
    return "\n\n".join(filter(None, parts))
