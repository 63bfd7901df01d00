"""Random small modules. With FP8 switched off, each must do all that its original does, and no more."""

import copy
import random

import pytest
import torch
from common import EXACT, relative_error
from torch import nn
from torch.nn import functional

import transformer_engine_torch as te

BATCH, TOKENS, WIDTH, LAYERS = 2, 5, 16, 8
SEEDS = range(48)

# {a} and {b} are variables, {f}, {g} and {h} are layers, and {act} and {norm} are functions.
FUSIBLE = [
    "{f}({a})",
    "{f}({a}) * {g}({a})",
    "{act}({a})",
    "{norm}({a})",
    "{f}({norm}({a}))",
    "{a} + {b}",
    "{a} * {b}",
    "{b} + {f}({a})",
    "{b} + {norm}({f}({a}))",
    "{g}({act}({f}({a})))",
    "{h}({act}({f}({a})) * {g}({a}))",
    "{a} + {g}({act}({f}({norm}({a}))))",
    "{f}(gated(self.wide({a})))",
    "{f}({norm}({a}) * (1 + {b}[:, :1]) + {b}[:, 1:2])",
    "{f}(functional.layer_norm({a}, (WIDTH,)) * {b})",
    "{b} + {f}({a}) * {b}[:, :1]",
    "{b} + self.scale * dropped({f}({a}))",
    "{h}(torch.cat([{a}[..., :8], {act}(self.narrow({a}))], -1))",
    "joined(rotated_in_turns(heads({f}({a})).contiguous(), cos, sin))",
    "{f}({a}) + 0.5 * self.lora_b(self.lora_a({a}))",
    "joined(rotated(heads({f}({a})), cos, sin))",
    "joined(partly_rotated(heads({f}({a})), cos, sin))",
    "joined(half_the_heads_rotated(heads({a}), cos, sin))",
    "{h}(attended(rotated(heads({f}({a})), cos, sin), rotated(heads({g}({a})), cos, sin), heads({b})))",
    "attended(heads({f}({a})), heads({g}({a})), heads({h}({a})))",
]
OTHERS = [
    "{a}",
    "{a}.view(-1).view({b}.shape)",
    "{a}.transpose(0, 1).transpose(0, 1)",
    "{a}[...]",
    "{a}.detach()",
    "{a}.float().to({b}.dtype)",
    "{f}({a}) if self.training else {a}",
    "{f}({a}) if {b}.float().sum() > 1e4 else {g}({a})",
    "(lambda: {f}({a}))()",
    "sum(layer({a}) for layer in ({f}, {g}))",
    "{a} if isinstance({f}({a}), torch.Tensor) else {b}",
    "functional.relu({a}, inplace=True)",
    "functional.silu({f}({a}), True)",
    "dropped({a})",
]
STATEMENTS = [
    "{a} += {b}",
    "{a} *= 0.5",
    "{a} += {g}({act}({f}({norm}({a}))))",
    "{a}.mul_(2)",
    "{a}[..., :3] = 0",
    "torch.neg({b}.detach(), out={a}.detach())",
    "self.kept = {a}",
    "self.log.append({a}.shape[-1])",
    "{f}({a})",
    "with torch.no_grad(): {a} = {f}({b})",
    "with torch.no_grad(): {f}.weight.mul_(0.5)",
    "with torch.autocast(x.device.type, enabled=False): {a} = {f}({b}.to({f}.weight.dtype))",
]
ACTIVATIONS = [
    "functional.silu",
    "functional.gelu",
    "torch.tanh",
    "(lambda t: functional.relu(t).square())",
    "(lambda t: t * torch.sigmoid(1.702 * t))",
    "(lambda t: t * torch.sigmoid(1.6 * t))",
    "(lambda t: torch.cat([t[..., :8].relu(), t[..., 8:].tanh()], -1))",
    "(lambda t: t.relu() if t.shape[-1] > 64 else -t)",
]
NORMS = [
    "self.layer_norm",
    "self.written_out",
    "self.written_out",
    "(lambda t: functional.rms_norm(t, (WIDTH,), self.scale))",
    "(lambda t: t * (t.square().mean(1, True) + 0.1).rsqrt())",
]


def gated(both):
    gate, up = both.chunk(2, -1)
    return functional.silu(gate) * up


def dropped(x):
    """On a GPU a fused dropout draws another mask than torch's does."""
    return functional.dropout(x, 0.5, x.is_cpu)


def heads(x):
    return x.view(*x.shape[:2], -1, 8).transpose(1, 2)


def joined(x):
    return x.transpose(1, 2).reshape(x.shape[0], x.shape[2], -1)


