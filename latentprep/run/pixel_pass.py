"""What every rank does with pixels: decode clips, encode them, and hand them to the writers."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial

from latentprep.errors import Rejected
from latentprep.media.statistics import Statistics
from latentprep.media.write import mp4_bytes, png_bytes
from latentprep.models.model import Model
from latentprep.models.pixels import Pixels
from latentprep.models.tuning import Tuning
from latentprep.plan.clip import Shape
from latentprep.run.networks import Loadable, Network, Result
from latentprep.run.rank import Rank
from latentprep.run.tasks import DecodedClip, SourceTask, decode_source
from latentprep.run.writers import WriterPool, tensor_bytes
from latentprep.store.staging import Staging

FIRST_FRAMES, CLIPS = "first frames", "clips"  # the task queues
WORKLOAD = "workload"  # announced by the leader: how many clips of each shape the whole job has

_MAX_OPEN_BATCHES = 8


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
        if model and model.image_encoder:
            self._work_through(FIRST_FRAMES, "image encoder", model.image_encoder)
        self._work_through(CLIPS, "VAE", model.vae if model else None)
        return self._failures

    def _work_through(self, queue: str, name: str, part: Loadable | None) -> None:
        rank = self.rank
        pool = rank.decoders(
            partial(decode_source, threads=rank.cores.decode_threads),
            queue,
            capacity=self.tuning.batch_size,
            check=self.writers.check,
        )
        network = Network(name, part, rank.device, rank.stopwatch) if part else None
        with network or nullcontext(), pool as results:
            clips = self._accepted(queue, rank.stopwatch.time_waits("waiting for frames", results))
            for batch in _batch_by_shape(clips, self.tuning.batch_size):
                self._encode_batch(batch, network)
                rank.ranks.add(queue, len(batch))

    def _accepted(
        self, queue: str, results: Iterable[tuple[SourceTask, DecodedClip | Rejected]]
    ) -> Iterator[DecodedClip]:
        awaited: dict[int, set[int]] = {}  # positions, for each task under way
        for task, result in results:
            if id(task) not in awaited:
                awaited[id(task)] = set(range(len(task.jobs)))
            positions = awaited[id(task)]
            if isinstance(result, Rejected):
                files = (file for position in positions for file in task.jobs[position].files)
                self._failures.update((file.key, result) for file in files)
                self.rank.ranks.add(queue, len(positions))
                positions.clear()
            else:
                positions.remove(result.position)
                yield result
            if not positions:
                del awaited[id(task)]

    def _encode_batch(self, batch: list[DecodedClip], network: Network | None) -> None:
        # Each call's pixels by key, under what its members share: their frames, and the arguments.
        calls: defaultdict[tuple[int, tuple[int, ...]], dict[str, Pixels]] = defaultdict(dict)
        for decoded in batch:
            pixels_FHWC = decoded.pixels_FHWC
            for file in decoded.job.files:
                if file.kind in ("video_latent", "video", "image"):
                    self._statistics[file.key] = decoded.statistics
                match file.kind:
                    case "video":
                        self._save(
                            file.key, ".mp4", partial(mp4_bytes, pixels_FHWC, decoded.job.video_fps)
                        )
                    case "image":
                        self._save(file.key, ".png", partial(png_bytes, pixels_FHWC[0]))
                    case "video_latent":
                        calls[len(pixels_FHWC), (file.num_frames,)][file.key] = pixels_FHWC
                    case "image_latent":
                        calls[1, (file.num_frames,)][file.key] = pixels_FHWC[:1]
                    case "image_embed":
                        calls[1, ()][file.key] = pixels_FHWC[:1]
        for (_, arguments), pixels_by_key in calls.items():
            assert network
            results = network(list(pixels_by_key.values()), *arguments)
            for key, result in zip(pixels_by_key, results, strict=True):
                self._save_result(key, result)

    def _save_result(self, key: str, result: Result | Rejected) -> None:
        if isinstance(result, Rejected):
            self._failures[key] = result
        else:
            self._save(key, ".pt", partial(tensor_bytes, *result.values()))

    def _save(self, key: str, suffix: str, serialise: Callable[[], bytes]) -> None:
        statistics = self._statistics.pop(key, None)
        self.writers.submit(
            serialise, partial(self.staging.put, key, suffix, statistics=statistics)
        )


def _batch_by_shape(clips: Iterable[DecodedClip], batch_size: int) -> Iterator[list[DecodedClip]]:
    """Clips come in bucket order, but workers finish out of turn, so a few batches stay open."""
    batches: dict[Shape, list[DecodedClip]] = {}
    for clip in clips:
        shape = clip.job.clip.shape
        batches.setdefault(shape, []).append(clip)
        if len(batches[shape]) == batch_size:
            yield batches.pop(shape)
        elif len(batches) > _MAX_OPEN_BATCHES:
            yield batches.pop(next(iter(batches)))
    yield from batches.values()
