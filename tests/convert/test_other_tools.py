"""Other tools on the same model. It keeps its meaning, and `report` claims FP8 only where FP8 runs."""

import copy
import functools
from types import MethodType

import pytest
import torch
from common import EXACT
from stacks import WIDTH, Mlp, convert, converted_names, reasons
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import transformer_engine_torch as te

ALL = ["w1", "w2", "w3"]


def called(model):
    model(torch.randn(5, WIDTH))
    return model


def not_in_fp8(model):
    """The layers for which the report claims no FP8, after a call."""
    return [
        name
        for name, why in reasons(called(model)).items()
        if why.startswith(("not in", "unfused: it was not"))
    ]


def by_weights(self, x):
    return functional.linear(functional.silu(x @ self.w1.weight.T) * self.w3(x), self.w2.weight)


def parameters_of(layer):
    layer = getattr(layer, "inner", layer)
    return layer.weight, layer.bias


def through_a_helper(self, x):
    return self.w3(
        functional.linear(functional.linear(x, *parameters_of(self.w1)), *parameters_of(layer=self.w2))
    )


def through_variables(self, x):
    first = self.w1
    for layer in (first, getattr(self, "w2")):  # noqa: B009
        x = x @ layer.weight.t()
    return self.w3(x)


def from_a_copy(self, x):
    return self.w3(x @ torch.eye(WIDTH))


@pytest.mark.parametrize("forward", [by_weights, through_a_helper, through_variables, from_a_copy])
@pytest.mark.parametrize("way", ["instance", "partial", "class", "patch"])
def test_a_parent_that_bypasses_layers_after_converting(monkeypatch, forward, way):
    mlp = called(convert(Mlp()))
    with monkeypatch.context() as patches:
        if way == "class":
            converted_class, mlp.__class__ = type(mlp), type("Kernel", (nn.Module,), {"forward": forward})
        elif way == "patch":
            patches.setattr(Mlp, "forward", forward)
        else:
            patches.setitem(
                vars(mlp), "forward", (MethodType if way == "instance" else functools.partial)(forward, mlp)
            )
        assert not_in_fp8(mlp) == ["w1", "w2"]
    if way == "class":
        mlp.__class__ = converted_class
    assert (not_in_fp8(mlp), converted_names(mlp)) == ([], ALL)


@pytest.mark.parametrize("forward", [by_weights, through_a_helper, through_variables])
def test_a_parent_that_bypasses_layers_before_converting(forward):
    mlp = Mlp()
    mlp.forward = MethodType(forward, mlp)
    assert converted_names(called(convert(mlp))) == ["w3"]
    assert str(te.report(mlp)).endswith("1 of 3 layers run in FP8")


def test_a_bypass_from_further_up():
    model = convert(nn.Sequential(nn.Sequential(Mlp()), nn.Linear(WIDTH, WIDTH)))
    model[0].forward = lambda x: x @ model[0][0].w1.weight
    assert not_in_fp8(model) == ["0.0.w1", "0.0.w2", "0.0.w3"]


class Switched(Mlp):
    is_fast = False

    def forward(self, x, slowly=False):
        x = functional.linear(x, self.w1.weight) if self.is_fast else self.w1(x)
        return self.w3(self.w2(x) if slowly else functional.linear(x, self.w2.weight))


def test_a_bypass_in_one_branch():
    model = called(convert(Switched()))
    assert converted_names(model) == ["w1", "w3"]
    assert reasons(model)["w2"] == "not in FP8: Switched uses its weight without calling it"
    model.is_fast = True
    model(torch.randn(5, WIDTH), slowly=True)
    assert converted_names(model) == ["w2", "w3"]


def test_a_layer_that_is_called_and_also_bypassed():
    class Twice(Mlp):
        def forward(self, x):
            return self.w1(x) + x @ self.w1.weight

    row = te.report(called(convert(Twice())))[0]
    assert (row.converted, "not in FP8 where Twice multiplies by its weight" in row.reason) == (True, True)


def by_name(self, name, x):
    return getattr(self, name)(x)


def test_a_helper_that_is_called_twice_is_followed_twice():
    mlp = convert(Mlp())
    mlp.forward = lambda x: by_name(mlp, "w1", by_name(mlp, "w3", x))
    assert converted_names(called(mlp)) == ["w1", "w3"]


class Holder:
    def __init__(self, inner):
        self.inner = inner

    def __call__(self, *args, **kwargs):
        return self.inner(*args, **kwargs)


def keep_as_attribute(module):
    module.saved = module.forward
    return MethodType(lambda self, x: self.saved(x), module)


