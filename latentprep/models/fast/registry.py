"""Which of diffusers' VAE classes have a fast encoder."""

from collections.abc import Callable, Mapping
from typing import Any

from latentprep.models.family import PLANAR_VAES
from latentprep.models.fast.backends.base import Backend
from latentprep.models.fast.cogvideox import CogVideoX
from latentprep.models.fast.encoder import FastEncoder
from latentprep.models.fast.hunyuan_video import HunyuanVideo
from latentprep.models.fast.hunyuan_video15 import HunyuanVideo15
from latentprep.models.fast.kl import Kl
from latentprep.models.fast.ltx_video import LtxVideo
from latentprep.models.fast.wan import QwenImage, Wan

Build = Callable[[Any, Backend], FastEncoder]

FAST_ENCODERS: dict[str, Build] = {
    "AutoencoderKL": Kl,
    "AutoencoderKLCogVideoX": CogVideoX,
    "AutoencoderKLFlux2": Kl,
    "AutoencoderKLHunyuanVideo": HunyuanVideo,
    "AutoencoderKLHunyuanVideo15": HunyuanVideo15,
    "AutoencoderKLLTX2Video": LtxVideo,
    "AutoencoderKLLTXVideo": LtxVideo,
    "AutoencoderKLQwenImage": QwenImage,
    "AutoencoderKLQwenImage21": QwenImage,
    "AutoencoderKLWan": Wan,
}


def find_fast_encoder(class_name: str, config: Mapping[str, Any]) -> Build | None:
    # A narrow VAE of stills has no time axis to save on, and gains nothing from Winograd.
    if class_name in PLANAR_VAES and max(config.get("block_out_channels", [64])) < 64:
        return None
    padding = config.get("encoder_spatial_padding_mode", "zeros")
    if padding != "zeros" or not config.get("encoder_causal", True):  # options of LTX's classes
        return None
    return FAST_ENCODERS.get(class_name)
