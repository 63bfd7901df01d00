"""The classes that the stored fixtures name. Their names, and this module's, must never change."""

import torch
from torch import nn

WIDTH, INNER, EXPERTS = 24, 40, 3


class Tagged(nn.Linear):
    def extra_repr(self):
        return "tagged"


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_proj, self.up_proj = (nn.Linear(WIDTH, INNER, bias=False) for _ in range(2))
        self.down_proj, self.act_fn = nn.Linear(INNER, WIDTH, bias=False), nn.SiLU()

    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


class Siblings(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x):
        return self.q(x) + self.k(x) * self.v(x)


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.rand(WIDTH) + 0.5), 1e-5

    def forward(self, x):
        wide = x.float()
        return (wide * (wide.pow(2).mean(-1, keepdim=True) + self.eps).rsqrt()).type_as(x) * self.weight


class Routed(nn.Module):
    """Sends token t to experts t and t + 1, with fixed weights."""

    def __init__(self, experts):
        super().__init__()
        self.experts = experts

    def forward(self, x):
        index = (torch.arange(len(x))[:, None] + torch.arange(2)).to(x.device) % EXPERTS
        return self.experts(x, index, (index + 1) / 4)


class Grouped(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x, [len(x) - 7, 0, 5])
