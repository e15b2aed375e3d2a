"""The units of work that ranks claim, and what a decode worker does with them."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from latentprep.data.catalog import read_clip, try_probe
from latentprep.errors import Rejected
from latentprep.media.info import Decoder, Source
from latentprep.plan.clip import Clip
from latentprep.plan.sample import Keys

TextTask = dict[str, str]  # a batch of captions, by key


@dataclass(frozen=True, slots=True)
class ClipJob:
    clip: Clip
    missing: Keys  # the files to make from its pixels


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
    job: ClipJob
    pixels_FHWC: NDArray[np.uint8]  # sRGB


def probe_file(path: Path) -> Iterator[Source | Rejected]:
    yield try_probe(path)


def decode_source(task: SourceTask, threads: int) -> Iterator[DecodedClip | Rejected]:
    """Yield the task's clips. A `Rejected` stands for all that have not come yet."""
    try:
        for job in task.jobs:
            yield DecodedClip(job, read_clip(task.source, job.clip, task.decoder, threads))
    except Rejected as error:
        yield error
