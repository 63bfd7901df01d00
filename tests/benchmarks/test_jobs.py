"""The whole-job benchmark's parts, on tiny models. Nothing here is timed."""

import copy
import dataclasses
import gc
import inspect
import io
import statistics
import sys
import weakref
from functools import partial

import pytest
import torch
from torch.nn.attention.varlen import varlen_attn

import transformer_engine_torch as te
from benchmarks import generation
from benchmarks.jobs import (
    batches,
    compiling,
    contenders,
    definitions,
    flat,
    kernels,
    tables,
    training,
    worker,
)
from benchmarks.jobs.__main__ import possible_runs
from benchmarks.jobs.contenders import CONTENDERS
from benchmarks.jobs.definitions import JOBS
from benchmarks.jobs.processes import Worker

pytest.importorskip("transformers", minversion="5")
pytest.importorskip("peft")

TINY = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "moe_intermediate_size": 32,
    "vocab_size": 96,
    "image_size": 32,
    "sliding_window": 24,
}
FEW = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "num_experts": 8}
TINY_WAN = {"attention_head_dim": 16, "ffn_dim": 64, "text_dim": 32}
TINY_FLUX = {"joint_attention_dim": 32, "pooled_projection_dim": 32, "axes_dims_rope": (4, 6, 6)}
KINDS = [name for name in JOBS if name == "packed-window" or name not in definitions.SHAPE_JOBS]
RAGGED = [name for name in KINDS if JOBS[name].is_ragged]
needs_varlen = pytest.mark.skipif(not flat.IS_SUPPORTED, reason="needs torch 2.11")


def tiny(name):
    job = JOBS[name]
    pytest.importorskip(job.modules[0])
    config = {key: (TINY | FEW | TINY_WAN | TINY_FLUX).get(key, value) for key, value in job.config.items()}
    rows, length = (min(job.rows, 4), 96) if job.is_ragged else (2, 8)
    latent = (1, 4, 8)[-len(job.latent) :]
    return dataclasses.replace(job, config=config, rows=rows, length=length, packed_length=160, latent=latent)


@pytest.mark.parametrize("name", KINDS)
def test_each_job_trains_converted(name):
    job = tiny(name)
    ours = dataclasses.replace(CONTENDERS["ours"], change=lambda model: te.convert(model, min_features=16))
    model = contenders.prepare(definitions.build_model(job, "cpu", layers=1), job, ours)
    before = [parameter.detach().clone() for parameter in model.parameters()]
    step = training.training_step(model, job, "cpu", ours.our_adamw)
    assert step(training.feed(job, ours, "cpu", 1)[0]).isfinite()
    changed = {
        name for (name, now), old in zip(model.named_parameters(), before, strict=True) if (now != old).any()
    }
    assert changed
    assert all("lora" in name for name in changed) == job.lora
    assert job.lora or {parameter.dtype for parameter in before} == {job.dtype}
    assert any(layer.converted for layer in te.report(model))
    assert any("LoRA; stored in FP8" in layer.reason for layer in te.report(model)) == job.lora


def test_the_peers_change_both_kinds_of_flux_block():
    model = definitions.build_model(tiny("flux-blocks"), "cpu", layers=2)
    assert list(compiling.blocks_of(model)) == [*model.transformer_blocks, *model.single_transformer_blocks]


@pytest.mark.parametrize(("name", "has_cudnn"), [("flux-blocks", False), ("wan-1.3b", True)])
@pytest.mark.parametrize("contender", ["compiled", "ours"])
def test_all_contenders_of_a_job_get_the_same_attention(name, has_cudnn, contender, monkeypatch, request):
    pytest.importorskip(JOBS[name].modules[0])
    flags, seen = torch.backends.cuda, []
    request.addfinalizer(partial(flags.enable_cudnn_sdp, flags.cudnn_sdp_enabled()))
    for stage in ("rehearse", "measure"):
        monkeypatch.setattr(worker, stage, lambda *_: seen.append(flags.cudnn_sdp_enabled()) or {})
    monkeypatch.setattr(sys, "argv", ["worker", name, contender, "--rehearse"])
    monkeypatch.setattr(sys, "stdin", io.StringIO(worker.GO))
    worker.main()
    assert seen == [has_cudnn, has_cudnn]


