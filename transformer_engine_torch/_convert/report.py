"""Saying how each candidate layer of a model ran in its last call."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import MappingProxyType

from torch import nn

from .._distributed.fsdp import gathered_modules
from .._functional.recipes import resolve
from .._fuse.choices import REASONS, WITHOUT_FP8, is_narrow
from ..recipe import Recipe
from .candidates import NOTE, Candidate, candidates, check_model, fp8_skip_reason, parent_of, skip_reason
from .class_swap import follows_class
from .conventions import output_heads
from .frozen_state import is_frozen
from .gather import gathering_note
from .last_call import Run, checkpointed_blocks, choice_of, fused_norms, last_runs, uncaptured_reason
from .table import FUSION_RULES

_FAST_PATH = "not in FP8 on TransformerEncoderLayer's inference fast path"
_NO_FORMATS = "not in FP8: the recipe has no formats"
_NO_PATTERN = "no pattern matches the code around it"
_UNKNOWN = "fusions are not known until the first call"

Row = tuple[str, str, str]  # A name, a recipe and a reason.


@dataclass(frozen=True)
class LayerReport:
    """One candidate layer. `reason` says why it was skipped or, if there is more to say, how it runs."""

    name: str
    converted: bool
    recipe: Recipe | None
    reason: str


def _ranges(numbers: list[int]) -> str:
    runs = [
        [number for _, number in run]
        for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    ]
    text = ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"[{text}]" if len(numbers) > 1 else text


def _folded(rows: list[Row]) -> list[Row]:
    """Rows that differ only in a number in their names become one, as in `layers.[0-31].mlp.up_proj`."""
    for place in reversed(range(max((row[0].count(".") + 1 for row in rows), default=0))):
        groups: dict[tuple[str, ...], list[int]] = {}
        for name, *rest in rows:
            parts = name.split(".")
            numbers = [int(parts[place])] if place < len(parts) and parts[place].isdecimal() else []
            parts[place : place + len(numbers)] = ["\0"] * len(numbers)
            groups.setdefault((".".join(parts), *rest), []).extend(numbers)
        rows = [(key[0].replace("\0", _ranges(numbers)), key[1], key[2]) for key, numbers in groups.items()]
    return rows


class _ReportTable(list[LayerReport]):
    """A list that prints as a table."""

    fused_norms: tuple[str, ...] = ()
    skips_packing_check: tuple[str, ...] = ()
    padding: str = ""
    checkpointing: Mapping[str, str] = MappingProxyType({})

    def __repr__(self) -> str:
        rows = [
            (
                layer.name or "(root)",
                type(layer.recipe).__name__ if layer.converted else "skipped",
                layer.reason,
            )
            for layer in self
        ]
        rows = [("layer", "recipe", "reason"), *_folded(rows)]
        names, recipes = (max(len(row[column]) for row in rows) for column in (0, 1))
        lines = [f"{name:<{names}}  {recipe:<{recipes}}  {reason}".rstrip() for name, recipe, reason in rows]
        exact = _NO_FORMATS, *(REASONS[choice] for choice in WITHOUT_FP8)
        converted = sum(layer.converted and not any(why in layer.reason for why in exact) for layer in self)
        norms = [f"norms that run as one kernel: {len(self.fused_norms)}"] if self.fused_norms else []
        padding = [f"padding: {self.padding}"] if self.padding else []
        blocks = _folded([(name, "", way) for name, way in self.checkpointing.items()])
        lines += [f"{name or '(root)'}: {way}" for name, _, way in blocks]
        return "\n".join([*lines, *norms, *padding, f"{converted} of {len(self)} layers run in FP8"])


def _joined(*notes: str | None) -> str:
    return "; ".join(filter(None, notes))


def _loss_notes(model: nn.Module) -> dict[int, str]:
    """By the id of each module in a head, how its loss is computed."""
    notes, gathered = {}, gathered_modules(model)
    for module in filter(FUSION_RULES["loss"].is_applied, model.modules()):
        note = FUSION_RULES["loss"].note(module, id(module) in gathered)
        notes.update(dict.fromkeys(output_heads(module), note))
    return notes


def _fusion(candidate: Candidate, run: Run) -> str:
    note, causes, parent = run.note, run.causes, parent_of(candidate)
    if note is None:
        return _UNKNOWN
    if note.fusion:
        apart = f"not with the rest of its block, since {causes[0]}" if causes else ""
        return _joined(f"fused: {note.fusion}", apart)
    if not note.is_called:
        return "unfused: it was not called"
    of_parent = "" if parent is None or run.is_captured else uncaptured_reason(parent)
    reasons = candidate.rule.fusion_skip_reason(candidate.layer), *reversed(causes), of_parent, _NO_PATTERN
    return f"unfused: {next(filter(None, reasons))}"


def _bypass(candidate: Candidate, run: Run) -> str:
    """How the last call went round a layer, or ""."""
    parent = parent_of(candidate)
    if run.note is None or run.note.is_called or parent is None:
        return ""
    if run.note.is_weight_read:
        return f"{type(parent).__name__} uses its weight without calling it"
    is_patched = "forward" in vars(parent) and not follows_class(parent)
    return f"the replaced forward of {type(parent).__name__} does not call it" if is_patched else ""


def _caveats(candidate: Candidate, run: Run, recipe: Recipe) -> Iterator[str]:
    if run.note is not None and run.note.is_weight_read:
        user = type(parent_of(candidate)).__name__
        yield f"not in FP8 where {user} multiplies by its weight without calling it"
    if isinstance(parent_of(candidate), nn.TransformerEncoderLayer):
        yield _FAST_PATH
    if not recipe._choice and not any(cast.dtype for cast in recipe._casts):
        yield _NO_FORMATS


def _describe(candidate: Candidate, run: Run, loss_note: str | None) -> LayerReport:
    name, layer = candidate.names[0], candidate.layer
    stored = vars(layer).get(NOTE, "")
    if candidate.rule.is_applied(layer) and is_narrow(layer):
        return LayerReport(name, False, None, _joined(stored, REASONS["narrow"], _fusion(candidate, run)))
    if not candidate.converted:
        return LayerReport(
            name, False, None, _joined(skip_reason(candidate) or stored or "not converted", loss_note)
        )
    if why := fp8_skip_reason(candidate, run.is_captured) or _bypass(candidate, run):
        return LayerReport(name, False, None, _joined(f"not in FP8: {why}", loss_note))
    recipe = resolve(getattr(layer, "recipe", None), candidate.rule.default_recipe)
    said = loss_note or _fusion(candidate, run), candidate.rule.note(layer, candidate.ancestors[0]), stored
    form = "stored in FP8" if is_frozen(layer) else gathering_note(layer)
    choice = REASONS.get(choice_of(candidate, run))
    return LayerReport(name, True, recipe, _joined(*said, choice, *_caveats(candidate, run, recipe), form))


def report(model: nn.Module) -> list[LayerReport]:
    """Every layer that `convert` considers: its recipe and how it ran in the last call, or why it is skipped.

    The list prints as a table. Its attribute `fused_norms` names the written-out norms that ran in a kernel,
    and `skips_packing_check` the Hugging Face models that do not read back positions that they made.
    `padding` says whether the last call skipped its padding, and if not, why.
    `checkpointing` says by name how each block with gradient checkpointing was last recomputed.
    """
    check_model(model)
    layers = candidates(model)
    runs, losses, positions = last_runs(layers), _loss_notes(model), FUSION_RULES["positions"]
    table = _ReportTable(
        _describe(candidate, runs[id(candidate.layer)], losses.get(id(candidate.layer)))
        for candidate in layers
    )
    table.fused_norms = fused_norms(model)
    table.checkpointing = checkpointed_blocks(model)
    table.skips_packing_check = tuple(
        name for name, module in model.named_modules() if positions.skips_check(module)
    )
    table.padding = positions.note(model)
    return table
