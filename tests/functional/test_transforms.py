"""Under every transform, each differentiable function is right or says what it does not support."""

import pytest
import torch
from common import assert_same_bits
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import transformer_engine_torch as te

WIDTH = 16


def weight(x, *leading):
    return torch.linspace(-1, 2, WIDTH, device=x.device).expand(*leading, WIDTH, WIDTH).tril()


def ids(x):
    return (x.detach()[:, :2] > 0).long()


def rotary(x):
    angles = x.detach()
    return te.rotary(x[:, None], x[:, None], angles.cos(), angles.sin())[0]


def unpermute(x, probs):
    return te.moe_unpermute(*te.moe_permute(x, ids(x), map_type="index"), probs, map_type="index")


LAYERS = {
    "linear": lambda x: te.linear(x, weight(x)),
    "linear's weight": lambda x: te.linear(weight(x), x),
    "linear with a norm": lambda x: te.linear(x, weight(x), norm=te.NormSpec(None)),
    "multi_linear": lambda x: te.multi_linear(x, [weight(x), weight(x)])[1],
    "grouped_linear": lambda x: te.grouped_linear(x, weight(x, 2), [1, 2]),
    "einsum": lambda x: te.einsum("ab,bc->ac", x, weight(x)),
    "scaled_dot_general": lambda x: te.scaled_dot_general(x, weight(x), ((1, 0), ((), ()))),
    "mlp": lambda x: te.mlp(x, weight(x), weight(x)),
    "gated_mlp": lambda x: te.gated_mlp(x, weight(x), weight(x), weight(x)),
    "moe_mlp": lambda x: te.moe_mlp(x, ids(x), x[:, :2], weight(x, 2).repeat(1, 2, 1), weight(x, 2)),
    "rotary": rotary,
}
LOSSES = {
    "mean loss": lambda x: te.linear_cross_entropy(x, weight(x), ids(x)[:, 0]),
    "token losses": lambda x: te.linear_cross_entropy(x, x, ids(x)[:, 0], reduction="none"),
}
ROUTING = {
    "permute": lambda x: te.moe_permute(x, ids(x), map_type="index")[0],
    "permuted probs": lambda x: te.moe_permute_with_probs(x.detach(), x, x > 0, 40)[1],
    "unpermute": lambda x: unpermute(x, None),
    "merging probs": lambda x: unpermute(x.detach(), x[:, :2]),
    "sort": lambda x: te.moe_sort_chunks_by_index(x, [2, 4], [1, 0]),
    "sorted probs": lambda x: te.moe_sort_chunks_by_index_with_probs(x.detach(), x[:, 0], [2, 4], [1, 0])[1],
}
FUNCTIONS = LAYERS | LOSSES | ROUTING


def forward_mode(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x))).tangent


def forward_over_reverse(function, x):
    y = function(x.requires_grad_())
    with forward_ad.dual_level():
        return torch.autograd.grad(y, x, forward_ad.make_dual(y.detach(), y.detach()))


def batched_gradients(function, x):
    y = function(x.requires_grad_())
    return torch.autograd.grad(y, x, y.new_ones(3, *y.shape), is_grads_batched=True)


def second_derivative(function, x):
    """Of a penalty beside a plain term, so that a lost part would go unnoticed."""
    (first,) = torch.autograd.grad(function(x.requires_grad_()).sum(), x, create_graph=True)
    return torch.autograd.grad(first.square().sum() + x.sum(), x)


TRANSFORMS = {
    "grad": (lambda function, x: torch.func.grad(lambda a: function(a).sum())(x), "torch.func.*grad"),
    "jvp": (lambda function, x: torch.func.jvp(function, (x,), (x,)), "torch.func.*jvp"),
    "vmap": (lambda function, x: torch.vmap(function)(x[None]), "torch.func.*vmap"),
    "dual": (forward_mode, "forward-mode"),
    "jacrev": (lambda function, x: torch.func.jacrev(function)(x), "torch.func"),
    "dual gradient": (forward_over_reverse, "forward-mode"),
    "batched gradients": (batched_gradients, "torch.func.*vmap"),
}
COMPILED = ["linear", "merging probs"]


