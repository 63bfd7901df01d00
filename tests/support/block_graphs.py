"""Whole blocks as graphs, and plain torch's reading of any graph."""

import torch
from torch.nn import functional

import transformer_engine_torch as te
from transformer_engine_torch._plan import nodes
from transformer_engine_torch._plan.recompute import Memo, RecomputingPlan

EXACT = te.FormatRecipe(None, None, None)
WIDTH, INNER, HEAD_DIM, HEADS, KEY_HEADS = 64, 96, 16, 4, 2


class Builder:
    """Collects a graph's inputs. Slots that nodes write are numbered from 100."""

    def __init__(self, device, dtype=torch.float32):
        self.device, self.dtype, self.tensors = device, dtype, []

    def add(self, tensor):
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def random(self, *shape, scale=1.0, trains=True):
        tensor = torch.randn(shape, device=self.device) * scale
        return self.add(tensor.to(self.dtype).requires_grad_(trains))

    def norm(self, width):
        return nodes.Norm("rms", 1e-6, self.random(width, scale=0.1), weight_offset=1.0)

    def dense(self, width, features, bias=False, lora=False, frozen=False, transposed=False, dropout=0.0):
        shape = (width, features) if transposed else (features, width)
        weight = self.random(*shape, scale=width**-0.5, trains=not (lora or frozen))
        if frozen:
            layer = te.Linear(shape[1], shape[0], False, self.device, self.dtype).requires_grad_(False)
            layer.weight.copy_(self.tensors[weight])
            self.tensors[weight] = te.quantize_frozen(torch.nn.Sequential(layer))[0].weight
        factors = (self.random(3, width, scale=0.2), self.random(features, 3, scale=0.2)) if lora else None
        adapter = None if factors is None else nodes.Lora(*factors, 0.5, dropout)
        return nodes.Dense(weight, self.random(features) if bias else None, adapter, transposed)


def block(
    device, recipe=EXACT, tokens=(2, 9), dtype=torch.float32, head_norms=False, trains_x=True, **options
):
    """A Llama block, or Qwen3's with `head_norms`. It returns the hidden states, the keys and the values."""
    made, precision = Builder(device, dtype), nodes.Precision(recipe._casts)
    x = made.random(*tokens, WIDTH, trains=trains_x)
    cos, sin = (made.random(1, tokens[1], HEAD_DIM, scale=0.7, trains=False) for _ in range(2))
    q, k, v, rotated_q, rotated_k, attended, middle, hidden = range(100, 108)
    qkv = tuple(made.dense(WIDTH, heads * HEAD_DIM, **options) for heads in (HEADS, KEY_HEADS, KEY_HEADS))
    norms = [made.norm(HEAD_DIM) if head_norms else None for _ in range(2)]
    heads = nodes.Heads(q, rotated_q, norms[0]), nodes.Heads(k, rotated_k, norms[1])
    out, down = made.dense(WIDTH, WIDTH, **options), made.dense(INNER, WIDTH, **options)
    gate_up = made.dense(WIDTH, INNER, **options), made.dense(WIDTH, INNER, **options)
    steps = (
        nodes.Projections(x, qkv, (q, k, v), precision, made.norm(WIDTH)),
        nodes.Rotary(heads, cos, sin, head_dim=HEAD_DIM),
        nodes.Attention(rotated_q, rotated_k, v, attended, HEAD_DIM, True, None),
        nodes.Projections(attended, (out,), (middle,), precision, residual=x, saves_x=True),
        nodes.Mlp(middle, gate_up, "silu", True, down, hidden, precision, made.norm(WIDTH), middle),
    )
    return nodes.Graph(steps, (hidden, rotated_k, v)), made.tensors


def recomputing(graph, tensors):
    plan = RecomputingPlan(graph, tensors)
    return lambda *inputs: plan.run(Memo(), inputs)


def hidden_only(graph, tensors):
    return graph._replace(outputs=graph.outputs[:1]), tensors


def _norm(values, norm, x):
    if norm is None:
        return x
    centred = x - x.mean(-1, keepdim=True) if norm.kind == "layer" else x
    y = centred * (centred.square().mean(-1, keepdim=True) + norm.eps).rsqrt()
    y = y if norm.weight is None else y * (values[norm.weight] + norm.weight_offset)
    return y if norm.bias is None else y + values[norm.bias]


def _dense(values, layer, x):
    y = x @ (values[layer.weight] if layer.is_transposed else values[layer.weight].T)
    if layer.lora is not None:
        y = y + x @ values[layer.lora.a].T @ values[layer.lora.b].T * layer.lora.scaling
    return y if layer.bias is None else y + values[layer.bias]


def _heads(x, head_dim):
    return x if x.dim() == 4 else x.unflatten(-1, (-1, head_dim)).transpose(1, 2)


def _plain_node(values, node):
    """Each output's slot and value."""
    residual = values[node.residual] if getattr(node, "residual", None) is not None else 0
    if isinstance(node, nodes.Normalize):
        return [(node.output, residual + _norm(values, node.norm, values[node.x]))]
    if isinstance(node, nodes.GatedResidual):
        gate = 1 if node.gate is None else values[node.gate]
        return [(node.output, residual + values[node.x] * node.scaling * gate)]
    if isinstance(node, nodes.Attention):
        q, k, v = (_heads(values[slot], node.head_dim) for slot in node[:3])
        y = functional.scaled_dot_product_attention(q, k, v, is_causal=node.is_causal, enable_gqa=True)
        return [(node.output, y.transpose(1, 2).flatten(2))]
    if isinstance(node, nodes.Rotary):
        cos, sin = (1, 0) if node.cos is None else (values[node.cos][:, None], values[node.sin][:, None])
        normed = [_norm(values, part.norm, _heads(values[part.x], node.head_dim)) for part in node.heads]
        rotated = [x * cos + torch.cat([-x.chunk(2, -1)[1], x.chunk(2, -1)[0]], -1) * sin for x in normed]
        return zip([part.output for part in node.heads], rotated, strict=True)
    x = _norm(values, node.norm, values[node.x])
    ys = [_dense(values, layer, x) for layer in node.layers]
    if isinstance(node, nodes.Mlp):
        hidden = functional.silu(ys[0]) * (ys[1] if node.is_gated else 1)
        return [(node.output, residual + _dense(values, node.down, hidden))]
    return zip(
        node.outputs, ys[0].split(node.widths, -1) if node.widths else [residual + y for y in ys], strict=True
    )


def run_plainly(graph, tensors):
    values = {slot: tensor.double() for slot, tensor in enumerate(tensors)}
    for node in graph.nodes:
        values.update(_plain_node(values, node))
    return tuple(values[slot] for slot in graph.outputs)
