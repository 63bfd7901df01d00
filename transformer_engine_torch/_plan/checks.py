"""Checks each node of a graph against its operands, and works out what its outputs will be."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from .._base.checks import FLOATS, INDICES, check_same_device, check_shape, check_tensor, shape_text
from .._base.formats import grouping_skip_reason
from .._base.layer_checks import check_input_width, output_dtype
from .._ops import description as ops
from .nodes import Dense, GatedResidual, Norm, Projections, Rotary, Slot
from .steps import ATTENTION, Step, present, sources


class Value(NamedTuple):
    """Stands for a tensor that does not exist yet."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    is_cuda: bool
    requires_grad: bool


Values = list[Any]  # For each slot: what the caller passed, which may be anything, or a `Value`.
Outputs = list[tuple[tuple[int, ...], torch.dtype]]


def wants_gradient(values: Values, slots: Sequence[Slot | None]) -> bool:
    """Whether any of the slots needs a gradient."""
    return torch.is_grad_enabled() and any([values[slot].requires_grad for slot in present(slots)])  # noqa: C419


def _checked(name: str, value: Any, axes: int | None = None, dtypes: Sequence[torch.dtype] = FLOATS) -> Any:
    if not isinstance(value, Value):
        check_tensor(name, value, dtypes, axes)
    elif axes is not None and len(value.shape) != axes:
        raise ValueError(f"{name} has shape {shape_text(value.shape)}; it must have {axes} axes")
    return value


def _like(value: Any, shape: Sequence[int]) -> Any:
    return Value(tuple(shape), value.dtype, value.device, value.is_cuda, value.requires_grad)


def weight_of(values: Values, layer: Dense) -> Any:
    """The layer's weight, or a stand-in for it, with the shape [out, in]."""
    weight = values[layer.weight]
    shape = weight.shape
    return _like(weight, (*shape[:-2], shape[-1], shape[-2])) if layer.is_transposed else weight


def shares_rows(shape: Sequence[int], x: Sequence[int], is_same: Callable[..., bool] = operator.eq) -> bool:
    """Whether a tensor of this shape broadcasts to x so that each of its rows serves consecutive tokens.

    For x [B, S, C], those are [C], [1, 1, C], [B, 1, C] and [B, S, C], but not [1, S, C].
    """
    leading = [1] * (len(x) - len(shape)) + list(shape[:-1])
    while leading and is_same(leading[-1], 1):
        leading.pop()
    return 0 < len(shape) <= len(x) and all(map(is_same, [*leading, shape[-1]], [*x[: len(leading)], x[-1]]))


def _check_rows(name: str, slot: Slot | None, x_name: str, x: Any, values: Values, is_shared: bool) -> None:
    """Checks a norm's weight or bias, or a gate. Unless it `is_shared` by runs of tokens, it is a vector."""
    if slot is None:
        return
    if not (is_shared and shares_rows(_checked(name, values[slot]).shape, x.shape)):
        check_shape(name, _checked(name, values[slot]), x.shape[-1:])
    check_same_device(x_name, x, **{name: values[slot]})


def _check_norm(name: str, x_name: str, x: Any, norm: Norm | None, values: Values) -> None:
    if norm is None:
        return
    if norm.kind not in ops.NORM_KINDS[1:]:
        raise ValueError(f"kind is {norm.kind!r}; it must be 'rms' or 'layer'")
    _check_rows(f"{name}.weight", norm.weight, x_name, x, values, norm.is_modulated)
    _check_rows(f"{name}.bias", norm.bias, x_name, x, values, norm.is_modulated)


def _with_residual(step: Step, values: Values, widths: Sequence[int], dtype: torch.dtype) -> Outputs:
    x = values[step.tokens[0]]
    if step.residual is not None:
        residual = _checked("residual", values[step.residual])
        check_shape("residual", residual, (*x.shape[:-1], sum(widths)))
        check_same_device("x", x, residual=residual)
        dtype = torch.promote_types(residual.dtype, dtype)
    return [((*x.shape[:-1], width), dtype) for width in widths]


# ---- Nodes with GEMMs ----


def _names(step: Step, index: int) -> tuple[str, str]:
    """The names of a layer's weight and bias in the caller's arguments."""
    first = step.node.first_index if isinstance(step.node, Projections) else None
    if first is not None:
        return f"weights[{first + index}]", f"biases[{first + index}]"
    if step.down is None:
        return "weight", "bias"
    roles = ["gate_up"] if step.kind == ops.EXPERTS else ["gate", "up"] if len(step.layers) > 1 else ["up"]
    role = "down" if index == len(step.layers) else roles[index]
    return f"{role}_weight", f"{role}_bias"


