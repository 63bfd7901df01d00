"""Which recipes are taken, and what each lets one token learn from the others."""

import functools
import pickle

import pytest
import reference
import torch
from common import (
    EXACT,
    FLOATS,
    RECIPES,
    STATELESS,
    assert_near,
    assert_same_bits,
    leaf,
    relative_error,
    step,
    through_pickle,
    uneven,
)
from format_recipes import PAIRS, recipe_of
from torch import nn

import transformer_engine_torch as te


class Bare(te.recipe.Recipe):
    pass


@pytest.mark.parametrize("recipe", [te.recipe.Recipe(), Bare()], ids=["base", "subclass"])
def test_a_recipe_without_formats_is_refused_where_it_is_given(recipe):
    x, model = torch.ones(4, 4), nn.Sequential(nn.Linear(4, 4))
    for use in (
        lambda: te.Linear(4, 4, recipe=recipe),
        lambda: te.GroupedLinear(2, 4, 4, recipe=recipe),
        lambda: te.linear(x, x, recipe=recipe),
        lambda: te.support(recipe, "cpu"),
        lambda: te.convert(model, recipe, min_features=0),
    ):
        with pytest.raises(TypeError, match=f"recipe is a bare {type(recipe).__name__}.*te.FormatRecipe"):
            use()
    assert type(model[0]) is nn.Linear


class CausalBlock(nn.Module):
    def __init__(self, width=160):
        super().__init__()
        self.qkv, self.up, self.down = nn.Linear(width, 3 * width), nn.Linear(width, 96), nn.Linear(96, width)

    def forward(self, x):
        x = nn.functional.scaled_dot_product_attention(*self.qkv(x).chunk(3, -1), is_causal=True)
        return self.down(self.up(x).relu())


@pytest.mark.parametrize("others", [(0, slice(8, None)), 1], ids=["later tokens", "batch mate"])
@pytest.mark.parametrize("name", RECIPES)
def test_only_per_tensor_scales_let_other_tokens_in(device, name, others):
    model = te.convert(CausalBlock().to(device), RECIPES[name], min_features=0)
    x = torch.randn(2, 16, 160, device=device)
    changed = x.clone()
    changed[others] *= 3
    with torch.no_grad():
        change = relative_error(model(changed)[0, :8], model(x)[0, :8].double())
    assert 0.01 < change < 0.15 if name in ("current", "delayed") else change == 0


@pytest.mark.parametrize("sizes", [None, [24, 0, 40]], ids=["dense", "grouped"])
def test_float8_backward_rounds_only_the_gradient_gemms(device, sizes):
    recipe, dy = through_pickle(te.Float8Backward()), uneven((64, 48), device)
    x, weight = leaf((64, 32), device), leaf((3, 48, 32), device)

    def actual():
        if sizes is None:
            return te.linear(x, weight[0], recipe=recipe)
        return te.grouped_linear(x, weight, sizes, recipe=recipe)

    def expected():
        pairs = None, *reference.PAIRS["current"][1:]
        groups = zip(x.double().split(sizes or [64]), weight.double(), strict=False)
        return torch.cat([reference.Product.apply(rows, own, pairs) for rows, own in groups if len(rows)])

    assert recipe == te.recipe.Float8Backward()
    assert_near(step(actual, [x, weight], dy), step(expected, [x, weight], dy.double()), 2e-3)


WIDTHS = [8, 24, 1001, 1032, 6144, 32768, 32776]  # Around those that one pass takes.


@pytest.mark.parametrize("layout", ["rows", "columns", "parts"])
@pytest.mark.parametrize("width", WIDTHS)
def test_token_scaling_has_row_scalings_forward_and_current_scalings_gradients(device, width, layout):
    for x_type, w_type in [(dtype, dtype) for dtype in FLOATS] + [(torch.bfloat16, torch.float32)]:
        x, dy = leaf((13, width), device, x_type), uneven((13, 48), device, torch.bfloat16)
        weight = leaf((width, 48) if layout == "columns" else (48, width), device, w_type)

        def layer(name, x=x, weight=weight):
            with torch.autocast(device, torch.bfloat16):
                if layout == "parts":
                    return torch.cat(te.multi_linear(x, weight.split([24, 8, 16]), recipe=RECIPES[name]), 1)
                return te.linear(x, weight.T if layout == "columns" else weight, recipe=RECIPES[name])

        token, row, current = (
            step(functools.partial(layer, name), [x, weight], dy) for name in ("token", "row", "current")
        )
        assert_same_bits(token, [row[0], *current[1:]])


@pytest.mark.parametrize("activation", ["silu", "relu2"])
@pytest.mark.parametrize("inner", [136, 1001, 2176, 32896])
def test_token_scaling_finds_the_amaxes_of_an_activation_and_its_gradient(device, inner, activation):
    """These operands are exact in every format, so only a wrong amax could part the two recipes."""

    def exact(*shape):
        values = torch.randint(-1, 2, shape).to(device, torch.bfloat16)
        values[:, 0] = 1.75
        return values.requires_grad_()

    leaves = exact(21, 16), exact(inner, 16), exact(inner, 16), exact(16, inner)
    leaves[0].data[17] *= 4
    dy = uneven((21, 16), device, torch.bfloat16)
    token, current = (
        step(
            functools.partial(te.gated_mlp, *leaves, activation=activation, recipe=RECIPES[name]), leaves, dy
        )
        for name in ("token", "current")
    )
    assert_same_bits(token[1:], current[1:])


@pytest.mark.parametrize("recipe", [name for name in PAIRS if name not in STATELESS])
def test_other_layers_take_a_format_recipe(device, recipe):
    x, weight, dy = leaf((150, 136), device), leaf((2, 72, 136), device), uneven((150, 72), device)

    def plain(sizes):
        pieces = zip(x.double().split(sizes), weight.double(), strict=False)
        return torch.cat([reference.Product.apply(rows, own, PAIRS[recipe]) for rows, own in pieces])

    options = {"recipe": through_pickle(recipe_of(recipe))}
    layers = [
        (lambda: te.linear(x, weight[0], **options), [150]),
        (lambda: te.einsum("emk,enk->emn", x.view(2, 75, 136), weight, **options).flatten(0, 1), [75, 75]),
        (lambda: te.grouped_linear(x, weight, [19, 131], **options), [19, 131]),
    ]
    if recipe in ("mixed", "untuned"):
        with pytest.raises(ValueError, match="grouped layers need"):
            layers.pop()[0]()
    for layer, sizes in layers:
        expected = step(lambda sizes=sizes: plain(sizes), [x, weight], dy.double())
        for result, wanted in zip(step(layer, [x, weight], dy), expected, strict=True):
            assert relative_error(result, wanted.double()) < (2e-3 if x.is_cuda else 1e-5)


def test_a_format_recipe_stores_only_public_names():
    recipe = recipe_of("mixed")
    assert b"_base" not in pickle.dumps(recipe)
    assert through_pickle(recipe) == recipe != EXACT
    assert te.recipe.FormatRecipe is te.FormatRecipe
