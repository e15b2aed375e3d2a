"""The units of work that ranks claim, and what a decode worker does with them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from latentprep.core.errors import Rejected
from latentprep.core.location import Location, SourceState
from latentprep.media.clips import Clip, read_clips
from latentprep.media.info import Decoder, Source
from latentprep.media.installation import check_decoders, try_probe
from latentprep.media.statistics import Statistics, measure
from latentprep.plan.keys import Artifact

# A decoder is taken for hung when it is some hundred times slower than usual.
_BASE_SECONDS = 60
_MAX_PROBE_SECONDS = 7200
_PROBED_BYTES_PER_SECOND = 100_000
_DECODED_PIXELS_PER_SECOND = 2_000_000


@dataclass(frozen=True, slots=True)
class ProbeTask:
    location: Location
    state: SourceState  # as the leader saw it
    decoder: ClassVar[Decoder] = "pyav"

    def __str__(self) -> str:
        return str(self.location)

    @property
    def default_timeout(self) -> float:
        size, _, _ = self.state.stamp
        return min(_BASE_SECONDS + size / _PROBED_BYTES_PER_SECOND, _MAX_PROBE_SECONDS)


@dataclass(frozen=True, slots=True)
class ClipJob:
    clip: Clip
    artifacts: tuple[Artifact, ...]  # to make from its pixels, or from its first frame
    video_fps: Fraction


@dataclass(frozen=True, slots=True)
class SourceTask:
    """A source with all its clips."""

    source: Source
    decoder: Decoder
    jobs: tuple[ClipJob, ...]

    def __str__(self) -> str:
        return str(self.source.location)

    @property
    def default_timeout(self) -> float:
        ends = sorted(job.clip.frames[-1] for job in self.jobs)
        num_frames = max(end - before for before, end in pairwise([-1, *ends]))
        sizes = {self.source.info.size_hw, *(job.clip.resized_hw for job in self.jobs)}
        return _BASE_SECONDS + num_frames * sum(map(math.prod, sizes)) / _DECODED_PIXELS_PER_SECOND


@dataclass(frozen=True, slots=True)
class DecodedClip:
    position: int  # among its task's jobs
    job: ClipJob
    pixels_FHWC: NDArray[np.uint8]  # sRGB
    statistics: Statistics


def decode_good_samples(decoder: Decoder) -> tuple[()]:
    check_decoders(decoder)
    return ()


def probe_file(task: ProbeTask) -> Iterator[Source | Rejected]:
    yield try_probe(task.location)


def decode_source(task: SourceTask, threads: int) -> Iterator[DecodedClip | Rejected]:
    """Yield the task's clips. A `Rejected` stands for all that have not come yet."""
    clips = [job.clip for job in task.jobs]
    try:
        for position, pixels_FHWC in read_clips(task.source, clips, task.decoder, threads):
            yield DecodedClip(position, task.jobs[position], pixels_FHWC, measure(pixels_FHWC))
    except Rejected as error:
        yield error
