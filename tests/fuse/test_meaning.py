"""Code that a careless fusion would change, and code whose spelling must not cost it a fusion."""

import inspect

import pytest
import torch
from common import EXACT
from own_modules import WIDTH, Mlp, Siblings, assert_matches, pair, reasons, runs_fused
from torch import nn
from torch.nn import functional

import transformer_engine_torch as te

pytestmark = pytest.mark.portable


class TwoResults(Siblings):
    def forward(self, x):
        return self.q(x), self.k(x)


class TwoResultsPastABreak(Siblings):
    def forward(self, x):
        q, k = self.q(x), self.k(x)
        print(end="")
        return q, k


class TwoResultsThatMeet(Siblings):
    def forward(self, x):
        q, k = self.q(x), self.k(x)
        return q, k, q + k


TWO_RESULTS = pytest.mark.parametrize("cls", [TwoResults, TwoResultsPastABreak, TwoResultsThatMeet])


@TWO_RESULTS
def test_an_unused_result_leaves_its_layer_without_a_gradient(device, cls):
    model = pair(cls, device)[0]
    first, second, *_ = model(torch.randn(3, WIDTH, device=device))
    (first + second.detach()).sum().backward()
    assert (model.q.weight.grad is None, model.k.weight.grad, model.k.bias.grad) == (False, None, None)
    assert reasons(model)[0].startswith("unfused" if cls is TwoResults else "fused: multi_linear")


@TWO_RESULTS
def test_results_can_be_differentiated_in_turn(device, cls):
    models, x = pair(cls, device), torch.randn(3, WIDTH, device=device)
    for model in models:
        for result in model(x)[:2]:
            result.square().sum().backward()
    gradients = [[each.grad for each in model.parameters()] for model in models]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)


class Wary(Siblings):
    """Checks and counts only in eager code, and has another formula for compilers."""

    calls = 0

    def forward(self, x):
        q, k = self.q(x), self.k(x)
        if self.is_traced():
            return q
        self.calls += 1
        if not x.isfinite().all():
            raise ValueError("x is not finite")
        return q + k


@pytest.mark.parametrize("query", ["is_compiling", "is_dynamo_compiling", "is_exporting"])
def test_a_block_takes_its_eager_branch(device, query):
    cls = type("Wary", (Wary,), {"is_traced": staticmethod(getattr(torch.compiler, query))})
    (model, original), x = pair(cls, device), torch.randn(3, WIDTH, device=device)
    torch.testing.assert_close(model(x), original(x), rtol=1e-3, atol=1e-3)
    with pytest.raises(ValueError, match="x is not finite"):
        model(x / 0)
    assert model.calls == 2


def mixed(x):
    return torch.cat([x[..., :24].relu(), x[..., 24:].tanh()], -1)


def branching(x):
    return x.relu() if x.shape[-1] != WIDTH else x.relu() - 1


def clamped(x):
    return functional.silu(x).clamp(max=1e4)


@pytest.mark.parametrize("activation", [mixed, branching, clamped])
def test_a_near_miss_is_no_activation(device, activation):
    model, original = pair(lambda: Mlp(activation), device)
    assert_matches(model, original, device)
    assert not runs_fused(model, device)


class SomeHeadsRotated(Siblings):
    def forward(self, x):
        cos, sin = torch.arange(48.0, device=x.device).view(2, 6, 4).sin()
        q = self.q(x).view(2, 6, 8, 4).transpose(1, 2)
        some = q[:, :4]
        some = some * cos + torch.cat([-some[..., 2:], some[..., :2]], -1) * sin
        return torch.cat([some, q[:, 4:]], 1)


class WrittenAfterItsNorm(Mlp):
    def __init__(self):
        super().__init__()
        self.norm = nn.RMSNorm(WIDTH)

    def forward(self, x):
        hidden = self.up_proj(x)
        normed = self.norm(hidden * 1)
        return self.down_proj(normed) + functional.relu(hidden, inplace=True)


