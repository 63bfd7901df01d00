"""What `report` returns."""

from dataclasses import dataclass

from .recipe import Recipe


@dataclass(frozen=True)
class LayerReport:
    """One candidate layer. `reason` says why it was skipped, or how it runs if there is more to say."""

    name: str
    converted: bool
    recipe: Recipe | None
    reason: str


class Table(list[LayerReport]):
    """A list that prints as a table."""

    def __repr__(self) -> str:
        rows = [("layer", "recipe", "note")]
        for layer in self:
            recipe = type(layer.recipe).__name__ if layer.converted else "-"
            rows.append((layer.name or "(root)", recipe, layer.reason))
        names, recipes = (max(len(row[column]) for row in rows) for column in (0, 1))
        lines = [f"{name:<{names}}  {recipe:<{recipes}}  {note}".rstrip() for name, recipe, note in rows]
        converted = sum(layer.converted for layer in self)
        return "\n".join([*lines, f"{converted} of {len(self)} layers run in FP8"])
