"""Blocks as vision models and encoders write them, and near misses, against their originals with FP8 off."""

import pytest
import torch
from common import nodes_behind
from own_modules import WIDTH, pair, reasons
from torch import nn
from torch.nn import functional

HEADS, HEAD_DIM = 2, WIDTH // 2


def step(model, x):
    """The output and every gradient. The last item shows how far the generator has gone."""
    x = x.detach().requires_grad_()
    model.zero_grad()
    torch.manual_seed(0)
    y = model(x * 1)
    y.square().sum().backward()
    return [y, x.grad, *(parameter.grad for parameter in model.parameters()), torch.rand(1, device=x.device)]


def checked(make, device, x=None):
    """The converted module, and the names of the autograd nodes behind its output."""
    model, original = pair(make, device)
    x = torch.randn(4, 6, WIDTH, device=device) if x is None else x
    actual, expected = step(model, x), step(original, x)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)
    assert actual[0].stride() == expected[0].stride()
    return model, [name for name in nodes_behind(actual[0]) if name != "AccumulateGrad"]


def unbound(qkv):
    return qkv.reshape(*qkv.shape[:2], 3, HEADS, HEAD_DIM).permute(2, 0, 3, 1, 4).unbind(0)


def indexed(qkv):
    qkv = qkv.view(*qkv.shape[:2], 3, -1, HEAD_DIM).transpose(1, 3)
    return qkv[:, :, 2], qkv[:, :, 0], qkv[:, :, 1]


def by_head(qkv):
    return qkv.view(*qkv.shape[:2], HEADS, 3, HEAD_DIM).permute(3, 0, 2, 1, 4).unbind(0)


def by_channel(qkv):
    return qkv.view(*qkv.shape[:2], 3, HEAD_DIM, HEADS).permute(2, 0, 4, 1, 3).unbind(0)


def drop_path(x):
    mask = x.new_empty((x.shape[0], 1, 1)).bernoulli_(0.6)
    mask.div_(0.6)
    return x * mask


class Vit(nn.Module):
    def __init__(self, cut=unbound, branch=lambda x: x, dropout=0.0):
        super().__init__()
        self.cut, self.branch, self.dropout = cut, branch, dropout
        self.first, self.second = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.proj = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 48), nn.GELU(), nn.Linear(48, WIDTH))

    def attend(self, x):
        y = functional.scaled_dot_product_attention(*self.cut(self.qkv(x)), dropout_p=self.dropout)
        return self.proj(y.transpose(1, 2).reshape(x.shape))

    def forward(self, x):
        x = x + self.branch(self.attend(self.first(x)))
        return x + self.branch(self.mlp(self.second(x)))


@pytest.mark.parametrize("cut", [unbound, indexed])
def test_heads_that_are_cut_from_one_layer_attend_inside_the_plan(device, cut):
    _, nodes = checked(lambda: Vit(cut), device)
    assert sorted(nodes) == ["FusedLayersBackward", "MulBackward0"]


@pytest.mark.parametrize("cut", [by_head, by_channel])
def test_other_cuts_keep_their_meaning(device, cut):
    checked(lambda: Vit(cut), device)


@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_drop_path_draws_what_it_drew(device, dropout):
    model, nodes = checked(lambda: Vit(branch=drop_path, dropout=dropout), device)
    assert reasons(model)[-1] == "fused: mlp with norm, gate, residual"
    assert nodes.count("FusedLayersBackward") == (2 if dropout else 1)


class RotatesPatches(Vit):
    """Of its six tokens the last four are rotated. In a near miss, the first two are not the ones kept."""

    def __init__(self, kept):
        super().__init__(self.rotated)
        self.kept = kept
        self.register_buffer("angles", torch.randn(4, HEAD_DIM))

    def rotated(self, qkv):
        *heads, v = unbound(qkv)
        cos, sin, results = self.angles.cos(), self.angles.sin(), []
        for x in heads:
            patches = x[:, :, 2:]
            a, b = patches.chunk(2, -1)
            results.append(torch.cat([x[:, :, self.kept], patches * cos + torch.cat([-b, a], -1) * sin], 2))
        return *results, v


@pytest.mark.parametrize(("kept", "is_one_pass"), [(slice(2), True), (slice(1, 3), False)])
def test_tokens_ahead_of_the_patches_are_not_rotated(device, kept, is_one_pass):
    _, nodes = checked(lambda: RotatesPatches(kept), device)
    assert (nodes.count("FusedLayersBackward") == 1) == is_one_pass


class SeesStrides(Vit):
    def forward(self, x):
        offset = x.new_zeros(WIDTH)
        offset[0] = 1
        x = x + self.attend(self.first(x))
        return x + self.mlp(self.second(x)) + x.mT.view(len(x), -1)[:, :WIDTH, None].mT + offset


class WritesToInput(Vit):
    def forward(self, x):
        x[:, 0] = 0
        return super().forward(x)


def test_a_write_to_transposed_patches_is_seen(device):
    checked(WritesToInput, device, torch.randn(4, WIDTH, 6, device=device).mT)


@pytest.mark.parametrize("make", [Vit, SeesStrides])
def test_patches_of_a_convolution_keep_their_strides_and_still_fuse(device, make):
    model, _ = checked(make, device, torch.randn(4, WIDTH, 6, device=device).mT)
    assert reasons(model)[1:] == ["fused: linear with residual"] + ["fused: mlp with norm, residual"] * 2


