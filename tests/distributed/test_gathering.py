"""`gather_in_fp8`, against the same sharded model without it: the same bits, from half the bytes."""

import copy
import warnings
from collections import Counter

import pytest
import torch
from common import RECIPES, assert_same_bits
from torch import nn
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.utils._python_dispatch import TorchDispatchMode

import transformer_engine_torch as te
from transformer_engine_torch._huggingface.level import level

transformers = pytest.importorskip("transformers", minversion="5")

pytestmark = pytest.mark.heavy

BFLOAT16 = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
CONFIGS = {
    "uneven": (
        "llama",
        {"hidden_size": 48, "intermediate_size": 77, "num_attention_heads": 3, "num_key_value_heads": 1},
    ),
    "llama": ("llama", {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 2}),
    "gpt2": (
        "gpt2",
        {
            "n_embd": 256,
            "n_head": 2,
            "n_inner": 256,
            "resid_pdrop": 0.0,
            "embd_pdrop": 0.0,
            "attn_pdrop": 0.0,
        },
    ),
    "moe": (
        "qwen3_moe",
        {
            "hidden_size": 256,
            "num_attention_heads": 2,
            "num_key_value_heads": 2,
            "num_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 72,
        },
    ),
}


def blocks_of(model):
    return next(each for each in model.modules() if isinstance(each, nn.ModuleList))


