"""Which files the boundary lint reads."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from lint_samples import CLEAN, DIRTY


def test_checks_sources_and_skips_the_rest(lint) -> None:
    checked = ["a.c", "b.cuh", "builder/c.hpp", "d.CPP", "e.h.in", "other/torch_backend.h"]
    skipped = ["csrc/torch_backend.h", ".git/a.c", "build/a.c", "x/build/a.c", "a.py", "a.md"]
    environments = ["env/pyvenv.cfg", "env/a.h", "conda/conda-meta/history", "conda/a.h"]
    result = lint(dict.fromkeys(checked + skipped + environments, DIRTY))
    assert result.places == [f"{name}:1:1" for name in checked]


def test_root_may_lie_in_a_skipped_folder(lint) -> None:
    assert lint({".cache/build/a.c": DIRTY}, ".cache/build").places == ["a.c:1:1"]


def test_looping_and_dangling_links(lint, tmp_path: Path) -> None:
    (tmp_path / "loop").symlink_to(".")
    (tmp_path / "gone.h").symlink_to("nowhere.h")
    assert lint({"a.c": DIRTY}).places == ["a.c:1:1"]


def test_facades_replace_the_default(lint) -> None:
    files = dict.fromkeys(["p/torch/a.h", "p/b.h", "p/csrc/torch_backend.h"], DIRTY)
    files["p/user.c"] = '#include "torch/a.h"\n'
    result = lint(files, "p", "--facade", "torch/a.h", "--facade", "p/b.h")
    assert result.places == ["csrc/torch_backend.h:1:1"]


def test_allowlist_excuses_only_its_entries(lint) -> None:
    files = {"p/src/old one.c": DIRTY, "allow": "\ufeff# to do\r\n\r\n.\\src\\old one.c  # soon\r\n"}
    assert lint(files, "p", "--allowlist", "allow").status == 0
    assert lint({"p/new.c": DIRTY}, "p", "--allowlist", "allow").places == ["new.c:1:1"]


def test_allowlist_in_utf16(lint) -> None:
    files = {"café.c": DIRTY, "allow": "café.c\r\n".encode("utf-16")}
    assert lint(files, "--allowlist", "allow").status == 0


@pytest.mark.parametrize(
    ("entry", "reason"),
    [
        ("clean.c", "is clean"),
        ("gone.c", "is missing"),
        ("old.c", "is listed twice"),
        ("csrc", "is not a checked source file"),
        ("csrc/torch_backend.h", "is not a checked source file"),
    ],
)
def test_allowlist_only_shrinks(lint, entry: str, reason: str) -> None:
    files = {"old.c": DIRTY, "clean.c": CLEAN, "csrc/torch_backend.h": DIRTY, "allow": f"old.c\n{entry}\n"}
    result = lint(files, "--allowlist", "allow")
    assert (result.status, result.lines) == (1, [f"allow:2:1: allowlist entry {entry} {reason}; remove it"])


@pytest.mark.heavy
def test_a_tree_deeper_than_the_recursion_limit(lint):
    if sys.platform != "linux":
        pytest.skip("needs paths of 4,096 bytes")
    git("init")
    folders = ["d/" * depth for depth in range(1, 1301)]
    for folder in folders:
        os.mkdir(folder)
    try:
        assert lint({folders[-1] + "a.c": DIRTY}).places == [folders[-1] + "a.c:1:1"]
    finally:  # pytest's own cleanup recurses.
        os.remove(folders[-1] + "a.c")
        os.removedirs(folders[-1])


TREE = ["a.c", "gen/a.c", "gen/deep/b.pb.h", "general/a.c", "src/gen/a.c", "src/x.pb.h"]


@pytest.mark.parametrize(
    ("globs", "excluded"),
    [
        (["a.c"], ["a.c"]),
        *[
            ([glob], ["gen/a.c", "gen/deep/b.pb.h"])
            for glob in ("gen", "gen/", "./gen", "gen/*", "gen/**", ".\\gen\\*", "g[a-e]?")
        ],
        (["*.pb.h"], ["gen/deep/b.pb.h", "src/x.pb.h"]),
        (["**/gen"], ["gen/a.c", "gen/deep/b.pb.h", "src/gen/a.c"]),
        (["**/gen/**/*.c"], ["gen/a.c", "src/gen/a.c"]),
        (["src", "general"], ["general/a.c", "src/gen/a.c", "src/x.pb.h"]),
        (["GEN", "p/gen", "deep"], []),
    ],
)
def test_exclude_matches_paths_relative_to_root(lint, globs, excluded):
    result = lint({f"p/{name}": DIRTY for name in TREE}, "p", *(f"--exclude={glob}" for glob in globs))
    assert result.places == [f"{name}:1:1" for name in TREE if name not in excluded]


def test_an_excluded_file_cannot_be_allowlisted(lint):
    result = lint({"a.c": CLEAN, "b.c": DIRTY, "allow": "b.c"}, "--exclude", "b.c", "--allowlist", "allow")
    assert result.lines == ["allow:1:1: allowlist entry b.c is not a checked source file; remove it"]


def git(*args):
    if not shutil.which("git"):
        pytest.skip("needs git")
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    subprocess.run(["git", *identity, *args], check=True, capture_output=True)


@pytest.fixture
def work_tree(lint):
    """Returns the places that are to be reported."""
    git("init")
    rules = {
        ".gitignore": "out/\n*.gen.c\n!keep.gen.c\n",
        "src/.gitignore": "/old",
        ".git/info/exclude": "my.c",
    }
    checked = ["new.c", "out/tracked.c", "src/keep.gen.c", "src/new/old/a.c"]
    ignored = ["my.c", "out/a.c", "src/é \n.gen.c", "src/new/a.gen.c", "src/old/deep/a.c"]
    lint(rules | dict.fromkeys(checked + ignored, DIRTY))
    git("add", "--force", "out/tracked.c", ".gitignore")
    return [f"{name}:1:1" for name in checked]


def test_what_git_ignores_is_skipped(lint, work_tree):
    result = lint({})
    assert result.places == work_tree
    assert "warning" not in result.errors


def test_root_below_the_top_of_the_work_tree(lint, work_tree):
    assert lint({}, "src").places == ["keep.gen.c:1:1", "new/old/a.c:1:1"]


@pytest.mark.parametrize(("root", "file"), [("src/old", "deep/a.c"), ("src/old/deep", "a.c")])
def test_an_ignored_root_is_checked_whole(lint, work_tree, root, file):
    result = lint({}, root)
    assert result.places == [f"{file}:1:1"]
    assert "warning" not in result.errors


def test_rules_that_ignore_all_but_a_few(lint):
    git("init")
    assert lint({".gitignore": "*\n!*.c\n", "a.c": DIRTY, "b.h": DIRTY}).places == ["a.c:1:1"]


@pytest.mark.parametrize("submodule", [False, True])
def test_a_nested_repository_has_its_own_rules(lint, work_tree, submodule):
    git("init", "sub")
    git("-C", "sub", "commit", "--allow-empty", "-m", "first")
    if submodule:
        git("add", "sub")
    result = lint({"sub/.gitignore": "b.c", "sub/a.gen.c": DIRTY, "sub/b.c": DIRTY})
    assert result.places == [*work_tree, "sub/a.gen.c:1:1"]


def test_as_a_hook_in_a_linked_work_tree(lint, work_tree, tmp_path, monkeypatch):
    git("commit", "-m", "first")
    git("worktree", "add", "linked")
    monkeypatch.setenv("GIT_DIR", str(tmp_path / ".git/worktrees/linked"))
    monkeypatch.setenv("GIT_INDEX_FILE", str(tmp_path / ".git/worktrees/linked/index"))
    assert lint({"linked/src/a.c": DIRTY, "linked/src/b.gen.c": DIRTY}, "linked/src").places == ["a.c:1:1"]


def test_outside_a_work_tree_gitignore_means_nothing(lint, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert lint({".gitignore": "a.c", "a.c": DIRTY}).places == ["a.c:1:1"]


@pytest.mark.parametrize("fault", ["no git", "broken repository"])
def test_without_an_answer_from_git_everything_is_checked_with_a_warning(lint, monkeypatch, fault):
    git("init")
    files = {".gitignore": "a.c", "a.c": DIRTY}
    if fault == "no git":
        monkeypatch.setenv("PATH", "")
    else:
        files[".git/config"] = "[unclosed"
    result = lint(files)
    assert (result.status, result.places) == (1, ["a.c:1:1"])
    assert "warning: cannot ask git" in result.errors
