"""Users' own modules, rewritten. With FP8 switched off, each must match its original to rounding error."""

import copy
import functools
import gc
import inspect
import linecache
import traceback
import weakref

import pytest
import torch
from common import RECIPES
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import transformer_engine_torch as te

WIDTH = 32
EXACT = te.FormatRecipe(None, None, None)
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


class Looping(Mlp):
    def __init__(self):
        nn.Module.__init__(self)
        self.layers = nn.ModuleList([nn.Linear(WIDTH, WIDTH), nn.ReLU(inplace=True), nn.Linear(WIDTH, WIDTH)])

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


class Joined(nn.Module):
    def __init__(self):
        super().__init__()
        self.both, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        gate, up = self.both(x).chunk(2, dim=-1)
        return self.down(functional.silu(gate) * up)


class JoinedUpFirst(Joined):
    def forward(self, x):
        up, gate = torch.split(self.both(x), WIDTH, -1)
        return self.down(functional.silu(gate) * up)


class Overlapping(Joined):
    def forward(self, x):
        both = self.both(x)
        return self.down(functional.silu(both[..., :WIDTH]) * both[..., 8 : WIDTH + 8])


class CutAndWhole(Joined):
    def forward(self, x):
        both = self.both(x)
        first, second = both[..., :WIDTH], both[..., WIDTH:]
        both[..., 0] = 1
        return self.down(functional.silu(first) * second) + both[..., 1:2]


class CutAlongTokens(Joined):
    def forward(self, x):
        first, second = self.both(x).chunk(2, 1)
        return self.down((first * second)[..., :WIDTH])


class HiddenUsedTwice(Mlp):
    def forward(self, x):
        gate = self.gate_proj(x)
        hidden = self.act_fn(gate) * self.up_proj(x)
        return self.down_proj(hidden) + hidden + gate


class UnusedInPlace(Mlp):
    def forward(self, x):
        gate = self.gate_proj(x)
        _ = functional.relu(gate, inplace=True)
        return self.down_proj(gate)


class SetInOneBranch(Mlp):
    def forward(self, x):
        if not self.training:
            gate = self.gate_proj(x)
        y = torch.sin(self.up_proj(x))
        if not self.training:
            y = y * gate
        return y


class Captured(Mlp):
    def forward(self, x):
        gate = self.gate_proj(x)
        parts = [gate * each for each in (1, 2)]
        return self.down_proj((lambda: self.act_fn(gate))() * self.up_proj(x)) + sum(parts)


class WithoutGradient(Mlp):
    def forward(self, x):
        up = self.up_proj(x)
        with torch.no_grad():
            gate = self.act_fn(self.gate_proj(x))
        return self.down_proj(gate * up)


class Inheriting(Mlp):
    def forward(self, x):
        return self.down_proj(self.act_fn(self.up_proj(super().forward(x))))


class LookingAtLocals(Mlp):
    def forward(self, x):
        gate, up = self.gate_proj(x), self.up_proj(x)
        return self.down_proj(self.act_fn(locals()["gate"]) * up)


def doubling(forward):
    @functools.wraps(forward)
    def wrapper(self, x):
        return 2 * forward(self, x.flip(-1))

    return wrapper


class Decorated(Mlp):
    forward = doubling(Mlp.forward)


class Dispatching(Mlp):
    @functools.singledispatchmethod
    def forward(self, x):
        return self.up_proj(x) * self.gate_proj(x)

    @forward.register
    def _(self, x: torch.Tensor):
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


class Siblings(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x):
        q, k, v = self.q(x), self.k(x), self.v(x)
        return q.view(-1) + (k * v).view(-1)


class Interrupted(Siblings):
    def forward(self, x):
        q = self.q(x)
        x.data.mul_(3)
        return q.detach() + self.k(x) * self.v(x)


class ChangingWeights(Siblings):
    def forward(self, x):
        q = self.q(x)
        self.q.bias.data.add_(1)
        return q + self.k(x) * self.v(x)


def gated(self, x, factor=1):
    return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x)) * factor


