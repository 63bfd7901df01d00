"""The jobs' figures as tables."""

import statistics
from typing import Any

from ..report import markdown
from .contenders import BEST_PEER_AMONG, CONTENDERS
from .kernels import KINDS, by_kind

Measured = dict[str, Any]  # What a worker prints.
Figures = dict[str, dict[str, Measured]]  # By job, then by contender.
OURS = ("ours", "ours-compiled")


def _by_contender(figures: Figures, title: str, cell: str) -> str:
    names = [name for name in CONTENDERS if any(name in runs for runs in figures.values())]
    rows = [
        [job, *[cell.format(**runs[name]) if name in runs else "" for name in names]]
        for job, runs in figures.items()
    ]
    return markdown([title, *names], rows)


def beside_best_peer(figures: Figures, ours: str) -> dict[str, tuple[Measured, Measured]]:
    """By job: our run, and the faster peer's. A job that lacks either peer is left out."""
    return {
        job: (runs[ours], min((runs[name] for name in BEST_PEER_AMONG), key=lambda run: run["ms"]))
        for job, runs in figures.items()
        if all(name in runs for name in (ours, *BEST_PEER_AMONG))
    }


def against_best_peer(figures: Figures, ours: str) -> dict[str, tuple[float, float]]:
    """By job: the speed-up, and our peak memory over the peer's."""
    pairs = beside_best_peer(figures, ours).items()
    return {job: (best["ms"] / run["ms"], run["gib"] / best["gib"]) for job, (run, best) in pairs}


def _ratios(figures: Figures, ours: str) -> str:
    ratios = against_best_peer(figures, ours)
    if not ratios:
        return ""
    speed, memory = map(statistics.geometric_mean, zip(*ratios.values(), strict=True))
    ratios[f"these {len(ratios)}"] = speed, memory
    rows = [[job, *[f"{ratio:.2f}" for ratio in pair]] for job, pair in ratios.items()]
    return markdown([f"{ours} against the best peer", "speed", "memory"], rows)


def _kinds(figures: Figures, ours: str) -> str:
    rows = []
    for job, run in ((job, runs[ours]) for job, runs in figures.items() if ours in runs):
        kinds = by_kind(run["kernels"]).values()
        rows.append([job, *[f"{ms:.0f}" for ms in (*kinds, sum(kinds), run["ms"])]])
    return markdown([f"{ours}, ms", *KINDS, "all kernels", "wall"], rows) if rows else ""


def _sources_of_gain(figures: Figures) -> str:
    """The two factors whose product is the speed-up over eager bfloat16."""
    rows = []
    for job, runs in figures.items():
        if {"bfloat16", "fusions", "ours"} <= runs.keys():
            plain, fused, ours = (runs[name]["ms"] for name in ("bfloat16", "fusions", "ours"))
            rows.append([job, *[f"{ratio:.2f}" for ratio in (plain / fused, fused / ours, plain / ours)]])
    return markdown(["speed-up over eager bfloat16", "fusions", "then FP8", "both"], rows) if rows else ""


def tables(figures: Figures) -> str:
    parts = [
        _by_contender(figures, "ms / GiB", "{ms:.0f} / {gib:.1f}"),
        _by_contender(figures, "seconds to the first step's end", "{first_step_seconds:.1f}"),
        _sources_of_gain(figures),
        *[table(figures, ours) for table in (_ratios, _kinds) for ours in OURS],
    ]
    return "\n\n".join(filter(None, parts))
