"""`diagnose` against the contract in plain torch, and what it leaves behind."""

import copy
import math
import pickle
import random
import sys

import pytest
import reference
import torch
from common import RECIPES, assert_same_bits, relative_error, uneven
from diagnoses import CURRENT, by_name, expected, figures, near
from torch import nn
from torch.utils import checkpoint as checkpointing
from torch.utils.checkpoint import checkpoint

import transformer_engine_torch as te


def spiked(shape, device):
    """A few elements dwarf the rest, so that some of those underflow."""
    x = uneven(shape, device)
    x[::37, ::41] *= 3e4
    return x


def lone_step(layer, x, dy, *others):
    return lambda: (layer(x, *others) * dy).sum()


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_dense_layer(device, recipe):
    layer = te.Linear(200, 72, device=device, recipe=RECIPES[recipe])
    layer.bias.data += 1e6  # It is no part of a product.
    x, dy = spiked((150, 200), device).requires_grad_(), spiked((150, 72), device)
    (row,) = te.diagnose(layer, lone_step(layer, x.view(3, 50, 200), dy.view(3, 50, 72)))
    assert isinstance(row, te.LayerDiagnosis)
    assert (row.name, row.note) == ("", "")
    assert figures(row) == near(expected([(x, layer.weight, dy)], reference.PAIRS[recipe]), device)
    assert row.underflow > 0


@pytest.mark.parametrize("operand", range(3), ids=["x", "weight", "dy"])
def test_underflow_counts_only_elements_that_were_not_zero(device, operand):
    layer = te.Linear(8, 8, device=device)
    x, dy = torch.ones(8, 8, device=device, requires_grad=True), torch.ones(8, 8, device=device)
    nn.init.ones_(layer.weight)
    (x, layer.weight, dy)[operand].data[:, :5] = torch.tensor([0, 0, 0, 0, -1e-20])
    assert te.diagnose(layer, lone_step(layer, x, dy))[0].underflow == 0.25


@pytest.mark.parametrize("exact", [(0,), (1,), (2,), (0, 1, 2)], ids=str)
def test_products_in_high_precision(device, exact):
    pairs = [None if index in exact else pair for index, pair in enumerate(reference.PAIRS["block"])]
    recipe = te.FormatRecipe(*[pair and [te.Format(*each) for each in pair] for pair in pairs])
    layer = te.Linear(200, 72, device=device, recipe=recipe)
    x, dy = spiked((50, 200), device).requires_grad_(), spiked((50, 72), device)
    (row,) = te.diagnose(layer, lone_step(layer, x, dy))
    assert figures(row) == near(expected([(x, layer.weight, dy)], pairs), device)


@pytest.mark.parametrize("growth", [30, 1e-5], ids=["clipped", "flushed"])
def test_delayed_scaling_is_measured_with_its_history(device, growth):
    layer = te.Linear(64, 48, device=device, recipe=te.DelayedScaling(margin=1))
    x, dy = uneven((40, 64), device).requires_grad_(), uneven((40, 48), device)
    lone_step(layer, x, dy)().backward()
    amaxes = [2 * each.detach().abs().max().cpu() for each in (x, dy)]
    (row,) = te.diagnose(layer, lone_step(layer, x * growth, dy * growth))
    assert figures(row) == near(expected([(x * growth, layer.weight, dy * growth)], CURRENT, amaxes), device)
    assert row.output_error > 0.2


@pytest.mark.parametrize("how", ["autocast", "bfloat16"])
def test_sixteen_bits(device, how):
    dtype = torch.float32 if how == "autocast" else torch.bfloat16
    layer = te.Linear(64, 48, device=device, dtype=dtype)
    x, dy = (
        uneven((40, 64), device, torch.bfloat16).requires_grad_(),
        uneven((40, 48), device, torch.bfloat16),
    )
    step = torch.autocast(device, torch.bfloat16, how == "autocast")(lone_step(layer, x, dy))
    assert figures(te.diagnose(layer, step)[0]) == pytest.approx(expected([(x, layer.weight, dy)]), rel=0.02)


