"""Gated MLPs that run as one function, and sibling layers that share their input."""

import copy
import inspect
import threading
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import transformer_engine_torch as te
from transformer_engine_torch._functional import shared_input

WIDTH = 32
STATELESS = [
    te.Float8CurrentScaling(),
    te.Float8RowScaling(),
    te.Float8BlockScaling(),
    te.MXFP8BlockScaling(),
]
SEEN = []


class Mlp(nn.Module):
    def __init__(self, act=None, bias=False):
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = (nn.Linear(WIDTH, WIDTH, bias) for _ in range(3))
        self.act_fn = act or nn.SiLU()

    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


class Swapped(Mlp):
    def forward(self, x):
        return self.gate_proj(self.down_proj(x) * functional.gelu(self.up_proj(x), approximate="tanh"))


class Stepwise(Mlp):
    def forward(self, x):
        hidden = torch.nn.functional.silu(self.gate_proj(x))
        hidden = torch.mul(hidden, self.up_proj(x))
        return self.down_proj(hidden)


class InPlace(Mlp):
    def forward(self, x):
        hidden = self.act_fn(self.gate_proj(x))
        hidden *= self.up_proj(x)
        return self.down_proj(hidden)


class ChangedTwice(Mlp):
    def forward(self, x):
        hidden, up = self.act_fn(self.gate_proj(x)), self.up_proj(x)
        alias = hidden
        alias *= up
        return self.down_proj(hidden * up)


class ChangedThroughAnAlias(Mlp):
    def forward(self, x):
        gate, up = self.gate_proj(x), self.up_proj(x)
        hidden = functional.silu(gate, inplace=True)
        gate *= up
        return self.down_proj(hidden * up)


class Casting(Mlp):
    def forward(self, x):
        self.up_proj.to(x.dtype)
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


class UnusedCall(Mlp):
    def forward(self, x):
        self.act_fn(x)
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


class Scaled(Mlp):
    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x) * 2)


class Residual(Mlp):
    def forward(self, x):
        return x + self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


class Branching(Mlp):
    def forward(self, x):
        y = self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))
        return y if self.training else -y


class Remembering(Mlp):
    def forward(self, x):
        self.hidden = self.act_fn(self.gate_proj(x)) * self.up_proj(x)
        return self.down_proj(self.hidden)


class Logging(Mlp):
    def forward(self, x):
        SEEN.append(x.shape)
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


class ExactGelu(Mlp):
    def forward(self, x):
        return self.down_proj(functional.gelu(self.gate_proj(x)) * self.up_proj(x))


class Siblings(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x, between=lambda x: x):
        q = self.q(x)
        x = between(x)
        return q + self.k(x) * self.v(x)


def convert(model, recipe=None, **options):
    return te.convert(model, recipe, min_features=1, **options)


def runs_fused(mlp, device="cpu"):
    """What the autograd graph shows, which `report` must agree with."""
    y = mlp(torch.randn(5, WIDTH, device=device, requires_grad=True))
    fused = "GatedMlp" in type(y.grad_fn).__name__
    assert {layer.reason == "fused: gated_mlp" for layer in te.report(mlp)} == {fused}
    return fused


def results(model, x, call=None):
    x = x.detach().requires_grad_()
    model.zero_grad()
    y = (model if call is None else call)(x * 1)
    y.square().sum().backward()
    return [y, x.grad] + [each.grad for each in model.parameters() if each.requires_grad]


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "make",
    [Mlp, Swapped, Stepwise, InPlace, lambda: Mlp(nn.GELU("tanh")), lambda: Mlp(functional.silu)],
)
def test_gated_mlps_fuse_and_match_their_layers(device, make):
    mlp, x = make().to(device), torch.randn(2, 20, WIDTH, device=device)
    unfused = convert(copy.deepcopy(mlp), fuse=False)
    assert runs_fused(convert(mlp), device)
    assert not runs_fused(unfused, device)
    for actual, expected in zip(results(mlp, x), results(unfused, x), strict=True):
        assert (actual - expected).norm() < 0.03 * expected.norm()
    assert torch.equal(mlp(x=x), mlp(x))


