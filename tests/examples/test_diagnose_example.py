"""examples/diagnose.py, on a tiny model in a folder."""

import runpy
from pathlib import Path

import pytest
from diagnoses import figures
from saved_models import SENTENCE, save_llama

pytest.importorskip("matplotlib")


@pytest.fixture
def example(tmp_path):
    save_llama(tmp_path, width=64)
    (tmp_path / "text.txt").write_text(SENTENCE * 8)
    main = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "diagnose.py"))["main"]
    common = [str(tmp_path), "--text", str(tmp_path / "text.txt"), "--sequence-length", "32"]
    return lambda *arguments: main([*common, *arguments])


def test_the_worst_product_is_cured(device, example, tmp_path, capsys):
    stages = example("--device", device, "--min-features", "64", "--plot", str(tmp_path / "plot.png"))
    before, _, after = (figures(each)[:3] for each in stages)
    assert max(before) > 0.04
    assert after[before.index(max(before))] < 1e-3
    assert "The worst of 7 layers" in capsys.readouterr().out
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_converting_nothing_fails(example):
    with pytest.warns(UserWarning, match="nothing"), pytest.raises(SystemExit, match="Nothing was converted"):
        example()


def test_a_short_text_fails(example):
    with pytest.raises(SystemExit, match="has 72 tokens"):
        example("--batch-size", "3")
