"""A planned sample, and the cache keys of the files that it needs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from latentprep.core.hashing import digest
from latentprep.media.clips import Clip
from latentprep.media.info import Decoder, Source
from latentprep.plan.settings import Settings
from latentprep.sources.item import Item

# Raise this when the same clip of the same file gives other pixels, so that caches are redone.
PIXEL_VERSION = 1

Kind = Literal[
    "prompt_embed", "prompt_extras", "video_latent", "image_latent", "image_embed", "video", "image"
]
TEXT_KINDS: tuple[Kind, ...] = ("prompt_embed", "prompt_extras")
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

    # These identify weights and settings. None saves nothing from that network.
    vae: str | None = None
    text_encoder: str | None = None
    image_encoder: str | None = None
    # For a caption, what an earlier release got wrong. It follows from `text_encoder`.
    text_corrections: Callable[[str], Sequence[str]] = field(default=lambda _: (), repr=False)
    text_extras: bool = False
    image_template: bool = False
    grey_clip: bool = False  # a first frame is encoded with grey frames after it
    videos: bool = False
    first_frames: bool = False


@dataclass(frozen=True, slots=True)
class File:
    """One of a sample's files. Files with equal keys have equal content, up to rounding."""

    kind: Kind
    key: str
    variant: str = ""  # MIRRORED, or the name of a tag order
    # What it is made from. A file that is carried over from an earlier run needs neither.
    prompt: tuple[str, bool] | None = None  # a caption, and whether it takes the image template
    clip: Clip | None = None
    num_frames: int = 0  # that the VAE sees; those beyond the clip's are grey


def pixel_key(source: Source, clip: Clip, decoder: Decoder) -> str:
    layout = clip.frames, clip.resized_hw, clip.resampling, clip.crop_yx, clip.size_hw, clip.flip
    corrections = [name for name, first in source.info.corrections if first <= clip.frames[-1]]
    return digest("pixels", PIXEL_VERSION, source.sha256, decoder, *layout, *corrections)


def pixel_file_key(maker: str, pixels: str, num_frames: int) -> str:
    return digest(maker, pixels, num_frames)


def tag_order(number: int) -> str:
    return f"tags_{number}"


def text_files(captions: Sequence[str], is_still: bool, outputs: Outputs) -> Iterator[File]:
    """`captions` are a row's own, then its tag orders."""
    for number, caption in enumerate(captions if outputs.text_encoder else ()):
        prompt = caption, is_still and outputs.image_template
        corrections = outputs.text_corrections(caption)
        for kind in TEXT_KINDS[: 2 if outputs.text_extras else 1]:
            key = digest(kind, outputs.text_encoder, prompt, *corrections)
            yield File(kind, key, tag_order(number) if number else "", prompt=prompt)


def pixel_files(sample: Sample, outputs: Outputs) -> Iterator[File]:
    own_pixels = pixel_key(sample.source, sample.clip, sample.decoder)

    def file(kind: Kind, maker: str, clip: Clip, variant: str = "", num_frames: int = 0) -> File:
        num_frames = num_frames or len(clip.frames)
        is_own = clip is sample.clip
        pixels = own_pixels if is_own else pixel_key(sample.source, clip, sample.decoder)
        key = pixel_file_key(maker, pixels, num_frames)
        return File(kind, key, variant, clip=clip, num_frames=num_frames)

    mirrored = {MIRRORED: sample.clip.mirrored()} if sample.settings.flip_chance else {}
    for variant, clip in {"": sample.clip, **mirrored}.items():
        if outputs.vae:
            yield file("video_latent", outputs.vae, clip, variant)
        if outputs.vae and outputs.first_frames:
            length = len(clip.frames) if outputs.grey_clip else 1
            yield file("image_latent", outputs.vae, clip.first_frame(), variant, length)
        if outputs.image_encoder:
            yield file("image_embed", outputs.image_encoder, clip.first_frame(), variant)
    is_still = sample.source.info.kind == "still"
    if outputs.videos and not is_still:
        yield file("video", f"mp4 at {sample.settings.target_fps}", sample.clip)
    if outputs.first_frames or (outputs.videos and is_still):
        yield file("image", "png", sample.clip.first_frame())