@pytest.mark.parametrize(
    "make",
    [
        *(ChangedTwice, ChangedThroughAnAlias, Casting, UnusedCall),
        *(Scaled, Residual, Branching, Remembering, Logging, ExactGelu),
        lambda: Mlp(nn.GELU()),
        lambda: Mlp(nn.ReLU()),
        lambda: Mlp(bias=True),
    ],
)
def test_lookalikes_keep_their_own_forward(make):
    mlp, x = make(), torch.randn(5, WIDTH)
    unfused = convert(copy.deepcopy(mlp), fuse=False)
    SEEN.clear()
    convert(mlp)
    assert not SEEN
    assert not hasattr(mlp, "hidden")
    assert not runs_fused(mlp)
    assert_identical(results(mlp, x), results(unfused, x))


class ReadsInputs(Mlp):
    def forward(self, batch):
        return self.down_proj(batch.inputs[0])


class ReadsTerms(Mlp):
    def forward(self, batch):
        return self.down_proj(batch.terms[7])


@pytest.mark.parametrize("cls", [ReadsInputs, ReadsTerms])
def test_a_forward_that_the_tracer_cannot_run_is_converted_unfused(cls):
    assert [(layer.converted, layer.reason) for layer in te.report(convert(cls()))] == [(True, "")] * 3


@pytest.mark.parametrize("child", ["gate_proj", "up_proj", "down_proj", "act_fn"])
@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_a_hook_unfuses_until_it_is_removed(child, kind):
    mlp, calls = convert(Mlp()), []
    with getattr(getattr(mlp, child), f"register_{kind}_hook")(lambda *arguments: calls.append(1)):
        results(mlp, torch.randn(5, WIDTH))
        assert calls == [1]
        assert not runs_fused(mlp)
    assert runs_fused(mlp)


def test_a_global_hook_sees_every_child():
    mlp, seen = convert(Mlp()), set()
    with nn.modules.module.register_module_forward_hook(lambda module, *rest: seen.add(module)):
        assert not runs_fused(mlp)
    assert seen == set(mlp.modules())
    assert runs_fused(mlp)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda mlp: setattr(mlp, "up_proj", nn.Sequential(mlp.up_proj)), "up_proj is wrapped"),
        (lambda mlp: setattr(mlp, "act_fn", nn.Tanh()), "activation"),
        (lambda mlp: setattr(mlp.up_proj, "forward", torch.sin), "up_proj is hooked"),
        (lambda mlp: setattr(mlp.up_proj, "recipe", te.Float8RowScaling()), "different recipes"),
        (lambda mlp: setattr(mlp.up_proj, "fuse_wgrad_accumulation", True), "fuse_wgrad_accumulation"),
        (lambda mlp: te.revert(mlp.up_proj), "up_proj is not converted"),
        (lambda mlp: te.convert(mlp, te.DelayedScaling()), "DelayedScaling"),
        (lambda mlp: te.convert(mlp, fuse=False), "fuse=True"),
    ],
)
def test_a_later_change_unfuses(change, reason):
    mlp = convert(Mlp())
    change(mlp)
    assert not runs_fused(mlp)
    assert reason in te.report(mlp)[0].reason


def test_patching_the_original_class_unfuses(monkeypatch):
    mlp = convert(Mlp())
    monkeypatch.setattr(Mlp, "forward", Residual.forward)
    assert not runs_fused(mlp)


def test_a_parent_keeps_its_name_and_signature():
    model = convert(Siblings())
    assert type(model).__name__ == "Siblings"
    assert inspect.signature(model.forward) == inspect.signature(Siblings().forward)


