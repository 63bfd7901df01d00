"""Group sizes as the user gives them, brought to the device of the rows that they split."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._base.checks import INDICES, check_count, check_same_device, check_shape, check_tensor
from .._base.torch_internals import is_fake
from .registry import traceable

GroupSizes = Tensor | Sequence[int]


def _check_host_sizes(sizes: list[int], rows: int) -> None:
    if min(sizes, default=0) < 0:
        raise ValueError(f"group_sizes holds {min(sizes)}; sizes must not be negative")
    if sum(sizes) > rows:
        raise ValueError(f"group_sizes sums to {sum(sizes)}; there are only {rows} rows")


def sent_to(device: torch.device, values: Tensor) -> Tensor:
    """Sends a private copy of host values, since the caller may reuse its own before the transfer has run."""
    if not values.is_cpu:
        return values
    private = values.clone()
    if device.type == "cuda" and not is_fake(private):
        private = private.pin_memory()
    return private.to(device, non_blocking=True)


@traceable("(Tensor sizes, SymInt rows, Device device) -> Tensor")
def _send_sizes(sizes: Tensor, rows: int, device: torch.device) -> Tensor:
    if not is_fake(sizes):  # A fake tensor has no values; the compiled graph checks them.
        _check_host_sizes(sizes.tolist(), rows)
    return sent_to(device, sizes)


def sizes_beside(rows_name: str, rows: Tensor, group_sizes: GroupSizes, number: int) -> Tensor:
    """Checks that there are `number` group sizes, and returns them on the device of `rows`."""
    if isinstance(group_sizes, (list, tuple)):
        counts = [check_count("an entry of group_sizes", size) for size in group_sizes]
        group_sizes = torch.tensor(counts, dtype=torch.int64, device="cpu")
    check_tensor("group_sizes", group_sizes, INDICES)
    assert isinstance(group_sizes, Tensor)
    check_shape("group_sizes", group_sizes, [number])
    if group_sizes.is_cpu:
        return _send_sizes(group_sizes, rows.shape[0], rows.device)
    check_same_device(rows_name, rows, group_sizes=group_sizes)
    return group_sizes
