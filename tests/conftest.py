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


# Operators that end in a product: where each is bound, and which of its arguments the product writes.
PRODUCTS = {
    "gemm": (_gemm_ops, "_gemm_native", ["out"]),
    "linear_forward": (_eager_linear, "_forward_native", ["y"]),
    "linear_backward": (_eager_linear, "_backward_native", ["dx", "dw"]),
}


def _prefilling(operator, call, outputs):
    names = [argument.name for argument in getattr(torch.ops._te_native, operator).default._schema.arguments]

    def prefill_and_call(*arguments):
        named = dict(zip(names, arguments, strict=True))
        for name in [] if named.get("accumulate") else outputs:
            if named[name] is not None:
                named[name].data.fill_(torch.nan)
        call(*arguments)

    return prefill_and_call


@pytest.fixture(autouse=True)
def _written_outputs(request, monkeypatch):
    """initcheck does not see TMA stores, so under it a product's output is first filled with NaN."""
    if request.config.getoption("--initcheck"):
        for operator, (module, binding, outputs) in PRODUCTS.items():
            monkeypatch.setattr(module, binding, _prefilling(operator, getattr(module, binding), outputs))


def pytest_addoption(parser):
    parser.addoption("--initcheck", action="store_true", help="leave GPU memory unwritten, but for products")