class PartialMethod(Mlp):
    forward = functools.partialmethod(gated, factor=3)


class DispatchingFunction(Mlp):
    forward = functools.singledispatch(gated)
    forward.register(Mlp, functools.partial(gated, factor=2))


class Property(Mlp):
    @property
    def forward(self):
        return functools.partial(gated, self, factor=2 + self.training)


class Descriptor:
    def __get__(self, instance, owner):
        return gated if instance is None else lambda x: -gated(instance, x)


class Described(Mlp):
    forward = Descriptor()


class BoundInInit(Mlp):
    def __init__(self):
        super().__init__()
        self.forward = self.other

    def other(self, x):
        return -Mlp.forward(self, x)


class OwnCall(Mlp):
    def __call__(self, x):
        return super().__call__(x.flip(-1)) + 1


class OwnCallImpl(Mlp):
    def _call_impl(self, x):
        return self.forward(x.flip(-1)) + 1


class OwnLookup(Mlp):
    def __getattribute__(self, name):
        return (
            functools.partial(gated, self, factor=2) if name == "forward" else super().__getattribute__(name)
        )


class Recursive(Mlp):
    def forward(self, x, depth=2):
        y = self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))
        return self.forward(y, depth - 1) + type(self).forward(self, x, 0) if depth else y


class CallingForward(Mlp):
    def forward(self, x):
        return self.down_proj.forward(self.act_fn(self.gate_proj.forward(x)) * self.up_proj.__call__(x))


class SuperOfType(Mlp):
    def forward(self, x):
        return self.down_proj(self.act_fn(self.up_proj(super(type(self), self).forward(x))))


class SuperOfClass(Mlp):
    def forward(self, x):
        return self.down_proj(self.act_fn(self.up_proj(super(self.__class__, self).forward(x))))


class AskingItsType(Mlp):
    def forward(self, x):
        y = self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))
        return y if type(self) is AskingItsType else -y


class AskingTypes(Mlp):
    def __init__(self):
        super().__init__()
        self.inner = Mlp()

    def forward(self, x):
        x = x * {Mlp: 2}.get(type(self.inner), 3)
        return self.inner(x) + (self.up_proj(x) if self.up_proj.__class__ == nn.Linear else 0)


def nested(cls):
    """Inside a parent that is rewritten too."""
    return nn.Sequential(nn.LayerNorm(WIDTH), cls(), nn.Linear(WIDTH, WIDTH))


