import contextlib

import pytest
import torch

import transformer_engine_torch as te
from transformer_engine_torch import _eager_linear, _gemm_ops

pytest.register_assert_rewrite("common")
from common import ENGINES, forced_engine  # noqa: E402

HAS_GPU = torch.cuda.is_available()
POISON_BYTES = 64 << 20


def pytest_report_header():
    gpu = torch.cuda.get_device_name() if HAS_GPU else "no GPU"
    return f"transformer_engine_torch: {te.build_info()}, {gpu}"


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


@pytest.fixture(autouse=True)
def _fresh_state(request):
    """Seeds torch. Fresh CUDA pages read as zero and hide unwritten output, so fills both pools with NaN."""
    torch.manual_seed(0)
    if request.node.get_closest_marker("cuda") and not request.config.getoption("--initcheck"):
        torch.cuda.empty_cache()
        sizes = [POISON_BYTES] + [1 << 19] * 16
        poison = [torch.full((size,), 0xFF, dtype=torch.uint8, device="cuda") for size in sizes]
        del poison


# Operators that end in a product, and which of their arguments it writes.
PRODUCT_OUTPUTS = [
    (_gemm_ops, "_gemm_native", [0]),
    (_eager_linear, "_forward_native", [3]),
    (_eager_linear, "_backward_native", [7, 8]),
]


@pytest.fixture(autouse=True)
def _written_outputs(request, monkeypatch):
    """initcheck does not see TMA stores, so under it a product's output is first filled with NaN."""

    def prefilled(op, places):
        def call(*arguments):
            accumulates = places == [0] and arguments[-4]
            for out in [arguments[place] for place in places if not accumulates]:
                if out is not None:
                    out.data.fill_(torch.nan)
            op(*arguments)

        return call

    for module, name, places in PRODUCT_OUTPUTS if request.config.getoption("--initcheck") else []:
        monkeypatch.setattr(module, name, prefilled(getattr(module, name), places))


def pytest_addoption(parser):
    parser.addoption("--initcheck", action="store_true", help="leave GPU memory unwritten, but for products")
