"""The whole-job benchmark's parts, on tiny models. Nothing here is timed."""

import dataclasses

import pytest

import transformer_engine_torch as te
from benchmarks import generation
from benchmarks.jobs import contenders, definitions, kernels, tables, worker

pytest.importorskip("transformers", minversion="5")
pytest.importorskip("peft")

TINY = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "moe_intermediate_size": 32,
    "vocab_size": 96,
    "image_size": 32,
}


@pytest.mark.parametrize("name", definitions.JOBS)
def test_each_job_trains_converted(name):
    job = definitions.JOBS[name]
    config = {key: TINY.get(key, value) for key, value in job.config.items()}
    job = dataclasses.replace(job, config=config, rows=2, length=8)
    ours = dataclasses.replace(
        contenders.CONTENDERS["ours"], change=lambda model: te.convert(model, min_features=16)
    )
    model = contenders.prepare(definitions.build_model(job, "cpu", layers=1), job, ours)
    before = [each.detach().clone() for each in model.parameters()]
    assert worker.training_step(model, definitions.make_batch(job, "cpu"), "cpu")().isfinite()
    changed = {
        name for (name, now), old in zip(model.named_parameters(), before, strict=True) if (now != old).any()
    }
    assert changed
    assert all("lora" in name for name in changed) == job.lora
    assert any(layer.converted for layer in te.report(model))
    assert any("LoRA; stored in FP8" in layer.reason for layer in te.report(model)) == job.lora


def test_generation_makes_the_tokens_that_it_counts():
    job = definitions.JOBS["llama-8b-lora"]
    job = dataclasses.replace(job, config=job.config | TINY | {"num_hidden_layers": 1})
    for model in generation.plain_and_frozen(job, "cpu", min_features=1):
        assert generation.generating(model, 2)().shape == (
            2,
            generation.PROMPT_TOKENS + generation.NEW_TOKENS,
        )


def run(ms, gib):
    return {"ms": ms, "gib": gib, "first_step_seconds": ms / 10, "kernels": {"te::sm90::fp8_gemm": ms / 2}}


def test_the_best_peer_is_the_faster_one_and_brings_its_own_memory():
    figures = {
        "a": {"compiled": run(80, 10), "torchao": run(100, 5), "ours": run(40, 20)},
        "b": {"compiled": run(90, 10), "torchao": run(80, 40), "ours": run(10, 5)},
        "lacks a peer": {"compiled": run(1, 1), "ours": run(1, 1)},
    }
    assert tables.against_best_peer(figures, "ours") == {"a": (2, 2), "b": (8, 0.125)}
    assert "| these 2 | 4.00 | 0.50 |" in tables.tables(figures)
    assert "| a | 20 | 0 | 0 | 0 | 0 | 0 | 0 | 20 | 40 |" in tables.tables(figures)
    assert "| b | 9.0 | 8.0 | 1.0 |" in tables.tables(figures)


def test_the_gain_is_split_between_fusion_and_fp8():
    figures = {"a": {"bfloat16": run(120, 1), "fusions": run(80, 1), "ours": run(40, 1)}}
    assert "| a | 1.50 | 2.00 | 3.00 |" in tables.tables(figures)


def test_the_chart_sets_ours_beside_the_best_peer():
    chart = pytest.importorskip("benchmarks.chart")
    jobs = {"a": {"compiled": run(80, 10), "torchao": run(100, 5), "ours": run(40, 20)}}
    panels = chart.draw({"gpu": "a card", "jobs": jobs}).axes
    assert [[bar.get_width() for bar in axes.patches] for axes in panels] == [[40, 80], [20, 10], [4, 8]]
    with pytest.raises(ValueError, match="both compiled peers"):
        chart.draw({"gpu": "a card", "jobs": {"a": {"ours": run(1, 1)}}})


def test_the_fusions_contender_fuses_and_has_no_fp8():
    job = definitions.JOBS["llama-1b-4k"]
    job = dataclasses.replace(
        job, config=job.config | TINY | {"hidden_size": 1024, "intermediate_size": 1024}
    )
    model = definitions.build_model(job, "cpu", layers=1)
    layers = te.report(contenders.prepare(model, job, contenders.CONTENDERS["fusions"]))
    assert all("fused:" in layer.reason and "unfused:" not in layer.reason for layer in layers)
    assert all("not in FP8" in layer.reason for layer in layers if layer.converted)


@pytest.mark.parametrize(
    ("kernel", "kind"),
    [
        ("void te::sm90::(anonymous namespace)::fp8_gemm<te::sm90::Shared<2>>", "FP8 products"),
        ("void te::portable::(anonymous namespace)::portable_gemm<__nv_fp8_e4m3>", "FP8 products"),
        ("void te::portable::(anonymous namespace)::portable_gemm<__half, __half>", "16-bit products"),
        ("nvjet_sm90_qrtst_128x128_128x6_2x1_v_bz_TNT", "FP8 products"),
        ("nvjet_sm90_tst_256x128_64x4_1x2_h_bz_coopA_TNT", "16-bit products"),
        ("void te::(anonymous namespace)::cast_tiles<__nv_bfloat16>", "quantize and routing"),
        ("void cutlass::device_kernel<cute::tuple<>>", "16-bit products"),
        ("void at::native::vectorized_elementwise_kernel<4>", "the rest"),
    ],
)
def test_kernels_find_their_kind(kernel, kind):
    assert kernels.kind_of(kernel) == kind
