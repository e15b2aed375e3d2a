"""What a kind of artifact is made from, and what its encoder therefore gets."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Protocol

from latentprep.media.clips import Excerpt
from latentprep.media.sound import Span
from latentprep.plan.ranges import cut, start_of
from latentprep.plan.sample import Sample
from latentprep.sources.item import Role

Description = Mapping[str, Any]  # what an encoder says of itself, as in dataset_info.json


class Footage(Protocol):
    """A planned sample, or a stored row with its files found again."""

    @property
    def excerpt(self) -> Excerpt: ...

    def partners_as(self, role: Role) -> tuple[Excerpt, ...]: ...


@dataclass(frozen=True)
class Caption:
    """The encoder gets a `Prompt`."""


@dataclass(frozen=True)
class Frames:
    """The encoder gets a clip as uint8 sRGB [F, H, W, 3], or a mask as [F, H, W, 1].

    A sample that has no such file has no artifact of the kind.
    """

    role: Role | None = None  # None is the sample's own clip
    number: int = 0  # among the files of that role
    is_keyframe: ClassVar[bool] = False  # a frame that a video is generated from

    def resolve(
        self, sample: Footage, encoder: Description
    ) -> Excerpt | tuple[Excerpt, ...] | None:
        if self.role:
            return next(iter(sample.partners_as(self.role)[self.number :]), None)
        excerpt = sample.excerpt
        frames = self.pick(excerpt.clip.frames, encoder)
        if frames == excerpt.clip.frames:
            return excerpt
        return excerpt._replace(clip=replace(excerpt.clip, frames=frames))

    def pick(self, frames: tuple[int, ...], encoder: Description) -> tuple[int, ...]:
        return frames

    def length(self, num_frames: int, encoder: Description) -> int:
        """Count the frames that the encoder sees. Any beyond those picked are grey."""
        return num_frames


@dataclass(frozen=True)
class FirstFrame(Frames):
    """The encoder gets the clip's first frame, [1, H, W, 3]. Some VAEs add grey frames to it."""

    is_keyframe = True

    def pick(self, frames: tuple[int, ...], encoder: Description) -> tuple[int, ...]:
        return frames[:1]

    def length(self, num_frames: int, encoder: Description) -> int:
        return num_frames if _takes_grey_clip(encoder) else 1


@dataclass(frozen=True)
class LastFrame(FirstFrame):
    """The encoder gets the last frame. A VAE that adds grey frames gets the first before it."""

    def pick(self, frames: tuple[int, ...], encoder: Description) -> tuple[int, ...]:
        return (frames[0], *frames[1:][-1:]) if _takes_grey_clip(encoder) else frames[-1:]


@dataclass(frozen=True)
class MaskOrWhite(Frames):
    """The sample's mask, which is white all over if it has none."""

    role: Role | None = "mask"

    def resolve(self, sample: Footage, encoder: Description) -> Excerpt:
        return next(iter(sample.partners_as("mask")), _white(sample))


@dataclass(frozen=True)
class ControlPart(Frames):
    """The VAE gets a clip and a mask, and sees mid grey wherever the mask has the other colour.

    Without a control, the target gives the part under black, and nothing is under white.
    """

    role: Role | None = "control"
    under_white: bool = False

    def resolve(self, sample: Footage, encoder: Description) -> tuple[Excerpt, ...]:
        mask, controls = MaskOrWhite().resolve(sample, encoder), sample.partners_as("control")
        is_empty = not controls if self.under_white else mask.clip.plane == "white"
        # An empty part is a white mask alone, so that all samples of a shape share it.
        return (_white(sample),) if is_empty else (*(controls or [sample.excerpt]), mask)


@dataclass(frozen=True)
class Audio(Frames):
    """The encoder gets the `Sound` that plays during the clip, at its own `sample_rate`.

    Where others count frames, as in a kind's `shape`, this counts samples.
    """

    @staticmethod
    def span(sample: Sample, rate: int) -> Span:
        clip, info, time_range = sample.clip, sample.source.info, sample.item.time_range
        fps = clip.fps or sample.settings.geometry.fps  # a still lasts for a frame of the model's
        num_samples = round(len(clip.frames) * rate / fps)
        # Not the first frame's own instant, which may be long past if that frame is held.
        start = clip.start / fps
        if sample.shot.frames and info.fps:  # the clip's start counts from the shot's
            start += start_of(sample.shot.frames.start, info)
        elif time_range and info.fps:  # or from the range's
            start += start_of(cut(info, time_range)[0], info)
        return Span(
            start=round(start * rate), num_samples=num_samples, sample_rate=rate, flip=clip.flip
        )


Input = Caption | Frames


def _white(sample: Footage) -> Excerpt:
    return sample.excerpt._replace(clip=replace(sample.excerpt.clip, plane="white"))


def _takes_grey_clip(encoder: Description) -> bool:
    return encoder.get("first_frame") == "grey clip"
