"""The ways to run the boundary lint, and what it prints."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from lint_samples import DIRTY, REPO, SCRIPT


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["nowhere"], "not a folder"),
        (["a.c"], "not a folder"),
        (["docs"], "no C, C++ or CUDA sources"),
        (["--exclude", "*.c"], "excluded or ignored"),
        *[(["--exclude", glob], "relative to it") for glob in ("", ".", "/a.c", "../a.c")],
        (["--facade", "typo.h"], "typo.h"),
        (["--allowlist", "typo.txt"], "typo.txt"),
        (["--binary", "typo.so"], "typo.so"),
        (["--binary", "docs"], "docs"),
        (["--binary", "a.c"], "not an ELF file"),
        (["--binary", "docs/empty"], "not an ELF file"),
    ],
)
def test_misuse(lint, args: list[str], cause: str) -> None:
    result = lint({"a.c": DIRTY, "docs/empty": ""}, *args)
    assert (result.status, result.lines) == (2, [])
    assert cause in result.errors


def test_github_annotations_are_escaped_and_relative_to_the_checkout(lint) -> None:
    result = lint({"sub/a,b:c%\n.cpp": '#include "torch/5%.h"'}, "sub", "--format", "github")
    properties = "file=sub/a%2Cb%3Ac%25%0A.cpp,line=1,col=10,title=torch boundary"
    assert result.lines == [f'::error {properties}::torch include "torch/5%25.h"']


def test_github_workspace_wins(lint, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("GITHUB_WORKSPACE", str(tmp_path / "checkout"))
    result = lint({"checkout/sub/a.c": DIRTY}, "checkout/sub", "--format", "github")
    assert result.lines[0].startswith("::error file=sub/a.c,")


def test_copied_file_runs_on_the_standard_library_alone(tmp_path: Path) -> None:
    (tmp_path / "a.c").write_text(DIRTY)
    command = [sys.executable, "-I", "-S", shutil.copy(SCRIPT, tmp_path)]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout) == (1, "a.c:1:1: torch namespace used: at::Tensor\n")


def test_wrapper_lints_its_own_repository_from_anywhere(tmp_path: Path) -> None:
    folder = shutil.copytree(SCRIPT.parent, tmp_path / "my repo/qa/L0_pytorch_lint")
    (tmp_path / "my repo/a.c").write_text(DIRTY)
    (tmp_path / "allow").write_text("a.c\n")
    for args, status in (([], 1), (["--allowlist", "allow"], 0), (["--unknown"], 2)):
        done = subprocess.run([folder / "test.sh", *args], cwd=tmp_path, capture_output=True, check=False)
        assert done.returncode == status


def test_hook_runs_the_script_without_installing_the_package() -> None:
    hook = dict(re.findall(r"(?m)^[- ] (\w+): (.*)$", (REPO / ".pre-commit-hooks.yaml").read_text()))
    assert (hook["language"], hook["pass_filenames"]) == ("script", "false")
    assert REPO / hook["entry"] == SCRIPT
    assert os.access(SCRIPT, os.X_OK)


@pytest.mark.parametrize("snippet", [r"args: \[(.*)\]", r'(?s)python3 "\$RUNNER_TEMP\S+(.*?)```'])
def test_documented_snippets_honour_the_allowlist(lint, snippet):
    [words] = re.findall(snippet, (REPO / "docs/boundary-lint.md").read_text())
    args = re.findall(r"[^\s,\\]+", words)
    files = {"src/facade.h": DIRTY, "src/old.c": DIRTY, "torch_allowlist.txt": "src/old.c\n"}
    assert lint(files, *args).status == 0
    assert lint({"src/new.c": DIRTY}, *args).status == 1


def test_allowlist_under_an_ascii_locale(lint):
    assert lint({"café.c": DIRTY, "allow": "café.c"}).status == 1
    locale = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    subprocess.run([sys.executable, SCRIPT, "--allowlist", "allow"], env=os.environ | locale, check=True)
