"""Changing a model wholly or not at all."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn


def restore_attributes(module: nn.Module, attributes: dict[str, Any]) -> None:
    vars(module).clear()
    vars(module).update(attributes)


@contextmanager
def all_or_nothing(model: nn.Module) -> Iterator[None]:
    """On any exception, each module gets its class and its attributes back. A rule may change no more."""
    before = [(module, type(module), dict(vars(module))) for module in model.modules()]
    try:
        yield
    except BaseException:
        for module, cls, attributes in before:
            if type(module) is not cls:
                object.__setattr__(module, "__class__", cls)
            restore_attributes(module, attributes)
        raise
