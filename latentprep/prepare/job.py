"""The main job, as every rank runs it. Rank 0 also plans and merges."""

import logging
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass

from latentprep.core.console import printable
from latentprep.core.errors import Rejected
from latentprep.engine.hardware_warnings import warn_of_conv3d
from latentprep.engine.pixel_pass import CLIPS, FIRST_FRAMES, WORKLOAD, PixelPass
from latentprep.engine.rank import Rank
from latentprep.engine.ranks import Ranks
from latentprep.engine.text_pass import TextWork, encode_text, queue_of
from latentprep.engine.writer_pool import WriterPool
from latentprep.models.model import Model
from latentprep.models.resolve import Resolver
from latentprep.prepare.coordinator import Coordinator
from latentprep.prepare.inputs import list_inputs, open_dataset
from latentprep.prepare.messages.dry_run import forecast
from latentprep.prepare.messages.summary import Outcome, summarise
from latentprep.prepare.node_checks import agree_on_options, look_at_files, show_files
from latentprep.prepare.options import Options
from latentprep.prepare.plan import Plan
from latentprep.prepare.probing import PROBES, probe_files
from latentprep.store.folder import OutputFolder
from latentprep.store.staging import Staging

logger = logging.getLogger(__name__)

Failures = dict[str, Rejected]  # by the key that was not made

_IS_UP_TO_DATE = "is up to date"


@dataclass(frozen=True)
class RankReport:
    failures: Failures
    seconds: dict[str, float]
    bytes_written: int


