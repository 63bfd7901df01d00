"""Layers whose weights are stored in FP8 or have low-rank adapters, against float64."""

import random

import pytest
import reference
import torch
from common import (
    EXACT,
    FLOATS,
    assert_near,
    assert_product,
    assert_same_bits,
    layouts,
    leaf,
    on_hopper,
    paths_taken,
    step,
    uneven,
)
from frozen_models import share_arrived
from sublayers import Adapter, run_mlp, run_projections

import transformer_engine_torch as te
from transformer_engine_torch._weights.frozen import quantized

BLOCK = te.Float8BlockScaling()


def frozen(weight):
    return quantized(weight, weight.dtype)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(256, 384), (200, 136), (17, 9), (1, 300), (130, 1), (0, 8), (8, 0)])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_frozen_weight_multiplies_as_if_it_were_quantized_now(engine_device, dtype, shape, is_transposed):
    weight, x = uneven(shape, engine_device, dtype), leaf((3, 23, shape[1]), engine_device, dtype)
    dy = uneven((3, 23, shape[0]), engine_device, dtype)
    stored = frozen(weight.T.contiguous()).T if is_transposed else frozen(weight)
    actual = step(lambda: te.linear(x, stored, recipe=BLOCK), [x], dy)
    expected = reference.linear(x.flatten(0, 1), weight, None, dy.flatten(0, 1), "block")
    for one, other in zip(actual, expected, strict=False):
        assert_product(one.flatten(0, 1), other)


@pytest.mark.parametrize("rows", [(256, 128, 128), (200, 72, 72), (128, 5), (3, 0, 130)])
def test_frozen_weights_that_share_an_input_keep_their_own_blocks(engine_device, rows):
    x, biases = leaf((70, 136), engine_device), [leaf((each,), engine_device) for each in rows]
    weights = [uneven((each, 136), engine_device) for each in rows]
    dys = [uneven((70, each), engine_device) for each in rows]
    ys = te.multi_linear(x, list(map(frozen, weights)), biases, recipe=BLOCK)
    dx, *dbs = torch.autograd.grad(ys, [x, *biases], dys)
    expected = [reference.linear(x, *each, "block") for each in zip(weights, biases, dys, strict=True)]
    assert_product(dx, sum(each[1] for each in expected))
    for y, db, each in zip(ys, dbs, expected, strict=True):
        assert_product(y, each[0], 4e-3 if y.is_cuda else None)  # The bias may be rounded.
        assert_product(db, each[3])


def test_a_frozen_weight_beside_a_plain_one_counts_as_its_values(device):
    x, stored, plain = leaf((9, 40), device), frozen(uneven((24, 40), device)), leaf((16, 40), device)
    assert_same_bits(te.multi_linear(x, [stored, plain]), te.multi_linear(x, [stored.clone(), plain]))


def test_frozen_experts_give_the_same_bits(device):
    x, probs = leaf((50, 136), device), leaf((50, 2), device)
    index, dy = torch.randint(4, (50, 2), device=device), uneven((50, 136), device)
    gate_up, down = uneven((3, 144, 136), device), uneven((3, 136, 72), device)
    sizes = torch.tensor([20, 0, 25], device=device)

    def results(store):
        mixture = step(lambda: te.moe_mlp(x, index, probs, store(gate_up), store(down)), [x, probs], dy)
        transposed = store(gate_up[:, :136].contiguous()).mT
        return *mixture, *step(lambda: te.grouped_linear(x, transposed, sizes), [x], dy)

    assert_same_bits(results(frozen), results(lambda each: each))


@pytest.mark.cuda
def test_usual_shapes_take_no_slow_path():
    case = Case("gated", "cuda", torch.bfloat16, 512, 1024, 2048, [16, 16, None, 16], stored=True)
    with paths_taken() as taken:
        case.actual(BLOCK)
    assert not {name for name in taken if "portable" in name or "realigned" in name or "float32" in name}


