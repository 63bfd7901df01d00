"""Choosing layers, swapping their classes, and storing the result."""

import copy
import gc
import pickle
import pickletools
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
from common import RECIPES, through_pickle, through_torch_save
from stacks import NOT_CALLED_YET, WIDTH, Mlp, Tagged, convert, converted_names, reasons, stack
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrize

import transformer_engine_torch as te


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Bypassing(nn.Module):
    def __init__(self):
        super().__init__()
        self.read, self.called = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def project(self, x):
        return functional.linear(x, self.read.weight, self.read.bias)

    def forward(self, x):
        return self.called(self.project(x).to(self.called.weight.dtype))


@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
def test_a_converted_root_is_te_linear(device, recipe):
    layer = nn.Linear(WIDTH, 48, device=device)
    built = te.Linear(WIDTH, 48, device=device, recipe=recipe)
    built.load_state_dict(layer.state_dict())
    x = torch.randn(3, 5, WIDTH, device=device)
    assert convert(layer, recipe) is layer
    assert type(layer) is te.Linear
    assert torch.equal(layer(x), built(x))
    assert te.report(layer) == [
        te.LayerReport("", True, recipe, "unfused: no pattern matches the code around it")
    ]


def test_default_rules_and_the_table():
    class Model(nn.ModuleDict):
        def get_output_embeddings(self):
            return self["out"]

    layers = {name: nn.Linear(1024, 1024, device="meta") for name in ("big", "out", "lm_head", "router")}
    layers["gate"] = nn.Linear(1024, 2048, device="meta")
    model = nn.Sequential(Model({**layers, "small": nn.Linear(4096, 1023, device="meta")}))
    assert set(reasons(model).values()) == {"not converted"}
    assert reasons(te.convert(model)) == {
        "0.big": NOT_CALLED_YET,
        "0.out": "output head",
        "0.lm_head": "output head",
        "0.router": "router",
        "0.gate": "router",
        "0.small": "smaller side 1023 is under min_features=1024",
    }
    lines = str(te.report(model)).splitlines()
    assert lines[1].split()[:2] == ["0.big", "Float8TokenScaling"]
    assert lines[-1] == "1 of 6 layers run in FP8"
    assert pickle.loads(pickle.dumps(te.report(model))) == te.report(model)


def test_a_filter_replaces_the_default_rules_but_not_safety():
    model = nn.ModuleDict({"lm_head": nn.Linear(4, 4), "own": Doubling(4, 4), "other": nn.Linear(4, 4)})
    te.convert(model, filter_fn=lambda module, name: name != "other")
    assert reasons(model) == {
        "lm_head": NOT_CALLED_YET,
        "own": "Doubling has its own forward",
        "other": "refused by filter_fn",
    }


def replaced_forward():
    layer = nn.Linear(4, 4)
    layer.forward = lambda x: x
    return layer


def subclassed_weight():
    class Packed(nn.Parameter):
        pass

    layer = nn.Linear(4, 4)
    layer.weight = Packed(layer.weight.data)
    return layer


def own_recipe():
    layer = nn.Linear(4, 4)
    layer.recipe = "soup"
    return layer


def registered_subclass():
    class Registered(nn.Linear):
        def __init_subclass__(cls):
            raise AssertionError

    return Registered(4, 4)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: nn.LazyLinear(4), "lazy"),
        (lambda: nn.Linear(4, 4, dtype=torch.float64), "weight is torch.float64"),
        (replaced_forward, "forward was replaced"),
        (subclassed_weight, "weight is a Packed"),
        (own_recipe, "own attribute"),
        (registered_subclass, "cannot be subclassed"),
    ],
)
def test_unsafe_layers_are_skipped_and_converting_nothing_warns(make, reason):
    model = make()
    classes = [type(module) for module in model.modules()]
    with pytest.warns(UserWarning, match="converted nothing"):
        te.convert(model, filter_fn=lambda module, name: True)
    (layer,) = te.report(model)
    assert (layer.converted, layer.recipe) == (False, None)
    assert reason in layer.reason
    assert [type(module) for module in model.modules()] == classes


