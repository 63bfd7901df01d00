"""Recognising RMS and layer norms over the last axis: torch's own, and those that are written out."""

from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ..._plan.nodes import Norm
from ..graphs import Casts, call, is_last_axis, is_plain, is_same, number_of, operands, value_of


class Normed(NamedTuple):
    x: Any
    norm: Any  # A `Norm`, with nodes for slots.
    is_written_out: bool = True


def _mean_source(node: Any) -> Any:
    found = call(node, "mean", "input", "dim", keepdim=False)
    return found[0] if found and found[2] is True and is_last_axis(found[1], found[0]) else None


def _centred(node: Any, casts: Casts) -> tuple[Any, str]:
    """What is normalised, and the kind of norm: "layer" if the node is that less its mean."""
    found = call(node := casts(node), "sub", "input", "other")
    is_centred = found is not None and casts(_mean_source(casts(found[1]))) is casts(found[0])
    return (casts(found[0]), "layer") if found and is_centred else (node, "rms")


def _power(node: Any) -> tuple[Any, float]:
    """The node as a base and an exponent."""
    for name, exponent in (("square", 2), ("sqrt", 0.5), ("rsqrt", -0.5)):
        if found := call(node, name, "input"):
            return found[0], exponent
    if (found := call(node, "pow", "input", "exponent")) and number_of(found[1]) is not None:
        return found[0], found[1]
    if (found := call(node, "mul", "input", "other")) and found[0] is found[1]:
        return found[0], 2
    found = call(node, "div", "input", "other") or [1, *(call(node, "reciprocal", "input") or [None])]
    return (_power(found[1])[0], -_power(found[1])[1]) if number_of(found[0]) == 1 and found[1] else (node, 1)


def _variance_source(node: Any, casts: Casts) -> tuple[Any, str] | None:
    for switch, biased in (("unbiased", False), ("correction", 0)):
        found = call(node, "var", "input", "dim", **{switch: True}, keepdim=False)
        if found and found[2] == biased and found[3] is True and is_last_axis(found[1], found[0]):
            return casts(found[0]), "layer"
    base, exponent = _power(casts(_mean_source(node)))
    return _centred(base, casts) if exponent == 2 else None


def _bare(node: Any, casts: Casts) -> Normed | None:
    """Matches torch's own norms, and `x * rstd`, where x may already be multiplied by its weight."""
    if found := call(node, "rms_norm", "input", "normalized_shape", weight=None, eps=None):
        return _builtin_norm("rms", found[0], found[1], found[2], None, found[3], casts)
    if found := call(node, "layer_norm", "input", "normalized_shape", weight=None, bias=None, eps=1e-5):
        return _builtin_norm("layer", *found, casts)  # type: ignore[call-arg]
    quotient = call(node, "div", "input", "other")
    for x, factor, wanted in [(*pair, -0.5) for pair in operands(node, "mul")] + (
        [(*quotient, 0.5)] if quotient else []
    ):
        base, exponent = _power(casts(factor))
        for variance, eps in operands(casts(base), "add") if exponent == wanted else ():
            source = _variance_source(casts(variance), casts) if (number_of(eps) or -1) > 0 else None
            for centred, weight in [(x, None), *operands(casts(x), "mul")] if source else ():
                if source and _centred(centred, casts) == source:
                    normed = Normed(source[0], Norm(source[1], eps))
                    return normed if weight is None else _with_weight(normed, weight, casts)
    return None


def _builtin_norm(
    kind: str, x: Any, shape: Any, weight: Any, bias: Any, eps: Any, casts: Casts
) -> Normed | None:
    eps = torch.finfo(torch.float32).eps if eps is None else number_of(eps)
    if not isinstance(shape, (tuple, list)) or len(shape) != 1 or eps is None or eps < 0:
        return None
    normed: Normed | None = Normed(casts(x), Norm(kind, eps), is_written_out=False)
    normed = normed if weight is None else _with_weight(normed, weight, casts)
    return normed if bias is None else _with_bias(normed, bias, casts)


def _is_vector(node: Any, x: Node) -> bool:
    return is_plain(x) and is_plain(node, x) and is_same(value_of(node).shape, value_of(x).shape[-1:])


def less_offset(weight: Any, casts: Casts) -> tuple[Any, float]:
    """`1 + weight` and the like, as the tensor and the number."""
    offsets = [pair for pair in operands(casts(weight), "add") if number_of(pair[1]) is not None]
    return (casts(offsets[0][0]), float(offsets[0][1])) if offsets else (casts(weight), 0.0)


def _with_weight(normed: Normed | None, weight: Any, casts: Casts) -> Normed | None:
    if normed is None or normed.norm.weight is not None or normed.norm.bias is not None:
        return None
    weight, offset = less_offset(weight, casts)
    norm = normed.norm._replace(weight=weight, weight_offset=offset)
    return normed._replace(norm=norm) if _is_vector(norm.weight, normed.x) else None


def _with_bias(normed: Normed | None, bias: Any, casts: Casts) -> Normed | None:
    if normed is None or normed.norm.bias is not None or not _is_vector(casts(bias), normed.x):
        return None
    return normed._replace(norm=normed.norm._replace(bias=casts(bias)))


def _norm_without_bias(node: Any, casts: Casts) -> Normed | None:
    weighted = (_with_weight(_bare(casts(y), casts), weight, casts) for y, weight in operands(node, "mul"))
    return _bare(node, casts) or next(filter(None, weighted), None)


def norm_of(node: Any) -> Normed | None:
    casts = Casts()
    inner = casts(node)
    biased_norms = (
        _with_bias(_norm_without_bias(casts(y), casts), bias, casts) for y, bias in operands(inner, "add")
    )
    normed = _norm_without_bias(inner, casts) or next(filter(None, biased_norms), None)
    if normed is None or not is_plain(node) or not is_plain(normed.x) or not casts.are_within(normed.x, node):
        return None
    return None if any(is_same(size, 0) for size in value_of(node).shape) else normed
