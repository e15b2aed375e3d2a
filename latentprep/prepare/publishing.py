"""What rank 0 does to the output folder, before the ranks write to it and after."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import starmap

from latentprep.core.errors import Reason, Rejected, RunError
from latentprep.engine.artifact_writer import Failures
from latentprep.media.info import Source
from latentprep.media.probe import try_stamp
from latentprep.plan.keys import artifacts_of
from latentprep.plan.kinds import IMAGE, PROMPT_EMBED, VIDEO, VIDEO_LATENT, Outputs
from latentprep.plan.sample import Sample
from latentprep.prepare.messages.plan_warnings import PlanWarnings
from latentprep.prepare.messages.summary import Outcome
from latentprep.prepare.plan import Plan
from latentprep.prepare.probe_cache import ProbeCache
from latentprep.prepare.setup import Regeneration
from latentprep.store.index import Wanted
from latentprep.store.ledger import Ledger
from latentprep.store.naming import empty_caption_path, texts_of
from latentprep.store.schema import Row
from latentprep.store.staging import Record


def unlist_what_is_redone(plan: Plan) -> None:
    """No published row may name a file that the ranks are about to make."""
    options, folder = plan.setup.options, plan.setup.folder
    if plan.unfinished:
        Ledger(folder).add(plan.unfinished_sources())
    if options.regenerate_cache:
        folder.index.forget(plan.backlog.keys)
        Regeneration(options).begin()
    if plan.backlog.keys:  # otherwise the new manifest follows at once
        folder.withdraw_broken_rows()


def reject_failed(plan: Plan, failures: Failures, probes: ProbeCache) -> None:
    """Take the inputs whose files were not made out of the plan."""
    folder, has_pixels = plan.setup.folder, not plan.setup.options.text_only
    for position in plan.unfinished:
        rows = plan.accepted[position]
        keys = (key for planned in rows for key in planned.keys_by_path.values())
        absent = [key for key in keys if key not in folder.index]
        if failed := next((key for key in absent if key in failures), None):
            failure = failures[failed]
            if has_pixels:
                samples = _samples_at(plan, position, probes)
                failure = _blamed(samples, plan.setup.outputs, failed, failure)
                probes.remember_failure(samples, plan.setup.outputs, failure)
            plan.reject(position, failure)
        elif absent:
            raise RunError(
                f"{rows[0].row.source}: its files are not in {folder.root}, though a rank "
                "finished them. Check that all nodes share that folder, then run again."
            )
    if failures and has_pixels:  # warn of the samples that are left, as a rerun would
        plan.warnings = PlanWarnings()
        for position in plan.accepted:
            for sample in _samples_at(plan, position, probes):
                plan.warnings.add(sample)
    folder.memo.save()


def publish(plan: Plan) -> Outcome:
    """Give the files their stems, replace the manifest, and prune if asked."""
    setup = plan.setup
    folder, index, options = setup.folder, setup.folder.index, setup.options
    empty = {empty_caption_path(one): one for one in plan.empty_caption() if one.key in index}
    index.place(_wanted(plan, [Wanted(path, one.key) for path, one in empty.items()]))
    outcome = Outcome(
        max_tokens=setup.model.text.last.max_tokens if setup.model else None,
        num_rejected=len(plan.rejected),
        warnings=list(plan.warnings),
    )
    info = replace(setup.info(), empty_caption={one.kind: path for path, one in empty.items()})
    folder.publish(_finished_rows(plan, outcome), plan.rejected_rows(), info)
    Regeneration(options).end()
    folder.memo.save()
    index.clear_staged()

    def unnamed() -> Iterator[Record]:
        return (record for record in index.unnamed() if record.key not in plan.awaited)

    outcome.num_unnamed_files = sum(1 for _ in unnamed())
    outcome.pruned = options.prune and bool(outcome.num_rows)
    if outcome.pruned:
        index.prune(unnamed())
        Ledger(folder).reset()
    if outcome.pruned and not options.text_only:  # which has not looked at the VAE's entries
        folder.memo.drop_unused()
        folder.memo.save()
    return outcome


def _wanted(plan: Plan, empty_caption: list[Wanted]) -> Iterator[Wanted]:
    fan_out = plan.setup.options.fan_out
    for _, planned in plan.rows():
        yield from starmap(Wanted, planned.keys_by_path.items())
        yield from starmap(Wanted.with_text, texts_of(planned.row, fan_out).items())
    yield from empty_caption


def _finished_rows(plan: Plan, outcome: Outcome) -> Iterator[Row]:
    index = plan.setup.folder.index
    for position, (row, _, is_cached) in plan.rows():
        if (text := row.path(PROMPT_EMBED)) and (record := index.at(text)):
            row.prompt_tokens = record.num_tokens
        pixels = row.path(VIDEO_LATENT) or row.path(IMAGE if row.is_still else VIDEO)
        if pixels and (record := index.at(pixels)):
            row.statistics = record.statistics
        row.position = plan.position_in_whole_list(position)
        outcome.add(row, is_cached)
        yield row


def _samples_at(plan: Plan, position: int, probes: ProbeCache) -> list[Sample]:
    item = plan.setup.planner.listing.items[position]
    return plan.setup.planner.samples_of(item, probes.probe_of)


def _blamed(samples: list[Sample], outputs: Outputs, key: str, failure: Rejected) -> Rejected:
    """Name the partner, if it was one that failed."""
    for sample in samples:
        for artifact in artifacts_of(sample, outputs):
            if artifact.key != key or not artifact.excerpts:
                continue
            source = artifact.excerpts[0].source
            for partner in sample.item.partners:
                if source != sample.source and partner.location == source.location:
                    return _own_failure(source, failure).about(partner)
    return _own_failure(samples[0].source, failure)


def _own_failure(source: Source, failure: Rejected) -> Rejected:
    """Copies are decoded once, so it may be another copy that changed or went."""
    is_about_the_file = failure.reason in (Reason.MISSING, Reason.CHANGED)
    if is_about_the_file and try_stamp(source.location) == source.stamp:
        message = "was to share the work of a copy that changed or went. Run again to take it in."
        return Rejected(message, Reason.CHANGED)
    return failure
