"""A sample of timm's models, narrow and shallow."""

from typing import Any

import timm
import torch

from .sample import Sample, perturbed

_VIT = {"img_size": 56, "embed_dim": 64, "depth": 2, "num_heads": 4}
_STAGES = {"depths": (1, 1, 1, 1), "dims": (32, 32, 64, 64)}
_CONFIGS: dict[str, dict[str, Any]] = {
    "aimv2_large_patch14_224": _VIT,
    "beit_base_patch16_224": _VIT | {"img_size": 64},
    "convnext_tiny": _STAGES,
    "deit3_base_patch16_224": _VIT | {"img_size": 64},
    "eva02_base_patch14_224": _VIT,
    "swin_tiny_patch4_window7_224": {"img_size": 56, "embed_dim": 32, "depths": (2, 2), "num_heads": (2, 4)},
    "vit_base_patch14_dinov2": _VIT,
    "vit_base_patch16_224": _VIT | {"img_size": 64},
    "vit_base_patch16_dinov3": _VIT | {"img_size": 64},
    "vit_base_patch16_siglip_224": _VIT | {"img_size": 64},
    "vit_giant_patch14_dinov2": _VIT | {"mlp_ratio": 4},
    "vit_large_patch14_224": _VIT | {"qk_norm": True},
    "vit_large_patch14_clip_224": _VIT,
}
NAMES = sorted(_CONFIGS)


def build(name: str, device: str = "cpu", **changes: Any) -> Sample:
    """One of `NAMES` in float32 and without a head, with these changes to its arguments."""
    torch.manual_seed(0)
    config = _CONFIGS[name] | changes
    model, side = perturbed(timm.create_model(name, num_classes=0, **config)), config.get("img_size", 64)
    return Sample(model.to(device), {"x": torch.randn(2, 3, side, side).to(device)})
