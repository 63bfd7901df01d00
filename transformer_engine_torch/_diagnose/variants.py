"""Running a converted model, for a while, as it would be without conversion or without FP8."""

import contextlib
from collections.abc import Iterator

from torch import nn

from .._convert.candidates import candidates
from .._convert.convert import undo_rules
from .._convert.frozen import thawing
from .._convert.gather import paused_gathering
from .._convert.rollback import restore_attributes
from .._functional.recipes import NO_FP8
from .._fuse.records import unrecorded
from .._huggingface.padding.labels import LOSS_RECIPE


def _keep_module(stack: contextlib.ExitStack, module: nn.Module) -> None:
    """Its class, its attributes, and its tables of parameters and hooks."""
    attributes = dict(vars(module))
    stack.callback(object.__setattr__, module, "__class__", type(module))
    stack.callback(restore_attributes, module, attributes)
    for table in attributes.values():
        if isinstance(table, dict):
            stack.callback(table.update, dict(table))
            stack.callback(table.clear)
    if attributes.get("_amax_history") is not None:
        vars(module)["_amax_history"] = attributes["_amax_history"].clone()


def _without_fp8(model: nn.Module) -> None:
    for candidate in candidates(model):
        if candidate.converted:
            candidate.rule.set_recipe(candidate.layer, NO_FP8)
    for module in model.modules():
        if LOSS_RECIPE in vars(module):
            vars(module)[LOSS_RECIPE] = NO_FP8


@contextlib.contextmanager
def running_as(name: str, model: nn.Module) -> Iterator[None]:
    """`name` is "plain", "fused" or "fp8". For the first two, weights in FP8 get plain copies."""
    modules = list(model.named_modules())
    with contextlib.ExitStack() as stack:
        stack.enter_context(unrecorded(model))
        if name != "fp8":
            stack.enter_context(paused_gathering(model))
        for _, module in modules:
            _keep_module(stack, module)
        with thawing(model, [] if name == "fp8" else modules):
            if name != "fp8":
                _without_fp8(model)
            if name == "plain":
                undo_rules(modules, "te.benchmark")
                _without_fp8(model)  # A layer that was built as a `te.Linear` has its own recipe back.
        yield