WAYS_OF_CALLING = [
    *(PartialMethod, DispatchingFunction, Property, Described, BoundInInit, OwnCall, OwnCallImpl, OwnLookup),
    *(Recursive, CallingForward, SuperOfType, SuperOfClass, AskingItsType, AskingTypes),
]
WAYS_OF_CALLING += [functools.partial(nested, each) for each in (Dispatching, *WAYS_OF_CALLING)]


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out, self.dropout = (
            nn.Linear(WIDTH, 3 * WIDTH),
            nn.Linear(WIDTH, WIDTH),
            nn.Dropout(0.0),
        )

    def forward(self, x):
        batch, tokens, width = x.size()
        q, k, v = self.qkv(x).split(WIDTH, dim=2)
        q = q.view(batch, tokens, 4, width // 4).transpose(1, 2)
        k = k.view(batch, tokens, 4, width // 4).transpose(1, 2)
        v = v.view(batch, tokens, 4, width // 4).transpose(1, 2)
        y = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.dropout(self.out(y.transpose(1, 2).contiguous().view(batch, tokens, width)))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.LayerNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.attention = Attention()
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 48), nn.GELU(), nn.Linear(48, WIDTH))

    def forward(self, x):
        x = x + self.attention(self.first(x))
        return x + self.mlp(self.second(x))


class Parallel(Block):
    def forward(self, x):
        normed = self.first(x)
        return x + self.attention(normed) + self.mlp(normed)


class AddingInPlace(Block):
    def forward(self, x):
        x = x.clone()
        x += self.attention(self.first(x.clone()))
        return x


class Broadcasting(Block):
    def forward(self, x):
        return x[0, 0] + self.mlp(self.second(x)) + 1


class NormChanged(Block):
    def forward(self, x):
        normed = self.second(x)
        alias = normed
        alias.data.mul_(2)
        return self.mlp(normed)


def convert(model, recipe=EXACT, **options):
    return te.convert(model, recipe, min_features=1, **options)


def results(model, x, call=None):
    x = x.detach().requires_grad_()
    model.zero_grad()
    y = (model if call is None else call)(x * 1)
    y.square().sum().backward()
    return [y, x.grad] + [each.grad for each in model.parameters() if each.requires_grad]


def assert_matches(model, original, device="cpu"):
    x = torch.randn(2, 6, WIDTH, device=device)
    torch.testing.assert_close(results(model, x), results(original, x), rtol=1e-3, atol=1e-3)


def pair(make, device="cpu", recipe=EXACT):
    original = make().to(device)
    for each in original.parameters():
        each.data += 0.1 * torch.randn_like(each)
    return convert(copy.deepcopy(original), recipe), original


def reasons(model):
    notes = [each.reason.split("; ") for each in te.report(model)]
    return ["; ".join(note for note in each if "recipe has no formats" not in note) for each in notes]


def layer_nodes(model, device="cpu"):
    """How many of our products' nodes the autograd graph holds: fused ones, and those of lone layers."""
    y = model(torch.randn(2, 6, WIDTH, device=device, requires_grad=True) * 1)
    seen, pending = set(), [y.grad_fn]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending += [each for each, _ in node.next_functions]
    names = [type(each).__name__ for each in seen]
    return names.count("_SublayerBackward"), names.count("_LinearBackward")


def runs_fused(mlp, device="cpu"):
    """What the autograd graph shows, which `report` must agree with."""
    fused = layer_nodes(mlp, device) == (1, 0)
    assert all(each.startswith(("fused: gated_mlp", "fused: mlp")) for each in reasons(mlp)) == fused
    return fused


def swish(x):
    return x * torch.sigmoid(x)


def without_source(cls):
    namespace = {"torch": torch, "functional": functional, "Mlp": Mlp}
    exec(inspect.getsource(cls), namespace)
    return namespace[cls.__name__]()


@pytest.mark.parametrize(
    "make",
    [
        *(
            Mlp,
            Swapped,
            Stepwise,
            InPlace,
            ExactGelu,
            Residual,
            Branching,
            Casting,
            Logging,
            UnusedCall,
        ),
        *(Looping, Joined, Decorated),
        *(functools.partial(Mlp, act) for act in (nn.GELU("tanh"), nn.ReLU(), functional.silu, swish)),
        functools.partial(Mlp, bias=True),
        *(functools.partial(without_source, cls) for cls in (Swapped, Stepwise, InPlace, Residual)),
    ],
)
def test_mlps_fuse(device, make):
    SEEN.clear()
    mlp, original = pair(make, device)
    te.report(mlp)
    assert not SEEN
    assert runs_fused(mlp, device)
    assert_matches(mlp, original, device)
    x = torch.randn(5, WIDTH, device=device)
    assert torch.equal(mlp(x=x), mlp(x))
    assert not runs_fused(convert(mlp, fuse=False), device)


@pytest.mark.parametrize(
    "make",
    [
        *(ChangedTwice, ChangedThroughAnAlias, Remembering, HiddenUsedTwice, UnusedInPlace, SetInOneBranch),
        *(Captured, WithoutGradient, Inheriting, LookingAtLocals, Dispatching),
        *(Scaled, JoinedUpFirst, Overlapping, CutAndWhole, CutAlongTokens),
        *WAYS_OF_CALLING,
        *(Siblings, Interrupted, ChangingWeights, Parallel, AddingInPlace, Broadcasting, NormChanged),
        *(functools.partial(Mlp, act) for act in (nn.Tanh(), nn.ReLU6(), nn.LeakyReLU(1e-6), nn.Softmax(-1))),
        functools.partial(without_source, Branching),
    ],
)
@pytest.mark.parametrize("training", [False, True])
def test_other_code_keeps_its_meaning(device, make, training):
    model, original = pair(lambda: make().train(training), device)
    x = torch.randn(2, 6, WIDTH, device=device)
    torch.testing.assert_close(model(x.clone()), original(x.clone()), rtol=1e-3, atol=1e-3)
    if make not in (ChangedThroughAnAlias, Interrupted, NormChanged):  # These change what backward reads.
        assert_matches(model, original, device)


def test_a_parent_whose_exact_class_matters_says_so():
    assert reasons(convert(AskingItsType()))[0].endswith("exact class used by the forward of AskingItsType")


@pytest.mark.parametrize(
    "change",
    [
        "x.data.mul_(3)",
        "x.data *= 3",
        "x.data = x.data * 3",
        "x.data[0] = 1",
        "x *= 3",
        "x += x",
        "_ = x.numpy().fill(2)",
        "torch.mul(x, 3, out=x)",
        "torch.add(x, x, out=x)",
        "functional.relu(x, inplace=True)",
        "self.relu(x)",
        "self.triple(x)",
        "[each.mul_(3) for each in (x.data,)]",
        "assert x.data.mul_(3) is not None",
    ],
)
@pytest.mark.parametrize("source", ["x", "self.norm(x)"])
def test_a_change_in_place_between_two_layers_is_seen(tmp_path, change, source):
    path, namespace = tmp_path / "changing.py", dict(globals())
    path.write_text(
        "class Changing(Siblings):\n"
        "    def triple(self, x): x.data.mul_(3)\n"
        f"    def forward(self, x):\n        x = {source}\n        q = self.q(x)\n        {change}\n"
        "        return q + self.k(x) * self.v(x)\n"
    )
    exec(compile(path.read_text(), str(path), "exec"), namespace)
    original, x = namespace["Changing"](), torch.randn(5, WIDTH)
    original.relu, original.norm = nn.ReLU(inplace=True), nn.LayerNorm(WIDTH)
    model = convert(copy.deepcopy(original))
    assert type(model) is not type(original)
    with torch.no_grad():
        torch.testing.assert_close(model(x.clone()), original(x.clone()), rtol=1e-3, atol=1e-3)


def test_a_block_of_ones_own_is_three_nodes(device):
    block, original = pair(Block, device)
    assert reasons(block) == [
        "fused: linear with norm",
        "fused: linear with residual",
        *["fused: mlp with norm, residual"] * 2,
    ]
    assert layer_nodes(block, device) == (3, 0)
    assert_matches(block, original, device)


def test_dropout_draws_what_it_drew(device):
    block, original = pair(Block, device)
    x, outputs = torch.randn(2, 6, WIDTH, device=device), []
    for each in block, original:
        each.attention.dropout.p = 0.5
        torch.manual_seed(1)
        outputs.append(results(each, x))
    torch.testing.assert_close(*outputs, rtol=1e-3, atol=1e-3)
    assert (reasons(block)[1], reasons(block.eval())[1]) == ("", "fused: linear with residual")


@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
def test_every_recipe_fuses(device, recipe):
    block, original = pair(Block, device, recipe)
    assert layer_nodes(block, device) == (3, 0)
    x = torch.randn(2, 40, WIDTH, device=device)
    for _ in range(3):
        pairs = list(zip(results(block, x), results(original, x), strict=True))
    assert all(0 < (actual - expected).norm() < 0.25 * expected.norm() for actual, expected in pairs)


def test_each_fused_product_records_in_the_history_of_its_first_layer():
    mlp = convert(Mlp(), te.DelayedScaling())
    results(mlp, torch.randn(5, WIDTH))
    assert (mlp.gate_proj._amax_history.any(), mlp.up_proj._amax_history) == (True, None)
    assert mlp.down_proj._amax_history.any()


class ReadsInputs(Mlp):
    def forward(self, batch):
        return self.down_proj(batch.inputs[0])


class ReadsTerms(Mlp):
    def forward(self, batch):
        return self.down_proj(batch.terms[7])


@pytest.mark.parametrize("cls", [ReadsInputs, ReadsTerms])
def test_a_layer_with_nothing_to_fuse_with_has_no_note(cls):
    model = convert(cls())
    assert [layer.converted for layer in te.report(model)] == [True] * 3
    assert reasons(model) == [""] * 3
    assert type(model) is cls


@pytest.mark.parametrize("child", ["gate_proj", "up_proj", "down_proj", "act_fn"])
@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_a_hook_unfuses_until_it_is_removed(child, kind):
    mlp, calls = convert(Mlp()), []
    with getattr(getattr(mlp, child), f"register_{kind}_hook")(lambda *arguments: calls.append(1)):
        results(mlp, torch.randn(5, WIDTH))
        assert calls == [1]
        assert not runs_fused(mlp)
        assert all(each.startswith(f"unfused: {child} is hooked") for each in reasons(mlp))
    assert runs_fused(mlp)


@pytest.mark.parametrize("name", [name for name, _ in Block().named_modules()])
def test_a_hook_anywhere_sees_tensors_and_has_its_effect(name):
    block, original = pair(Block)
    for each in block, original:
        each.get_submodule(name).register_forward_pre_hook(lambda module, args: args[0].roll(1, -1))
        each.get_submodule(name).register_forward_hook(lambda module, args, output: output.sin())
    assert_matches(block, original)
    untouched = reasons(block)[:2] if name.startswith(("second", "mlp")) else reasons(block)[2:]
    assert all(each.startswith("fused") for each in untouched)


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
        (lambda mlp: setattr(mlp, "act_fn", nn.Tanh()), "act_fn is not a known norm or activation"),
        (lambda mlp: setattr(mlp.up_proj, "forward", torch.sin), "up_proj is hooked"),
        (lambda mlp: setattr(mlp.up_proj, "recipe", te.Float8RowScaling()), "different recipes"),
        (lambda mlp: setattr(mlp.up_proj, "fuse_wgrad_accumulation", True), "fuse_wgrad_accumulation"),
        (
            lambda mlp: nn.utils.parametrizations.weight_norm(mlp.up_proj),
            "up_proj is subclassed or parametrized",
        ),
        (lambda mlp: te.revert(mlp.up_proj), "up_proj is not converted"),
        (lambda mlp: te.convert(mlp, fuse=False), "fuse=True"),
    ],
)
def test_a_later_change_unfuses(change, reason):
    mlp = convert(Mlp())
    change(mlp)
    assert not runs_fused(mlp)
    assert reasons(mlp)[0].startswith("unfused: ")
    assert reason in reasons(mlp)[0]


