"""What the boundary lint reports in one source file."""

import re
from pathlib import Path

import pytest
import torch
from lint_samples import DIRTY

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
    "#if __has_include_next(@<ATen/ATen.h>)\n#endif",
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
    "@HANDLE_TH_ERRORS @CAFFE_ENFORCE_EQ(a, b); @STD_CUDA_CHECK(e); @END_HANDLE_TH_ERRORS_PYBIND",
    # Globals
    "@THPVariable_Wrap(t); @THPVariable_Unpack(o); (@THPVariable*)o; @THPVariableClass;",
    "@THPDtypeType; @getTHPDtype(t); @THPObjectPtr p; @THCPStream* s; @THPSize_New(t);",
    "@THPUtils_packInt64(1); @THPException_FatalError; @THPQScheme_New(q); THPOOL_DEBUG;",
    "@THCState* s; @THCudaCheck(e); @THCudaTensor_data(s, t); @THFloatTensor* f; @AOTInductorModelRun(m);",
    "THP_SIZE; THPMode m; THPSize s; THPool p; ETHPort_open(); MyTHPVariable v; THREAD_COUNT; THC; PATH_MAX;",
    # Include guards
    "#ifndef TORCH_EXT_OPS_H_INCLUDED\n#define TORCH_EXT_OPS_H_INCLUDED\n#endif",
    "#ifndef TORCH_EXT_OPS\n#define TORCH_EXT_OPS\n@TORCH_CHECK(x);\n#endif  // TORCH_EXT_OPS",
    "// c\n#pragma once\n# if !defined( C10_SHIM_INC )\n\n# define C10_SHIM_INC 1 // c\n#include <a>\n#endif",
    "#include <a>\n#if ! defined _TORCH_X_\n#pragma once\n#define _TORCH_X_\nint x;\n#endif\nint y;",
    "#ifndef TORCH_OPS_HXX\n#error include ops.hxx first\n#endif\n#ifdef TORCH_OPS_INCLUDED\n#endif",
    "#ifndef @TORCH_API\n#define @TORCH_API\n#endif\n#ifndef @C10_API\n#define @C10_API\n#else\n#endif",
    "#ifndef @TORCH_CHECK\n#define @TORCH_CHECK(x)\nint x;\n#endif",
    "#ifndef @TORCH_TARGET_VERSION\n#define @TORCH_TARGET_VERSION 0x020a\nint x;\n#endif",
    "#ifndef @TORCH_A\n#define @TORCH_AB\nint x;\n#endif",
    "#ifndef TORCH_API\n#define TORCH_API\n@TORCH_API void f();\n#endif",
    # Comments and literals
    '\\" @at::x \\" \'a\' @at::y\n"at::z" \\\' @at::w "at::v"',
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
def test_reports_exactly_the_marked_places(lint, snippet: str) -> None:
    expected = marked_places(snippet)
    for newline in ("\n", "\r\n", "\r"):
        result = lint({"a.cpp": snippet.replace("@", "").replace("\n", newline)})
        assert (result.status, result.places) == (1 if expected else 0, expected)


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le"]
)
def test_encoding_changes_nothing(lint, encoding: str) -> None:
    text = "#include <torch/all.h>\r\n/* café\x85 */ at::Tensor t;\r\n"
    assert lint({"a.cu": text.encode(encoding)}).lines == [
        "a.cu:1:10: torch include <torch/all.h>",
        "a.cu:2:13: torch namespace used: at::Tensor",
    ]


def test_bytes_that_are_not_utf8_hide_nothing(lint) -> None:
    result = lint({"a.cu": "/* café*/ at::Tensor t;\n".encode("latin-1")})
    assert result.lines == ["a.cu:1:11: torch namespace used: at::Tensor"]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "utf-32"])
def test_wide_text_that_is_cut_short_is_still_read(lint, encoding: str) -> None:
    result = lint({"a.cu": "at::Tensor t;\n".encode(encoding)[:-1]})
    assert result.lines == ["a.cu:1:1: torch namespace used: at::Tensor"]


@pytest.mark.parametrize(
    ("piece", "count"),
    [
        ('\\"', 40_000),
        ("\\'", 40_000),
        ("\\'\\\"", 20_000),
        ("AT__TYPES_", 40_000),
        ("{\n#if A\n", 20_000),
        ("at ::", 10_000),
    ],
)
def test_a_vast_line_is_read_to_its_end(lint, piece, count):
    """A quadratic scan would take minutes over each of these."""
    assert lint({"a.c": piece * count + "$\n" + DIRTY}).lines[-1].endswith("at::Tensor")


def test_every_function_of_the_stable_c_shim_is_known(lint):
    if torch.__version__ >= "2.17":
        pytest.skip("the lint lists the shim up to torch 2.16")
    folder = Path(torch.__file__).parent / "include/torch/csrc/stable/c"
    headers = "".join(path.read_text() for path in folder.glob("*.h"))
    names = sorted(set(re.findall(r"\b(torch_\w+)\(", headers)))
    assert "torch_call_dispatcher" in names
    assert [line.split()[-1] for line in lint({"a.c": "\n".join(names)}).lines] == names
