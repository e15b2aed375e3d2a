"""What every rank does with pixels: decode clips, encode them, and hand them to the writers."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial

from latentprep.core.errors import Rejected
from latentprep.engine.batching import BatchSizes, Feeder, batch_by_shape
from latentprep.engine.network import Loadable, Network, Result
from latentprep.engine.prefixes import Prefixes, Work
from latentprep.engine.rank import Rank
from latentprep.engine.tasks import DecodedClip, SourceTask, decode_source
from latentprep.engine.writer_pool import WriterPool, tensor_bytes
from latentprep.media.clips import Shape
from latentprep.media.statistics import Statistics
from latentprep.media.write import mp4_bytes, png_bytes
from latentprep.models.model import Model
from latentprep.models.tuning import Tuning
from latentprep.store.staging import Staging

FIRST_FRAMES, CLIPS = "first frames", "clips"  # the task queues
WORKLOAD = "workload"  # announced by the leader: how many clips of each shape the whole job has


@dataclass
class PixelPass:
    rank: Rank
    tuning: Tuning
    staging: Staging
    writers: WriterPool
    _failures: dict[str, Rejected] = field(default_factory=dict)
    _statistics: dict[str, Statistics] = field(default_factory=dict)  # of files under way, by key

    def run(self, model: Model | None) -> dict[str, Rejected]:
        """Do this rank's share, and return why any keys were not made."""
        ranks, workload = self.rank.ranks, self.rank.ranks.receive(WORKLOAD)
        if model and model.image_encoder:
            self._work_through(FIRST_FRAMES, "image encoder", model.image_encoder, workload)
        compiles = self.tuning.compiles(self.rank.device.type, workload, ranks.world_size)
        vae = replace(model.vae, compile=compiles) if model and model.vae else None
        self._work_through(CLIPS, "VAE", vae, workload)
        return self._failures

    def _work_through(
        self, queue: str, name: str, part: Loadable | None, shapes: Iterable[Shape]
    ) -> None:
        rank = self.rank
        sizes = BatchSizes(self.tuning.batch_size, rank.device)
        pool = rank.decoders(
            partial(decode_source, threads=rank.cores.decode_threads),
            queue,
            capacity=min(map(sizes.of, shapes), default=1),
            check=self.writers.check,
        )
        with pool as results:
            works = self._works(queue, rank.stopwatch.time_waits("waiting for frames", results))
            if part is None:
                for work in works:
                    raise AssertionError(f"{work.source} needs the {name}, but there is none.")
                return
            with Network(name, part, rank.device, rank.stopwatch) as network:
                feeder = Feeder(network, sizes, partial(self._save_results, queue))
                feeder.run(batch_by_shape(works, sizes), overlap=rank.device.type == "cuda")

    def _works(
        self, queue: str, results: Iterable[tuple[SourceTask, DecodedClip | Rejected]]
    ) -> Iterator[Work]:
        """Save what needs no network, and yield the rest."""
        under_way: dict[int, tuple[set[int], Prefixes]] = {}  # with the positions still to come
        for task, result in results:
            if id(task) not in under_way:
                under_way[id(task)] = set(range(len(task.jobs))), Prefixes(task)
            positions, prefixes = under_way[id(task)]
            if isinstance(result, Rejected):
                files = (file for position in positions for file in task.jobs[position].files)
                self._failures.update((file.key, result) for file in files)
                self.rank.ranks.add(queue, len(positions))
                positions.clear()
                yield from prefixes.abandon()
            else:
                positions.remove(result.position)
                self._save_media(queue, result)
                yield from _first_frames(task, result)
                yield from prefixes.add(result)
            if not positions:
                del under_way[id(task)]

    def _save_media(self, queue: str, decoded: DecodedClip) -> None:
        job, pixels_FHWC = decoded.job, decoded.pixels_FHWC
        for file in job.files:
            if file.kind in ("video_latent", "video", "image"):
                self._statistics[file.key] = decoded.statistics
            if file.kind == "video":
                self._save(file.key, ".mp4", partial(mp4_bytes, pixels_FHWC, job.video_fps))
            elif file.kind == "image":
                self._save(file.key, ".png", partial(png_bytes, pixels_FHWC[0]))
        if all(file.kind in ("video", "image") for file in job.files):
            self.rank.ranks.add(queue, 1)

    def _save_results(self, queue: str, work: Work, results: list[Result | Rejected]) -> None:
        for key, result in zip(work.keys, results, strict=True):
            if isinstance(result, Rejected):
                self._failures[key] = result
            else:
                self._save(key, ".pt", partial(tensor_bytes, *result.values()))
        self.rank.ranks.add(queue, work.num_jobs)

    def _save(self, key: str, suffix: str, serialise: Callable[[], bytes]) -> None:
        statistics = self._statistics.pop(key, None)
        self.writers.submit(
            serialise, partial(self.staging.put, key, suffix, statistics=statistics)
        )


def _first_frames(task: SourceTask, decoded: DecodedClip) -> Iterator[Work]:
    for file in decoded.job.files:
        if file.kind == "image_embed":
            pixels_FHWC = decoded.pixels_FHWC[:1]
            yield Work(source=str(task), pixels_FHWC=pixels_FHWC, keys=(file.key,), num_jobs=1)
