"""The boundary lint, through its command line. Needs neither torch nor the built extension."""

from __future__ import annotations

import os
import re
import runpy
import shutil
import struct
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import pytest

REPO = Path(__file__).resolve().parents[2]
SCRIPT = REPO / "qa/L0_pytorch_lint/check_torch_boundary.py"
MAIN = runpy.run_path(str(SCRIPT))["main"]
DIRTY = "at::Tensor t;\n"
CLEAN = "int x;\n"


class Result(NamedTuple):
    status: int
    lines: list[str]
    errors: str

    @property
    def places(self) -> list[str]:
        return [line.split(": ")[0] for line in self.lines]


Lint = Callable[..., Result]


@pytest.fixture
def lint(tmp_path: Path, monkeypatch: pytest.MonkeyPatch, capsys: pytest.CaptureFixture[str]) -> Lint:
    """Write `files` into an empty working directory, then run the lint there."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GITHUB_WORKSPACE", raising=False)

    def run(files: dict[str, str | bytes], *args: str) -> Result:
        for name, content in files.items():
            path = tmp_path / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        status = MAIN(args)
        out, err = capsys.readouterr()
        return Result(status, out.splitlines(), err)

    return run


# "@" marks where each report must point; a snippet without one is clean.
SNIPPETS = [
    # Includes
    "#include @<torch/extension.h>",
    "  #  include @<ATen/ATen.h>",
    '#include@"c10/util/Half.h"',
    "#/*c*/include /*c*/ @<c10/util/Half.h>",
    "#include @<ATen\\ATen.h>",
    '#include @"../libtorch/include/torch/torch.h"',
    "#if __has_include(@<torch/version.h>)\n#endif",
    "#define HEADER <torch/all.h>\n#include @HEADER",
    '#include "torch_backend.h"\n#include <pytorch/x.h>\n#include "mylib/torch/x.h"',
    'puts("torch/extension.h"); bool b = x<c10/2>y;',
    # Namespaces
    "@at::Tensor f(@c10::Device, @c10d::Work, @torch::stable::Tensor);",
    "@at /*c*/ :: x; @at\n::\ny;",
    "::@at::Tensor a; const ::@at::Tensor b; std::vector<::@at::Tensor> c;",
    "return::@at::ones(); return :: @at :: ones();",
    "MY_API ::@at::Tensor f(); auto g()->::@at::Tensor;",
    "template <class T>\n::@at::Tensor f();",
    "#ifdef x\n:: @at :: Tensor t;\n#endif",
    "#define tensor :: @at :: Tensor",
    "#if 0\n@at::Tensor t;\n#endif",
    "@torch::at::x; std::vector</*c*/@at::Tensor> v;",
    "using namespace @at; using namespace ::@c10; using namespace @torch::indexing; using @at::Tensor;",
    "namespace t = @torch; @t::Tensor x; namespace s = @t::stable; @s::Tensor y; int t;",
    "#define NS at\n@NS::Tensor t;",
    "#define get at\nv.get(0);",
    "namespace @at { }\nnamespace @torch::jit { }",
    "namespace mine {\n#if A\nvoid f() {\n#else\nvoid f(int) {\n#endif\n}}\nnamespace @at {}",
    "namespace mylib { namespace at { int x; } } namespace mylib::torch {}",
    "mylib::at::x; mylib :: at :: x; List<T>::at::type y; using namespace mylib::at;",
    "format::x; pytorch::x; my_at::x; éat::x; v.at(0); p->at(0); int at, c10; b ? at : ::y;",
    # Macros and the C shim
    "@TORCH_CHECK(x); @AT_DISPATCH_FLOATING_TYPES(); @C10_CUDA_CHECK(e); @AT_ERROR(m);",
    "@STABLE_TORCH_LIBRARY(a, m) { @STD_TORCH_CHECK(x); @AOTI_TORCH_CHECK(x); }",
    "#if @TORCH_VERSION_MAJOR > 1 && @AT_CUDNN_ENABLED()\n#endif",
    "@AtenTensorHandle h; @StableIValue v; @aoti_torch_get_dim(h); @torch_call_dispatcher();",
    "AT_FDCWD; AT_SYMLINK_NOFOLLOW; AT_PAGESZ; AT_END; TE_TORCH_CHECK(x); PYTORCH_X; FORMAT_ERROR;",
    "int torch_version, torch_dtype, torch_list; torch_backend::Tensor t; StreamHandle s;",
    "#ifndef TORCH_UTILS_H_\n#define TORCH_UTILS_H_\n#endif",
    # Comments and literals
    '// at::x\n/* #include <torch/all.h>\n TORCH_CHECK */ "at::x \\" c10::y";',
    '"//"; @at::x; "/*"; @at::y; "\\\\"; @at::z; "*/";',
    "char a = '\"'; @at::x; char b = '\"', c = '\\''; @at::y; u8'a';",
    "int n = 1'000; @at::x; int m = 0xFF'FF; @at::y; char c = 'c';",
    'R"(\n" at::x\n)"; @at::y; u8R"end()" at::x )end"; @at::z;',
    'FOOR"("; @at::x; ")";',
    "#error don't use at::Tensor\n@at::x;",
    "#warning see a/b /* or\nat::x */\n@at::y;",
    "#if 0\nit's off\n#endif\n@at::x; 'c';",
    "/* never closed at::x",
    'R"(never closed at::x',
    "",
    # Continuations
    "@a\\\nt:\\\n:x; @c10::y;\n@at::z;",
    "#define F \\\n\\\n@at::x \\  \n  @TORCH_\\\nCHECK",
    "#inc\\\nlude \\\n  @<torch/\\\nall.h>",
    '// comment \\\nat::x\n"a\\\nat::x"; @at::y;',
    'R"(a)\\\n" at::x )"; @at::y;',
    "\f\t@at::x;",
]


def marked_places(snippet: str) -> list[str]:
    return [
        f"a.cpp:{number}:{mark.start() - earlier + 1}"
        for number, line in enumerate(snippet.split("\n"), 1)
        for earlier, mark in enumerate(re.finditer("@", line))
    ]


@pytest.mark.parametrize("snippet", SNIPPETS)
def test_reports_exactly_the_marked_places(lint: Lint, snippet: str) -> None:
    expected = marked_places(snippet)
    for newline in ("\n", "\r\n", "\r"):
        result = lint({"a.cpp": snippet.replace("@", "").replace("\n", newline)})
        assert (result.status, result.places) == (1 if expected else 0, expected)


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "latin-1", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
def test_encoding_changes_nothing(lint: Lint, encoding: str) -> None:
    text = "#include <torch/all.h>\r\n/* café\x85 */ at::Tensor t;\r\n"
    assert lint({"a.cu": text.encode(encoding)}).lines == [
        "a.cu:1:10: torch include <torch/all.h>",
        "a.cu:2:13: torch namespace used: at::Tensor",
    ]


def test_checks_sources_and_skips_the_rest(lint: Lint) -> None:
    checked = ["a.c", "b.cuh", "builder/c.hpp", "d.CPP", "e.h.in", "other/torch_backend.h"]
    skipped = ["csrc/torch_backend.h", ".git/a.c", "build/a.c", "x/build/a.c", "a.py", "a.md"]
    environments = ["env/pyvenv.cfg", "env/a.h", "conda/conda-meta/history", "conda/a.h"]
    result = lint(dict.fromkeys(checked + skipped + environments, DIRTY))
    assert result.places == [f"{name}:1:1" for name in checked]


def test_root_may_lie_in_a_skipped_folder(lint: Lint) -> None:
    assert lint({".cache/build/a.c": DIRTY}, ".cache/build").places == ["a.c:1:1"]


def test_looping_and_dangling_links(lint: Lint, tmp_path: Path) -> None:
    (tmp_path / "loop").symlink_to(".")
    (tmp_path / "gone.h").symlink_to("nowhere.h")
    assert lint({"a.c": DIRTY}).places == ["a.c:1:1"]


def test_facades_replace_the_default(lint: Lint) -> None:
    files = dict.fromkeys(["p/torch/a.h", "p/b.h", "p/csrc/torch_backend.h"], DIRTY)
    files["p/user.c"] = '#include "torch/a.h"\n'
    result = lint(files, "p", "--facade", "torch/a.h", "--facade", "p/b.h")
    assert result.places == ["csrc/torch_backend.h:1:1"]


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["nowhere"], "not a folder"),
        (["a.c"], "not a folder"),
        (["docs"], "no C, C++ or CUDA sources"),
        (["--facade", "typo.h"], "typo.h"),
        (["--allowlist", "typo.txt"], "typo.txt"),
        (["--binary", "typo.so"], "typo.so"),
        (["--binary", "docs"], "docs"),
        (["--binary", "a.c"], "not an ELF file"),
        (["--binary", "docs/empty"], "not an ELF file"),
    ],
)
def test_misuse(lint: Lint, args: list[str], cause: str) -> None:
    result = lint({"a.c": DIRTY, "docs/empty": ""}, *args)
    assert (result.status, result.lines) == (2, [])
    assert cause in result.errors


def test_allowlist_excuses_only_its_entries(lint: Lint) -> None:
    files = {"p/src/old one.c": DIRTY, "allow": "\ufeff# to do\r\n\r\n.\\src\\old one.c  # soon\r\n"}
    assert lint(files, "p", "--allowlist", "allow").status == 0
    assert lint({"p/new.c": DIRTY}, "p", "--allowlist", "allow").places == ["new.c:1:1"]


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
def test_allowlist_only_shrinks(lint: Lint, entry: str, reason: str) -> None:
    files = {"old.c": DIRTY, "clean.c": CLEAN, "csrc/torch_backend.h": DIRTY, "allow": f"old.c\n{entry}\n"}
    result = lint(files, "--allowlist", "allow")
    assert (result.status, result.lines) == (1, [f"allow:2:1: allowlist entry {entry} {reason}; remove it"])


def test_github_annotations_are_escaped_and_relative_to_the_checkout(lint: Lint) -> None:
    result = lint({"sub/a,b:c%\n.cpp": '#include "torch/5%.h"'}, "sub", "--format", "github")
    properties = "file=sub/a%2Cb%3Ac%25%0A.cpp,line=1,col=10,title=torch boundary"
    assert result.lines == [f'::error {properties}::torch include "torch/5%25.h"']


def test_github_workspace_wins(lint: Lint, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("GITHUB_WORKSPACE", str(tmp_path / "checkout"))
    result = lint({"checkout/sub/a.c": DIRTY}, "checkout/sub", "--format", "github")
    assert result.lines[0].startswith("::error file=sub/a.c,")


def build_library(folder: Path, code: str) -> bytes:
    if sys.platform != "linux" or not shutil.which("g++"):
        pytest.skip("needs g++ and an ELF platform")
    command = ["g++", "-shared", "-fPIC", "-s", "-x", "c++", "-", "-o", "lib.so"]
    subprocess.run(command, input=code, text=True, cwd=folder, check=True)
    return (folder / "lib.so").read_bytes()


def test_binary_reports_cpp_imports_only(lint: Lint, tmp_path: Path) -> None:
    code = """
        namespace at { struct Tensor { int dim() const; }; void defined_here() {} }
        namespace c10 { struct Error { virtual ~Error(); }; extern int flag; }
        namespace torch { namespace jit { void run(); } }
        namespace mylib { namespace at { void run(); } }
        struct CNN { void at(int); };
        void wrap(const at::Tensor&);
        extern "C" void aoti_torch_get_dim();
        void use(at::Tensor t, CNN n, void (*call)()) {
            c10::flag = t.dim(); torch::jit::run(); wrap(t);
            try { call(); } catch (c10::Error&) {}
            mylib::at::run(); n.at(0); aoti_torch_get_dim();
        }"""
    build_library(tmp_path, code)
    result = lint({"a.c": CLEAN}, "--binary", "lib.so")
    assert result.status == 1
    assert [line.removeprefix("lib.so: imports C++ torch symbol ") for line in result.lines] == [
        "_Z4wrapRKN2at6TensorE",
        "_ZN3c104flagE",
        "_ZN5torch3jit3runEv",
        "_ZNK2at6Tensor3dimEv",
        "_ZTIN3c105ErrorE",
    ]


def test_binary_is_clean_whole_and_misuse_cut_short(lint: Lint, tmp_path: Path) -> None:
    image = build_library(tmp_path, 'extern "C" void aoti_torch_get_dim(); void f() {aoti_torch_get_dim();}')
    assert lint({"a.c": CLEAN}, "--binary", "lib.so").status == 0
    for size in (4, 20, 64, len(image) // 2):
        assert lint({"cut.so": image[:size]}, "--binary", "cut.so").status == 2


def test_binary_32_bit_big_endian(lint: Lint) -> None:
    names = b"\0_ZN2at4onesEv\0"
    symbols = bytes(16) + struct.pack(">IIIBBH", 1, 0, 0, 0x12, 0, 0)
    header = struct.pack(">16sHHIIIII6H", b"\x7fELF\1\2\1", 3, 20, 1, 0, 0, 52, 0, 52, 0, 0, 40, 2, 0)
    dynsym = struct.pack(">10I", 0, 11, 0, 0, 132, len(symbols), 1, 0, 4, 16)
    dynstr = struct.pack(">10I", 0, 3, 0, 0, 164, len(names), 0, 0, 1, 0)
    files = {"a.c": CLEAN, "lib.so": header + dynsym + dynstr + symbols + names}
    assert lint(files, "--binary", "lib.so", "--format", "github").lines == [
        "::error file=lib.so,title=torch boundary::imports C++ torch symbol _ZN2at4onesEv"
    ]
    no_table = header + dynstr + dynstr
    assert "no dynamic symbol" in lint({"lib.so": no_table}, "--binary", "lib.so").errors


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
