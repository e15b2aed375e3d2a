"""The whole job as rank 0 sees it: every input's samples, or why it has none."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from latentprep.data.datasets import VideoDataset
from latentprep.data.sampler import BucketSampler
from latentprep.errors import Rejected
from latentprep.media.info import Decoder, Source
from latentprep.plan.clip import Clip
from latentprep.plan.sample import File, Outputs, Sample, files_of, text_key
from latentprep.run.tasks import ClipJob, SourceTask, TextTask
from latentprep.store.rows import Row

_CAPTIONS_PER_BATCH = 16

Planned = tuple[Sample, tuple[File, ...]]


@dataclass
class Plan:
    dataset: VideoDataset
    outputs: Outputs
    # Each input is in one of these two, under its position in the list.
    accepted: dict[int, list[Planned]] = field(default_factory=dict)
    rejected: dict[int, Rejected] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for position in range(len(self.dataset)):
            try:
                samples = self.dataset._catalog.plan(position)
            except Rejected as error:
                self.rejected[position] = error
            else:
                self.accepted[position] = [(s, files_of(s, self.outputs)) for s in samples]

    def reject(self, position: int, error: Rejected) -> None:
        """Leave out all of an input's samples."""
        sample, _ = self.accepted.pop(position)[0]
        self.rejected[position] = error.about(sample.item.source)

    def samples(self) -> Iterator[Planned]:
        return (planned for group in self.accepted.values() for planned in group)

    def empty_caption(self) -> File | None:
        """Return the embedding that trainers swap in for caption dropout."""
        encoder = self.outputs.text_encoder
        return (
            File("prompt_embed", text_key(encoder, ""), "") if encoder and self.accepted else None
        )

    def files_by_key(self) -> dict[str, File]:
        files = [file for _, its_files in self.samples() for file in its_files]
        return {file.key: file for file in (*files, self.empty_caption()) if file}

    def rejected_rows(self) -> list[Row]:
        items = self.dataset._catalog.listing.items
        return [
            {
                "source": items[position].source,
                "dataset": items[position].dataset,
                "reason": error.reason.value,
                "message": str(error),
            }
            for position, error in sorted(self.rejected.items())
        ]

    def text_tasks(self, missing: Collection[str]) -> list[TextTask]:
        pairs = [
            (key, file.made_from)
            for key, file in self.files_by_key().items()
            if key in missing and isinstance(file.made_from, str)
        ]
        starts = range(0, len(pairs), _CAPTIONS_PER_BATCH)
        return [dict(pairs[start : start + _CAPTIONS_PER_BATCH]) for start in starts]

    def source_tasks(self, missing: Collection[str]) -> list[SourceTask]:
        """Return the decoding that is left, in the sampler's order. No key is made twice."""
        unassigned = set(missing)
        jobs = {
            position: its_jobs
            for position, group in self.accepted.items()
            if (its_jobs := [job for planned in group for job in _take_jobs(planned, unassigned)])
        }
        if not jobs:
            return []
        positions = list(jobs)
        by_source: defaultdict[tuple[Source, Decoder], list[ClipJob]] = defaultdict(list)
        for batch in BucketSampler(self.dataset._subset(positions), shuffle=False):
            for position in (positions[index] for index in batch):
                sample, _ = self.accepted[position][0]
                by_source[sample.source, sample.decoder] += jobs[position]
        return [SourceTask(*source, tuple(its_jobs)) for source, its_jobs in by_source.items()]


def _take_jobs(planned: Planned, unassigned: set[str]) -> Iterator[ClipJob]:
    """Yield a job for the sample's clip and one for its mirror image, where they lack files."""
    sample, files = planned
    lacking: defaultdict[str, list[tuple[Clip, File]]] = defaultdict(list)
    for file in files:
        if file.key in unassigned and isinstance(file.made_from, Clip):
            unassigned.remove(file.key)
            lacking[file.variant].append((file.made_from, file))
    for pairs in lacking.values():
        longest = max((clip for clip, _ in pairs), key=lambda clip: len(clip.frames))
        yield ClipJob(longest, tuple(file for _, file in pairs), sample.settings.target_fps)
