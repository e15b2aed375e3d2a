"""The right answers, from stock diffusers."""

from functools import cache

import torch
from diffusers import AutoencoderKLCogVideoX, CogVideoXPipeline
from transformers import AutoTokenizer, T5EncoderModel


@cache
def _pipeline(checkpoint):
    return CogVideoXPipeline(
        tokenizer=AutoTokenizer.from_pretrained(checkpoint / "tokenizer"),
        text_encoder=T5EncoderModel.from_pretrained(checkpoint / "text_encoder"),
        vae=None,
        transformer=None,
        scheduler=None,
    )


@torch.no_grad()
def embedding(checkpoint, caption, length=226):
    return _pipeline(checkpoint).encode_prompt(
        caption, do_classifier_free_guidance=False, max_sequence_length=length, device="cpu"
    )[0][0]


@torch.no_grad()
def moments(checkpoint, pixels_FHWC, tiling=False):
    vae = AutoencoderKLCogVideoX.from_pretrained(checkpoint / "vae", low_cpu_mem_usage=False)
    if tiling:
        vae.enable_tiling()
    pixels = torch.tensor(pixels_FHWC.copy()).permute(3, 0, 1, 2)[None]
    return vae._encode((pixels / 255 - 0.5) / 0.5)[0]