def test_a_step_averages_its_microbatches_and_clips(monkeypatch):
    job = tiny("pretrain-1b")
    (microbatches,) = batches.make_steps(job, "cpu", 1)
    model = definitions.build_model(job, "cpu", layers=1)
    twin, seen = copy.deepcopy(model), []
    monkeypatch.setattr(torch.optim.AdamW, "step", lambda _: seen.extend(p.grad for p in model.parameters()))
    loss = training.training_step(model, job, "cpu")(microbatches)
    ids = torch.cat([batch["input_ids"] for batch in microbatches])
    with torch.autocast("cpu", torch.bfloat16):
        expected = twin(ids, labels=ids).loss
    grads = torch.nn.utils.parameters_to_vector(torch.autograd.grad(expected, list(twin.parameters())))
    assert len(ids) == 8
    assert grads.norm() > 1.1
    torch.testing.assert_close(loss, expected, rtol=1e-3, atol=0)
    assert (torch.nn.utils.parameters_to_vector(seen) - grads / grads.norm()).norm() < 0.02


@pytest.mark.parametrize(("name", "max_norm"), [("pretrain-1b", 1.0), ("vit-l", None)])
def test_our_adamw_clips_the_real_jobs_itself(monkeypatch, name, max_norm):
    job, seen = tiny(name), []
    monkeypatch.setattr(te.optim.AdamW, "step", lambda optimizer: seen.append(optimizer.max_grad_norm))
    monkeypatch.delattr(torch.nn.utils, "clip_grad_norm_")
    step = training.training_step(definitions.build_model(job, "cpu", layers=1), job, "cpu", our_adamw=True)
    step(batches.make_steps(job, "cpu", 1)[0])
    assert seen == [max_norm]


def test_chats_are_padded_and_labelled_as_defined():
    steps = batches.make_steps(JOBS["chat-1.7b"], "cpu", 100)
    lengths = []
    for (batch,) in steps:
        assert batch["attention_mask"][:, -1].any()
        for ids, mask, labels in zip(
            batch["input_ids"], batch["attention_mask"], batch["labels"], strict=True
        ):
            length = int(mask.sum())
            prompt = -(-3 * length // 10)
            assert mask[:length].all()
            assert labels.tolist() == [-100] * prompt + ids[prompt:length].tolist() + [-100] * (
                len(ids) - length
            )
            lengths.append(length)
    assert len(lengths) == 800
    assert max(lengths) == 1024
    assert all(length % 16 == 0 for length in lengths)
    assert statistics.median(lengths) == pytest.approx(410, rel=0.1)


@pytest.mark.parametrize("name", RAGGED)
def test_every_step_has_new_lengths_and_every_process_the_same(name):
    first, second = (training.feed(JOBS[name], CONTENDERS["flat"], "cpu", 11) for _ in range(2))
    assert len({tuple(batch["cu_seq_lens_q"].tolist()) for (batch,) in first}) == 11
    for (batch,), (again,) in zip(first, second, strict=True):
        assert torch.equal(batch["input_ids"], again["input_ids"])
        assert batch["cu_seq_lens_q"].diff().max() <= batch["max_length_q"]
        assert batch["input_ids"].numel() % 16 == 0
        assert JOBS[name].layout == "padded" or batch["input_ids"].shape == (1, 8192)


def plain_varlen(query, key, value, starts, _starts, _max_q, _max_k, *, scale, window_size, **_):
    assert window_size[1] == 0
    assert query.dtype == key.dtype == value.dtype == torch.bfloat16
    tokens = torch.arange(len(query))
    chats = (tokens[:, None] >= starts).sum(1)
    mask = (chats[:, None] == chats) & (tokens[:, None] >= tokens)
    mask = mask if window_size[0] < 0 else mask.triu(-window_size[0])
    heads = [tensor.transpose(0, 1) for tensor in (query, key, value)]
    output = torch.nn.functional.scaled_dot_product_attention(*heads, mask, scale=scale, enable_gqa=True)
    return output.transpose(0, 1)


def checked_plain_varlen(*arguments, **options):
    inspect.signature(varlen_attn).bind(*arguments, **options)
    return plain_varlen(*arguments, **options)


def loss_and_grads(job, contender, device):
    (batch,) = training.feed(job, contender, device, 1)[0]
    torch.manual_seed(0)
    model = contenders.prepare(definitions.build_model(job, device, layers=2), job, contender)
    with torch.autocast(device, torch.bfloat16):
        loss = training.loss_of(model, batch)
    loss.backward()
    return loss, torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])


