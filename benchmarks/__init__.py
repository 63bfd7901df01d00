"""Speed and memory beside the peers, on one GPU: `python -m benchmarks`."""