def needs_jit(test):
    quiet = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
    return pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no jit.trace")(
        quiet(test)
    )


def refusal(words):
    return pytest.raises(RuntimeError, match=f"transformer_engine_torch does not support .*{words}")


@pytest.fixture
def x(device):
    return torch.randn(6, WIDTH, device=device)


@pytest.fixture
def compiler():
    torch.compiler.reset()
    yield torch.compile
    torch.compiler.reset()


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_transform_is_refused_by_name(x, name, transform):
    run, words = TRANSFORMS[transform]
    with refusal(words):
        run(FUNCTIONS[name], x)


@pytest.mark.parametrize("name", LAYERS | LOSSES)
def test_a_second_derivative_is_refused(x, name):
    with refusal("second derivatives"):
        second_derivative(FUNCTIONS[name], x)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_operands_without_tangents_pass_in_forward_mode(x, name):
    expected = FUNCTIONS[name](x)
    with forward_ad.dual_level():
        assert_same_bits(FUNCTIONS[name](x), expected)


@needs_jit
@pytest.mark.parametrize("name", LAYERS | LOSSES | ROUTING)
def test_a_jit_trace_is_refused(x, name):
    FUNCTIONS[name](x)
    with refusal("torch.jit.trace"):
        torch.jit.trace(FUNCTIONS[name], x, check_trace=False)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_recorded_graph_runs_and_refuses_backward(x, name):
    y = make_fx(FUNCTIONS[name])(x)(x.requires_grad_())
    assert_same_bits(y, FUNCTIONS[name](x))
    with refusal("make_fx"):
        y.sum().backward()


@pytest.mark.heavy
def test_an_exported_layer_runs_and_refuses_backward(x):
    layer = te.Linear(WIDTH, 8, device=x.device)
    y = torch.export.export(layer, (x,)).module()(x).relu_()
    assert_same_bits(y, layer(x).relu())
    with refusal("torch.export"):
        y.sum().backward()


@pytest.mark.heavy
@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("transform", ["grad", "jvp", "vmap", "dual"])
@pytest.mark.parametrize("name", COMPILED)
def test_a_compiled_transform_is_refused(x, compiler, name, transform, fullgraph):
    run, words = TRANSFORMS[transform]
    with refusal(words):
        compiler(lambda a: run(FUNCTIONS[name], a), backend="aot_eager", fullgraph=fullgraph)(x)


@pytest.mark.heavy
@pytest.mark.parametrize("name", COMPILED)
def test_a_compiled_function_does_not_drop_a_tangent(x, compiler, name):
    compiled = compiler(FUNCTIONS[name], backend="aot_eager")
    compiled(x)
    with pytest.raises(RuntimeError, match="forward-mode"):  # Newer versions of torch refuse it themselves.
        forward_mode(compiled, x)


@pytest.mark.heavy
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("name", ["mlp", "mean loss", "merging probs"])
def test_a_compiled_function_refuses_a_second_derivative(x, compiler, name, backend):
    with refusal("second derivatives"):
        second_derivative(compiler(FUNCTIONS[name], backend=backend, fullgraph=True), x)


@pytest.mark.heavy
@pytest.mark.parametrize("name", ROUTING)
def test_compiled_routing_gives_a_first_derivative_and_refuses_a_second(x, compiler, name):
    """The square saves only the move's result, from which torch cannot tell that a derivative is lost."""

    def squared(a):
        return ROUTING[name](a).square()

    compiled, x = compiler(squared, backend="aot_eager", fullgraph=True), x.requires_grad_()
    gradients = [torch.autograd.grad(each(x).sum(), x) for each in (compiled, squared)]
    torch.testing.assert_close(*gradients)
    with pytest.raises(RuntimeError, match=r"second derivatives|create_graph=False"):
        second_derivative(compiled, x)
