"""The whole job as rank 0 sees it: every input's rows, or why it has none."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from latentprep.core.errors import Rejected
from latentprep.loaders.datasets import VideoDataset
from latentprep.plan.sample import File, Outputs, Sample, text_files
from latentprep.prepare.messages.plan_warnings import PlanWarnings
from latentprep.prepare.work import Work
from latentprep.store.ledger import CachedSource, main_file
from latentprep.store.rows import Draft, Namer, Row
from latentprep.store.scratch import DiskDict


class PlannedRow(NamedTuple):
    row: Row
    keys_by_path: dict[str, str]
    is_cached: bool


class Plan:
    """Filled one input at a time, in their order, and held on the disk."""

    def __init__(self, dataset: VideoDataset, outputs: Outputs, work: Work, namer: Namer) -> None:
        self.dataset, self.outputs, self.work, self._name = dataset, outputs, work, namer
        # Each input is in one of these two, under its position in the list.
        self.accepted: DiskDict[int, list[PlannedRow]] = DiskDict()
        self.rejected: DiskDict[int, Rejected] = DiskDict()
        self.unfinished: list[int] = []  # the accepted that lack files
        self.awaited: DiskDict[str, None] = DiskDict()  # keys for a later run, which no row names
        self.advice = PlanWarnings()
        self.num_rows = self.num_new_rows = 0  # as planned

    def accept(self, position: int, drafts: Sequence[Draft], samples: Sequence[Sample]) -> None:
        """`samples` are behind the drafts, unless these are of text alone."""
        lacking = [self.work.lacking(draft.files) for draft in drafts]
        self.accepted[position] = [
            PlannedRow(entry.row(), entry.keys_by_path(), is_cached=not files)
            for entry, files in zip(map(self._name, drafts), lacking, strict=True)
        ]
        self.num_rows += len(drafts)
        for sample in samples:
            self.advice.add(sample)
        if any(lacking):
            self.num_new_rows += sum(map(bool, lacking))
            self.unfinished.append(position)
            self.work.add_text(file for files in lacking for file in files)
            self.work.add_pixels(position, list(zip(samples, lacking, strict=False)))

    def make_for_later(self, files: Sequence[File]) -> None:
        self.awaited.update((file.key, None) for file in files)
        self.work.add_text(self.work.lacking(files))

    def reject(self, position: int, error: Rejected) -> None:
        """Leave out all the rows of an input that was accepted."""
        self.rejected[position] = error.about(self.accepted.pop(position)[0].row["source"])

    def rows(self) -> Iterator[tuple[int, PlannedRow]]:
        return ((position, row) for position, rows in self.accepted.pairs() for row in rows)

    def unfinished_sources(self) -> Iterator[CachedSource]:
        for position in self.unfinished:
            row, keys_by_path, _ = self.accepted[position][0]
            yield CachedSource.of(row, keys_by_path.get(main_file(row)))

    def empty_caption_files(self) -> list[File]:
        """Return what trainers swap in for caption dropout."""
        return list(text_files([""], False, self.outputs)) if self.accepted else []

    def rejected_rows(self) -> Iterator[Row]:
        items = self.dataset._planner.listing.items
        for position, error in self.rejected.pairs():
            item, reason = items[position], error.reason.value
            yield {
                "source": item.source,
                "dataset": item.dataset,
                "reason": reason,
                "message": str(error),
            }
