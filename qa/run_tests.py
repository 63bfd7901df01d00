"""Runs pytest on builds that already exist, so it needs neither make, a compiler nor a network.

The stable build is the one in the checkout, and the classic one is in build/classic.
Without --abi, the stable one gets every test, and the classic one those marked `smoke`.
Other arguments go to pytest.
"""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
BUILDS = {"stable": ROOT, "classic": ROOT / "build" / "classic"}

# `python -m pytest` would put the working folder, and so the stable build, ahead of PYTHONPATH.
PYTEST = "import sys; sys.path = [path for path in sys.path if path]; import pytest; sys.exit(pytest.main())"

NO_TESTS_SELECTED = 5  # pytest's exit status.

# torch's own allocator hides overruns and reuses written memory, whereas the tools know each block of CUDA's.
# Graphs, whose own blocks they lose track of, and failed allocations are left to --keep-caching.
CUDAS_ALLOCATOR = {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}
NEEDS_CACHING = ["cuda_graph", "running_out"]
NEEDS_PROFILER = ["kernel_times_name"]  # torch's profiler sees no kernel under compute-sanitizer.


class Tool(NamedTuple):
    options: list[str]
    pytest_options: list[str]
    variables: dict[str, str]
    left_out: list[str]


# Whole models run torch's own Hopper kernels, which initcheck and racecheck misread as they do ours.
MODELS = [
    "test_convert.py",
    "test_norms",
    "test_parents",
    "test_models",
    "test_blocks",
    "test_causal_loss",
    "test_finetune",
    "test_host_counts",
]
# These tests copy saved buffers whole, and so the gaps in them that nothing writes or reads.
COPY_GAPS = ["a_saving_hook_holds", "may_come_back_anywhere"]
PORTABLE = {"TE_FP8_GEMM_ENGINE": "portable"}
COMMON_OPTIONS = ["--error-exitcode", "1", "--report-api-errors", "no", "--show-backtrace", "device"]
TOOLS = {
    "memcheck": Tool(["--kernel-name", "kns=_ZN2te"], [], {}, []),
    # It misses the writes of any kernel that it is told to skip, and the TMA stores of the faster engines.
    "initcheck": Tool([], ["--initcheck"], PORTABLE, MODELS + COPY_GAPS),
    # It reports our Hopper kernel (see kArrivingLanes) and cuBLASLt's, and crashes if told to skip those.
    "racecheck": Tool(
        ["--kernel-name", "regex=_ZN2te|nvjet"],
        [],
        PORTABLE,
        [*MODELS, "test_large_groups"],
    ),
}


def pytest_command(python: str, abi: str, folder: Path) -> list[str]:
    return [python, "-c", PYTEST, "-p", "expected_build", f"--expect-abi={abi}", f"--expect-folder={folder}"]


def environment(*folders: Path) -> dict[str, str]:
    """OpenMP's idle threads would spin, and so take the cores from pytest's other workers."""
    return {"OMP_WAIT_POLICY": "passive"} | os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders))}


def find_sanitizer() -> str:
    folders = [os.environ.get("PATH", ""), f"{os.environ.get('CUDA_HOME', '/usr/local/cuda')}/bin"]
    program = shutil.which("compute-sanitizer", path=os.pathsep.join(folders))
    if program is None:
        raise SystemExit("compute-sanitizer is neither on PATH nor in CUDA_HOME/bin")
    return program


def run(abi: str, tool_name: str | None, keeps_caching: bool, arguments: list[str], smoke_only: bool) -> bool:
    command = pytest_command(sys.executable, abi, BUILDS[abi]) + (["-m", "smoke"] if smoke_only else [])
    inherited = [Path(path) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    variables = environment(BUILDS[abi], ROOT, ROOT / "qa", *inherited)
    if tool_name:
        tool = TOOLS[tool_name]
        checker = [find_sanitizer(), "--tool", tool_name, *COMMON_OPTIONS]
        left_out = tool.left_out + NEEDS_PROFILER + ([] if keeps_caching else NEEDS_CACHING)
        selection = " and ".join(f"not {name}" for name in left_out)
        command = [*checker, *tool.options, *command, *tool.pytest_options, "--expect-gpu"]
        command += ["-m", "cuda and not heavy", "-k", selection]
        variables = tool.variables | variables | ({} if keeps_caching else CUDAS_ALLOCATOR)
    status = subprocess.run([*command, *arguments], cwd=ROOT, env=variables, check=False).returncode
    return status == 0 or (smoke_only and bool(arguments) and status == NO_TESTS_SELECTED)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--abi", choices=list(BUILDS), help="default: both, or stable with --sanitizer")
    parser.add_argument(
        "--sanitizer", choices=list(TOOLS), action="append", help="run the GPU tests under this tool"
    )
    parser.add_argument("--keep-caching", action="store_true", help="sanitize with torch's caching allocator")
    options, arguments = parser.parse_known_args()
    abis = [options.abi] if options.abi else ["stable"] if options.sanitizer else list(BUILDS)
    failed = []
    for abi in abis:
        for tool in options.sanitizer or [None]:
            name = f"the {abi} ABI" + (f" under {tool}" if tool else "")
            print(f"Testing {name}", flush=True)
            is_second = abi == "classic" and not options.abi
            if not run(abi, tool, options.keep_caching, arguments, is_second):
                failed.append(name)
    if failed:
        raise SystemExit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
