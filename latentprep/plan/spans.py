"""Which stretches of a timeline become clips."""

import math
from collections.abc import Iterable

from latentprep.plan.settings import Settings
from latentprep.plan.sizes import nearest


def choose_spans(available: int, settings: Settings) -> list[range]:
    """Return each clip's positions among `available` frames. A video too short has no clip."""
    if settings.clip_mode == "stride":
        return _strided(available, settings)
    return [
        range(start, start + length)
        for length in _lengths(available, settings)
        for start in _starts(available, length, settings)
    ]


def shortest_length(settings: Settings) -> int | None:
    """Return the fewest frames that a video needs, or None if no bucket takes videos."""
    stride = settings.geometry.temporal_stride
    if settings.clip_mode == "full":
        return stride + 1
    floor = stride + 1 if settings.rounds_lengths else 2
    return min((bucket for bucket in settings.frame_buckets if bucket >= floor), default=None)


def _strided(available: int, settings: Settings) -> list[range]:
    """Stride evenly from the first frame: 9 frames of 20 are 0, 2, ..., 16."""
    length = min(available, settings.max_num_frames or available)
    if settings.size_rule != "keep":
        # The bucket of 1 frame is for stills. A video takes it only if there is no other.
        length = nearest([n for n in settings.frame_buckets if n > 1] or [1], length)
    if length > available:
        length = max((n for n in settings.frame_buckets if 1 < n <= available), default=0)
    if not length:
        return []
    length = settings.geometry.round_down(length) if settings.rounds_lengths else length
    stride = available // length
    return [range(0, length * stride, stride)]


def _lengths(available: int, settings: Settings) -> list[int]:
    limit = min(available, settings.max_num_frames or available)
    if settings.clip_mode == "full":
        fitting = [settings.geometry.round_down(limit)]
    else:
        fitting = sorted({bucket for bucket in settings.frame_buckets if bucket <= limit})
        if settings.every_length:
            return fitting
    if settings.rounds_lengths:
        fitting = [settings.geometry.round_down(length) for length in fitting]
    return [length for length in fitting[-1:] if length > 1]


def _starts(available: int, length: int, settings: Settings) -> Iterable[int]:
    last = available - length
    match settings.clip_mode:
        case "middle":
            return [last // 2]
        case "chunk":
            return range(0, last + 1, length)
        case "slide":
            return range(0, last + 1, settings.frame_stride)
        case "uniform":
            return _spread(last, settings.frame_sample)
        case "cover":
            return _spread(last, math.ceil(available / length))
        case _:
            return [0]


def _spread(last: int, count: int) -> list[int]:
    """Space `count` starts from 0 to `last`. Equal ones are one clip."""
    count = min(count, last + 1)
    return [step * last // max(1, count - 1) for step in range(count)]
