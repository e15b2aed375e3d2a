"""Every file that we wrote and have not pruned, and the key that it answers to."""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import filterfalse
from pathlib import Path
from typing import NamedTuple

from latentprep.errors import RunError
from latentprep.store.files import (
    PARTIAL_SUFFIX,
    in_lists,
    in_threads,
    link_atomically,
    read_lines_and_rows,
    sync_folder,
    write_atomically,
)
from latentprep.store.scratch import pages, scratch_database
from latentprep.store.staging import JOURNAL_FILE, TMP_FOLDER, Record

INDEX_FOLDER = "index"
INDEX_FILE = f"{INDEX_FOLDER}/files.jsonl"
DAMAGED_FOLDER = f"{INDEX_FOLDER}/damaged"  # what `verify --repair` has set aside

_SPARE_FOLDER = f"{INDEX_FOLDER}/spare"  # finished files that no row names
_OUR_PATH = re.compile(r"(\w+/)+[\w-]+\.\w+")
_SCHEMA = """
    CREATE TABLE files (path TEXT PRIMARY KEY, key TEXT, line BLOB);
    CREATE TABLE wanted (path TEXT UNIQUE, key TEXT, text BLOB, origin BLOB, line BLOB);
"""
# The plus keeps SQLite from starting each page at the prefix, which would take quadratic time.
_IS_STAGED = f"+path GLOB '{TMP_FOLDER}/*'"
_IS_LOOSE = f"({_IS_STAGED} OR +path GLOB '{_SPARE_FOLDER}/*')"
_IS_NEW = "key IS NOT (SELECT key FROM files WHERE files.path = wanted.path)"
_IS_UNNAMED = "path NOT IN (SELECT path FROM wanted)"


class Wanted(NamedTuple):
    """A file that the next manifest needs. With only a key, it is the index's file of that key."""

    path: str
    key: str
    text: bytes | None = None
    origin: bytes | None = None  # a file in another folder
    line: bytes | None = None  # that file's record

    @classmethod
    def with_text(cls, path: str, text: str) -> "Wanted":
        data = text.encode()
        return cls(path, hashlib.sha256(data).hexdigest()[:32], data)

    @classmethod
    def like(cls, record: Record, root: Path) -> "Wanted":
        """Stand for a file of another folder, under the same path."""
        assert record.key
        return cls(record.path, record.key, None, bytes(root / record.path), record.line())


