"""How the boundary lint tells torch's headers from a project's own."""

import pytest
from lint_samples import CLEAN, DIRTY


@pytest.mark.parametrize(
    "header",
    [
        "third_party/pytorch/aten/src/ATen/ATen.h",
        "third_party/pytorch/c10/util/Half.h",
        "third_party/pytorch/torch/csrc/api/include/torch/nn.h",
        "third_party/pytorch-2.11/torch/custom_class_detail.h",
        "..\\deps\\PyTorch\\aten\\src\\ATen\\ATen.h",
        "deps/pt/c10/util/Half.h",
        "deps/pt/torch/csrc/stable/ops.h",
        "deps/pt/torch/extension.h",
        "../../torch/types.h",
        "../ATen/ATen.h",
        "../include/torch/nn.h",
        "include/torch/nn.h",
        "/opt/lib/site-packages/torch/include/torch/nn.h",
    ],
)
def test_torch_is_found_under_any_prefix(lint, header):
    result = lint({"a.c": f'#include "{header}"\n#include <{header}>\n'})
    assert result.lines == [f'a.c:1:10: torch include "{header}"', f"a.c:2:10: torch include <{header}>"]


@pytest.mark.parametrize(
    "header",
    [
        "mylib/torch/utils.h",
        "mylib/pytorch/csrc/common.h",
        "kernels/aten/add.h",
        "abc10/x.h",
        "my/ATen.h",
        "../torch/util.h",
    ],
)
def test_similar_paths_are_not_torch(lint, header):
    assert lint({"a.c": f'#include "{header}"\n#include <{header}>\n'}).status == 0


@pytest.mark.parametrize(
    ("includer", "include", "file"),
    [
        ("src/a.c", '"torch/util.h"', "src/torch/util.h"),
        ("src/a.c", '"torch/types.h"', "src/torch/types.h"),
        ("src/a.c", '".\\c10\\mine.h"', "src/c10/mine.h"),
        ("src/a.c", '"../torch/utils.h"', "torch/utils.h"),
        ("src/torch/util.c", '"torch/util.h"', "src/torch/util.h"),
        ("src/deep/a.c", '"torch/util.h"', "include/torch/util.h"),
        ("src/a.c", "<mylib/torch/library.h>", "include/mylib/torch/library.h"),
    ],
)
def test_own_header_is_checked_in_place_of_its_include(lint, includer, include, file):
    assert lint({includer: f"#include {include}\n#define H {include}\n#include H\n"}).status == 1
    assert lint({file: CLEAN}).status == 0
    assert lint({file: DIRTY}).places == [f"{file}:1:1"]
    assert lint({}, "--exclude", file).places == [f"{includer}:1:10", f"{includer}:3:10"]


@pytest.mark.parametrize(
    ("includer", "include", "file"),
    [
        ("src/a.c", "<torch/util.h>", "src/torch/util.h"),
        ("src/a.c", '"torch/util.h"', "tests/mocks/torch/util.h"),
        ("src/torch/a.c", '"torch/extension.h"', "src/torch/extension.h"),
        ("src/torch/a.c", '"torch/types.h"', "src/torch/types.h"),
        ("a.c", '"deps/pytorch/aten/src/ATen/ATen.h"', "deps/pytorch/aten/src/ATen/ATen.h"),
        ("a.c", '"libtorch/include/torch/torch.h"', "libtorch/include/torch/torch.h"),
    ],
)
def test_a_namesake_or_a_copy_of_torch_excuses_nothing(lint, includer, include, file):
    assert lint({includer: f"#include {include}\n", file: CLEAN}).places == [f"{includer}:1:10"]


def test_a_folder_above_root_is_not_searched(lint):
    files = {"p/a.c": '#include "torch/util.h"\n', "torch/util.h": CLEAN}
    assert lint(files, "p").places == ["a.c:1:10"]