class Case:
    """A sublayer with a norm and a bias, and a rank or None for each of its four slots."""

    def __init__(self, kind, device, dtype, tokens, width, inner, ranks, dropout=0.0, stored=False):
        self.kind, self.stored = kind, stored
        rows = {"projections": (inner, width, 8), "plain": (inner,), "gated": (inner, inner)}[kind]
        shapes = [(each, width) for each in rows] + [None] * (3 - len(rows))
        shapes.append(None if kind == "projections" else (width, inner))
        self.weights = [each and uneven(each, device, dtype) / each[1] ** 0.5 for each in shapes]
        self.x, self.gain = leaf((2, tokens, width), device, dtype), leaf((width,), device, dtype)
        self.biases = [leaf((rows[0],), device, dtype), *[None] * (len(rows) - 1)]
        self.adapters = [
            Adapter(
                leaf((rank, shape[1]), device),
                leaf((shape[0], rank), device),
                0.5 + slot,
                dropout * (slot != 1),
            )
            if rank and shape
            else None
            for slot, (rank, shape) in enumerate(zip(ranks, shapes, strict=True))
        ]
        self.dy = uneven((2, tokens, sum(rows) if kind == "projections" else width), device, dtype)

    def leaves(self):
        matrices = [matrix for each in self.adapters if each for matrix in each[:2]]
        return [
            self.x,
            self.gain,
            self.biases[0],
            *matrices,
            *[each for each in self.weights if each is not None],
        ]

    def _step(self, function):
        torch.manual_seed(5)
        y = function()
        return y, *torch.autograd.grad(
            y, [each for each in self.leaves() if each.requires_grad], self.dy.to(y.dtype)
        )

    def forward(self, recipe):
        weights = [frozen(each) if self.stored and each is not None else each for each in self.weights]
        first = list(zip(weights, self.biases, self.adapters, strict=False))
        if self.kind == "projections":
            return torch.cat(run_projections(recipe, self.x, first, self.gain), -1)
        return run_mlp(
            recipe, self.x, [*first, (weights[3], None, self.adapters[3])], "silu", self.gain, self.x
        )

    def actual(self, recipe):
        return self._step(lambda: self.forward(recipe))

    def _product(self, slot, x, pairs):
        y, adapter = reference.Product.apply(x, self.weights[slot].double(), pairs), self.adapters[slot]
        if adapter is None:
            return y
        if adapter.dropout:
            x = (
                x
                * torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - adapter.dropout)
                / (1 - adapter.dropout)
            )
        return y + adapter.scaling * x @ adapter.a.double().T @ adapter.b.double().T

    def expected(self, pairs=(None, None, None)):
        def forward():
            x = reference.norm(self.x.double(), te.NormSpec(self.gain)).flatten(0, 1)
            ys = [self._product(slot, x, pairs) for slot in range(len(self.biases))]
            ys[0] = ys[0] + self.biases[0]
            if self.kind == "projections":
                return torch.cat(ys, -1).view(self.dy.shape)
            hidden = torch.nn.functional.silu(ys[0]) * (ys[1] if self.kind == "gated" else 1)
            return self.x + self._product(3, hidden, pairs).view(self.dy.shape)

        return self._step(forward)


KINDS = ["projections", "plain", "gated"]


@pytest.mark.parametrize("seed", range(30))
def test_any_adapters_and_any_choice_of_gradients(device, seed):
    rng = random.Random(seed)
    sizes = rng.randint(1, 70), rng.choice([16, 37, 136]), rng.choice([24, 51, 256])
    ranks = [rng.choice([None, 1, 5, 8, 16, 20]) for _ in range(4)]
    case = Case(KINDS[seed % 3], device, torch.float32, *sizes, ranks, rng.choice([0, 0.3]))
    for each in case.leaves():
        each.requires_grad_(rng.random() < 0.5)
    rng.choice(case.leaves()).requires_grad_()
    assert_near(case.actual(EXACT), case.expected(), 1e-5)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("wanted", range(3, 9))
def test_one_adapter_matrix_alone(device, kind, wanted):
    case = Case(kind, device, torch.float32, 9, 40, 24, [4, 4, 4, 4], 0.2)
    for index, each in enumerate(case.leaves()):
        each.requires_grad_(index == wanted)
    assert_near(case.actual(EXACT), case.expected(), 1e-5)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("under_autocast", [False, True])
