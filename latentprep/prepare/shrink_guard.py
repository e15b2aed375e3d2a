"""Keep the old manifest, and every file, when the new one looks like an accident."""

import logging
import os
from collections.abc import Iterator
from functools import cache
from itertools import chain, islice
from pathlib import Path

import numpy as np

from latentprep.core.errors import UNWANTED, Reason, RunError
from latentprep.core.scratch import DiskDict
from latentprep.core.url import InputPath
from latentprep.plan.kinds import VIDEO_LATENT
from latentprep.prepare.findings import Findings
from latentprep.prepare.messages.summary import describe_rejections
from latentprep.prepare.setup import Setup
from latentprep.store.ledger import CachedSource, Ledger
from latentprep.store.schema import RejectedRow
from latentprep.store.writer import MAX_LOST_SHARE

logger = logging.getLogger(__name__)

Name = tuple[str, str]  # a source as it is listed, and its dataset

_MAX_PRUNED_SHARE = 0.25
# These come from the options or the captions, and are no sign that the source has gone.
_CHOSEN_REASONS = {
    *UNWANTED,
    Reason.BAD_CAPTION,
    Reason.BAD_CELL,
    Reason.NO_CAPTION,
    Reason.NOT_A_STILL,
    Reason.NOT_ENCODED,
    Reason.NON_FINITE,
    Reason.TOO_SHORT,
    Reason.TOO_SMALL,
    Reason.UNUSED,
    Reason.WRONG_DECODER,
}


class ShrinkGuard:
    def __init__(self, setup: Setup) -> None:
        options, listing, folder = setup.options, setup.planner.listing, setup.folder
        self._options, self._folder = options, folder
        # Hashes of the manifest's names, which take a twentieth of the memory.
        self._cached = np.unique(np.fromiter(map(hash, folder.sources()), np.int64))
        had_tensors = any(row.path(VIDEO_LATENT) for row in islice(folder.rows(), 1))
        self._drops_tensors = had_tensors and not options.uses_model
        if self._drops_tensors:
            logger.warning(
                "%s has tensors, which its manifest will not list without "
                "--save_latents_and_embeddings. A run with that flag lists them again.",
                options.output_dir,
            )
        gone = set(np.setdiff1d(self._cached, setup.items.name_hashes).tolist())
        unlisted = {name for name in folder.sources() if hash(name) in gone} if gone else set()
        if unlisted:
            logger.warning(
                "%d sources cached before are no longer listed, such as %s.",
                len(unlisted),
                min(unlisted)[0],
            )
        is_unmounted = cache(_is_unmounted)
        self._vanished = {
            (source, dataset)
            for source, dataset in unlisted
            for prefix, path in listing.folders
            if source.startswith(prefix) and is_unmounted((path / source[len(prefix) :]).parent)
        }
        # A shard that cannot be read is rejected under its own name, and lists none of its members.
        unread = {item.source for item in (listing.items if unlisted else ()) if item.problem}
        self._vanished |= {name for name in unlisted if not unread.isdisjoint(_above(name[0]))}

    def check(self, findings: Findings, has_rows: bool) -> None:
        if not self._options.allow_shrink and (problem := self._problem(findings, has_rows)):
            rejections = describe_rejections(findings.rejected_rows())
            raise RunError(
                f"{self._options.output_dir}: {problem} The old manifest is kept, and nothing is "
                f"pruned. To go on, add --allow_shrink.\n{rejections}".strip()
            )

    def _problem(self, findings: Findings, has_rows: bool) -> str | None:
        unread = (row for row in findings.rejected_rows() if row.reason not in _CHOSEN_REASONS)
        lost = self._vanished.union(filter(self._is_cached, map(_name_of, unread)))
        if len(lost) > MAX_LOST_SHARE * len(self._cached):
            reasons = {row.reason for row in findings.rejected_rows()}
            is_gone = bool(self._vanished or reasons & {Reason.MISSING, Reason.UNREADABLE})
            return (
                f"{len(lost)} of the {len(self._cached)} sources cached here cannot be read, such "
                f"as {min(lost)[0]}.{' Is a disk not mounted?' * is_gone}"
            )
        if len(self._cached) and not has_rows:
            return "every input is rejected this time."
        if not self._options.prune:
            return None
        if self._drops_tensors:
            return "without --save_latents_and_embeddings, --prune would delete every tensor."
        if waiting := self._out_of_reach(findings):
            return (
                f"--prune would delete the files of {len(waiting)} sources whose storage gave no "
                f"answer, such as {min(waiting)[0]}. Run again when it is back."
            )
        cached = self._sources_with_files()
        total = len(cached)
        _remove_those_with_a_row(cached, findings)
        if len(cached) > _MAX_PRUNED_SHARE * total:
            example = min(source.source for _, source in cached.pairs())
            return (
                f"--prune would delete all files of {len(cached)} of the {total} sources cached "
                f"here, such as {example}. Check the inputs' paths, and that their disks are "
                "mounted."
            )
        return None

    def _is_cached(self, name: Name) -> bool:
        place = self._cached.searchsorted(hash(name))
        return hash(name) in self._cached[place : place + 1]

    def _out_of_reach(self, findings: Findings) -> set[Name]:
        """An earlier run may have unlisted them already, so the manifest is not enough."""
        names = {
            _name_of(row)
            for _, (row, needs_storage) in findings.rejections.pairs()
            if needs_storage and row.reason in (Reason.UNREADABLE, Reason.TIMED_OUT)
        }
        with_files = {one.source for _, one in self._sources_with_files().pairs()} if names else ()
        return {name for name in names if name[0] in with_files}

    def _sources_with_files(self) -> DiskDict[str, CachedSource]:
        """Ask the ledger too, since an earlier run or a repair may have unlisted some sources."""
        folder, cached = self._folder, DiskDict[str, CachedSource]()
        sources = chain(Ledger(folder), Ledger(folder).of_the_manifest())
        cached.update((one.place, one) for one in sources if one.key and one.key in folder.index)
        return cached


def _remove_those_with_a_row(cached: DiskDict[str, CachedSource], findings: Findings) -> None:
    """A source keeps its row if it was edited in its place, or moved with its content."""
    contents = set()
    for _, (source, listed_as) in findings.accepted.pairs():
        cached.pop(source.place, None)
        cached.pop(listed_as, None)
        contents.add(hash(source.sha256))
    for place, source in cached.pairs():
        if source.sha256 and hash(source.sha256) in contents:
            del cached[place]


def _name_of(row: RejectedRow) -> Name:
    return row.source, row.dataset or ""


def _above(source: str) -> Iterator[str]:
    return (source[:end] for end, letter in enumerate(source) if letter == "/")


def _is_unmounted(folder: InputPath) -> bool:
    """A lost mount leaves a link to nowhere, or a folder with at most a file like .gitkeep."""
    if not isinstance(folder, Path):
        return False  # storage that is out of reach says so
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if nearest.is_file():  # a shard
        return False
    return not nearest.is_dir() or all(path.name.startswith(".") for path in nearest.iterdir())
