"""A checkpoint that is identified but not loaded. It is pickled and sent to every rank."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from safetensors import safe_open

from latentprep.core.hashing import digest
from latentprep.models.checkpoint import Memo
from latentprep.models.family import Family, Scaling
from latentprep.models.pixels import ImageEncoder, Vae
from latentprep.models.text import Encoded, Prompt, TextEncoder
from latentprep.models.weights import StoredWeights

_STATISTICS = ("latents_mean", "latents_std")


@dataclass(frozen=True, kw_only=True)
class Model:
    model_id: str
    revision: str | None
    family: Family
    text_encoders: tuple[TextEncoder, ...]  # in the order in which they run
    vae: Vae | None  # None in a run of text alone
    vae_scaling_factor: float = 1.0
    image_encoder: ImageEncoder | None = None
    caveat: str | None = None  # what the user must know about these tensors

    @property
    def text_identity(self) -> str:
        encoders = [encoder.identity for encoder in self.text_encoders]
        return digest(encoders, self.family.denoiser_takes_mask)

    def text_corrections(self, caption: str, memo: Memo) -> list[str]:
        return [name for one in self.text_encoders for name in one.corrections(caption, memo)]

    @property
    def has_text_extras(self) -> bool:
        return self.family.denoiser_takes_mask or any(recipe.pooled for recipe in self.family.text)

    def join_text(self, parts: Sequence[Encoded]) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        """Turn each encoder's result into a row's `prompt_embed` and `prompt_extras`."""
        embedding_SD = torch.cat([part["sequence"] for part in parts if "sequence" in part], dim=1)
        extras = {name: value for part in parts for name, value in part.items() if name == "pooled"}
        if self.family.denoiser_takes_mask:
            extras["attention_mask"] = torch.ones(len(embedding_SD), dtype=torch.bool)
        return embedding_SD, extras

    def embedding_bytes(self, prompts: Sequence[Prompt]) -> int:
        last = self.text_encoders[-1]
        values = sum(last.count_stored_rows(prompts)) * self._text_width()
        return values * _itemsize(last.dtype)

    def extras_bytes(self) -> int:
        return sum(e.width * _itemsize(e.dtype) for e in self.text_encoders if e.recipe.pooled)

    def image_embed_bytes(self) -> int:
        assert self.image_encoder
        return self.image_encoder.num_values * _itemsize(self.image_encoder.dtype)

    def latent_bytes(self, frames: int, height: int, width: int) -> int:
        assert self.vae
        family = self.family
        length = (frames - 1) // family.geometry.temporal_stride + 1
        values = 2 * family.channels * length * height * width // family.spatial_stride**2
        return values * _itemsize(self.vae.dtype)

    def describe(self, memo: Memo) -> dict[str, Any]:
        """Return the `model`, `text` and `latents` sections of dataset_info.json."""
        family, last = self.family, self.text_encoders[-1]
        return {
            "model": {
                "family": family.name,
                "id": self.model_id,
                "revision": self.revision,
                "caveat": self.caveat,
            },
            "text": {
                "identity": self.text_identity,
                "dtype": last.dtype,
                "fp8_weights": last.fp8,
                "axes": ["tokens", "width"],
                "max_tokens": last.max_tokens,
                "width": self._text_width(),
                "padding_stored": last.recipe.padding == "stored",
                "encoded_with_mask": last.recipe.masked,
                "denoiser_takes_mask": family.denoiser_takes_mask,
                "has_extras": self.has_text_extras,
                **family.text_notes,
            },
            "latents": self.vae and self._describe_latents(self.vae, memo),
        }

    def _describe_latents(self, vae: Vae, memo: Memo) -> dict[str, Any]:
        family = self.family
        scaling = family.scaling or self._stored_scaling(vae, memo)
        return {
            "identity": vae.identity,
            "dtype": vae.dtype,
            "axes": ["2C", "f", "h", "w"],
            "content": "raw mean, then raw log-variance",
            "channels": family.channels,
            "spatial_stride": family.spatial_stride,
            "temporal_stride": family.geometry.temporal_stride,
            "denoiser_input": "(sample - shift) * scale",
            "shift": scaling.shift,
            "scale": scaling.scale,
            "first_frame": family.first_frame,
            **family.latent_notes,
            **({"whole_clips": True} if vae.whole_clips else {}),
        }

    def _stored_scaling(self, vae: Vae, memo: Memo) -> Scaling:
        key = digest("latent statistics", vae.weights.identity)
        if key not in memo:  # remembered, so that a finished folder needs no download
            memo[key] = _read_statistics(vae)
        mean, std = memo[key]
        return Scaling.per_channel(mean, std, self.vae_scaling_factor)

    def _text_width(self) -> int:
        return sum(e.width for e in self.text_encoders if e.recipe.layer is not None)


def _read_statistics(vae: Vae) -> list[list[float]]:
    """Read them at full precision, which a VAE loaded in half precision has lost."""
    name = "diffusion_pytorch_model.safetensors"
    if isinstance(vae.weights, StoredWeights) and name in vae.weights.part.hashes:
        with safe_open(vae.weights.part.fetch() / name, "pt") as file:
            return [file.get_tensor(statistic).tolist() for statistic in _STATISTICS]
    import diffusers

    network = vae.weights.load(getattr(diffusers, vae.class_name), torch.float32)
    return [getattr(network, statistic).tolist() for statistic in _STATISTICS]


def _itemsize(dtype: str) -> int:
    return int(getattr(torch, dtype).itemsize)
