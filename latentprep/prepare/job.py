"""The main job: list, probe, plan, encode and publish. All ranks probe and encode."""

import logging
import time
from contextlib import nullcontext

from latentprep.core.console import printable
from latentprep.engine.hardware_warnings import warn_of_conv3d
from latentprep.engine.rank import Rank
from latentprep.engine.ranks import Ranks
from latentprep.models.family import PLANAR_VAES
from latentprep.models.resolve import Resolver
from latentprep.prepare.encoding import RankReport, encode_share, lead_encoding
from latentprep.prepare.inputs import list_inputs, open_planner
from latentprep.prepare.messages.dry_run import describe_plan
from latentprep.prepare.messages.summary import (
    Outcome,
    describe_selection,
    refuse_guessed_encodings,
    summarise,
)
from latentprep.prepare.node_checks import agree_on_options, look_at_files, show_files
from latentprep.prepare.options import Options
from latentprep.prepare.plan import Plan, plan_samples
from latentprep.prepare.probe_cache import ProbeCache
from latentprep.prepare.probing import lead_probing, probe_share
from latentprep.prepare.publishing import publish, reject_failed, unlist_what_is_redone
from latentprep.prepare.receipt import Receipt
from latentprep.prepare.setup import Setup
from latentprep.prepare.shrink_guard import ShrinkGuard
from latentprep.prepare.text_only.keep_latents import plan_text
from latentprep.store.memo import MemoFile
from latentprep.store.reader import CONTENTS_FILE
from latentprep.store.writer import FolderWriter

logger = logging.getLogger(__name__)

FLAT_LIMIT = 100_000  # rows, past which --fan_out is recommended

_IS_UP_TO_DATE = "is up to date"


def run_job(options: Options, ranks: Ranks) -> int:
    """Return the exit status."""
    start = time.perf_counter()
    workers, threads = options.dataloader_num_workers, options.num_decode_threads
    rank = Rank.start(ranks, options.device, workers, threads, options.decode_timeout)
    agree_on_options(ranks, options)
    if ranks.is_leader:
        status = _lead(rank, options, start)
        ranks.announce("status", status)
        return status
    look_at_files(ranks, options)
    if not ranks.receive(_IS_UP_TO_DATE):
        probe_share(rank)
        if not options.dry_run:
            encode_share(rank, options)
    return int(ranks.receive("status"))


def _lead(rank: Rank, options: Options, start: float) -> int:
    with rank.stopwatch.time("planning"):
        root, contents = options.output_dir, MemoFile(options.output_dir / CONTENTS_FILE)
        listing = list_inputs(options, contents)
        if options.strict:
            refuse_guessed_encodings(listing)
        resolver = Resolver.for_listing(options.model, listing, has_weights=options.uses_model)
        if options.uses_model:
            _introduce(rank, options, resolver)
        family = resolver.family if options.uses_model else resolver.family_for_planning()
        planner = open_planner(options, listing, family.geometry)
    with nullcontext(FolderWriter(root)) if options.dry_run else FolderWriter.open(root) as folder:
        with rank.stopwatch.time("planning"):
            if options.prune:
                contents.drop_unused()
            if not options.dry_run:
                contents.save()
            show_files(rank.ranks, options, listing)
            setup = Setup.of(options, planner, resolver, folder, rank.device.type)
            guard = ShrinkGuard(setup)
            receipt = None if options.text_only or options.dry_run else Receipt(setup)
            outcome = receipt.outcome() if receipt and not options.regenerate_cache else None
        rank.ranks.announce(_IS_UP_TO_DATE, outcome is not None)
        reports: list[RankReport] = []
        if outcome:
            _recommend_fan_out(setup.options, outcome.num_rows)
        else:
            probes = lead_probing(rank, setup)
            plan = _plan(rank, setup, probes)
            if options.dry_run:
                outcome = Outcome(num_rows=plan.num_rows, num_rejected=len(plan.rejected))
                outcome.warnings, lines = list(plan.warnings), list(describe_plan(plan))
            else:
                outcome, reports = _carry_out(rank, plan, probes, guard, receipt)
        if not options.dry_run:
            lines = summarise(
                outcome,
                folder.rejected_rows(),
                options,
                bytes_written=sum(report.bytes_written for report in reports),
                seconds_by_rank=[rank.stopwatch.seconds, *(one.seconds for one in reports[1:])],
                wall_seconds=time.perf_counter() - start,
            )
    lines += describe_selection(listing, options)
    lines += (f"warning: {text}" for text in outcome.warnings)
    if setup.model and setup.model.caveat:
        lines.append(setup.model.caveat)
    print(printable("\n".join(lines)), flush=True)
    return _status(options, outcome)


def _plan(rank: Rank, setup: Setup, probes: ProbeCache) -> Plan:
    with rank.stopwatch.time("planning"):
        plan = (plan_text if setup.options.text_only else plan_samples)(setup, probes)
        plan.backlog.add_captions(plan.backlog.lacking(plan.empty_caption()))
        plan.backlog.disk.warn_if_short(setup.folder.root, plan.num_new_rows)
    _recommend_fan_out(setup.options, plan.num_rows)
    return plan


def _carry_out(
    rank: Rank, plan: Plan, probes: ProbeCache, guard: ShrinkGuard, receipt: Receipt | None
) -> tuple[Outcome, list[RankReport]]:
    setup = plan.setup
    with rank.stopwatch.time("planning"):
        setup.folder.memo.save()
        guard.check(plan)
        if receipt:
            receipt.withdraw()
        unlist_what_is_redone(plan)
    reports = lead_encoding(rank, setup.options, setup.model, plan.backlog, setup.folder.index)
    with rank.stopwatch.time("merging"):
        reject_failed(plan, {k: why for one in reports for k, why in one.failures.items()}, probes)
        guard.check(plan)
        outcome = publish(plan)
        if receipt and (sources := probes.sources_seen()):
            receipt.issue(outcome, sources)
    return outcome, reports


def _introduce(rank: Rank, options: Options, resolver: Resolver) -> None:
    family = resolver.family
    vae_dtype = "float32" if family.encodes_in_float32 else options.model.vae_dtype
    parts = f"Text: {options.model.text_encoder_dtype}."
    if not options.text_only:
        is_fast = resolver.has_fast_encoder and not options.tuning.stock_encoder
        encoder = "the fast encoder" if is_fast else "diffusers' encoder"
        parts = f"VAE: {vae_dtype}, with {encoder}. {parts}"
    rank.introduce(f"{resolver.model_id} ({family.name})", parts, options.device)
    has_conv3d = not options.text_only and family.vae_class not in PLANAR_VAES
    if has_conv3d and rank.device.type == "cuda" and vae_dtype != "float32":
        warn_of_conv3d()


def _recommend_fan_out(options: Options, num_rows: int) -> None:
    if num_rows > FLAT_LIMIT and not options.fan_out:
        logger.warning(
            "%d files in one folder are slow on many file systems. Consider --fan_out, unless "
            "your trainer needs the flat layout.",
            num_rows,
        )


def _status(options: Options, outcome: Outcome) -> int:
    if outcome.num_rejected and not outcome.num_rows:  # a shard may have no input at all
        logger.error("There is no sample. The reasons are above.")
        return 1
    if options.strict and outcome.num_rejected:
        logger.error("--strict is set, and %d inputs were rejected.", outcome.num_rejected)
        return 1
    return 0
