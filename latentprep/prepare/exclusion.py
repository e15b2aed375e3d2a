"""The file of --exclude, and whether it still leaves out what it was meant to."""

import logging
import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain

from latentprep.core.errors import Reason, Rejected, RunError
from latentprep.core.hashing import digest
from latentprep.prepare.options import Options
from latentprep.sources.item import Item, Listing
from latentprep.sources.item_list import ItemList
from latentprep.sources.text import TextReader
from latentprep.store.reader import FolderReader
from latentprep.store.schema import RejectedRow

logger = logging.getLogger(__name__)

EXCLUDED = "is listed in the file of --exclude."

_ID = re.compile(r"[\w-]+-[0-9a-f]{16}")
_MAX_EXAMPLES = 3


class ExcludeFile:
    """Each of its lines is a row's id, or a source as it is listed."""

    def __init__(self, options: Options) -> None:
        self._options, self._path = options, options.exclude
        self._reader = TextReader(options.encoding)
        lines = self._reader.read(self._path).split("\n") if self._path else []
        self._as_typed = {_plain(line): line.strip() for line in lines if _plain(line)}
        self._listed_sources: set[str] = set()  # of its lines
        if self._path and not self._as_typed:
            logger.warning("%s: is empty, so --exclude leaves nothing out.", self._path)

    def apply(self, listing: Listing) -> Listing:
        """Reject the sources that it lists, so that they are never opened."""
        if not self._as_typed:
            return listing
        guessed = (*listing.guessed_encodings, *self._reader.finish(listing).guessed_encodings)
        items = ItemList(map(self._marked, listing.items))
        return replace(listing, items=items, guessed_encodings=guessed)

    def ids(self) -> tuple[str, ...]:
        return tuple(sorted(filter(_ID.fullmatch, self._as_typed)))

    def identify(self) -> str | None:
        return digest(sorted(self._as_typed))[:32] if self._as_typed else None

    def review(
        self, folder: FolderReader, items: ItemList, rejected: Iterable[RejectedRow]
    ) -> Iterator[str]:
        """Yield warnings. Give the folder as the last run left it, and this plan's rejections."""
        if not self._path:
            yield from self._of_a_missing_flag(folder)
            return
        unmatched = {k: v for k, v in self._as_typed.items() if k not in self._listed_sources}
        without_rows = set()
        for row in rejected:
            if "id" in row.further:
                unmatched.pop(row.further["id"], None)
            else:
                without_rows.add(_name(row.source, row.dataset))
        lapsed = []
        if not folder.altered_lists():
            yield from self._of_missing_lines(folder)
            for id_, source, dataset in _samples_in(folder) if unmatched else ():
                name = _name(source, dataset)
                if unmatched.pop(id_, None) and name not in without_rows:
                    lapsed.append((name, f"{id_} of {source}"))
        listed = set(items.name_hashes) if lapsed else ()
        yield from self._of_lapsed_ids([label for name, label in lapsed if name in listed])
        if unmatched:
            yield (
                f"{self._path}: {len(unmatched)} of its lines match nothing"
                f"{' in this shard' * bool(self._options.shard)}, such as "
                f"{_examples(map(repr, unmatched.values()))}. Give a source as it is listed, or "
                "an id that these flags and captions give."
            )

    def _of_a_missing_flag(self, folder: FolderReader) -> Iterator[str]:
        info = folder.info
        earlier = (info.text_options or {}).get("exclude") or info.options.get("exclude")
        if earlier and not self._options.text_only:  # which takes no sample in again
            yield (
                f"{folder.root} was made with --exclude {earlier}. Without that flag, what it "
                "left out is taken in again."
            )

    def _of_missing_lines(self, folder: FolderReader) -> Iterator[str]:
        """A file saved in another browser has none of the earlier ticks."""
        rows = (row for row in folder.rejected_rows() if row.reason == Reason.EXCLUDED)
        gone = [
            row.further.get("id", row.source)
            for row in rows
            if self._as_typed.keys().isdisjoint([row.further.get("id", ""), _plain(row.source)])
        ]
        if gone:
            yield (
                f"{self._path}: no longer lists {len(gone)} samples or sources that were "
                f"excluded here, such as {_examples(gone)}. To keep them out, add them again."
            )

    def _of_lapsed_ids(self, labels: list[str]) -> Iterator[str]:
        if not labels:
            return
        message = (
            f"{self._path}: {len(labels)} of its ids no longer leave their samples out, such as "
            f"{_examples(labels)}. An id changes with the sample's caption, pixels and tensors. "
            "Put the source in its place, or delete the line and tick the sample in a new report."
        )
        if self._options.strict:
            raise RunError(f"--strict is set, and {message}")
        yield message

    def _marked(self, item: Item) -> Item:
        if (source := _plain(item.source)) not in self._as_typed:
            return item
        self._listed_sources.add(source)
        return replace(item, problem=Rejected(EXCLUDED, Reason.EXCLUDED))


def _samples_in(folder: FolderReader) -> Iterator[tuple[str, str, str | None]]:
    """Yield the id, source and dataset of each, be it a row or left out."""
    left_out = (row for row in folder.rejected_rows() if "id" in row.further)
    return chain(
        ((row.id, row.source, row.dataset) for row in folder.rows()),
        ((row.further["id"], row.source, row.dataset) for row in left_out),
    )


def _name(source: str, dataset: str | None) -> int:
    """As in `ItemList.name_hashes`."""
    return hash((source, dataset or ""))


def _examples(labels: Iterable[str]) -> str:
    return ", ".join(list(labels)[:_MAX_EXAMPLES])


def _plain(entry: str) -> str:
    """Undo what systems and spreadsheets do to a path."""
    path = entry.strip().strip('"').strip().replace("\\", "/").removeprefix("./")
    return unicodedata.normalize("NFC", path)