@pytest.mark.parametrize(
    ("owner", "name", "patch"),
    [
        (Mlp, "forward", Swapped.forward),
        (nn.SiLU, "forward", lambda self, x: x.tanh()),
        (functional, "silu", lambda x, inplace: x.tanh()),
        (Mlp.forward, "__code__", HiddenUsedTwice.forward.__code__),
    ],
)
def test_a_patch_is_followed(monkeypatch, owner, name, patch):
    mlp, original = pair(Mlp)
    assert runs_fused(mlp)
    with monkeypatch.context() as patches:
        patches.setattr(owner, name, patch)
        assert not runs_fused(mlp)
        assert_matches(mlp, original)
    assert runs_fused(mlp)


def test_a_patch_of_our_own_layer_is_followed(monkeypatch):
    mlp, x = convert(Mlp()), torch.randn(5, WIDTH)
    monkeypatch.setattr(te.Linear, "forward", lambda self, x: x)
    assert torch.equal(mlp(x), functional.silu(x) * x)
    assert "is patched" in reasons(mlp)[0]


def test_a_file_that_changed_since_its_import_is_not_believed(tmp_path):
    path, source, namespace = tmp_path / "edited.py", inspect.getsource(Branching), {"Mlp": Mlp}
    path.write_text(source.replace("-y", "+y"))
    exec(compile(source, str(path), "exec"), namespace)
    assert linecache.getlines(str(path))
    mlp, original = pair(lambda: namespace["Branching"]().eval())
    assert_matches(mlp, original)
    assert not runs_fused(mlp)


