"""Observing every FP8 layer of a model for one step; docs/quality.md describes the result."""

import contextlib
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._convert.candidates import candidates
from .._convert.gather import paused_gathering
from .._convert.last_call import choice_of, last_runs
from .._convert.rollback import restore_attributes
from .._convert.rule import LayerRule
from .._functional.recipes import GROUPED_DEFAULT, resolve
from .._fuse.records import unrecorded
from .._modules.grouped import GroupedLinear
from .backward import differentiate
from .measures import largest
from .observer import FORWARD, Observer, Run, observer_of
from .preserve import check_step, preserved
from .table import LayerDiagnosis, _DiagnosisTable, badness

_UNOBSERVED, _BYPASSED = "has GEMMs that could not be observed", "was called, but no FP8 GEMM was seen"


class _Layer(NamedTuple):
    name: str
    module: Any
    rule: LayerRule | None  # None for a `GroupedLinear`, which nothing converts or fuses.
    history: Tensor | None = None  # Layers that ran as one GEMM use the first one's.


def _fp8_layers(model: nn.Module) -> list[_Layer]:
    converted = [candidate for candidate in candidates(model) if candidate.converted]
    layers, runs = [], last_runs(converted)
    for candidate in converted:
        run = runs[id(candidate.layer)]
        if choice_of(candidate, run) != "broadcast":
            merged: list[Any] = run.merged_layers(model)
            history = merged[0]._amax_history if merged else None
            layers.append(_Layer(candidate.names[0], candidate.layer, candidate.rule, history))
    grouped = [
        _Layer(name, module, None)
        for name, module in model.named_modules()
        if isinstance(module, GroupedLinear)
    ]
    return layers + grouped


def _observe(stack: contextlib.ExitStack, layer: _Layer, run: Run) -> Observer:
    """Until `stack` closes, the layer runs by itself, with an observer for its recipe."""
    module, rule, attributes = layer.module, layer.rule, dict(vars(layer.module))
    stack.callback(restore_attributes, module, attributes)
    default = GROUPED_DEFAULT if rule is None else rule.default_recipe
    observer = observer_of(resolve(getattr(module, "recipe", None), default), run)
    if rule is not None:
        rule.apply(module, observer, fuse=False)
    vars(module).update(attributes | vars(module), recipe=observer)  # With the history that `apply` drops.
    if layer.history is not None:
        module._amax_history = layer.history
    hook = module.register_forward_pre_hook(observer.pre_hook)  # No block around a hooked layer is captured.
    stack.enter_context(hook)
    return observer


def _note(observer: Observer) -> str:
    if observer.missed_gemms:
        return _UNOBSERVED
    if not observer.tallies[FORWARD]:
        return _BYPASSED if observer.was_called else "was not called"
    return "" if observer.rows else "got no tokens"


def _diagnosis(name: str, observer: Observer) -> LayerDiagnosis:
    """A layer with several weights has the figures of the worst."""
    output, dx, dw = (largest(tally.error for tally in tallies.values()) for tallies in observer.tallies)
    underflow = largest(tally.underflow for tallies in observer.tallies for tally in tallies.values())
    return LayerDiagnosis(name, output, dx, dw, underflow or 0.0, _note(observer))


def _warn_of_gaps(table: _DiagnosisTable) -> None:
    if not table:
        message = "found no converted layer; call te.convert first, and te.report says what it skips"
    elif missed := [row.name for row in table if row.note in (_UNOBSERVED, _BYPASSED)]:
        message = f"could not measure every GEMM of {missed}; see their notes, and te.report"
    elif all(row.output_error is None for row in table):
        message = "saw no layer run in FP8; step must call the model that is diagnosed"
    else:
        return
    warnings.warn(f"te.diagnose {message}", stacklevel=3)


def diagnose(model: nn.Module, step: Callable[[], Tensor]) -> _DiagnosisTable:
    """What FP8 costs each converted layer in `step()`, which runs the model and returns a scalar loss.

    The loss is differentiated, and each of a layer's three GEMMs is compared with the exact result for the
    same operands. The list of `LayerDiagnosis` is sorted worst first, prints as a table and has `.plot()`.
    Parameters, `.grad`, buffers, scaling histories and the random state are as before, even if `step` raises.

    The step runs eagerly and unfused, so layers that share a scale when fused are measured with their own.
    """
    check_step(model, step)
    layers = _fp8_layers(model)
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(paused_gathering(model))  # The reference needs the weights themselves.
        stack.enter_context(preserved(model))
        stack.enter_context(unrecorded(model))
        run = Run()
        observers = [_observe(stack, layer, run) for layer in layers]
        differentiate(model, step(), run)
    rows = [_diagnosis(layer.name, observer) for layer, observer in zip(layers, observers, strict=True)]
    table = _DiagnosisTable(sorted(rows, key=badness, reverse=True))
    _warn_of_gaps(table)
    return table
