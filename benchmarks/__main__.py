"""Runs the benchmark, prints a table and writes JSON."""

import argparse
import sys
from pathlib import Path

import torch

from . import dense, engines, generation, grouped, host, loss, models, optimizer, report, routing, sharing

WORKLOADS = {
    "cpu": dense.cpu,
    "host": host.chains,
    "lone-layer": dense.lone_layer,
    "quantize": dense.quantize,
    "gemm": dense.gemm,
    "linear": dense.linear,
    "break-even": dense.break_even,
    "permute": routing.permutes,
    "chunk-sort": routing.chunk_sort,
    "grouped-kernels": grouped.kernels,
    "grouped-layers": grouped.layers,
    "dequantized": engines.dequantized,
    "portable": engines.portable,
    "sharing": sharing.steps,
    "loss": loss.losses,
    "optimizer": optimizer.steps,
    "moe": models.moe,
    "llama": models.llama,
    "llama-compiled": models.llama_compiled,
    "generate": generation.frozen,
    "generate-trainable": generation.trainable,
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, metavar="NAME", help=", ".join(WORKLOADS))
    parser.add_argument(
        "--json", type=Path, default=Path("build/benchmarks.json"), help="where to write the figures"
    )
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        if set(arguments.only or []) - {"cpu"}:
            parser.error("there is no GPU; only the cpu workload can run")
        print("no GPU: running the cpu workload alone", file=sys.stderr)
        arguments.only = ["cpu"]
    return arguments


def main() -> None:
    arguments = parse_arguments()
    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    results, counts = [], host.counts("cuda" if torch.cuda.is_available() else "cpu")
    for name in arguments.only or WORKLOADS:
        torch.manual_seed(0)
        for result in WORKLOADS[name]():
            print(
                f"{result.row} [{result.shape}]: {result.ours:.3f} against {result.baseline:.3f}",
                file=sys.stderr,
            )
            results.append(result)
        torch.cuda.empty_cache()
        report.save(arguments.json, report.summary(results, counts))
    print(report.table(report.summary(results, counts)))


main()
