"""Linear layers whose operands are DTensors, as `ColwiseParallel` and `RowwiseParallel` make them.

Each rank multiplies its own shards with its own scales. No collective starts here: the parallel style's hooks
gather the input and reduce the output.
"""

import sys
from collections.abc import Callable
from typing import Any

from torch import Size, Tensor

from .._base.checks import FLOATS, PLAIN, check_shape, check_tensor
from .._base.torch_internals import local_shard
from .._functional.linear import UNWRAPPERS


def is_distributed(tensor: object) -> bool:
    if type(tensor) in PLAIN:
        return False
    module = sys.modules.get("torch.distributed.tensor")  # Slow to import, and loaded if there is a DTensor.
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Tensor) -> Tensor:
    """This rank's shard of a DTensor, or else the tensor itself."""
    return local_shard(tensor) if is_distributed(tensor) else tensor


def _placements_along(axis: int, x: Any, weight: Any, bias: Any) -> tuple[Any, Any, Any, Any]:
    """Along one mesh axis: those of the output, and of the gradients of x, the weight and the bias."""
    from torch.distributed.tensor import Partial, Replicate, Shard

    last = x.dim() - 1
    given = (x.placements[axis], weight.placements[axis])
    result: tuple[Any, Any, Any, Any]
    if given == (Replicate(), Shard(0)):
        result = (Shard(last), Partial(), Shard(0), Shard(0))
    elif given[0] in (Shard(last), Shard(-1)) and given[1] == Shard(1):
        result = (Partial(), given[0], Shard(1), Replicate())
    elif given == (Replicate(), Replicate()):
        result = (Replicate(), Replicate(), Replicate(), Replicate())
    elif type(given[0]) is Shard and given[0].dim % x.dim() != last and given[1] == Replicate():
        result = (given[0], given[0], Partial(), Partial())
    else:
        raise ValueError(
            f"x is placed as {given[0]} and weight as {given[1]}; no rank can multiply such shards alone"
        )
    needed = Shard(0) if given[1] == Shard(0) else Replicate()
    if bias is not None and bias.placements[axis] != needed:
        raise ValueError(f"bias is placed as {bias.placements[axis]}; this weight needs {needed}")
    return result


def _local_bias(bias: Any, gradient_placements: Any, output_placements: Any) -> Tensor:
    """Where partial outputs are summed, only the first rank adds the bias; every rank gets its gradient."""
    shard = bias.to_local(grad_placements=gradient_placements)
    coordinate = bias.device_mesh.get_coordinate()
    adds = all(
        coordinate[axis] == 0 for axis, placement in enumerate(output_placements) if placement.is_partial()
    )
    return shard if adds else shard - shard.detach()


def _check_operands(x: Any, weight: Any, bias: Any) -> None:
    """Judges whole shapes: uneven shards may fit on one rank only, which would then wait for the others."""
    for name, operand in (("weight", weight), ("x", x), ("bias", bias)):
        if operand is None:
            continue
        if not is_distributed(operand):
            raise TypeError(f"{name} is a plain tensor among DTensors; all operands must be DTensors or none")
        if operand.device_mesh != weight.device_mesh:
            raise ValueError(
                f"{name} is on {operand.device_mesh} but weight is on {weight.device_mesh}; they must be on "
                "one mesh"
            )
    check_tensor("weight", weight, FLOATS, axes=2, distributed=True)
    check_shape("x", x, (*x.shape[:-1], weight.shape[1]))
    if bias is not None:
        check_shape("bias", bias, weight.shape[:1])


def _sharded_linear(x: Any, weight: Any, bias: Any, multiply: Callable[..., Tensor]) -> Tensor:
    from torch.distributed.tensor import DTensor

    _check_operands(x, weight, bias)
    mesh = weight.device_mesh
    output, dx, dw, db = zip(
        *[_placements_along(axis, x, weight, bias) for axis in range(mesh.ndim)], strict=True
    )
    local_bias = None if bias is None else _local_bias(bias, db, output)
    y = multiply(x.to_local(grad_placements=dx), weight.to_local(grad_placements=dw), local_bias)
    shape = (*x.shape[:-1], weight.shape[0])
    strides = [1]
    for size in reversed(shape[1:]):
        strides.insert(0, strides[0] * size)
    return DTensor.from_local(y, mesh, output, run_check=False, shape=Size(shape), stride=tuple(strides))


UNWRAPPERS.append((is_distributed, _sharded_linear))