def test_a_parent_that_bypasses_a_layer():
    model = convert(Bypassing())
    model(torch.randn(3, WIDTH))
    assert converted_names(model) == ["called"]


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"recipe": te.Float8RowScaling}, TypeError, "recipe"),
        ({"recipe": "fp8"}, TypeError, "recipe"),
        ({"min_features": 1.5}, TypeError, "min_features"),
        ({"min_features": -1}, ValueError, "min_features"),
        ({"filter_fn": "w1"}, TypeError, "filter_fn"),
        ({"fuse": "no"}, TypeError, "fuse"),
        ({"filter_fn": lambda module, name: {"0": True}[name]}, KeyError, "2"),
    ],
)
def test_bad_arguments_change_nothing(options, error, text):
    model = stack()
    with pytest.raises(error, match=text):
        te.convert(model, **{"min_features": 1, **options})
    assert set(reasons(model).values()) == {"not converted"}


@pytest.mark.parametrize("function", [te.convert, te.revert, te.report])
def test_the_model_must_be_a_module(function):
    with pytest.raises(TypeError, match="model is a list"):
        function([nn.Linear(4, 4)])


def test_revert_restores_classes_attributes_and_outputs(device):
    model, x = stack(device), torch.randn(7, WIDTH, device=device)
    before, expected = [(type(each), set(vars(each))) for each in model.modules()], model(x)
    convert(model, te.DelayedScaling())(x).sum().backward()
    assert not torch.equal(model(x), expected)
    assert te.revert(model) is model
    assert [(type(each), set(vars(each))) for each in model.modules()] == before
    assert torch.equal(model(x), expected)


def test_revert_gives_a_built_te_linear_its_recipe_back():
    layer = convert(te.Linear(4, 4, recipe=te.Float8RowScaling()), te.Float8BlockScaling())
    assert layer.recipe == te.Float8BlockScaling()
    assert te.report(te.revert(layer)) == [te.LayerReport("", True, te.Float8RowScaling(), NOT_CALLED_YET)]


def test_revert_warns_of_a_wrapper_that_holds_the_fp8_forward():
    model = convert(stack())
    inner = model[0].forward
    model[0].forward = lambda x: inner(x)
    with pytest.warns(UserWarning, match="left"):
        te.revert(model)
    model(torch.randn(3, WIDTH))
    assert converted_names(model) == ["0"]
    del model[0].forward
    assert converted_names(te.revert(model)) == []


def test_converting_again_sets_the_recipe_and_clears_the_history():
    model = convert(stack(), te.DelayedScaling())
    model(torch.randn(4, WIDTH)).sum().backward()
    assert model[0]._amax_history is not None
    te.convert(model, te.Float8RowScaling())
    assert model[0]._amax_history is None
    assert {layer.recipe for layer in te.report(model)} == {te.Float8RowScaling()}
    te.convert(model, te.Float8BlockScaling(), filter_fn=lambda module, name: name == "0")
    assert [layer.recipe for layer in te.report(model)] == [te.Float8BlockScaling()] + [
        te.Float8RowScaling()
    ] * 4


def test_a_subclass_keeps_its_behaviour():
    layer, x = convert(Tagged(WIDTH)), torch.randn(3, WIDTH)
    assert isinstance(layer, Tagged)
    assert isinstance(layer, te.Linear)
    assert repr(layer) == "Tagged(tagged)"
    assert type(layer) is type(convert(Tagged(4)))
    assert torch.equal(layer(x), te.linear(x, layer.weight, layer.bias))


def test_a_shared_layer_is_one_candidate_under_all_its_names():
    shared, head = nn.Linear(4, 4), nn.Linear(4, 4)
    model = convert(nn.ModuleDict({"a": shared, "b": shared, "c": head, "lm_head": head}))
    assert reasons(model) == {"a": NOT_CALLED_YET, "c": "output head"}


def test_ties_hooks_and_an_earlier_optimizer_survive(device):
    model = stack(device)
    model[2].weight = model[0].weight
    parameters, calls = list(model.parameters()), []
    before = [each.detach().clone() for each in parameters]
    model[0].register_forward_hook(lambda *arguments: calls.append(1))
    optimizer = torch.optim.SGD(parameters, lr=0.1)
    convert(model)(torch.randn(9, WIDTH, device=device)).sum().backward()
    optimizer.step()
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert model[2].weight is model[0].weight
    assert calls == [1]
    assert not any(torch.equal(old, new) for old, new in zip(before, parameters, strict=True))