def test_float32_adapters_beside_16_bit_layers(device, kind, dtype, under_autocast):
    case = Case(kind, device, torch.float32 if under_autocast else dtype, 33, 64, 96, [8, 16, None, 8], 0.1)
    for adapter in filter(None, case.adapters):
        adapter.a.data /= 8
    with torch.autocast(device, dtype, enabled=under_autocast):
        actual = case.actual(EXACT)
    assert [each.dtype for each in actual[1:]] == [each.dtype for each in case.leaves() if each.requires_grad]
    assert_near(actual, case.expected(), 3 * torch.finfo(torch.bfloat16).eps)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("inner", [128, 200])
@pytest.mark.parametrize("dropout", [0, 0.25])
def test_adapters_on_frozen_weights(device, kind, inner, dropout):
    case = Case(kind, device, torch.float32, 40, 136, inner, [8, 3, 16, 8], dropout, stored=True)
    for adapter in filter(None, case.adapters):
        adapter.a.data /= 16
    # What is left is the few elements that lie at the edge between two codes.
    assert_near(
        case.actual(BLOCK), case.expected(reference.PAIRS["block"]), 0.02 if device == "cuda" else 2e-3
    )


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("tokens", "inner", "trains_bias"), [(75, 256, False), (3, 200, True)])
def test_bfloat16_adapters_on_frozen_weights(device, kind, tokens, inner, trains_bias):
    """The casts have kernels of their own for bfloat16 without a bias's gradient."""
    case = Case(kind, device, torch.bfloat16, tokens, 136, inner, [8, 3, 16, 8], stored=True)
    case.biases[0].requires_grad_(trains_bias)
    for adapter in filter(None, case.adapters):
        adapter.a.data /= 16
    # Rounding to bfloat16 tips some codes, which other seeds take as far as 0.06.
    assert_near(case.actual(BLOCK), case.expected(reference.PAIRS["block"]), 0.1)


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("rank", [8, 24, 72])
@pytest.mark.parametrize(
    ("tokens", "width", "rows"),
    [(20, 128, 72), (100, 136, 264), pytest.param(2500, 1024, 1152, marks=pytest.mark.heavy)],
)
def test_adapters_add_exactly_to_bfloat16_products(engine_device, stored, rank, tokens, width, rows):
    """Every operand is exact in FP8 and every sum in bfloat16. The last shape has several waves of tiles."""
    x, dy = (torch.randint(-1, 2, (2 * tokens, each), device=engine_device) for each in (width, 2 * rows))
    w, a, b = (
        [
            torch.randint(-1, 2, shape, device=engine_device)
            * (torch.rand(shape, device=engine_device) < 0.03)
            for _ in range(2)
        ]
        for shape in ((rows, width), (rank, width), (rows, rank))
    )
    whole = torch.cat([w[i] + b[i].double() @ a[i].double() for i in range(2)])
    expected = x.double() @ whole.T, dy.double() @ whole
    assert max(each.abs().max() for each in expected) <= 256
    x = x.bfloat16().requires_grad_()
    weights = [frozen(each.bfloat16()) if stored else each.bfloat16() for each in w]
    layers = [(weights[i], None, Adapter(a[i].float(), b[i].float(), 1.0, 0.0)) for i in range(2)]
    y = torch.cat(run_projections(BLOCK, x, layers), -1)
    assert torch.equal(y.double(), expected[0])
    assert torch.equal(torch.autograd.grad(y, x, dy.bfloat16())[0].double(), expected[1])


@pytest.mark.cuda
def test_on_hopper_an_adapter_adds_inside_the_product():
    if not on_hopper():
        pytest.skip("needs Hopper")
    case = Case("projections", "cuda", torch.bfloat16, 64, 256, 256, [8, 8, 8, None], stored=True)
    before = te.path_counts()["gemm_thin"]
    with paths_taken() as taken:
        case.actual(BLOCK)
    assert te.path_counts()["gemm_thin"] - before == len(["u", "du", "dA", "dB"])
    assert "gemm_dequantized" not in taken


