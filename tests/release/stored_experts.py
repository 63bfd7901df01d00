"""As stored_models, for what needs transformers."""

import torch
from stored_models import EXPERTS, INNER, WIDTH
from torch import nn
from transformers.integrations.moe import use_experts_implementation


@use_experts_implementation
class Experts(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.num_experts, self.act_fn = EXPERTS, nn.SiLU()
        self.gate_up_proj = nn.Parameter(torch.randn(EXPERTS, 2 * INNER, WIDTH) / 4)
        self.down_proj = nn.Parameter(torch.randn(EXPERTS, WIDTH, INNER) / 4)

    def forward(self, hidden_states, top_k_index, top_k_weights):
        gate, up = torch.einsum("th,tkih->tki", hidden_states, self.gate_up_proj[top_k_index]).chunk(2, -1)
        hidden = self.act_fn(gate) * up * top_k_weights[..., None]
        return torch.einsum("tki,tkhi->th", hidden, self.down_proj[top_k_index])
