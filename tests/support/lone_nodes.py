"""Nodes that only converted blocks use, each run as a plan of its own."""

from transformer_engine_torch._functional.norm import check_spec, norm_in_slots
from transformer_engine_torch._plan import nodes
from transformer_engine_torch._plan.plan import build


def normalize(x, spec, dtype, residual=None):
    """`residual + norm(x).to(dtype)`."""
    norm = check_spec("norm", spec)
    tensors = x, residual, *norm[:2]
    node = nodes.Normalize(0, norm_in_slots(norm[2:], 2, tensors), dtype, 4, None if residual is None else 1)
    return build(nodes.Graph((node,), (4,)), tensors)(*tensors)[0]


def rotate_projections(q, k, cos, sin, q_spec, k_spec, head_dim):
    """From [B, S, H * head_dim] to [B, H, S, head_dim]."""
    q_norm, k_norm = check_spec("q_norm", q_spec), check_spec("k_norm", k_spec)
    tensors = q, k, cos, sin, *q_norm[:2], *k_norm[:2]
    heads = (
        nodes.Heads(0, 8, norm_in_slots(q_norm[2:], 4, tensors)),
        nodes.Heads(1, 9, norm_in_slots(k_norm[2:], 6, tensors)),
    )
    return build(nodes.Graph((nodes.Rotary(heads, 2, 3, False, head_dim),), (8, 9)), tensors)(*tensors)