def _check_layer(names: tuple[str, str], layer: Dense, axes: int, x: Any, values: Values) -> dict[str, Any]:
    """Returns its weight and its bias by name."""
    _checked(names[0], values[layer.weight], axes)
    weight, bias = weight_of(values, layer), None if layer.bias is None else values[layer.bias]
    if bias is not None:
        check_shape(names[1], _checked(names[1], bias), weight.shape[:-1])
    if layer.lora is not None:
        a, b = (
            _checked("an adapter's A", values[layer.lora.a], axes),
            _checked("an adapter's B", values[layer.lora.b]),
        )
        check_shape("an adapter's A", a, (*weight.shape[:-2], a.shape[-2], weight.shape[-1]))
        check_shape("an adapter's B", b, (*weight.shape[:-1], a.shape[-2]))
        check_same_device("x", x, **{"an adapter's A": a, "an adapter's B": b})
    return {names[0]: weight, names[1]: bias}


def _check_routing(step: Step, x: Any, values: Values) -> None:
    index = _checked("top_k_index", values[present(step.tables)[0]], 2, INDICES)
    probs = _checked("top_k_weights", values[step.tokens[1]], 2)
    check_shape("top_k_index", index, (x.shape[0], index.shape[1]))
    check_shape("top_k_weights", probs, index.shape)
    check_same_device("x", x, top_k_index=index, top_k_weights=probs)