WRAPPERS = {
    "default": lambda module: lambda x, inner=module.forward: inner(x),
    "object": lambda module: Holder(module.forward),
    "attribute": keep_as_attribute,
    "class": lambda module: lambda x: type(module).forward(module, x),
    "no_grad": lambda module: torch.no_grad()(module.forward),
    "checkpoint": lambda module: functools.partial(checkpoint, module.forward, use_reentrant=False),
    "compile": lambda module: torch.compile(module.forward, backend="eager"),
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
@pytest.mark.parametrize("name", ["0", "0.w1"])
def test_a_wrapper_leaves_layers_in_fp8(wrap, name):
    model = convert(nn.Sequential(Mlp()))
    module = model.get_submodule(name)
    module.forward = wrap(module)
    assert len(converted_names(called(model))) == 3


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: setattr(layer, "forward", lambda x: functional.linear(x, layer.weight)),
        lambda layer: setattr(layer, "forward", MethodType(nn.Linear.forward, layer)),
        lambda layer: setattr(layer, "__class__", nn.Linear),
        lambda layer: setattr(layer, "__class__", type("Own", (te.Linear,), {"forward": nn.Linear.forward})),
        lambda layer: setattr(layer, "__class__", type("Own", (nn.Module,), {"forward": nn.Linear.forward})),
    ],
)
def test_a_replaced_layer_is_listed_as_not_in_fp8(change):
    mlp, x = convert(Mlp()), torch.randn(5, WIDTH)
    change(mlp.w2)
    assert torch.equal(mlp.w2(x), functional.linear(x, mlp.w2.weight))
    assert [each.converted for each in te.report(mlp)] == [True, False, True]


def test_a_recipe_without_formats_says_so():
    report = te.report(called(convert(Mlp(), EXACT)))
    assert report[0].reason == "fused: gated_mlp; not in FP8: the recipe has no formats"
    assert str(report).endswith("0 of 3 layers run in FP8")


@pytest.mark.parametrize("converts_first", [False, True])
def test_a_patch_of_nn_linear_runs_and_is_reported(monkeypatch, converts_first):
    original, x, stock = Mlp(), torch.randn(5, WIDTH), nn.Linear.forward
    mlp, built = copy.deepcopy(original), te.Linear(WIDTH, WIDTH)
    expected, expected_of_built = convert(copy.deepcopy(mlp))(x), built(x)
    if converts_first:
        convert(mlp)
    with monkeypatch.context() as patches:
        patches.setattr(nn.Linear, "forward", functools.wraps(stock)(lambda self, x: 2 * stock(self, x)))
        if not converts_first:
            with pytest.warns(UserWarning, match="converted nothing"):
                convert(mlp)
        assert torch.equal(mlp(x), original(x))
        assert converted_names(mlp) == []
        assert all(each.endswith("Linear.forward is patched") for each in reasons(mlp).values())
        assert torch.equal(built(x), expected_of_built)
    assert torch.equal((mlp if converts_first else convert(mlp))(x), expected)


def test_a_wrapper_of_te_linear_runs_in_fp8(monkeypatch):
    mlp, x, stock, calls = convert(Mlp()), torch.randn(5, WIDTH), te.Linear.forward, []
    monkeypatch.setattr(te.Linear, "forward", lambda self, x: calls.append(self) or stock(self, x))
    mlp(x)
    assert (len(calls), converted_names(mlp)) == (3, ALL)


class Halved(torch.Tensor):
    """Holds half of its value, as only `F.linear` knows."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        return 2 * result.as_subclass(torch.Tensor) if function is functional.linear else result


def halve(mlp):
    for layer in mlp.children():
        layer.weight = nn.Parameter((layer.weight.detach() / 2).as_subclass(Halved), requires_grad=False)


def to_int8(mlp):
    quantization = pytest.importorskip("torchao.quantization")
    quantization.quantize_(mlp, quantization.Int8WeightOnlyConfig())


@pytest.mark.parametrize("swap", [halve, to_int8])
def test_a_weight_of_another_library_runs_as_it_would(device, swap):
    original, x = Mlp().to(device), torch.randn(5, WIDTH, device=device)
    mlp = convert(copy.deepcopy(original))
    swap(mlp)
    swap(original)
    assert torch.equal(mlp(x), original(x))
    assert converted_names(mlp) == []
    assert type(mlp.w1.weight).__name__ in reasons(mlp)["w1"]


def cast_by_accelerate(model):
    attach = pytest.importorskip("accelerate.big_modeling").attach_layerwise_casting_hooks
    attach(model, torch.float8_e4m3fn, torch.float32)


def cast_by_diffusers(model):
    pytest.importorskip("diffusers.hooks").apply_layerwise_casting(model, torch.float8_e4m3fn, torch.float32)


@pytest.mark.parametrize("cast", [cast_by_accelerate, cast_by_diffusers])
@pytest.mark.parametrize("trains", [False, True])
def test_layers_under_layerwise_casting(device, cast, trains):
    mlp = Mlp().to(device, torch.float8_e4m3fn).float().requires_grad_(trains)
    reference, x = (
        convert(copy.deepcopy(mlp), fuse=False),
        torch.randn(5, WIDTH, device=device, requires_grad=True),
    )
    cast(convert(mlp))
    gradients = []
    for each in mlp, reference:
        x.grad = None
        each(x).square().sum().backward()
        gradients.append((x.grad, each.w1.weight.grad))
    torch.testing.assert_close(*gradients)
    assert (mlp.w1.weight.dtype, converted_names(mlp)) == (torch.float8_e4m3fn, ALL)
