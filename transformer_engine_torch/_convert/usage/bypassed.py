"""Whether the modules around a layer call it."""

from typing import NamedTuple

from torch import nn

from .uses import Uses, has_forward


class _Reach(NamedTuple):
    """All that follows from one call of a module, by id. A weight that is used maps to its user's class."""

    called: set[int]
    read: dict[int, str]
    multiplied: dict[int, str]


class Callers:
    """Of one model as it is now. `ancestors` run from the outermost module to the layer's parent."""

    def __init__(self) -> None:
        self._uses: dict[int, Uses] = {}
        self._reaches: dict[int, _Reach] = {}

    def uses(self, module: nn.Module) -> Uses:
        if id(module) not in self._uses:
            self._uses[id(module)] = Uses(module)
        return self._uses[id(module)]

    def _reach(self, start: nn.Module) -> _Reach:
        if id(start) not in self._reaches:
            reach, pending = self._reaches.setdefault(id(start), _Reach({id(start)}, {}, {})), [start]
            while pending:
                module = pending.pop()
                if next(module.children(), None) is not None:
                    uses, name = self.uses(module), type(module).__name__
                    pending += [each for key, each in uses.called.items() if key not in reach.called]
                    reach.called.update(uses.called)
                    reach.read.update(dict.fromkeys(uses.read - {id(module)}, name))
                    reach.multiplied.update(dict.fromkeys(uses.multiplied - {id(module)}, name))
        return self._reaches[id(start)]

    def classified(self, model: nn.Module) -> dict[int, str]:
        """By the id of each module whose exact class some code depends on, the class that has that code."""
        holders = [each for each in model.modules() if next(each.children(), None) is not None]
        return {key: type(each).__name__ for each in holders for key in self.uses(each).classified}

    def height(self, layer: nn.Module, ancestors: list[nn.Module]) -> int:
        """How many levels up the outermost module is whose call leads to the layer's. 0 for none."""
        reached = [id(layer) in self._reach(each).called for each in ancestors]
        return len(reached) - reached.index(True) if True in reached else 0

    def bypass(self, layer: nn.Module, ancestors: list[nn.Module], earlier_height: int = 0) -> str:
        """How the layer is left out, or "". One that no code names may still be called from outside."""
        for index, ancestor in enumerate(ancestors):
            reach = self._reach(ancestor)
            if id(layer) in reach.called:
                return ""
            if id(layer) in reach.read:
                return f"{reach.read[id(layer)]} uses its weight without calling it"
            if len(ancestors) - index <= earlier_height and has_forward(ancestor):
                last = [each for each in ancestors[index:] if id(each) in reach.called and has_forward(each)][
                    -1
                ]
                return f"the forward of {type(last).__name__} is no longer seen to call it"
        return ""

    def partial_bypass(self, layer: nn.Module, ancestors: list[nn.Module]) -> str:
        """The class, if any, that also computes a product with the weight of a layer that is called."""
        return next(filter(None, (self._reach(each).multiplied.get(id(layer)) for each in ancestors)), "")
