"""`multi_linear`, `mlp`, `gated_mlp` and `linear` with norms, biases and residuals, against float64.

Without FP8 they agree to rounding error. With it, the last bit of a norm or an activation now and then moves
an element to the next code, so they agree to about 1%, where a wrong scale costs at least FP8's own 4%.

A GPU's FP8 sums are short, so they may also move the last bit of an MLP's largest 16-bit value. A float32
scale then moves too, and every element rounds anew. "tensor pow2" runs the same kernels without that effect.
"""

import itertools
import random

import pytest
import reference
import torch
from common import (
    EXACT,
    FLOATS,
    RECIPES,
    STATELESS,
    assert_same_bits,
    captured,
    layouts,
    leaf,
    no_host_sync,
    paths_taken,
    relative_error,
    saved_tensors,
    step,
    uneven,
)
from format_recipes import PAIRS, recipe_of
from sublayers import run_mlp, run_projections

import transformer_engine_torch as te

NORMS = [None, "rms", "layer", "offset", "bare"]


class Case:
    """A sublayer of one to four `rows`, which is an MLP if it has an activation."""

    def __init__(
        self, device, dtype, leading, width, rows, norm=None, biased=(), residual=None, activation=None
    ):
        def parameter(*shape):
            return (uneven(shape, device, dtype) * shape[-1] ** -0.5 * 3).requires_grad_()

        self.activation, self.x = activation, leaf((*leading, width), device, dtype)
        self.weights = [parameter(each, width) for each in rows]
        self.biases = [parameter(each) if i in biased else None for i, each in enumerate(rows)]
        self.down = parameter(width, rows[0]) if activation else None
        self.down_bias = parameter(width) if activation and biased else None
        gain, shift = leaf((width,), device, dtype), leaf((width,), device, dtype)
        self.norm = {
            None: None,
            "rms": te.NormSpec(gain, eps=0.1),
            "layer": te.NormSpec(gain, shift, 1e-5, "layer"),
            "offset": te.NormSpec(gain, weight_offset=1.0),
            "bare": te.NormSpec(None, kind="layer"),
        }[norm]
        features = width if activation else sum(rows)
        self.residual = {None: None, "x": self.x, "other": leaf((*leading, features), device, dtype)}[
            residual
        ]
        self.dy = uneven((*leading, features), device, dtype)

    def leaves(self):
        affine = [self.norm.weight, self.norm.bias] if self.norm else []
        given = self.x, *affine, *self.weights, *self.biases, self.down, self.down_bias, self.residual
        return list({id(each): each for each in given if each is not None and each.requires_grad}.values())

    def fused(self, recipe):
        options = {"recipe": recipe, "norm": self.norm}
        if not self.activation and len(self.weights) > 1:
            return torch.cat(te.multi_linear(self.x, self.weights, self.biases, **options), -1)
        options["residual"] = self.residual
        if not self.activation:
            return te.linear(self.x, self.weights[0], self.biases[0], **options)
        options.update(activation=self.activation, up_bias=self.biases[-1], down_bias=self.down_bias)
        if len(self.weights) == 1:
            return te.mlp(self.x, self.weights[0], self.down, **options)
        return te.gated_mlp(self.x, *self.weights, self.down, gate_bias=self.biases[0], **options)

    def plain(self, pairs):
        def stored(t):
            return t.to(self.x.dtype).double()

        x = stored(reference.norm(self.x.double().flatten(0, -2), self.norm))
        weights = [
            torch.cat(self.weights[first : first + 3]).double() for first in (0, 3) if self.weights[first:]
        ]
        y = torch.cat([reference.Product.apply(x, each, pairs) for each in weights], 1)
        zipped = zip(self.biases, self.weights, strict=True)
        y = y + torch.cat(
            [weight.new_zeros(len(weight)) if bias is None else bias for bias, weight in zipped]
        )
        if self.activation:
            gate, up = stored(y).chunk(2, 1) if len(self.weights) == 2 else (stored(y), 1)
            hidden = stored(reference.ACTIVATIONS[self.activation](gate) * up)
            y = reference.Product.apply(hidden, self.down.double(), pairs)
            y = y if self.down_bias is None else y + self.down_bias
        y = y.view(self.dy.shape)
        return y if self.residual is None else y + self.residual

    def step(self, recipe):
        return step(lambda: self.fused(recipe), self.leaves(), self.dy)

    def check(self, name):
        expected = step(lambda: self.plain(PAIRS[name]), self.leaves(), self.dy.double())
        exact = {torch.float32: 2e-5, torch.bfloat16: 1e-2, torch.float16: 2e-3}[self.x.dtype]
        may_rescale = (
            name in ("current", "token") and self.activation and self.x.is_cuda and self.x.itemsize == 2
        )
        allowed = exact if name == "exact" else 0.08 if may_rescale else 0.025
        for index, (result, wanted) in enumerate(zip(self.step(recipe_of(name)), expected, strict=True)):
            assert (result.shape, result.dtype) == (wanted.shape, self.x.dtype)
            assert relative_error(result, wanted.double()) < allowed, index


