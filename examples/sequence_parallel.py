"""A sequence-parallel MLP: each rank holds some of the tokens, and some of the hidden features.

    torchrun --standalone --nproc-per-node 2 examples/sequence_parallel.py

Runs one step, on NCCL if every rank has a GPU and otherwise on gloo, and compares it with one process.
"""

import argparse
import os

import torch
from torch import Tensor, distributed, nn
from torch.nn import functional

import transformer_engine_torch as te

# Every shard is whole blocks of the recipe, so the ranks round their operands just as one process does.
RECIPE = te.Float8BlockScaling()
TOKENS_PER_RANK, WIDTH, HIDDEN_PER_RANK = 128, 128, 128
TOLERANCE = 1e-2


def own_part(whole: Tensor, axis: int = 0) -> Tensor:
    return whole.detach().chunk(distributed.get_world_size(), axis)[distributed.get_rank()].clone()


class Mlp(nn.Module):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.up = te.Linear(WIDTH, hidden, recipe=RECIPE)
        self.down = te.Linear(hidden, WIDTH, recipe=RECIPE)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(functional.gelu(self.up(x)))


class SequenceParallelMlp(nn.Module):
    """This rank's part of an `Mlp`. It takes and returns this rank's tokens."""

    def __init__(self, whole: Mlp) -> None:
        super().__init__()
        self.up_weight = nn.Parameter(own_part(whole.up.weight))
        self.up_bias = nn.Parameter(own_part(whole.up.bias))
        self.down_weight = nn.Parameter(own_part(whole.down.weight, axis=1))
        self.down_bias = nn.Parameter(whole.down.bias.detach().clone())

    def forward(self, x: Tensor) -> Tensor:
        hidden = functional.gelu(te.all_gather_linear(x, self.up_weight, self.up_bias, recipe=RECIPE))
        return te.linear_reduce_scatter(hidden, self.down_weight, self.down_bias, recipe=RECIPE)


def step(model: nn.Module, x: Tensor, dy: Tensor) -> list[Tensor]:
    """The output and all gradients."""
    y = model(x.requires_grad_())
    return [y.detach(), *torch.autograd.grad(y, [x, *model.parameters()], dy)]


def largest_error(device: torch.device) -> float:
    torch.manual_seed(0)
    ranks = distributed.get_world_size()
    whole = Mlp(ranks * HIDDEN_PER_RANK).to(device)
    x, dy = (torch.randn(ranks * TOKENS_PER_RANK, WIDTH).to(device) for _ in range(2))
    *by_rows, d_down_weight, d_down_bias = step(whole, x, dy)
    expected = [*map(own_part, by_rows), own_part(d_down_weight, axis=1), d_down_bias]
    actual = step(SequenceParallelMlp(whole), own_part(x), own_part(dy))
    errors = [(got - wanted).norm() / wanted.norm() for got, wanted in zip(actual, expected, strict=True)]
    return torch.stack(errors).max().item()


def main() -> None:
    has_gpus = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if has_gpus else "cpu")
    device = torch.device(parser.parse_args().device)
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this with torchrun; see --help")
    if device.type == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank, error = distributed.get_rank(), largest_error(device)
    distributed.destroy_process_group()
    if not error <= TOLERANCE:
        raise SystemExit(f"rank {rank} differs from one process by {error:.1e}")
    print(f"rank {rank} matches one process: the output and gradients differ by at most {error:.1e}")


if __name__ == "__main__":
    main()
