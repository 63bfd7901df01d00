"""Group sizes, turned into the plan that grouped operators read on the device."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ._checks import INDICES, check_count, check_same_device, check_shape, check_tensor, is_fake
from ._formats import TILE
from ._native import native_op, traceable

_plan_groups_native = native_op("plan_groups")

GroupSizes = Tensor | Sequence[int]


class Groups(NamedTuple):
    plan: Tensor
    number: int


def padded_rows(plan: Tensor, groups: int) -> int:
    """The length of the token axis once every group starts on a tile."""
    return (plan.shape[0] - groups - 1) * TILE


def _check_host_sizes(sizes: list[int], rows: int) -> None:
    if min(sizes, default=0) < 0:
        raise ValueError(f"group_sizes holds {min(sizes)}; sizes must not be negative")
    if sum(sizes) > rows:
        raise ValueError(f"group_sizes sums to {sum(sizes)}; there are only {rows} rows")


@traceable("(Tensor sizes, SymInt rows, Device device) -> Tensor")
def _plan_groups(sizes: Tensor, rows: int, device: torch.device) -> Tensor:
    if sizes.is_cpu and not is_fake(sizes):  # A fake tensor has no values; the compiled graph checks them.
        _check_host_sizes(sizes.tolist(), rows)
        sizes = sizes.clone().pin_memory() if device.type == "cuda" else sizes
    sizes = sizes.to(device, non_blocking=True)
    records = sizes.shape[0] + 1
    plan = sizes.new_empty((records + rows // TILE + records, 4), dtype=torch.int32)
    _plan_groups_native(sizes, rows, plan)
    return plan


def plan_groups(sizes: Tensor, rows: int) -> Groups:
    """For sizes that the library computed itself."""
    return Groups(_plan_groups(sizes, rows, sizes.device), sizes.shape[0])


def plan_user_groups(group_sizes: GroupSizes, number: int, rows_name: str, rows: Tensor) -> Groups:
    if isinstance(group_sizes, (list, tuple)):
        counts = [check_count("an entry of group_sizes", size) for size in group_sizes]
        group_sizes = torch.tensor(counts, dtype=torch.int64, device="cpu")
    check_tensor("group_sizes", group_sizes, INDICES)
    assert isinstance(group_sizes, Tensor)
    check_shape("group_sizes", group_sizes, [number])
    if not group_sizes.is_cpu:
        check_same_device(rows_name, rows, group_sizes=group_sizes)
    return Groups(_plan_groups(group_sizes, rows.shape[0], rows.device), number)
