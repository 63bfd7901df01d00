"""Telling heads and routers, which the default rules skip, from the shapes and places of a model's layers."""

import functools
import re

from torch import nn

from .blocks import is_stack
from .candidates import Candidate, candidates, memory_of, parent_of, stored_tensors
from .conventions import ADAPTER_SUFFIX, is_adapter, is_whole_model, output_heads, task_heads

# What adapters and torch's wrappers add to the name of a layer that they wrap.
_WRAPPER_SUFFIX = re.compile(rf"({ADAPTER_SUFFIX}|\._orig_mod|\._(checkpoint|fsdp)_wrapped_module)+$")


def _paths(candidate: Candidate) -> set[str]:
    return {_WRAPPER_SUFFIX.sub("", name) for name in candidate.names}


def _is_named(candidate: Candidate, *names: str) -> bool:
    return any(path.rpartition(".")[2] in names for path in _paths(candidate))


class _Survey:
    def __init__(self, model: nn.Module) -> None:
        layers = candidates(model)
        self.sides = {
            id(layer): sides
            for layer in layers
            if (sides := layer.rule.sides(layer.layer)) and not is_adapter(layer.names[0])
        }
        self.dense = [layer for layer in layers if id(layer) in self.sides]
        self.heads, self.tasks = output_heads(model), task_heads(model)
        tables = [module for module in model.modules() if isinstance(module, (nn.Embedding, nn.EmbeddingBag))]
        self.embeddings = {memory_of(weight) for table in tables for weight in table.parameters()}
        self.vocabularies = {(table.embedding_dim, table.num_embeddings) for table in tables}
        self.is_stack = functools.cache(
            functools.partial(is_stack, layers={id(layer.layer) for layer in layers})
        )
        self.first_in_block = next(filter(self._is_in_block, self.dense), None)

    def _is_in_block(self, layer: Candidate) -> bool:
        """Whether it lies inside an item of a list of repeated blocks."""
        parent = parent_of(layer)
        return any(self.is_stack(module) for module in layer.ancestors[0] if module is not parent)

    def _may_feed_sibling(self, layer: Candidate) -> bool:
        parent, (_, outputs) = parent_of(layer), self.sides[id(layer)]
        siblings = [
            other for other in self.dense if self.sides[id(other)][0] == outputs and other is not layer
        ]
        return any(parent_of(other) is parent for other in siblings)

    def _is_undeclared_head(self, layer: Candidate) -> bool:
        """A Hugging Face model declares its heads. Elsewhere the last layer needs two signs of three."""
        if any(map(is_whole_model, layer.ancestors[0])) or self._is_in_block(layer):
            return False
        sides, (width, _) = self.sides[id(layer)], self.sides[id(self.first_in_block or self.dense[0])]
        if _is_named(layer, "head") or (sides in self.vocabularies and not self._may_feed_sibling(layer)):
            return True
        signs = _is_named(layer, "output", "classifier"), self.first_in_block is not None, sides[1] != width
        return _paths(layer) == _paths(self.dense[-1]) and sum(signs) >= 2

    def role_of(self, layer: Candidate) -> str:
        if id(layer.layer) in self.heads or _is_named(layer, "lm_head"):
            return "output head"
        if any(
            memory_of(weight) in self.embeddings for _, weight in stored_tensors(layer.layer, ("weight",))
        ):
            return "tied to an embedding"
        if id(layer.layer) in self.tasks:
            return "task head"
        if _is_named(layer, "router") or (_is_named(layer, "gate") and not self._may_feed_sibling(layer)):
            return "router"
        return "output head" if self._is_undeclared_head(layer) else ""


def roles(model: nn.Module) -> dict[int, str]:
    """By the id of each layer for which the default rules have one, its part in the model."""
    survey = _Survey(model)
    return {id(layer.layer): role for layer in survey.dense if (role := survey.role_of(layer))}
