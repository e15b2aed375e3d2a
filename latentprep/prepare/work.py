"""The files that no run has made yet, grouped into the tasks that ranks claim."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from latentprep.core.hashing import digest
from latentprep.engine.tasks import ClipJob, SourceTask
from latentprep.engine.text_pass import TextJob
from latentprep.loaders.datasets import VideoDataset
from latentprep.loaders.sampler import BucketSampler
from latentprep.media.clips import Clip, Shape
from latentprep.plan.sample import File, Sample
from latentprep.prepare.messages.disk_estimate import DiskNeed
from latentprep.store.scratch import DiskDict

_LONGEST = 10**7  # characters; beyond any caption


class SourceQueue:
    """Decoding, with one task for each source however often it is listed."""

    def __init__(self) -> None:
        self.shapes: Counter[Shape] = Counter()
        self._positions: DiskDict[str, int] = DiskDict()  # of each source's first listing
        self._tasks: DiskDict[int, SourceTask] = DiskDict()

    def add(self, position: int, sample: Sample, jobs: list[ClipJob]) -> None:
        """`jobs` are all that the input at `position` needs."""
        self.shapes.update(job.clip.shape for job in jobs)
        position = self._positions.setdefault(
            f"{sample.decoder} {sample.source.location}", position
        )
        task = self._tasks.get(position) or SourceTask(sample.source, sample.decoder, ())
        self._tasks[position] = replace(task, jobs=(*task.jobs, *jobs))

    def in_sampler_order(self, dataset: VideoDataset) -> Iterator[SourceTask]:
        positions = list(self._tasks)
        batches = BucketSampler(dataset._subset(positions), shuffle=False) if positions else ()
        order = [positions[index] for batch in batches for index in batch]
        return map(self._tasks.__getitem__, order)


class Work:
    """No key is made twice."""

    def __init__(self, is_cached: Callable[[str], bool], disk: DiskNeed) -> None:
        self._is_cached, self.disk = is_cached, disk
        self.keys: DiskDict[str, None] = DiskDict()
        self.captions: DiskDict[str, TextJob] = DiskDict()  # the longest first
        self.first_frames, self.clips = SourceQueue(), SourceQueue()

    def lacking(self, files: Iterable[File]) -> list[File]:
        """Return those that this run has to make."""
        return [f for f in files if (f.prompt or f.clip) and not self._is_cached(f.key)]

    def add_text(self, lacking: Iterable[File]) -> None:
        for file in lacking:
            if file.prompt and self._is_first_with(file):
                name = f"{_LONGEST - len(file.prompt[0]):08}{digest(file.prompt)}"
                job = self.captions.get(name) or TextJob(file.prompt, {})
                self.captions[name] = replace(job, keys=job.keys | {file.kind: file.key})

    def add_pixels(self, position: int, lacking: list[tuple[Sample, list[File]]]) -> None:
        """Add a job for each of an input's clips, and one for each mirror image."""
        jobs: defaultdict[SourceQueue, list[ClipJob]] = defaultdict(list)
        for sample, files in lacking:
            groups: defaultdict[tuple[SourceQueue, str], list[tuple[Clip, File]]]
            groups = defaultdict(list)
            for file in files:
                if file.clip and self._is_first_with(file):
                    queue = self.first_frames if file.kind == "image_embed" else self.clips
                    groups[queue, file.variant].append((file.clip, file))
            for (queue, _), pairs in groups.items():
                clips, its_files = zip(*pairs, strict=True)
                longest = max(clips, key=lambda clip: len(clip.frames))
                jobs[queue].append(ClipJob(longest, its_files, sample.settings.target_fps))
        for queue, its_jobs in jobs.items():
            queue.add(position, lacking[0][0], its_jobs)

    def _is_first_with(self, file: File) -> bool:
        if file.key in self.keys:
            return False
        self.keys[file.key] = None
        self.disk.add(file)
        return True
