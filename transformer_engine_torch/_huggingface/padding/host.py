"""Moving a batch's mask, positions and labels to the host with one wait, and indices back with none.

The GPU is idle from that wait until the first block, so the copies are NumPy arrays, whose operations take
a fraction of a tensor's time.
"""

from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from ..._base.torch_internals import version_of

Array = NDArray[Any]

_EXACT = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else version_of(tensor)


def is_readable(value: object) -> bool:
    """Whether it is a matrix of values that are known now. Those of a CUDA graph change at each replay."""
    if type(value) is not Tensor or value.dim() != 2 or value.layout is not torch.strided or value.is_nested:
        return False
    return value.is_cpu or (value.is_cuda and not torch.cuda.is_current_stream_capturing())


class HostCopies:
    """One call's tensors, on the host. A copy is int64, and that of a floating-point mask is 0 or 1."""

    def __init__(self) -> None:
        self._copies: list[tuple[Tensor, int, Array]] = []
        self.pending: tuple[torch.cuda.Stream, torch.cuda.Event] | None = None  # The copy under way.

    def _copy_of(self, tensor: Any) -> Array | None:
        return next(
            (copy for known, at, copy in self._copies if known is tensor and at == version(known)), None
        )

    def find(self, tensor: Any) -> Array | None:
        """None unless it is on the host or has been read. The first use of a copy waits for them all."""
        if (copy := self._copy_of(tensor)) is None:
            # Clone it, since a tensor that NumPy has seen can no longer be resized.
            return _as_numbers(tensor).clone().numpy() if is_readable(tensor) and tensor.is_cpu else None
        self._wait()
        return copy

    def _wait(self) -> None:
        if self.pending is not None:
            (stream, event), self.pending = self.pending, None
            (stream if torch.cuda.get_sync_debug_mode() else event).synchronize()  # That mode sees no event.

    def read(self, tensors: Sequence[Any]) -> None:
        """Starts the copies without waiting, so that the host's next work overlaps the GPU's last step."""
        unknown = [x for x in tensors if is_readable(x) and x.is_cuda and self._copy_of(x) is None]
        unknown = [tensor for tensor in unknown if tensor.device == unknown[0].device]
        if unknown:
            self._wait()  # The last copy may be from another device.
            joined = torch.cat([_as_numbers(tensor).flatten() for tensor in unknown])
            joined = joined.to("cpu", non_blocking=True)
            stream = torch.cuda.current_stream(unknown[0].device)
            self.pending = stream, stream.record_event()
            for tensor, copy in zip(unknown, joined.split([x.numel() for x in unknown]), strict=True):
                self._copies.append((tensor, version(tensor), copy.view(tensor.shape).numpy()))


def _as_numbers(tensor: Tensor) -> Tensor:
    return (tensor if tensor.dtype in _EXACT else tensor != 0).long()


def upload(array: Array, device: torch.device) -> Tensor:
    """A copy from pageable memory would wait for the GPU."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
