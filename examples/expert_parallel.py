"""Expert parallelism from stock collectives: each rank holds some experts, and tokens travel to them.

    torchrun --standalone --nproc-per-node 2 examples/expert_parallel.py

Runs one step, on NCCL if every rank has a GPU and otherwise on gloo, and compares it with one process.
"""

import argparse
import os

import torch
from torch import Tensor, distributed, nn
from torch.distributed.nn.functional import all_to_all_single

import transformer_engine_torch as te

TOKENS, WIDTH, HIDDEN, EXPERTS_PER_RANK, TOP_K = 192, 128, 256, 4, 2
TOLERANCE = 1e-3


class Experts(nn.Module):
    def __init__(self, count: int) -> None:
        super().__init__()
        self.up = te.GroupedLinear(count, WIDTH, HIDDEN)
        self.down = te.GroupedLinear(count, HIDDEN, WIDTH)

    def forward(self, rows: Tensor, counts: Tensor) -> Tensor:
        return self.down(nn.functional.gelu(self.up(rows, counts)), counts)


def exchange(rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
    return all_to_all_single(rows.new_empty(sum(received), rows.shape[1]), rows, received, sent)


def transpose_chunks(rows: Tensor, sizes: Tensor) -> Tensor:
    """Turns chunks of `sizes[i, j]` rows from the order of (i, j) into that of (j, i)."""
    order = torch.arange(sizes.numel(), device=sizes.device).view(sizes.shape).T
    return te.moe_sort_chunks_by_index(rows, sizes.flatten(), order.flatten())


def apply_on_owners(experts: Experts, rows: Tensor, counts: Tensor) -> Tensor:
    """`rows` are sorted by expert, with `counts` for the experts of all ranks; `experts` are this rank's."""
    outgoing = counts.view(-1, EXPERTS_PER_RANK)
    incoming = torch.empty_like(outgoing)  # [source rank, local expert]
    distributed.all_to_all_single(incoming, outgoing)
    sent, received = outgoing.sum(1).tolist(), incoming.sum(1).tolist()  # The collective needs host sizes.
    by_expert = transpose_chunks(exchange(rows, sent, received), incoming)
    by_rank = transpose_chunks(experts(by_expert, incoming.sum(0)), incoming.T)
    return exchange(by_rank, received, sent)


def mixture(x: Tensor, scores: Tensor, experts: Experts, parallel: bool) -> Tensor:
    weights, index = scores.softmax(-1).topk(TOP_K)
    rows, row_id_map = te.moe_permute(x, index, map_type="index")
    counts = te.moe_tokens_per_expert(index, scores.shape[1], map_type="index")
    rows = apply_on_owners(experts, rows, counts) if parallel else experts(rows, counts)
    return te.moe_unpermute(rows, row_id_map, weights, map_type="index")


def step(x: Tensor, scores: Tensor, experts: Experts, parallel: bool) -> list[Tensor]:
    """The output and all gradients."""
    x, scores = x.clone().requires_grad_(), scores.clone().requires_grad_()
    y = mixture(x, scores, experts, parallel)
    return [y.detach(), *torch.autograd.grad(y.square().sum(), [x, scores, *experts.parameters()])]


def largest_error(device: torch.device, rank: int, ranks: int) -> float:
    torch.manual_seed(0)
    x = torch.randn(ranks * TOKENS, WIDTH).to(device)
    scores = torch.randn(ranks * TOKENS, ranks * EXPERTS_PER_RANK).to(device)
    everyone, ours = Experts(ranks * EXPERTS_PER_RANK).to(device), Experts(EXPERTS_PER_RANK).to(device)
    ours.load_state_dict({name: value.chunk(ranks)[rank] for name, value in everyone.state_dict().items()})
    expected = [whole.chunk(ranks)[rank] for whole in step(x, scores, everyone, parallel=False)]
    actual = step(x.chunk(ranks)[rank], scores.chunk(ranks)[rank], ours, parallel=True)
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
    rank = distributed.get_rank()
    error = largest_error(device, rank, distributed.get_world_size())
    distributed.destroy_process_group()
    if not error <= TOLERANCE:
        raise SystemExit(f"rank {rank} differs from one process by {error:.1e}")
    print(f"rank {rank} matches one process: the output and gradients differ by at most {error:.1e}")


if __name__ == "__main__":
    main()