def test_a_parent_keeps_its_name_signature_and_lines():
    model = convert(Siblings())
    assert type(model).__name__ == "Siblings"
    assert inspect.signature(model.forward) == inspect.signature(Siblings().forward)
    with pytest.raises(ValueError, match="last axes") as raised:
        model(torch.randn(3, 5))
    assert any("q.view(-1)" in each.line for each in traceback.extract_tb(raised.tb))


def test_siblings_save_their_input_once(device):
    model, saved = convert(Siblings().to(device), te.Float8CurrentScaling()), []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        model(torch.randn(64, WIDTH, device=device))
    assert sum(each.nbytes for each in saved if each.dtype == torch.uint8) < 1.5 * 64 * WIDTH
    assert reasons(model) == ["fused: multi_linear"] * 3


def test_narrow_siblings_are_judged_by_their_total_width():
    model = Siblings()
    model.k, model.v = nn.Linear(WIDTH, 8), nn.Linear(WIDTH, 8)
    converted = [te.convert(copy.deepcopy(model), min_features=WIDTH, fuse=fuse) for fuse in (True, False)]
    assert [[each.converted for each in te.report(one)] for one in converted] == [
        [True] * 3,
        [True, False, False],
    ]


@pytest.mark.parametrize("frozen", ["attention.qkv", "first", "mlp.0", ""])
def test_frozen_parts(device, frozen):
    block, original = pair(Block, device)
    for each in block, original:
        each.get_submodule(frozen).requires_grad_(False)
    assert_matches(block, original, device)


