"""Modules as users write them, and how to compare a converted one with its original."""

import copy

import torch
from common import EXACT, nodes_behind
from torch import nn
from torch.nn import functional

import transformer_engine_torch as te

WIDTH = 32


class Mlp(nn.Module):
    def __init__(self, act=None, bias=False):
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = (nn.Linear(WIDTH, WIDTH, bias) for _ in range(3))
        self.act_fn = act or nn.SiLU()

    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


class Swapped(Mlp):
    def forward(self, x):
        return self.gate_proj(self.down_proj(x) * functional.gelu(self.up_proj(x), approximate="tanh"))


class HiddenUsedTwice(Mlp):
    def forward(self, x):
        gate = self.gate_proj(x)
        hidden = self.act_fn(gate) * self.up_proj(x)
        return self.down_proj(hidden) + hidden + gate


class Siblings(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x):
        q, k, v = self.q(x), self.k(x), self.v(x)
        return q.view(-1) + (k * v).view(-1)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out, self.dropout = (
            nn.Linear(WIDTH, 3 * WIDTH),
            nn.Linear(WIDTH, WIDTH),
            nn.Dropout(0.0),
        )

    def forward(self, x):
        batch, tokens, width = x.size()
        q, k, v = self.qkv(x).split(WIDTH, dim=2)
        q = q.view(batch, tokens, 4, width // 4).transpose(1, 2)
        k = k.view(batch, tokens, 4, width // 4).transpose(1, 2)
        v = v.view(batch, tokens, 4, width // 4).transpose(1, 2)
        y = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.dropout(self.out(y.transpose(1, 2).contiguous().view(batch, tokens, width)))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.LayerNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.attention = Attention()
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 48), nn.GELU(), nn.Linear(48, WIDTH))

    def forward(self, x):
        x = x + self.attention(self.first(x))
        return x + self.mlp(self.second(x))


def convert(model, recipe=EXACT, **options):
    return te.convert(model, recipe, min_features=1, **options)


def results(model, x, call=None):
    x = x.detach().requires_grad_()
    model.zero_grad()
    y = (model if call is None else call)(x * 1)
    y.square().sum().backward()
    return [y, x.grad] + [each.grad for each in model.parameters() if each.requires_grad]


def assert_matches(model, original, device="cpu"):
    x = torch.randn(2, 6, WIDTH, device=device)
    torch.testing.assert_close(results(model, x), results(original, x), rtol=1e-3, atol=1e-3)


def pair(make, device="cpu", recipe=EXACT):
    original = make().to(device)
    for each in original.parameters():
        each.data += 0.1 * torch.randn_like(each)
    return convert(copy.deepcopy(original), recipe), original


def reasons(model):
    notes = [each.reason.split("; ") for each in te.report(model)]
    return ["; ".join(note for note in each if "recipe has no formats" not in note) for each in notes]


def layer_nodes(model, device="cpu"):
    """How many of our nodes the autograd graph of a call holds."""
    y = model(torch.randn(2, 6, WIDTH, device=device, requires_grad=True) * 1)
    return nodes_behind(y).count("FusedLayersBackward")


def runs_fused(mlp, device="cpu"):
    """What the report says after a call, which the autograd graph must agree with."""
    nodes = layer_nodes(mlp, device)
    fused = all(each.startswith(("fused: gated_mlp", "fused: mlp")) for each in reasons(mlp))
    assert nodes == 1 or not fused
    return fused
