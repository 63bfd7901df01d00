"""A small byte-level transformer, dense or with experts.

It calls `te.rotary` and `te.linear_cross_entropy` itself. `te.convert` runs its layers, with their norms and
residuals, as `te.multi_linear`, `te.linear` and `te.gated_mlp`.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

import transformer_engine_torch as te

VOCABULARY = 256
WINDOW = 4  # A position embeds this many bytes side by side, which lets a short run learn more.
EXPERTS, TOP_K = 8, 2
BALANCE_WEIGHT = 0.01
HEAD_NORM = te.NormSpec(None)


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    heads: int
    hidden: int


def new_norm(shape: Shape) -> nn.Module:
    return nn.RMSNorm(shape.width, eps=1e-6, elementwise_affine=False)


def rotary_tables(x: Tensor, width: int) -> tuple[Tensor, Tensor]:
    speeds = 10000 ** -torch.arange(0, 1, 2 / width, device=x.device)
    angles = torch.arange(x.shape[1], device=x.device)[:, None] * speeds.repeat(2)
    return angles.cos().to(x.dtype), angles.sin().to(x.dtype)


class Attention(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.heads = shape.heads
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (
            nn.Linear(shape.width, shape.width, bias=False) for _ in range(4)
        )

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        heads = (x.shape[0], x.shape[1], self.heads, -1)
        q, k, v = self.q_proj(x).view(heads), self.k_proj(x).view(heads), self.v_proj(x).view(heads)
        q, k = te.rotary(q, k, cos, sin, q_norm=HEAD_NORM, k_norm=HEAD_NORM)
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.o_proj(mixed.transpose(1, 2).flatten(2))


class GatedMlp(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(shape.width, shape.hidden, bias=False)
        self.up_proj = nn.Linear(shape.width, shape.hidden, bias=False)
        self.down_proj = nn.Linear(shape.hidden, shape.width, bias=False)
        self.act_fn = nn.SiLU()

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


def expert_weight(outputs: int, inputs: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(EXPERTS, outputs, inputs).uniform_(-(inputs**-0.5), inputs**-0.5))


class Mixture(nn.Module):
    """With a `recipe`, runs `te.moe_mlp`. Without, torch's grouped GEMM with our routing kernels."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.router = nn.Linear(shape.width, EXPERTS, bias=False)
        self.gate_up = expert_weight(2 * shape.hidden // TOP_K, shape.width)
        self.down = expert_weight(shape.width, shape.hidden // TOP_K)
        self.recipe: te.recipe.Recipe | None = None
        self.imbalance: Tensor | float = 0.0  # Of the latest call; least when all experts are equally busy.

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, 1)
        probabilities = self.router(tokens).float().softmax(-1)
        weights, index = probabilities.topk(TOP_K)
        counts = te.moe_tokens_per_expert(index, EXPERTS, map_type="index")
        self.imbalance = EXPERTS * (probabilities.mean(0) * counts).sum() / index.numel()
        if self.recipe is None:
            return self.in_bfloat16(tokens, index, weights, counts).view_as(x)
        return te.moe_mlp(tokens, index, weights, self.gate_up, self.down, recipe=self.recipe).view_as(x)

    def in_bfloat16(self, tokens: Tensor, index: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
        rows, row_id_map = te.moe_permute(tokens, index, map_type="index")
        ends = counts.cumsum(0, dtype=torch.int32)
        gate, up = functional.grouped_mm(rows, self.gate_up.bfloat16().mT, offs=ends).chunk(2, 1)
        rows = functional.grouped_mm(functional.silu(gate) * up, self.down.bfloat16().mT, offs=ends)
        return te.moe_unpermute(rows, row_id_map, weights, map_type="index")


class Block(nn.Module):
    def __init__(self, shape: Shape, moe: bool) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = new_norm(shape), new_norm(shape)
        self.attention = Attention(shape)
        self.mlp = Mixture(shape) if moe else GatedMlp(shape)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x), cos, sin)
        return x + self.mlp(self.mlp_norm(x))


class Transformer(nn.Module):
    """Float32 parameters and bfloat16 activations: call it under autocast."""

    def __init__(self, shape: Shape, moe: bool) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, shape.width // WINDOW)
        self.blocks = nn.ModuleList([Block(shape, moe) for _ in range(shape.layers)])
        self.head_width, self.norm = shape.width // shape.heads, new_norm(shape)
        self.lm_head = nn.Linear(shape.width, VOCABULARY, bias=False)
        self.loss_recipe: te.recipe.Recipe | None = None  # With one, the head and the loss run as one layer.

    def mixtures(self) -> list[Mixture]:
        return [module for module in self.modules() if isinstance(module, Mixture)]

    def score(self, x: Tensor, target: Tensor) -> Tensor:
        if self.loss_recipe is None:
            return functional.cross_entropy(self.lm_head(x).flatten(0, 1).float(), target.flatten())
        return te.linear_cross_entropy(x, self.lm_head.weight, target, recipe=self.loss_recipe)

    def forward(self, text: Tensor) -> tuple[Tensor, Tensor]:
        """The loss of predicting each byte after the first WINDOW, and the objective, which also balances."""
        x = self.embedding(text[:, :-1]).bfloat16().unfold(1, WINDOW, 1).mT.flatten(2).contiguous()
        cos, sin = rotary_tables(x, self.head_width)
        for block in self.blocks:
            x = block(x, cos, sin)
        loss = self.score(self.norm(x), text[:, WINDOW:])
        return loss, loss + BALANCE_WEIGHT * sum(mixture.imbalance for mixture in self.mixtures())