@needs_varlen
@pytest.mark.parametrize("name", RAGGED)
def test_flat_and_fed_compute_the_same(name, device, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(flat, "varlen_attn", checked_plain_varlen)
    loss, grads = loss_and_grads(tiny(name), contenders.Contender(flat=True), device)
    fed_loss, fed_grads = loss_and_grads(tiny(name), CONTENDERS["bfloat16"], device)
    torch.testing.assert_close(loss, fed_loss, rtol=3e-4, atol=0)
    assert (grads - fed_grads).norm() < 0.03 * fed_grads.norm()


@pytest.fixture
def cheap_compiler(monkeypatch):
    compile_ = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda f, dynamic, **_: compile_(f, dynamic=dynamic, backend="aot_eager")
    )
    torch.compiler.reset()
    compiling.counters.clear()
    with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=False):  # Restores it.
        yield
    torch.compiler.reset()


@needs_varlen
@pytest.mark.heavy
@pytest.mark.usefixtures("cheap_compiler")
@pytest.mark.parametrize("name", ["chat-1.7b", "packed-1.7b"])
def test_a_rehearsal_leaves_nothing_to_compile_for_new_lengths(name, monkeypatch):
    monkeypatch.setattr(flat, "varlen_attn", plain_varlen)
    job, contender = tiny(name), CONTENDERS["flat"]
    training.rehearse(name, job, contender, "cpu")
    with compiling.watch(strict=True) as record:
        loss, grads = loss_and_grads(job, contender, "cpu")
        model = contenders.prepare(definitions.build_model(job, "cpu", layers=2), job, contender)
        step = training.training_step(model, job, "cpu")
        assert all(step(microbatches).isfinite() for microbatches in training.feed(job, contender, "cpu", 6))
    assert (record["graphs"], record["graph breaks"]) == (2, 0)
    fed_loss, fed_grads = loss_and_grads(job, CONTENDERS["bfloat16"], "cpu")
    torch.testing.assert_close(loss, fed_loss, rtol=3e-4, atol=0)
    assert (grads - fed_grads).norm() < 0.03 * fed_grads.norm()


@pytest.mark.heavy
@pytest.mark.usefixtures("cheap_compiler")
def test_a_peer_that_recompiles_or_runs_eagerly_fails():
    double = torch.compile(lambda x: 2 * x, dynamic=False)
    with pytest.raises(RuntimeError, match="'graphs': 0"), compiling.watch(strict=True):
        pass
    double(torch.ones(2))
    with pytest.raises(RuntimeError, match="while timed': 1"), compiling.watch(strict=True):
        double(torch.ones(3))
    torch.compile(lambda x: (torch._dynamo.graph_break(), x + 1), dynamic=False)(torch.ones(2))
    with pytest.raises(RuntimeError, match="breaks': 1"), compiling.watch(strict=True, whole_graphs=True):
        pass
    with torch._dynamo.config.patch(recompile_limit=2):
        double(torch.ones(4))
    with pytest.raises(RuntimeError, match="limit': 1"), compiling.watch(strict=True):
        double(torch.ones(4))


