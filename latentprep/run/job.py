"""The main job, as every rank runs it. Rank 0 also plans and merges."""

import logging
import time
from collections import ChainMap
from functools import partial
from importlib.util import find_spec
from typing import Any

from latentprep.console import printable
from latentprep.data.datasets import (
    VideoDataset,
    VideoDatasetWithResizeAndRectangleCrop,
    VideoDatasetWithResizing,
)
from latentprep.errors import UsageError
from latentprep.models.family import EncodeSettings, Model
from latentprep.models.registry import open_model
from latentprep.run.coordinator import Coordinator
from latentprep.run.hardware import choose_device, count_cores, share_cores, use_threads
from latentprep.run.options import Options
from latentprep.run.passes import CAPTIONS, CLIPS, PROBES, Encoding, RankReport, probe_files
from latentprep.run.progress import Stopwatch, show_progress
from latentprep.run.ranks import Ranks
from latentprep.run.summary import summarise
from latentprep.run.writers import WriterPool
from latentprep.sources.columns import Columns
from latentprep.sources.discover import list_items
from latentprep.store.folder import OutputFolder
from latentprep.store.staging import Staging

logger = logging.getLogger(__name__)


class Job:
    def __init__(self, options: Options, ranks: Ranks) -> None:
        if options.decoder == "decord" and not find_spec("decord"):
            raise UsageError("--decoder decord: decord is not installed. Use --decoder auto.")
        self._options, self._ranks = options, ranks
        self._device = choose_device(options.device, ranks.local_rank)
        self._cores = share_cores(
            count_cores(),
            ranks.local_world_size,
            options.dataloader_num_workers,
            options.num_decode_threads,
        )
        use_threads(self._cores.torch_threads)
        self._stopwatch = Stopwatch()

    def run(self) -> int:
        """Return the exit status."""
        return self._lead() if self._ranks.is_leader else self._follow()

    def _follow(self) -> int:
        self._probe()
        self._encode(self._ranks.receive("model"))
        return int(self._ranks.receive("status"))

    def _lead(self) -> int:
        options, ranks, stopwatch = self._options, self._ranks, self._stopwatch
        start = time.perf_counter()
        progress = partial(show_progress, count_done=lambda stage: ranks.add(stage, 0))
        with stopwatch.time("planning"):
            dataset = _open_dataset(options)
        with OutputFolder.open(options.output_dir) as folder:
            with stopwatch.time("planning"):
                model = _open_model(options, folder)
                coordinator = Coordinator(options, dataset, model, folder)
                paths = coordinator.paths_to_probe()
                ranks.offer(PROBES, paths)
            with progress({PROBES: len(paths)}):
                probes = self._probe()

            with stopwatch.time("planning"):
                coordinator.plan(probes)
                texts, sources = coordinator.text_tasks(), coordinator.source_tasks()
                ranks.announce("model", model)
                ranks.offer(CAPTIONS, texts)
                ranks.offer(CLIPS, sources)
            num_clips = sum(len(task.jobs) for task in sources)
            with progress({CAPTIONS: sum(map(len, texts)), CLIPS: num_clips}):
                reports = self._encode(model)

            with stopwatch.time("merging"):
                outcome = coordinator.merge(ChainMap(*(report.failures for report in reports)))

        summary = summarise(
            outcome,
            options,
            bytes_written=sum(report.bytes_written for report in reports),
            seconds_by_rank=[stopwatch.seconds, *(report.seconds for report in reports[1:])],
            wall_seconds=time.perf_counter() - start,
        )
        print(printable(summary), flush=True)
        if model and model.caveat:
            print(model.caveat, flush=True)
        status = 0
        if not outcome.rows:
            logger.error("No sample was produced. The reasons are above.")
            status = 1
        elif options.strict and outcome.rejected:
            logger.error("--strict is set, and %d inputs were rejected.", len(outcome.rejected))
            status = 1
        ranks.announce("status", status)
        return status

    def _probe(self) -> list[Any]:
        with self._stopwatch.time("probing"):
            return self._ranks.gather("probes", probe_files(self._ranks, self._cores))

    def _encode(self, model: Model | None) -> list[RankReport]:
        options, stopwatch = self._options, self._stopwatch
        staging = Staging(options.output_dir, self._ranks.rank)
        with WriterPool(staging, options.num_artifact_workers, stopwatch) as writers:
            encoding = Encoding(
                options=options,
                model=model,
                device=self._device,
                ranks=self._ranks,
                cores=self._cores,
                writers=writers,
                stopwatch=stopwatch,
            )
            encoding.encode_captions()
            encoding.encode_clips()
        report = RankReport(
            failures=encoding.failures,
            seconds=dict(stopwatch.seconds),
            bytes_written=staging.bytes_written,
        )
        return self._ranks.gather("reports", report)


def _open_dataset(options: Options) -> VideoDataset:
    if options.output_dir.resolve() == options.data_root.resolve():
        raise UsageError(
            f"{options.output_dir}: is also --data_root, so the results would mix with the inputs. "
            "Use another --output_dir. A folder inside it will do."
        )
    columns = Columns.of(options.caption_column, options.video_column, default_caption="caption")
    listing = list_items(options.data_root, options.dataset_file, columns, options.encoding)
    logger.info("Found %d inputs in %s.", len(listing.items), listing.layout)
    make: Any = VideoDatasetWithResizing
    if options.video_reshape_mode:
        make = partial(VideoDatasetWithResizeAndRectangleCrop, options.video_reshape_mode)
    dataset: VideoDataset = make(
        options.data_root,
        max_num_frames=options.max_num_frames,
        id_token=options.id_token,
        height_buckets=options.height_buckets,
        width_buckets=options.width_buckets,
        frame_buckets=options.frame_buckets,
        random_flip=options.random_flip,
        seed=options.seed,
        _listing=listing,
        _decoder=options.decoder,
    )
    return dataset


def _open_model(options: Options, folder: OutputFolder) -> Model | None:
    if not options.save_latents_and_embeddings:
        return None
    settings = EncodeSettings(
        dtype=options.dtype,
        max_sequence_length=options.max_sequence_length,
        use_tiling=options.use_tiling,
        use_slicing=options.use_slicing,
    )
    return open_model(options.model_id, settings, folder.memo)
