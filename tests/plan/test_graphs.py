"""Plans of several nodes, against plain torch."""

import copy
import gc
import random
import weakref
from functools import partial

import pytest
import torch
from block_graphs import EXACT, HEAD_DIM, WIDTH, Builder, block, run_plainly
from common import RECIPES, assert_same_bits, relative_error, saved_tensors
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import transformer_engine_torch as te
from transformer_engine_torch._ops import plan as ops
from transformer_engine_torch._plan import nodes
from transformer_engine_torch._plan import plan as plans
from transformer_engine_torch._plan.plan import build

PRECISION = nodes.Precision(EXACT._casts)
BLOCKS = {
    "llama": {},
    "qwen3": {"head_norms": True},
    "biases": {"bias": True},
    "first": {"trains_x": False},
    "lora": {"lora": True},
    "frozen": {"lora": True, "frozen": True},
    "transposed": {"transposed": True, "bias": True},
    "frozen and transposed": {"transposed": True, "frozen": True},
}


def results(function, tensors, used=(0,)):
    """The outputs, and the gradients that come back through the `used` ones."""
    outputs, leaves = function(*tensors), [tensor for tensor in tensors if tensor.requires_grad]
    losses = [
        (outputs[i] * torch.arange(outputs[i].shape[-1], device=outputs[i].device).cos()).sum() for i in used
    ]
    return [*outputs, *torch.autograd.grad(sum(losses), leaves, allow_unused=True)]


def assert_matches(graph, tensors, used=(0,), tolerance=1e-4, plan=None):
    ours = results(plan or build(graph, tensors), tensors, used)
    plain = results(lambda *inputs: run_plainly(graph, inputs), tensors, used)
    assert [result is None for result in ours] == [result is None for result in plain]
    for own, expected in zip(ours, plain, strict=True):
        assert own is None or (
            own.shape == expected.shape and relative_error(own, expected.double()) < tolerance
        )


@pytest.mark.parametrize("used", [(0,), (0, 1, 2), (1,), (2,)])
@pytest.mark.parametrize("name", BLOCKS)
def test_a_block_is_the_plain_one(device, name, used):
    assert_matches(*block(device, **BLOCKS[name]), used, 2e-2 if "frozen" in name else 1e-4)


@pytest.mark.parametrize("recipe", ["current", "row", "block"])
@pytest.mark.parametrize("name", ["llama", "qwen3", "frozen"])
def test_one_node_has_the_bits_of_a_node_for_each_step(device, name, recipe):
    graph, tensors = block(device, RECIPES[recipe], dtype=torch.bfloat16, **BLOCKS[name])
    fused, apart = (results(plan, tensors) for plan in (build(graph, tensors), plans.NodeByNode(graph)))
    assert_same_bits(fused[:3], apart[:3])
    assert relative_error(fused[3], apart[3].double()) < 1e-2  # It adds the residual's gradient unrounded.
    assert_matches(graph, tensors, tolerance=0.3)


def test_a_block_is_one_autograd_node_and_two_native_calls_each_way():
    graph, tensors = block("cpu")
    plan = build(graph, tensors)
    with torch.profiler.profile() as profile:
        hidden, k, v = plan(*tensors)
        hidden.backward(torch.ones_like(hidden))
    assert hidden.grad_fn is k.grad_fn is v.grad_fn
    assert {type(node).__name__ for node, _ in hidden.grad_fn.next_functions if node} == {"AccumulateGrad"}
    names = [event.name for event in profile.events() if event.name.startswith("_te_native")]
    assert names == ["_te_native::plan_forward"] * 2 + ["_te_native::plan_backward"] * 2


def test_attentions_output_can_be_written_to():
    graph, tensors = block("cpu")
    graph = nodes.Graph(graph.nodes[:3], (graph.nodes[2].output,))
    (attended,) = build(graph, tensors)(*tensors)
    attended[..., :3] = 0
    assert attended.requires_grad
    assert not attended[..., :3].any()


@pytest.mark.parametrize("tokens", [(1, 1), (3, 40), (0, 5)])
def test_a_plan_takes_other_tokens_and_holds_no_tensor(device, tokens):
    graph, tensors = block(device, head_norms=True)
    plan, held = build(graph, tensors), [weakref.ref(tensor) for tensor in tensors]
    tensors = block(device, tokens=tokens, head_norms=True)[1]
    assert not any(reference() is not None for reference in held)
    ours, plain = results(plan, tensors), results(lambda *inputs: run_plainly(graph, inputs), tensors)
    for own, expected in zip(ours, plain, strict=True):
        torch.testing.assert_close(own, expected.to(own.dtype), atol=1e-2, rtol=1e-3)


