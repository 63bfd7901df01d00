"""What a model's earlier calls have shown, and what the models in one call share."""

import threading
import weakref
from typing import Any

from torch import nn

from ..._functional.embedding import TiedWeight
from .host import HostCopies, is_readable
from .labels import Labels
from .layouts import FlatLayout

UNPAD = "_te_unpad"  # On a model, if `convert` was given True or False.


class State:
    """Of one backbone. No copy or pickle holds it."""

    def __init__(self) -> None:
        self.note = "not skipped: no call with an attention_mask has run yet, outside torch.compile"
        self.skip_reason = ""  # Why its masks must be transformers' own.
        self.flat_skip_reason: str | None = None  # Why it must stay padded; None until its blocks are seen.
        self.has_run_flat = False
        self.skips_check = True  # Unless its last call that could have skipped the check for packing did not.
        self.makes_ranges = False  # Whether the last such call showed that its own positions are not packed.


states: weakref.WeakKeyDictionary[nn.Module, State] = weakref.WeakKeyDictionary()


class Call:
    """That of the outermost model, which the models inside it share."""

    def __init__(self, labels: Labels | None) -> None:
        self.labels, self.copies = labels, HostCopies()
        self.flat: FlatLayout | None = None  # If padding was skipped.
        self.head_weight: TiedWeight | None = None  # If the loss may be fused.

    def read(self, arguments: dict[str, Any]) -> None:
        """With neither a mask nor positions, the host does not wait for the labels either."""
        given = [arguments.get("attention_mask"), arguments.get("position_ids")]
        if any(map(is_readable, given)):
            self.copies.read([*given, self.labels and self.labels.values])


class _Running(threading.local):
    call: Call | None = None


running = _Running()


def state_of(model: nn.Module) -> State:
    return states.get(model) or states.setdefault(model, State())
