"""The whole job as rank 0 sees it: every input's rows, or why it has none."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from latentprep.data.datasets import VideoDataset
from latentprep.data.sampler import BucketSampler
from latentprep.errors import Rejected
from latentprep.media.info import Decoder, Source
from latentprep.plan.clip import Clip
from latentprep.plan.sample import File, Outputs, Sample, text_files
from latentprep.run.tasks import ClipJob, SourceTask
from latentprep.store.rows import Draft, Row, WayTo


@dataclass
class Plan:
    dataset: VideoDataset
    outputs: Outputs
    # Each input is in one of these two, under its position in the list.
    accepted: dict[int, list[Draft]] = field(default_factory=dict)
    rejected: dict[int, Rejected] = field(default_factory=dict)
    samples: dict[int, list[Sample]] = field(default_factory=dict)  # behind the drafts, if any
    spare_files: list[File] = field(default_factory=list)  # made for a later run, and not listed

    @classmethod
    def of_samples(cls, dataset: VideoDataset, outputs: Outputs, way_to: WayTo) -> "Plan":
        plan = cls(dataset, outputs)
        for position in range(len(dataset)):
            try:
                plan.samples[position] = dataset._catalog.plan(position)
            except Rejected as error:
                plan.rejected[position] = error
            else:
                plan.accepted[position] = [
                    Draft.of(s, outputs, way_to) for s in plan.samples[position]
                ]
        return plan

    def reject(self, position: int, error: Rejected) -> None:
        """Leave out all of an input's rows."""
        self.rejected[position] = error.about(self.accepted.pop(position)[0].item.source)
        self.samples.pop(position, None)

    def drafts(self) -> Iterator[Draft]:
        return (draft for group in self.accepted.values() for draft in group)

    def all_samples(self) -> list[Sample]:
        return [sample for group in self.samples.values() for sample in group]

    def empty_caption_files(self) -> list[File]:
        """Return what trainers swap in for caption dropout."""
        return list(text_files([""], False, self.outputs)) if self.accepted else []

    def files_by_key(self) -> dict[str, File]:
        """Return the files that this run can make."""
        files = [file for draft in self.drafts() for file in draft.files]
        files += self.spare_files + self.empty_caption_files()
        return {file.key: file for file in files if file.prompt or file.clip}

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

    def source_tasks(self, keys: Collection[str]) -> list[SourceTask]:
        """Return the decoding that `keys` need, in the sampler's order. No key is made twice."""
        unassigned, jobs = set(keys), defaultdict(list)
        for position, samples in self.samples.items():
            for sample, draft in zip(samples, self.accepted[position], strict=True):
                for job in _take_jobs(sample, draft, unassigned):
                    jobs[position].append(job)
        if not jobs:
            return []
        positions = list(jobs)
        by_source: defaultdict[tuple[Source, Decoder], list[ClipJob]] = defaultdict(list)
        for batch in BucketSampler(self.dataset._subset(positions), shuffle=False):
            for position in (positions[index] for index in batch):
                sample = self.samples[position][0]
                by_source[sample.source, sample.decoder] += jobs[position]
        return [SourceTask(*source, tuple(its_jobs)) for source, its_jobs in by_source.items()]


def _take_jobs(sample: Sample, draft: Draft, unassigned: set[str]) -> Iterator[ClipJob]:
    """Yield a job for the sample's clip and one for its mirror image, where they lack files."""
    lacking: defaultdict[str, list[tuple[Clip, File]]] = defaultdict(list)
    for file in draft.files:
        if file.key in unassigned and file.clip:
            unassigned.remove(file.key)
            lacking[file.variant].append((file.clip, file))
    for pairs in lacking.values():
        longest = max((clip for clip, _ in pairs), key=lambda clip: len(clip.frames))
        yield ClipJob(longest, tuple(file for _, file in pairs), sample.settings.target_fps)
