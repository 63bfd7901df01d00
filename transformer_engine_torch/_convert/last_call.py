"""How each layer ran in the model's last call, pieced together from the records of the modules around it."""

import re
from typing import Any, NamedTuple

from torch import nn

from .._fuse.records import Note, Record, find, forward_id
from ..recipe import Recipe
from .blocks import BlockRule, NormRule
from .candidates import Candidate, training_recipe
from .class_swap import follows_class, kind_of
from .conventions import checkpoints
from .table import FUSION_RULES


class Run(NamedTuple):
    note: Note | None  # None if no call has reached the layer or a module around it.
    causes: list[str]  # Why the modules around it were not captured whole, from the outermost.
    scope: str | None = None  # If it ran in a graph: the name of the module from which the note's paths lead.

    @property
    def is_captured(self) -> bool:
        return self.scope is not None

    def merged_layers(self, model: nn.Module) -> list[nn.Module]:
        """The layers that ran as one GEMM with this one, itself among them. Empty if it ran alone."""
        paths = self.note.merged if self.note else ()
        return [model.get_submodule(self.scope or "").get_submodule(path) for path in paths]


def _note_in(record: Record, path: str) -> Note | None:
    notes = [graph.layers[path] for graph in record.graphs if path in graph.layers]
    if not notes:
        return None
    best = max(notes, key=lambda note: (note.is_called, note.fusion))
    return best._replace(is_weight_read=any(note.is_weight_read for note in notes))


def _run_at(layer: nn.Module, name: str, ancestors: list[nn.Module]) -> Run:
    """A record counts only if it is no older than that of the module around it."""
    names, since, found = name.split(".")[: len(ancestors)], -1, None
    causes: list[str] = []
    for depth, module in enumerate([*ancestors, layer]):
        record = find(module)
        if record is None or record.time <= since or record.forward != forward_id(module):
            continue
        since, note = record.time, _note_in(record, ".".join(names[depth:]))
        cause = record.skip_reason
        own = [cause if "is hooked" in cause else f"{type(module).__name__}: {cause}"] if cause else []
        if note is not None and note.is_called:
            return Run(note, causes + ([] if note.fusion else own), ".".join(names[:depth]))
        found, causes = note or found or Note("", is_called=False), causes + own
        if module is layer:
            return Run(found._replace(is_called=True, choice=record.choice), causes)
    return Run(found, causes)


def unnumbered(name: str) -> str:
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name)


def last_runs(layers: list[Candidate]) -> dict[int, Run]:
    """By layer id. The user's compiler traces one of several like blocks, and runs that code for all."""
    compiled = {
        name: record.compiled
        for candidate in layers
        if (record := find(candidate.layer)) and record.compiled
        for name in (candidate.names[0], unnumbered(candidate.names[0]))
    }
    runs = {}
    for candidate in layers:
        found = [
            _run_at(candidate.layer, *place)
            for place in zip(candidate.names, candidate.ancestors, strict=True)
        ]
        run = max(found, key=lambda run: (run.note is not None, run.note is not None and run.note.is_called))
        note = compiled.get(candidate.names[0]) or compiled.get(unnumbered(candidate.names[0]))
        is_called = run.note is not None and run.note.is_called
        runs[id(candidate.layer)] = Run(note, [], "") if note and not is_called else run
    has_run = any(run.note for run in runs.values())
    return {
        key: run if run.note or not has_run else Run(Note("", is_called=False), [])
        for key, run in runs.items()
    }


def choice_of(candidate: Candidate, run: Run) -> str:
    """That of the recipe in the layer's last call, or else of the one that it would train under now."""
    recipe = getattr(candidate.layer, "recipe", None)
    if not isinstance(recipe, Recipe) or not recipe._choice:
        return ""
    return run.note.choice if run.note and run.note.choice else training_recipe(candidate)._choice


def uncaptured_reason(parent: Any) -> str:
    """Why a layer's parent is not one of the modules that are captured, or ""."""
    if why := FUSION_RULES[BlockRule.kind].skip_reason(parent):
        return f"{type(parent).__name__} {why}"
    is_captured = kind_of(parent) == BlockRule.kind and follows_class(parent)
    return "" if is_captured else f"{type(parent).__name__} is not captured as a block"


def checkpointed_blocks(model: nn.Module) -> dict[str, str]:
    """By name, how each block that has checkpointing on was last recomputed."""
    flags: dict[str, bool] = {}
    for name, module in model.named_modules():
        flags[name] = checkpoints(module, flags.get(name.rpartition(".")[0], False))
    records = {name: find(module) for name, module in model.named_modules() if flags[name]}
    return {name: record.checkpointing for name, record in records.items() if record and record.checkpointing}


def fused_norms(model: nn.Module) -> tuple[str, ...]:
    records = [(name, record) for name, module in model.named_modules() if (record := find(module))]
    ran = {
        ".".join(filter(None, (name, path)))
        for name, record in records
        for graph in record.graphs
        for path in graph.norms
    }
    return tuple(
        name for name, module in model.named_modules() if name in ran and kind_of(module) == NormRule.kind
    )
