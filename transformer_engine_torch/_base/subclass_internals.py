from typing import Any

import torch
from torch import Tensor

from .torch_internals import _find

tree_map_only = _find("torch.utils._pytree", "tree_map_only")
_will_execute = _find("torch._C", "_will_engine_execute_node")
NO_TORCH_FUNCTION = _find("torch._C", "_disabled_torch_function_impl")


def new_wrapper(cls: Any, like: Tensor, dtype: torch.dtype) -> Any:
    """A tensor without memory, whose class serves every operator through `__torch_dispatch__`."""
    return Tensor._make_wrapper_subclass(cls, like.shape, like.stride(), dtype=dtype, device=like.device)


def written_arguments(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """Those that the operator's schema says it changes, with lists of them spread out."""
    parameters = op._schema.arguments
    given = dict(zip([each.name for each in parameters], args, strict=False)) | kwargs
    written = [given.get(each.name) for each in parameters if each.alias_info and each.alias_info.is_write]
    return [item for each in written for item in (each if isinstance(each, (list, tuple)) else [each])]


def will_accumulate(node: Any) -> bool:
    """In backward: whether this pass adds to the `.grad` of the leaf that has this node."""
    try:
        return _will_execute(node)
    except RuntimeError:  # `autograd.grad` returns that leaf's gradient instead.
        return False
