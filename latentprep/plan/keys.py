"""The files that a sample needs, and the cache key of each."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from latentprep.core.errors import UsageError
from latentprep.core.hashing import digest
from latentprep.media.clips import Clip
from latentprep.media.info import Decoder, Source
from latentprep.plan.kinds import KINDS, MIRRORED, TEXT, Caption, Kind, Outputs, tag_order
from latentprep.plan.sample import Sample

# Raise this when the same clip of the same file gives other pixels, so that caches are redone.
PIXEL_VERSION = 1

Prompt = tuple[str, bool]  # a caption, and whether it goes into the image template


class Artifact(NamedTuple):
    """One of a sample's files. Artifacts with equal keys have equal content, up to rounding."""

    kind: Kind
    key: str
    variant: str = ""  # MIRRORED, or the name of a tag order
    # What it is made from. One that is carried over from an earlier run needs neither.
    prompt: Prompt | None = None
    clip: Clip | None = None
    num_frames: int = 0  # that the encoder sees; those beyond the clip's are grey


def pixel_key(source: Source, clip: Clip, decoder: Decoder) -> str:
    layout = clip.frames, clip.resized_hw, clip.resampling, clip.crop_yx, clip.size_hw, clip.flip
    corrections = [name for name, first in source.info.corrections if first <= clip.frames[-1]]
    return digest("pixels", PIXEL_VERSION, source.sha256, decoder, *layout, *corrections)


def artifact_key(kind: Kind, encoder_identity: str, *inputs: object) -> str:
    """The kind's name is no part of it, so a still's first frame shares its latent."""
    return digest(*filter(None, [kind.output]), encoder_identity, *inputs)


def caption_artifacts(
    captions: Sequence[str], is_still: bool, outputs: Outputs
) -> Iterator[Artifact]:
    """Yield those that need no pixels. `captions` are a row's own, then its tag orders."""
    kinds = [k for k in KINDS if k.inputs == (Caption(),) and k.is_wanted(outputs, is_still)]
    for number, caption in enumerate(captions):
        prompt = caption, is_still and outputs.image_template
        for kind in kinds:
            identity = outputs.encoders[kind.encoder]["identity"]
            key = artifact_key(kind, identity, *_prompt_fields(kind, prompt, outputs))
            yield Artifact(kind, key, tag_order(number), prompt)


def pixel_artifacts(sample: Sample, outputs: Outputs) -> Iterator[Artifact]:
    is_still = sample.source.info.kind == "still"
    own_pixels = pixel_key(sample.source, sample.clip, sample.decoder)
    mirrored = {MIRRORED: sample.clip.mirrored()} if sample.settings.flip_chance else {}
    for kind in KINDS:
        if not (frames := kind.frames) or not kind.is_wanted(outputs, is_still):
            continue
        if kind.reads_caption and sample.shuffled_captions:
            raise UsageError(f"A {kind.name} has no tag orders. Remove --shuffle_tags.")
        encoder = outputs.encoders.get(kind.encoder, {})
        fps = sample.settings.target_fps
        identity = kind.media.identity(fps) if kind.media else encoder["identity"]
        length = frames.length(len(sample.clip.frames), encoder)
        prompt = (sample.caption, is_still and outputs.image_template)
        text = _prompt_fields(kind, prompt, outputs) if kind.reads_caption else ()
        for variant, whole in {"": sample.clip, **({} if kind.media else mirrored)}.items():
            clip = frames.of(whole)
            is_own = clip is sample.clip
            pixels = own_pixels if is_own else pixel_key(sample.source, clip, sample.decoder)
            key = artifact_key(kind, identity, *text, pixels, length)
            yield Artifact(kind, key, variant, prompt if text else None, clip, length)


def _prompt_fields(kind: Kind, prompt: Prompt, outputs: Outputs) -> tuple[object, ...]:
    return prompt, *(outputs.text_corrections(prompt[0]) if kind.encoder == TEXT else ())