def sharded(mesh, model, **options):
    for block in blocks_of(model):
        fully_shard(block, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def converted(mesh, name, recipe):
    family, sizes = CONFIGS[name]
    config = transformers.AutoConfig.for_model(
        family, vocab_size=50, num_hidden_layers=2, use_cache=False, **sizes
    )
    model = transformers.AutoModelForCausalLM.from_config(config).to(mesh.device_type).train()
    return te.convert(model, RECIPES[recipe], min_features=1)


def twins(mesh, name, recipe="current", **options):
    model = converted(mesh, name, recipe)
    ours, plain = (sharded(mesh, each, **options) for each in (copy.deepcopy(model), model))
    return te.gather_in_fp8(ours), plain


def loss_of(mesh, model, seed=0):
    ids = torch.randint(50, (2, 9), generator=torch.Generator().manual_seed(seed + 10 * mesh.get_rank()))
    return model(ids.to(mesh.device_type), labels=ids.to(mesh.device_type)).loss


def train(mesh, model, accumulates=False, optimizer=None):
    """Two steps of two batches, in which the weights grow. Gives each loss, and each shard."""
    optimizer, losses = optimizer or torch.optim.AdamW(model.parameters(), 0.05, fused=True), []
    for seed in range(4):
        model.set_requires_gradient_sync(seed % 2 == 1 or not accumulates)
        losses.append(loss_of(mesh, model, seed))
        losses[-1].backward()
        if seed % 2:
            optimizer.step()
            optimizer.zero_grad()
    return [*losses, *[each.to_local() for each in model.parameters()]]


def notes(model):
    return [each.reason.rpartition("; ")[2] for each in te.report(model) if each.converted]


def same_bits_case(mesh, name, recipe, way):
    options = {"mp_policy": BFLOAT16} if way == "mixed" else {"reshard_after_forward": way != "kept"}
    models = twins(mesh, name, recipe, **options)
    assert set(notes(models[0])) == {"gathered in FP8"}
    for model in models:
        if way == "checkpointed":
            model.gradient_checkpointing_enable({"use_reentrant": False})
        for block in blocks_of(model) if way == "compiled" else ():
            block.compile(backend="aot_eager", fullgraph=False)
    assert_same_bits(*[train(mesh, each, accumulates=way == "accumulated") for each in models])


@pytest.mark.parametrize(
    ("name", "recipe", "way"),
    [
        *[
            ("uneven", "current", way)
            for way in ("resharded", "kept", "mixed", "accumulated", "checkpointed", "compiled")
        ],
        ("uneven", "delayed", "resharded"),
        ("llama", "block", "mixed"),
        *[(name, recipe, "resharded") for name in ("gpt2", "moe") for recipe in ("current", "block")],
    ],
)
def test_training_gives_the_same_bits(ranks, name, recipe, way):
    ranks.run(same_bits_case, name, recipe, way)


def token_scaling_case(mesh):
    rows, whole = te.Format(block=(1, None), scale="pow2"), te.Format()
    gradients = te.Format(torch.float8_e5m2), whole
    model = converted(mesh, "uneven", "token")
    twin = te.convert(
        copy.deepcopy(model), te.FormatRecipe((rows, whole), gradients, gradients), min_features=1
    )
    ours, plain = te.gather_in_fp8(sharded(mesh, model)), sharded(mesh, twin)
    assert set(notes(ours)) == {"gathered in FP8"}
    assert_same_bits(train(mesh, ours), train(mesh, plain))


def test_under_token_scaling_a_weight_travels_with_one_scale(ranks):
    ranks.run(token_scaling_case)


def replicas_case(mesh, name):
    replicas = init_device_mesh(mesh.device_type, (mesh.size(), 1), mesh_dim_names=("replicate", "shard"))
    same_bits_case(replicas, name, "block", "resharded")


@pytest.mark.parametrize("name", ["llama", "moe"])
def test_blocks_on_a_lone_shard(ranks, name):
    ranks.run(replicas_case, name)


class Traffic(TorchDispatchMode):
    """The bytes that this rank hands to all-gathers, and the sizes of its all-reduces."""

    def __init__(self):
        super().__init__()
        self.gathered, self.reduced, self.operators = 0, [], Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.operators[op._opname] += 1
        if op.namespace == "c10d" and "gather" in op._opname:
            self.gathered += args[1].nbytes
        if op.namespace == "c10d" and "allreduce" in op._opname:
            self.reduced.append(args[0][0].nbytes)
        return op(*args, **(kwargs or {}))


def traffic_case(mesh, recipe):
    counts = []
    for model in twins(mesh, "llama", recipe, mp_policy=BFLOAT16):
        with Traffic() as traffic:
            loss_of(mesh, model).backward()
        counts.append(traffic)
    assert counts[0].reduced == ([4 * 4] * 2 if recipe == "current" else [])
    assert counts[0].operators["dequantize"] == 0
    assert mesh.size() == 1 or 0.5 < counts[0].gathered / counts[1].gathered < 0.51


@pytest.mark.parametrize("recipe", ["current", "block"])
def test_half_the_bytes_and_one_small_all_reduce_for_a_group(ranks, recipe):
    ranks.run(traffic_case, recipe)


def extremes_case(mesh, change):
    """With one row, a rank has none."""
    layer = te.Linear(40, 1 if change == "empty" else 6, device=mesh.device_type, recipe=RECIPES["current"])
    if change != "empty":
        layer.weight.data[-1] *= {"outlier": 100, "NaN": -torch.nan, "zeros": 0}[change]
    x = torch.randn(5, 40, device=mesh.device_type)
    expected = layer(x)
    te.gather_in_fp8(fully_shard(layer, mesh=mesh))
    torch.testing.assert_close(layer(x), expected, rtol=0, atol=0, equal_nan=True)
    assert notes(layer) == ["gathered in FP8"]


@pytest.mark.parametrize("change", ["empty", "outlier", "NaN", "zeros"])
def test_a_shard_that_is_unlike_the_others(ranks, change):
    ranks.run(extremes_case, change)


def loading_case(mesh, folder):
    ours, plain = twins(mesh, "uneven")
    optimizers = [torch.optim.AdamW(each.parameters(), 0.05) for each in (ours, plain)]
    loss_of(mesh, ours).backward()
    ours.zero_grad()
    train(mesh, plain, optimizer=optimizers[1])
    checkpoint.save(dict(enumerate(get_state_dict(plain, optimizers[1]))), checkpoint_id=folder)
    state = dict(enumerate(get_state_dict(ours, optimizers[0])))
    checkpoint.load(state, checkpoint_id=folder)
    set_state_dict(ours, optimizers[0], model_state_dict=state[0], optim_state_dict=state[1])
    assert_same_bits(train(mesh, ours, optimizer=optimizers[0]), train(mesh, plain, optimizer=optimizers[1]))
    fresh = twins(mesh, "uneven")[0]
    fresh.load_state_dict({key: each.clone() for key, each in plain.state_dict().items()}, assign=True)
    assert_same_bits(loss_of(mesh, fresh), loss_of(mesh, plain))
    assert set(notes(fresh)) == {"gathered in FP8"}


def test_no_scale_outlives_a_load(ranks, tmp_path):
    ranks.run(loading_case, str(tmp_path))


def refill(model, device):
    state = {key: each.clone() for key, each in model.state_dict().items()}
    buffers = [each.clone() for each in model.buffers()]
    model.to_empty(device=device).load_state_dict(state)
    for buffer, values in zip(model.buffers(), buffers, strict=True):
        buffer.copy_(values)


MOVES = {
    "to": lambda model, device: model.to(device),
    "float": lambda model, device: model.float(),
    "a block": lambda model, device: blocks_of(model)[0].to(device),
    "a part of a block": lambda model, device: blocks_of(model)[0].mlp.to(device),
    "to_empty": refill,
}


def assert_gathers_in_fp8(mesh, model):
    weights = []
    hook = blocks_of(model)[0].mlp.down_proj.register_forward_pre_hook(
        lambda layer, inputs: weights.append(layer.weight)
    )
    loss_of(mesh, model).backward()
    hook.remove()
    assert weights[0].codes.dtype == torch.float8_e4m3fn
    assert set(notes(model)) == {"gathered in FP8"}


def moving_case(mesh, name, recipe, reshards):
    """Each move comes before the first forward, after training, and after a forward without a backward."""
    for move in MOVES.values():
        models, results = twins(mesh, name, recipe, reshard_after_forward=reshards), []
        for model in models:
            move(model, mesh.device_type)
            train(mesh, model)
            move(model, mesh.device_type)
            with torch.no_grad():
                loss_of(mesh, model)
            move(model, mesh.device_type)
            results.append(train(mesh, model))
        assert_same_bits(*results)
        assert_gathers_in_fp8(mesh, models[0])


@pytest.mark.parametrize(
    ("name", "recipe", "reshards"), [("uneven", "current", False), ("llama", "block", True)]
)
def test_moving_the_model_afterwards(ranks, name, recipe, reshards):
    ranks.run(moving_case, name, recipe, reshards)


def late_setup_case(mesh):
    """Gathering begins on the meta device, and the dtype changes after it too."""
    plain = sharded(mesh, converted(mesh, "uneven", "current")).bfloat16()
    ours = te.gather_in_fp8(sharded(mesh, converted(mesh, "uneven", "current").to("meta")))
    ours.to_empty(device=mesh.device_type).bfloat16().load_state_dict(plain.state_dict())
    for buffer, values in zip(ours.buffers(), plain.buffers(), strict=True):
        buffer.copy_(values)
    assert_same_bits(train(mesh, ours), train(mesh, plain))
    assert_gathers_in_fp8(mesh, ours)


def test_materializing_and_casting_afterwards(ranks):
    ranks.run(late_setup_case)


def misfits_case(mesh):
    for name, recipe, options, cause in [
        ("uneven", "block", {}, "do not divide"),
        ("uneven", "row", {}, "its recipe has neither"),
        ("uneven", "current", {"offload_policy": CPUOffloadPolicy(pin_memory=False)}, "is offloaded"),
    ]:
        with pytest.warns(UserWarning, match="found no weight"):
            models = twins(mesh, name, recipe, **options)
        assert all(each.startswith("not gathered in FP8: ") and cause in each for each in notes(models[0]))
        assert_same_bits(*[loss_of(mesh, each) for each in models])
    model = converted(mesh, "uneven", "current")
    attentions = [each.self_attn for each in blocks_of(model)]
    attentions[0].v_proj.weight = attentions[0].k_proj.weight
    attentions[1].v_proj.register_forward_hook(lambda module, arguments, y: 2 * y)
    ours, plain = te.gather_in_fp8(sharded(mesh, copy.deepcopy(model))), sharded(mesh, model)
    causes = [each.partition(": ")[2].partition(",")[0] for each in notes(ours)]
    assert causes == ["a weight that is merged with it is not", *["its weight is tied"] * 2, *[""] * 11]
    assert_same_bits(train(mesh, ours), train(mesh, plain))


def test_what_does_not_fit_is_gathered_as_before(ranks):
    ranks.run(misfits_case)


def preference_case(mesh):
    model = te.convert(converted(mesh, "uneven", "current"), min_features=1)
    attention = blocks_of(model)[0].self_attn
    attention.v_proj.weight = attention.k_proj.weight
    level(te.gather_in_fp8(sharded(mesh, model)))
    recipes = [type(row.recipe) for row in te.report(model) if row.converted]
    assert recipes == [te.Float8Backward] * 3 + [te.Float8TokenScaling] * 11


def test_only_gathered_weights_keep_an_fp8_forward_in_preference_training(ranks):
    ranks.run(preference_case)


def changes_case(mesh):
    ours, plain = twins(mesh, "llama")

    def check(note):
        assert all((each == "gathered in FP8") == note for each in notes(ours))
        assert_same_bits(*[loss_of(mesh, each).detach() for each in (ours, plain)])

    check(True)
    errors = [
        te.diagnose(each, lambda each=each: loss_of(mesh, each))[0].output_error for each in (ours, plain)
    ]
    assert errors[0] == errors[1]
    check(True)
    with pytest.warns(UserWarning, match="call te.gather_in_fp8 again"):
        te.convert(ours, RECIPES["block"], min_features=1)
    te.convert(plain, RECIPES["block"], min_features=1)
    check(False)
    te.gather_in_fp8(te.gather_in_fp8(ours))
    check(True)
    ours.set_requires_gradient_sync(False)
    loss_of(mesh, ours).backward()
    with pytest.raises(RuntimeError, match="has not reduced"):
        te.revert(ours)
    ours.set_requires_gradient_sync(True)
    loss_of(mesh, ours).backward()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        te.revert(ours), te.revert(plain)
    check(False)


def test_convert_revert_and_diagnose_afterwards(ranks):
    ranks.run(changes_case)


def lora_case(mesh):
    import peft

    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(converted(mesh, "uneven", "current"), config)
    ours, plain = te.gather_in_fp8(sharded(mesh, copy.deepcopy(model))), sharded(mesh, model)
    assert set(notes(ours)) == {"gathered in FP8"}
    assert_same_bits(train(mesh, ours), train(mesh, plain))
    blocks_of(ours)[0].mlp.down_proj.base_layer.recipe = RECIPES["block"]
    with pytest.raises(RuntimeError, match="recipe has changed"):
        loss_of(mesh, ours)


def test_under_adapters(ranks):
    pytest.importorskip("peft")
    ranks.run(lora_case)


def test_a_model_that_is_not_sharded_is_refused():
    with pytest.raises(ValueError, match="call fully_shard first"):
        te.gather_in_fp8(te.Linear(8, 8))


def adapted_experts_case(mesh):
    """PEFT adds the adapters to the gathered weights, which must not be rounded again."""
    import peft

    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    model = converted(mesh, "moe", "block")
    peft.inject_adapter_in_model(config, model)
    ours, plain = (sharded(mesh, each) for each in (copy.deepcopy(model), model))
    assert set(notes(te.gather_in_fp8(ours))) == {"gathered in FP8"}
    assert_same_bits(train(mesh, ours), train(mesh, plain))


def test_experts_with_adapters(ranks):
    pytest.importorskip("peft")
    ranks.run(adapted_experts_case)
