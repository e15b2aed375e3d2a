"""Turn rows into the tensors that a denoiser takes."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import torch

from latentprep.core.errors import Rejected
from latentprep.loaders.archive import ReadBuffer, load_saved
from latentprep.loaders.training.corpus import Batch, Draw
from latentprep.loaders.training.memory import empty

Fields = Mapping[str, Any]

_LOG_VARIANCE_RANGE = (-30, 20)  # diffusers' own
_CONDITION_ON_THE_MEAN = ("wan", "hunyuanvideo")  # the other pipelines sample a first frame
_BUFFER = ReadBuffer()


class CachedRow(NamedTuple):
    root: Path
    row: Fields
    empty_caption: Fields


class _Choice(NamedTuple):
    """A row, with the paths and the prompt of the variants that were drawn."""

    root: Path
    row: Fields
    is_mirrored: bool
    generator: torch.Generator

    def load(self, field: str, shape: Sequence[int | range] | None) -> Any:
        """Load a file, and check that each axis has the given length, or one in the given range.

        Copy a tensor before the next load, which overwrites it. Without a shape, expect a dict.
        """
        if not self.row.get(field):
            raise Rejected(
                f"{self.root}: has no {field} for {self.row['id']} with the caption "
                f"{self.row['prompt'][:40]!r}. Run prepare_dataset.py again."
            )
        path = self.root / self.row[field]
        loaded = load_saved(path, _BUFFER)
        if shape is None:
            fits = isinstance(loaded, dict)
        else:
            fits = isinstance(loaded, torch.Tensor) and loaded.ndim == len(shape)
            fits = fits and all(map(_is_within, loaded.shape, shape))
        if not fits:
            found = list(loaded.shape) if isinstance(loaded, torch.Tensor) else type(loaded)
            raise Rejected(
                f"{path}: holds {found}, which cannot be the {field} of its row. "
                "Delete it and run prepare_dataset.py again."
            )
        return loaded


class CacheReader:
    def __init__(self, info: Fields, *, samples: bool) -> None:
        self._latents, self._text, self._samples = info["latents"], info["text"], samples
        self._samples_images = samples and info["model"]["family"] not in _CONDITION_ON_THE_MEAN
        shift, scale = (torch.tensor(self._latents[key]).float() for key in ("shift", "scale"))
        self._shift = shift.view(-1, 1, 1, 1) if shift.any() else None
        self._scale = self._image_scale = scale.view(-1, 1, 1, 1)
        if self._latents.get("invert_scale_latents"):  # as CogVideoX 1.5's I2V pipeline
            self._image_scale = 1 / self._scale

    def __call__(self, draws: Sequence[Draw]) -> Batch:
        choices = list(map(_choose, draws))
        first = choices[0].row
        frames = (first["metadata"]["num_frames"] - 1) // self._latents["temporal_stride"] + 1
        latents = self._stack(choices, "video_latent", frames, self._samples)
        batch = {
            "latents": latents.mul_(self._scale),
            **self._stack_text(choices),
            "prompts": [choice.row["prompt"] for choice in choices],
            "metadata": list(map(_metadata, choices)),
        }
        if first.get("image_latent"):
            frames = frames if self._latents["first_frame"] == "grey clip" else 1
            latents = self._stack(choices, "image_latent", frames, self._samples_images)
            batch["image_latents"] = latents.mul_(self._image_scale)
        if first.get("image_embed"):
            any_shape = (range(1, 2**31),) * 2
            embeds = [choice.load("image_embed", any_shape).clone() for choice in choices]
            batch["image_embeds"] = torch.stack(embeds)
        return batch

    def _stack(
        self, choices: Sequence[_Choice], field: str, frames: int, samples: bool
    ) -> torch.Tensor:
        """Return shifted but unscaled latents, float32 [B, C, f, h, w]."""
        metadata, channels = choices[0].row["metadata"], self._latents["channels"]
        sides = [metadata[side] // self._latents["spatial_stride"] for side in ("height", "width")]
        latents_BCFHW = empty((len(choices), channels, frames, *sides), torch.float32)
        for latent_CFHW, choice in zip(latents_BCFHW, choices, strict=True):
            mean, log_variance = choice.load(field, (2 * channels, frames, *sides)).chunk(2)
            if samples:
                deviation = log_variance.float().clamp_(*_LOG_VARIANCE_RANGE).mul_(0.5).exp_()
                latent_CFHW.normal_(generator=choice.generator).mul_(deviation).add_(mean)
            else:
                latent_CFHW.copy_(mean)
        return latents_BCFHW if self._shift is None else latents_BCFHW.sub_(self._shift)

    def _stack_text(self, choices: Sequence[_Choice]) -> Batch:
        length, width = self._text["max_tokens"], self._text["width"]
        shape = length if self._text["padding_stored"] else range(length + 1), width
        embeddings = (choice.load("prompt_embed", shape) for choice in choices)
        batch = {"prompt_embeds": _pad_and_stack(embeddings, len(choices), length)}
        if self._text["has_extras"]:
            extras = [choice.load("prompt_extras", None) for choice in choices]
            if "attention_mask" in extras[0]:
                masks = (one["attention_mask"] for one in extras)
                batch["prompt_attention_mask"] = _pad_and_stack(masks, len(choices), length)
            if "pooled" in extras[0]:
                batch["pooled_prompt_embeds"] = torch.stack([one["pooled"] for one in extras])
        return batch


def _choose(draw: Draw) -> _Choice:
    root, row, empty_caption = draw.record
    variants = (row.get("variants") or {}) if draw.augments else {}
    rng, mirrored, caption = Random(draw.seed), variants.get("mirrored"), {}
    flips = bool(mirrored) and rng.random() < row["training"].get("flip_chance", 0)
    if draw.drops_caption:
        caption = empty_caption
    elif orders := variants.get("tag_orders"):
        distinct = [row, *(order for order in orders if order["prompt"] != row["prompt"])]
        caption = distinct[int(rng.random() * len(distinct))]
    row = row | caption | (mirrored if flips else {})
    return _Choice(root, row, flips, torch.Generator().manual_seed(draw.seed))


def _metadata(choice: _Choice) -> dict[str, Any]:
    row = choice.row
    metadata = {key: row[key] for key in ("id", "source", "dataset")} | row["metadata"]
    metadata["flipped"] = row["origin"]["flip"] != choice.is_mirrored
    if choice.is_mirrored and "crop_top_left" in metadata:
        top, left = metadata["crop_top_left"]
        metadata["crop_top_left"] = [top, row["origin"]["resized_hw"][1] - metadata["width"] - left]
    return dict(metadata)


def _pad_and_stack(sequences: Iterator[torch.Tensor], count: int, length: int) -> torch.Tensor:
    """Copy each sequence before asking for the next."""
    first = next(sequences)
    stacked = empty((count, length, *first.shape[1:]), first.dtype)
    for slot, sequence in zip(stacked, chain([first], sequences), strict=True):
        slot[: len(sequence)] = sequence
        slot[len(sequence) :].zero_()
    return stacked


def _is_within(length: int, allowed: int | range) -> bool:
    return length in allowed if isinstance(allowed, range) else length == allowed
