"""Written-out norms that `convert` runs as one kernel."""

import copy
import pickle

import pytest
import torch
from common import FLOATS, assert_same_bits, leaf, relative_error, step, uneven
from torch import nn

import transformer_engine_torch as te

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


class Centred(Norm):
    def __init__(self):
        super().__init__()
        self.offset = nn.Parameter(torch.randn(WIDTH))

    def forward(self, x):
        centred = x - x.mean(-1, keepdim=True)
        return self.offset + self.weight * centred / torch.sqrt(centred.pow(2).mean(-1, keepdim=True) + 1e-3)


class Unbiased(Centred):
    def forward(self, x):
        return (x - x.mean(-1, keepdim=True)) * (x.var(-1, keepdim=True) + self.eps).rsqrt() * self.weight


class InAMethod(Norm):
    def unit(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps)

    def forward(self, x):
        return (self.unit(x.float()) * self.weight.float()).type_as(x)


class SecondAxis(InAMethod):
    def unit(self, x):
        return x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + self.eps)


class Detached(InAMethod):
    def unit(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps).detach()


class Clamped(InAMethod):
    def unit(self, x):
        return (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps)).clamp(-100, 100)


class OnlyInTraining(InAMethod):
    def forward(self, x):
        return (self.unit(x.float()) * self.weight).type_as(x) if self.training else x


def ran_in_kernel(norm):
    """In its last call."""
    return te.report(norm).fused_norms == ("",)


def converted(norm, **options):
    return te.convert(nn.ModuleList([norm, nn.Linear(WIDTH, WIDTH)]), min_features=0, **options)


@pytest.mark.parametrize("cls", [Norm, RoundedLast, OnePlusWeight, Centred, InAMethod])
@pytest.mark.parametrize(
    "dtypes", [(torch.float32,) * 2, (torch.bfloat16, torch.float32), (torch.float32, torch.bfloat16)]
)
def test_each_formula_keeps_its_values_and_its_dtype(device, cls, dtypes):
    plain = cls().to(device, dtypes[1])
    norm, x = converted(copy.deepcopy(plain))[0], leaf((3, 17, WIDTH), device, dtypes[0])
    dy = torch.randn_like(plain(x))
    results = [step(lambda: each(x), [x, *each.parameters()], dy) for each in (norm, plain)]  # noqa: B023
    assert ran_in_kernel(norm)
    for result, wanted in zip(*results, strict=True):
        assert result.dtype == wanted.dtype
        assert relative_error(result, wanted.double()) < (1e-2 if torch.bfloat16 in dtypes else 1e-5)


def test_later_changes_are_followed(monkeypatch):
    plain, x = InAMethod(), uneven((9, WIDTH), "cpu")
    model = converted(copy.deepcopy(plain))
    changes = [
        (lambda norm: setattr(norm, "eps", 0.5), True),
        (lambda norm: setattr(norm, "weight", nn.Parameter(torch.linspace(1, 2, WIDTH))), True),
        (lambda norm: setattr(norm, "unit", torch.sin), False),
        (lambda norm: delattr(norm, "unit"), True),
        (lambda norm: monkeypatch.setattr(torch, "rsqrt", torch.tanh), False),
        (lambda norm: monkeypatch.undo(), True),
        (lambda norm: monkeypatch.setattr(InAMethod, "unit", Detached.unit), False),
        (lambda norm: monkeypatch.setattr(InAMethod, "forward", RoundedLast.forward), True),
        (lambda norm: monkeypatch.setattr(InAMethod, "forward", OtherAxis.forward), False),
    ]
    for change, stays_fused in changes:
        for norm in plain, model[0]:
            change(norm)
        torch.testing.assert_close(model[0](x), plain(x))
        assert te.report(model).fused_norms == ("0",) * stays_fused


def test_capturing_draws_no_random_numbers():
    norm, x = converted(type("Fresh", (Norm,), {})())[0], torch.randn(3, WIDTH)
    state = torch.get_rng_state()
    norm(x)
    assert ran_in_kernel(norm)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("cls", [Norm, RoundedLast])