def saved_inputs(call):
    """The distinct FP8 copies of an input that a call saves for backward. An amax takes few bytes."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        call()
    return len({each.data_ptr() for each in saved if each.dtype == torch.uint8 and each.numel() >= WIDTH})


@pytest.mark.parametrize("recipe", STATELESS, ids=lambda recipe: type(recipe).__name__)
def test_siblings_save_their_input_once_with_identical_results(device, recipe):
    model, x = convert(Siblings().to(device), recipe), torch.randn(3, 11, WIDTH, device=device)
    alone = convert(copy.deepcopy(model), recipe, fuse=False)
    assert (saved_inputs(lambda: model(x)), saved_inputs(lambda: alone(x))) == (1, 3)
    assert_identical(results(model, x), results(alone, x))


@pytest.mark.parametrize("frozen", ["q", "k"])
def test_a_frozen_sibling(device, frozen):
    model, x = convert(Siblings().to(device)), torch.randn(11, WIDTH, device=device)
    getattr(model, frozen).requires_grad_(False)
    assert saved_inputs(lambda: model(x)) == 1
    assert_identical(results(model, x), results(convert(copy.deepcopy(model), fuse=False), x))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("between", [lambda x: x.mul_(3), lambda x: x * 3, lambda x: (x[0].zero_(), x)[1]])
def test_a_changed_input_is_quantized_again(device, mode, between):
    model, x = convert(Siblings().to(device)), torch.randn(11, WIDTH, device=device)
    alone = convert(copy.deepcopy(model), fuse=False)
    with mode():
        assert torch.equal(model(x.clone(), between), alone(x.clone(), between))


def test_nothing_is_shared_across_calls_recipes_or_histories():
    model, x = convert(Siblings()), torch.randn(11, WIDTH)
    assert saved_inputs(lambda: (model(x), model(x), model.q(x))) == 3
    model.q.recipe = te.Float8RowScaling()
    assert saved_inputs(lambda: model(x)) == 2
    assert saved_inputs(lambda: convert(model, te.DelayedScaling())(x)) == 3


@pytest.mark.parametrize("error", [None, ValueError, KeyboardInterrupt])
def test_the_copies_are_released_with_the_call(error):
    model, x, copies = convert(Siblings()), torch.randn(11, WIDTH), []

    def between(x):
        copies.append(weakref.ref(shared_input.current.slot.rows))
        if error:
            raise error
        return x

    if error:
        with pytest.raises(error):
            model(x, between)
    else:
        y = model(x, between)
        assert y.requires_grad
    assert copies[0]() is None
    assert shared_input.current.slot is None


def test_another_thread_shares_nothing():
    model, slots = convert(Siblings()), []

    def between(x):
        thread = threading.Thread(target=lambda: slots.append(shared_input.current.slot))
        thread.start()
        thread.join()
        return x

    model(torch.randn(11, WIDTH), between)
    assert slots == [None]


@pytest.mark.cuda
def test_another_stream_quantizes_again():
    model, x = convert(Siblings().cuda()), torch.randn(11, WIDTH, device="cuda")
    main, side = torch.cuda.current_stream(), torch.cuda.Stream()

    def between(x):
        side.wait_stream(main)
        torch.cuda.set_stream(side)
        return x

    try:
        assert saved_inputs(lambda: model(x, between)) == 2
    finally:
        torch.cuda.set_stream(main)
        torch.cuda.synchronize()


class PartlyCheckpointed(Siblings):
    def forward(self, x, reentrant):
        return self.q(x) + checkpoint(self.k, x, use_reentrant=reentrant) * self.v(x)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_around_and_inside_a_parent(device, reentrant):
    x = torch.randn(11, WIDTH, device=device)
    for model in (convert(Siblings().to(device)), convert(Mlp().to(device))):
        checkpointed = results(model, x, lambda x, model=model: checkpoint(model, x, use_reentrant=reentrant))
        assert_identical(checkpointed, results(model, x))
    model = convert(PartlyCheckpointed().to(device))
    alone = convert(copy.deepcopy(model), fuse=False)
    assert_identical(
        results(model, x, lambda x: model(x, reentrant)), results(alone, x, lambda x: alone(x, reentrant))
    )


@pytest.mark.heavy
@pytest.mark.parametrize("hooked", [False, True])
def test_a_compiled_mlp_honours_hooks(device, hooked):
    torch.compiler.reset()
    mlp, x = convert(Mlp().to(device)), torch.randn(11, WIDTH, device=device)
    if hooked:
        mlp.act_fn.register_forward_hook(lambda module, arguments, output: -output)
    compiled = torch.compile(mlp, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(results(mlp, x, compiled), results(mlp, x))
