import os
import runpy
from pathlib import Path
from typing import NamedTuple

import pytest
from lint_samples import SCRIPT

MAIN = runpy.run_path(str(SCRIPT))["main"]


class Result(NamedTuple):
    status: int
    lines: list[str]
    errors: str

    @property
    def places(self) -> list[str]:
        return [line.split(": ")[0] for line in self.lines]


@pytest.fixture
def lint(tmp_path: Path, monkeypatch: pytest.MonkeyPatch, capsys: pytest.CaptureFixture[str]):
    """Write `files` into an empty working directory, then run the lint there."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GITHUB_WORKSPACE", raising=False)
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    for name in ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE"):  # Set when a git hook runs the tests.
        monkeypatch.delenv(name, raising=False)

    def run(files: dict[str, str | bytes], *args: str) -> Result:
        for name, content in files.items():
            path = tmp_path / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        status = MAIN(args)
        out, err = capsys.readouterr()
        return Result(status, out.splitlines(), err)

    return run
