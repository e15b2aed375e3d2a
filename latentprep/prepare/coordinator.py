"""What rank 0 does to the output folder: consult it, ready it, and merge into it."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import starmap

from latentprep.core.errors import Reason, Rejected, RunError
from latentprep.core.location import Location
from latentprep.engine.tasks import ProbeTask
from latentprep.loaders.datasets import VideoDataset
from latentprep.media.info import Source
from latentprep.media.probe import try_stamp
from latentprep.models.model import Model
from latentprep.plan.sample import TEXT_KINDS, File, Outputs
from latentprep.prepare.messages.disk_estimate import DiskNeed
from latentprep.prepare.messages.plan_warnings import PlanWarnings
from latentprep.prepare.messages.summary import Outcome
from latentprep.prepare.options import Options
from latentprep.prepare.plan import Plan
from latentprep.prepare.probe_cache import ProbeCache
from latentprep.prepare.probing import Probes
from latentprep.prepare.receipt import Receipt
from latentprep.prepare.regeneration import Regeneration
from latentprep.prepare.shard import Shard
from latentprep.prepare.shrink_guard import ShrinkGuard
from latentprep.prepare.text_only.earlier_run import check_refresh, keeping_layout
from latentprep.prepare.text_only.keep_latents import plan_text
from latentprep.prepare.work import Work
from latentprep.store.folder import OutputFolder
from latentprep.store.index import Wanted
from latentprep.store.rows import Draft, Namer, RelativePaths, Row, empty_caption_path, texts_of
from latentprep.store.scratch import DiskDict
from latentprep.store.staging import Record

logger = logging.getLogger(__name__)

FLAT_LIMIT = 100_000  # rows, past which --fan_out is recommended

_NOT_IN_RECEIPT = {"strict", "allow_shrink", "regenerate_cache"}  # they leave no mark on a folder


class Coordinator:
    """Call the public methods in the order in which they stand."""

    def __init__(
        self, options: Options, dataset: VideoDataset, model: Model | None, folder: OutputFolder
    ) -> None:
        self._old_info = folder.info()
        self._must_plan = options.regenerate_cache  # even when it is resumed, and reset below
        if options.text_only:
            if folder.has_pixels():
                folder.require_info()
            options = keeping_layout(options, self._old_info)
        self._regeneration = Regeneration(options)
        if self._regeneration.is_under_way():
            options = replace(options, regenerate_cache=False)
        self._options, self._model, self._folder = options, model, folder
        self._fps = float(
            dataset._planner.settings_of(dataset._planner.listing.items[0]).target_fps
        )
        self._shard = options.shard and Shard.of(dataset._planner.listing, *options.shard)
        if self._shard:
            self._shard.check_fits(folder)
            dataset = dataset._subset(self._shard.positions)
        self._dataset, self._planner = dataset, dataset._planner
        self._probes = ProbeCache(folder.memo, trust=not options.regenerate_cache)
        self._planner.look_up = self._probes.probe_of
        self._guard = ShrinkGuard(options, self._planner.listing, folder)
        if model and options.text_only and self._old_info.get("latents"):
            check_refresh(options, model, self._old_info)
        if folder.is_fanned_out() and not options.fan_out:
            logger.warning("%s was written with --fan_out, and now becomes flat.", folder.root)
        self._receipt = None if options.text_only or options.dry_run else self._make_receipt()

    def finish_if_up_to_date(self) -> Outcome | None:
        """Return the outcome if there is nothing to change. No other method is then needed."""
        if not self._receipt or self._must_plan:
            return None
        self._folder.memo.save()  # what is new about the model's files
        if outcome := self._receipt.outcome(self._paths()):
            self._recommend_fan_out(outcome.num_rows)
        return outcome

    def probes_needed(self) -> DiskDict[str, ProbeTask]:
        tasks: DiskDict[str, ProbeTask] = DiskDict()
        options = self._options
        is_blind = options.text_only and not (
            options.model.image_template or self._folder.has_pixels()
        )
        needed = self._probes.probes_needed(() if is_blind else self._paths())
        tasks.update((str(task.location), task) for task in needed)
        return tasks

    def take_probes(self, probes: Probes) -> None:
        keys = [self._probes.remember_probe(*probe) for probe in probes]
        if not self._options.dry_run:  # probing a large set takes hours, and may be cut short
            self._folder.memo.append(filter(None, keys))

    def plan(self) -> Plan:
        options, index = self._options, self._folder.index
        work = Work(
            lambda key: not options.regenerate_cache and key in index, DiskNeed(self._model)
        )
        plan = Plan(self._dataset, self._outputs(), work, Namer(fan_out=options.fan_out))
        if options.text_only:
            plan_text(plan, self._folder, self._probes)
        else:
            self._plan_samples(plan)
        work.add_text(work.lacking(plan.empty_caption_files()))
        work.disk.warn_if_short(self._folder.root, plan.num_new_rows)
        self._recommend_fan_out(plan.num_rows)
        return plan

    def make_ready(self, plan: Plan) -> None:
        self._folder.memo.save()
        self._guard.check(plan)
        if self._receipt:
            self._receipt.withdraw()
        if plan.unfinished:
            self._folder.ledger.add(plan.unfinished_sources())
        if self._options.regenerate_cache:
            self._folder.index.forget(plan.work.keys)
            self._regeneration.begin()
        if plan.work.keys:  # otherwise the new manifest follows at once
            self._folder.withdraw_broken_rows()

    def merge(self, plan: Plan, failures: Mapping[str, Rejected], scraps: Iterable[str]) -> Outcome:
        """`scraps` are the keys of intermediate files, which are no longer needed."""
        folder, index, options = self._folder, self._folder.index, self._options
        index.collect_staged()
        index.forget(scraps)
        self._reject_failed(plan, failures)
        folder.memo.save()
        self._guard.check(plan)

        empty = [file for file in plan.empty_caption_files() if file.key in index]
        index.place(self._wanted(plan, empty))
        outcome = Outcome(
            max_tokens=self._model.text_encoders[-1].max_tokens if self._model else None,
            num_rejected=len(plan.rejected),
            advice=self._advice(plan, has_lost_rows=bool(failures)),
        )
        folder.publish(self._rows(plan, outcome), self._rejected_rows(plan), self._info(empty))
        self._regeneration.end()
        folder.memo.save()
        index.clear_staged()

        def unnamed() -> Iterator[Record]:
            return (record for record in index.unnamed() if record.key not in plan.awaited)

        outcome.num_unnamed_files = sum(1 for _ in unnamed())
        outcome.pruned = options.prune and bool(outcome.num_rows)
        if outcome.pruned:
            index.prune(unnamed())
            folder.ledger.replace(folder.listed_sources())
        if outcome.pruned and not options.text_only:  # which has not looked at the VAE's entries
            folder.memo.drop_unused()
            folder.memo.save()
        if self._receipt and (sources := self._probes.sources_seen()):
            self._receipt.issue(outcome, sources)
        return outcome

    def _paths(self) -> Iterator[Location]:
        return (item.location for item in self._planner.listing.items if not item.problem)

    def _make_receipt(self) -> Receipt:
        planner = self._planner
        flags = {k: v for k, v in self._options.shared().items() if k not in _NOT_IN_RECEIPT}
        settings = flags, self._info([]), self._outputs(), planner.geometry
        return Receipt(self._folder, settings, planner.listing.items)

    def _recommend_fan_out(self, num_rows: int) -> None:
        if num_rows > FLAT_LIMIT and not self._options.fan_out:
            logger.warning(
                "%d files in one folder are slow on many file systems. Consider --fan_out, unless "
                "your trainer needs the flat layout.",
                num_rows,
            )

    def _advice(self, plan: Plan, *, has_lost_rows: bool) -> list[str]:
        """A clip that failed to decode must not count, since the next plan will not see it."""
        if not has_lost_rows or self._options.text_only:
            return list(plan.advice)
        advice = PlanWarnings()
        for position in plan.accepted:
            for sample in self._planner.plan(position):
                advice.add(sample)
        return list(advice)

    def _plan_samples(self, plan: Plan) -> None:
        relative = RelativePaths(self._folder.root)
        for position, item in enumerate(self._planner.listing.items):
            try:
                samples = self._planner.plan(position)
            except Rejected as error:
                plan.rejected[position] = error
                continue
            if failure := self._probes.failure_of(samples):
                plan.rejected[position] = failure.about(item.source)
            else:
                plan.accept(
                    position, [Draft.of(s, plan.outputs, relative) for s in samples], samples
                )

    def _reject_failed(self, plan: Plan, failures: Mapping[str, Rejected]) -> None:
        for position in plan.unfinished:
            rows = plan.accepted[position]
            keys = (key for planned in rows for key in planned.keys_by_path.values())
            absent = [key for key in keys if key not in self._folder.index]
            if failure := next((failures[key] for key in absent if key in failures), None):
                if not self._options.text_only:
                    samples = self._planner.plan(position)
                    failure = _own_failure(samples[0].source, failure)
                    self._probes.remember_failure(samples, failure)
                plan.reject(position, failure)
            elif absent:
                raise RunError(
                    f"{rows[0].row['source']}: its files are not in {self._folder.root}, though "
                    "a rank finished them. Check that all nodes share that folder, then run again."
                )

    def _wanted(self, plan: Plan, empty_caption: list[File]) -> Iterator[Wanted]:
        for _, planned in plan.rows():
            yield from starmap(Wanted, planned.keys_by_path.items())
            yield from starmap(
                Wanted.with_text, texts_of(planned.row, self._options.fan_out).items()
            )
        yield from (Wanted(empty_caption_path(file), file.key) for file in empty_caption)

    def _rows(self, plan: Plan, outcome: Outcome) -> Iterator[Row]:
        index = self._folder.index
        for position, (row, _, is_cached) in plan.rows():
            if record := row["prompt_embed"] and index.at(row["prompt_embed"]):
                row["prompt_tokens"] = record.num_tokens
            is_still = (row["origin"] or {}).get("kind") == "still"
            seen = row["video_latent"] or row["image" if is_still else "video"]
            if record := seen and index.at(seen):
                row["statistics"] = record.statistics
            outcome.add(row, is_cached)
            yield self._placed(row, position)

    def _rejected_rows(self, plan: Plan) -> Iterator[Row]:
        return map(self._placed, plan.rejected_rows(), plan.rejected)

    def _placed(self, row: Row, position: int) -> Row:
        """A shard's row says where it stands in the whole list, for `latentprep merge`."""
        return row | {"position": self._shard.positions[position]} if self._shard else row

    def _outputs(self) -> Outputs:
        model, options = self._model, self._options
        outputs = Outputs(
            videos=not options.no_save_videos, first_frames=options.save_image_latents
        )
        if model is None:
            return outputs
        return replace(
            outputs,
            vae=model.vae.identity if model.vae else None,
            text_encoder=model.text_identity,
            image_encoder=model.image_encoder.identity if model.image_encoder else None,
            text_corrections=partial(model.text_corrections, memo=self._folder.memo),
            text_extras=model.has_text_extras,
            image_template=options.model.image_template,
            grey_clip=model.family.first_frame == "grey clip",
        )

    def _info(self, empty_caption: list[File]) -> Row:
        absent = dict.fromkeys(("model", "text", "latents"))
        info = {
            "num_samples": None,  # counted as the rows are written
            "fps": self._fps,
            "fan_out": self._options.fan_out,
            "shard": self._shard and self._shard.describe(),
            **(self._model.describe(self._folder.memo) if self._model else absent),
            **dict.fromkeys(f"empty_{kind}" for kind in TEXT_KINDS),
            **{f"empty_{file.kind}": empty_caption_path(file) for file in empty_caption},
            "options": self._options.recorded(),
        }
        if self._options.text_only and self._old_info.get("latents"):
            # The latents are still those of the last full run.
            info["text_options"] = info["options"]
            info |= {name: self._old_info[name] for name in ("fps", "model", "latents", "options")}
        return info


def _own_failure(source: Source, failure: Rejected) -> Rejected:
    """Copies are decoded once, so it may be another copy that changed or went."""
    if (
        failure.reason in (Reason.MISSING, Reason.CHANGED)
        and try_stamp(source.location) == source.stamp
    ):
        message = "was to share the work of a copy that changed or went. Run again to take it in."
        return Rejected(message, Reason.CHANGED)
    return failure