def test_no_tensor_waits_for_the_garbage_collector():
    block, x = convert(Block()), torch.randn(2, 6, WIDTH, requires_grad=True) * 1
    gc.disable()
    try:
        block(x)
        x = weakref.ref(x)
        assert x() is None
    finally:
        gc.enable()


def test_a_long_chain_needs_no_deep_recursion():
    kinds = lambda: (nn.LayerNorm(4), nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4))  # noqa: E731
    model = convert(nn.Sequential(*[each for _ in range(300) for each in kinds()]))
    assert model(torch.randn(3, 4)).isfinite().all()


class PartlyCheckpointed(Siblings):
    def forward(self, x, reentrant):
        return self.q(x) + checkpoint(self.k, x, use_reentrant=reentrant) * self.v(x)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_around_and_inside_a_parent(device, reentrant):
    x, block = torch.randn(2, 11, WIDTH, device=device), convert(Block().to(device), None)
    checkpointed = results(block, x, lambda x: checkpoint(block, x, use_reentrant=reentrant))
    torch.testing.assert_close(checkpointed, results(block, x))
    outputs = [
        results(each, x, functools.partial(each, reentrant=reentrant))
        for each in pair(PartlyCheckpointed, device)
    ]
    torch.testing.assert_close(*outputs, rtol=1e-3, atol=1e-3)


@pytest.mark.heavy
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("hooked", [False, True])
def test_a_compiled_block_fuses_and_honours_hooks(device, hooked, dynamic):
    torch.compiler.reset()
    block, x = convert(Block().to(device), None), torch.randn(2, 11, WIDTH, device=device)
    if hooked:
        block.mlp[1].register_forward_hook(lambda module, arguments, output: -output)
    compiled = torch.compile(block, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    torch.testing.assert_close(results(block, x, compiled), results(block, x), rtol=1e-3, atol=1e-3)


@pytest.mark.heavy
@pytest.mark.parametrize("broken", ["first", "attention.qkv", "attention", "mlp.1"])
def test_a_graph_break_inside_a_block(broken):
    torch.compiler.reset()
    block, x = convert(Block(), None), torch.randn(2, 11, WIDTH)
    block.get_submodule(broken).register_forward_hook(torch.compiler.disable(lambda module, args, y: -y))
    compiled = torch.compile(block, backend="aot_eager")
    torch.testing.assert_close(results(block, x, compiled), results(block, x), rtol=1e-3, atol=1e-3)
