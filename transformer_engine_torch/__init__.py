"""FP8 training for PyTorch."""

from ._native import build_info, path_counts

__all__ = ["build_info", "path_counts"]
