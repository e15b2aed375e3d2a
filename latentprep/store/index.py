"""Every file that we wrote and have not pruned, and the key that it answers to."""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, filterfalse
from pathlib import Path
from typing import NamedTuple

from latentprep.core.errors import RunError
from latentprep.core.marker import INDEX_FILE
from latentprep.store.files import (
    in_lists,
    in_threads,
    link_atomically,
    read_lines_and_rows,
    sync_folder,
    write_atomically,
)
from latentprep.store.scratch import pages, scratch_database
from latentprep.store.staging import (
    JOURNAL_FILE,
    TMP_FOLDER,
    Record,
    partial_files,
    staging_folders,
)

INDEX_FOLDER = "index"
DAMAGED_FOLDER = f"{INDEX_FOLDER}/damaged"  # what `verify --repair` has set aside

_SPARE_FOLDER = f"{INDEX_FOLDER}/spare"  # finished files that no row names
_OUR_PATH = re.compile(r"(\w+/)+[\w-]+\.\w+")
_CACHE_MIB = 32  # its two trees are read at random
_SCHEMA = """
    CREATE TABLE files (path TEXT PRIMARY KEY, key TEXT, line BLOB);
    -- The files that `place` was asked for: `kept` were there already, and `new` had to be made.
    -- `kept` holds rowids of `files`. REPLACE changes a rowid, so never put a kept file again.
    CREATE TABLE kept (file INTEGER PRIMARY KEY);
    CREATE TABLE new (path TEXT UNIQUE, key TEXT, line, sha256, claim, text, origin);
"""
# The plus stops SQLite from using the index on `path` for GLOB. With that index, each query of
# `pages` would start again at the folder's first file, which takes quadratic time.
_IS_STAGED = f"+path GLOB '{TMP_FOLDER}/*'"
_IS_LOOSE = f"({_IS_STAGED} OR +path GLOB '{_SPARE_FOLDER}/*')"
_IS_UNNAMED = "rowid NOT IN kept AND path NOT IN (SELECT path FROM new)"
# The file that a new one is linked to. Shards may round one key's tensor differently, so the
# checksum must match too. Take the newest, since older copies may be at the limit of hard links.
_COPY_TO_LINK = """SELECT path FROM files WHERE key = new.key AND instr(files.line, new.sha256)
    ORDER BY rowid DESC LIMIT 1"""


class Wanted(NamedTuple):
    """A file that the next manifest needs. Without `text` or `origin`, it is found by its key."""

    path: str
    key: str
    text: bytes | None = None
    origin: bytes | None = None  # a file in another folder
    record: Record | None = None  # that file's

    @classmethod
    def with_text(cls, path: str, text: str) -> "Wanted":
        data = text.encode()
        return cls(path, hashlib.sha256(data).hexdigest()[:32], data)

    @classmethod
    def like(cls, record: Record, root: Path) -> "Wanted":
        """Stand for a file of another folder, under the same path."""
        assert record.key
        return cls(record.path, record.key, None, bytes(root / record.path), record)


class _NewFile(NamedTuple):
    path: str
    key: str
    line: bytes  # its record
    text: bytes | None
    origin: bytes | None
    copy: str | None  # in this folder