@pytest.mark.parametrize("head_norms", [False, True])
def test_a_block_saves_no_tensor_twice_and_its_backward_frees_them(device, head_norms):
    graph, tensors = block(device, RECIPES["current"], (4, 64), head_norms=head_norms)
    with saved_tensors() as saved:
        build(graph, tensors)(*tensors)
    inputs = {tensor.data_ptr() for tensor in tensors}
    held = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in saved}
    # q, k and v, attention's output, the MLP's input, gate and up; and q and k ahead of their norms.
    widths = 2 + 1 + 1 + 3 + 1.5 * head_norms
    assert sum(held[pointer] for pointer in held.keys() - inputs) < (widths + 0.3) * tensors[0].nbytes
    hidden = build(graph, tensors)(*tensors)[0]
    storages = [t.untyped_storage() for t in hidden.grad_fn.saved_tensors if t is not None]
    alive = [weakref.ref(storage) for storage in storages if storage.data_ptr() not in inputs]
    del storages
    hidden.sum().backward()
    assert not any(reference() is not None for reference in alive)


def test_without_gradients_nothing_is_saved(device):
    graph, tensors = block(device)
    with torch.no_grad(), saved_tensors() as saved:
        outputs = build(graph, tensors)(*tensors)
    assert not saved
    assert_same_bits(outputs, build(graph, tensors)(*tensors))


@pytest.mark.parametrize("way", ["reentrant", "hooks", "selective"])
def test_a_checkpoint_changes_nothing_even_with_dropout(device, way):
    graph, tensors = block(device, RECIPES["current"], lora=True, dropout=0.3)
    plan, options = build(graph, tensors), {"use_reentrant": way == "reentrant"}
    if way == "selective":
        options["context_fn"] = partial(create_selective_checkpoint_contexts, list(te.PRODUCT_OPS))

    def gradients(function):
        torch.manual_seed(0)
        leaves = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in tensors]
        function(*leaves).square().sum().backward()
        return [leaf.grad for leaf in leaves if leaf.requires_grad]

    def hidden(*inputs):
        return (build(graph, inputs) if way == "reentrant" else plan)(*inputs)[0]

    assert_same_bits(gradients(partial(checkpoint, hidden, **options)), gradients(hidden))
    assert not torch.equal(hidden(*tensors), hidden(*tensors))


@pytest.mark.parametrize("name", ["llama", "lora"])
def test_a_blocks_gemms_count_as_the_plain_ones(name):
    graph, tensors = block("cpu", **BLOCKS[name])
    counts = []
    for function in build(graph, tensors), lambda *inputs: run_plainly(graph, inputs):
        with FlopCounterMode(display=False) as counter:
            results(function, tensors)
        flops = counter.get_flop_counts()["Global"]
        counts.append(sum(count for op, count in flops.items() if "attention" not in str(op)))
    assert counts[0] == counts[1] > 0


def without_attention(graph):
    """Of a block. Traced code leaves attention to torch."""
    qkv, rotary, _, out, mlp = graph.nodes
    return nodes.Graph(
        (qkv, rotary, out._replace(x=0), mlp),
        (mlp.output, *[heads.output for heads in rotary.heads], qkv.outputs[2]),
    )


