"""What `te.save_fp8` does to a folder that already holds something, a killed save's files included."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from fp8_checkpoints import (
    METHOD,
    build,
    contents,
    converted,
    edit_config,
    edit_tensors,
    refused,
    safetensors,
    transformers,
)

import transformer_engine_torch as te

KEPT = ["a.index.json", "tokenizer.model", "training_args.bin", "optimizer.pt", "rng_state.pth"]


def add_files(folder, *names):
    folder.mkdir(exist_ok=True)
    for name in names:
        (folder / name).write_text("the user's")


def plain_with_a_stale_config(folder):
    build().save_pretrained(folder)
    edit_config(folder, quantization_config=METHOD | {"modules_to_not_convert": ["lm_head"]})


def four_bits(folder):
    te.save_fp8(converted(), folder)
    edit_tensors(folder, {"model.layers.0.mlp.up_proj.weight": torch.ones(256, 64, dtype=torch.uint8)})


def fp8_and_more(folder):
    te.save_fp8(converted(), folder)
    safetensors.save_file({"a": torch.ones(2)}, folder / "consolidated.safetensors")


OTHER_WEIGHTS = {
    "plain": lambda folder: build().save_pretrained(folder),
    "shards": lambda folder: build().save_pretrained(folder, max_shard_size="200KB"),
    "variant": lambda folder: build().save_pretrained(folder, variant="fp16", max_shard_size="200KB"),
    "stale config": plain_with_a_stale_config,
    "four bits": four_bits,
    "FP8 and more": fp8_and_more,
    **{
        name: lambda folder, name=name: add_files(folder, name)
        for name in (
            "model.safetensors",
            "pytorch_model.bin",
            "pytorch_model.bin.index.json",
            "consolidated.00.pth",
            "tf_model.h5",
            "tuned.gguf",
        )
    },
}


@pytest.mark.parametrize("kind", OTHER_WEIGHTS)
def test_other_weights_are_refused_and_overwriting_leaves_none(tmp_path, kind):
    folder, model = tmp_path / "used", converted()
    OTHER_WEIGHTS[kind](folder)
    add_files(folder, *KEPT)
    before = contents(folder)
    with pytest.raises(
        ValueError, match=r"used holds weights that are not an FP8 checkpoint.*overwrite=True"
    ):
        te.save_fp8(model, folder)
    assert contents(folder) == before
    te.save_fp8(model, folder, overwrite=True)
    te.save_fp8(model, tmp_path / "fresh")
    assert contents(folder) == contents(tmp_path / "fresh") | {name: before[name] for name in KEPT}


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("name", ["adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"])
def test_an_adapter_is_always_refused(tmp_path, name, overwrite):
    add_files(tmp_path, name)
    with pytest.raises(ValueError, match=f"holds an adapter.*{name}"):
        te.save_fp8(converted(), tmp_path, overwrite=overwrite)
    assert os.listdir(tmp_path) == [name]


def test_a_subfolder_is_no_concern(tmp_path):
    add_files(tmp_path / "checkpoint-500", "adapter_config.json", "model.safetensors")
    te.save_fp8(converted(), tmp_path)
    assert len(contents(tmp_path / "checkpoint-500")) == 2


def test_a_checkpoint_in_which_no_layer_qualified_is_replaced(tmp_path):
    for _ in range(2):
        with pytest.warns(UserWarning, match="none in FP8"):
            te.save_fp8(converted("gpt2"), tmp_path)


def while_writing(monkeypatch, action):
    """Runs it once, when the next save has written its first shard."""
    real = transformers.modeling_utils.safe_save_file

    def write(*args, **kwargs):
        real(*args, **kwargs)
        monkeypatch.undo()
        action()

    monkeypatch.setattr(transformers.modeling_utils, "safe_save_file", write)


def test_a_running_save_is_left_alone(tmp_path, monkeypatch):
    slow = converted()
    te.save_fp8(slow, tmp_path / "fresh", max_shard_size="200KB")
    while_writing(monkeypatch, lambda: te.save_fp8(converted(), tmp_path / "shared"))
    te.save_fp8(slow, tmp_path / "shared", max_shard_size="200KB")
    assert contents(tmp_path / "shared") == contents(tmp_path / "fresh")


def test_weights_that_arrive_during_a_save_are_refused_too(tmp_path, monkeypatch):
    while_writing(monkeypatch, lambda: add_files(tmp_path, "model.safetensors"))
    with pytest.raises(ValueError, match="overwrite=True"):
        te.save_fp8(converted(), tmp_path)
    assert contents(tmp_path) == {"model.safetensors": b"the user's"}


# Forks a save for each change of the file system that a save makes, and kills it just before that one.
KILLER = """
import itertools, json, os, shutil, signal, sys
import transformer_engine_torch as te

