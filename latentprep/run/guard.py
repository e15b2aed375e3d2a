"""Keep the old manifest, and every file, when the new one looks like an accident."""

import logging
import os
from functools import cache
from pathlib import Path

from latentprep.errors import Reason, RunError
from latentprep.run.options import Options
from latentprep.run.plan import Plan
from latentprep.run.summary import describe_rejections
from latentprep.sources.item import Listing
from latentprep.store.files import json_lines, read_json_lines, write_atomically
from latentprep.store.folder import MAX_LOST_SHARE, OutputFolder
from latentprep.store.index import INDEX_FOLDER
from latentprep.store.rows import Row

logger = logging.getLogger(__name__)

_MAX_PRUNED_SHARE = 0.25
# These come from the options or the captions, and are no sign that the source has gone.
_CHOSEN_REASONS = {
    Reason.BAD_CAPTION,
    Reason.NO_CAPTION,
    Reason.NOT_A_STILL,
    Reason.NOT_ENCODED,
    Reason.NON_FINITE,
    Reason.TOO_SHORT,
    Reason.TOO_SMALL,
    Reason.WRONG_DECODER,
}


class ShrinkGuard:
    def __init__(self, options: Options, listing: Listing, folder: OutputFolder) -> None:
        self._options, self._listing, self._folder = options, listing, folder
        # Sources that earlier runs left without a row, and whose files have not been pruned.
        self._dropped_file = folder.root / INDEX_FOLDER / "dropped.jsonl"
        self._cached: set[str] = set()
        had_tensors = False
        for row in folder.rows():
            self._cached.add(row["source"])
            had_tensors = had_tensors or bool(row.get("video_latent"))
        self._drops_tensors = had_tensors and not options.uses_model
        if self._drops_tensors:
            logger.warning(
                "%s has tensors, which its manifest will not list without "
                "--save_latents_and_embeddings. A run with that flag lists them again.",
                options.output_dir,
            )
        unlisted = self._cached - {item.source for item in listing.items}
        if unlisted:
            logger.warning(
                "%d sources cached before are no longer listed, such as %s.",
                len(unlisted),
                min(unlisted),
            )
        is_unmounted = cache(_is_unmounted)
        self._vanished = {
            source
            for source in unlisted
            for prefix, path in listing.folders
            if source.startswith(prefix) and is_unmounted((path / source[len(prefix) :]).parent)
        }

    def check(self, plan: Plan) -> None:
        if not self._options.allow_shrink and (problem := self._problem(plan)):
            rejections = describe_rejections(plan.rejected_rows())
            raise RunError(
                f"{self._options.output_dir}: {problem} The old manifest is kept, and nothing is "
                f"pruned. To go on, add --allow_shrink.\n{rejections}".strip()
            )

    def record_dropped(self, plan: Plan) -> None:
        """Call this before the manifest is replaced, so that a later --prune is guarded too."""
        if dropped := self._dropped(plan):
            rows = ({"source": source, "sha256": sha256} for source, sha256 in dropped.items())
            write_atomically(self._dropped_file, json_lines(rows))
        else:
            self.forget_dropped()

    def forget_dropped(self) -> None:
        self._dropped_file.unlink(missing_ok=True)

    def _problem(self, plan: Plan) -> str | None:
        lost = self._vanished | self._cached.intersection(
            self._listing.items[position].source
            for position, error in plan.rejected.pairs()
            if error.reason not in _CHOSEN_REASONS
        )
        if len(lost) > MAX_LOST_SHARE * len(self._cached):
            return (
                f"{len(lost)} of the {len(self._cached)} sources cached here cannot be read, such "
                f"as {min(lost)}. Is a disk not mounted?"
            )
        if self._cached and not plan.accepted:
            return "every input is rejected this time."
        if not self._options.prune:
            return None
        if self._drops_tensors:
            return "without --save_latents_and_embeddings, --prune would delete every tensor."
        dropped = self._dropped(plan)
        total = len(self._cached) + len(dropped.keys() - self._cached)
        if len(dropped) > _MAX_PRUNED_SHARE * total:
            return (
                f"--prune would delete all files of {len(dropped)} of the {total} sources cached "
                f"here, such as {min(dropped)}. Check the inputs' paths, and that their disks are "
                "mounted."
            )
        return None

    def _dropped(self, plan: Plan) -> dict[str, str | None]:
        """Return the content hash of each cached source that has no row, under any name."""
        earlier = read_json_lines(self._dropped_file, skip_damaged=True)
        dropped = {row["source"]: row["sha256"] for row in earlier}
        names = self._cached | dropped.keys()
        names.difference_update(self._listing.items[position].source for position in plan.accepted)
        if not names:
            return {}
        dropped |= {r["source"]: _content(r) for r in self._folder.rows() if r["source"] in names}
        contents = {dropped[name] for name in names if name in dropped}
        renamed = contents.intersection(_content(planned.row) for _, planned in plan.rows())
        return {
            name: sha256
            for name in sorted(names)
            if (sha256 := dropped.get(name)) is None or sha256 not in renamed
        }


def _content(row: Row) -> str | None:
    return str(row["origin"]["sha256"]) if row["origin"] else None


def _is_unmounted(folder: Path) -> bool:
    """A lost mount leaves a link to nowhere, or a folder with at most a file like .gitkeep."""
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    return not nearest.is_dir() or all(path.name.startswith(".") for path in nearest.iterdir())
