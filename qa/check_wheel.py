"""Builds the sdist and, from it, one stable-ABI wheel; then tests that wheel under several versions of torch.

Without --python or --torch, it downloads the newest torch and 2.10 into a temporary folder.
Other arguments go to pytest.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from run_tests import ROOT, environment, pytest_command

PACKAGE = "transformer_engine_torch"
MAX_WHEEL_BYTES = 15_000_000
BUILD_TOOLS = ("build", "setuptools>=77", "ninja", "pybind11>=2.12")
SITE_PACKAGES = "import sysconfig; print(sysconfig.get_path('platlib'))"


def call(*command: str | Path, folder: Path | None = None, variables: dict[str, str] | None = None) -> None:
    if subprocess.run(command, cwd=folder, env=variables, check=False).returncode != 0:
        raise SystemExit(f"failed: {' '.join(map(str, command))}")


def ask(python: str | Path, code: str) -> str:
    return subprocess.check_output([python, "-c", code], text=True).strip()


def install(python: Path, *arguments: str | Path) -> None:
    call(python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", *arguments)


def new_environment(base: str, folder: Path) -> Path:
    call(base, "-m", "venv", folder)
    return folder / "bin" / "python"


def borrow_environment(base: str, folder: Path) -> Path:
    """Sees the packages of `base`, which stays as it is."""
    python = new_environment(base, folder)
    Path(ask(python, SITE_PACKAGES), "borrowed.pth").write_text(ask(base, SITE_PACKAGES))
    return python


def download_environment(base: str, version: str, folder: Path) -> Path:
    python = new_environment(base, folder)
    install(python, "torch" if version == "newest" else f"torch=={version}.*")
    return python


def build(python: Path, folder: Path) -> tuple[Path, Path]:
    install(python, *BUILD_TOOLS)
    variables = os.environ | {"TE_WITH_STABLE_ABI": "1"}
    call(
        python,
        "-m",
        "build",
        "--no-isolation",
        "--outdir",
        folder,
        ROOT,
        folder=folder.parent,
        variables=variables,
    )
    return next(folder.glob("*.tar.gz")), next(folder.glob("*.whl"))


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


def unpack_all_but_the_package(sdist: Path, folder: Path) -> Path:
    shutil.unpack_archive(sdist, folder)
    [sources] = folder.iterdir()
    shutil.rmtree(sources / PACKAGE)
    return sources


def test_under(python: Path, wheel: Path, sources: Path, arguments: list[str]) -> str:
    """Returns torch's version."""
    install(python, "--no-deps", "--ignore-installed", wheel)
    install(python, f"{wheel}[test]")
    pytest = pytest_command(str(python), "stable", Path(ask(python, SITE_PACKAGES)))
    variables = environment(sources, sources / "qa")
    call(
        *pytest,
        "tests/project/test_install.py",
        "-k",
        "without_starting_cuda",
        folder=sources,
        variables=variables,
    )
    call(*pytest, *arguments, folder=sources, variables=variables)
    call(python, "examples/demo.py", "--steps=10", folder=sources, variables=variables)
    return ask(python, "from importlib import metadata; print(metadata.version('torch'))")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--python", action="append", default=[], help="an interpreter that already has torch")
    parser.add_argument("--torch", action="append", default=[], help="a version to download: X.Y, or newest")
    options, arguments = parser.parse_known_args()
    downloads = options.torch if options.python or options.torch else ["newest", "2.10"]
    base = options.python[0] if options.python else sys.executable
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        pythons = [borrow_environment(each, work / f"borrowed{i}") for i, each in enumerate(options.python)]
        pythons += [download_environment(base, each, work / f"torch-{each}") for each in downloads]
        sdist, wheel = build(pythons[0], work / "dist")
        check_contents(wheel, work / "wheel")
        sources = unpack_all_but_the_package(sdist, work / "sources")
        versions = [test_under(python, wheel, sources, arguments) for python in pythons]
        megabytes = wheel.stat().st_size / 1e6
        shutil.copytree(work / "dist", ROOT / "dist", dirs_exist_ok=True)
        print(f"dist/{wheel.name} ({megabytes:.1f} MB) passed under torch {', '.join(versions)}")


if __name__ == "__main__":
    main()
