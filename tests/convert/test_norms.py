"""RMS norms that `convert` runs as one kernel."""

import copy
import pickle

import pytest
import torch
from common import FLOATS, assert_same_bits, leaf, relative_error, step, uneven
from torch import nn
from torch.nn import functional

import transformer_engine_torch as te
from transformer_engine_torch._convert import norms

WIDTH = 48


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(WIDTH) + 0.5)
        self.eps, self.variance_epsilon = 0.25, 0.0625

    def forward(self, x):
        wide = x.float()
        return (wide * (wide.pow(2).mean(-1, keepdim=True) + self.eps).rsqrt()).type_as(x) * self.weight


class RoundedLast(Norm):
    def forward(self, x):
        wide = x.to(torch.float32)
        factor = torch.rsqrt(self.variance_epsilon + wide.pow(2).mean(dim=-1, keepdim=True))
        return (self.weight * (factor * wide)).to(x.dtype)


class OtherAxis(Norm):
    def forward(self, x):
        wide = x.float()
        return (wide * (wide.pow(2).mean(0, keepdim=True) + self.eps).rsqrt()).type_as(x) * self.weight


class EpsilonOutside(Norm):
    def forward(self, x):
        wide = x.float()
        return (wide * (wide.pow(2).mean(-1, keepdim=True).rsqrt() + self.eps)).type_as(x) * self.weight


class OnePlusWeight(Norm):
    def forward(self, x):
        wide = x.float()
        return (wide * (wide.pow(2).mean(-1, keepdim=True) + self.eps).rsqrt()).type_as(x) * (1 + self.weight)


class NeverRounded(Norm):
    def forward(self, x):
        wide = x.float()
        return wide * (wide.pow(2).mean(-1, keepdim=True) + self.eps).rsqrt() * self.weight


class InPlace(Norm):
    def forward(self, x):
        wide = x.float()
        wide *= (wide.pow(2).mean(-1, keepdim=True) + self.eps).rsqrt()
        return wide.type_as(x) * self.weight


class Logging(Norm):
    def forward(self, x):
        self.log(x)
        wide = x.float()
        return (wide * (wide.pow(2).mean(-1, keepdim=True) + self.eps).rsqrt()).type_as(x) * self.weight


@pytest.fixture
def kernel_calls(monkeypatch):
    """Fuses on the CPU too, and lists the calls of torch's kernel."""
    calls, kernel = [], functional.rms_norm
    monkeypatch.setattr(norms, "FUSING_DEVICES", ("cpu", "cuda"))
    monkeypatch.setattr(functional, "rms_norm", lambda *arguments: calls.append(1) or kernel(*arguments))
    return calls


def converted(norm, **options):
    return te.convert(nn.Sequential(norm, nn.Linear(WIDTH, WIDTH)), min_features=0, **options)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("cls", [Norm, RoundedLast])
def test_a_fused_norm_is_within_one_rounding_of_float64(device, kernel_calls, cls, dtype):
    norm = converted(cls()).to(device, dtype)[0]
    x, dy = leaf((3, 17, WIDTH), device, dtype), uneven((3, 17, WIDTH), device, dtype)
    results = step(lambda: norm(x), [x, norm.weight], dy)
    assert len(kernel_calls) == 1
    wide, weight = (each.detach().double().requires_grad_() for each in (x, norm.weight))
    epsilon = norm.eps if cls is Norm else norm.variance_epsilon
    exact = step(lambda: wide / (wide.square().mean(-1, True) + epsilon).sqrt() * weight, [wide, weight], dy)
    for result, wanted in zip(results, exact, strict=True):
        assert result.dtype == dtype
        assert relative_error(result, wanted) < max(torch.finfo(dtype).eps / 2, 1e-6)


@pytest.mark.parametrize("cls", [OtherAxis, EpsilonOutside, OnePlusWeight, NeverRounded, InPlace, Logging])
def test_any_other_formula_is_left_alone(cls):
    model = converted(cls())
    assert type(model[0]) is cls
    assert te.report(model).fused_norms == ()


def test_calls_that_the_kernel_would_change_run_as_written(device, kernel_calls):
    plain = Norm().to(device)
    norm = converted(copy.deepcopy(plain))[0]
    for x in uneven((5, WIDTH), device, torch.bfloat16), uneven((5, 1), device), uneven((0, WIDTH), device):
        assert_same_bits(norm(x), plain(x))
    x = uneven((5, WIDTH), device)
    assert_same_bits(norm(x=x), plain(x))
    assert not kernel_calls


def test_autocast_keeps_the_output_dtype(device, kernel_calls):
    for dtype in torch.float32, torch.bfloat16:
        norm = converted(Norm()).to(device, dtype)[0]
        with torch.autocast(device, torch.bfloat16):
            assert norm(uneven((5, WIDTH), device, dtype)).dtype == dtype
    assert len(kernel_calls) == 2


def test_on_the_cpu_the_bits_stay():
    plain, x = Norm().bfloat16(), uneven((9, WIDTH), "cpu", torch.bfloat16)
    assert_same_bits(converted(copy.deepcopy(plain))[0](x), plain(x))


def test_only_norms_beside_converted_layers_are_fused():
    model = nn.Sequential(*(nn.Sequential(Norm(), nn.Linear(WIDTH, WIDTH)) for _ in range(2)), Norm())
    te.convert(model, filter_fn=lambda module, name: name == "1.1")
    assert te.report(model).fused_norms == ("1.0", "2")
    assert "RMS norms fused on CUDA: 2" in str(te.report(model))


def test_fusing_survives_copying_and_can_be_undone():
    model = converted(Norm())
    for each in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert te.report(each).fused_norms == ("0",)
    assert type(te.convert(model, fuse=False)[0]) is Norm
    assert type(te.convert(model)[0]) is not Norm
    assert type(te.revert(model)[0]) is Norm


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_neighbour_is_passed_over():
    scripted = torch.jit.script(nn.Sequential(Norm(), nn.Linear(WIDTH, WIDTH)))
    model, x = converted(scripted), torch.randn(3, WIDTH)
    assert [(layer.name, layer.converted) for layer in te.report(model)] == [("1", True)]
    assert not torch.equal(model(x), te.revert(model)(x))


@pytest.mark.heavy
def test_a_fused_norm_compiles_whole(device, monkeypatch):
    monkeypatch.setattr(norms, "FUSING_DEVICES", (device,))
    torch.compiler.reset()
    norm = converted(Norm()).to(device)[0]
    compiled = torch.compile(norm, fullgraph=True, backend="aot_eager")
    for tokens in 32, 17, 100:
        x, dy = leaf((tokens, WIDTH), device), uneven((tokens, WIDTH), device)
        results = [step(lambda: call(x), [x, norm.weight], dy) for call in (compiled, norm)]  # noqa: B023
        torch.testing.assert_close(*results)
