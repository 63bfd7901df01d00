"""Layers that cast their weights, and the heads, routers and gates of models that declare none."""

import copy

import pytest
import torch
from common import relative_error, through_pickle
from stacks import WIDTH, convert, reasons
from torch import nn
from torch.nn import functional as F

import transformer_engine_torch as te

EXACT = te.FormatRecipe(None, None, None)


class Casting(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight.to(x.dtype), None if self.bias is None else self.bias.to(x.dtype))


class Mlp(nn.Module):
    def __init__(self, layer=nn.Linear, width=WIDTH):
        super().__init__()
        self.gate, self.up, self.output = (
            layer(width, 2 * width),
            layer(width, 2 * width),
            layer(2 * width, width),
        )

    def forward(self, x):
        return x + self.output(F.silu(self.gate(x)) * self.up(x))


def subclassed(forward, bias):
    return type("Own", (nn.Linear,), {"forward": forward})(WIDTH, WIDTH, bias)


@pytest.mark.parametrize(
    ("forward", "bias"),
    [
        (lambda self, x: F.linear(x, self.weight.to(x.dtype)), False),
        (lambda self, x: F.linear(x, weight=self.weight.to(dtype=x.dtype)), False),
        (lambda self, x: x @ self.weight.type_as(x).T, False),
        (lambda self, x: F.linear(x, self.weight.type(x.dtype), bias=self.bias.to(x)), True),
        (Casting.forward, False),
        (Casting.forward, True),
    ],
)
def test_a_casting_layer_runs_as_under_autocast(device, forward, bias):
    layer = convert(subclassed(forward, bias).to(device))
    x = torch.randn(5, WIDTH, device=device, dtype=torch.bfloat16)
    with torch.autocast(device, torch.bfloat16):
        expected = te.linear(x, layer.weight, layer.bias)
    torch.testing.assert_close(layer(x), expected, rtol=0, atol=0)
    assert te.report(layer)[0].converted


@pytest.mark.parametrize(
    ("forward", "bias"),
    [
        (lambda self, x: F.linear(x, self.weight.to(x.dtype)), True),
        (lambda self, x: F.linear(x, self.weight.half().to(x.dtype)), False),
        (lambda self, x: F.linear(x.to(self.weight.dtype), self.weight), False),
        (lambda self, x: F.linear(x, self.weight.to(x.device)), False),
        (lambda self, x: F.linear(weight=x, input=self.weight), False),
    ],
)
def test_a_layer_that_does_more_than_cast_is_skipped(forward, bias):
    assert reasons(subclassed(forward, bias)) == {"": "Own has its own forward"}


def test_what_a_casting_layer_does_not_cast_is_as_written():
    layer = convert(subclassed(lambda self, x: F.linear(x, self.weight.type_as(x), self.bias), True))
    with pytest.raises(RuntimeError, match="same dtype"):
        layer(torch.ones(2, WIDTH).bfloat16())
    layer, x = convert(Casting(WIDTH, WIDTH)), torch.randn(2, WIDTH).double()
    assert torch.equal(layer(x), F.linear(x, layer.weight.double(), layer.bias.double()))


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize(
    ("stored", "given"), [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float32)]
)
def test_casting_layers_fuse_and_keep_their_dtypes(device, stored, given, fuse):
    plain, x = Mlp(Casting).to(device, stored), torch.randn(2, 8, WIDTH, device=device, dtype=given)
    model = through_pickle(convert(copy.deepcopy(plain), EXACT, fuse=fuse))
    y, expected = model(x), plain(x)
    (y.square().sum() + expected.square().sum()).backward()
    assert y.dtype == given
    assert relative_error(y, expected.double()) < (1e-5 if given is torch.float32 else 0.01)
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert relative_error(ours.grad, theirs.grad.double()) < 0.02
    assert all(reason.startswith("fused: gated_mlp") == fuse for reason in reasons(model).values())
    te.quantize_frozen(convert(model, fuse=fuse).requires_grad_(False))
    assert model(x).dtype == given
    assert relative_error(model(x), expected.double()) < 0.05


def blocks():
    return nn.ModuleList([Mlp(), Mlp()])


def linear(outputs):
    return nn.Linear(WIDTH, outputs)


@pytest.mark.parametrize(
    ("parts", "heads"),
    [
        (lambda: {"blocks": blocks(), "pre_logits": linear(48), "fc": nn.Linear(48, 64)}, ["fc"]),
        (lambda: {"blocks": blocks(), "head": linear(WIDTH), "head_dist": linear(9)}, ["head", "head_dist"]),
        (lambda: {"blocks": blocks(), "output": linear(WIDTH)}, ["output"]),
        (lambda: {"hidden": linear(WIDTH), "output": linear(9)}, ["output"]),
        (lambda: {"table": nn.Embedding(99, WIDTH), "unembed": linear(99), "blocks": blocks()}, ["unembed"]),
        (lambda: {"positions": nn.Embedding(2 * WIDTH, WIDTH), "block": Mlp()}, []),
        (lambda: {"blocks": blocks(), "proj": linear(WIDTH)}, []),
        (lambda: {"first": linear(WIDTH), "second": linear(9)}, []),
    ],
)
def test_heads_are_told_by_their_place_and_shape(parts, heads):
    skipped = {
        row.name: row.reason for row in te.report(convert(nn.ModuleDict(parts()))) if not row.converted
    }
    assert skipped == dict.fromkeys(heads, "output head")


def test_skipping_the_head_makes_no_other_layer_one():
    model = nn.ModuleDict({"blocks": blocks(), "pre_logits": linear(48), "fc": nn.Linear(48, 64)})
    assert [row.name for row in te.report(convert(model, skip="fc")) if not row.converted] == ["fc"]


def test_only_a_sibling_as_wide_as_a_head_counts_with_the_others():
    widths = {"q": 2048, "k": 64, "v": 64, "in_proj_b": 32}
    model = nn.ModuleDict({name: nn.Linear(2048, width, device="meta") for name, width in widths.items()})
    assert [row.converted for row in te.report(te.convert(model))] == [True, True, True, False]


USES = {
    "router": (8, True, lambda y, s: y * s.float().softmax(-1).topk(2).values.sum(-1, True)),
    "decay": (2, True, lambda y, s: y.unflatten(-1, (2, -1)) * F.softplus(s + 1)[..., None]),
    "wide gate": (WIDTH, False, lambda y, s: y * s.sigmoid()),
    "keys": (2, False, lambda y, s: (y[..., :2] @ s.mT).softmax(-1)),
    "scale": (1, False, lambda y, s: (y * s).sigmoid()),
}


@pytest.mark.parametrize("use", USES)
def test_the_first_call_finds_routers_and_narrow_gates(use):
    width, is_exact, combine = USES[use]

    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.wide, self.other = linear(WIDTH), linear(width)

        def forward(self, x):
            return combine(self.wide(x), scores := self.other(x)), scores

    model, x = Gated(), torch.randn(2, 8, WIDTH)
    expected = model(x)[1].double()
    assert (relative_error(convert(model)(x)[1], expected) < 1e-5) == is_exact
    assert ["router or a narrow gate" in reason for reason in reasons(model).values()] == [False, is_exact]
