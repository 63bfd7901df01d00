"""The boundary lint's check of a built library."""

import shutil
import struct
import subprocess
import sys
from pathlib import Path

import pytest
from lint_samples import CLEAN


def build_library(folder: Path, code: str) -> bytes:
    if sys.platform != "linux" or not shutil.which("g++"):
        pytest.skip("needs g++ and an ELF platform")
    command = ["g++", "-shared", "-fPIC", "-s", "-x", "c++", "-", "-o", "lib.so"]
    subprocess.run(command, input=code, text=True, cwd=folder, check=True)
    return (folder / "lib.so").read_bytes()


def test_binary_reports_cpp_imports_only(lint, tmp_path: Path) -> None:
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


def test_binary_is_clean_whole_and_misuse_cut_short(lint, tmp_path: Path) -> None:
    image = build_library(tmp_path, 'extern "C" void aoti_torch_get_dim(); void f() {aoti_torch_get_dim();}')
    assert lint({"a.c": CLEAN}, "--binary", "lib.so").status == 0
    for size in (4, 20, 64, len(image) // 2):
        assert lint({"cut.so": image[:size]}, "--binary", "cut.so").status == 2


def test_binary_32_bit_big_endian(lint) -> None:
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


def test_binary_reports_torch_globals(lint, tmp_path):
    code = """
        struct THPDtype; struct THPool;
        extern void* THPVariableClass;
        void* THPDevice_New(int); void take(THPDtype*); void take(THPool*);
        void use() { THPVariableClass = THPDevice_New(0); take((THPDtype*)0); take((THPool*)0); }"""
    build_library(tmp_path, code)
    result = lint({"a.c": CLEAN}, "--binary", "lib.so")
    symbols = [line.split()[-1] for line in result.lines]
    assert symbols == ["THPVariableClass", "_Z13THPDevice_Newi", "_Z4takeP8THPDtype"]
