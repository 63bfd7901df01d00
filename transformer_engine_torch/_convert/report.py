"""Saying how each candidate layer of a model would run now."""

from dataclasses import dataclass

from torch import nn

from .._distributed.fsdp import is_fully_sharded
from .._functional.recipes import resolve
from ..recipe import Recipe
from .candidates import NOTE, Candidate, candidates, check_model, obstacle
from .table import NORMS, RULES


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

    def __repr__(self) -> str:
        rows = [("layer", "recipe", "reason")]
        for layer in self:
            recipe = type(layer.recipe).__name__ if layer.converted else "skipped"
            rows.append((layer.name or "(root)", recipe, layer.reason))
        names, recipes = (max(len(row[column]) for row in rows) for column in (0, 1))
        lines = [f"{name:<{names}}  {recipe:<{recipes}}  {reason}".rstrip() for name, recipe, reason in rows]
        converted = sum(layer.converted for layer in self)
        norms = [f"RMS norms fused on CUDA: {len(self.fused_norms)}"] if self.fused_norms else []
        return "\n".join([*lines, *norms, f"{converted} of {len(self)} layers run in FP8"])


def _notes(model: nn.Module) -> dict[int, str]:
    """By layer id, how it runs. Parents come first, so the innermost module has the last word."""
    notes: dict[int, str] = {}
    gathered: set[int] = set()
    for module in model.modules():
        if is_fully_sharded(type(module)):
            gathered.update(map(id, module.modules()))
        for rule in RULES:
            notes.update(rule.notes(module, id(module) in gathered))
    return notes


def _describe(candidate: Candidate, notes: dict[int, str]) -> LayerReport:
    name, layer = candidate.names[0], candidate.layer
    stored = vars(layer).get(NOTE, "")
    if not candidate.converted:
        return LayerReport(name, False, None, obstacle(candidate) or stored or "not converted")
    recipe = resolve(getattr(layer, "recipe", None), candidate.rule.default_recipe)
    return LayerReport(name, True, recipe, "; ".join(filter(None, (notes.get(id(layer)), stored))))


def report(model: nn.Module) -> list[LayerReport]:
    """Every layer that `convert` considers: its recipe and whether it is fused now, or why it is skipped.

    The list prints as a table. Its attribute `fused_norms` names the RMS norms that `convert` fused.
    """
    check_model(model)
    notes = _notes(model)
    table = _ReportTable(_describe(candidate, notes) for candidate in candidates(model))
    norms = [(name, module) for name, module in model.named_modules() if NORMS.is_applied(module)]
    table.fused_norms = tuple(name for name, norm in norms if not NORMS.obstacle(norm))
    return table
