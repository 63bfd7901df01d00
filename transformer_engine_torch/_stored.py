"""All that stored models and reports name. None of it may be renamed, or take other arguments.

Pickles name public classes and `PRIVATE_NAMES` as attributes of the package, so files are free to move.
Each definition stays with the code that needs it. tests/release holds stored files, which must always open.

Kinds, which `_new_converted(kind, original_class)` takes:
    "linear", "written-out linear", "conv1d", "attention", "batched experts", "parent", "norm",
    "positions", "loss", "checkpointing"

Attributes of modules:
    recipe, _te_own_recipe     a layer's recipe, and the one that it was built with
    fuse_wgrad_accumulation    the option of that name
    _amax_history              delayed scaling's history, laid out as te.h says
    _te_note, _te_height       what `convert` leaves for `report` and `revert`
    _te_pinned_by              the class whose `forward` needs this module's exact class
    _te_loss_recipe            the recipe of a fused loss
    _te_unpad                  the option of that name, unless it is None
    _te_frozen_hooks           the handles of `_save_frozen` and `_load_frozen`
    _te_earlier_scales         by name, the scales of weights that `revert` took out of FP8
    _te_source                 what `load_fp8` keeps for `save_fp8`, with the keys of `Source`

Attributes of recipes:
    _choice                    why `convert` chose it, as a key of `REASONS` in `_fuse/choices.py`

Migrations from 0.1.0, in `_convert/frozen_state.py`:
    A model with weights in FP8 has `_refuse_saving` as its `save_pretrained`, which `allow_saving` drops.
    Its layers have a `weight_scale_inv` attribute, which `thaw` drops.
    Its `state_dict` has codes and `weight_scale_inv` under two keys, which `_load_frozen` joins.
"""

from collections.abc import Callable
from types import ModuleType

from torch.serialization import add_safe_globals

from ._convert.class_swap import _new_converted
from ._convert.frozen_state import _load_frozen, _refuse_saving, _save_frozen
from ._convert.report import _ReportTable
from ._diagnose.table import _DiagnosisTable
from ._diagnose.timings import _TimingTable
from ._huggingface.experts import _ExpertsConfig
from ._ops.flops import _product_op
from ._weights.frozen import _new_frozen
from ._weights.stored import _new_stored

PRIVATE_NAMES: tuple[Callable[..., object], ...] = (
    _DiagnosisTable,
    _ExpertsConfig,
    _ReportTable,
    _TimingTable,
    _load_frozen,
    _new_converted,
    _new_frozen,
    _new_stored,
    _product_op,
    _refuse_saving,
    _save_frozen,
)


def publish(package: ModuleType) -> None:
    """Makes the package the home of its public classes and of `PRIVATE_NAMES`, as pickle sees them."""
    public = [getattr(package, name) for name in package.__all__]
    classes: list[Callable[..., object]] = [item for item in public if isinstance(item, type)]
    for definition in classes + list(PRIVATE_NAMES):
        definition.__module__ = package.__name__
        setattr(package, definition.__name__, definition)
    add_safe_globals([_new_frozen, _new_stored])  # So that a `state_dict` loads with weights_only=True.
