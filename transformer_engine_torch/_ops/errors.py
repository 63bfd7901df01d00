"""What the extension reports, as Python's exceptions and warnings."""

import re
import warnings

import torch

_INVALID = re.compile(r"\[invalid\] (.*)")
_UNSUPPORTED = re.compile(r"\[unsupported\] (.*)")
_ALLOCATION = re.compile(r"\[allocation on (\S+)\] out of memory\. Tried to (allocate (\d+) .*)\n?(.*)")
_SHORTAGE = re.compile("out of memory|can't allocate memory|bad_alloc")  # The allocators' own words.


def _refusal(size: int, device: str) -> str:
    """What the allocator says to the same request again, where the stable ABI has swallowed its exception.

    Nothing, if it now succeeds: the failed call has since freed what it held.
    """
    try:
        torch.empty(min(size, 2**62), dtype=torch.uint8, device=device)
    except RuntimeError as error:
        return str(error)
    return ""


def _allocation_error(device: str, request: str, size: str, cause: str) -> Exception:
    cause = cause or _refusal(int(size), device)
    if cause and not _SHORTAGE.search(cause):
        return RuntimeError(f"could not {request} on {device}: {cause}")
    # Trainers that look for a batch size know these words.
    return torch.OutOfMemoryError(
        f"{'' if device == 'cpu' else 'CUDA '}out of memory. Tried to {request}. {cause}"
    )


def typed(error: RuntimeError) -> Exception:
    """Restores an error's type from the tag that csrc/torch_backend.h or a binding put in its message."""
    if found := _INVALID.search(str(error)):
        return ValueError(found[1])
    if found := _UNSUPPORTED.search(str(error)):
        return NotImplementedError(found[1])
    found = _ALLOCATION.search(str(error))
    return _allocation_error(*found.groups()) if found else error


def warn_of_emulation(cause: str) -> None:
    warnings.warn(
        f"transformer_engine_torch emulates an FP8 GEMM on this GPU, with FP8's rounding but not its "
        f"speed: {cause}. This is said once; te.path_counts() shows the engine of every GEMM.",
        stacklevel=2,
    )
