"""Which positions a call scores, and whether anything but its loss may read the others."""

import inspect
import traceback
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from .host import Array, HostCopies

LOSS_RECIPE = "_te_loss_recipe"  # On each model whose loss `convert` was asked to fuse.
IGNORED = -100


class Labels(NamedTuple):
    values: Any
    # Position t is scored by the label at t plus a shift. There are two if the model's way is not known.
    shifts: tuple[int, ...]
    ignore_index: int
    reader: str  # Who may read unscored positions, or "" if only a known loss gets the model's results.

    def scored(self, copies: HostCopies) -> Array | None:
        """In the labels' shape. None if that is not known without waiting."""
        values = copies.find(self.values)
        if values is None:
            return None
        is_label, scored = values != self.ignore_index, np.zeros_like(values, dtype=bool)
        for shift in self.shifts:
            scored[:, : values.shape[1] - shift] |= is_label[:, shift:]
        return scored


def labels_in(arguments: dict[str, Any], shifts: tuple[int, ...], reader: str) -> Labels | None:
    ignore_index, shifted = arguments.get("ignore_index", IGNORED), arguments.get("shift_labels")
    if shifted is not None:
        return Labels(shifted, (0,), ignore_index, reader)
    labels = arguments.get("labels")
    return None if labels is None else Labels(labels, shifts, ignore_index, reader)


def labels_of_trl() -> Labels | None:
    """TRL's trainers replace a model's `forward` by one that calls its backbone, and keep the labels."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        home = frame.f_globals.get("__name__", "").partition(".")[0]
        if home not in ("trl", "transformers", "torch", __name__.partition(".")[0]):
            return None
        owner = frame.f_locals.get("self") if home in ("trl", "transformers") else None
        if isinstance(owner, nn.Module) and LOSS_RECIPE in vars(owner):
            return labels_in(frame.f_locals, (1,), "") if home == "trl" and owner.training else None
    return None
