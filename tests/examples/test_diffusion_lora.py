"""examples/diffusion_lora.py, on a tiny Wan pipeline in a folder."""

import runpy
from pathlib import Path

import pytest
import torch
from saved_models import new_tokenizer, transformers

diffusers = pytest.importorskip("diffusers")
pytest.importorskip("peft")
Image = pytest.importorskip("PIL.Image")


def tiny_pipeline():
    text = transformers.UMT5Config(vocab_size=16, d_model=32, d_kv=8, d_ff=32, num_layers=1, num_heads=2)
    sizes = {
        "num_attention_heads": 2,
        "attention_head_dim": 16,
        "text_dim": 32,
        "ffn_dim": 64,
        "num_layers": 2,
    }
    return diffusers.WanPipeline(
        tokenizer=new_tokenizer(pad_token="dog"),
        text_encoder=transformers.UMT5EncoderModel(text),
        vae=diffusers.AutoencoderKLWan(base_dim=2, dim_mult=[1, 1, 1, 1], num_res_blocks=1),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        transformer=diffusers.WanTransformer3DModel(**sizes),
    )


def test_the_adapter_trains_fused_and_loads_into_a_plain_pipeline(device, tmp_path, capsys):
    pipeline = tiny_pipeline()
    pipeline.save_pretrained(tmp_path / "model")
    main = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "diffusion_lora.py"))["main"]
    arguments = [str(tmp_path / "model"), str(tmp_path), "--prompt=fox", f"--output={tmp_path / 'lora'}"]
    arguments += [f"--device={device}", "--side=32", "--steps=2", "--batch-size=2", "--min-features=32"]
    with pytest.raises(SystemExit):
        main(arguments)
    assert "holds no file" in capsys.readouterr().err
    Image.new("RGB", (40, 50), "teal").save(tmp_path / "photo.png")
    main(arguments)
    lines = [
        line for line in capsys.readouterr().out.splitlines() if "base_layer" in line or "recomp" in line
    ]
    assert lines.pop().startswith("blocks.[0-1]: recomputed as a graph")
    assert len(lines) == 10
    assert all(" fused: " in line and "LoRA" in line and "stored in FP8" in line for line in lines)
    pipeline.load_lora_weights(tmp_path / "lora", weight_name="pytorch_lora_weights.safetensors")
    trained = [weight for name, weight in pipeline.transformer.named_parameters() if "lora_B" in name]
    assert len(trained) == 20
    assert all(map(torch.any, trained))
