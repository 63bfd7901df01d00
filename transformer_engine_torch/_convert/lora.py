"""PEFT's LoRA layers: what one adds to its base layer now, where that is a plain low-rank product."""

import itertools
import re
import weakref
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .._base.torch_internals import constant_when_compiled
from .conventions import adapted_layer, is_defined_as
from .proofs.probes import agrees, isolated, normal

LORA_MODULE = "peft.tuners.lora.layer"

Parts = tuple[nn.Module, nn.Module, nn.Module, float]  # The dropout, A, B and the scaling.

_proofs: weakref.WeakKeyDictionary[Callable[..., Any], tuple[CodeType, bool]] = weakref.WeakKeyDictionary()


def is_adapter(name: str) -> bool:
    """Whether a module's full name is that of an adapter's A or B."""
    return re.search(r"(^|\.)lora_[AB]\.[^.]+$", name) is not None


class _Matrix:
    def __init__(self, weight: Tensor) -> None:
        self.weight = weight

    def __call__(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight)


def _prove(cls: Any) -> bool:
    """Runs `forward` on a layer that has only the state that `active_parts` reads, so any other raises."""
    x, mask, w, a, b = (
        normal(3, 5),
        normal(3, 5, seed=1),
        normal(4, 5, seed=2),
        normal(2, 5, seed=3),
        normal(4, 2),
    )
    base = x.double() @ w.double().T
    adapted = base + 0.75 * (x * mask).double() @ a.double().T @ b.double().T

    def run(active: str = "one", disabled: bool = False, merged: tuple[str, ...] = ()) -> Tensor:
        layer = cls.__new__(cls)
        vars(layer).update(base_layer=_Matrix(w), lora_A={"one": _Matrix(a)}, lora_B={"one": _Matrix(b)})
        vars(layer).update(lora_dropout={"one": mask.mul}, scaling={"one": 0.75}, lora_variant={})
        vars(layer).update(_active_adapter=[active], _disable_adapters=disabled, merged_adapters=list(merged))
        with torch.no_grad():
            return cls.forward(layer, x)

    idle = run("another"), run(disabled=True), run(merged=("one",))
    return agrees(run(), adapted) and all(agrees(each, base) for each in idle)


@constant_when_compiled
def _is_known(cls: Any) -> bool:
    forward = cls.forward
    if not is_defined_as(forward, LORA_MODULE, "forward"):
        return False
    proof = _proofs.get(forward)
    if proof is None or proof[0] is not forward.__code__:
        proof = _proofs[forward] = forward.__code__, bool(isolated(_prove, cls))
    return proof[1]


def may_read_weight(module: nn.Module) -> bool:
    """Whether it is an adapter that may compute with its base layer's weight, as DoRA does."""
    if adapted_layer(module) is None:
        return False
    return type(module).__module__ != LORA_MODULE or bool(getattr(module, "lora_variant", True))


def active_parts(layer: Any) -> tuple[nn.Module, Parts | None] | str:
    """The base layer, and the adapter that a call would add, if any. Or else why the layer must be called.

    Hooks are the caller's concern.
    """
    if not _is_known(type(layer)):
        return "is an adapter whose forward is patched or not known"
    if layer.disable_adapters and layer.merged:
        return "has an adapter to unmerge"
    names = [name for name in layer.active_adapters if name in layer.lora_A]
    if not names or layer.disable_adapters or layer.merged:
        return layer.base_layer, None
    if len(names) > 1:
        return "has several active adapters"
    name = names[0]
    if name in layer.lora_variant:
        return f"has an adapter that is a {type(layer.lora_variant[name]).__name__}, not plain LoRA"
    return layer.base_layer, (
        layer.lora_dropout[name],
        layer.lora_A[name],
        layer.lora_B[name],
        layer.scaling[name],
    )


def parameter_adapter_note(ancestors: Sequence[Any]) -> str:
    """How a layer runs the adapters of its own parameters, given the modules around it. Or "" without any."""
    wrappers = itertools.takewhile(lambda each: adapted_layer(each) is not None, reversed(ancestors))
    causes = []
    for wrapper in (each for each in wrappers if hasattr(each, "parameter_name")):
        names = [name for name in wrapper.active_adapters if name in wrapper.lora_A]
        if names and not wrapper.disable_adapters and not wrapper.merged:
            causes.append(_dense_cause(wrapper, len(names)))
    cause = next(filter(None, causes), "")
    return f"LoRA runs as a dense 16-bit matrix: {cause}" if cause else "with LoRA" if causes else ""


def _dense_cause(wrapper: Any, adapters: int) -> str:
    if not hasattr(wrapper, "get_delta_factors"):
        return "PEFT before 0.21 multiplies its factors out"
    if adapters > 1:
        return "PEFT adds up several active adapters"
    return "" if wrapper.num_experts > 1 else "PEFT multiplies out the factors of a single matrix"
