"""A pytest plugin that stops a run, or any of its workers, that imported another build than was meant."""

from pathlib import Path

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--expect-abi", choices=["stable", "classic"])
    parser.addoption("--expect-folder", help="the folder that holds the package")
    parser.addoption(
        "--expect-gpu", action="store_true", help="fail, not skip, without a GPU and a CUDA build"
    )


def pytest_configure(config: pytest.Config) -> None:
    import torch

    import transformer_engine_torch as te

    abi, folder = config.getoption("--expect-abi"), Path(config.getoption("--expect-folder")).resolve()
    found = (te.build_info()["abi"], Path(te.__file__).resolve().parents[1])
    if found != (abi, folder):
        raise pytest.UsageError(f"imported the {found[0]} build in {found[1]}, not the {abi} one in {folder}")
    if config.getoption("--expect-gpu") and not (torch.cuda.is_available() and te.build_info()["cuda"]):
        raise pytest.UsageError("this run needs a GPU and a CUDA build")