@pytest.mark.parametrize("name", ["llama", "qwen3", "lora", "transposed"])
def test_fake_results_are_laid_out_as_the_real_ones(name):
    def layouts(tensors):
        plan = build(graph, tensors)
        with saved_tensors() as saved:
            found = results(plan, tensors, (0, 2))
        return [
            (t.dtype, [int(n) for n in (*t.shape, *t.stride())]) for t in (*found, *saved) if t is not None
        ]

    graph, tensors = block("cpu", RECIPES["current"], **BLOCKS[name])
    graph = without_attention(graph)
    expected = layouts(tensors)
    with FakeTensorMode(shape_env=ShapeEnv()) as mode:
        fakes = [mode.from_tensor(tensor, static_shapes=index > 2) for index, tensor in enumerate(tensors)]
        assert layouts(fakes) == expected


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["qwen3", "frozen", "transposed"])
def test_aot_autograd_traces_each_node_with_symbolic_tokens(device, name):
    graph, tensors = block(device, RECIPES["current"], **BLOCKS[name])
    graph = without_attention(graph)

    @torch.compiler.allow_in_graph
    def run(*inputs):
        return build(graph, inputs)(*inputs)

    torch.compiler.reset()
    compiled = torch.compile(lambda *inputs: run(*inputs), backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens in (2, 9), (3, 40):
        tensors = block(device, tokens=tokens, **BLOCKS[name])[1]
        assert_same_bits(
            *[[t for t in results(f, tensors, (0, 1, 2, 3)) if t is not None] for f in (compiled, run)]
        )


def random_graph(rng, device):
    """Any node reads any earlier slot, so that gradients meet in every way. Some weights serve twice."""
    made, steps, slots = Builder(device), [], []
    slots += [made.random(2, 5, HEAD_DIM, trains=rng.random() < 0.8) for _ in range(2)]
    layers = [
        made.dense(HEAD_DIM, HEAD_DIM, bias=rng.random() < 0.5, lora=rng.random() < 0.3) for _ in range(6)
    ]
    cos, sin = (made.random(1, 5, 8, trains=False) for _ in range(2))
    for output in range(100, 100 + 3 * rng.randint(1, 9), 3):
        x, residual = rng.choice(slots), rng.choice([None, *slots])
        norm, kind = rng.choice([None, made.norm(HEAD_DIM)]), rng.randrange(5)
        outputs = (output, output + 1, output + 2) if kind == 0 else (output,)
        if kind < 2:
            chosen = tuple(rng.choices(layers, k=len(outputs)))
            steps.append(nodes.Projections(x, chosen, outputs, PRECISION, norm, residual if kind else None))
        elif kind == 2:
            up, down = rng.choices(layers, k=2)
            steps.append(nodes.Mlp(x, (up,), "silu", False, down, output, PRECISION, norm, residual))
        elif kind == 3:
            steps.append(nodes.Normalize(x, made.norm(HEAD_DIM), torch.float32, output, residual))
        else:
            heads = (
                nodes.Heads(x, output + 1, rng.choice([None, made.norm(8)])),
                nodes.Heads(rng.choice(slots), output + 2),
            )
            steps.append(nodes.Rotary(heads, cos, sin, head_dim=8))
            steps.append(nodes.Attention(output + 1, output + 2, rng.choice(slots), output, 8, True, None))
        slots += outputs
    return nodes.Graph(tuple(steps), (slots[-1], *rng.choices(slots, k=2))), made.tensors


@pytest.mark.parametrize("seed", range(60))
def test_random_graphs(device, seed):
    rng = random.Random(seed)
    graph, tensors = random_graph(rng, device)
    plan, plain = build(graph, tensors), run_plainly(graph, tensors)
    assert [y.requires_grad for y in plan(*tensors)] == [y.requires_grad for y in plain]
    used = [i for i, y in enumerate(plain) if y.requires_grad and (i == 0 or rng.random() < 0.5)]
    if used:
        assert_matches(graph, tensors, used, 1e-3, plan)


def test_a_residual_of_a_narrower_type_gets_its_gradient_in_that_type(device):
    made = Builder(device, torch.bfloat16)
    x, layers = made.random(7, WIDTH), (made.dense(WIDTH, WIDTH), made.dense(WIDTH, WIDTH))
    steps = (
        nodes.Projections(x, layers, (100, 101), PRECISION),
        nodes.Normalize(101, made.norm(WIDTH), torch.float32, 102, 100),
    )
    assert_matches(nodes.Graph(steps, (102,)), made.tensors, tolerance=2e-2)


def test_a_lone_layer_is_cut_into_widths(device):
    made = Builder(device)
    node = nodes.Projections(
        made.random(7, WIDTH), (made.dense(WIDTH, 40, True),), (9, 10, 11), PRECISION, widths=(24, 8, 8)
    )
    assert_matches(nodes.Graph((node,), (9, 10, 11)), made.tensors, (0, 2))
    with pytest.raises(ValueError, match="cannot give 3 outputs"):
        build(nodes.Graph((node._replace(widths=(8, 8, 8)),), (9,)), made.tensors)


def test_each_gemm_of_a_block_keeps_its_own_amax_history(device):
    graph, tensors = block(device, te.DelayedScaling())
    qkv, rotary, attention, out, mlp = graph.nodes
    first, precision = len(tensors), qkv.precision._replace(delayed=(0, False))
    qkv, out = (node._replace(precision=precision, history=first + i) for i, node in enumerate((qkv, out)))
    mlp = mlp._replace(precision=precision, histories=(first + 2, first + 3))
    graph, outcomes = graph._replace(nodes=(qkv, rotary, attention, out, mlp)), []
    for is_fused in True, False:
        inputs = [*tensors, *[torch.zeros(3, 6, device=device) for _ in range(4)]]
        plan = build(graph, inputs) if is_fused else plans.NodeByNode(graph)
        steps = [results(plan, inputs)[0] for _ in range(2)]
        outcomes.append([*steps, *inputs[first:]])
    assert_same_bits(*outcomes)
    assert all(history[0, 2:].count_nonzero() == 2 for history in outcomes[0][2:])


def test_experts_may_have_transposed_weights(device):
    made = Builder(device)
    x, probs = made.random(9, WIDTH), made.random(9, 2)
    index = made.add(torch.rand(9, 3, device=device).argsort(1)[:, :2])
    gate_up, down = (
        nodes.Dense(made.random(3, *shape), is_transposed=True) for shape in [(WIDTH, 48), (24, WIDTH)]
    )
    graph = nodes.Graph((nodes.Experts(x, index, probs, gate_up, "silu", down, 9, PRECISION),), (9,))

    def plain(x, probs, index, gate_up, down):
        gate, up = torch.einsum("th,tkhi->tki", x, gate_up[index]).chunk(2, -1)
        return (torch.einsum("tki,tkih,tk->th", torch.nn.functional.silu(gate) * up, down[index], probs),)

    ours = results(build(graph, made.tensors), made.tensors)
    for own, expected in zip(ours, results(plain, made.tensors), strict=True):
        assert own.is_contiguous()
        assert relative_error(own, expected.double()) < 1e-4


def test_a_native_plan_is_freed_with_its_last_user():
    graph, tensors = block("cpu")
    plan = build(graph, tensors)
    twin = copy.deepcopy(plan)
    ops._native_plan.cache_clear()
    del plan
    assert_matches(graph, tensors, plan=twin)
    graph = graph._replace(outputs=(100,))  # No other test holds this one.
    handle = build(graph, tensors).schedule.stages[0][0].program.native.handle
    ops._native_plan.cache_clear()
    with pytest.raises(ValueError, match="no plan with this handle"):
        ops.extension.plan_layout(handle)


# ---- Outputs on separate paths ----


def pair(device, **options):
    made = Builder(device)
    x, a, b = (made.tensors[made.random(*shape)] for shape in [(7, WIDTH), (8, WIDTH), (16, WIDTH)])
    return x, a, b, te.multi_linear(x, [a, b], recipe=EXACT, **options)


def test_a_backward_may_go_through_each_output_in_turn(device):
    x, a, b, (first, second) = pair(device)
    first.relu_().sum().backward()
    assert b.grad is None
    with torch.no_grad():
        a.zero_()  # As an optimizer's step would.
    a_grad, x.grad = a.grad.clone(), None
    second.sum().backward()
    assert torch.equal(a.grad, a_grad)
    assert relative_error(b.grad, x.sum(0).expand(16, -1).double()) < 1e-5
    assert relative_error(x.grad, b.sum(0).expand(7, -1).double()) < 1e-5
    with pytest.raises(RuntimeError, match="a second time"):
        second.sum().backward()


def test_a_weight_that_changed_between_those_passes_is_refused(device):
    _, _, b, (first, second) = pair(device)
    first.sum().backward()
    with torch.no_grad():
        b.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        second.sum().backward()


def test_outputs_that_share_a_norm_need_a_retained_graph(device):
    first, second = pair(device, norm=te.NormSpec(None))[3]
    first.sum().backward(retain_graph=True)
    second.sum().backward()
    with pytest.raises(RuntimeError, match="a second time"):
        first.sum().backward()


def test_what_is_kept_for_another_output_is_freed_with_it(device):
    gc.disable()
    try:
        first, second = pair(device)[3]
        kept = weakref.ref(first.grad_fn.saved_tensors[-1].untyped_storage())
        first.sum().backward()
        assert kept() is not None
        del first, second
        assert kept() is None
    finally:
        gc.enable()


def test_summing_schedules_get_one_output_for_each_node(monkeypatch):
    graph, tensors = block("cpu", head_norms=True)
    plan = build(graph, tensors)
    monkeypatch.setattr(plans, "SUMMING_SCHEDULES", (torch, "Tensor"))
    assert len({output.grad_fn for output in plan(*tensors)}) == 3
    assert_matches(graph, tensors, plan=plan)
