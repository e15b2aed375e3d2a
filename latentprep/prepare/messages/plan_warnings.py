"""Warnings about a plan that is valid, but may not be what the user meant."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from latentprep.media.info import Size
from latentprep.plan.sample import Sample

_MAX_SPEED_CHANGE, _MAX_STRETCH = 0.25, 1.1
# What changes the speed and what keeps it, by whether the clip mode is stride.
_SPEED_CAUSES = {
    True: ("--clip_mode stride", "--clip_mode head or cover"),
    False: ("Taking every frame", "A right source_fps, or --target_fps,"),
}


@dataclass
class Spread:
    """What is kept of a series of numbers."""

    count: int = 0
    total: float = 0.0
    least: float = math.inf
    most: float = -math.inf

    def add(self, value: float) -> None:
        self.count, self.total = self.count + 1, self.total + value
        self.least, self.most = min(self.least, value), max(self.most, value)


def stretch_of(sample: Sample) -> float:
    """Return how much more one side is scaled than the other, from 1 up."""
    (height, width), (old_height, old_width) = sample.clip.resized_hw, sample.source.info.size_hw
    return max(height * old_width, width * old_height) / min(height * old_width, width * old_height)


class PlanWarnings:
    """Sees each sample once, and keeps none."""

    def __init__(self) -> None:
        self._changed_speeds = {is_stride: Spread() for is_stride in _SPEED_CAUSES}
        self._stretches = Spread()
        self._num_repeating = 0
        self._capped: tuple[int, int] | None = None  # a bucket, and the cap that is below it
        self._untrained_lengths: set[int] = set()
        self._trained_stride = 0
        self._listed_sizes: set[Size] = set()
        self._used_sizes: set[Size] = set()

    def add(self, sample: Sample) -> None:
        clip, settings = sample.clip, sample.settings
        self._used_sizes.add(clip.size_hw)
        if settings.size_rule == "listed":
            self._listed_sizes.update(size for size, _ in settings.listed_buckets)
        if settings.fit == "stretch" and (stretch := stretch_of(sample)) > _MAX_STRETCH:
            self._stretches.add(stretch)
        length, is_stride = len(clip.frames), settings.clip_mode == "stride"
        if length == 1:
            return
        speed = float(settings.target_fps) / float(clip.fps or settings.target_fps)
        if abs(speed - 1) > _MAX_SPEED_CHANGE:
            self._changed_speeds[is_stride].add(speed)
        self._num_repeating += len(set(clip.frames)) < length
        cap, longest = settings.max_num_frames, max(settings.frame_buckets)
        if is_stride and cap and length < longest <= sample.source.info.num_frames:
            self._capped = longest, cap
        if (stride := settings.geometry.trained_stride) and length % stride != 1:
            self._untrained_lengths.add(length)
            self._trained_stride = stride

    def __iter__(self) -> Iterator[str]:
        if count := self._stretches.count:
            yield (
                f"{count} samples are stretched to fit their bucket, by up to "
                f"{self._stretches.most - 1:.0%}. --video_reshape_mode center crops them instead, "
                "and --resolutions takes buckets of their own shape."
            )
        for is_stride, (cause, way_out) in _SPEED_CAUSES.items():
            if (speeds := self._changed_speeds[is_stride]).count:
                span = " to ".join(dict.fromkeys(f"{s:.2g}x" for s in (speeds.least, speeds.most)))
                yield (
                    f"{cause} changes the speed of motion in {speeds.count} clips: at the target "
                    f"rate they play at {span}. {way_out} keeps the real speed."
                )
        if count := self._num_repeating:
            yield f"{count} clips repeat frames, as their source is slower than --target_fps."
        if self._capped:
            yield "No video takes {} frames while --max_num_frames is {}.".format(*self._capped)
        if self._untrained_lengths:
            lengths = ", ".join(map(str, sorted(self._untrained_lengths)))
            rule = f"{self._trained_stride}k+1"
            yield f"Clips of {lengths} frames can be encoded, but the model was trained on {rule}."
        if unused := sorted(self._listed_sizes - self._used_sizes):
            sizes = ", ".join(f"{width}x{height}" for height, width in unused)
            yield f"No sample has these size_buckets: {sizes}. A source takes only one of them."
