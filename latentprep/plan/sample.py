"""A planned sample, and the cache keys of the files that it needs."""

from dataclasses import dataclass
from fractions import Fraction

from latentprep.hashing import digest
from latentprep.media.info import Decoder, Source
from latentprep.plan.clip import Clip

# Raise this when the same clip of the same file gives other pixels, so that caches are redone.
PIXEL_VERSION = 1


@dataclass(frozen=True, kw_only=True, slots=True)
class Sample:
    """One row of the manifest: one clip, at one size, with one caption."""

    name: str  # the path as listed
    source: Source
    clip: Clip
    decoder: Decoder
    caption: str


@dataclass(frozen=True, kw_only=True, slots=True)
class Outputs:
    """What the run saves, with everything outside the sample that shapes it."""

    vae: str | None  # identifies the weights and settings; None saves no latents
    text_encoder: str | None  # likewise
    videos: bool
    first_frames: bool
    video_fps: Fraction


@dataclass(frozen=True, kw_only=True, slots=True)
class Keys:
    """A sample's files, named as in its row. Files with equal keys have equal content."""

    prompt_embed: str | None = None
    video_latent: str | None = None
    image_latent: str | None = None
    video: str | None = None
    image: str | None = None

    def by_field(self) -> dict[str, str]:
        return {field: key for field in self.__dataclass_fields__ if (key := getattr(self, field))}


def pixel_key(source: Source, clip: Clip, decoder: Decoder) -> str:
    layout = clip.frames, clip.resized_hw, clip.resampling, clip.crop_yx, clip.size_hw, clip.flip
    return digest("pixels", PIXEL_VERSION, source.sha256, decoder, *layout)


def keys_of(sample: Sample, outputs: Outputs) -> Keys:
    pixels = pixel_key(sample.source, sample.clip, sample.decoder)
    first_frame = pixel_key(sample.source, sample.clip.first_frame(), sample.decoder)
    is_still = sample.source.info.kind == "still"
    saves_video = outputs.videos and not is_still
    saves_image = outputs.first_frames or (outputs.videos and is_still)
    vae, text_encoder = outputs.vae, outputs.text_encoder
    return Keys(
        prompt_embed=digest("text", text_encoder, sample.caption) if text_encoder else None,
        video_latent=digest("latent", vae, pixels) if vae else None,
        image_latent=digest("latent", vae, first_frame) if vae and outputs.first_frames else None,
        video=digest("mp4", pixels, str(outputs.video_fps)) if saves_video else None,
        image=digest("png", first_frame) if saves_image else None,
    )
