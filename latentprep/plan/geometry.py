"""What a model family can take. The families state it, and the planner obeys it."""

from dataclasses import dataclass
from fractions import Fraction
from typing import Any


@dataclass(frozen=True, kw_only=True, slots=True)
class Geometry:
    size_multiple: int
    temporal_stride: int = 1
    fps: Fraction = Fraction(1)
    frame_buckets: tuple[int, ...] = (1,)  # the defaults; (1,) for a model of stills
    legal_remainders: tuple[int, ...] = (1,)  # of a frame count over the stride
    trained_stride: int | None = None  # if it was trained on fewer lengths than it takes
    without_config: tuple[tuple[str, Any], ...] = ()  # defaults that a dataset config switches off
    conditions_on_size: bool = False  # the denoiser is told the source's size and the crop

    @property
    def takes_video(self) -> bool:
        return self.frame_buckets != (1,)

    def takes(self, num_frames: int) -> bool:
        if not self.takes_video:
            return num_frames == 1
        return num_frames % self.temporal_stride in self.legal_remainders

    def round_down(self, num_frames: int) -> int:
        return (num_frames - 1) // self.temporal_stride * self.temporal_stride + 1


def lengths_up_to(longest: int) -> tuple[int, ...]:
    """Return 17, 33, 49 and so on, which every video model takes, and then `longest`."""
    return (*range(17, longest, 16), longest)


# The datasets use this too, since they are given no model.
COGVIDEOX = Geometry(
    size_multiple=16,
    temporal_stride=4,
    fps=Fraction(8),
    frame_buckets=(49,),
    legal_remainders=(0, 1),
    trained_stride=8,
    without_config=(("clip_mode", "stride"), ("max_num_frames", 49)),
)
