"""A function's body as steps, and which variables that may be deferred are still needed at each."""

import ast
from dataclasses import dataclass, field

Names = frozenset[str]


@dataclass
class Plain:
    """A statement that changes no tensor and looks into no deferred value."""

    statement: ast.stmt


@dataclass
class Opaque:
    """A statement that may do anything, so every deferred value that is still needed is computed first."""

    statement: ast.stmt
    deferred: Names  # The variables that may hold such a value here...
    live: Names = frozenset()  # ...and those of them that this statement or a later one reads.
    only_for: Names | None = None  # If given, nothing is computed unless one of these is live.


@dataclass
class Attempt:
    """`target = operation(live, *call's arguments)`. If that declines, `original` runs as an opaque step."""

    target: str
    operation: str
    arguments: list[ast.expr]
    keywords: list[ast.keyword]
    original: ast.expr
    deferred: Names
    live: Names = frozenset()  # Read by a later step.


@dataclass
class Branch:
    test: ast.expr
    body: list["Step"] = field(default_factory=list)
    orelse: list["Step"] = field(default_factory=list)


@dataclass
class Loop:
    target: str
    items: ast.expr
    body: list["Step"] = field(default_factory=list)


Step = Plain | Opaque | Attempt | Branch | Loop


def names_in(node: ast.AST, *contexts: type) -> Names:
    return frozenset(
        each.id for each in ast.walk(node) if isinstance(each, ast.Name) and isinstance(each.ctx, contexts)
    )


def reads(node: ast.AST) -> Names:
    """`x += 1` reads x, though its name is only stored."""
    updated = [each.target for each in ast.walk(node) if isinstance(each, ast.AugAssign)]
    return names_in(node, ast.Load, ast.Del).union(*(names_in(each, ast.Store) for each in updated))


def _needed_before(statement: ast.stmt, after: Names) -> Names:
    if isinstance(statement, (ast.Return, ast.Raise)):
        return reads(statement)
    if isinstance(statement, ast.Assign):
        after = after.difference(*(names_in(each, ast.Store) for each in statement.targets))
    return after | reads(statement)


def mark_live(steps: list[Step], after: Names) -> Names:
    """Fills in each step's `live`, given the variables needed after them all. Returns those needed before."""
    for step in reversed(steps):
        if isinstance(step, Branch):
            after = mark_live(step.body, after) | mark_live(step.orelse, after) | reads(step.test)
        elif isinstance(step, Loop):
            again = after | (mark_live(step.body, after) - {step.target})
            after = again | (mark_live(step.body, again) - {step.target}) | reads(step.items)
        elif isinstance(step, Attempt):
            step.live = step.deferred & (after - {step.target})
            after = (after - {step.target}) | reads(step.original)
        elif isinstance(step, Opaque) or not isinstance(step.statement, ast.Delete):  # A temporary's end.
            after = _needed_before(step.statement, after)
            if isinstance(step, Opaque):
                is_idle = step.only_for is not None and not step.only_for & after
                step.live = frozenset() if is_idle else step.deferred & after
    return after