@pytest.mark.parametrize("recipe", [BLOCK, te.Float8CurrentScaling()])
def test_an_adapter_is_not_rounded_to_fp8(device, recipe):
    case = Case("projections", device, torch.float32, 40, 136, 72, [8, 8, 8, None])
    case.weights = [None if each is None else torch.zeros_like(each) for each in case.weights]
    case.biases[0].data.zero_()
    assert_near(case.actual(recipe), case.expected(), 1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_no_tokens_give_zero_gradients(device, kind):
    results = Case(kind, device, torch.float32, 0, 40, 24, [4, 4, 4, 4], 0.1, stored=True).actual(BLOCK)
    assert results[0].shape[:2] == (2, 0)
    assert all(not each.any() for each in results)


def test_the_layout_of_an_adapter_changes_nothing(device):
    case = Case("gated", device, torch.bfloat16, 9, 40, 24, [8, 8, None, 8])
    expected, adapter = case.actual(BLOCK), case.adapters[0]
    for a, b in zip(layouts(adapter.a.detach()), layouts(adapter.b.detach()), strict=True):
        case.adapters[0] = adapter._replace(a=a.requires_grad_(), b=b.requires_grad_())
        assert_same_bits(case.actual(BLOCK), expected)


def test_a_misshapen_adapter_is_named():
    case = Case("gated", "cpu", torch.float32, 9, 40, 24, [8, 8, None, 8])
    case.adapters[3] = case.adapters[0]
    with pytest.raises(ValueError, match=r"adapter's A has shape \[8, 40\]; it must have shape \[8, 24\]"):
        case.actual(BLOCK)


@pytest.mark.heavy
@pytest.mark.parametrize("kind", ["projections", "gated"])
@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled(device, kind, dynamic):
    case = Case(kind, device, torch.float32, 20, 40, 24, [8, 3, None, 8])
    torch.compiler.reset()
    compiled = torch.compile(case.forward, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    assert_near(case._step(lambda: compiled(BLOCK)), case.actual(BLOCK), 1e-6)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("under_autocast", [False, True])
def test_a_small_b_beside_float16_gives_the_gradient_of_a(device, kind, under_autocast):
    """dy B is far below float16's range."""
    case = Case(kind, device, torch.float32 if under_autocast else torch.float16, 33, 64, 96, [8] * 4)
    case.dy *= 2**-8
    for adapter in filter(None, case.adapters):
        adapter.b.data *= 1e-6
    with torch.autocast(device, torch.float16, enabled=under_autocast):
        actual = case.actual(EXACT)
    assert_near(actual, case.expected(), 0.01)


def with_adapter(x, weight, b, a, residual, recipe):
    adapter = None if b is None else Adapter(a, b, 1.0, 0.0)
    return run_projections(recipe, x, [(weight, None, adapter)], residual=residual)[0]


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("has_residual", [False, True])
@pytest.mark.parametrize("tokens", [300, pytest.param(5000, marks=pytest.mark.heavy)])
def test_an_adapter_below_the_last_bit_arrives_and_a_new_one_changes_none(
    engine_device, stored, has_residual, tokens
):
    x, weight = (torch.randn(rows, 256).to(engine_device, torch.bfloat16) for rows in (tokens, 1032))
    a, b = torch.randn(16, 256).to(engine_device), 1e-3 / 4 * torch.randn(1032, 16).to(engine_device)
    residual = 64 * torch.randn(tokens, 1032).to(x) if has_residual else None
    weight, recipe = (frozen(weight), BLOCK) if stored else (weight, te.Float8CurrentScaling())
    without, new, adapted = (with_adapter(x, weight, each, a, residual, recipe) for each in (None, 0 * b, b))
    # A GPU may multiply by a float32 scale and add the residual in one step, and so round less often.
    assert (new != without).float().mean() <= (1e-3 if has_residual and not stored and x.is_cuda else 0)
    assert share_arrived(
        adapted.double() - without, x.double() @ a.double().T @ b.double().T
    ) == pytest.approx(1, abs=0.05)
