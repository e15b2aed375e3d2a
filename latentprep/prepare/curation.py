"""Which samples the user wants left out: --drop and --exclude."""

import logging
import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from latentprep.core.errors import Reason, Rejected
from latentprep.sources.item import Item, Listing
from latentprep.sources.item_list import ItemList
from latentprep.sources.text import TextReader
from latentprep.store.schema import RejectedRow

logger = logging.getLogger(__name__)

EXCLUDED = "is listed in the file of --exclude."

_ID = re.compile(r"[\w-]+-[0-9a-f]{16}")
_MAX_EXAMPLES = 3


@dataclass(frozen=True, kw_only=True)
class Curation:
    faults: tuple[Reason, ...] = ()  # to drop
    excluded_ids: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.faults or self.excluded_ids)

    @property
    def needs_statistics(self) -> bool:
        return any(one in self.faults for one in (Reason.BLACK, Reason.FROZEN, Reason.DUPLICATE))


class ExcludeFile:
    """Each of its lines is a row's id, or a source as it is listed."""

    def __init__(self, path: Path | None, encoding: str | None) -> None:
        self._path, self._reader = path, TextReader(encoding)
        lines = self._reader.read(path).split("\n") if path else []
        self._unmatched = {_plain(line): line.strip() for line in lines if _plain(line)}
        if path and not self._unmatched:
            logger.warning("%s: is empty, so --exclude leaves nothing out.", path)

    def apply(self, listing: Listing) -> Listing:
        """Reject the sources that it lists, so that they are never opened."""
        if not self._unmatched:
            return listing
        guessed = (*listing.guessed_encodings, *self._reader.finish(listing).guessed_encodings)
        items = ItemList(self._marked(listing.items))
        return replace(listing, items=items, guessed_encodings=guessed)

    def ids(self) -> tuple[str, ...]:
        return tuple(sorted(filter(_ID.fullmatch, self._unmatched)))

    def warn_of_unmatched(self, rejected: Iterable[RejectedRow], *, is_a_shard: bool) -> None:
        for row in rejected if self._unmatched else ():
            self._unmatched.pop(row.further.get("id", ""), None)
        if self._unmatched:
            logger.warning(
                "%s: %d of its lines match nothing%s, such as %s. Give a source as it is listed, "
                "or an id that these flags and captions give.",
                self._path,
                len(self._unmatched),
                " in this shard" * is_a_shard,
                ", ".join(map(repr, list(self._unmatched.values())[:_MAX_EXAMPLES])),
            )

    def _marked(self, items: Iterable[Item]) -> Iterator[Item]:
        entries, problem = set(self._unmatched), Rejected(EXCLUDED, Reason.EXCLUDED)
        for item in items:
            self._unmatched.pop(name := _plain(item.source), None)
            yield replace(item, problem=problem) if name in entries else item


def _plain(entry: str) -> str:
    """Undo what systems and spreadsheets do to a path."""
    path = entry.strip().strip('"').strip().replace("\\", "/").removeprefix("./")
    return unicodedata.normalize("NFC", path)
