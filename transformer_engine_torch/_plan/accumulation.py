"""Adding a weight's gradient to its `.grad` as it is computed, which saves autograd's pass over both.

Autograd is then given sparse zeros. So it still bumps the version of `.grad`, orders its streams, and runs
all that waits for the sum: post-accumulate hooks, and DDP's reducer. Whatever could see the zeros in place of
the gradient keeps the usual way.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._base.checks import PLAIN
from .._base.torch_internals import has_node_hooks, has_tensor_hooks, is_traced, will_accumulate

# In elements, by kind of device. Below it the checks cost the host more than the GPU saves. On the CPU,
# threads may run backward passes at once, and only autograd's own sum takes a lock.
SMALLEST_WEIGHT = {"cuda": 1 << 22}
_ALIGNMENT = 16  # Of a result that the fast engines can write.
PASSES_WEIGHT = "te_passes_weight"  # On a node that hands its first input on, as its second output.


def is_worthwhile(weight: Any) -> bool:
    if type(weight) not in PLAIN or torch.compiler.is_compiling():
        return False
    return weight.numel() >= SMALLEST_WEIGHT.get(weight.device.type, float("inf"))


def _is_writable(grad: Tensor, weight: Tensor) -> bool:
    if type(grad) is not Tensor or type(weight) not in PLAIN or grad.layout is not torch.strided:
        return False
    is_dense = grad.is_contiguous() or grad.mT.is_contiguous()
    return is_dense and grad.dtype == weight.dtype and grad.data_ptr() % _ALIGNMENT == 0


def _may_add_to(node: Any) -> bool:
    weight = node.variable
    is_seen = has_tensor_hooks(weight) or not weight.requires_grad or not will_accumulate(node)
    return not is_seen and _is_writable(weight.grad, weight) and not has_node_hooks(node)


def _is_on_default_stream(device: torch.device) -> bool:
    """Autograd sums on one stream for each weight. Passes on several streams would race here."""
    return device.type != "cuda" or torch.cuda.current_stream(device) == torch.cuda.default_stream(device)


def _origin(edge: tuple[Any, int]) -> Any:
    node, output = edge
    return node.next_functions[0][0] if output == 1 and hasattr(node, PASSES_WEIGHT) else node


def grads_to_add_to(ctx: Any, weights: Sequence[tuple[int, int]]) -> dict[int, Tensor]:
    """The `.grad`s that backward may add to in place. `weights` has each one's key and input index."""
    edges, leaves = ctx.next_functions, {}
    for key, place in weights:
        node = _origin(edges[place])
        leaf = getattr(node, "variable", None)
        if leaf is not None and leaf.grad is not None:
            leaves[key], device = node, leaf.device
    if not leaves or is_traced() or torch.is_anomaly_enabled():
        return {}
    if not _is_on_default_stream(device) or has_node_hooks(ctx):
        return {}
    return {key: node.variable.grad for key, node in leaves.items() if _may_add_to(node)}


@functools.lru_cache(maxsize=256)
def _sparse_zeros(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.zeros(shape, dtype=dtype, layout=torch.sparse_coo, device=device)


def placeholder_for(grad: Tensor) -> Tensor:
    return _sparse_zeros(grad.shape, grad.dtype, grad.device)
