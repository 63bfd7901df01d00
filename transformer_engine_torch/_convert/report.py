"""Saying how each candidate layer of a model would run now."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import nn

from .._distributed.fsdp import gathered_modules
from .._functional.recipes import resolve
from ..recipe import Recipe
from .blocks.fusions import fusion_notes
from .candidates import NOTE, Candidate, candidates, check_model, lapse, obstacle, roles, widths_of
from .conventions import output_heads
from .frozen_state import is_frozen
from .gather import gathering_note
from .lora import parameter_adapter_note
from .table import LOSSES, NORMS, POSITIONS

_FAST_PATH = "not in FP8 on TransformerEncoderLayer's inference fast path"
_NO_FORMATS = "not in FP8: the recipe has no formats"


@dataclass(frozen=True)
class LayerReport:
    """One candidate layer. `reason` says why it was skipped or, if there is more to say, how it runs."""

    name: str
    converted: bool
    recipe: Recipe | None
    reason: str


class _ReportTable(list[LayerReport]):
    """A list that prints as a table."""

    fused_norms: tuple[str, ...] = ()
    skips_packing_check: tuple[str, ...] = ()

    def __repr__(self) -> str:
        rows = [("layer", "recipe", "reason")]
        for layer in self:
            recipe = type(layer.recipe).__name__ if layer.converted else "skipped"
            rows.append((layer.name or "(root)", recipe, layer.reason))
        names, recipes = (max(len(row[column]) for row in rows) for column in (0, 1))
        lines = [f"{name:<{names}}  {recipe:<{recipes}}  {reason}".rstrip() for name, recipe, reason in rows]
        converted = sum(layer.converted and _NO_FORMATS not in layer.reason for layer in self)
        norms = [f"norms that run as one kernel: {len(self.fused_norms)}"] if self.fused_norms else []
        return "\n".join([*lines, *norms, f"{converted} of {len(self)} layers run in FP8"])


def _joined(*notes: str | None) -> str:
    return "; ".join(filter(None, notes))


def _block_notes(model: nn.Module, layers: list[Candidate]) -> dict[int, str]:
    """By layer id, how its parents run it."""
    parts = roles(model, layers)
    eligible = [each for each in layers if each.converted or not parts[id(each.layer)]]
    notes = fusion_notes(model, widths_of(eligible))
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoderLayer):
            notes.update({id(each): _joined(notes.get(id(each)), _FAST_PATH) for each in module.children()})
    return notes


def _loss_notes(model: nn.Module) -> dict[int, str]:
    """By the id of each module in a head, how its loss is computed."""
    notes, gathered = {}, gathered_modules(model)
    for module in filter(LOSSES.is_applied, model.modules()):
        notes.update(dict.fromkeys(output_heads(module), LOSSES.note(module, id(module) in gathered)))
    return notes


def _caveats(candidate: Candidate, recipe: Recipe) -> Iterator[str]:
    users = (candidate.callers.partial_bypass(candidate.layer, each) for each in candidate.ancestors)
    if user := next(filter(None, users), ""):
        yield f"not in FP8 where {user} multiplies by its weight without calling it"
    if not any(cast.dtype for cast in recipe._casts):
        yield _NO_FORMATS


def _describe(candidate: Candidate, notes: dict[int, str], loss_note: str | None) -> LayerReport:
    name, layer = candidate.names[0], candidate.layer
    stored = vars(layer).get(NOTE, "")
    if not candidate.converted:
        return LayerReport(
            name, False, None, _joined(obstacle(candidate) or stored or "not converted", loss_note)
        )
    if why := lapse(candidate):
        return LayerReport(name, False, None, _joined(f"not in FP8: {why}", loss_note))
    recipe = resolve(getattr(layer, "recipe", None), candidate.rule.default_recipe)
    adapters = parameter_adapter_note(candidate.ancestors[0])
    said = candidate.rule.note(layer), loss_note or notes.get(id(layer)), adapters, stored
    form = "stored in FP8" if is_frozen(layer) else gathering_note(layer)
    return LayerReport(name, True, recipe, _joined(*said, *_caveats(candidate, recipe), form))


def report(model: nn.Module) -> list[LayerReport]:
    """Every layer that `convert` considers: its recipe and whether it is fused now, or why it is skipped.

    The list prints as a table. Its attribute `fused_norms` names the written-out norms that `convert` fused,
    and `skips_packing_check` the Hugging Face models that do not read back positions that they made.
    """
    check_model(model)
    layers = candidates(model)
    notes, losses = _block_notes(model, layers), _loss_notes(model)
    table = _ReportTable(_describe(each, notes, losses.get(id(each.layer))) for each in layers)
    table.fused_norms = tuple(name for name, module in model.named_modules() if NORMS.runs_fused(module))
    table.skips_packing_check = tuple(
        name for name, each in model.named_modules() if POSITIONS.skips_check(each)
    )
    return table
