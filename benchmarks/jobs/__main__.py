"""Times whole training steps, each contender in its own process. Prints tables and writes JSON."""

import argparse
import json
import os
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from .. import peers, report
from .contenders import CONTENDERS
from .definitions import JOBS, OTHER_JOBS, REAL_JOBS, SHAPE_JOBS, STATIC_JOBS
from .processes import Worker
from .tables import Figures, merge, tables
from .worker import Measured

Run = tuple[str, str]  # A job and a contender.
GROUPS = {"real": REAL_JOBS, "shapes": SHAPE_JOBS, "static": STATIC_JOBS, "other": OTHER_JOBS}
STARTED_TOGETHER, COMPILE_THREADS = 24, 4


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.jobs", description=__doc__)
    add = parser.add_argument
    for flag, names, groups in (("--jobs", JOBS, GROUPS), ("--contenders", CONTENDERS, {})):
        choices = [*groups, *names]
        add(flag, nargs="+", choices=choices, default=list(names), metavar="NAME", help=", ".join(choices))
    add("--warmers", type=int, default=5, help="static jobs that compile ahead at once; with 0 no job does")
    add("--ready-timeout", type=float, default=600, help="seconds for a worker to import and compile ahead")
    add("--timeout", type=float, default=600, help="seconds for a worker to build its model and measure")
    add("--lora-dropout", type=float, default=0.0, help="for the jobs with adapters")
    add("--json", type=Path, default=Path("build/jobs.json"), help="where to write the figures")
    add("--merge", nargs="+", type=Path, metavar="JSON", help="run nothing, and join these runs' figures")
    arguments = parser.parse_args()
    if not (arguments.merge or torch.cuda.is_available()):
        parser.error("there is no GPU")
    return arguments


def possible_runs(jobs: list[str], contenders: list[str]) -> list[Run]:
    """In the order of the contenders."""
    jobs = list(dict.fromkeys(job for name in jobs for job in GROUPS.get(name, [name])))
    jobs = [job for job in jobs if all(peers.available(name.split(".")[0]) for name in JOBS[job].modules)]
    contenders = [name for name in dict.fromkeys(contenders) if peers.available(CONTENDERS[name].package)]
    return [(job, name) for name in contenders for job in jobs if CONTENDERS[name].takes(JOBS[job])]


def start(run: Run, arguments: argparse.Namespace, rehearse: bool) -> Worker:
    command = [
        sys.executable,
        "-m",
        f"{__package__}.worker",
        *run,
        f"--lora-dropout={arguments.lora_dropout}",
    ]
    if not rehearse:
        return Worker(command)
    return Worker(
        [*command, "--rehearse"], {"TORCHINDUCTOR_COMPILE_THREADS": str(COMPILE_THREADS), **os.environ}
    )


def warm_caches(runs: list[Run], arguments: argparse.Namespace) -> None:
    """A static job rehearses in another process, so that its first step is timed on warm disk caches."""

    def warm(run: Run) -> None:
        worker = start(run, arguments, rehearse=True)
        worker.await_ready(arguments.ready_timeout)
        worker.end()

    with ThreadPoolExecutor(arguments.warmers) as pool:
        list(pool.map(warm, runs))


def measure_all(runs: list[Run], arguments: argparse.Namespace) -> Iterator[tuple[Run, Measured]]:
    """Many get ready at once, but none while another is timed: that would slow a job that the host limits."""
    ahead = [run for run in runs if arguments.warmers > 0 and CONTENDERS[run[1]].compiled]
    if static := [run for run in ahead if not JOBS[run[0]].real]:
        warm_caches(static, arguments)
    for first in range(0, len(runs), STARTED_TOGETHER):
        wave = runs[first : first + STARTED_TOGETHER]
        workers = {run: start(run, arguments, rehearse=run in ahead and run not in static) for run in wave}
        for worker in workers.values():
            worker.await_ready(arguments.ready_timeout)
        for run, worker in workers.items():
            result = worker.measure(arguments.timeout)
            worker.end()
            yield run, result


def run_and_save(arguments: argparse.Namespace) -> Figures:
    runs = possible_runs(arguments.jobs, arguments.contenders)
    if not runs:
        raise SystemExit("none of those contenders can run any of those jobs")
    figures: Figures = {}
    setting, began = report.setting() | {"lora_dropout": arguments.lora_dropout}, time.monotonic()
    for (job, name), result in measure_all(runs, arguments):
        outcome = result.get("failed") or f"{result['ms']:.1f} ms, {result['gib']:.1f} GiB"
        print(f"[{time.monotonic() - began:.0f} s] {job}, {name}: {outcome}", file=sys.stderr)
        figures.setdefault(job, {})[name] = result
        report.save(arguments.json, {**setting, "jobs": figures})
    return figures


def merge_and_save(arguments: argparse.Namespace) -> Figures:
    try:
        merged: dict[str, Any] = merge([json.loads(file.read_text()) for file in arguments.merge])
    except (OSError, ValueError) as error:
        raise SystemExit(f"cannot merge: {error}") from error
    report.save(arguments.json, merged)
    return merged["jobs"]


def main() -> None:
    arguments = parse_arguments()
    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    figures = (merge_and_save if arguments.merge else run_and_save)(arguments)
    print(tables(figures))
    if any("failed" in run for runs in figures.values() for run in runs.values()):
        raise SystemExit("Some runs failed.")


if __name__ == "__main__":
    main()