class Index:
    """Only rank 0 holds one, and only while no rank is writing does it change the folder."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._file = root / INDEX_FILE
        self._database = scratch_database(self, _SCHEMA)
        self._changed = False
        for file in (self._file, *self._journals()):
            self._read(file)
        self._database.execute("CREATE INDEX by_key ON files (key)")

    def __contains__(self, key: str) -> bool:
        return bool(self._database.execute("SELECT 1 FROM files WHERE key = ?", (key,)).fetchone())

    def find(self, key: str) -> Record | None:
        # The newest, since a file can only have so many hard links.
        return self._first("key = ? ORDER BY rowid DESC", key)

    def at(self, path: str) -> Record | None:
        """Return the record of the file at `path`, if it has its size and may be reused."""
        return self._first("path = ? AND key NOTNULL", path)

    def key_of(self, path: str) -> str | None:
        row = self._database.execute("SELECT key FROM files WHERE path = ?", (path,)).fetchone()
        return row[0] if row else None

    def collect_staged(self) -> None:
        """Take in what ranks have written, in this run or in one that was cut short."""
        for journal in (journals := self._journals()):
            self._read(journal)
            self._changed = True
        self._save()
        for journal in journals:
            journal.unlink()
        for litter in self._root.glob(f"{TMP_FOLDER}/*/*/*{PARTIAL_SUFFIX}"):
            litter.unlink(missing_ok=True)

    def forget(self, keys: Iterable[str]) -> None:
        """Stop reusing these keys. Published files stay until they are replaced or pruned."""
        for key in keys:
            while record := self.find(key):
                self._put(record._replace(key=None))
                if record.path.startswith(f"{TMP_FOLDER}/"):
                    self._delete([record.path])
        self._save()

    def place(self, wanted: Iterable[Wanted]) -> None:
        """Put these files on the disk at their paths, unless they are there already."""
        self._database.executemany("INSERT OR IGNORE INTO wanted VALUES (?, ?, ?, ?, ?)", wanted)
        # Claimed first, so that a merge that is cut short leaves no file unaccounted for.
        folders = set()
        for page in self._new_files():
            for record, _ in page:
                self._put(record._replace(key=None))
                folders.add(record.path.rpartition("/")[0])
        self._save()
        for folder in folders:
            (self._root / folder).mkdir(parents=True, exist_ok=True)
        for page in self._new_files():
            in_threads(self._make, page)
            for record, _ in page:
                self._put(record)
        above = {parent for folder in folders for parent in Path(folder, "_").parents}
        in_threads(sync_folder, [self._root / folder for folder in above])
        self._save()

    def clear_staged(self) -> None:
        """Empty tmp/. A file that has no other copy is kept as a spare."""
        is_placed = f"EXISTS (SELECT 1 FROM files AS f WHERE key = files.key AND NOT {_IS_LOOSE})"
        to_keep = f"{_IS_STAGED} AND key NOTNULL AND NOT {is_placed}"
        for record in self._records(to_keep):
            self._put(record._replace(path=_spare_path(record)))
        self._save()
        for record in self._records(to_keep):
            (self._root / _SPARE_FOLDER).mkdir(exist_ok=True)
            (self._root / record.path).replace(self._root / _spare_path(record))
        self._delete_where(f"{_IS_STAGED} OR {_IS_LOOSE} AND (key ISNULL OR {is_placed})")
        self._save()
        for pattern in (f"{TMP_FOLDER}/*/*/", f"{TMP_FOLDER}/*/", TMP_FOLDER):
            for folder in list(self._root.glob(pattern)):
                with suppress(OSError):  # it holds files that are not ours
                    folder.rmdir()

    def unnamed(self) -> Iterator[Record]:
        """Yield the files that `place` was not asked for."""
        return self._records(_IS_UNNAMED)

    def prune(self, records: Iterable[Record]) -> None:
        for record in records:
            self._delete([record.path])
        self._save()

    def _new_files(self) -> Iterator[list[tuple[Record, bytes | Path]]]:
        """Yield the wanted files that are not in place, each with its text or a file to link."""
        for page in pages(self._database, "rowid, *", "wanted", _IS_NEW):
            yield [self._content_of(Wanted(*row[1:])) for row in page]

    def _content_of(self, file: Wanted) -> tuple[Record, bytes | Path]:
        if file.text is not None:
            return Record.of(file.path, file.key, file.text), file.text
        if file.origin and file.line:
            return _parsed(file.line), Path(os.fsdecode(file.origin))
        record = self.find(file.key)
        assert record
        return record._replace(path=file.path), self._root / record.path

    def _make(self, file: tuple[Record, bytes | Path]) -> None:
        record, content = file
        if isinstance(content, bytes):
            write_atomically(self._root / record.path, [content])
        else:
            link_atomically(content, self._root / record.path)

    def _journals(self) -> list[Path]:
        return sorted(self._root.glob(f"{TMP_FOLDER}/*/*/{JOURNAL_FILE}"))

    def _read(self, file: Path) -> None:
        """Take in the records whose files are there, at their recorded size."""
        prefix = f"{self._root}{os.sep}"
        for some in in_lists(read_lines_and_rows(file, skip_damaged=True)):
            paths = [fields["path"] for _, fields in some]
            for path in filterfalse(is_our_path, paths):
                raise RunError(f"{file}: names {path!r}, which is not ours. Delete that line.")
            sizes = in_threads(_size_of, [prefix + path for path in paths])
            present = [
                (fields["path"], fields["key"], line)
                for (line, fields), size in zip(some, sizes, strict=True)
                if size == fields["size"]
            ]
            self._database.executemany("REPLACE INTO files VALUES (?, ?, ?)", present)
            self._changed |= len(present) < len(some)  # the others will be made again

    def _first(self, condition: str, value: str) -> Record | None:
        query = f"SELECT line FROM files WHERE {condition} LIMIT 1"
        row = self._database.execute(query, (value,)).fetchone()
        return _parsed(row[0]) if row else None

    def _records(self, condition: str) -> Iterator[Record]:
        for page in pages(self._database, "path, line", "files", condition):
            yield from (_parsed(line) for _, line in page)

    def _put(self, record: Record) -> None:
        row = record.path, record.key, record.line()
        self._database.execute("REPLACE INTO files VALUES (?, ?, ?)", row)
        self._changed = True

    def _delete_where(self, condition: str) -> None:
        for page in pages(self._database, "path", "files", condition):
            self._delete([path for (path,) in page])

    def _delete(self, paths: list[str]) -> None:
        in_threads(lambda path: (self._root / path).unlink(missing_ok=True), paths)
        self._database.executemany("DELETE FROM files WHERE path = ?", zip(paths))
        self._changed = True

    def _save(self) -> None:
        if self._changed:
            lines = self._database.execute("SELECT line FROM files ORDER BY rowid")
            write_atomically(self._file, (line for (line,) in lines))
            sync_folder(self._file.parent)  # before what it replaces, such as a journal, goes
            self._changed = False


def is_our_path(path: str) -> bool:
    """Whether it looks like one that we write. No such path points out of the folder."""
    return bool(_OUR_PATH.fullmatch(path))


def _parsed(line: bytes) -> Record:
    return Record(**json.loads(line))


def _spare_path(record: Record) -> str:
    return f"{_SPARE_FOLDER}/{record.path.rpartition('/')[2]}"


def _size_of(path: str) -> int | None:
    try:
        return os.stat(path).st_size  # noqa: PTH116 - pathlib would double a rerun's time here
    except FileNotFoundError:
        return None
