"""examples/finetune.py, on a tiny model in a folder."""

import runpy
from pathlib import Path

import pytest

transformers = pytest.importorskip("transformers", minversion="5")
tokenizers = pytest.importorskip("tokenizers")

TEXT = "the quick brown fox jumps over the lazy dog " * 20


@pytest.fixture
def finetune(tmp_path):
    words = {word: index for index, word in enumerate(sorted(set(TEXT.split())))}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="the"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    folder = tmp_path / "model"
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=16, **sizes)).save_pretrained(folder)
    (tmp_path / "text.txt").write_text(TEXT)
    main = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "finetune.py"))["main"]
    common = [str(folder), "--text", str(tmp_path / "text.txt"), "--steps", "6", "--sequence-length", "16"]
    return lambda *arguments: main([*common, *arguments])


def test_both_runs_learn_alike_and_the_model_is_saved(device, finetune, tmp_path, capsys):
    saved = tmp_path / "saved"
    runs = finetune(
        "--device", device, "--min-features", "64", "--learning-rate", "1e-3", "--save", str(saved)
    )
    assert runs["fp8"].losses[-1] < runs["fp8"].losses[0] - 0.3
    assert runs["fp8"].losses != runs["bfloat16"].losses
    assert runs["fp8"].losses == pytest.approx(runs["bfloat16"].losses, rel=0.03)
    assert "7 of 8 layers run in FP8" in capsys.readouterr().out
    assert (saved / "model.safetensors").exists()


def test_converting_nothing_fails(finetune):
    with pytest.warns(UserWarning, match="nothing"), pytest.raises(SystemExit, match="Nothing was converted"):
        finetune()


def test_a_short_text_fails(finetune):
    with pytest.raises(SystemExit, match="has 180 tokens"):
        finetune("--sequence-length", "500")
