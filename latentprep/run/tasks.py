"""The units of work that ranks claim, and what a decode worker does with them."""

from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from latentprep.data.catalog import read_clips, try_probe
from latentprep.errors import Rejected
from latentprep.media.info import Decoder, Source
from latentprep.media.statistics import Statistics, measure
from latentprep.plan.clip import Clip
from latentprep.plan.sample import File


@dataclass(frozen=True, slots=True)
class ClipJob:
    clip: Clip
    files: tuple[File, ...]  # to make from its pixels, or from its first frame
    video_fps: Fraction


@dataclass(frozen=True, slots=True)
class SourceTask:
    """A source with all its clips."""

    source: Source
    decoder: Decoder
    jobs: tuple[ClipJob, ...]

    def __str__(self) -> str:
        return str(self.source.path)


@dataclass(frozen=True, slots=True)
class DecodedClip:
    position: int  # among its task's jobs
    job: ClipJob
    pixels_FHWC: NDArray[np.uint8]  # sRGB
    statistics: Statistics


def probe_file(path: Path) -> Iterator[Source | Rejected]:
    yield try_probe(path)


def decode_source(task: SourceTask, threads: int) -> Iterator[DecodedClip | Rejected]:
    """Yield the task's clips. A `Rejected` stands for all that have not come yet."""
    clips = [job.clip for job in task.jobs]
    try:
        for position, pixels_FHWC in read_clips(task.source, clips, task.decoder, threads):
            yield DecodedClip(position, task.jobs[position], pixels_FHWC, measure(pixels_FHWC))
    except Rejected as error:
        yield error
