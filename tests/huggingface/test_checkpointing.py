"""A model's own gradient checkpointing, against the same converted model without it."""

import copy
import functools

import pytest
import torch
from common import RECIPES, assert_same_bits, count_gemms, nodes_behind, through_torch_save
from tiny_models import build, convert, tokens, transformers
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import CheckpointError, checkpoint, create_selective_checkpoint_contexts

import transformer_engine_torch as te

IN_PLAN, AS_GRAPH, BY_TORCH = "recomputed in its plan", "recomputed as a graph", "recomputed by torch, since "
LAYERS = 2


def step(model, padded=False, autocasts=False):
    """The loss, every gradient, and the next random draw."""
    torch.manual_seed(1)
    ids = tokens(model.device)
    mask = torch.ones_like(ids).tril(5) if padded else None
    labels = ids if mask is None else ids.masked_fill(mask == 0, -100)
    model.train().zero_grad()
    with torch.autocast(ids.device.type, torch.bfloat16, autocasts):
        loss = model(ids, attention_mask=mask, labels=labels, use_cache=False).loss
    loss.backward()
    gradients = [parameter.grad for parameter in model.parameters() if parameter.requires_grad]
    return [loss, *gradients, torch.rand(3, device=ids.device)]


def checkpointed(model, **options):
    model = copy.deepcopy(model)
    model.gradient_checkpointing_enable(options or None)
    return model


def ways(model):
    return list(te.report(model).checkpointing.values())


def assert_changes_nothing(model, twin, way, repeated=None, **options):
    """`repeated` is the number of GEMMs that a block runs again."""
    found = []
    counts = [count_gemms(lambda own=own: found.append(step(own, **options))) for own in (twin, model)]
    assert_same_bits(*found)
    assert [own[: len(way)] for own in ways(twin)] == [way] * LAYERS
    assert repeated is None or counts[0] - counts[1] == repeated * LAYERS


def kept_bytes(model):
    """Of what the blocks allocate in forward and have not freed when it returns, on the CPU."""
    ids = tokens(length=128)
    for _ in range(2):
        with torch.profiler.profile(profile_memory=True) as profile:
            output = model.train().base_model(ids, use_cache=False)
        kept = sum(event.self_cpu_memory_usage for event in profile.events())
        del output
    return kept


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("family", ["llama", "qwen3", "gpt2"])
def test_a_block_that_is_one_plan_recomputes_itself(device, family, reentrant, monkeypatch):
    model = convert(build(family, device))
    twin = checkpointed(model, use_reentrant=reentrant)
    monkeypatch.setattr(torch.autograd.graph.saved_tensors_hooks, "__enter__", None)
    assert_changes_nothing(model, twin, IN_PLAN, 3, autocasts=family == "qwen3")
    nodes = nodes_behind(twin(tokens(device), use_cache=False).logits)
    assert nodes.count("RecomputedLayersBackward") == LAYERS
    assert f"[0-1]: {IN_PLAN}\n" in str(te.report(twin))
    twin.gradient_checkpointing_disable()
    assert ways(twin) == []


@pytest.mark.parametrize(("family", "way"), [("qwen3", IN_PLAN), ("qwen3_moe", AS_GRAPH)])
def test_a_batch_whose_padding_is_skipped(device, family, way):
    model = convert(build(family, device), fuse_loss=True)
    twin = checkpointed(model)
    assert_changes_nothing(model, twin, way, 3, padded=True, autocasts=True)
    assert te.report(twin).padding == te.report(model).padding
    assert not te.report(twin).padding.startswith("not skipped")


@pytest.mark.parametrize("recipe", ["delayed", "block"])
def test_other_recipes_over_several_steps(device, recipe):
    model = convert(build("llama", device), RECIPES[recipe])
    twin = checkpointed(model)
    for _ in range(3):
        assert_changes_nothing(model, twin, IN_PLAN, 3)
        for own in model, twin:
            torch.optim.SGD(own.parameters(), 1.0).step()


@pytest.mark.parametrize(("is_stored", "dropout"), [(False, 0.3), (True, 0.0), (True, 0.3)])
def test_lora(device, is_stored, dropout):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules="all-linear", lora_dropout=dropout, init_lora_weights=False)
    model = convert(peft.get_peft_model(build("llama", device).bfloat16(), config))
    model = te.quantize_frozen(model) if is_stored else model
    assert_changes_nothing(model, checkpointed(model), IN_PLAN, autocasts=True)


