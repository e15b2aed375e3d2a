"""CogVideoX: a causal 3D VAE, and T5 over the padded caption with no attention mask."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from latentprep.hashing import digest
from latentprep.models.checkpoint import Checkpoint, Memo, Part, model_files, tokenizer_files
from latentprep.models.family import DTYPES, EncodedText, EncodeSettings, PixelEncoder, TextEncoder
from latentprep.models.weights import StoredWeights, Weights


@dataclass(frozen=True, kw_only=True)
class CogVideoX:
    model_id: str
    revision: str | None
    settings: EncodeSettings
    tokenizer: Part
    text_encoder: Weights
    vae: Weights
    vae_config: dict[str, Any]
    text_width: int
    caveat: str | None = None

    @classmethod
    def open(cls, checkpoint: Checkpoint, settings: EncodeSettings, memo: Memo) -> "CogVideoX":
        return cls(
            model_id=checkpoint.model_id,
            revision=checkpoint.commit,
            settings=settings,
            tokenizer=checkpoint.part("tokenizer", tokenizer_files, memo),
            text_encoder=StoredWeights(checkpoint.part("text_encoder", model_files, memo)),
            vae=StoredWeights(checkpoint.part("vae", model_files, memo)),
            vae_config=checkpoint.read_json("vae/config.json"),
            text_width=checkpoint.read_json("text_encoder/config.json").get("d_model", 512),
        )

    @property
    def vae_identity(self) -> str:
        return digest("cogvideox", self.vae.identity, self.settings.dtype, self.settings.use_tiling)

    @property
    def text_identity(self) -> str:
        recipe = "t5, padded, unmasked", self.settings.max_sequence_length, self.settings.dtype
        return digest(self.tokenizer.identity, self.text_encoder.identity, *recipe)

    def describe(self) -> dict[str, Any]:
        return {
            "model": {
                "family": "cogvideox",
                "id": self.model_id,
                "revision": self.revision,
                "vae": self.vae.identity,
                "text_encoder": self.text_encoder.identity,
                "tokenizer": self.tokenizer.identity,
                "caveat": self.caveat,
            },
            "latents": {
                "axes": ["2C", "f", "h", "w"],
                "content": "raw mean, then raw log-variance",
                "channels": self.vae_config.get("latent_channels", 16),
                "denoiser_input": "(sample - shift) * scale",
                "shift": 0.0,
                "scale": self.vae_config.get("scaling_factor", 1.15258426),
                "invert_scale_latents": self.vae_config.get("invert_scale_latents", False),
            },
            "text": {
                "axes": ["tokens", "width"],
                "max_tokens": self.settings.max_sequence_length,
                "width": self.text_width,
                "padded": True,
                "masked": False,
            },
        }

    def latent_bytes(self, shape: tuple[int, int, int]) -> int:
        frames, height, width = shape
        channels = 2 * int(self.describe()["latents"]["channels"])
        values = channels * math.ceil(frames / 4) * (height // 8) * (width // 8)
        return values * DTYPES[self.settings.dtype].itemsize

    def embedding_bytes(self) -> int:
        values = self.settings.max_sequence_length * self.text_width
        return values * DTYPES[self.settings.dtype].itemsize

    def load_vae(self, device: torch.device) -> PixelEncoder:
        from diffusers import AutoencoderKLCogVideoX

        vae = self.vae.load(AutoencoderKLCogVideoX, DTYPES[self.settings.dtype])
        vae.decoder = None  # more than half of the weights, and never used
        vae.to(device)
        if self.settings.use_tiling:
            vae.enable_tiling()
        if self.settings.use_slicing:
            vae.enable_slicing()
        layout = torch.channels_last_3d if device.type == "cuda" else torch.contiguous_format
        for module in vae.modules():
            if isinstance(module, torch.nn.Conv3d):  # its 2D convolutions cannot take this layout
                module.to(memory_format=layout)

        @torch.inference_mode()
        def encode(pixels_BCFHW: torch.Tensor) -> torch.Tensor:
            pixels_BCFHW = pixels_BCFHW.to(vae.dtype).contiguous(memory_format=layout)
            moments_BCFHW: torch.Tensor = vae.encode(pixels_BCFHW).latent_dist.parameters
            return moments_BCFHW

        return encode

    def load_text_encoder(self, device: torch.device) -> TextEncoder:
        from transformers import T5EncoderModel, T5TokenizerFast

        dtype, length = DTYPES[self.settings.dtype], self.settings.max_sequence_length
        tokenizer = T5TokenizerFast.from_pretrained(self.tokenizer.fetch())
        t5 = self.text_encoder.load(T5EncoderModel, dtype).to(device)

        @torch.inference_mode()
        def encode(captions: Sequence[str]) -> list[EncodedText]:
            whole = tokenizer(list(captions), verbose=False).input_ids
            ids_BS = tokenizer(
                list(captions),
                padding="max_length",
                max_length=length,
                truncation=True,
                return_tensors="pt",
            ).input_ids
            embeddings_BSD = t5(ids_BS.to(device))[0].to("cpu", dtype)
            return [
                EncodedText(row, len(ids)) for row, ids in zip(embeddings_BSD, whole, strict=True)
            ]

        return encode
