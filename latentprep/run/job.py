"""The main job, as every rank runs it. Rank 0 also plans and merges."""

import logging
import time
from contextlib import nullcontext
from functools import partial
from typing import Any

from latentprep.console import printable
from latentprep.models.family import EncodeSettings, Model
from latentprep.models.registry import open_model
from latentprep.run.advice import advise
from latentprep.run.coordinator import Coordinator
from latentprep.run.forecast import forecast
from latentprep.run.hardware import choose_device, count_cores, share_cores, use_threads
from latentprep.run.inputs import open_dataset
from latentprep.run.options import Options
from latentprep.run.passes import CAPTIONS, CLIPS, PROBES, Encoding, RankReport, probe_files
from latentprep.run.plan import Plan
from latentprep.run.progress import Stopwatch, show_progress
from latentprep.run.ranks import Ranks
from latentprep.run.summary import summarise
from latentprep.run.writers import WriterPool
from latentprep.store.folder import OutputFolder
from latentprep.store.staging import Staging

logger = logging.getLogger(__name__)


class Job:
    def __init__(self, options: Options, ranks: Ranks) -> None:
        self._options, self._ranks = options, ranks
        self._device = choose_device(options.device, ranks.local_rank)
        self._cores = share_cores(
            count_cores(),
            ranks.local_world_size,
            options.dataloader_num_workers,
            options.num_decode_threads,
        )
        use_threads(self._cores.torch_threads)
        self._stopwatch, self._start = Stopwatch(), time.perf_counter()
        self._progress = partial(show_progress, count_done=lambda stage: ranks.add(stage, 0))

    def run(self) -> int:
        """Return the exit status."""
        return self._lead() if self._ranks.is_leader else self._follow()

    def _follow(self) -> int:
        self._probe()
        if not self._options.dry_run:
            self._encode(self._ranks.receive("model"))
        return int(self._ranks.receive("status"))

    def _lead(self) -> int:
        options = self._options
        with self._stopwatch.time("planning"):
            dataset = open_dataset(options)
        root = options.output_dir
        with (
            nullcontext(OutputFolder(root))
            if options.dry_run
            else OutputFolder.open(root) as folder
        ):
            with self._stopwatch.time("planning"):
                model = _open_model(options, folder)
                coordinator = Coordinator(options, dataset, model, folder)
            plan = self._plan(coordinator)
            if options.dry_run:
                lines = list(forecast(plan, coordinator.missing_keys(plan), model))
            else:
                lines = [self._carry_out(plan, coordinator, model)]
        lines += (f"warning: {text}" for text in advise([sample for sample, _ in plan.samples()]))
        if model and model.caveat:
            lines.append(model.caveat)
        print(printable("\n".join(lines)), flush=True)

        status = 0
        if not plan.accepted:
            logger.error("There is no sample. The reasons are above.")
            status = 1
        elif options.strict and plan.rejected:
            logger.error("--strict is set, and %d inputs were rejected.", len(plan.rejected))
            status = 1
        self._ranks.announce("status", status)
        return status

    def _plan(self, coordinator: Coordinator) -> Plan:
        with self._stopwatch.time("planning"):
            paths = coordinator.paths_to_probe()
            self._ranks.offer(PROBES, paths)
        with self._progress({PROBES: len(paths)}):
            probes = self._probe()
        with self._stopwatch.time("planning"):
            return coordinator.plan(probes)

    def _carry_out(self, plan: Plan, coordinator: Coordinator, model: Model | None) -> str:
        """Return the summary."""
        with self._stopwatch.time("planning"):
            missing = coordinator.missing_keys(plan)
            coordinator.make_ready(plan, missing)
            texts, sources = plan.text_tasks(missing), plan.source_tasks(missing)
            self._ranks.announce("model", model)
            self._ranks.offer(CAPTIONS, texts)
            self._ranks.offer(CLIPS, sources)
        num_clips = sum(len(task.jobs) for task in sources)
        with self._progress({CAPTIONS: sum(map(len, texts)), CLIPS: num_clips}):
            reports = self._encode(model)
        with self._stopwatch.time("merging"):
            failures = {key: why for report in reports for key, why in report.failures.items()}
            outcome = coordinator.merge(plan, missing, failures)
        return summarise(
            outcome,
            self._options,
            bytes_written=sum(report.bytes_written for report in reports),
            seconds_by_rank=[self._stopwatch.seconds, *(report.seconds for report in reports[1:])],
            wall_seconds=time.perf_counter() - self._start,
        )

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
