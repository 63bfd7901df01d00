"""Plans that save their inputs and replay themselves, against the plans that save their activations."""

import weakref
from functools import partial

import pytest
import torch
from block_graphs import EXACT, WIDTH, block, hidden_only, recomputing, run_plainly
from common import RECIPES, STATELESS, assert_near, assert_same_bits, count_gemms, leaf, saved_tensors
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import transformer_engine_torch as te
from transformer_engine_torch._plan import encoding, nodes
from transformer_engine_torch._plan.plan import build
from transformer_engine_torch._plan.recompute import Memo, RecomputingPlan
from transformer_engine_torch._plan.tape import running, taped

WHOLE, ROW, TILE = te.Format(), te.Format(block=(1, None)), te.Format(block=(128, 128))
ALL_RECIPES = {name: RECIPES[name] for name in STATELESS} | {
    "exact": EXACT,
    "one scale forward": te.FormatRecipe((WHOLE, WHOLE), (ROW, TILE), (ROW, ROW)),
    "one scale backward": te.FormatRecipe((ROW, ROW), (WHOLE, WHOLE), (WHOLE, WHOLE)),
    "only forward": te.FormatRecipe((WHOLE, WHOLE), None, None),
    "only backward": te.FormatRecipe(None, (WHOLE, WHOLE), (WHOLE, WHOLE)),
}
BLOCKS = {
    "llama": {},
    "qwen3": {"head_norms": True, "bias": True},
    "first": {"trains_x": False},
    "transposed": {"transposed": True},
    "lora": {"lora": True},
    "frozen, with dropout": {"lora": True, "frozen": True, "dropout": 0.3},
}


def gradients(y, tensors, **options):
    leaves = [tensor for tensor in tensors if tensor.requires_grad]
    found = torch.autograd.grad(y, leaves, y.detach().cos(), allow_unused=True, **options)
    return [torch.zeros(0) if gradient is None else gradient for gradient in found]


def step(function, tensors):
    """The output, the gradients, and the next random draw."""
    torch.manual_seed(1)
    y = function(*tensors)[0]
    return [y, *gradients(y, tensors), torch.rand(3, device=y.device)]


def assert_changes_nothing(graph, tensors):
    assert_same_bits(step(recomputing(graph, tensors), tensors), step(build(graph, tensors), tensors))


@pytest.mark.parametrize("recipe", ALL_RECIPES)
@pytest.mark.parametrize("name", BLOCKS)
def test_it_has_the_bits_of_the_plan_that_saves(device, name, recipe):
    assert_changes_nothing(
        *hidden_only(*block(device, ALL_RECIPES[recipe], (2, 70), torch.bfloat16, **BLOCKS[name]))
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_an_input_may_come_back_in_another_layout(device, dtype):
    """As from `save_on_cpu`. The rows' amaxes that forward noted must still be right."""
    x, weight = leaf((264, 300), device, dtype), leaf((136, 264), device, dtype)
    precision = nodes.Precision(RECIPES["token"]._casts)
    projection = nodes.Projections(0, (nodes.Dense(1),), (2,), precision)
    graph = nodes.Graph((projection, nodes.Normalize(2, nodes.Norm("rms", 1e-6), dtype, 3)), (3,))
    tensors = [x.mT, weight]
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.contiguous(), lambda saved: saved):
        assert_changes_nothing(graph, tensors)


def test_it_is_the_plain_block(device):
    graph, tensors = block(device, head_norms=True)
    ours, plain = (
        step(recomputing(graph, tensors), tensors),
        step(lambda *inputs: run_plainly(graph, inputs), tensors),
    )
    assert_near(ours, plain, 1e-4)


@pytest.mark.parametrize("name", ["lora", "frozen, with dropout"])
def test_adapters_of_a_small_rank_do_not_run_again(device, name, monkeypatch):
    graph, tensors = hidden_only(*block(device, RECIPES["current"], dtype=torch.bfloat16, **BLOCKS[name]))
    again = count_gemms(partial(step, recomputing(graph, tensors), tensors))
    monkeypatch.setattr(encoding, "_SMALL_RANK", 1)
    once = count_gemms(partial(step, recomputing(graph, tensors), tensors))
    assert again - once == (7 if "dropout" in name else 4)
    assert_changes_nothing(graph, tensors)