class Index:
    """index/files.jsonl and the ranks' journals, loaded into a scratch database.

    In a job only rank 0 has one, and it changes the folder only while no rank is writing.
    """

    def __init__(self, root: Path) -> None:
        self._root, self._prefix = root, f"{root}{os.sep}"
        self._file = root / INDEX_FILE
        self._database = scratch_database(self, _SCHEMA, _CACHE_MIB)
        self._changed = False
        for file in (self._file, *self._journals()):
            self._read(file)
        self._database.execute("CREATE INDEX by_key ON files (key)")

    def __contains__(self, key: str) -> bool:
        return bool(self._database.execute("SELECT 1 FROM files WHERE key = ?", (key,)).fetchone())

    def find(self, key: str) -> Record | None:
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
        for litter in partial_files(self._root):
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
        folders: set[str] = set()
        for some in in_lists(wanted):
            lacking = self._keep_those_in_place(some)
            folders.update(file.path.rpartition("/")[0] for file in lacking)
            self._database.executemany(
                "INSERT OR IGNORE INTO new VALUES (?, ?, ?, ?, ?, ?, ?)", map(self._as_new, lacking)
            )
        # Record the new paths first, with no key, so that --prune knows them even after a kill.
        self._changed |= bool(folders)
        self._save(claims=self._database.execute("SELECT claim FROM new"))
        for folder in folders:
            (self._root / folder).mkdir(parents=True, exist_ok=True)
        columns = f"rowid, path, key, line, text, origin, ({_COPY_TO_LINK})"
        for page in pages(self._database, columns, "new"):
            files = [_NewFile(*fields) for _, *fields in page]
            in_threads(self._make, files)
            self._put_rows((file.path, file.key, file.line) for file in files)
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
        to_delete = f"{_IS_STAGED} OR {_IS_LOOSE} AND (key ISNULL OR {is_placed})"
        for page in pages(self._database, "path", "files", to_delete):
            self._delete([path for (path,) in page])
        self._save()
        for folder in staging_folders(self._root):
            with suppress(OSError):  # it holds other folders of ours, or files that are not ours
                for emptied in (folder, folder.parent, folder.parent.parent):
                    emptied.rmdir()

    def unnamed(self) -> Iterator[Record]:
        """Yield the files that `place` was not asked for."""
        return self._records(_IS_UNNAMED)

    def prune(self, records: Iterable[Record]) -> None:
        for record in records:
            self._delete([record.path])
        self._save()

    def _keep_those_in_place(self, files: list[Wanted]) -> list[Wanted]:
        """Note which of these files are already at their paths, and return the others."""
        query = f"SELECT path, key, rowid FROM files WHERE path IN ({','.join('?' * len(files))})"
        found = self._database.execute(query, [file.path for file in files])
        rowids = {(path, key): rowid for path, key, rowid in found}
        kept = filter(None, (rowids.get((file.path, file.key)) for file in files))
        self._database.executemany("INSERT OR IGNORE INTO kept VALUES (?)", zip(kept))
        return [file for file in files if (file.path, file.key) not in rowids]

    def _as_new(self, file: Wanted) -> tuple[object, ...]:
        if file.text is not None:
            record = Record.of(file.path, file.key, file.text)
        else:
            original = file.record or self.find(file.key)
            assert original
            record = original._replace(path=file.path)
        claim = Record(file.path, None, record.size, record.sha256).line()
        sha256 = record.sha256.encode()
        return file.path, file.key, record.line(), sha256, claim, file.text, file.origin

    def _make(self, file: _NewFile) -> None:
        if file.text is not None:
            write_atomically(self._root / file.path, [file.text])
        elif file.origin:
            link_atomically(os.fsdecode(file.origin), self._prefix + file.path)
        else:
            assert file.copy
            link_atomically(self._prefix + file.copy, self._prefix + file.path)

    def _journals(self) -> list[Path]:
        journals = (folder / JOURNAL_FILE for folder in staging_folders(self._root))
        return [journal for journal in journals if journal.exists()]

    def _read(self, file: Path) -> None:
        """Take in the records whose files are there, at their recorded size."""
        for some in in_lists(read_lines_and_rows(file, skip_damaged=True)):
            paths = [fields["path"] for _, fields in some]
            for path in filterfalse(is_our_path, paths):
                raise RunError(f"{file}: names {path!r}, which is not ours. Delete that line.")
            sizes = in_threads(_size_of, [self._prefix + path for path in paths])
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
        self._put_rows([(record.path, record.key, record.line())])

    def _put_rows(self, rows: Iterable[tuple[str, str | None, bytes]]) -> None:
        self._database.executemany("REPLACE INTO files VALUES (?, ?, ?)", rows)
        self._changed = True

    def _delete(self, paths: list[str]) -> None:
        in_threads(_remove, [self._prefix + path for path in paths])
        self._database.executemany("DELETE FROM files WHERE path = ?", zip(paths))
        self._changed = True

    def _save(self, claims: Iterable[tuple[bytes]] = ()) -> None:
        if self._changed:
            lines = self._database.execute("SELECT line FROM files ORDER BY rowid")
            write_atomically(self._file, (line for (line,) in chain(lines, claims)))
            sync_folder(self._file.parent)  # before what it replaces, such as a journal, goes
            self._changed = False


def is_our_path(path: str) -> bool:
    """Whether it looks like one that we write. No such path points out of the folder."""
    return bool(_OUR_PATH.fullmatch(path))


def _parsed(line: bytes) -> Record:
    return Record(**json.loads(line.decode()))


def _spare_path(record: Record) -> str:
    return f"{_SPARE_FOLDER}/{record.path.rpartition('/')[2]}"


# These two run for each of millions of files, where pathlib would double their time.
def _remove(path: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(path)  # noqa: PTH108


def _size_of(path: str) -> int | None:
    try:
        return os.stat(path).st_size  # noqa: PTH116
    except FileNotFoundError:
        return None
