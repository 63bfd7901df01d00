"""Telling an activation from its formula, however that is arranged.

Elementwise arithmetic is expanded to a polynomial, whose variables are its inputs and the functions of such
polynomials. Two arrangements of one formula give the same polynomial.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from torch.fx import Node

from ..graphs import Casts, call, name_of, number_of

_MAX_NODES = 40


class Polynomial:
    def __init__(self, terms: dict[tuple[str, ...], float]) -> None:
        self.terms = {factors: number for factors, number in terms.items() if number}

    def __repr__(self) -> str:
        """To six digits, as constants such as the root of 2 / pi are written."""
        return "+".join(f"{number:.6g}*{'*'.join(factors)}" for factors, number in sorted(self.terms.items()))

    def __add__(self, other: Any) -> "Polynomial":
        ours, theirs = self.terms, _polynomial(other).terms
        return Polynomial({key: ours.get(key, 0) + theirs.get(key, 0) for key in ours | theirs})

    def __mul__(self, other: Any) -> "Polynomial":
        terms: dict[tuple[str, ...], float] = defaultdict(float)
        for first, a in self.terms.items():
            for second, b in _polynomial(other).terms.items():
                terms[tuple(sorted(first + second))] += a * b
        return Polynomial(terms)

    def under(self, function: str) -> "Polynomial":
        return _variable(f"{function}({self})")


def _polynomial(value: Any) -> Polynomial:
    return value if isinstance(value, Polynomial) else Polynomial({(): value})


def _variable(name: str) -> Polynomial:
    return Polynomial({(name,): 1.0})


FORMULAS: dict[str, Callable[[Polynomial], Polynomial]] = {
    "silu": lambda x: x * x.under("sigmoid"),
    "gelu": lambda x: x * 0.5 * ((x * math.sqrt(0.5)).under("erf") + 1),
    "gelu_tanh": lambda x: (
        x * 0.5 * (((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)).under("tanh") + 1)
    ),
    "quick_gelu": lambda x: x * (x * 1.702).under("sigmoid"),
    "relu": lambda x: x.under("relu"),
    "relu2": lambda x: x.under("relu") * x.under("relu"),
}


class _Expansion:
    def __init__(self) -> None:
        self.inputs: list[Node] = []
        self.casts, self.visits = Casts(), 0

    def of(self, node: Any) -> Polynomial:
        if not isinstance(node, Node):
            return _variable(repr(node)) if number_of(node) is None else _polynomial(node)
        node, self.visits = self.casts(node), self.visits + 1
        if self.visits <= _MAX_NODES and (found := self._arithmetic(node) or self._function(node)):
            return found
        self.inputs += [] if node in self.inputs else [node]
        return _variable(node.name)

    def _arithmetic(self, node: Node) -> Polynomial | None:
        match name_of(node), call(node, name_of(node), "input", "other"):
            case "add", [a, b]:
                return self.of(a) + self.of(b)
            case "sub", [a, b]:
                return self.of(a) + self.of(b) * -1
            case "mul", [a, b]:
                return self.of(a) * self.of(b)
            case "div", [a, b] if number_of(b):
                return self.of(a) * (1 / b)
            case "pow", [a, b] if number_of(b) in (2, 3):
                return (x := self.of(a)) * x * (x if b == 3 else 1)
        return None

    def _function(self, node: Node) -> Polynomial | None:
        name = name_of(node)
        if name in ("tanh", "erf", "sigmoid", "square") and (found := call(node, name, "input")):
            x = self.of(found[0])
            return x * x if name == "square" else x.under(name)
        if name in ("relu", "silu") and (found := call(node, name, "input", inplace=False)) and not found[1]:
            return FORMULAS[name](self.of(found[0]))
        if found := call(node, "gelu", "input", approximate="none"):
            return FORMULAS["gelu_tanh" if found[1] == "tanh" else "gelu"](self.of(found[0]))
        return None


class Activated(NamedTuple):
    """`activation(gate) * up`, or the activation alone."""

    activation: str
    gate: Node
    up: Node | None


def activated(node: Node) -> Activated | None:
    expansion = _Expansion()
    formula, inputs = repr(expansion.of(node)), expansion.inputs
    if not 1 <= len(inputs) <= 2 or not expansion.casts.are_within(*inputs):
        return None
    for gate in inputs:
        up = next((other for other in inputs if other is not gate), None)
        for name, function in FORMULAS.items():
            if repr(function(_variable(gate.name)) * (1 if up is None else _variable(up.name))) == formula:
                return Activated(name, gate, up)
    return None
