"""Every file that we wrote and have not pruned, and the key that it answers to."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

from latentprep.errors import RunError
from latentprep.hashing import digest
from latentprep.store.files import (
    PARTIAL_SUFFIX,
    json_lines,
    link_atomically,
    read_json_lines,
    write_atomically,
)
from latentprep.store.staging import JOURNAL_FILE, TMP_FOLDER, Record

INDEX_FOLDER = "index"

_SPARE_FOLDER = f"{INDEX_FOLDER}/spare"  # finished files that no row names
_OUR_PATH = re.compile(r"(\w+/)+[\w-]+\.\w+")  # so that no record can point out of the folder


class Index:
    """Only rank 0 holds one, and only while no rank is writing does it change the folder."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._file = root / INDEX_FOLDER / "files.jsonl"
        self._records: dict[str, Record] = {}
        self._by_key: dict[str, Record] = {}
        for file in (self._file, *self._journals()):
            self._read(file)

    def find(self, key: str) -> Record | None:
        return self._by_key.get(key)

    def key_of(self, path: str) -> str | None:
        """Return the key of the file at `path`, if it is whole and may be reused."""
        return self._records[path].key if path in self._records else None

    def collect_staged(self) -> None:
        """Take in what ranks have written, in this run or in one that was cut short."""
        journals = self._journals()
        for journal in journals:
            self._read(journal)
        if journals:
            self._save()
        for litter in (*journals, *self._root.glob(f"{TMP_FOLDER}/*/*{PARTIAL_SUFFIX}")):
            litter.unlink()

    def forget(self, keys: Collection[str]) -> None:
        """Stop reusing these keys. Published files stay until they are replaced or pruned."""
        for record in [record for record in self._records.values() if record.key in keys]:
            self._records[record.path] = replace(record, key=None)
            if record.path.startswith(f"{TMP_FOLDER}/"):
                self._delete(record.path)
        self._by_key = {key: record for key, record in self._by_key.items() if key not in keys}
        self._save()

    def place(self, keys_by_path: Mapping[str, str], texts_by_path: Mapping[str, str]) -> None:
        """Put each key's file and each text at its path, unless it is there already."""
        texts = {path: text.encode() for path, text in texts_by_path.items()}
        wanted = [
            *(replace(self._by_key[key], path=path) for path, key in keys_by_path.items()),
            *(Record.of(path, digest("text", data.hex()), data) for path, data in texts.items()),
        ]
        new = [r for r in wanted if getattr(self._records.get(r.path), "key", None) != r.key]
        if not new:
            return
        # Claimed first, so that a merge that is cut short leaves no file unaccounted for.
        self._records.update((record.path, replace(record, key=None)) for record in new)
        self._save()
        for folder in {(self._root / record.path).parent for record in new}:
            folder.mkdir(parents=True, exist_ok=True)
        for record in new:
            path = self._root / record.path
            if record.path in texts:
                write_atomically(path, [texts[record.path]])
            else:
                origin = self._by_key[keys_by_path[record.path]]
                link_atomically(self._root / origin.path, path)
            self._add(record)
        self._save()

    def clear_staged(self) -> None:
        """Empty tmp/. A file that has no other copy is kept as a spare."""
        loose = [r for r in self._records.values() if _is_loose(r.path)]
        placed = {r.key: r for r in self._records.values() if not _is_loose(r.path)}
        spares = {
            record.path: replace(record, path=f"{_SPARE_FOLDER}/{Path(record.path).name}")
            for record in loose
            if record.key and record.key not in placed
        }
        self._records.update((spare.path, spare) for spare in spares.values())
        if spares:
            (self._root / _SPARE_FOLDER).mkdir(exist_ok=True)
            self._save()
        for record in loose:
            spare = spares.get(record.path)
            if spare != record:
                if spare:
                    (self._root / record.path).replace(self._root / spare.path)
                self._delete(record.path)
        self._reindex()
        for folder in (*self._root.glob(f"{TMP_FOLDER}/*/"), self._root / TMP_FOLDER):
            with suppress(OSError):  # it is absent, or holds files that are not ours
                folder.rmdir()

    def unnamed(self, named_paths: Collection[str]) -> list[Record]:
        return [record for record in self._records.values() if record.path not in named_paths]

    def prune(self, records: Collection[Record]) -> None:
        for record in records:
            self._delete(record.path)
        self._reindex()

    def _journals(self) -> list[Path]:
        return sorted(self._root.glob(f"{TMP_FOLDER}/*/{JOURNAL_FILE}"))

    def _read(self, file: Path) -> None:
        """Take in the records whose files are there, at their recorded size."""
        for fields in read_json_lines(file, skip_damaged=True):
            record = Record(**fields)
            if not _OUR_PATH.fullmatch(record.path):
                raise RunError(
                    f"{file}: names {record.path!r}, which is not ours. Delete that line."
                )
            with suppress(FileNotFoundError):  # deleted, so it will be made again
                if (self._root / record.path).stat().st_size == record.size:
                    self._add(record)

    def _add(self, record: Record) -> None:
        self._records[record.path] = record
        if record.key:
            # The newest, since a file can only have so many hard links.
            self._by_key[record.key] = record

    def _delete(self, path: str) -> None:
        (self._root / path).unlink(missing_ok=True)
        del self._records[path]

    def _reindex(self) -> None:
        self._by_key = {record.key: record for record in self._records.values() if record.key}
        self._save()

    def _save(self) -> None:
        write_atomically(self._file, json_lines(map(asdict, self._records.values())))


def _is_loose(path: str) -> bool:
    return path.startswith((f"{TMP_FOLDER}/", f"{_SPARE_FOLDER}/"))