# Leading axes, the width, and the rows of the weights: whole tiles, whole chunks, neither, and no tokens.
PROJECTIONS = [
    ((2, 150), 256, (256, 128, 128)),
    ((131,), 136, (72, 200)),
    ((3, 2, 9), 50, (77, 5, 30, 41)),
    ((0,), 16, (8, 8)),
]
MLPS = [((2, 150), 256, 384), ((131,), 136, 200), ((3, 2, 9), 50, 77), ((0,), 16, 24)]


@pytest.mark.parametrize("recipe", PAIRS)
@pytest.mark.parametrize("norm", NORMS)
def test_projections(device, recipe, norm):
    for (index, shape), dtype in itertools.product(enumerate(PROJECTIONS), FLOATS[:2]):
        Case(device, dtype, *shape, norm, biased=[(), (0, 1), (1, 3), (0,)][index]).check(recipe)


@pytest.mark.parametrize("recipe", PAIRS)
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("norm", NORMS[:3])
def test_mlps(device, recipe, gated, norm):
    for (index, (leading, width, inner)), dtype in itertools.product(enumerate(MLPS), FLOATS[:2]):
        residual, biased = ["x", "other", None, "x"][index], [(), (0, 1), (0,), (0,)][index]
        Case(device, dtype, leading, width, (inner,) * (1 + gated), norm, biased, residual, "silu").check(
            recipe
        )


@pytest.mark.parametrize("activation", reference.ACTIVATIONS)
@pytest.mark.parametrize("recipe", ["exact", "current", "tensor pow2", "block"])
@pytest.mark.parametrize("gated", [False, True])
def test_activations(device, activation, recipe, gated):
    for dtype in torch.float32, torch.bfloat16:
        Case(device, dtype, (140,), 64, (256,) * (1 + gated), activation=activation).check(recipe)


@pytest.mark.parametrize("recipe", ["exact", "current", "block"])
@pytest.mark.parametrize("norm", NORMS[:3])
def test_a_linear_layer_with_a_residual_on_every_engine(engine_device, recipe, norm):
    for dtype, (tokens, width) in itertools.product(FLOATS, [(300, 256), (33, 50), (3, 256)]):
        Case(engine_device, dtype, (tokens,), width, (width,), norm, (0,), "x").check(recipe)
        Case(engine_device, dtype, (tokens,), width, (144,), norm, (), "other").check(recipe)


@pytest.mark.parametrize("seed", range(12))
def test_random_sublayers(device, seed):
    rng = random.Random(seed)
    for _ in range(4):
        activation = rng.choice([None, None, "gelu", "silu"])
        sizes = [rng.choice([rng.randint(24, 200), 8 * rng.randint(3, 40)]) for _ in range(5)]
        rows = sizes[2:3] * rng.randint(1, 2) if activation else sizes[2 : rng.randint(4, 5)]
        residual = rng.choice([None, "x", "other"]) if activation else None
        biased = rng.sample(range(3), rng.randint(0, 3))
        case = Case(
            device,
            rng.choice(FLOATS[:2]),
            sizes[:1],
            sizes[1],
            rows,
            rng.choice(NORMS),
            biased,
            residual,
            activation,
        )
        case.check(rng.choice(list(PAIRS)))