def rotated(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def rotated_in_turns(x, cos, sin):
    (first, second), y = x.unflatten(-1, (-1, 2)).unbind(-1), torch.empty_like(x)
    y[..., 0::2] = first * cos[:, ::2] - second * sin[:, 1::2]
    y[..., 1::2] = first * sin[:, 1::2] + second * cos[:, ::2]
    return y


def partly_rotated(x, cos, sin):
    return torch.cat([rotated(x[..., :4], cos[..., :4], sin[..., :4]), x[..., 4:]], -1)


def half_the_heads_rotated(x, cos, sin):
    return torch.cat([rotated(x[:, :1], cos, sin), x[:, 1:]], 1)


def attended(q, k, v):
    return joined(functional.scaled_dot_product_attention(q, k, v, is_causal=True))


class Parts(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(WIDTH, WIDTH, bias=index % 2) for index in range(LAYERS)])
        self.wide, self.layer_norm = nn.Linear(WIDTH, 2 * WIDTH), nn.LayerNorm(WIDTH, 0.1)
        self.narrow = nn.Linear(WIDTH, WIDTH - 8)
        self.lora_a, self.lora_b = nn.Linear(WIDTH, 4, False), nn.Linear(4, WIDTH, False)
        self.scale = nn.Parameter(torch.rand(WIDTH) + 0.5)
        self.kept, self.log = None, []

    def written_out(self, x):
        wide = x.float()
        return self.scale * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 0.1)).to(x.dtype)


def source_of(draw):
    names, lines = ["x"], ["def forward(self, x, cos, sin):"]
    for _ in range(draw.randint(2, 6)):
        kind = draw.choices([FUSIBLE, OTHERS, STATEMENTS], [5, 2, 2])[0]
        layers = dict(zip("fgh", [f"self.layers[{i}]" for i in draw.sample(range(LAYERS), 3)], strict=True))
        operands = {"a": draw.choice(names[-2:]), "b": draw.choice(names)}
        text = draw.choice(kind).format(
            act=draw.choice(ACTIVATIONS), norm=draw.choice(NORMS), **operands, **layers
        )
        names += [] if kind is STATEMENTS else [f"v{len(names)}"]
        lines.append(text if kind is STATEMENTS else f"{names[-1]} = {text}")
    results = [names[-1], *draw.sample(names, draw.randint(0, min(2, len(names))))]
    return "\n    ".join([*lines, f"return {', '.join(results)},"])


def observed(model, inputs, autocasts, passes):
    """All that a caller can see of a call, and of a backward pass from each of these results in turn."""
    torch.manual_seed(1)
    leaf = inputs[0].clone().requires_grad_()
    x = leaf * 1
    with torch.autocast(x.device.type, torch.bfloat16, autocasts, cache_enabled=False):
        results = model(x, *inputs[1:])
    visible = [x, *results, *([] if model.kept is None else [model.kept])]
    memory = [each.untyped_storage().data_ptr() for each in visible]
    facts = {
        "kinds": [(each.dtype, each.shape, each.requires_grad) for each in visible],
        "contiguous": [each.is_contiguous() for each in visible],
        "aliases": [memory.index(each) for each in memory],
        "log": model.log,
        "next random number": float(torch.rand((), device=x.device)),
    }
    values = [each.detach().clone() for each in (*visible, *model.parameters())]
    try:
        for index in passes:
            if (result := results[index % len(results)]).requires_grad:
                result.backward(torch.randn_like(result, memory_format=torch.contiguous_format))
    except RuntimeError as error:
        return facts, values, error
    return facts, values, [each.grad for each in (leaf, *model.parameters())]


def assert_all_near(actual, expected, tolerance):
    largest = max(float(each.norm()) for each in expected if each is not None)
    for one, other in zip(actual, expected, strict=True):
        assert (one is None) == (other is None)
        if other is not None and (one - other).float().norm() > tolerance * largest / 10:
            assert relative_error(one, other.double()) < tolerance


def check(seed, device):
    """Returns the report."""
    draw, namespace = random.Random(seed), dict(globals())
    exec(source := source_of(draw), namespace)
    print(source)
    dtype, autocasts = draw.choice(
        [(torch.float32, False)] * 2 + [(torch.bfloat16, False), (torch.float32, True)]
    )
    torch.manual_seed(seed)
    original = type("Generated", (Parts,), {"forward": namespace["forward"]})().to(device, dtype)
    model = te.convert(copy.deepcopy(original), EXACT, min_features=1, skip="lora_*")
    inputs = [torch.randn(shape).to(device, dtype) for shape in ((BATCH, TOKENS, WIDTH), *[(TOKENS, 8)] * 2)]
    arguments = inputs, autocasts, draw.sample(range(3), draw.randint(1, 2))
    try:
        expected = observed(original, *arguments)
    except RuntimeError:
        with pytest.raises((RuntimeError, TypeError)):
            observed(model, *arguments)
        return []
    actual, tolerance = (
        observed(model, *arguments),
        1e-3 if dtype == torch.float32 and not autocasts else 0.15,
    )
    assert actual[0] == expected[0]
    assert_all_near(actual[1], expected[1], tolerance)
    if not isinstance(expected[2], RuntimeError):
        assert not isinstance(actual[2], RuntimeError), actual[2]
        if any(each is not None for each in (*actual[2], *expected[2])):
            assert_all_near(actual[2], expected[2], tolerance)
    return te.report(model)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_generated_module_keeps_its_meaning(device, seed):
    assert not [row.reason for row in check(seed, device) if "fault in" in row.reason]


def test_the_generator_reaches_every_fusion():
    said = " ".join(row.reason for seed in SEEDS[:24] for row in check(seed, "cpu"))
    for fusion in ("multi_linear", "fused: mlp", "gated_mlp", "with norm", "residual", "rotary", "LoRA"):
        assert fusion in said
