"""Modulated norms, gates and the rotary forms of diffusion transformers."""

import copy

import pytest
import torch
from common import nodes_behind, relative_error, saved_tensors
from own_modules import WIDTH, assert_matches, convert, pair, reasons
from torch import nn
from torch.nn import functional

import transformer_engine_torch as te

HEAD = 16


class Parts(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.norm, self.bare = (
            nn.Linear(WIDTH, WIDTH),
            nn.LayerNorm(WIDTH),
            nn.LayerNorm(WIDTH, 0.1, False),
        )
        self.head_norm, self.gamma = nn.RMSNorm(HEAD), nn.Parameter(torch.ones(WIDTH))
        self.register_buffer("angles", torch.rand(6, 1, HEAD // 2) * 6)

    def heads(self, x):
        return self.head_norm(self.layer(x).unflatten(-1, (-1, HEAD)))


def by_complex_numbers(x, angles):
    pairs = torch.view_as_complex(x.double().reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(pairs * torch.polar(torch.ones_like(angles), angles)).flatten(3).type_as(x)


def by_assignment(x, angles, even=slice(0, None, 2), odd=slice(1, None, 2)):
    (a, b), cos, sin = x.unflatten(-1, (-1, 2)).unbind(-1), angles.cos(), angles.sin()
    y = torch.empty_like(x)
    y[..., even] = a * cos - b * sin
    y[..., odd] = a * sin + b * cos
    return y


def by_stacking(x, angles, axis=-1):
    a, b = x.reshape(*x.shape[:-1], *((-1, 2) if axis == -1 else (2, -1))).unbind(axis)
    cos, sin = (torch.stack([table] * 2, axis).flatten(-2) for table in (angles.cos(), angles.sin()))
    return x * cos + (torch.stack([-b, a], -1).flatten(3) if axis == -1 else torch.cat([-b, a], -1)) * sin


def by_indexing(x, angles):
    pairs, cos, sin = x.unflatten(-1, (-1, 2)), angles.cos(), angles.sin()
    a, b = pairs[..., 0], pairs[..., 1]
    return torch.stack([a * cos - b * sin, b * cos + a * sin], -1).reshape(x.shape)


def sample(x):
    return x.mean(1, keepdim=True).tanh()


# What the report says of the layer, and a forward.
CASES = {
    "for each sample": ("modulated norm", lambda m, x: m.layer(m.bare(x) * (1 + sample(x)) + sample(-x))),
    "for each token": ("modulated norm", lambda m, x: m.layer(torch.addcmul(x.cos(), m.bare(x), x.sin()))),
    "after a weight": ("modulated norm", lambda m, x: m.layer(m.norm(x) * (1 + sample(x)) + sample(-x))),
    "without a shift": ("modulated norm", lambda m, x: m.layer(m.norm(x) * sample(x))),
    "for each position": (None, lambda m, x: m.layer(m.bare(x) * x[:1] + x[1:])),
    "shifted first": (None, lambda m, x: m.layer((m.bare(x) + sample(x)) * sample(-x))),
    "a gate": ("gate, residual", lambda m, x: x + sample(x) * m.layer(x)),
    "a gate for each token": ("gate, residual", lambda m, x: torch.addcmul(x, x.sin(), m.layer(x))),
    "layer scale and drop path": (
        "gate, residual",
        lambda m, x: x + m.layer(x) * m.gamma * sample(x)[..., :1],
    ),
    "a constant": ("residual", lambda m, x: x + m.layer(x) * 0.25 / 3),
    "divided by one": ("residual", lambda m, x: m.layer(x) / 1.0 + x),
    "a gated norm": ("post-norm, residual", lambda m, x: x + sample(x) * m.norm(m.layer(x))),
    "a gate for each position": (None, lambda m, x: x + x[:1] * m.layer(x)),
    "a number for each token": (None, lambda m, x: x + x[..., :1] * m.layer(x)),
    "a gated sum": (None, lambda m, x: sample(x) + sample(-x) * m.layer(x)),
    "head norms alone": ("head norms", lambda m, x: m.heads(x)),
    "complex": ("head norms, rotary", lambda m, x: by_complex_numbers(m.heads(x), m.angles)),
    "stacked": ("head norms, rotary", lambda m, x: by_stacking(m.heads(x), m.angles)),
    "halves": ("head norms, rotary", lambda m, x: by_stacking(m.heads(x), m.angles, -2)),
    "indexed": ("head norms, rotary", lambda m, x: by_indexing(m.heads(x), m.angles)),
    "assigned": ("head norms, rotary", lambda m, x: by_assignment(m.heads(x), m.angles)),
    "assigned the other way": (
        "head norms",
        lambda m, x: by_assignment(m.heads(x), m.angles, slice(1, None, 2), slice(0, None, 2)),
    ),
    "assigned in halves": (
        "head norms",
        lambda m, x: by_assignment(m.heads(x), m.angles, slice(8), slice(8, None)),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_what_is_fused_and_what_nearly_matches_is_the_original(device, name):
    fusion, forward = CASES[name]
    model, original = pair(type("Case", (Parts,), {"forward": forward}), device)
    assert_matches(model, original, device)
    assert (
        reasons(model)[0].startswith("unfused")
        if fusion is None
        else reasons(model) == [f"fused: linear with {fusion}"]
    )


def test_a_sum_that_is_rounded_is_saved_as_it_was_rounded():
    def forward(m, x):
        x = (x.float() + m.layer(x) * sample(x).float()).type_as(x)
        return x + m.layer(functional.layer_norm(x.float(), (WIDTH,)).type_as(x))

    model, x = convert(type("Case", (Parts,), {"forward": forward})().bfloat16()), torch.randn(2, 6, WIDTH)
    with saved_tensors() as saved:
        model(x.bfloat16().requires_grad_())
    assert {tensor.dtype for tensor in saved if tensor.shape == x.shape} == {torch.bfloat16}


class Dropping(Parts):
    def forward(self, x):
        first, second = functional.dropout(self.layer(x), 0.5), functional.dropout(self.layer(-x), 0.25)
        return self.norm(second + (first + x))


def test_dropout_draws_in_the_order_that_is_written():
    model, original, found = *pair(Dropping), []
    for module in model, original:
        torch.manual_seed(0)
        found.append(module(torch.randn(2, 6, WIDTH)))
    torch.testing.assert_close(*found)
    assert "dropout" in reasons(model)[0]


@pytest.mark.parametrize("name", ["WAN", "FLUX", "SD3", "QWEN_IMAGE", "DIT"])
def test_the_blocks_of_diffusers_fuse_whole(device, name):
    pytest.importorskip("diffusers")
    from qa.small_models import diffusion, sample

    changes = {"qk_norm": "rms_norm"} if name == "SD3" else {}
    original, inputs = diffusion.build(getattr(diffusion, name), device, **changes)
    model = convert(copy.deepcopy(original))
    for own, expected in zip(sample.step(model, inputs), sample.step(original, inputs), strict=True):
        assert relative_error(own, expected.double()) < 2e-3
    rows = [
        row
        for row in te.report(model)
        if "blocks" in row.name and not ("norm" in row.name or "_mod" in row.name)
    ]
    assert all(row.reason.startswith("fused") for row in rows)
    for row in rows:
        assert "gate" in row.reason or not row.name.endswith(("attn1.to_out.0", "attn.to_out.0", "net.2"))
        assert "rotary" in row.reason or name in ("SD3", "DIT") or not row.name.endswith(("1.to_q", "n.to_q"))
    if name == "WAN":
        assert (
            nodes_behind(model(**inputs).sample).count("FusedLayersBackward") == 2 + 4
        )  # Blocks, and others.