def test_tiny_gradients_keep_their_error(device):
    layer, x, dy = te.Linear(64, 48, device=device), uneven((40, 64), device), uneven((40, 48), device)
    rows = [te.diagnose(layer, lone_step(layer, x, dy * scale))[0] for scale in (1, 2.0**-90)]
    assert rows[1].weight_gradient_error == pytest.approx(rows[0].weight_gradient_error, rel=1e-3)


@pytest.mark.parametrize("recipe", ["current", "block"])
def test_a_grouped_layer(device, recipe):
    layer = te.GroupedLinear(3, 40, 24, device=device, recipe=RECIPES[recipe])
    x, dy = spiked((200, 40), device), spiked((200, 24), device)
    x[180:], x[150:180] = math.nan, x[150:180] * 1e-9
    calls = [(x[:150], layer.weight[0], dy[:150]), (x[150:180], layer.weight[2], dy[150:180])]
    sizes = torch.tensor([150, 0, 30], device=device)
    (row,) = te.diagnose(layer, lone_step(layer, x.requires_grad_(), dy, sizes))
    assert figures(row) == near(expected(calls, reference.PAIRS[recipe]), device)


class Batched(te.GroupedLinear):
    def forward(self, x):
        return te.einsum("etk,enk->etn", x, self.weight, recipe=self.recipe)


def test_a_layer_of_batched_products(device):
    layer = Batched(3, 40, 24, device=device, recipe=RECIPES["current"])
    x, dy = spiked((150, 40), device).view(3, 50, 40), spiked((150, 24), device).view(3, 50, 24)
    (row,) = te.diagnose(layer, lone_step(layer, x.requires_grad_(), dy))
    assert figures(row) == near(expected(list(zip(x, layer.weight, dy, strict=True)), CURRENT), device)


def test_a_layer_that_is_called_twice(device):
    layer = te.Linear(64, 48, device=device)
    xs = [make((40, 64), device).requires_grad_() for make in (uneven, spiked)]
    dys = [make((40, 48), device) for make in (spiked, uneven)]
    first, second = (lone_step(layer, *each) for each in zip(xs, dys, strict=True))
    wanted = expected([(x, layer.weight, dy) for x, dy in zip(xs, dys, strict=True)])
    for step in (lambda: first() + second(), lambda: first() + checkpoint(second, use_reentrant=False)):
        (row,) = te.diagnose(layer, step)
        assert figures(row) == near(wanted, device)


def test_the_input_and_the_output_may_be_overwritten(device):
    layer, x, dy = te.Linear(64, 48, device=device), uneven((40, 64), device), uneven((40, 48), device)

    def step():
        own = x.clone().requires_grad_() * 1
        y = layer(own)
        own.zero_()
        return y.mul_(dy).sum()

    assert figures(te.diagnose(layer, step)[0]) == near(expected([(x, layer.weight, dy)]), device)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.drop = nn.LayerNorm(32), nn.Dropout(0.2)
        self.gate_proj, self.up_proj, self.down_proj = nn.Linear(32, 48), nn.Linear(32, 48), nn.Linear(48, 32)

    def forward(self, x):
        normed = self.norm(x)
        return self.drop(
            x + self.down_proj(nn.functional.silu(self.gate_proj(normed)) * self.up_proj(normed))
        )


def blocks(device, recipe=None):
    model = te.convert(nn.Sequential(Block(), Block()).to(device), recipe, min_features=1)
    return model, uneven((50, 32), device).requires_grad_()


def hooked_figures(model, step):
    """By name, from the operands that hooks see in a real step."""
    calls = {}

    def keep(layer, inputs, y):
        y.register_hook(lambda dy: calls.setdefault(layer, []).append((inputs[0], layer.weight, dy)) and None)

    layers = {name: each for name, each in model.named_modules() if isinstance(each, te.Linear)}
    for layer in layers.values():
        layer.register_forward_hook(keep)
    step().backward()
    return {name: expected(calls[layer]) for name, layer in layers.items()}