def test_a_frozen_weight_with_a_trained_bias(device):
    layer = nn.Linear(WIDTH, WIDTH, device=device)
    layer.weight.requires_grad_(False)
    convert(layer)(torch.randn(9, WIDTH, device=device)).sum().backward()
    assert layer.weight.grad is None
    assert torch.equal(layer.bias.grad, torch.full_like(layer.bias, 9))


def test_converting_on_the_meta_device(device):
    source, x = convert(stack(device)), torch.randn(5, WIDTH, device=device)
    model = convert(stack("meta")).to_empty(device=device)
    model.load_state_dict(source.state_dict())
    assert torch.equal(model(x), source(x))


def test_float32_weights_under_autocast(device):
    model, x = stack(device), torch.randn(64, WIDTH, device=device)
    with torch.autocast(device, torch.bfloat16):
        expected, y = model(x), convert(model)(x)
    y.sum().backward()
    assert y.dtype == expected.dtype
    assert (y - expected).norm() < 0.2 * expected.norm()
    assert {each.grad.dtype for each in model.parameters()} == {torch.float32}


@pytest.mark.parametrize("converts_first", [False, True])
def test_parametrizations(converts_first):
    layer, x = nn.Linear(WIDTH, WIDTH), torch.randn(5, WIDTH)
    parametrize.register_parametrization(convert(layer) if converts_first else layer, "weight", nn.Tanh())
    assert torch.equal(convert(layer)(x), te.linear(x, layer.weight, layer.bias))
    assert torch.equal(copy.deepcopy(layer)(x), layer(x))
    assert torch.equal(te.revert(layer)(x), functional.linear(x, layer.weight, layer.bias))
    parametrize.remove_parametrizations(convert(layer), "weight")
    assert type(layer) is te.Linear


def test_converting_does_not_advance_a_spectral_norm():
    layer = nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH))
    before = copy.deepcopy(layer.state_dict())
    te.report(convert(layer))
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("converts_first", [False, True])
def test_accelerate_hooks(converts_first):
    hooks = pytest.importorskip("accelerate.hooks")
    model, x = stack(), torch.randn(5, WIDTH)
    plain, expected = model(x), convert(copy.deepcopy(model))(x)
    unfused = convert(copy.deepcopy(model), fuse=False)(x)
    for module in (convert(model) if converts_first else model).modules():
        hooks.add_hook_to_module(module, hooks.ModelHook())
    torch.testing.assert_close(convert(model)(x), unfused)
    assert reasons(model)["3.w1"].startswith("unfused: w1 is hooked")
    assert torch.equal(te.revert(model)(x), plain)
    hooks.remove_hook_from_module(model, recurse=True)
    torch.testing.assert_close(convert(model)(x), expected)


def test_state_dicts_move_both_ways(device, tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    plain, model = stack(device), convert(stack(device), te.DelayedScaling())
    model(torch.randn(4, WIDTH, device=device)).sum().backward()
    assert list(model.state_dict()) == list(plain.state_dict())
    assert {type(each) for each in model.state_dict().values()} == {torch.Tensor}
    safetensors.save_file(model.state_dict(), tmp_path / "model.safetensors")
    plain.load_state_dict(safetensors.load_file(tmp_path / "model.safetensors"), strict=True)
    torch.testing.assert_close(plain.state_dict(), model.state_dict(), rtol=0, atol=0)
    torch.save(model.state_dict(), tmp_path / "model.pt")
    other = convert(stack(device))
    other.load_state_dict(torch.load(tmp_path / "model.pt", weights_only=True), strict=True)
    torch.testing.assert_close(other.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_pickle, through_torch_save])
def test_copies_stay_converted_and_revert_alone(device, duplicate):
    model, x = stack(device), torch.randn(5, WIDTH, device=device)
    plain = model(x)
    other = duplicate(convert(model, te.Float8RowScaling()))
    assert te.report(other) == te.report(model)
    assert torch.equal(other(x), model(x))
    assert torch.equal(te.revert(other)(x), plain)
    assert len(converted_names(model)) == 5