class ScalesQueries(nn.Module):
    def __init__(self, factor, adds_queries=False):
        super().__init__()
        self.factor, self.adds_queries = factor, adds_queries
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x):
        q = self.q(x) * self.factor
        heads = [
            y.view(len(x), -1, HEADS, HEAD_DIM).transpose(1, 2).contiguous()
            for y in (q, self.k(x), self.v(x))
        ]
        y = self.out(functional.scaled_dot_product_attention(*heads).transpose(1, 2).reshape(x.shape))
        return y + q if self.adds_queries else y


@pytest.mark.parametrize(
    ("factor", "adds_queries", "folds"), [(3.0, False, True), (-3.0, False, False), (3.0, True, False)]
)
def test_a_factor_of_the_queries_joins_the_scale_of_attention(device, factor, adds_queries, folds):
    _, nodes = checked(lambda: ScalesQueries(factor, adds_queries), device)
    assert nodes.count("MulBackward0") == (1 if folds else 2)


class FillsPieces(nn.Module):
    def __init__(self, second):
        super().__init__()
        self.second = second
        self.a, self.b, self.out = (
            nn.Linear(WIDTH, 16),
            nn.Linear(WIDTH, WIDTH - second),
            nn.Linear(WIDTH, WIDTH),
        )

    def forward(self, x):
        a, b, joined = self.a(x), self.b(x), x.new_empty(x.shape)
        joined[..., self.second :].copy_(b)
        joined[..., :16].copy_(a)
        return self.out(joined)


@pytest.mark.parametrize(("second", "is_joined"), [(16, True), (8, False)])
def test_a_tensor_that_is_filled_in_pieces_is_joined_unless_they_overlap(device, second, is_joined):
    _, nodes = checked(lambda: FillsPieces(second), device)
    assert ("CatBackward0" in nodes) == is_joined


class DropsHidden(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = (nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x):
        z = self.gate(x)
        gelu = 0.5 * z * (1 + torch.tanh(0.7978845608 * (z + 0.044715 * z**3)))
        return self.down(functional.dropout(gelu * self.up(x), 0.25))


def test_a_written_out_gelu_before_a_dropout_is_one_kernel(device):
    _, nodes = checked(DropsHidden, device)
    assert "GeluBackward0" in nodes
    assert "TanhBackward0" not in nodes


def halves_of_pairs(x, angles):
    a, b, cos, sin = x[..., 0::2], x[..., 1::2], angles.cos(), angles.sin()
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


class Latent(nn.Module):
    """Each head has 8 channels that are not rotated and then 8 that are."""

    def __init__(self, turn_keys=halves_of_pairs):
        super().__init__()
        self.turn_keys, self.norm, self.latent_norm = turn_keys, nn.RMSNorm(WIDTH), nn.RMSNorm(16)
        self.q, self.down = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 24)
        self.up, self.out = nn.Linear(16, HEADS * (8 + HEAD_DIM)), nn.Linear(WIDTH, WIDTH)
        self.register_buffer("angles", torch.randn(6, 4))

    def forward(self, x):
        (batch, tokens, _), normed = x.shape, self.norm(x)
        q, q_turned = self.q(normed).view(batch, tokens, HEADS, -1).transpose(1, 2).split(8, -1)
        latent, k_turned = self.down(normed).split(16, -1)
        kv = self.up(self.latent_norm(latent).view(batch, 1, tokens, 16))
        k, v = kv.view(batch, tokens, HEADS, -1).transpose(1, 2).split([8, HEAD_DIM], -1)
        k_turned = self.turn_keys(k_turned.view(batch, 1, tokens, 8), self.angles)
        q = torch.cat([q, halves_of_pairs(q_turned, self.angles)], -1)
        k = torch.cat([k, k_turned.expand(-1, HEADS, -1, -1)], -1)
        return x + self.out(functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


def test_latent_attention(device):
    model, nodes = checked(Latent, device)
    assert reasons(model)[:3] == ["fused: multi_linear with norm, rotary"] * 2 + ["fused: linear with norm"]
    assert nodes.count("CatBackward0") == 1  # That of the keys.


def test_queries_keep_their_order_of_channels_if_the_keys_do(device):
    checked(lambda: Latent(lambda x, angles: x), device)


class GatesHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.out = (
            nn.Linear(WIDTH, 2 * WIDTH),
            nn.Linear(WIDTH, WIDTH),
            nn.Linear(WIDTH, WIDTH),
        )

    def forward(self, x):
        q, gate = self.q(x).view(*x.shape[:2], HEADS, -1).chunk(2, -1)
        gate, k = gate.reshape(x.shape), self.k(x).unflatten(-1, (HEADS, -1)).transpose(1, 2)
        y = functional.scaled_dot_product_attention(q.transpose(1, 2), k, k)
        return self.out(y.transpose(1, 2).flatten(2) * gate.sigmoid())


def test_a_gate_beside_each_head_is_not_copied(device):
    model, nodes = checked(GatesHeads, device)
    assert reasons(model)[:2] == ["fused: multi_linear"] * 2
    assert "CloneBackward0" not in nodes


class WritesToSibling(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        a, b = self.a(x), self.b(x)
        a[:, 0] = 0
        return a.sigmoid() * b + a @ b.mT @ x


def test_a_write_to_a_merged_output_reaches_all_that_read_it(device):
    checked(WritesToSibling, device)
