"""A planned sample, and the cache keys of the files that it needs."""

from dataclasses import dataclass
from typing import Literal

from latentprep.hashing import digest
from latentprep.media.info import Decoder, Source
from latentprep.plan.clip import Clip
from latentprep.plan.settings import Settings
from latentprep.sources.item import Item

# Raise this when the same clip of the same file gives other pixels, so that caches are redone.
PIXEL_VERSION = 1

Kind = Literal["prompt_embed", "video_latent", "image_latent", "video", "image"]
MIRRORED = "mirrored"


@dataclass(frozen=True, kw_only=True, slots=True)
class Sample:
    """One row of the manifest: one clip, at one size, with one caption."""

    item: Item
    settings: Settings
    source: Source
    clip: Clip
    decoder: Decoder
    caption: str
    shuffled_captions: tuple[str, ...]


@dataclass(frozen=True, kw_only=True, slots=True)
class Outputs:
    """What the run saves, with everything outside the sample that shapes it."""

    vae: str | None  # identifies the weights and settings; None saves no latents
    text_encoder: str | None  # likewise
    videos: bool
    first_frames: bool


@dataclass(frozen=True, slots=True)
class File:
    """One of a sample's files. Files with equal keys have equal content."""

    kind: Kind
    key: str
    made_from: Clip | str  # pixels, or a caption
    variant: str = ""  # MIRRORED, or the name of a tag order


def pixel_key(source: Source, clip: Clip, decoder: Decoder) -> str:
    layout = clip.frames, clip.resized_hw, clip.resampling, clip.crop_yx, clip.size_hw, clip.flip
    return digest("pixels", PIXEL_VERSION, source.sha256, decoder, *layout)


def text_key(text_encoder: str, caption: str) -> str:
    return digest("text", text_encoder, caption)


def tag_order(number: int) -> str:
    return f"tags_{number}"


def files_of(sample: Sample, outputs: Outputs) -> tuple[File, ...]:
    files = []
    if encoder := outputs.text_encoder:
        orders = {tag_order(n): text for n, text in enumerate(sample.shuffled_captions, 1)}
        for variant, caption in {"": sample.caption, **orders}.items():
            files.append(File("prompt_embed", text_key(encoder, caption), caption, variant))

    def add(kind: Kind, maker: str, clip: Clip, variant: str = "") -> None:
        key = digest(maker, pixel_key(sample.source, clip, sample.decoder))
        files.append(File(kind, key, clip, variant))

    if outputs.vae:
        mirrored = {MIRRORED: sample.clip.mirrored()} if sample.settings.flip_chance else {}
        for variant, clip in {"": sample.clip, **mirrored}.items():
            add("video_latent", outputs.vae, clip, variant)
            if outputs.first_frames:
                add("image_latent", outputs.vae, clip.first_frame(), variant)
    is_still = sample.source.info.kind == "still"
    if outputs.videos and not is_still:
        add("video", f"mp4 at {sample.settings.target_fps}", sample.clip)
    if outputs.first_frames or (outputs.videos and is_still):
        add("image", "png", sample.clip.first_frame())
    return tuple(files)
