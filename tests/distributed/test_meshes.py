"""Meshes of two axes, and pipeline stages, against one process."""

import copy

import pytest
import torch
from common import EXACT, nodes_behind, relative_error
from ranks import grid
from shards import whole
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn import functional

import transformer_engine_torch as te

pytestmark = pytest.mark.heavy

WIDTH, HEAD, TOKENS = 64, 16, 8
ZERO_BUBBLE = "ScheduleInterleavedZeroBubble"
SAME_BYTES, FP8_NOISE = 1e-5, 0.2


class Attention(nn.Module):
    """Its queries, keys and values have one shape, so that mixing up their gradients would raise nothing."""

    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))

    def forward(self, x):
        shape = (*x.shape[:-1], -1, HEAD)
        q = self.q(x).view(shape).transpose(1, 2)
        k = self.k(x).view(shape).transpose(1, 2)
        v = self.v(x).view(shape).transpose(1, 2)
        return self.o(functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_proj, self.up_proj = nn.Linear(WIDTH, 128), nn.Linear(WIDTH, 128)
        self.down_proj, self.act = nn.Linear(128, WIDTH), nn.SiLU()

    def forward(self, x):
        return self.down_proj(self.act(self.gate_proj(x)) * self.up_proj(x))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.RMSNorm(WIDTH, 1e-6), nn.RMSNorm(WIDTH, 1e-6)
        self.attention, self.mlp = Attention(), Mlp()

    def forward(self, x):
        x = x + self.attention(self.norm1(x))
        return x + self.mlp(self.norm2(x))


def blocks(count, recipe, device):
    return te.convert(nn.Sequential(*[Block() for _ in range(count)]).to(device), recipe, min_features=1)


def fused_nodes(y):
    return nodes_behind(y).count("FusedLayersBackward")


def loss_of(y, target):
    return (y.float() * target).sum()


def assert_gradients(model, alone, tolerance, factor=1):
    for (name, actual), expected in zip(model.named_parameters(), alone.parameters(), strict=True):
        error = relative_error(whole(actual.grad) * factor, expected.grad.double())
        assert error <= tolerance, f"{name}.grad is off by {error:.2g}"


def new_batches(count, device):
    """Pairs of an input and a target."""
    return [torch.randn(2, 2, TOKENS, WIDTH, device=device).unbind() for _ in range(count)]


def hsdp_case(mesh, recipe):
    model = blocks(2, recipe, mesh.device_type)
    replicas = [copy.deepcopy(model).bfloat16() for _ in range(mesh.size())]
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    for module in (*model, model):
        fully_shard(module, mesh=grid(mesh, ("outer", "inner")), mp_policy=policy)
    for _ in range(2):  # Delayed scaling uses its history only in the second.
        batches = new_batches(mesh.size(), mesh.device_type)
        for each, (x, target) in zip((model, *replicas), (batches[mesh.get_rank()], *batches), strict=True):
            each.zero_grad()
            y = each(x.bfloat16())
            assert fused_nodes(y) == 2
            loss_of(y, target).backward()
        for actual, *copies in zip(*[each.parameters() for each in (model, *replicas)], strict=True):
            mean = sum(each.grad.double() for each in copies) / len(copies)
            assert relative_error(actual.grad.full_tensor(), mean) <= SAME_BYTES


@pytest.mark.parametrize("recipe", [te.DelayedScaling(), te.Float8BlockScaling()], ids=["delayed", "block"])
def test_hsdp_keeps_blocks_fused(four_ranks, recipe):
    four_ranks.run(hsdp_case, recipe)


def tensor_plan(sequence):
    columns = ("attention.q", "attention.k", "attention.v", "mlp.gate_proj", "mlp.up_proj")
    rows = RowwiseParallel(output_layouts=Shard(1) if sequence else Replicate())
    plan = dict.fromkeys(columns, ColwiseParallel()) | dict.fromkeys(("attention.o", "mlp.down_proj"), rows)
    if sequence:
        gather = PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate())
        plan |= {"norm1": SequenceParallel(), "attention": gather, "norm2": SequenceParallel(), "mlp": gather}
    return plan


def fsdp_with_tensors_case(mesh, recipe, sequence, tolerance):
    """Only the first block is tensor parallel, unless the sequence is split. The second then stays fused."""
    both = grid(mesh, ("outer", "inner"))
    data, tensors = both["outer"], both["inner"]
    model = blocks(1 if sequence else 2, recipe, mesh.device_type)
    alone = copy.deepcopy(model)
    parallelize_module(model[0], tensors, tensor_plan(sequence))
    for module in (*model, model):
        fully_shard(module, mesh=data)
    batches = new_batches(data.size(), mesh.device_type)
    for x, target in batches:
        loss_of(alone(x), target).backward()
    x, target = batches[data.get_local_rank()]
    if sequence:
        x, target = (each.chunk(tensors.size(), 1)[tensors.get_local_rank()] for each in (x, target))
    y = model(x)
    assert sequence or all(row.reason.startswith("fused: ") for row in te.report(model[1]))
    loss_of(y, target).backward()
    assert_gradients(model, alone, tolerance, data.size())
    assert all(row.converted for row in te.report(model))


