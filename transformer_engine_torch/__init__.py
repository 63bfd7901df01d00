"""FP8 training for PyTorch."""

from ._native import build_info, path_counts
from ._routing import (
    moe_permute,
    moe_permute_and_pad_with_probs,
    moe_permute_with_probs,
    moe_sort_chunks_by_index,
    moe_sort_chunks_by_index_with_probs,
    moe_tokens_per_expert,
    moe_unpermute,
)

__all__ = [
    "build_info",
    "moe_permute",
    "moe_permute_and_pad_with_probs",
    "moe_permute_with_probs",
    "moe_sort_chunks_by_index",
    "moe_sort_chunks_by_index_with_probs",
    "moe_tokens_per_expert",
    "moe_unpermute",
    "path_counts",
]