def _check_down(step: Step, weights: Sequence[Any], down: Any) -> None:
    if step.activation not in ops.ACTIVATIONS:
        raise ValueError(f"activation is {step.activation!r}; it must be one of {ops.ACTIVATIONS}")
    check_shape("up_weight", weights[-1], weights[0].shape)
    *experts, rows, width = weights[0].shape
    is_joined = step.kind != ops.MLP and len(weights) == 1
    if is_joined and rows % 2:
        raise ValueError(
            f"gate_up_weight has shape {shape_text(weights[0].shape)}; axis {len(experts)} must be even, "
            "gate then up"
        )
    features = width if experts else down.shape[0]
    check_shape("down_weight", down, (*experts, features, rows // 2 if is_joined else rows))


def _output_widths(step: Step, rows: list[int]) -> list[int]:
    cut = step.node.widths if isinstance(step.node, Projections) else None
    widths = [sum(rows)] if len(step.outputs) == 1 else list(cut or rows)
    if len(widths) != len(step.outputs) or len(widths) > ops.MAX_PARTS or sum(widths) != sum(rows):
        raise ValueError(
            f"layers of {shape_text(rows)} rows cannot give {len(step.outputs)} outputs of widths {cut}"
        )
    return widths


def _check_gemms(step: Step, values: Values) -> tuple[torch.dtype, Outputs]:
    is_grouped = step.kind in (ops.GROUPED_LINEAR, ops.EXPERTS)
    if not 1 <= len(step.layers) <= (ops.MAX_PARTS if step.down is None else 2):
        raise ValueError(f"a node has {len(step.layers)} layers on one input, which is none or too many")
    if is_grouped and (skip_reason := grouping_skip_reason(step.precision.casts)):
        raise ValueError(skip_reason)
    x, named = _checked("x", values[step.tokens[0]], 2 if is_grouped else None), {}
    if step.kind == ops.EXPERTS:
        _check_routing(step, x, values)
    axes = 3 if is_grouped or step.kind == ops.BATCHED_LINEAR else 2
    for index, layer in enumerate(step.layers):
        named.update(_check_layer(_names(step, index), layer, axes, x, values))
        check_input_width(x, _names(step, index)[0], weight_of(values, layer))
    weights = [weight_of(values, layer) for layer in step.layers]
    if step.down is not None:
        named.update(_check_layer(_names(step, len(weights)), step.down, axes, x, values))
        _check_down(step, weights, named["down_weight"])
        weights = [named["down_weight"]]
    check_same_device("x", x, **named)
    dtype = step.precision.dtype or output_dtype(x, **named)
    _check_norm("norm", "x", x, step.norms[0], values)
    return dtype, _with_residual(step, values, _output_widths(step, [w.shape[-2] for w in weights]), dtype)


# ---- Rotary embeddings and attention ----


def _as_heads(name: str, value: Any, head_dim: int) -> Any:
    """Checks the value, and returns it or a stand-in with the shape [..., S, heads, D]."""
    shape = _checked(name, value, 3 if head_dim else None).shape
    if len(shape) < 3:
        raise ValueError(f"{name} has shape {shape_text(shape)}; it must be [..., S, heads, D]")
    if head_dim and shape[2] % head_dim:
        raise ValueError(
            f"{name} has shape {shape_text(shape)}; its last axis must hold whole heads of {head_dim}"
        )
    return _like(value, (*shape[:2], shape[2] // head_dim, head_dim)) if head_dim else value


def check_heads_and_tables(q: Any, k: Any, cos: Any, sin: Any, head_dim: int) -> None:
    """The tables need only broadcast to the tokens."""
    q, k = _as_heads("q", q, head_dim), _as_heads("k", k, head_dim)
    check_shape("k", k, (*q.shape[:-2], k.shape[-2], q.shape[-1]))
    for name, table in (("cos", cos), ("sin", sin)):
        if _checked(name, table).requires_grad and torch.is_grad_enabled():
            raise ValueError(f"{name} requires a gradient, which te.rotary does not compute; detach it")
    check_shape("sin", sin, cos.shape)
    leading = list(zip(cos.shape[-2::-1], q.shape[-3::-1], strict=False))
    if not 2 <= len(cos.shape) < len(q.shape) or any(own != wanted and own != 1 for own, wanted in leading):
        raise ValueError(
            f"cos has shape {shape_text(cos.shape)} and q {shape_text(q.shape)}; they must be [..., S, R] "
            "and [..., S, heads, D], with leading axes that broadcast to those of q"
        )
    if cos.shape[-1] % 2 or cos.shape[-1] > q.shape[-1]:
        raise ValueError(
            f"cos has {int(cos.shape[-1])} channels; they must be even, and at most the "
            f"{int(q.shape[-1])} of q"
        )
    check_same_device("q", q, k=k, cos=cos, sin=sin)


def repeats_over(tokens: Sequence[int], table: Sequence[int]) -> bool:
    """Whether tokens of this leading shape go through a table's rows in order, as the kernel reads them."""
    if not 2 <= len(table) <= min(3, len(tokens) + 1) or table[-2] != tokens[-1]:
        return False
    return len(table) == 2 or bool(table[0] == 1) or bool(table[0] == tokens[-2])


def _check_rotary(step: Step, node: Rotary, values: Values) -> Outputs:
    if not isinstance(node.interleaved, bool):
        raise TypeError(f"interleaved is {node.interleaved!r}; it must be True or False")
    tables, outputs = [values[slot] for slot in present(step.tables)], []
    if tables:
        check_heads_and_tables(
            values[step.tokens[0]], values[step.tokens[-1]], tables[0], tables[1], step.head_dim
        )
    for name, slot, norm in zip("qk", step.tokens, step.norms, strict=False):
        heads = _as_heads(name, values[slot], step.head_dim)
        _check_norm(f"{name}_norm", name, heads, norm, values)
        shape = tuple(heads.shape)
        outputs.append(((shape[0], shape[2], shape[1], shape[3]) if step.head_dim else shape, heads.dtype))
    if tables and not repeats_over(heads.shape[:-2], tables[0].shape):
        raise ValueError(
            f"cos has shape {shape_text(tables[0].shape)}; it must be [S, R], [1, S, R] or [B, S, R]"
        )
    return outputs


def _check_attention(step: Step, values: Values) -> Outputs:
    shapes, q = [], values[step.tokens[0]]
    for name, slot in zip("qkv", step.tokens, strict=True):
        value = _checked(name, values[slot])
        if value.dtype != q.dtype:
            raise TypeError(f"{name} is {value.dtype} but q is {q.dtype}; they must match")
        check_same_device("q", q, **{name: value})
        shape = tuple(value.shape if len(value.shape) == 4 else _as_heads(name, value, step.head_dim).shape)
        shapes.append(shape if len(value.shape) == 4 else (shape[0], shape[2], shape[1], shape[3]))
    (batch, heads, tokens, dim), keys, _ = shapes
    if dim != step.head_dim or shapes[2] != keys or (keys[0], keys[3]) != (batch, dim) or heads % keys[1]:
        sizes = ", ".join([shape_text(shape) for shape in shapes])
        raise ValueError(
            f"q, k and v are {sizes} as [B, heads, S, {step.head_dim}], which attention cannot take"
        )
    return [((batch, tokens, heads * dim), q.dtype)]


def check_step(step: Step, values: Values) -> Step:
    """Fills in the values of its outputs, and returns it with the dtype of its GEMMs."""
    dtype = step.precision.dtype
    if step.layers or step.kind in (ops.PROJECTIONS, ops.MLP, ops.GATED_MLP):
        dtype, outputs = _check_gemms(step, values)
    elif isinstance(step.node, Rotary):
        outputs = _check_rotary(step, step.node, values)
    elif step.kind == ATTENTION:
        outputs = _check_attention(step, values)
    else:
        x = _checked("x", values[step.tokens[0]])
        _check_norm("norm", "x", x, step.norms[0], values)
        _check_rows("gate", step.gate, "x", x, values, is_shared=True)
        outputs = _with_residual(step, values, [x.shape[-1]], dtype or x.dtype)
        if isinstance(step.node, GatedResidual):
            outputs = [(outputs[0][0], step.node.dtype)]
    x = values[step.tokens[0]]
    for index, (shape, own_dtype) in enumerate(outputs):
        wants = wants_gradient(values, [*sources(step, index), step.residual])
        values[step.outputs[index]] = Value(shape, own_dtype, x.device, x.is_cuda, wants)
    return step._replace(precision=step.precision._replace(dtype=dtype))