class Checking(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        total = sum(self.layer(x * factor) for factor in (1, 2)) + (lambda: x.sin())()
        return total if isinstance(x, torch.Tensor) else -total


def checking_after_a_norm():
    return nn.Sequential(nn.LayerNorm(WIDTH), Checking())


@pytest.mark.parametrize("make", [SomeHeadsRotated, WrittenAfterItsNorm, checking_after_a_norm])
def test_values_and_gradients_are_the_originals(device, make):
    assert_matches(*pair(make, device), device)


class WideNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x):
        wide = x.float()
        return self.weight * (wide * (wide.square().mean(-1, True) + 1e-6).rsqrt()).to(x.dtype)


class Branch(Mlp):
    def __init__(self):
        super().__init__()
        self.norm = WideNorm()

    def forward(self, x):
        return super().forward(self.norm(x))


class AddingInPlace(Branch):
    def forward(self, x):
        x += super().forward(x)
        return x


@pytest.mark.parametrize("is_inside", [False, True])
def test_a_norms_input_may_be_added_to_in_place(device, is_inside):
    gradients, start = [], torch.randn(4, WIDTH, device=device).bfloat16()
    for model in pair(AddingInPlace if is_inside else Branch, device):
        x = (leaf := start.clone().requires_grad_()) * 1
        y = model.bfloat16()(x)
        if not is_inside:
            x += y
        x.float().square().sum().backward()
        gradients.append(leaf.grad.float())
    assert (gradients[0] - gradients[1]).norm() < 0.03 * gradients[1].norm()


class InAHelper(Mlp):
    def feed(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))

    def forward(self, x):
        return self.feed(x)


class BehindSuper(Mlp):
    def forward(self, x):
        return super().forward(x)


class Conditional(Mlp):
    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x)) if self.training else x


class Inline(Mlp):
    def forward(self, x):
        normed = functional.rms_norm(x, (WIDTH,))
        return self.down_proj(functional.relu(self.gate_proj(normed)).square() * self.up_proj(normed))


def typed_in():
    namespace = {"Mlp": Mlp}
    exec(inspect.getsource(Conditional), namespace)
    return namespace["Conditional"]()


@pytest.mark.parametrize("make", [InAHelper, BehindSuper, Conditional, Inline, typed_in])
def test_spelling_loses_no_fusion(device, make):
    model, original = pair(make, device)
    assert runs_fused(model, device)
    assert_matches(model, original, device)
    assert reasons(model)[0] == "fused: gated_mlp" + " with norm" * (make is Inline)


class Calling(Mlp):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.weights = nn.Parameter(torch.randn(4, WIDTH, WIDTH) / 8)

    def forward(self, x):
        return super().forward(self.function(super().forward(x), self.weights))


def _experts(x, weights):
    rows, index = x.flatten(0, 1), torch.arange(x.shape[0] * x.shape[1], device=x.device)[:, None] % 2
    return te.moe_mlp(
        rows, index, rows[:, :1], weights.view(2, -1, WIDTH), weights[:2], recipe=EXACT
    ).view_as(x)


def _grouped(x, weights):
    return te.grouped_linear(x.flatten(0, 1), weights, [2, 0, 3, 4], recipe=EXACT).view_as(x)


def _rotated(x, weights):
    heads, norm = x.unflatten(-1, (2, -1)), te.NormSpec(weights[0, 0, : WIDTH // 2])
    return sum(te.rotary(heads, heads * 2, *x.detach().chunk(2, -1), q_norm=norm)).flatten(2)


OWN_FUNCTIONS = {
    "linear": lambda x, w: te.linear(x, w[0], w[1, 0], recipe=EXACT),
    "linear with a norm": lambda x, w: te.linear(
        x, w[0], norm=te.NormSpec(w[1, 0]), residual=x, recipe=EXACT
    ),
    "multi_linear": lambda x, w: sum(te.multi_linear(x, w.unbind(), recipe=EXACT)[1:]),
    "mlp": lambda x, w: te.mlp(x, w[0], w[1], recipe=EXACT),
    "gated_mlp": lambda x, w: te.gated_mlp(x, w[0], w[1], w[2], recipe=EXACT),
    "grouped_linear": _grouped,
    "moe_mlp": _experts,
    "rotary": _rotated,
}


@pytest.mark.parametrize("name", OWN_FUNCTIONS)
def test_a_public_function_in_a_block_breaks_no_graph(device, name):
    model, original = pair(lambda: Calling(OWN_FUNCTIONS[name]), device)
    assert_matches(model, original, device)
    assert reasons(model) == ["fused: gated_mlp"] * 3