def test_a_pickle_names_only_the_top_level_package():
    data = pickle.dumps(convert(stack(), te.DelayedScaling()), protocol=2)
    modules = {argument.split()[0] for op, argument, _ in pickletools.genops(data) if op.name == "GLOBAL"}
    assert {name for name in modules if name.startswith(te.__name__)} == {te.__name__}


@pytest.mark.heavy
def test_a_fresh_process_loads_a_model_without_importing_transformers(tmp_path):
    model, x = convert(stack()), torch.randn(5, WIDTH)
    torch.save((model, x, model(x), str(te.report(model))), tmp_path / "model.pt")
    script = (
        "import sys, torch; sys.path[:0] = sys.argv[2:]\n"
        "model, x, y, table = torch.load(sys.argv[1], weights_only=False)\n"
        "import transformer_engine_torch as te\n"
        "assert torch.equal(model(x), y) and str(te.report(model)) == table\n"
        "te.convert(te.revert(model), min_features=1)\n"
        "assert 'transformers' not in sys.modules\n"
    )
    paths = [Path(__file__).parents[1] / "support", Path(te.__file__).parents[1]]
    assert subprocess.run([sys.executable, "-c", script, tmp_path / "model.pt", *paths]).returncode == 0


@pytest.fixture
def mesh(device):
    """One rank, with no communication."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    yield init_device_mesh(device, (1,))
    torch.distributed.destroy_process_group()


@pytest.mark.heavy
@pytest.mark.parametrize("converts_first", [False, True])
def test_fully_shard(device, mesh, converts_first):
    from torch.distributed.fsdp import FSDPModule, fully_shard

    model, x = stack(device), torch.randn(5, WIDTH, device=device)
    plain, reference = model(x), convert(copy.deepcopy(model))
    for layer in reference[0], reference[2]:
        layer.register_forward_hook(lambda *arguments: None)
    if converts_first:
        convert(model)
    for module in (model[0], model[2], model[3], model):
        fully_shard(module, mesh=mesh)
    y = convert(model)(x)
    y.sum().backward()
    assert torch.equal(y, reference(x))
    assert te.report(model) == te.report(reference)
    assert torch.equal(te.revert(model)(x), plain)
    assert all(isinstance(model[index], FSDPModule) for index in (0, 2, 3))


@pytest.mark.heavy
@pytest.mark.parametrize("converts_first", [False, True])
def test_tensor_parallel_layers_convert_and_run_unfused(device, mesh, converts_first):
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    mlp, x = Mlp().to(device), torch.randn(5, WIDTH, device=device)
    expected = convert(copy.deepcopy(mlp), fuse=False)(x)
    plan = {"w1": ColwiseParallel(), "w3": ColwiseParallel(), "w2": RowwiseParallel()}
    parallelize_module(convert(mlp) if converts_first else mlp, mesh, plan, src_data_rank=None)
    assert torch.equal(convert(mlp)(x), expected)
    assert reasons(mlp)["w1"].startswith("unfused")


def test_converting_keeps_no_class_alive():
    def use_local_classes():
        class Layer(nn.Linear):
            pass

        class Recipe(te.Float8RowScaling):
            pass

        class Norm(nn.Module):
            def forward(self, x):
                wide = x.float()
                return (wide * (wide.pow(2).mean(-1, True) + self.eps).rsqrt()).type_as(x) * self.weight

        class Gated(Mlp):
            def forward(self, x):
                return self.w2(functional.silu(self.w1(x)) * self.w3(x))

        class Doubled(nn.Linear):
            def forward(self, x):
                return 2 * super().forward(x)  # This function's closure holds its class.

        class Tracked(torch.Tensor):
            pass

        norm = Norm()
        norm.eps, norm.weight = 1e-6, nn.Parameter(torch.ones(WIDTH))
        model = convert(nn.Sequential(norm, Layer(WIDTH, WIDTH), Gated(), Doubled(WIDTH, WIDTH)), Recipe())
        model[1](torch.ones(3, WIDTH).as_subclass(Tracked)).sum().backward()
        assert type(model[0]) is not Norm
        assert type(model[2]) is not Gated
        return [weakref.ref(each) for each in (Layer, Recipe, Norm, Gated, Doubled, Tracked, Gated.forward)]

    references = use_local_classes()
    gc.collect()
    assert [each() for each in references] == [None] * len(references)