@pytest.mark.parametrize("sequence", [False, True], ids=["tensor", "sequence"])
@pytest.mark.parametrize(
    ("recipe", "tolerance"),
    [(EXACT, SAME_BYTES), (te.Float8CurrentScaling(), FP8_NOISE)],
    ids=["exact", "fp8"],
)
def test_fsdp_with_tensor_parallelism(four_ranks, recipe, sequence, tolerance):
    four_ranks.run(fsdp_with_tensors_case, recipe, sequence, tolerance)


def two_axis_operands_case(mesh):
    """Tokens are split along one axis, and the weight along the other."""
    both, everywhere = grid(mesh, ("outer", "inner")), Replicate()
    x, weight, bias, dy = (
        torch.randn(each, device=mesh.device_type) for each in ((7, 9), (5, 9), (5,), (7, 5))
    )
    expected = functional.linear(x, weight, bias), dy @ weight, dy.T @ x, dy.sum(0)
    for of_x, of_weight, of_bias in ((everywhere, Shard(0), Shard(0)), (Shard(1), Shard(1), everywhere)):
        placed = (x, (Shard(0), of_x)), (weight, (everywhere, of_weight)), (bias, (everywhere, of_bias))
        operands = [distribute_tensor(each, both, where).requires_grad_() for each, where in placed]
        y = te.linear(*operands, recipe=EXACT).full_tensor()
        gradients = [each.full_tensor() for each in torch.autograd.grad(y, operands, dy)]
        for actual, wanted in zip((y, *gradients), expected, strict=True):
            assert relative_error(actual, wanted.double()) <= SAME_BYTES


def test_operands_on_a_mesh_of_two_axes(four_ranks):
    four_ranks.run(two_axis_operands_case)


class Others(nn.Module):
    """The functions that a `Block` does not reach."""

    def __init__(self):
        super().__init__()
        self.gains = nn.ParameterList(torch.rand(HEAD) + 0.5 for _ in range(2))
        self.square = nn.ParameterList(torch.randn(WIDTH, WIDTH) / 8 for _ in range(3))
        self.experts = nn.ParameterList(torch.randn(2, *sides) / 8 for sides in ((32, WIDTH), (WIDTH, 16)))
        self.grouped = te.GroupedLinear(2, WIDTH, WIDTH)

    def forward(self, x):
        q, k = (each.unflatten(-1, (-1, HEAD)) for each in te.multi_linear(x, list(self.square)[:2]))
        angles = torch.arange(TOKENS * HEAD, device=x.device).view(TOKENS, HEAD)
        norms = {"q_norm": te.NormSpec(self.gains[0]), "k_norm": te.NormSpec(self.gains[1])}
        q, k = te.rotary(q, k, angles.cos(), angles.sin(), **norms)
        rows = self.grouped((q * k.tanh()).view(-1, WIDTH), [5, 2 * TOKENS - 5])
        weights, index = rows[:, :2].softmax(-1).topk(2)
        rows = rows + te.moe_mlp(rows, index, weights, *self.experts)
        losses = te.linear_cross_entropy(rows, self.square[2], index[:, 0])
        return rows.view(x.shape) + losses


def run_pipeline(mesh, schedule_name, model, batches):
    """`model` is a sequence of stages. Returns the indices of this rank's."""
    from torch.distributed import pipelining  # Importing it changes what this process fuses.

    rank, ranks, device = mesh.get_local_rank(), mesh.size(), torch.device(mesh.device_type)
    own = range(rank, len(model), ranks)
    example = torch.empty(2, TOKENS, WIDTH, device=device, requires_grad=True)
    shapes = {"input_args": example, "output_args": example, "group": mesh.get_group()}
    stages = [pipelining.PipelineStage(model[index], index, len(model), device, **shapes) for index in own]
    schedule = getattr(pipelining, schedule_name)(
        stages if len(own) > 1 else stages[0], len(batches), loss_fn=loss_of, scale_grads=False
    )
    x, target = (torch.cat(each) for each in zip(*batches, strict=True))
    schedule.step(*[x.requires_grad_()] * (rank == 0), target=target if rank == ranks - 1 else None)
    return own


def pipeline_of(mesh, stages_per_rank, new_stage):
    """The stages, a copy, and microbatches whose gradients the copy has."""
    model = nn.Sequential(*[new_stage() for _ in range(mesh.size() * stages_per_rank)]).to(mesh.device_type)
    alone, batches = copy.deepcopy(model), new_batches(4, mesh.device_type)
    for x, target in batches:
        loss_of(alone(x), target).backward()
    return model, alone, batches


