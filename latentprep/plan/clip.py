"""Which pixels make a sample. All of it is settled before a frame is decoded."""

from dataclasses import dataclass, replace
from fractions import Fraction
from random import Random
from typing import Literal

from latentprep.errors import Reason, Rejected
from latentprep.media.info import MediaInfo, Resampling, Size, check_frame_size

SIZE_BUCKETS = (256, 320, 384, 480, 512, 576, 720, 768, 960, 1024, 1280, 1536)

Fit = Literal["keep", "stretch", "center", "random"]
Shape = tuple[int, int, int]  # frames, height, width


@dataclass(frozen=True, kw_only=True, slots=True)
class ClipRules:
    fit: Fit  # "keep" uses no buckets
    max_num_frames: int
    frame_buckets: tuple[int, ...]
    height_buckets: tuple[int, ...]
    width_buckets: tuple[int, ...]
    flip_chance: float = 0.0


@dataclass(frozen=True, kw_only=True, slots=True)
class Clip:
    """Take these frames upright, resize them, crop them, then flip them."""

    frames: tuple[int, ...]  # in display order; a still has (0,)
    resized_hw: Size
    resampling: Resampling
    crop_yx: tuple[int, int]  # the top left corner
    size_hw: Size
    flip: bool

    @property
    def shape(self) -> Shape:
        return len(self.frames), *self.size_hw

    def first_frame(self) -> "Clip":
        return replace(self, frames=self.frames[:1])


def plan_clip(info: MediaInfo, rules: ClipRules, rng: Random) -> Clip:
    """Plan a source's clip, or raise `Rejected`. Only the crop and the flip depend on `rng`."""
    size_hw = resized_hw = info.size_hw
    if rules.fit != "keep":
        size_hw = resized_hw = (
            _nearest(rules.height_buckets, info.size_hw[0]),
            _nearest(rules.width_buckets, info.size_hw[1]),
        )
    crops = rules.fit in ("center", "random")
    if crops:
        resized_hw = _cover(info.size_hw, size_hw)
        check_frame_size(*resized_hw)
    # Only random() is promised to give the same draws in every Python.
    flip_draw, *crop_draws = rng.random(), rng.random(), rng.random()
    top, left = (
        int(draw * (resized - kept + 1)) if rules.fit == "random" else (resized - kept) // 2
        for draw, resized, kept in zip(crop_draws, resized_hw, size_hw, strict=True)
    )
    return Clip(
        frames=(0,) if info.kind == "still" else choose_frames(info.num_frames, rules),
        resized_hw=resized_hw,
        resampling="bicubic" if crops else "bilinear",
        crop_yx=(top, left),
        size_hw=size_hw,
        flip=flip_draw < rules.flip_chance,
    )


def choose_frames(num_frames: int, rules: ClipRules) -> tuple[int, ...]:
    """Stride evenly from the first frame: 9 frames of 20 are 0, 2, ..., 16."""
    length = min(num_frames, rules.max_num_frames)
    if rules.fit != "keep":
        length = _nearest(rules.frame_buckets, length)
    if length > num_frames:
        length = max((bucket for bucket in rules.frame_buckets if bucket <= num_frames), default=0)
    if not length:
        raise Rejected(
            f"has {num_frames} frames, but the shortest bucket needs {min(rules.frame_buckets)}. "
            "Add a shorter length to --frame_buckets.",
            Reason.TOO_SHORT,
        )
    stride = num_frames // length
    return tuple(range(0, length * stride, stride))


def sampled_fps(info: MediaInfo, clip: Clip) -> Fraction | None:
    """Return the rate at which the clip's frames were taken from the source."""
    stride = clip.frames[1] - clip.frames[0] if len(clip.frames) > 1 else 1
    return info.fps and info.fps / stride


def _nearest(buckets: tuple[int, ...], value: int) -> int:
    return min(buckets, key=lambda bucket: abs(bucket - value))  # a tie goes to the first listed


def _cover(source_hw: Size, bucket_hw: Size) -> Size:
    """Return the smallest size of the source's shape that covers the bucket."""
    (source_height, source_width), (height, width) = source_hw, bucket_hw
    if source_width * height > width * source_height:
        return height, source_width * height // source_height
    return source_height * width // source_width, width
