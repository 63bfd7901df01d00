"""Builds the sdist and, from it, a stable-ABI wheel for the oldest Python and one for the newest.

Each wheel is built against the newest torch for its Python. The first is tested under the oldest torch and
transformers, and the second under the newest. uv downloads those into a temporary folder.
Other arguments go to pytest.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from run_tests import ROOT, environment, pytest_command  # type: ignore[import-not-found]

PACKAGE = "transformer_engine_torch"
MAX_WHEEL_BYTES = 15_000_000
BUILD_TOOLS = ("build", "setuptools>=77", "ninja", "pybind11>=2.12")
OLDEST_PACKAGES = ("torch==2.10.*", "transformers==5.0.*")
SELECTION = ("-m", "(smoke or portable) and not heavy")
SITE_PACKAGES = "import sysconfig; print(sysconfig.get_path('platlib'))"
VERSIONS = """
import platform; from importlib.metadata import version
print(f"Python {platform.python_version()}, torch {version('torch')}, transformers {version('transformers')}")
"""


def call(*command: str | Path, folder: Path | None = None, variables: dict[str, str] | None = None) -> None:
    if subprocess.run(command, cwd=folder, env=variables, check=False).returncode != 0:
        raise SystemExit(f"failed: {' '.join(map(str, command))}")


def ask(python: Path, code: str) -> str:
    return subprocess.check_output([python, "-c", code], text=True).strip()


def install(python: Path, *arguments: str | Path) -> None:
    """uv links files from its cache, so environments share the gigabytes of CUDA libraries."""
    call(sys.executable, "-m", "uv", "pip", "install", "--quiet", "--python", python, *arguments)


def new_environment(base: str, folder: Path) -> Path:
    call(sys.executable, "-m", "uv", "venv", "--quiet", "--no-project", "--python", base, folder)
    return folder / "bin" / "python"


def new_builder(base: str, folder: Path) -> Path:
    python = new_environment(base, folder)
    install(python, *BUILD_TOOLS)
    install(python, "--no-deps", "torch")  # A build needs its headers and libraries, and never imports it.
    return python


def build(python: Path, kind: str, sources: Path, folder: Path) -> Path:
    """The "sdist" or the "wheel". Wheels from the same sources share all objects but the bindings."""
    variables = os.environ | {"TE_WITH_STABLE_ABI": "1"}
    options = [
        "--no-isolation",
        "--skip-dependency-check",
        f"--{kind}",
        "--config-setting=--global-option=--quiet",
    ]
    call(
        python,
        "-m",
        "build",
        *options,
        "--outdir",
        folder,
        sources,
        folder=folder.parent,
        variables=variables,
    )
    [built] = folder.iterdir()
    return built


def check_contents(wheel: Path, folder: Path) -> None:
    if (size := wheel.stat().st_size) >= MAX_WHEEL_BYTES:
        raise SystemExit(f"{wheel.name} has {size:,} bytes; it must stay under {MAX_WHEEL_BYTES:,}")
    shutil.unpack_archive(wheel, folder, "zip")
    if not (folder / PACKAGE / "py.typed").exists():
        raise SystemExit(f"{wheel.name} lacks py.typed")
    if not any(folder.glob("*.pth")):
        raise SystemExit(f"{wheel.name} lacks the .pth file that watches for NVIDIA's module")
    [library] = (folder / PACKAGE).glob("_C.*.so")
    call(sys.executable, ROOT / "qa/L0_pytorch_lint/check_torch_boundary.py", ROOT, "--binary", library)


def unpack(sdist: Path, folder: Path) -> Path:
    shutil.unpack_archive(sdist, folder)
    [sources] = folder.iterdir()
    return sources


def test_under(python: Path, sources: Path, arguments: list[str]) -> None:
    pytest = pytest_command(str(python), "stable", Path(ask(python, SITE_PACKAGES)))
    variables = environment(sources, sources / "qa")
    call(*pytest, *SELECTION, *arguments, folder=sources, variables=variables)
    call(python, "examples/demo.py", "--steps=10", folder=sources, variables=variables)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "--oldest", default="3.10", help="an interpreter, or a version for uv to find or fetch"
    )
    parser.add_argument("--newest", default="3.15", help="likewise")
    options, arguments = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        targets = {work / "oldest": (options.oldest, OLDEST_PACKAGES), work / "newest": (options.newest, ())}
        builders = {folder: new_builder(base, folder / "builder") for folder, (base, _) in targets.items()}
        sdist = build(builders[work / "newest"], "sdist", ROOT, work / "sdist")
        sources = unpack(sdist, work / "sources")
        wheels = {
            folder: build(python, "wheel", sources, folder / "dist") for folder, python in builders.items()
        }
        shutil.rmtree(sources / PACKAGE)  # So that the tests can import only the installed one.
        for folder, (base, pins) in targets.items():
            check_contents(wheels[folder], folder / "contents")
            python = new_environment(base, folder / "tester")
            install(python, f"{wheels[folder]}[test]", *pins)
            test_under(python, sources, arguments)
            print(f"{wheels[folder].name} passed under {ask(python, VERSIONS)}", flush=True)
        (ROOT / "dist").mkdir(exist_ok=True)
        for built in sdist, *wheels.values():
            shutil.copy(built, ROOT / "dist")


if __name__ == "__main__":
    main()