@pytest.mark.parametrize(("tokens", "width"), [(40, 8448), (9, 1100), (5000, 64), (300, 2560)])
@pytest.mark.parametrize("norm", ["rms", "layer"])
def test_norms_of_any_size(device, tokens, width, norm):
    case = Case(device, torch.float32, (tokens,), width, (16,), norm, (), "x", "silu")
    case.check("exact")
    for recipe in "exact", "tensor pow2":
        Case(device, torch.bfloat16, (tokens,), width, (width // 16,), norm, ()).check(recipe)


def step_on_an_empty_history(case):
    """That scales as current scaling does, but measures every element and saves the activation."""
    histories = torch.zeros(2, 3, 6, device=case.x.device)
    layers = [*zip(case.weights, case.biases, strict=True), (case.down, case.down_bias)]
    given = te.DelayedScaling(), case.x, layers, case.activation
    return step(lambda: run_mlp(*given, histories=tuple(histories)), case.leaves(), case.dy)


@pytest.mark.parametrize("activation", reference.ACTIVATIONS)
@pytest.mark.parametrize("gated", [False, True])
def test_bounds_skip_nothing_that_sets_a_scale(device, activation, gated):
    """Very negative gates make the bounds loose. A GPU's blocks share what they find above 128 tiles."""
    sizes = [(100, 104), (131, 256), (2100, 1152)][: 3 if device == "cuda" else 2]
    for (tokens, inner), dtype, shift in itertools.product(sizes, FLOATS, [None, -6]):
        biased = () if shift is None else (0, 1)
        case = Case(device, dtype, (tokens,), 48, (inner,) * (1 + gated), None, biased, None, activation)
        if biased:
            case.biases[0].data[::2] += shift
        case.dy /= 64
        for result, wanted in zip(case.step(RECIPES["current"]), step_on_an_empty_history(case), strict=True):
            assert relative_error(result, wanted.double()) < 2e-3, (tokens, dtype, shift)


@pytest.mark.heavy
def test_an_output_gradient_that_is_quantized_a_side_at_a_time(device):
    case = Case(device, torch.bfloat16, (16400,), 2048, (16,), biased=(0,), activation="gelu")
    for result, wanted in zip(case.step(RECIPES["current"]), step_on_an_empty_history(case), strict=True):
        assert relative_error(result, wanted.double()) < 2e-3


@pytest.mark.parametrize("recipe", STATELESS)
def test_keeping_the_input_saves_no_copy_and_changes_nothing(device, recipe):
    case = Case(device, torch.bfloat16, (150,), 136, (144,), None, (0,), "other")
    expected = case.step(RECIPES[recipe])
    layers = list(zip(case.weights, case.biases, strict=True))
    case.fused = lambda recipe: run_projections(recipe, case.x, layers, None, case.residual, saves_x=True)[0]
    assert_same_bits(case.step(RECIPES[recipe]), expected)
    assert saved_bytes(case, RECIPES[recipe]) <= 64


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("recipe", [RECIPES["current"], RECIPES["token"]], ids=["current", "token"])
def test_bounds_lose_no_overflow(device, bad, recipe):
    case = Case(device, torch.bfloat16, (2100,), 32, (1024, 1024), biased=(0, 1), activation="silu")
    case.dy[-1, -1] = bad
    assert case.step(recipe)[1].isnan().all()
    for bias in case.biases:
        bias.data[-1] = bad
        assert case.fused(recipe).isnan().all()
        bias.data[-1] = 0


def usual_cases(device, dtype=torch.bfloat16):
    yield Case(device, dtype, (150,), 136, (200, 72, 72), "layer", (0, 2))
    yield Case(device, dtype, (150,), 136, (256, 256), "rms", (0, 1), "x", "silu")
    yield Case(device, dtype, (150,), 136, (144,), None, (0,), "other", "gelu")


@pytest.mark.parametrize("recipe", ["current", "block", "mixed", "untuned"])
def test_freezing_changes_no_other_gradient(device, recipe):
    """Alone, a weight's rows may run on another engine. A constant output's gradient is in no scale."""
    for case in usual_cases(device):
        leaves, dy, rows = case.leaves(), case.dy, [len(weight) for weight in case.weights]
        for trained in [[i] for i in range(len(leaves))] + [[0, 3, 5], [4, 5]]:
            for index, each in enumerate(leaves):
                each.requires_grad_(index in trained)
            case.dy = dy.clone()
            results = case.step(recipe_of(recipe))[1:]
            if not case.activation and len(rows) > 1:
                outputs = te.multi_linear(case.x, case.weights, case.biases, norm=case.norm)
                for y, part in zip(outputs, case.dy.split(rows, -1), strict=True):
                    part.mul_(y.requires_grad)
            for each in leaves:
                each.requires_grad_()
            expected = case.step(recipe_of(recipe))[1:]
            for result, index in zip(results, trained, strict=True):
                assert relative_error(result, expected[index].double()) < 4e-3


def test_layouts_change_nothing(device):
    for case in usual_cases(device):
        expected = case.step(EXACT)
        for x, dy, weight in zip(
            *map(layouts, (case.x.detach(), case.dy, case.weights[0].detach())), strict=True
        ):
            case.residual = x if case.residual is case.x else case.residual
            case.x, case.dy, case.weights[0] = x.requires_grad_(), dy, weight.requires_grad_()
            for result, wanted in zip(case.step(EXACT), expected, strict=True):
                assert relative_error(result, wanted.double()) < 4e-3


@pytest.mark.parametrize("recipe", ["exact", "current", "block"])
def test_a_float32_stream_under_autocast(device, recipe):
    for case in usual_cases(device, torch.float32):
        with torch.autocast(device, torch.bfloat16):
            y = case.fused(recipe_of(recipe))
        assert y.dtype == (torch.bfloat16 if case.residual is None else torch.float32)
        expected = step(lambda: case.plain(PAIRS["exact"]), case.leaves(), case.dy.double())  # noqa: B023
        for result, wanted in zip(
            step(lambda y=y: y, case.leaves(), case.dy.to(y.dtype)), expected, strict=True
        ):
            assert relative_error(result, wanted.double()) < (0.01 if recipe == "exact" else 0.15)


def test_operands_of_several_types_under_autocast(device):
    case = Case(device, torch.bfloat16, (40,), 64, (32, 16, 16), "rms", (0, 1))
    expected = case.step(EXACT)
    case.weights[1], case.biases[0] = (
        each.detach().float().requires_grad_() for each in (case.weights[1], case.biases[0])
    )
    with torch.autocast(device, torch.bfloat16):
        y = case.fused(EXACT)
    for result, wanted, operand in zip(
        step(lambda: y, case.leaves(), case.dy)[1:], expected[1:], case.leaves(), strict=True
    ):
        assert result.dtype == operand.dtype
        assert relative_error(result, wanted.double()) < 4e-3


def test_the_layer_of_an_unused_output_gets_no_gradient(device):
    case = next(usual_cases(device))
    case.dy[:, :200] = case.dy[:, 272:] = 0
    k = te.multi_linear(case.x, case.weights, case.biases, norm=case.norm)[1]
    results = torch.autograd.grad(k, case.leaves(), case.dy[:, 200:272], allow_unused=True)
    unused = [*case.weights[::2], *case.biases[::2]]
    for each, result, expected in zip(case.leaves(), results, case.step(None)[1:], strict=True):
        assert (result is None) == any(each is other for other in unused)
        assert result is None or relative_error(result, expected.double()) < 4e-3


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.heavy)])
def test_changing_an_output_in_place_changes_no_other(device, compiled):
    case = next(usual_cases(device))
    project = (
        torch.compile(te.multi_linear, fullgraph=True, backend="aot_eager") if compiled else te.multi_linear
    )

    def changed(in_place):
        q, k, v = project(case.x, case.weights)
        return torch.cat([q.sin(), k.relu_() if in_place else k.relu(), v], -1)

    leaves = [case.x, *case.weights]
    assert_same_bits(
        step(lambda: changed(True), leaves, case.dy), step(lambda: changed(False), leaves, case.dy)
    )


