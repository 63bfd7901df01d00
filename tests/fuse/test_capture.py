"""When a block is captured, and that capturing leaves the rest of the process alone."""

import copy
import gc
import logging
import pickle
import subprocess
import sys
import threading
import weakref

import pytest
import torch
from own_modules import WIDTH, Block, Mlp, assert_matches, convert, layer_nodes, pair, reasons, runs_fused
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.utils.flop_counter import FlopCounterMode

import transformer_engine_torch as te
from transformer_engine_torch._fuse import budget, dynamo, dynamo_guards

pytestmark = pytest.mark.portable


@pytest.fixture
def captures(monkeypatch):
    made, trace_frame = [], dynamo.trace_frame
    monkeypatch.setattr(dynamo, "trace_frame", lambda *arguments: made.append(1) or trace_frame(*arguments))
    return made


def fresh(cls):
    """A class that has no captures yet."""
    return type(cls.__name__, (cls,), {})


def test_like_blocks_and_new_sizes_share_one_capture(device, captures):
    cls = fresh(Block)
    model = convert(nn.Sequential(*[cls() for _ in range(12)]).to(device))
    for batch, tokens in (2, 6), (3, 17), (4, 4), (WIDTH, WIDTH), (2, 300):
        model(torch.randn(batch, tokens, WIDTH, device=device, requires_grad=True) * 1).sum().backward()
    assert len(captures) == 1
    assert all(reason.startswith("fused: ") for reason in reasons(model))


class Adapted(Block):
    """Only its MLP is trained."""

    def __init__(self):
        super().__init__()
        self.requires_grad_(False).mlp.requires_grad_(True)


class Returning(Adapted):
    def forward(self, x):
        return super().forward(x), self.attention(self.first(x)), x


class Asking(Adapted):
    def forward(self, x):
        return super().forward(x) * (2 if self.first(x).requires_grad else 3)


class Writing(Adapted):
    def forward(self, x):
        return super().forward(x.mul_(2))


def call_with(model, x, needs_gradient):
    leaf = x.clone().requires_grad_(needs_gradient)
    model.zero_grad()
    outputs = model(given := leaf * 1)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    sum(y.square().sum() for y in outputs).backward()
    flags = [(y.requires_grad, y is given) for y in outputs]
    return outputs, flags, given, leaf.grad, [each.grad for each in model.parameters()]


@pytest.mark.parametrize("cls", [Adapted, Returning, Asking, Writing])
def test_an_adapted_block_takes_inputs_with_and_without_gradients(device, captures, cls):
    model, original = pair(fresh(cls), device)
    for tokens, needs_gradient in (6, False), (6, True), (9, False), (7, True):
        x = torch.randn(2, tokens, WIDTH, device=device)
        results = [call_with(each, x, needs_gradient) for each in (model, original)]
        torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)
        assert all(reason.startswith("fused: ") for reason in reasons(model))
    assert len(captures) == (3 if cls in (Asking, Writing) else 1)


def test_the_graph_of_an_adapted_block_still_checks_the_rest_of_its_input(device):
    model, original = pair(fresh(Adapted), device)
    x = torch.randn(2, 6, WIDTH, device=device)
    for other in x, x[:1], x[0, None, :1], x.mT.contiguous().mT:
        torch.testing.assert_close(model(other), original(other), rtol=1e-3, atol=1e-3)
    with pytest.raises((TypeError, RuntimeError)):
        model(x.double())


