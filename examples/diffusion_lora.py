"""Trains a LoRA for Wan 2.1 on a folder of images that share one prompt, with the frozen weights in FP8.

    python examples/diffusion_lora.py Wan-AI/Wan2.1-T2V-1.3B-Diffusers photos --prompt "a photo of my dog"

Each image is a video of one frame. A plain pipeline loads the result with `load_lora_weights`.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from diffusers import WanPipeline
from diffusers.training_utils import cast_training_params
from diffusers.utils import load_image
from peft import LoraConfig, get_peft_model_state_dict
from torch import Tensor

import transformer_engine_torch as te

SUFFIXES = (".jpeg", ".jpg", ".png", ".webp")
TARGETS = ["to_q", "to_k", "to_v", "to_out.0", "ffn.net.0.proj", "ffn.net.2"]


def parse_options(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("images", type=Path, help="a folder")
    parser.add_argument("--prompt", required=True)
    parser.add_argument(
        "--output", type=Path, default=Path("wan-lora"), help="a folder that does not exist yet"
    )
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    counts = {"side": 512, "rank": 16, "steps": 500, "batch-size": 4, "min-features": 1024}
    for name, default in counts.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    options = parser.parse_args(arguments)
    options.files = sorted(file for file in options.images.glob("*") if file.suffix.lower() in SUFFIXES)
    if not options.files:
        parser.error(f"{options.images} holds no file that ends in one of {SUFFIXES}")
    if options.output.exists():
        parser.error(f"{options.output} exists; choose another --output")
    if min(options.side, options.rank, options.steps, options.batch_size) < 1 or options.side % 16:
        parser.error("--side, --rank, --steps and --batch-size must be positive, and --side a multiple of 16")
    return options


@torch.no_grad()
def encode(pipeline: Any, options: argparse.Namespace) -> tuple[Tensor, Tensor]:
    """The images' latents, [images, channels, 1, height, width], and the prompt's embedding."""
    vae, side = pipeline.vae, options.side
    statistics = torch.tensor([vae.config.latents_mean, vae.config.latents_std], device=options.device)
    mean, std = statistics[..., None, None, None]
    latents = []
    for file in options.files:
        pixels = pipeline.video_processor.preprocess(load_image(str(file)), side, side, resize_mode="crop")
        latents.append(vae.encode(pixels[:, :, None].to(vae.device, vae.dtype)).latent_dist.mode())
    prompt, _ = pipeline.encode_prompt(
        options.prompt, do_classifier_free_guidance=False, max_sequence_length=512
    )
    return (torch.cat(latents) - mean) / std, prompt


def flow_matching_loss(model: Any, latents: Tensor, prompt: Tensor) -> Tensor:
    noise, sigmas = torch.randn_like(latents), torch.randn(len(latents), device=latents.device).sigmoid()
    noisy = torch.lerp(latents, noise, sigmas.view(-1, 1, 1, 1, 1))
    with torch.autocast(latents.device.type, torch.bfloat16):
        velocity = model(noisy.bfloat16(), 1000 * sigmas, prompt.expand(len(latents), -1, -1)).sample
    return torch.nn.functional.mse_loss(velocity.float(), noise - latents)


def main(arguments: list[str] | None = None) -> None:
    options = parse_options(arguments)
    torch.manual_seed(0)
    pipeline = WanPipeline.from_pretrained(
        options.model, torch_dtype={"default": torch.bfloat16, "vae": torch.float32}
    )
    latents, prompt = encode(pipeline.to(options.device), options)
    model = pipeline.transformer.train()
    del pipeline  # Frees the text encoder and the VAE.

    model.add_adapter(LoraConfig(r=options.rank, lora_alpha=options.rank, target_modules=TARGETS))
    cast_training_params(model, torch.float32)
    model.enable_gradient_checkpointing()
    te.convert(model, min_features=options.min_features, skip="condition_embedder.time_*")
    te.quantize_frozen(model)
    adapters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = te.optim.AdamW(adapters, options.learning_rate, max_grad_norm=1.0)

    for step in range(options.steps):
        loss = flow_matching_loss(model, latents[torch.randint(len(latents), (options.batch_size,))], prompt)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step == 0:
            print(te.report(model))
        if step % 50 == 0 or step == options.steps - 1:
            print(f"step {step}: loss {loss.item():.4f}")
    WanPipeline.save_lora_weights(options.output, get_peft_model_state_dict(model))
    print(f"The adapter is in {options.output}.")


if __name__ == "__main__":
    main()