def saved_bytes(case, recipe=None):
    given = [case.x, *case.weights, case.down, case.norm and case.norm.weight]
    with saved_tensors() as saved:
        case.fused(recipe)
    return sum(t.nbytes for t in saved if not any(t is each for each in given))


def test_neither_the_norm_nor_the_activation_is_saved_in_high_precision(device):
    assert saved_bytes(Case(device, torch.bfloat16, (512,), 256, (64, 64), "rms")) <= 512 * 8 + 64
    case = Case(device, torch.bfloat16, (512,), 256, (1024,), "rms", activation="gelu")
    assert saved_bytes(case) <= 512 * (8 + 1024 * 2 + 34) + 64
    assert saved_bytes(case, te.Float8BlockScaling()) <= 512 * (8 + 1024 * 3 + 96)
    case.down.requires_grad_(False)
    assert saved_bytes(case) <= 512 * (8 + 1024 * 2) + 64


@pytest.mark.parametrize("recipe", STATELESS)
def test_an_overflow_reaches_the_output(device, recipe):
    for case in usual_cases(device):
        case.x.data[3, 5] = torch.inf
        assert not case.fused(RECIPES[recipe])[3].isfinite().any()


@pytest.mark.cuda
@pytest.mark.parametrize("recipe", ["exact", "current", "token", "row", "block"])
def test_aligned_sublayers_take_no_slow_path(recipe):
    for rows, activation in ((256, 128, 128), None), ((512, 512), "silu"), ((512,), "gelu"):
        case = Case(
            "cuda", torch.bfloat16, (2, 160), 256, rows, "layer", (0,), activation and "x", activation
        )
        with paths_taken() as taken, no_host_sync():
            case.step(recipe_of(recipe))
        assert taken <= ({"gemm_dequantized"} if recipe == "exact" else {"gemm_cublaslt", "gemm_sm90"})


def chained_cases():
    return [
        Case("cuda", torch.bfloat16, (3000,), 1024, (1024, 256, 256), "layer", (0, 1)),
        Case("cuda", torch.bfloat16, (200,), 1024, (256, 256), "rms", (), "x", "silu"),
    ]


