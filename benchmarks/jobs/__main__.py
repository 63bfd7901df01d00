"""Times whole training steps, each contender in its own process. Prints tables and writes JSON."""

import argparse
import json
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from .. import peers, report
from .contenders import CONTENDERS
from .definitions import JOBS
from .tables import Figures, tables
from .worker import READY

Run = tuple[str, str]  # A job and a contender.
STARTED_TOGETHER = 12


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.jobs", description=__doc__)
    for flag, choices in (("--jobs", JOBS), ("--contenders", CONTENDERS)):
        parser.add_argument(
            flag, nargs="+", choices=choices, default=list(choices), metavar="NAME", help=", ".join(choices)
        )
    parser.add_argument(
        "--warmers", type=int, default=5, help="compilers that warm their caches at once; 0 skips that"
    )
    parser.add_argument("--lora-dropout", type=float, default=0.0, help="for the jobs with adapters")
    parser.add_argument(
        "--json", type=Path, default=Path("build/jobs.json"), help="where to write the figures"
    )
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("there is no GPU")
    if not peers.available("transformers"):
        parser.error("every job needs transformers")
    return arguments


def possible_runs(jobs: list[str], contenders: list[str]) -> list[Run]:
    jobs = [job for job in jobs if not JOBS[job].lora or peers.available("peft")]
    contenders = [name for name in contenders if peers.available(CONTENDERS[name].package)]
    return [
        (job, name)
        for job in jobs
        for name in contenders
        if CONTENDERS[name].takes_vision or not JOBS[job].is_vision
    ]


def start(run: Run, *options: str) -> subprocess.Popen[str]:
    command = [sys.executable, "-m", f"{__package__}.worker", *run, *options]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def finish(worker: subprocess.Popen[str]) -> dict[str, Any] | None:
    output, _ = worker.communicate()
    return json.loads(output.splitlines()[-1]) if worker.returncode == 0 else None


def await_imports(worker: subprocess.Popen[str]) -> None:
    """Or its end, which `finish` then reports."""
    for line in worker.stdout or ():
        if line.strip() == READY:
            return


def ready_workers(runs: list[Run], option: str) -> Iterator[tuple[Run, subprocess.Popen[str]]]:
    """Several import at once, but none while another is timed: that would slow a job that the host limits."""
    for first in range(0, len(runs), STARTED_TOGETHER):
        workers = {run: start(run, option) for run in runs[first : first + STARTED_TOGETHER]}
        for worker in workers.values():
            await_imports(worker)
        yield from workers.items()


def warm_caches(runs: list[Run], at_once: int, option: str) -> None:
    """A warm-up that fails, as for lack of memory beside the others, only leaves its run more to compile."""
    with ThreadPoolExecutor(at_once) as pool:
        pool.map(
            lambda run: finish(start(run, option, "--warm")),
            [run for run in runs if CONTENDERS[run[1]].compiled],
        )


def main() -> None:
    arguments = parse_arguments()
    runs = possible_runs(arguments.jobs, arguments.contenders)
    if not runs:
        raise SystemExit("none of those contenders can run any of those jobs")
    option = f"--lora-dropout={arguments.lora_dropout}"
    if arguments.warmers > 0:
        warm_caches(runs, arguments.warmers, option)
    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    figures: Figures = {}
    setting = report.setting() | {"lora_dropout": arguments.lora_dropout}
    failed = []
    for (job, name), worker in ready_workers(runs, option):
        if (result := finish(worker)) is None:
            failed.append(f"{name} on {job}")
            continue
        print(f"{job}, {name}: {result['ms']:.1f} ms, {result['gib']:.1f} GiB", file=sys.stderr)
        figures.setdefault(job, {})[name] = result
        report.save(arguments.json, {**setting, "jobs": figures})
    print(tables(figures))
    if failed:
        raise SystemExit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