class Job:
    def __init__(self, options: Options, ranks: Ranks) -> None:
        self._options, self._ranks, self._start = options, ranks, time.perf_counter()
        self._rank = Rank.start(
            ranks,
            options.device,
            options.dataloader_num_workers,
            options.num_decode_threads,
            options.decode_timeout,
        )
        self._stopwatch = self._rank.stopwatch

    def run(self) -> int:
        """Return the exit status."""
        agree_on_options(self._ranks, self._options)
        if self._ranks.is_leader:
            status = self._lead()
            self._ranks.announce("status", status)
            return status
        look_at_files(self._ranks, self._options)
        if not self._ranks.receive(_IS_UP_TO_DATE):
            probe_files(self._rank)
            if not self._options.dry_run:
                self._encode(self._ranks.receive("model"))
        return int(self._ranks.receive("status"))

    def _lead(self) -> int:
        options, root = self._options, self._options.output_dir
        with self._stopwatch.time("planning"):
            listing = list_inputs(options)
            resolver = Resolver.for_listing(options.model, listing, has_weights=options.uses_model)
            if options.uses_model:
                self._introduce(resolver)
            family = resolver.family if options.uses_model else resolver.family_for_planning()
            dataset = open_dataset(options, listing, family.geometry)
        with (
            nullcontext(OutputFolder(root))
            if options.dry_run
            else OutputFolder.open(root) as folder
        ):
            with self._stopwatch.time("planning"):
                show_files(self._ranks, options, listing)
                model = None
                if options.uses_model:
                    pixels, first_frames = not options.text_only, options.save_image_latents
                    model = resolver.model(folder.memo, pixels=pixels, first_frames=first_frames)
                    model = options.tuning.apply(model, self._rank.device.type)
                coordinator = Coordinator(options, dataset, model, folder)
                outcome = coordinator.finish_if_up_to_date()
            self._ranks.announce(_IS_UP_TO_DATE, outcome is not None)
            if outcome:
                lines = self._summary(outcome, folder, reports=[])
            elif options.dry_run:
                plan = self._plan(coordinator)
                lines = list(forecast(plan, has_pixels=not options.text_only))
                outcome = Outcome(
                    num_rows=plan.num_rows, num_rejected=len(plan.rejected), advice=[*plan.advice]
                )
            else:
                plan = self._plan(coordinator)
                outcome, reports = self._carry_out(plan, coordinator, model, folder)
                lines = self._summary(outcome, folder, reports)
        lines += (f"warning: {text}" for text in outcome.advice)
        if model and model.caveat:
            lines.append(model.caveat)
        print(printable("\n".join(lines)), flush=True)
        return self._status(outcome)

    def _introduce(self, resolver: Resolver) -> None:
        options, family = self._options, resolver.family
        parts = f"Text: {options.model.text_encoder_dtype}."
        if not options.text_only:
            is_fast = resolver.has_fast_encoder and not options.tuning.stock_encoder
            encoder = "the fast encoder" if is_fast else "diffusers' encoder"
            parts = f"VAE: {options.model.vae_dtype}, with {encoder}. {parts}"
        self._rank.introduce(f"{resolver.model_id} ({family.name})", parts, options.device)
        has_conv3d = not options.text_only and family.vae_class != "AutoencoderKL"
        if has_conv3d and self._rank.device.type == "cuda" and options.model.vae_dtype != "float32":
            warn_of_conv3d()

    def _status(self, outcome: Outcome) -> int:
        if outcome.num_rejected and not outcome.num_rows:  # a shard may have no input at all
            logger.error("There is no sample. The reasons are above.")
            return 1
        if self._options.strict and outcome.num_rejected:
            logger.error("--strict is set, and %d inputs were rejected.", outcome.num_rejected)
            return 1
        return 0

    def _plan(self, coordinator: Coordinator) -> Plan:
        with self._stopwatch.time("planning"):
            tasks = coordinator.probes_needed()
            num_tasks = len(tasks)
            self._ranks.offer(PROBES, (task for _, task in tasks.pairs()))
        with self._rank.progress({PROBES: num_tasks}):
            probe_files(self._rank, coordinator.take_probes)
        with self._stopwatch.time("planning"):
            return coordinator.plan()

    def _carry_out(
        self, plan: Plan, coordinator: Coordinator, model: Model | None, folder: OutputFolder
    ) -> tuple[Outcome, list[RankReport]]:
        """Encode and merge."""
        work = plan.work
        text = TextWork(model, work.captions, folder.index) if model else None
        sources = {FIRST_FRAMES: work.first_frames, CLIPS: work.clips}
        with self._stopwatch.time("planning"):
            coordinator.make_ready(plan)
            for queue, tasks in sources.items():
                self._ranks.offer(queue, tasks.in_sampler_order(plan.dataset))
            self._ranks.announce(WORKLOAD, work.clips.shapes)
            self._ranks.announce("model", model)

        def offer_captions(stage: int, failures: Failures) -> None:
            assert model
            assert text is not None
            if stage:
                folder.index.collect_staged()
            jobs = text.jobs(stage, failures)
            self._ranks.add(queue_of(stage, model), len(text) - len(jobs))
            self._rank.offer_sorted(queue_of(stage, model), (job for _, job in jobs.pairs()))

        stages = range(len(model.text_encoders)) if model else ()
        totals = {queue_of(stage, model): len(work.captions) for stage in stages if model}
        totals |= {queue: tasks.shapes.total() for queue, tasks in sources.items()}
        with self._rank.progress(totals):
            reports = self._encode(model, offer_captions)
        with self._stopwatch.time("merging"):
            failures = {key: why for report in reports for key, why in report.failures.items()}
            return coordinator.merge(plan, failures, text.part_keys() if text else ()), reports

    def _summary(
        self, outcome: Outcome, folder: OutputFolder, reports: list[RankReport]
    ) -> list[str]:
        return summarise(
            outcome,
            folder.rejected_rows(),
            self._options,
            bytes_written=sum(report.bytes_written for report in reports),
            seconds_by_rank=[self._stopwatch.seconds, *(report.seconds for report in reports[1:])],
            wall_seconds=time.perf_counter() - self._start,
        )

    def _encode(
        self,
        model: Model | None,
        offer_captions: Callable[[int, Failures], None] = lambda _stage, _failures: None,
    ) -> list[RankReport]:
        """Do this rank's share, one network at a time. The leader gets every rank's report."""
        options, rank, root = self._options, self._rank, self._options.output_dir
        staging, failures = Staging(root, self._ranks.rank), Failures()
        for stage in range(len(model.text_encoders) if model else 0):
            assert model
            if stage:  # the next encoder reads the parts that all ranks have written
                for share in self._ranks.gather(f"parts for {stage}", dict(failures)):
                    failures |= share
            offer_captions(stage, failures)
            with WriterPool(options.num_artifact_workers, self._stopwatch) as writers:
                failures |= encode_text(rank, model, stage, root, staging, writers)
        with WriterPool(options.num_artifact_workers, self._stopwatch) as writers:
            failures |= PixelPass(rank, options.tuning, staging, writers).run(model)
        report = RankReport(failures, dict(self._stopwatch.seconds), staging.bytes_written)
        return self._ranks.gather("reports", report)
