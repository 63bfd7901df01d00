"""Which modules the patterns of `convert`'s `skip` name."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from torch import nn

from .candidates import Candidate

# What torch's wrappers add inside a name. A pattern need not know of them.
_WRAPPER_PART = re.compile(r"(^|\.)(_orig_mod|_(checkpoint|fsdp)_wrapped_module)(?=\.|$)")


class Skipped(NamedTuple):
    patterns: dict[int, str]  # By the id of each skipped module, the pattern that matches it or a parent.
    unmatched: list[str]


def _checked(skip: object) -> list[str]:
    patterns: list[Any] = list(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip]
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"skip is {skip!r}; it must be a pattern such as '*.o_proj', or several")
    return patterns


def skipped_modules(model: nn.Module, skip: object, layers: list[Candidate]) -> Skipped:
    modules = list(model.named_modules(remove_duplicate=False))
    modules += [(name, layer.layer) for layer in layers if layer.rule.listed_as for name in layer.names]
    skipped = Skipped({}, [])
    for pattern in _checked(skip):
        matched = [
            module
            for name, module in modules
            if fnmatchcase(name, pattern) or fnmatchcase(_WRAPPER_PART.sub("", name).lstrip("."), pattern)
        ]
        skipped.patterns.update({id(part): pattern for module in matched for part in module.modules()})
        if not matched:
            skipped.unmatched.append(pattern)
    return skipped
