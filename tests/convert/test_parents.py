"""Users' own modules, rewritten. With FP8 switched off, each must match its original to rounding error."""

import copy
import functools
import inspect
import linecache
import traceback

import pytest
import torch
from own_modules import (
    WIDTH,
    Block,
    HiddenUsedTwice,
    Mlp,
    Siblings,
    Swapped,
    assert_matches,
    convert,
    pair,
    reasons,
    runs_fused,
)
from torch import nn
from torch.nn import functional

import transformer_engine_torch as te

pytestmark = pytest.mark.portable

SEEN = []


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
    model = convert(AskingItsType())
    assert not runs_fused(model)
    assert reasons(model)[0].endswith("exact class used by the forward of AskingItsType")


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


def test_a_file_that_changed_since_its_import_is_not_believed(tmp_path):
    path, source, namespace = tmp_path / "edited.py", inspect.getsource(Branching), {"Mlp": Mlp}
    path.write_text(source.replace("-y", "+y"))
    exec(compile(source, str(path), "exec"), namespace)
    assert linecache.getlines(str(path))
    mlp, original = pair(lambda: namespace["Branching"]().eval())
    assert_matches(mlp, original)


def test_a_parent_keeps_its_name_signature_and_lines():
    model = convert(Siblings())
    assert type(model).__name__ == "Siblings"
    assert inspect.signature(model.forward) == inspect.signature(Siblings().forward)
    with pytest.raises(ValueError, match="last axes") as raised:
        model(torch.randn(3, 5))
    assert any("self.q(x)" in each.line for each in traceback.extract_tb(raised.tb))


def test_narrow_siblings_are_judged_by_their_total_width():
    model = Siblings()
    model.k, model.v = nn.Linear(WIDTH, 8), nn.Linear(WIDTH, 8)
    converted = [te.convert(copy.deepcopy(model), min_features=WIDTH, fuse=fuse) for fuse in (True, False)]
    assert [[each.converted for each in te.report(one)] for one in converted] == [
        [True] * 3,
        [True, False, False],
    ]


def test_a_long_chain_is_fused():
    kinds = lambda: (nn.LayerNorm(4), nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4))  # noqa: E731
    model = convert(nn.Sequential(*[each for _ in range(40) for each in kinds()]))
    assert model(torch.randn(3, 4)).isfinite().all()
    assert reasons(model)[-3] == "fused: mlp with norm"