def test_a_fused_norm_is_within_one_rounding_of_float64(device, cls, dtype):
    norm = converted(cls()).to(device, dtype)[0]
    x, dy = leaf((3, 17, WIDTH), device, dtype), uneven((3, 17, WIDTH), device, dtype)
    results = step(lambda: norm(x), [x, norm.weight], dy)
    assert ran_in_kernel(norm)
    wide, weight = (each.detach().double().requires_grad_() for each in (x, norm.weight))
    epsilon = norm.eps if cls is Norm else norm.variance_epsilon
    exact = step(lambda: wide / (wide.square().mean(-1, True) + epsilon).sqrt() * weight, [wide, weight], dy)
    for result, wanted in zip(results, exact, strict=True):
        assert result.dtype == dtype
        assert relative_error(result, wanted) < max(torch.finfo(dtype).eps / 2, 1e-6)


@pytest.mark.parametrize("cls", [OtherAxis, EpsilonOutside, Unbiased, SecondAxis, Detached])
def test_any_other_formula_runs_as_written(cls):
    plain, x = cls(), uneven((3, 17, WIDTH), "cpu")
    norm = converted(copy.deepcopy(plain))[0]
    assert_same_bits(norm(x), plain(x))
    assert not ran_in_kernel(norm)


@pytest.mark.parametrize("cls", [NeverRounded, InPlace, Clamped, OnlyInTraining])
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_norm_among_other_code_keeps_its_meaning(cls, training, dtype):
    plain, x = cls().train(training), 50 * uneven((3, 17, WIDTH), "cpu", dtype)
    inputs = x.clone(), x.clone()
    results = converted(copy.deepcopy(plain))[0](inputs[0]), plain(inputs[1])
    torch.testing.assert_close((results[0], inputs[0]), (results[1], inputs[1]), rtol=0.02, atol=1e-4)


def test_calls_that_the_kernel_would_change_run_as_written(device):
    plain = Norm().to(device)
    norm = converted(copy.deepcopy(plain))[0]
    for x in uneven((5, WIDTH), device, torch.float64), uneven((5, 1), device), uneven((0, WIDTH), device):
        torch.testing.assert_close(norm(x), plain(x))
        assert not ran_in_kernel(norm) or x.shape[-1] == 1


def test_autocast_keeps_the_output_dtype(device):
    for dtype in torch.float32, torch.bfloat16:
        norm = converted(Norm()).to(device, dtype)[0]
        with torch.autocast(device, torch.bfloat16):
            assert norm(uneven((5, WIDTH), device, dtype)).dtype == dtype
        assert ran_in_kernel(norm)


def test_only_norms_beside_converted_layers_are_fused():
    model = nn.Sequential(*(nn.Sequential(Norm(), nn.Linear(WIDTH, WIDTH)) for _ in range(2)), Norm())
    te.convert(model, filter_fn=lambda module, name: name == "1.1")
    model(torch.randn(3, WIDTH))
    assert te.report(model).fused_norms == ("1.0", "2")
    assert "norms that run as one kernel: 2" in str(te.report(model))


def test_fusing_survives_copying_and_can_be_undone():
    model = converted(Norm())
    for each in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        each[0](torch.randn(3, WIDTH))
        assert te.report(each).fused_norms == ("0",)
    assert type(te.convert(model, fuse=False)[0]) is Norm
    assert type(te.convert(model)[0]) is not Norm
    assert type(te.revert(model)[0]) is Norm


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_neighbour_is_passed_over():
    scripted = torch.jit.script(nn.Sequential(Norm(), nn.Linear(WIDTH, WIDTH)))
    model, x = nn.Sequential(scripted, nn.Linear(WIDTH, WIDTH)), torch.randn(3, WIDTH)
    te.convert(model, min_features=0)
    assert [(layer.name, layer.converted) for layer in te.report(model)] == [("1", True)]
    assert not torch.equal(model(x), te.revert(model)(x))


@pytest.mark.heavy
def test_a_fused_norm_compiles_whole(device):
    torch.compiler.reset()
    norm = converted(Norm()).to(device)[0]
    compiled = torch.compile(norm, fullgraph=True, backend="aot_eager")
    for tokens in 32, 17, 100:
        x, dy = leaf((tokens, WIDTH), device), uneven((tokens, WIDTH), device)
        results = [step(lambda: call(x), [x, norm.weight], dy) for call in (compiled, norm)]  # noqa: B023
        torch.testing.assert_close(*results)
