"""The whole job as rank 0 sees it: every input's rows, or why it has none."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from latentprep.core.errors import Rejected
from latentprep.plan.keys import Artifact, caption_artifacts
from latentprep.plan.sample import Sample
from latentprep.prepare.backlog import Backlog
from latentprep.prepare.messages.disk_estimate import DiskEstimate
from latentprep.prepare.messages.dry_run import BucketTally
from latentprep.prepare.messages.plan_warnings import PlanWarnings
from latentprep.prepare.probe_cache import ProbeCache
from latentprep.prepare.setup import Setup
from latentprep.store.ledger import CachedSource, main_file
from latentprep.store.naming import Draft, Namer, RelativePaths
from latentprep.store.schema import RejectedRow, Row
from latentprep.store.scratch import DiskDict


class PlannedRow(NamedTuple):
    row: Row
    keys_by_path: dict[str, str]
    is_cached: bool


class Plan:
    """Filled one input at a time, in their order, and held on the disk."""

    def __init__(self, setup: Setup) -> None:
        self.setup, options, index = setup, setup.options, setup.folder.index
        self._name = Namer(fan_out=options.fan_out)
        self.backlog = Backlog(
            lambda key: not options.regenerate_cache and key in index, DiskEstimate(setup.model)
        )
        # Each input is in one of these two, under its position in the list.
        self.accepted: DiskDict[int, list[PlannedRow]] = DiskDict()
        self.rejected: DiskDict[int, Rejected] = DiskDict()
        self.unfinished: list[int] = []  # the accepted that lack files
        self.awaited: DiskDict[str, None] = DiskDict()  # keys for a later run, which no row names
        self.warnings, self.buckets = PlanWarnings(), BucketTally()
        self.num_rows = self.num_new_rows = 0  # as planned

    def accept(self, position: int, drafts: Sequence[Draft], samples: Sequence[Sample]) -> None:
        """Each draft comes with its sample, unless it is a draft of text alone."""
        lacking = [self.backlog.lacking(draft.artifacts) for draft in drafts]
        self.accepted[position] = list(map(self._planned, drafts, lacking))
        self.num_rows += len(drafts)
        for sample in samples:
            self.warnings.add(sample)
            if self.setup.options.dry_run:
                self.buckets.add(sample)
        if any(lacking):
            self.num_new_rows += sum(map(bool, lacking))
            self.unfinished.append(position)
            self.backlog.add_captions(one for artifacts in lacking for one in artifacts)
            self.backlog.add_pixels(list(zip(samples, lacking, strict=False)))

    def make_for_later(self, artifacts: Sequence[Artifact]) -> None:
        self.awaited.update((artifact.key, None) for artifact in artifacts)
        self.backlog.add_captions(self.backlog.lacking(artifacts))

    def reject(self, position: int, error: Rejected) -> None:
        """Leave out all the rows of an input that was accepted."""
        self.rejected[position] = error.about(self.accepted.pop(position)[0].row.source)

    def rows(self) -> Iterator[tuple[int, PlannedRow]]:
        return ((position, row) for position, rows in self.accepted.pairs() for row in rows)

    def unfinished_sources(self) -> Iterator[CachedSource]:
        for position in self.unfinished:
            row, keys_by_path, _ = self.accepted[position][0]
            yield CachedSource.of(row, keys_by_path.get(main_file(row)))

    def empty_caption(self) -> list[Artifact]:
        """Return what trainers swap in for caption dropout, unless each row has its own."""
        outputs = self.setup.outputs
        is_shared = self.accepted and not outputs.text_sees_references
        return list(caption_artifacts([""], False, outputs)) if is_shared else []

    def rejected_rows(self) -> Iterator[RejectedRow]:
        for position, error in self.rejected.pairs():
            item = self.setup.planner.listing.items[position]
            yield RejectedRow(
                source=item.source,
                dataset=item.dataset,
                reason=error.reason.value,
                message=str(error),
                position=self.position_in_whole_list(position),
            )

    def position_in_whole_list(self, position: int) -> int | None:
        """Only a shard's rows say this, for `latentprep merge`."""
        return self.setup.shard.positions[position] if self.setup.shard else None

    def _planned(self, draft: Draft, lacking: list[Artifact]) -> PlannedRow:
        row = self._name(draft)
        keys_by_path = {row.files[one.kind, one.variant]: one.key for one in draft.artifacts}
        return PlannedRow(row, keys_by_path, is_cached=not lacking)


def plan_samples(setup: Setup, probes: ProbeCache) -> Plan:
    plan, relative = Plan(setup), RelativePaths(setup.folder.root)
    for position, item in enumerate(setup.planner.listing.items):
        try:
            samples = setup.planner.samples_of(item, probes.probe_of)
        except Rejected as error:
            plan.rejected[position] = error
            continue
        if failure := probes.failure_of(samples, setup.outputs):
            plan.rejected[position] = failure.about(item.source)
        else:
            plan.accept(position, [Draft.of(s, setup.outputs, relative) for s in samples], samples)
    return plan