def test_a_worker_that_dies_or_hangs_reports_why():
    def outcome(then, timeout):
        program = f"import sys; print('noise\\n{worker.REPLY}{{}}', flush=True); input(); {then}"
        process = Worker([sys.executable, "-c", program])
        process.await_ready(60)
        result = process.measure(timeout)
        process.end()
        return result

    assert outcome(f"""print('{worker.REPLY}{{"ms": 2}}')""", 60) == {"ms": 2}
    assert outcome("sys.exit(3)", 60) == {"failed": "its process ended with status 3"}
    assert outcome("input()", 0) == {"failed": "ran out of time while measuring"}


def test_flat_peers_run_only_the_ragged_jobs():
    assert possible_runs(["real", "static"], ["flat"]) == [(name, "flat") for name in RAGGED[:3]]


def test_generation_makes_the_tokens_that_it_counts():
    job = definitions.JOBS["llama-8b-lora"]
    job = dataclasses.replace(job, config=job.config | TINY | {"num_hidden_layers": 1})
    models = generation.plain_and_frozen(job, "cpu", min_features=1)
    for model in *models, generation.plain_and_trainable(job, "cpu", "Float8Backward, training mode")[1]:
        assert generation.generating(model, 2)().shape == (
            2,
            generation.PROMPT_TOKENS + generation.NEW_TOKENS,
        )


def run(ms, gib):
    times = {"ms": ms, "first_step_seconds": ms / 10, "kernels": {"te::sm90::fp8_gemm": ms / 2}}
    return times | {"gib": gib, "losses": [1, 2]}


def test_the_best_peer_is_the_fastest_and_brings_its_own_memory():
    fed = {"compiled": run(80, 10), "torchao": run(100, 5)}
    figures = {
        "vit-l": fed | {"ours": run(40, 20), "bfloat16": run(1, 1)},
        "qwen-4b": {"compiled": run(90, 10), "torchao": run(80, 40), "ours": run(10, 5)},
        "qwen-moe": {"compiled": run(1, 1), "ours": run(1, 1)},
        "qwen-moe-lora": fed | {"ours": run(10, 1), "bfloat16": run(30, 2)},
        "chat-1.7b": fed | {"ours": run(40, 4), "flat": run(20, 8), "flat-torchao": {"failed": "no memory"}},
        "packed-1.7b": fed | {"ours": run(1, 1)},
    }
    expected = {"vit-l": (2, 2), "qwen-4b": (8, 0.125), "qwen-moe-lora": (3, 0.5), "chat-1.7b": (0.5, 0.5)}
    assert tables.against_best_peer(figures, "ours") == expected
    _, real, static, other = tables.tables(figures).split("## ")
    assert "| chat-1.7b | 0.50 | 0.50 | 2.00 | flat (flat-torchao failed) |" in real
    assert "- chat-1.7b, flat-torchao: no memory" in real
    assert "| geometric mean of 2 | 4.00 | 0.50 |" in static
    assert "| vit-l | 20 | 0 | 0 | 0 | 0 | 0 | 0 | 20 | 40 |" in static
    assert "| qwen-4b |  | 9.0 | 8.0 | 1.0 |" in static
    assert "| qwen-moe-lora | 3.00 | 0.50 | 2.00 | bfloat16 |" in other


def test_merging_keeps_the_latest_run_that_worked():
    failed = {"failed": "no memory"}
    first = {"gpu": "a", "jobs": {"vit-l": {"ours": run(1, 1), "compiled": run(2, 2), "torchao": failed}}}
    second = {"gpu": "a", "jobs": {"vit-l": {"ours": run(3, 3), "compiled": failed, "torchao": run(4, 4)}}}
    expected = {"ours": run(3, 3), "compiled": run(2, 2), "torchao": run(4, 4)}
    assert tables.merge([first, second])["jobs"] == {"vit-l": expected}
    with pytest.raises(ValueError, match="differ in gpu"):
        tables.merge([first, second | {"gpu": "b"}])


