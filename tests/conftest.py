import contextlib
import gc
import sys
from pathlib import Path

import pytest
import torch

import transformer_engine_torch as te

# Last, so that `benchmarks` is found while the build under test stays ahead of the checkout's package.
sys.path.append(str(Path(__file__).parents[1]))

pytest.register_assert_rewrite("common", "own_modules", "tiny_models")
from common import ENGINES, forced_engine  # noqa: E402
from ranks import Ranks  # noqa: E402

HAS_GPU = torch.cuda.is_available()
POISON_BYTES = 64 << 20
# The operators, and a little of all that stands on them. Each is the start of some tests' ids.
SMOKE = (
    "tests/base/",
    "tests/ops/",
    "tests/plan/",
    "tests/release/",
    "tests/functional/test_gemm.py",
    "tests/functional/test_linear.py",
    "tests/functional/test_quantize.py",
    "tests/functional/test_routing_faults.py",
    "tests/project/test_install.py::test_imports_and_runs",
    "tests/project/test_public_names.py",
)


def pytest_report_header():
    gpu = torch.cuda.get_device_name() if HAS_GPU else "no GPU"
    return f"transformer_engine_torch: {te.build_info()}, {gpu}"


def pytest_itemcollected(item):
    if item.nodeid.startswith(SMOKE):
        item.add_marker("smoke")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not (HAS_GPU and te.build_info()["cuda"]):
        pytest.skip("needs a GPU and a CUDA build")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    """Runs a test on the CPU and on the GPU."""
    return request.param


@pytest.fixture(params=ENGINES)
def engine_device(request):
    """Like `device`, but runs the GPU once for each engine that a product can be made to begin at."""
    device, engine = request.param
    with forced_engine(engine) if device == "cuda" else contextlib.nullcontext():
        yield device


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def ranks(request):
    group = Ranks(request.param)
    yield group
    group.stop()


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def four_ranks(request):
    """On the GPU there is still one."""
    group = Ranks(request.param, cpu_ranks=4)
    yield group
    group.stop()


@pytest.fixture(autouse=True)
def _fresh_state(request):
    """Seeds torch. Fresh CUDA pages read as zero and hide unwritten output, so fills both pools with NaN."""
    torch.manual_seed(0)
    if request.node.get_closest_marker("cuda") and not request.config.getoption("--initcheck"):
        torch.cuda.empty_cache()
        sizes = [POISON_BYTES] + [1 << 19] * 16
        poison = [torch.full((size,), 0xFF, dtype=torch.uint8, device="cuda") for size in sizes]
        del poison


@pytest.fixture(autouse=True)
def _short_collections():
    """Captures leave millions of objects alive, which every full collection would walk for seconds."""
    yield
    gc.collect()
    gc.freeze()


def pytest_addoption(parser):
    parser.addoption("--initcheck", action="store_true", help="leave GPU memory unwritten")


def pytest_unconfigure():
    """Extensions report what is still frozen at exit as leaked."""
    gc.unfreeze()