root, statuses = sys.argv[1], []
model = te.load_fp8(f"{root}/new")
te.save_fp8(model, f"{root}/new", max_shard_size="300KB")
for allowed in itertools.count():
    folder = shutil.copytree(f"{root}/earlier", f"{root}/killed/{allowed}")
    if not (child := os.fork()):
        calls = itertools.count()

        def kill(event, args):
            if event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir") and next(calls) == allowed:
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(kill)
        te.save_fp8(model, folder, max_shard_size="300KB", overwrite=True)
        os._exit(0)
    statuses.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    if statuses[-1] >= 0:
        break
print(json.dumps(statuses))
"""


@pytest.fixture(scope="module")
def kills(tmp_path_factory):
    """Folders of plain weights, each after a save over them was killed at another point."""
    root = tmp_path_factory.mktemp("kills")
    build().save_pretrained(root / "earlier", max_shard_size="500KB")
    te.save_fp8(converted(), root / "new")
    environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    run = subprocess.run(
        [sys.executable, "-c", KILLER, root], env=environment, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    *killed, last = json.loads(run.stdout.splitlines()[-1])
    assert (set(killed), last) == ({-signal.SIGKILL}, 0)
    return root


def copies(kills, tmp_path):
    folders = sorted((kills / "killed").iterdir(), key=lambda folder: int(folder.name))
    return [shutil.copytree(folder, tmp_path / folder.name) for folder in folders]


def failing_save(folder):
    with pytest.raises(ValueError, match="unit"):
        te.save_fp8(converted(), folder, max_shard_size="large", overwrite=True)


@pytest.mark.heavy
def test_the_save_after_a_kill_first_restores_a_whole_checkpoint(kills, tmp_path):
    wholes, outcomes, unopenable = [contents(kills / "earlier"), contents(kills / "new")], [], 0
    for folder in copies(kills, tmp_path):
        if not (folder / "config.json").exists():
            refused(folder, "was killed", ".save_fp8-", error=FileNotFoundError)
            unopenable += 1
        failing_save(folder)
        outcomes.append(wholes.index(contents(folder)))
    assert outcomes == sorted(outcomes)
    assert min(outcomes.count(0), outcomes.count(1), unopenable) > 3


@pytest.mark.heavy
def test_recovery_keeps_both_the_earlier_weights_and_those_written_since(kills, tmp_path):
    earlier = contents(kills / "earlier")
    for folder in copies(kills, tmp_path):
        if (folder / "config.json").exists():
            continue
        add_files(folder, "config.json", "model.safetensors")
        with pytest.warns(UserWarning, match="moved files.*recovered-"):
            failing_save(folder)
        (aside,) = folder.glob("recovered-*")
        recovered = contents(shutil.move(aside, tmp_path / aside.name))
        left = contents(folder)
        assert left.pop("config.json") == left.pop("model.safetensors") == b"the user's"
        assert left | recovered == earlier


def test_a_stage_without_a_journal_is_recovered(tmp_path):
    """As 0.1.0 left it, killed after the earlier files had moved."""
    stage = tmp_path / ".save_fp8-abc"
    te.save_fp8(converted(), stage / "earlier")
    te.save_fp8(converted(), stage / "new")
    earlier = contents(stage / "earlier")
    failing_save(tmp_path)
    assert contents(tmp_path) == earlier
