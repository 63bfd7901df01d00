"""A layer's amax histories under `DelayedScaling`. They live on the device and change only in backward."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ._quantize_ops import record_amax
from .recipe import DelayedScaling

_HEADER = 2  # The next amax and the cursor; see te_history_args.


class Histories(NamedTuple):
    input: Tensor | None = None
    weight: Tensor | None = None
    gradient: Tensor | None = None


NO_HISTORIES = Histories()


def fitting_history(history: Tensor | None, recipe: DelayedScaling, device: torch.device) -> Tensor:
    """`history` if it still suits the recipe and the device, or else an empty one. A row serves each role."""
    shape = (len(Histories._fields), _HEADER + recipe.amax_history_len)
    if (
        history is not None
        and history.shape == shape
        and history.device == device
        and not history.is_inference()
    ):
        return history
    with torch.inference_mode(False):  # A first call under inference_mode must not spoil later training.
        return torch.zeros(shape, dtype=torch.float32, device=device)


def split_history(history: Tensor | None) -> Histories:
    return NO_HISTORIES if history is None else Histories(*history.unbind())


def recording_options(recipe: DelayedScaling) -> tuple[int, bool]:
    return recipe.margin, recipe.amax_compute_algo == "most_recent"


def record_step(histories: Histories, recipe: DelayedScaling, amaxes: Sequence[Tensor]) -> None:
    for history, amax in zip(histories, amaxes, strict=True):
        record_amax(history, amax, *recording_options(recipe))