def change_inputs(cases):
    """What the last run left in memory is then wrong."""
    for case in cases:
        case.x.data.copy_(case.x.data.flip(0) * 3)


@pytest.mark.cuda
@pytest.mark.parametrize("recipe", STATELESS)
def test_steps_repeat_behind_a_busy_gpu(recipe):
    """When a whole step is queued, each chained kernel starts as early as it can."""
    cases = chained_cases()
    for case in cases:
        case.step(RECIPES[recipe])
    change_inputs(cases)
    torch.cuda._sleep(40_000_000)
    queued = [case.step(RECIPES[recipe]) for case in cases]
    assert_same_bits(queued, [case.step(RECIPES[recipe]) for case in cases])


@pytest.mark.cuda
@pytest.mark.parametrize("recipe", STATELESS)
def test_steps_repeat_in_a_cuda_graph(recipe):
    cases = chained_cases()
    graph, replayed = captured(lambda: [case.step(RECIPES[recipe]) for case in cases])
    change_inputs(cases)
    graph.replay()
    assert_same_bits(replayed, [case.step(RECIPES[recipe]) for case in cases])


X, W, GAIN, FORMAT = torch.ones(4, 6), torch.ones(8, 6), torch.ones(6), te.Format()


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: te.NormSpec(None, weight_offset=1.0), ValueError, "weight_offset is 1.0"),
        (lambda: te.NormSpec(GAIN, kind="batch"), ValueError, "kind is 'batch'"),
        (lambda: te.NormSpec(GAIN, eps=-1), ValueError, "eps is -1"),
        (lambda: te.NormSpec(GAIN, eps=None), TypeError, "eps is None"),
        (lambda: te.NormSpec([1.0]), TypeError, "weight is a list"),
        (lambda: te.linear(X, W, norm=GAIN), TypeError, "norm is a Tensor"),
        (lambda: te.linear(X, W, norm=te.NormSpec(GAIN[:5])), ValueError, r"norm.weight has shape \[5\]"),
        (lambda: te.linear(X, W, norm=te.NormSpec(GAIN, GAIN.double())), TypeError, "norm.bias"),
        (lambda: te.linear(X, W, residual=X), ValueError, r"residual has shape \[4, 6\].*\[4, 8\]"),
        (lambda: te.linear(X, W, residual=1.0), TypeError, "residual is a float"),
        (lambda: te.multi_linear(X, W), TypeError, "weights is a Tensor"),
        (lambda: te.multi_linear(X, []), ValueError, "weights is empty"),
        (lambda: te.multi_linear(X, [W, None]), TypeError, r"weights\[1\] is a NoneType"),
        (lambda: te.multi_linear(X, [W, W, W, W.T]), ValueError, r"weights\[3\] \[6, 8\]"),
        (lambda: te.multi_linear(X, [W, W], [None]), ValueError, "biases has 1 entries"),
        (lambda: te.multi_linear(X, [W, W], [None, GAIN]), ValueError, r"biases\[1\] has shape \[6\]"),
        (lambda: te.multi_linear(X, [W, W.half()]), TypeError, r"weights\[1\] is torch.float16"),
        (lambda: te.multi_linear(X, [W], recipe=te.DelayedScaling()), ValueError, "DelayedScaling"),
        (lambda: te.mlp(X, W, W), ValueError, r"down_weight has shape \[8, 6\]"),
        (lambda: te.mlp(X, W, None), TypeError, "down_weight is a NoneType"),
        (lambda: te.mlp(X, W, W.T, up_bias=GAIN), ValueError, "up_bias"),
        (lambda: te.mlp(X, W, W.T, down_bias=W[:, 0]), ValueError, "down_bias"),
        (lambda: te.mlp(X, W, W.T, activation="swish"), ValueError, "activation is 'swish'"),
        (lambda: te.gated_mlp(X, W, W, W.T, gate_bias=GAIN), ValueError, "gate_bias"),
        (lambda: te.FormatRecipe(FORMAT, None, None), TypeError, "forward is Format"),
        (lambda: te.FormatRecipe(None, (FORMAT, None), None), TypeError, "input_gradient is"),
        (lambda: te.FormatRecipe(None, None, (FORMAT,)), ValueError, "weight_gradient has 1 formats"),
        (
            lambda: te.FormatRecipe((FORMAT, te.Format(block=(1, 2**40))), None, None),
            ValueError,
            "a side of a block",
        ),
    ],
)
def test_bad_input_is_named(call, error, words):
    with pytest.raises(error, match=words):
        call()
