"""Leaving out those of Dynamo's guards that others imply. Every call of a block checks all that remain."""

import contextlib
import re
from collections.abc import Hashable, Iterator
from typing import Any
from unittest import mock

from torch._dynamo.guards import CheckFunctionManager

# Such a dictionary only says how to call the hooks in another.
_OPTIONS_OF_HOOKS = re.compile(r"(.*\._forward(?:_pre)?_hooks)_with_kwargs")
_MEMBER_OF_CLASS = re.compile(r"dict\(type\((L\[[^()]*)\)(\.__mro__\[\d+\]\.__dict__\).*)")


def _subject(name: str, typed: set[str], scope: dict[str, Any]) -> Hashable:
    """What a guard's source reads. A class's member is the same through any object of a guarded type."""
    match = _MEMBER_OF_CLASS.fullmatch(name)
    if match is None or match[1] not in typed:
        return name
    return id(type(eval(match[1], {"L": scope}))), match[2]


def _needed(guards: list[Any], scope: dict[str, Any]) -> Iterator[Any]:
    typed = {guard.name for guard in guards if guard.create_fn_name() == "TYPE_MATCH"}
    empty = {guard.name for guard in guards if guard.create_fn_name() == "EMPTY_NN_MODULE_HOOKS_DICT"}
    seen = set()
    for guard in guards:
        subject = _subject(guard.name, typed, scope)
        if subject is not guard.name:
            key = subject, guard.create_fn_name(), repr(getattr(guard.create_fn, "keywords", None))
            if key in seen:
                continue
            seen.add(key)
        if not ((options := _OPTIONS_OF_HOOKS.fullmatch(guard.name)) and options[1] in empty):
            yield guard


@contextlib.contextmanager
def without_implied_guards() -> Iterator[None]:
    """Filters guards as they are built. Dynamo's own filter would build all guards twice."""
    build = CheckFunctionManager.build_guards

    def building(manager: Any, guards: list[Any], *args: Any, **kwargs: Any) -> Any:
        return build(manager, list(_needed(guards, args[2].local_scope)), *args, **kwargs)

    with mock.patch.object(CheckFunctionManager, "build_guards", building):
        yield