def test_layers_in_fused_blocks_are_measured_and_sorted(device):
    model, x = blocks(device)
    rows = te.diagnose(model, lambda: model(x).square().mean())
    wanted = hooked_figures(model, lambda: model(x).square().mean())
    assert by_name(rows) == {name: near(each, device) for name, each in wanted.items()}
    worst = [max(figures(row)[:3]) for row in rows]
    assert worst == sorted(worst, reverse=True)


def test_merged_layers_are_measured_with_the_history_that_they_share(device):
    model, x = blocks(device, te.DelayedScaling())
    model(x).square().mean().backward()
    model[0].norm.weight.data *= 30
    found = by_name(te.diagnose(model, lambda: model(x).square().mean()))
    assert min(found["0.gate_proj"][0], found["0.up_proj"][0]) > 0.5


def keeping_products():
    policy = checkpointing.CheckpointPolicy.MUST_SAVE
    products = (torch.ops.aten.mm.default, torch.ops.aten.sum.default)
    return checkpointing.create_selective_checkpoint_contexts(
        lambda context, op, *_, **__: policy if op in products else policy.PREFER_RECOMPUTE
    )


CHECKPOINTS = {
    "reentrant": {"use_reentrant": True},
    "plain": {"use_reentrant": False},
    "selective": {"use_reentrant": False, "context_fn": keeping_products},
}


@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_checkpointing_changes_no_figure(device, kind):
    model, x = blocks(device)
    rows = te.diagnose(model, lambda: checkpoint(model, x, **CHECKPOINTS[kind]).square().mean())
    assert rows == te.diagnose(model, lambda: model(x).square().mean())


def test_reentrant_checkpointing_of_other_layers():
    model, x = blocks("cpu")
    rows = te.diagnose(model, lambda: checkpoint(torch.sin, model(x), use_reentrant=True).sum())
    assert rows == te.diagnose(model, lambda: model(x).sin().sum())