@pytest.mark.parametrize(
    ("family", "changes", "repeated"),
    [
        ("qwen3_moe", {}, 3),
        ("llama", {"attention_dropout": 0.2}, 3),
        ("gpt2", {"resid_pdrop": 0.2}, 3),
    ],
)
def test_a_block_of_several_plans_is_recomputed_as_a_graph(device, family, changes, repeated):
    model = convert(build(family, device, **changes))
    model.set_attn_implementation("eager")
    assert_changes_nothing(model, checkpointed(model), AS_GRAPH, repeated, padded=True)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_a_block_keeps_little_more_than_its_input(family):
    models = [
        convert(checkpointed(build(family, num_hidden_layers=count, hidden_size=256))) for count in (2, 3)
    ]
    assert 1 <= (kept_bytes(models[1]) - kept_bytes(models[0])) / (2 * 128 * 256 * 4) < 1.1


@pytest.mark.cuda
@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_peak_is_below_the_plain_checkpointed_models(family, dtype):
    sizes = {"hidden_size": 512, "intermediate_size": 1536, "head_dim": 128, "num_hidden_layers": 24}
    plain, ids, peaks = checkpointed(build(family, "cuda", **sizes).to(dtype)), tokens("cuda", 1024), []
    for model in (convert(copy.deepcopy(plain)), plain):
        for _ in range(2):
            model.train().zero_grad()
            torch.cuda.reset_peak_memory_stats()
            held = torch.cuda.memory_allocated()
            with torch.autocast("cuda", torch.bfloat16):
                loss = model(ids, labels=ids, use_cache=False).loss
            loss.backward()
        peaks.append(torch.cuda.max_memory_allocated() - held)
    assert peaks[0] <= peaks[1]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_hook_inside_leaves_the_block_to_torch_while_it_lasts(reentrant):
    model = convert(build("llama"))
    twin, calls = checkpointed(model, use_reentrant=reentrant), []

    def hook(module, args, output):
        calls.append(module)
        return output.sin()

    assert_changes_nothing(model, twin, IN_PLAN)
    blocks = [*model.model.layers, *twin.model.layers]
    handles = [block.self_attn.o_proj.register_forward_hook(hook) for block in blocks]
    assert_changes_nothing(model, twin, BY_TORCH + "self_attn.o_proj is hooked", 6 if reentrant else 5)
    assert len(calls) == 3 * LAYERS
    for handle in handles:
        handle.remove()
    assert_changes_nothing(model, twin, IN_PLAN)


def test_a_graph_break_leaves_the_block_to_torch():
    calls = []

    class Noting(torch.nn.SiLU):
        def forward(self, x):
            calls.append(x.sum().item())
            return super().forward(x)

    model = build("llama")
    for block in model.model.layers:
        block.mlp.act_fn = Noting()
    assert_changes_nothing(convert(model), checkpointed(model), BY_TORCH + "Dynamo stops at")
    assert len(calls) == 3 * LAYERS


@pytest.mark.parametrize("mode", ["autocast", "in place"])
def test_a_graph_with_effects(mode):
    class Block(transformers.modeling_layers.GradientCheckpointingLayer):
        def __init__(self):
            super().__init__()
            self.up, self.down = torch.nn.Linear(64, 64), torch.nn.Linear(64, 64)

        def forward(self, x):
            if mode == "autocast":
                with torch.autocast("cpu", torch.bfloat16), sdpa_kernel(SDPBackend.MATH):
                    return self.down(self.up(x).sin()).float()
            hidden = x.cos() + 1
            hidden += self.up(hidden)
            return self.down(hidden)

    block, x, found = convert(Block()), torch.randn(5, 64, requires_grad=True), []
    block._gradient_checkpointing_func = functools.partial(checkpoint, use_reentrant=False)
    for block.gradient_checkpointing in False, True:
        found.append(torch.autograd.grad(block(x).square().sum(), [x, *block.parameters()]))
    assert_same_bits(*found)
    assert ways(block) == [AS_GRAPH]
    block.gradient_checkpointing = False
    y = checkpoint(block, x, use_reentrant=False)
    assert_same_bits(torch.autograd.grad(y.square().sum(), [x, *block.parameters()]), found[0])
    assert torch.backends.cuda.flash_sdp_enabled()
    assert (torch.autocast_increment_nesting(), torch.autocast_decrement_nesting()) == (1, 0)


