"""Whole training jobs, beside the peers: `python -m benchmarks.jobs`."""