@pytest.mark.parametrize("recipe", ["current", "block"])
def test_any_inputs_may_be_frozen(device, recipe):
    graph, tensors = hidden_only(*block(device, RECIPES[recipe], head_norms=True, lora=True, bias=True))
    for _ in range(24):
        for tensor in tensors[:1] + tensors[3:]:
            tensor.requires_grad_(bool(torch.rand(()) < 0.1))
        tensors[int(torch.randint(3, len(tensors), ()))].requires_grad_()
        seed = torch.randint(1 << 30, ())
        assert_changes_nothing(graph, tensors)
        torch.manual_seed(seed)


@pytest.mark.parametrize("tokens", [(1, 1), (0, 5)])
def test_few_tokens(device, tokens):
    assert_changes_nothing(*hidden_only(*block(device, RECIPES["current"], tokens)))


def test_it_repeats_three_gemms_in_two_more_native_calls(device):
    graph, tensors = hidden_only(*block(device, RECIPES["current"]))
    saving, again = (
        partial(step, plan, tensors) for plan in (build(graph, tensors), recomputing(graph, tensors))
    )
    assert (count_gemms(saving), count_gemms(again)) == (12, 15)
    with torch.autograd.set_multithreading_enabled(False), torch.autograd.profiler.profile() as profile:
        again()
    names = [event.name for event in profile.function_events if event.name.startswith("_te_native")]
    assert names == [
        f"_te_native::plan_{name}" for name in ("forward", "replay", "backward") for _ in range(2)
    ]


def test_it_keeps_its_inputs_and_small_records_until_backward(device):
    graph, tensors = hidden_only(*block(device, RECIPES["current"], (4, 64)))
    memo = Memo()
    with saved_tensors() as saved:
        y = RecomputingPlan(graph, tensors).run(memo, tensors)[0]
    assert list(map(id, saved)) == list(map(id, tensors))
    assert sum(records.nbytes for records in memo.records if records is not None) < 24 * y.numel() // WIDTH
    memo = weakref.ref(memo)
    gradients(y, tensors)
    assert memo() is None


def test_a_retained_graph_replays_again_and_a_freed_one_raises(device):
    graph, tensors = hidden_only(*block(device, RECIPES["current"], lora=True, dropout=0.3))
    y = recomputing(graph, tensors)(*tensors)[0]
    first = gradients(y, tensors, retain_graph=True)
    with FlopCounterMode(display=False):
        assert_same_bits(gradients(y, tensors), first)
    with pytest.raises(RuntimeError, match="a second time"):
        gradients(y, tensors)


def test_a_changed_input_raises(device):
    graph, tensors = hidden_only(*block(device))
    y = recomputing(graph, tensors)(*tensors)[0]
    tensors[1].mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        gradients(y, tensors)


@pytest.mark.parametrize("stops_early", [True, False])
@pytest.mark.parametrize("name", ["qwen3", "frozen, with dropout"])
def test_two_plans_on_a_tape_under_torchs_checkpoint(device, name, stops_early):
    graph, tensors = hidden_only(*block(device, RECIPES["current"], **BLOCKS[name]))
    saving, plans = build(graph, tensors), {}

    def twice(run, x, *others):
        return run(torch.dropout(run(x, *others)[0], 0.2, True), *others)

    def on_tape(*inputs):
        function = taped(partial(twice, lambda *own: running.tape.run(graph, plans, own)))
        return checkpoint(function, *inputs, use_reentrant=False, early_stop=stops_early)

    steps = [partial(step, function, tensors) for function in (on_tape, partial(twice, saving))]
    assert_same_bits(steps[0](), steps[1]())
    assert name != "qwen3" or count_gemms(steps[0]) - count_gemms(steps[1]) == (7 if stops_early else 8)
    y = on_tape(*tensors)[0]
    assert_same_bits(gradients(y, tensors, retain_graph=True), gradients(y, tensors))


def test_outputs_that_share_no_operation_are_differentiated_in_turn(device):
    graph, tensors = block(device, RECIPES["current"], trains_x=False)
    tensors[graph.nodes[0].norm.weight].requires_grad_(False)
    graph, found = graph._replace(nodes=graph.nodes[:2], outputs=graph.outputs[1:]), []
    on_tape = taped(lambda *inputs: running.tape.run(graph, {}, inputs))
    checkpointed = partial(checkpoint, on_tape, use_reentrant=False, early_stop=False)
    for plan in recomputing(graph, tensors), checkpointed, build(graph, tensors):
        found.append([gradients(y, tensors) for y in plan(*tensors)])
    assert_same_bits(found[:2], found[2:] * 2)