def test_a_checkpoint_inside_a_checkpointed_block():
    class Checkpointed(torch.nn.Sequential):
        def forward(self, x):
            return checkpoint(self[0], x, use_reentrant=False)

    model = convert(build("llama"))
    for block in model.model.layers:
        block.mlp = Checkpointed(block.mlp)
    assert_changes_nothing(model, checkpointed(model), BY_TORCH)


def test_a_block_that_changes_before_backward_raises():
    model, ids = checkpointed(convert(build("llama"))).train(), tokens()
    block = model.model.layers[0]
    block.self_attn.register_forward_hook(lambda *arguments: None)
    loss = model(ids, labels=ids, use_cache=False).loss
    block.mlp.act_fn = torch.nn.ReLU()
    with pytest.raises(CheckpointError, match="other layers in backward"):
        loss.backward()


def test_a_function_of_the_users_own_is_called():
    model, calls = convert(build("llama")), []
    twin = checkpointed(model)

    def own(function, *args):
        calls.append(function)
        return checkpoint(function, *args, use_reentrant=False)

    twin._set_gradient_checkpointing(True, own)
    assert_changes_nothing(model, twin, "recomputed by a checkpoint function of your own")
    assert len(calls) == LAYERS
    assert twin.model.layers[0]._gradient_checkpointing_func is own


def test_offloading_sees_each_blocks_input_and_no_weight_of_a_block():
    model, packed = checkpointed(convert(build("llama"))), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: packed.append(tensor) or tensor, lambda t: t
    ):
        found = step(model)
    assert ways(model) == [BY_TORCH + "saved-tensor hooks are active"] * LAYERS
    assert not set(map(id, packed)) & set(map(id, model.model.layers.parameters()))
    assert_same_bits(found, step(model))


def test_a_pre_hook_runs_as_often_as_in_the_plain_model():
    plain, calls = checkpointed(build("llama")), []
    models = plain, convert(copy.deepcopy(plain))
    for model in models:
        model.model.layers[0].register_forward_pre_hook(lambda block, args: calls.append(block))
        step(model)
    assert calls.count(models[0].model.layers[0]) == calls.count(models[1].model.layers[0])


def test_the_selective_policy_is_followed_once_trainer_has_pickled_it(tmp_path):
    pytest.importorskip("accelerate")
    policy = functools.partial(create_selective_checkpoint_contexts, list(te.PRODUCT_OPS))
    options = {"use_reentrant": False, "context_fn": policy}
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, gradient_checkpointing_kwargs=options)
    model = convert(build("llama"))
    twin = checkpointed(model, **through_torch_save(arguments).gradient_checkpointing_kwargs)
    assert_changes_nothing(model, twin, "recomputed by a checkpoint function of your own", 0)


def test_copies_and_the_reverted_model_hold_torchs_function():
    model = convert(checkpointed(build("llama"), use_reentrant=True))
    block = model.model.layers[0]
    assert block._gradient_checkpointing_func.keywords == {"use_reentrant": True}
    block._gradient_checkpointing_func = model.model.layers[1]._gradient_checkpointing_func
    step(copied := through_torch_save(convert(build("llama"))))
    assert not hasattr(copied.model.layers[0], "_gradient_checkpointing_func")
    function = te.revert(model).model.layers[0]._gradient_checkpointing_func
    assert (type(function), function.func) == (functools.partial, checkpoint)


@pytest.mark.heavy
@pytest.mark.parametrize("how", ["block.compile", "block", "forward", "model"])
def test_a_compiled_block_is_still_checkpointed(how):
    plain = checkpointed(build("llama", num_hidden_layers=3))
    model = convert(copy.deepcopy(plain))
    blocks = model.model.layers
    for index, block in enumerate(blocks):
        if how == "block":
            blocks[index] = torch.compile(block, backend="aot_eager")
        elif how == "forward":
            block.forward = torch.compile(block.forward, backend="aot_eager")
        elif how == "block.compile":
            block.compile(backend="aot_eager")
    if how == "model":
        model.model.compile(backend="aot_eager")
    assert kept_bytes(model) <= kept_bytes(plain)