def pipeline_case(mesh, schedule, stages_per_rank):
    """A stage ends in a layer of torch's own, which older zero-bubble schedules need."""
    mesh = grid(mesh, ("outer", "inner"))["inner"]
    model, alone, batches = pipeline_of(
        mesh, stages_per_rank, lambda: nn.Sequential(*blocks(1, None, "cpu"), Others(), nn.LayerNorm(WIDTH))
    )
    for index in run_pipeline(mesh, schedule, model, batches):
        assert_gradients(model[index], alone[index], SAME_BYTES)


@pytest.fixture
def pipeline_ranks(four_ranks):
    if four_ranks.size == 1:
        pytest.skip("a pipeline needs two ranks")
    return four_ranks


@pytest.mark.parametrize(("schedule", "stages_per_rank"), [("Schedule1F1B", 1), (ZERO_BUBBLE, 2)])
def test_pipeline_stages(pipeline_ranks, schedule, stages_per_rank):
    pipeline_ranks.run(pipeline_case, schedule, stages_per_rank)


def main_grad_case(mesh):
    """The first stage runs each backward whole, and the others in two passes."""
    mesh = grid(mesh, ("outer", "inner"))["inner"]
    model, alone, batches = pipeline_of(
        mesh,
        2,
        lambda: nn.Sequential(te.Linear(WIDTH, WIDTH, fuse_wgrad_accumulation=True), nn.LayerNorm(WIDTH)),
    )
    for layer, _ in model:
        layer.weight.main_grad = torch.zeros_like(layer.weight)
    for index in run_pipeline(mesh, ZERO_BUBBLE, model, batches):
        weight = model[index][0].weight
        assert weight.grad is None or not weight.grad.any()
        assert relative_error(weight.main_grad, alone[index][0].weight.grad.double()) <= SAME_BYTES


def test_zero_bubble_with_main_grad(pipeline_ranks):
    pipeline_ranks.run(main_grad_case)


def split_backward(model, x, target):
    """A zero-bubble schedule's two passes, without a pipeline, whose other stages an error would strand."""
    from torch.distributed.pipelining._backward import stage_backward_input, stage_backward_weight

    loss = loss_of(model(x.requires_grad_()), target)
    _, groups = stage_backward_input([loss], None, [x], model.parameters())
    stage_backward_weight(model.parameters(), groups)


def main_grad_refusals_case(mesh):
    from torch.distributed import pipelining

    device, [(x, target)] = torch.device(mesh.device_type), new_batches(1, mesh.device_type)
    model = nn.Sequential(te.Linear(WIDTH, WIDTH, fuse_wgrad_accumulation=True), nn.LayerNorm(WIDTH))
    weight = model.to(device)[0].weight
    weight.main_grad = torch.zeros_like(weight)
    alone, _ = torch.distributed.new_subgroups(1)
    stage = pipelining.PipelineStage(model, 0, 1, device, input_args=x, output_args=x, group=alone)
    with pytest.raises(RuntimeError) as caught:
        pipelining.Schedule1F1B(stage, 2, loss_fn=loss_of).step(torch.cat([x, x]), target=torch.cat([x, x]))
    assert "pass scale_grads=False" in str(caught.value.__cause__)
    weight.overwrite_main_grad = True
    with pytest.raises(RuntimeError, match="zero-bubble schedule runs no gradient hooks"):
        split_backward(model, x, target)
    assert not weight.main_grad.any()


def test_a_schedule_that_would_mishandle_main_grad_is_refused(four_ranks):
    four_ranks.run(main_grad_refusals_case)


def split_case(mesh, recipe, compiles):
    """The gradients grow, so delayed scales would differ in the second pass if the first moved them."""
    layers = blocks(1, recipe, "cpu"), te.Linear(WIDTH, WIDTH, recipe=recipe), nn.LayerNorm(WIDTH)
    model = nn.Sequential(*layers).to(mesh.device_type)
    whole = copy.deepcopy(model)
    for block in (model[0], whole[0]) if compiles else ():
        block.compile(backend="aot_eager")
    for growth, (x, target) in enumerate(new_batches(4, mesh.device_type), 1):
        loss_of(whole(x), target * growth).backward()
        split_backward(model, x, target * growth)
    assert_gradients(model, whole, SAME_BYTES)


@pytest.mark.parametrize(
    ("recipe", "compiles"),
    [(te.DelayedScaling(amax_history_len=3), False), (None, True)],
    ids=["delayed", "compiled"],
)
def test_a_split_backward_gives_the_gradients_of_a_whole_one(ranks, recipe, compiles):
    ranks.run(split_case, recipe, compiles)


def ending_in_fp8_case(mesh):
    model = blocks(1, None, mesh.device_type)
    alone, [(x, target)] = copy.deepcopy(model), new_batches(1, mesh.device_type)
    loss_of(alone(x), target).backward()
    try:
        split_backward(model, x, target)
    except RuntimeError as error:
        if torch.__version__ < "2.16" and "_input_metadata" in str(error):
            return
        raise
    assert_gradients(model, alone, SAME_BYTES)


def test_a_zero_bubble_stage_that_ends_in_fp8_is_right_or_raises(four_ranks):
    four_ranks.run(ending_in_fp8_case)
