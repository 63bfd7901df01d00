"""The jobs' figures as tables."""

import statistics
from typing import Any

from ..report import markdown
from .contenders import BEST_PEER_AMONG, CONTENDERS
from .kernels import KINDS, by_kind

Figures = dict[str, dict[str, Any]]  # By job, then by contender.
OURS = ("ours", "ours-compiled")


def times(figures: Figures) -> str:
    names = [name for name in CONTENDERS if any(name in runs for runs in figures.values())]
    rows = [
        [
            job,
            *[f"{runs[name]['ms']:.0f} / {runs[name]['gib']:.1f}" if name in runs else "" for name in names],
        ]
        for job, runs in figures.items()
    ]
    return markdown(["ms / GiB", *names], rows)


def against_best_peer(figures: Figures, ours: str) -> dict[str, tuple[float, float]]:
    """By job: the speed-up, and our peak memory over the peer's. A job that lacks either peer is left out."""
    ratios = {}
    for job, runs in figures.items():
        if all(name in runs for name in (ours, *BEST_PEER_AMONG)):
            best = min((runs[name] for name in BEST_PEER_AMONG), key=lambda run: run["ms"])
            ratios[job] = best["ms"] / runs[ours]["ms"], runs[ours]["gib"] / best["gib"]
    return ratios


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


def tables(figures: Figures) -> str:
    parts = [times(figures), *[table(figures, ours) for table in (_ratios, _kinds) for ours in OURS]]
    return "\n\n".join(filter(None, parts))