@pytest.mark.heavy
def test_capturing_imports_no_compiler_and_leaves_the_collector_on():
    script = """
import gc, sys, torch, transformer_engine_torch as te
model = te.convert(torch.nn.Sequential(torch.nn.RMSNorm(32), torch.nn.Linear(32, 32)), min_features=1)
model(torch.randn(2, 32))
assert "fused: linear with norm" in str(te.report(model)) and gc.isenabled()
assert not {"torch._inductor.codecache", "networkx"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_report_waits_for_a_call_and_folds_like_blocks():
    model = convert(nn.Sequential(*[Mlp() for _ in range(5)]), None)
    assert set(reasons(model)) == {"fusions are not known until the first call"}
    model[3].up_proj.register_forward_hook(lambda *arguments: None)
    model(torch.randn(2, WIDTH))
    lines = [" ".join(line.split()) for line in str(te.report(model)).splitlines()]
    assert len(te.report(model)) == 15
    assert lines[1] == "[0-2,4].gate_proj Float8TokenScaling fused: gated_mlp"
    assert lines[4] == "3.gate_proj Float8TokenScaling unfused: up_proj is hooked"


def test_any_number_of_models_fuse_and_leave_the_users_compiler_its_limit():
    before = torch._dynamo.config.get_config_copy()
    for index in range(30):
        model = convert(Mlp()).train(index % 2 == 0)
        model.act_fn = nn.GELU() if index % 3 else nn.ReLU()
        model.up_proj.weight.requires_grad_(index % 5 == 0)
        assert runs_fused(model)
    assert torch._dynamo.config.get_config_copy() == before
    counter = CompileCounter()
    torch.compile(Mlp(), backend=counter)(torch.randn(2, WIDTH))
    assert counter.frame_count == 1


def test_captures_survive_a_reset_and_the_users_settings():
    model = convert(fresh(Mlp)())
    assert runs_fused(model)
    torch.compiler.reset()
    with torch._dynamo.config.patch(error_on_recompile=True, recompile_limit=0):
        assert runs_fused(model)
        assert_matches(model, te.revert(copy.deepcopy(model)))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_holds_no_record_and_fuses_again(duplicate):
    model = convert(Mlp())
    assert runs_fused(model)
    assert b"_fuse." not in pickle.dumps(model)
    assert "not known" in reasons(twin := duplicate(model))[0]
    assert runs_fused(twin)


def test_a_capture_keeps_no_model_or_input_alive():
    model, x = convert(fresh(Block)()), torch.randn(2, 6, WIDTH)
    model(x)
    references = [weakref.ref(each) for each in (model, model.mlp, model.mlp[0].weight, x)]
    del model, x
    gc.collect()
    assert [each() for each in references] == [None] * 4


def test_a_dispatch_mode_sees_the_fused_block(device, captures):
    model, original = pair(fresh(Mlp), device)
    counts = []
    for each in original, model, model:
        with FlopCounterMode(display=False) as counter:
            each(torch.randn(2, 6, WIDTH, device=device)).sum().backward()
        counts.append(counter.get_total_flops())
    assert counts[0] <= counts[1] == counts[2] <= 1.3 * counts[0]


class Seeing(torch.utils._python_dispatch.TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.gemms = getattr(self, "gemms", 0) + (op in te.PRODUCT_OPS)
        return op(*args, **(kwargs or {}))


def test_a_dispatch_mode_needs_no_capture_of_its_own(device, captures):
    model, x = convert(fresh(Mlp)().to(device)), torch.randn(2, 6, WIDTH, device=device)
    with Seeing() as mode:
        model(x), model(x)
    model(x)
    assert (mode.gemms, len(captures)) == (2, 1)


class Counting(Mlp):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) * self.calls


@pytest.mark.heavy
def test_a_block_that_differs_at_every_call_stops_being_captured(captures):
    model, original = pair(Counting)
    for _ in range(30):
        assert_matches(model, original)
    assert len(captures) <= 25
    assert "calls differ" in reasons(model)[0]


class Scaled(Mlp):
    def forward(self, x):
        return x + super().forward(x) * self.factor


def test_a_model_whose_blocks_all_differ_stops_being_captured(captures, monkeypatch):
    monkeypatch.setattr(budget, "_CALLS", 20)
    for first in 1, 7:
        original = nn.Sequential(*[Scaled() for _ in range(6)])
        for index, block in enumerate(original):
            block.factor = (first + index) / 32
        model = convert(copy.deepcopy(original))
        captures.clear()
        assert_matches(model, original)
        assert_matches(model, original)
        assert 1 < len(captures) < 4  # A block has about ten calls.
        assert reasons(model)[0] == "fused: gated_mlp with residual"
        assert "have traced 20 operations" in reasons(model)[-1]
    torch.compiler.reset()
    assert_matches(model, original)
    assert reasons(model)[0] == "fused: gated_mlp with residual"


class Scanning(Mlp):
    def scan(self, x):
        state, states = x[:, 0], []
        for token in x.unbind(1):
            states.append(state := (0.5 * state + token).tanh())
        return torch.stack(states, 1)

    def forward(self, x):
        return super().forward(self.scan(x))


def test_a_loop_over_tokens_is_not_unrolled(captures):
    model, original = pair(Scanning)
    counts = []
    for tokens in 300, 400, 500:
        x = torch.randn(2, tokens, WIDTH)
        torch.testing.assert_close(model(x), original(x), rtol=1e-3, atol=1e-3)
        counts.append(len(captures))
    assert counts[0] == counts[-1] <= 3
    assert reasons(model)[0].startswith("fused: gated_mlp")


class Printing(Block):
    def forward(self, x):
        x = x + self.attention(self.first(x))
        print(f"{x.mean().item():.0f}", end="")
        return x + self.mlp(self.second(x))


def test_a_graph_break_is_silent_and_keeps_both_halves_fused(device, caplog, capsys, recwarn):
    model, original = pair(Printing, device)
    with caplog.at_level(logging.WARNING):
        assert layer_nodes(model, device) == 2
    assert capsys.readouterr().out.lstrip("-") == "0"
    assert (caplog.records, recwarn.list) == ([], [])
    assert all(reason.startswith("fused: ") and " with " in reason for reason in reasons(model))
    assert_matches(model, original, device)


def test_a_bad_input_raises_and_spoils_nothing():
    model = convert(fresh(Mlp)())
    with pytest.raises(ValueError, match="last axes"):
        model(torch.randn(2, 6, 5))
    assert runs_fused(model)


def test_threads_capture_and_run_at_once(device):
    (model, original), x = pair(fresh(Block), device), torch.randn(2, 6, WIDTH, device=device)
    results = []
    threads = [threading.Thread(target=lambda: results.extend(model(x) for _ in range(20))) for _ in range(3)]
    for action in threading.Thread.start, threading.Thread.join:
        list(map(action, threads))
    torch.testing.assert_close(results, [original(x)] * 60, rtol=1e-3, atol=1e-3)


@pytest.mark.heavy
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_the_users_compiler_gets_the_fusions(device, backend):
    torch.compiler.reset()
    model = convert(nn.Sequential(Block(), Block()).to(device))
    original = te.revert(copy.deepcopy(model))
    for block in model:
        block.compile(backend=backend, fullgraph=True)
    assert_matches(model, original, device)
    halves = [
        "fused: linear with norm",
        "fused: linear with residual",
        *["fused: mlp with norm, residual"] * 2,
    ]
    assert reasons(model) == halves * 2


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("breaks", [False, True])
def test_a_captured_parameter_can_be_swapped(breaks, is_frozen):
    """`Module.to` and parametrizations do that to tensor subclasses, and refuse one with a weak reference."""

    class Printing(Mlp):
        def forward(self, x):
            y = super().forward(x)
            return y * y.sum().item() if breaks else y

    model = convert(Printing(), None)
    model = te.quantize_frozen(model.requires_grad_(False)) if is_frozen else model
    model(torch.randn(2, 6, WIDTH, requires_grad=True)).sum().backward()
    assert runs_fused(model)
    assert not any(map(weakref.getweakrefs, model.parameters()))


def test_a_parameter_that_changes_in_place_is_followed(device):
    block, original = pair(Block, device)
    for change in (
        lambda model: model.requires_grad_(False),
        lambda model: model.requires_grad_(True),
        lambda model: next(model.parameters()).requires_grad_(False),
    ):
        change(block), change(original)
        assert_matches(block, original, device)
    x = torch.randn(2, 6, WIDTH, device=device)
    with torch.autocast(device, torch.bfloat16):
        block(x).sum().backward()
        block.bfloat16().zero_grad()
        block(x).sum().backward()
    assert {each.grad.dtype for each in block.parameters() if each.requires_grad} == {torch.bfloat16}


SHARED = nn.Tanh()


def test_a_global_that_was_also_a_child_is_followed(monkeypatch):
    class Sharing(Mlp):
        def __init__(self):
            super().__init__()
            self.shared = SHARED

        def forward(self, x):
            return SHARED(super().forward(self.shared(x)))

    original = Sharing()
    model = convert(Sharing())
    model.load_state_dict(original.state_dict())
    assert_matches(model, original)
    monkeypatch.setitem(globals(), "SHARED", nn.Sigmoid())
    assert_matches(model, original)
    assert runs_fused(model)


def test_guards_that_others_imply_are_left_out(monkeypatch):
    kept, needed = [], dynamo_guards._needed
    monkeypatch.setattr(dynamo_guards, "_needed", lambda *given: kept.extend(needed(*given)) or kept)
    model, x = convert(fresh(Block)()), torch.randn(2, 6, WIDTH)
    model(x)
    names = [guard.name for guard in kept]
    assert sum(name.endswith("['_te_is_unfused']") for name in names) == 1
    assert not any(name.endswith("_with_kwargs") for name in names)
    model.mlp[2].register_forward_pre_hook(lambda *_: 1 / 0, with_kwargs=True)
    with pytest.raises(ZeroDivisionError):
        model(x)
