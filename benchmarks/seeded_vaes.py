"""Real-size VAE encoders without a download: on the meta device, or with seeded weights."""

from typing import Any

import diffusers
import torch

# By family: diffusers' class after `AutoencoderKL`, and what differs from its defaults.
FAMILIES: dict[str, tuple[str, dict[str, Any]]] = {
    "CogVideoX": ("CogVideoX", {}),
    "Wan": ("Wan", {}),
    "Wan TI2V": (
        "Wan",
        {"base_dim": 160, "z_dim": 48, "is_residual": True, "in_channels": 12, "patch_size": 2},
    ),
    "HunyuanVideo": ("HunyuanVideo", {}),
    "HunyuanVideo 1.5": ("HunyuanVideo15", {}),
    "LTX-Video": ("LTXVideo", {}),
    "LTX-2": ("LTX2Video", {}),
    "Qwen-Image": ("QwenImage", {}),
    "Qwen-Image 2.1": ("QwenImage21", {}),
    "Flux": (
        "",
        {
            "block_out_channels": (128, 256, 512, 512),
            "layers_per_block": 2,
            "latent_channels": 16,
            "use_quant_conv": False,
            "down_block_types": ("DownEncoderBlock2D",) * 4,
            "up_block_types": ("UpDecoderBlock2D",) * 4,
        },
    ),
}


def class_name(family: str) -> str:
    return f"AutoencoderKL{FAMILIES[family][0]}"


def on_meta(family: str, dtype: torch.dtype = torch.float32) -> Any:
    with torch.device("meta"):
        vae = getattr(diffusers, class_name(family))(**FAMILIES[family][1])
    vae.decoder = torch.nn.Identity()
    return torch.nn.Module.to(vae, dtype).eval().requires_grad_(False)


def seeded(family: str, device: str, dtype: torch.dtype) -> Any:
    vae = on_meta(family).to_empty(device=device)
    torch.manual_seed(0)
    for name, weight in vae.named_parameters():
        if weight.squeeze().ndim > 1:
            weight.uniform_(-1, 1).mul_(weight[0].numel() ** -0.5)
        else:
            weight.uniform_(-0.1, 0.1).add_(not name.endswith("bias"))
    return torch.nn.Module.to(vae, dtype)