def test_the_gain_is_split_among_fusion_padding_fp8_and_the_optimizer():
    times = {"bfloat16": 120, "fusions-padded": 96, "fusions": 80, "ours-torch-adamw": 40, "ours": 32}
    text = tables.tables(
        {job: {name: run(ms, 1) for name, ms in times.items()} for job in ("vit-l", "chat-1.7b")}
    )
    assert "| vit-l | 1.50 | 1.00 | 2.00 | 1.25 | 3.75 |" in text
    assert "| chat-1.7b | 1.25 | 1.20 | 2.00 | 1.25 | 3.75 |" in text


def test_the_chart_sets_ours_beside_the_plain_script_and_the_best_peer():
    chart = pytest.importorskip("benchmarks.chart")
    runs = {"bfloat16": run(120, 30), "compiled": run(80, 10), "torchao": run(100, 5), "ours": run(40, 20)}
    panels = chart.draw({"gpu": "a card", "jobs": {"vit-l": runs}}).axes
    assert [[bar.get_width() for bar in axes.patches] for axes in panels] == [[120, 80, 40], [30, 10, 20]]
    with pytest.raises(ValueError, match="all its peers"):
        chart.draw({"gpu": "a card", "jobs": {"vit-l": {"ours": run(1, 1)}}})


@pytest.mark.cuda
def test_kernel_times_name_the_kernels():
    x = torch.randn(256, 256, device="cuda", dtype=torch.bfloat16)
    assert kernels.by_kind(kernels.kernel_times(lambda: x @ x))["16-bit GEMMs"] > 0


def test_the_fusions_contender_fuses_and_has_no_fp8():
    job = definitions.JOBS["llama-1b-4k"]
    job = dataclasses.replace(
        job, config=job.config | TINY | {"hidden_size": 1024, "intermediate_size": 1024}
    )
    model = definitions.build_model(job, "cpu", layers=1)
    ids = torch.zeros(2, 8, dtype=torch.int64)
    contenders.prepare(model, job, contenders.CONTENDERS["fusions"]).train()(ids, labels=ids)
    layers = te.report(model)
    assert all("fused:" in layer.reason and "unfused:" not in layer.reason for layer in layers)
    assert all("not in FP8" in layer.reason for layer in layers if layer.converted)


@pytest.mark.parametrize(
    ("kernel", "kind"),
    [
        ("void te::sm90::(anonymous namespace)::fp8_gemm<te::sm90::Shared<2>>", "FP8 GEMMs"),
        ("void te::portable::(anonymous namespace)::portable_gemm<__nv_fp8_e4m3>", "FP8 GEMMs"),
        ("void te::portable::(anonymous namespace)::portable_gemm<__half, __half>", "16-bit GEMMs"),
        ("nvjet_sm90_qrtst_128x128_128x6_2x1_v_bz_TNT", "FP8 GEMMs"),
        ("nvjet_sm90_tst_256x128_64x4_1x2_h_bz_coopA_TNT", "16-bit GEMMs"),
        ("void te::sm90::(anonymous namespace)::thin_gemm<false, true>", "16-bit GEMMs"),
        ("void te::(anonymous namespace)::cast_tiles<__nv_bfloat16>", "our other kernels"),
        ("void te::(anonymous namespace)::adamw_update<float>(te::Table<te::Entry<float>>)", "optimizer"),
        ("void cutlass::device_kernel<cute::tuple<>>", "16-bit GEMMs"),
        ("void at::native::vectorized_elementwise_kernel<4>", "the rest"),
    ],
)
def test_kernels_find_their_kind(kernel, kind):
    assert kernels.kind_of(kernel) == kind


@pytest.mark.cuda
def test_a_step_in_a_cuda_graph_keeps_its_state_alive():
    state = torch.zeros(1, device="cuda")
    step = training.GraphedStep(partial(lambda total, _: total.add_(1).sum(), state), [])
    state = weakref.ref(state)
    gc.collect()
    assert [step([]).item(), step([]).item(), state().item()] == [2, 3, 3]


def test_kernels_that_overlap_count_once():
    spans = [(0, 10, "first"), (8, 30, "dependent"), (20, 25, "beside"), (40, 45, "first")]
    assert kernels.busy_times(spans) == {"first": 15, "dependent": 20, "beside": 0}
