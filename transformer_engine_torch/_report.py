"""Saying how each candidate layer of a model would run now."""

from dataclasses import dataclass

from torch import nn

from ._candidates import NOTE, Candidate, candidates, check_model, obstacle
from ._class_swap import is_fully_sharded, original_class, own_class
from ._experts import fusion_obstacle
from ._fusion import mlp_form, mlp_obstacle, parent_obstacle
from ._norms import is_fused_norm
from ._recipes import DENSE_DEFAULT, GROUPED_DEFAULT, resolve
from .recipe import Recipe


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


def _fusion_note(function: str, why_not: str) -> str:
    return f"unfused: {why_not}" if why_not else f"fused: {function}"


def _parent_notes(model: nn.Module) -> dict[int, str]:
    """By layer id, what its parent does with it."""
    notes: dict[int, str] = {}
    gathered: set[int] = set()
    for parent in model.modules():
        if is_fully_sharded(type(parent)):
            gathered.update(map(id, parent.modules()))
        if isinstance(parent, nn.TransformerEncoderLayer):
            note = "not in FP8 on TransformerEncoderLayer's inference fast path"
            notes.update({id(child): note for child in parent.children()})
        if form := mlp_form(parent):
            why = parent_obstacle(parent) or mlp_obstacle(parent, form, id(parent) in gathered)
            if not why and own_class(parent) is original_class(parent):
                why = "the MLP was not converted with fuse=True"
            for name in (form.gate, form.up, form.down):
                child = getattr(parent, name)
                layers = child.modules() if isinstance(child, nn.Module) else ()
                notes.update({id(each): _fusion_note("gated_mlp", why) for each in layers})
    return notes


def _describe(candidate: Candidate, notes: dict[int, str]) -> LayerReport:
    name, layer = candidate.names[0], candidate.layer
    stored = vars(layer).get(NOTE, "")
    if not candidate.converted:
        return LayerReport(name, False, None, obstacle(candidate) or stored or "not converted")
    how = notes.get(id(layer), "") if candidate.dense else _fusion_note("moe_mlp", fusion_obstacle(layer))
    recipe = resolve(getattr(layer, "recipe", None), DENSE_DEFAULT if candidate.dense else GROUPED_DEFAULT)
    return LayerReport(name, True, recipe, "; ".join(filter(None, (how, stored))))


def report(model: nn.Module) -> list[LayerReport]:
    """Every layer that `convert` considers: its recipe and whether it is fused now, or why it is skipped.

    The list prints as a table. Its attribute `fused_norms` names the RMS norms that `convert` fused.
    """
    check_model(model)
    notes = _parent_notes(model)
    table = _ReportTable(_describe(candidate, notes) for candidate in candidates(model))
    table.fused_norms = tuple(name for name, module in model.named_modules() if is_fused_norm(module))
    return table
