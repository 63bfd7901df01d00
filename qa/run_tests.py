"""Runs pytest on builds that already exist, so it needs neither make, a compiler nor a network.

The stable build is the one in the checkout, and the classic one is in build/classic.
Other arguments go to pytest.
"""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BUILDS = {"stable": ROOT, "classic": ROOT / "build" / "classic"}

# `python -m pytest` would put the working folder, and so the stable build, ahead of PYTHONPATH.
PYTEST = "import sys; sys.path = [each for each in sys.path if each]; import pytest; sys.exit(pytest.main())"

# torch's own allocator hides overruns and reuses written memory. The tools know each block of CUDA's.
SANITIZED_ALLOCATOR = "backend:cudaMallocAsync"

# memcheck is much faster when it watches only this library's kernels. initcheck has to see every write, and
# racecheck crashes in cuBLASLt's Hopper kernels if it is told to skip them.
TOOL_OPTIONS = {
    "memcheck": ["--kernel-name", "kns=_ZN2te"],
    "initcheck": [],
    "racecheck": ["--kernel-name", "regex=_ZN2te|nvjet|e4m3|e5m2"],
}


def pytest_command(python: str, abi: str, folder: Path) -> list[str]:
    return [python, "-c", PYTEST, "-p", "expected_build", f"--expect-abi={abi}", f"--expect-folder={folder}"]


def environment(*folders: Path) -> dict[str, str]:
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders))}


def find_sanitizer() -> str:
    folders = [os.environ.get("PATH", ""), f"{os.environ.get('CUDA_HOME', '/usr/local/cuda')}/bin"]
    program = shutil.which("compute-sanitizer", path=os.pathsep.join(folders))
    if program is None:
        raise SystemExit("compute-sanitizer is neither on PATH nor in CUDA_HOME/bin")
    return program


def run(abi: str, tool: str | None, arguments: list[str]) -> bool:
    command = pytest_command(sys.executable, abi, BUILDS[abi])
    variables = environment(BUILDS[abi], ROOT, ROOT / "qa")
    if tool:
        checker = [find_sanitizer(), "--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
        command = [*checker, *TOOL_OPTIONS[tool], *command, "--expect-gpu", "-m", "cuda and not heavy"]
        command += ["--initcheck"] if tool == "initcheck" else []
        variables["PYTORCH_CUDA_ALLOC_CONF"] = SANITIZED_ALLOCATOR
    return subprocess.run([*command, *arguments], cwd=ROOT, env=variables, check=False).returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--abi", choices=list(BUILDS), help="default: both, or stable with --sanitizer")
    parser.add_argument(
        "--sanitizer", choices=list(TOOL_OPTIONS), action="append", help="run the GPU tests under this tool"
    )
    options, arguments = parser.parse_known_args()
    abis = [options.abi] if options.abi else ["stable"] if options.sanitizer else list(BUILDS)
    failed = []
    for abi in abis:
        for tool in options.sanitizer or [None]:
            name = f"the {abi} ABI" + (f" under {tool}" if tool else "")
            print(f"Testing {name}", flush=True)
            if not run(abi, tool, arguments):
                failed.append(name)
    if failed:
        raise SystemExit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
