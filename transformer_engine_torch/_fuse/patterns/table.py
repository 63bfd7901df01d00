"""The table of patterns. Each is tried on every node in turn, so later ones extend earlier steps."""

from collections.abc import Callable
from typing import NamedTuple

from torch.fx import Node

from ..editor import Editor
from . import attention, dense, gates, heads, joins, latent, layouts, lora, mlps, normalize, rotary


class Pattern(NamedTuple):
    match: Callable[[Editor, Node], object]
    runs_backwards: bool = False  # From the last node, so that the largest match is found first.


PATTERNS = (
    Pattern(joins.interleaved_writes),
    Pattern(joins.parallel_branches),
    Pattern(dense.layer),
    Pattern(dense.bias),
    Pattern(lora.adapter),
    Pattern(dense.times_one),
    Pattern(mlps.mlp),
    Pattern(mlps.experts),
    Pattern(mlps.written_out_gelu),
    Pattern(latent.layer_on_view),
    Pattern(latent.down_projections),
    Pattern(latent.channels_in_pairs),
    Pattern(heads.unbound),
    Pattern(dense.pieces),
    Pattern(dense.siblings),
    Pattern(attention.repeated_keys),
    Pattern(attention.scaled_queries),
    Pattern(rotary.rotated_tail),
    Pattern(rotary.rotation, runs_backwards=True),
    Pattern(rotary.joined_streams),
    Pattern(rotary.head_norm, runs_backwards=True),
    Pattern(rotary.pair),
    Pattern(gates.gated_residual, runs_backwards=True),  # Or a norm would read the sum ahead of its cast.
    Pattern(normalize.before_layers),
    Pattern(dense.residual),
    Pattern(normalize.alone, runs_backwards=True),
    Pattern(attention.attention, runs_backwards=True),
    Pattern(attention.output_projection),
    Pattern(layouts.copy_before_sigmoid),
    Pattern(layouts.copy_for_cache),
    Pattern(layouts.needless_copy, runs_backwards=True),
    Pattern(attention.within_sequences),
)
