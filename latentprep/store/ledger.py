"""The sources that have files in a folder, whether or not its manifest still lists them."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from latentprep.store.files import json_lines, read_json_lines, synced, write_atomically
from latentprep.store.rows import Row, named_files


class CachedSource(NamedTuple):
    source: str  # as it was listed
    place: str  # where it was found
    sha256: str | None  # None for a row of text alone
    key: str | None  # of one of its files. Without that file in the index, it is no longer cached

    @classmethod
    def of(cls, row: Row, key: str | None = None) -> "CachedSource":
        origin = row["origin"] or {}
        return cls(row["source"], origin.get("path") or listed_as(row), origin.get("sha256"), key)


class Ledger:
    """It is only added to, until a --prune."""

    def __init__(self, file: Path) -> None:
        self._file = file

    def exists(self) -> bool:
        return self._file.exists()

    def __iter__(self) -> Iterator[CachedSource]:
        return (CachedSource(**row) for row in read_json_lines(self._file, skip_damaged=True))

    def add(self, sources: Iterable[CachedSource]) -> None:
        with synced(self._file, "ab") as file:
            file.write(b"\n")  # in case a crash cut the last line
            file.writelines(json_lines(source._asdict() for source in sources))

    def replace(self, sources: Iterable[CachedSource]) -> None:
        write_atomically(self._file, json_lines(source._asdict() for source in sources))


def listed_as(row: Row) -> str:
    return f"{row.get('dataset')}: {row['source']}"


def main_file(row: Row) -> str:
    """Return the path of a row's costliest file, or nothing if it has none."""
    return str(row.get("video_latent") or next((path for *_, path in named_files(row)[-1:]), ""))
