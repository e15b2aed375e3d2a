"""Keep the old manifest when the new one looks like an accident."""

import logging
import os
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from latentprep.errors import Reason, RunError
from latentprep.run.options import Options
from latentprep.run.plan import Plan
from latentprep.run.summary import describe_rejections
from latentprep.sources.item import Listing
from latentprep.store.folder import MAX_LOST_SHARE
from latentprep.store.rows import Row

logger = logging.getLogger(__name__)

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
    def __init__(self, options: Options, listing: Listing, old_rows: Iterable[Row]) -> None:
        self._options, self._listing = options, listing
        self._cached: set[str] = set()
        had_tensors = False
        for row in old_rows:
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
        is_unmounted, root = cache(_is_unmounted), options.data_root or Path()
        self._vanished = {
            source
            for source in unlisted
            if listing.is_scanned and is_unmounted((root / source).parent)
        }

    def check(self, plan: Plan) -> None:
        if self._options.allow_shrink or not self._cached:
            return
        lost = self._vanished | self._cached.intersection(
            self._listing.items[position].source
            for position, error in plan.rejected.pairs()
            if error.reason not in _CHOSEN_REASONS
        )
        if len(lost) > MAX_LOST_SHARE * len(self._cached):
            problem = (
                f"{len(lost)} of the {len(self._cached)} sources cached here cannot be read, such "
                f"as {min(lost)}. Is a disk not mounted?"
            )
        elif not plan.accepted:
            problem = "every input is rejected this time."
        elif self._drops_tensors and self._options.prune:
            problem = "without --save_latents_and_embeddings, --prune would delete every tensor."
        else:
            return
        rejections = describe_rejections(plan.rejected_rows())
        raise RunError(
            f"{self._options.output_dir}: {problem} The old manifest is kept, and nothing is "
            f"pruned. To go on, add --allow_shrink.\n{rejections}".strip()
        )


def _is_unmounted(folder: Path) -> bool:
    """A lost mount leaves an empty folder, or a link to nowhere, where the files were."""
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    return not nearest.is_dir() or not any(nearest.iterdir())
