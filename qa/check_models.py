"""Checks `te.convert` on models of transformers, diffusers and timm, and writes docs/models.md's tables.

Each is built small. With FP8 switched off, it must match the original to rounding error, fused or not.
"""

import argparse
import copy
import importlib
import importlib.metadata
import multiprocessing
import re
import sys
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import transformers
from torch import Tensor, nn
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import transformer_engine_torch as te

from .causal_models import generated_pairs, has_head, training_pairs
from .small_models import language
from .small_models.language import VOCABULARY, results, small_model
from .small_models.sample import Sample, step

__all__ = ["TOLERANCE", "VOCABULARY", "check", "check_sample", "results", "small_model"]

PAGE = Path(__file__).resolve().parents[1] / "docs" / "models.md"
EXACT = te.FormatRecipe(None, None, None)
TOLERANCE = 1e-3

# Each column, and the words of the report that earn its mark.
_FUSIONS = {
    "Merged projections": "multi_linear",
    "MLP or experts": "mlp",
    "Norm": "norm",
    "Rotary": "rotary",
    "Residual": "residual",
}
_OF_CAUSAL = {"Loss": "fused: the loss", "Skips padding": "padding: skipped"}


class Row(NamedTuple):
    name: str
    layers: str
    marks: list[str]
    error: float


def _untrue_rows(converted: nn.Module, model: nn.Module, inputs: dict[str, Any]) -> list[str]:
    """After a step: layers listed as having run though nothing calls them, or the other way round.

    `model` is a copy from before that step, since a model that keeps a step's tensors cannot be copied.
    """
    report, called = te.report(converted), set()
    for module in model.modules():
        module.register_forward_pre_hook(lambda module, arguments: called.add(module))
    step(model, inputs)
    called |= {module.out_proj for module in called if isinstance(module, nn.MultiheadAttention)}
    untrue = []
    for row in report:
        is_denied = "not called" in row.reason or "uses its weight without calling" in row.reason
        is_told = row.reason.startswith(("fused: ", "unfused: "))
        is_called = model.get_submodule(row.name) in called
        if is_denied == is_called if row.converted else is_denied and is_called:
            untrue.append(row.name)
        untrue += [row.name] if (row.converted and not is_told) or "a fault in" in row.reason else []
    return untrue


def _converted(model: nn.Module, **options: Any) -> nn.Module:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "te.convert converted nothing")
        return te.convert(copy.deepcopy(model), EXACT, min_features=1, **options)


def _error(pairs: list[tuple[Tensor, Tensor]]) -> float:
    return max(float((actual - expected).norm() / expected.norm()) for actual, expected in pairs)


def _stepped(name: str, converted: nn.Module, sample: Sample) -> Row:
    twin = copy.deepcopy(converted)
    error = _error(list(zip(step(converted, sample.inputs), step(*sample), strict=True)))
    if untrue := _untrue_rows(converted, twin, sample.inputs):
        raise AssertionError(f"the report is not true of {untrue}")
    report = te.report(converted)
    said = " ".join(row.reason.partition(";")[0] for row in report if row.reason.startswith("fused: "))
    layers = f"{sum(row.converted for row in report)} of {len(report)}"
    return Row(name, layers, [column for column, words in _FUSIONS.items() if words in said], error)


def check_sample(name: str, sample: Sample | None) -> Row | None:
    return sample and _stepped(name, _converted(sample.model), sample)


def check(model_type: str, device: str = "cpu") -> Row | None:
    """A causal model. None for a type that does not build small."""
    ids = language.tokens(device)
    if (model := small_model(model_type, ids)) is None:
        return None
    converted = _converted(model, fuse_loss=has_head(model))
    row = _stepped(model_type, converted, Sample(model, language.causal_inputs(model, ids)))
    pairs = training_pairs(converted, model, ids) if has_head(model) else []
    said = str(te.report(converted))
    pairs += generated_pairs(converted, model, ids)
    marks = row.marks + [column for column, words in _OF_CAUSAL.items() if words in said]
    return row._replace(marks=marks, error=max(row.error, _error(pairs)) if pairs else row.error)


def _builders(module: str) -> Any:
    """Imported only when asked for, since diffusers and timm may not be installed."""
    return importlib.import_module(f"{__package__}.small_models.{module}")


class Family(NamedTuple):
    library: str
    names: Callable[[], list[str]]
    build: Callable[[str, str], Sample | None] | None  # None for the causal models, which `check` builds.


FAMILIES = {
    "diffusion": Family(
        "diffusers", lambda: _builders("diffusion").NAMES, lambda *args: _builders("diffusion").build(*args)
    ),
    "vision": Family(
        "timm", lambda: _builders("vision").NAMES, lambda *args: _builders("vision").build(*args)
    ),
    "encoders": Family("transformers", lambda: language.ENCODERS, language.encoder),
    "causal": Family("transformers", lambda: sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES), None),
}


def _check_one(family: str, name: str, device: str) -> Row | None:
    build = FAMILIES[family].build
    return check_sample(name, build(name, device)) if build else check(name, device)


def _table(family: str, rows: dict[str, Row | None]) -> str:
    library = FAMILIES[family].library
    columns = [*_FUSIONS, *(_OF_CAUSAL if family == "causal" else ())]
    header = [f"Model of {library} {importlib.metadata.version(library)}", "Layers converted", *columns]
    lines = [f"| {' | '.join(header)} |", "|---" * len(header) + "|"]
    for row in filter(None, rows.values()):
        marks = ["yes" if column in row.marks else "" for column in columns]
        lines.append(f"| {' | '.join([row.name, row.layers, *marks])} |")
    if unbuilt := ", ".join(name for name, row in rows.items() if row is None):
        lines += [
            "",
            f"Not checked, because the original does not run from the script's config and inputs: {unbuilt}.",
        ]
    return "\n".join(lines)


def _write(family: str, table: str) -> None:
    """Between the family's two comments on the page."""
    place = re.compile(f"(?<=<!-- {family} -->\n).*?(?=<!-- end -->)", re.DOTALL)
    PAGE.write_text(place.sub(lambda _: f"{table}\n\n", PAGE.read_text(), count=1))


def _quieten() -> None:
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("family", choices=FAMILIES)
    parser.add_argument("names", nargs="*", help="check only these, and leave the table alone")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--processes", type=int, default=1)
    options = parser.parse_args()
    pool = ProcessPoolExecutor(options.processes, multiprocessing.get_context("spawn"), _quieten)
    names = options.names or FAMILIES[options.family].names()
    outcomes = {name: pool.submit(_check_one, options.family, name, options.device) for name in names}
    failed = []
    for name, outcome in outcomes.items():
        row = None if outcome.exception() else outcome.result()
        print(row or f"{name}: {outcome.exception() or 'does not build'!r}", flush=True)
        failed += [name] if outcome.exception() or (row and not row.error < TOLERANCE) else []
    pool.shutdown()
    if failed:
        sys.exit(f"These differ once converted: {', '.join(failed)}")
    if not options.names:
        _write(options.family, _table(options.family, {name: outcomes[name].result() for name in names}))


if __name__ == "__main__":
    main()