@pytest.mark.heavy
def test_a_compiled_model_runs_eagerly_and_is_not_compiled_again(device):
    model, x = blocks(device)
    graphs = []
    compiled = torch.compile(model, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    compiled(x)
    assert te.diagnose(model, lambda: compiled(x).sum()) == te.diagnose(model, lambda: model(x).sum())
    compiled(x)
    assert len(graphs) == 1


def test_products_that_are_not_computed_or_are_zero(device):
    names = ("first", "frozen", "zero", "unused", "dropped", "empty")
    model = nn.ModuleDict({name: te.Linear(16, 16, device=device) for name in names})
    model.frozen.requires_grad_(False)
    nn.init.zeros_(model.zero.weight)
    x = uneven((8, 16), device)

    def step():
        hidden = model.frozen(model.first(x))
        model.dropped(hidden)
        return (model.zero(hidden) + hidden).square().sum() + model.empty(hidden[:0]).sum()

    rows = te.diagnose(model, step)
    signs = {row.name: [each and math.copysign(1, each) for each in figures(row)[:3]] for row in rows}
    assert signs == {
        "first": [1, None, 1],
        "frozen": [1, 1, None],
        "zero": [0, 0, 1],
        "dropped": [1, None, None],
        "empty": [0, 0, 0],
        "unused": [None] * 3,
    }
    assert [(row.name, row.note) for row in rows[-2:]] == [
        ("empty", "got no tokens"),
        ("unused", "was not called"),
    ]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_modes_without_gradients(mode):
    model, x = blocks("cpu")
    whole = te.diagnose(model, lambda: model(x).sum())
    with mode():
        assert te.diagnose(model, lambda: model(x).sum()) == whole
    forward_only = by_name(te.diagnose(model, mode()(lambda: model(x).sum())))
    assert {name: each[:3] for name, each in forward_only.items()} == {
        row.name: (row.output_error, None, None) for row in whole
    }


def test_an_overflow_comes_first(device):
    model = nn.ModuleList([te.Linear(16, 16, device=device) for _ in range(3)])
    xs = uneven((3, 8, 16), device)
    xs[1, 0, 0] = math.inf
    rows = te.diagnose(model, lambda: sum(layer(x).sum() for layer, x in zip(model, xs, strict=True)))
    assert rows[0].name == "1"
    assert math.isnan(rows[0].output_error)
    assert str(rows).splitlines()[1].split() == ["1", "nan", "-", "nan", "0.00%"]


class Fusing(te.Linear):
    def forward(self, x):
        return super().forward(x) + te.multi_linear(x, [self.weight], recipe=self.recipe)[0]


class Bypassing(te.Linear):
    def forward(self, x):
        return x @ self.weight.T


@pytest.mark.parametrize(("cls", "note"), [(Fusing, "could not be observed"), (Bypassing, "no FP8 GEMM")])
def test_a_layer_that_cannot_be_observed_says_so(cls, note):
    model = nn.Sequential(te.Linear(16, 16), cls(16, 16))
    with pytest.warns(UserWarning, match=r"could not measure every GEMM of \['1'\]"):
        rows = te.diagnose(model, lambda: model(torch.randn(4, 16)).sum())
    assert {row.name: note in row.note for row in rows} == {"0": False, "1": True}
    assert note in str(rows)


def test_measuring_nothing_warns():
    plain, converted, x = nn.Linear(4, 4), te.Linear(4, 4), torch.randn(2, 4)
    with pytest.warns(UserWarning, match="no converted layer"):
        assert te.diagnose(plain, lambda: plain(x).sum()) == []
    with pytest.warns(UserWarning, match="must call the model"):
        te.diagnose(converted, lambda: plain(x).sum())


def test_bad_arguments():
    layer, x = te.Linear(4, 4), torch.randn(2, 4)
    for model, step, error, message in [
        (None, lambda: x, TypeError, "model is a NoneType"),
        (layer, x, TypeError, "step is a Tensor"),
        (layer, lambda: layer(x).sum().item(), TypeError, "returned a float"),
        (layer, lambda: layer(x), ValueError, "must return a scalar"),
        (layer, lambda: layer(x).sum().detach(), ValueError, "detached"),
        (nn.Sequential(layer, nn.LazyLinear(4)), lambda: x, ValueError, "1.weight is lazy"),
    ]:
        with pytest.raises(error, match=message):
            te.diagnose(model, step)


class Stateful(nn.Module):
    """Its forward changes a parameter, and buffers in each way."""

    def __init__(self):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(10, 32, max_norm=1.0), nn.BatchNorm1d(32)
        self.block, self.last = Block(), nn.Linear(32, 32)
        self.register_buffer("table", torch.ones(1).expand(3))
        self.register_buffer("resized", torch.ones(2))
        self.register_buffer("cache", None)
        self.length = 3

    def forward(self, ids):
        self.length += 1
        self.table, self.cache = self.table.new_ones(self.length), ids
        self.resized.resize_(self.length).fill_(2)
        self.register_buffer(f"seen{self.length}", ids)
        return self.last(self.block(self.norm(self.embedding(ids))))


def state_of(model, device):
    numpy = pytest.importorskip("numpy")
    tensors = [*model.parameters(), *model.buffers(), *(each.grad for each in model.parameters())]
    tensors += [getattr(each, "_amax_history", None) for each in model.modules()]
    return (
        [each is None or (id(each), each.tolist()) for each in tensors],
        [{name: id(value) for name, value in vars(each).items()} for each in model.modules()],
        (random.getstate(), numpy.random.get_state()[1].tolist(), numpy.random.get_state()[2]),
        torch.get_rng_state().tolist(),
        device == "cuda" and torch.cuda.get_rng_state().tolist(),
        te.report(model),
    )


@pytest.mark.parametrize("ending", ["returns", "is reentrant", "raises", "raises in backward", "trains"])
@pytest.mark.parametrize("is_warm", [False, True])
def test_nothing_changes(device, is_warm, ending):
    model = te.convert(Stateful().to(device), te.DelayedScaling(), min_features=1)
    outside, ids = torch.ones(32, device=device, requires_grad=True), torch.arange(10, device=device)
    if is_warm:
        model(ids[:5]).square().sum().backward()
    twin, before = copy.deepcopy(model), state_of(model, device)

    def step():
        y = model(ids) * outside * random.random() * sys.modules["numpy"].random.rand()
        if ending == "is reentrant":
            y = checkpoint(model.last, y, use_reentrant=True)
        if ending == "raises in backward":
            y.register_hook(lambda dy: 1 / 0)
        if ending == "trains":
            model(ids).sum().backward()
            model.eval()
        return y.square().sum() + 1 / (ending != "raises")

    if ending.startswith("raises"):
        with pytest.raises(ZeroDivisionError):
            te.diagnose(model, step)
    else:
        te.diagnose(model, step)
    assert state_of(model, device) == before
    assert outside.grad is None
    results = []
    for each in (model, twin):
        torch.manual_seed(1)
        results.append(each(ids))
    assert_same_bits(*results)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_no_trainer_hears_of_a_gradient(device, is_reentrant):
    model, x = blocks(device)
    heard, layer = [], model[0].down_proj
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(heard.append)
    layer.fuse_wgrad_accumulation, layer.weight.grad_added_to_main_grad = True, False
    layer.weight.main_grad = torch.zeros_like(layer.weight)
    rows = te.diagnose(model, lambda: checkpoint(model, x, use_reentrant=is_reentrant).square().sum())
    assert all(row.weight_gradient_error > 0 for row in rows)
    assert (heard, x.grad, layer.weight.grad_added_to_main_grad) == ([], None, False)
    assert not layer.weight.main_grad.any()
    model(x).sum().backward()
    assert len(heard) == len(list(model.parameters()))


def test_a_pending_backward_still_runs(device):
    model, x = blocks(device, te.DelayedScaling())
    twin = copy.deepcopy(model.eval())
    pending = model(x).square().sum()
    te.diagnose(model, lambda: model(3 * x).sum())
    gradients = [torch.autograd.grad(loss, x)[0] for loss in (pending, twin(x).square().sum())]
    assert relative_error(gradients[0], gradients[1].double()) == 0


@pytest.fixture
def rows():
    model = nn.Sequential(te.Linear(8, 8))
    table = te.diagnose(model, lambda: model(torch.randn(4, 8)).sum())
    table[:] = [
        te.LayerDiagnosis("", math.nan, 0.5, 0.0, 0.125),
        te.LayerDiagnosis("blocks.0.up", 0.03714, None, 0.06, 0.0),
        te.LayerDiagnosis("spare", None, None, None, 0.0, "was not called"),
    ]
    return table


def test_the_table(rows):
    assert str(rows).splitlines() == [
        "layer        output  input gradient  weight gradient  underflow",
        "(root)          nan          50.00%            0.00%     12.50%",
        "blocks.0.up   3.71%               -            6.00%      0.00%",
        "spare             -               -                -          -  was not called",
    ]
    assert str(rows[:2]).splitlines() == str(rows).splitlines()[:3]
    stored = pickle.dumps(rows)
    assert str(pickle.loads(stored)) == str(rows)
    assert b"_convert" not in stored


def test_the_plot(rows, tmp_path):
    figure_module = pytest.importorskip("matplotlib.figure")
    figure = rows.plot()
    assert isinstance(figure, figure_module.Figure)
    errors, lost = figure.axes
    widths = [[bar.get_width() for bar in bars] for bars in (*errors.containers, *lost.containers)]
    assert widths == [[0, pytest.approx(3.714), 0], [50, 0, 0], [0, 6, 0], [12.5, 0, 0]]
    names = [each.get_text() for each in errors.get_yticklabels()]
    assert names == ["(root)", "blocks.0.up", "spare (was not called)"]
    assert [each.get_text() for each in errors.texts] == [" nan"]
    for each in (figure, rows[:0].plot()):
        each.savefig(tmp_path / "plot.png")


def test_only_the_plot_needs_matplotlib(rows, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert "blocks.0.up" in str(rows)
    with pytest.raises(ImportError, match="pip install matplotlib"):
        rows.plot()
