"""A rank's own folder, where it writes files under their keys until the merge."""

import hashlib
import os
import threading
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from latentprep.store.files import json_lines, stage

TMP_FOLDER = "tmp"
JOURNAL_FILE = "journal.jsonl"


@dataclass(frozen=True, kw_only=True, slots=True)
class Record:
    """A file that we wrote."""

    path: str  # relative to the output folder
    key: str | None  # None once it must not be reused
    size: int
    sha256: str
    num_tokens: int | None = None  # of an embedding's caption, before truncation
    statistics: dict[str, Any] | None = None  # of the pixels behind it

    @classmethod
    def of(cls, path: str, key: str, data: bytes, **facts: Any) -> "Record":
        sha256 = hashlib.sha256(data).hexdigest()
        return cls(path=path, key=key, size=len(data), sha256=sha256, **facts)


class Staging:
    """Safe to share among threads."""

    def __init__(self, root: Path, rank: int) -> None:
        self._root = root
        self._folder = f"{TMP_FOLDER}/{rank}"
        self._lock = threading.Lock()
        self.bytes_written = 0

    def put(self, key: str, suffix: str, data: bytes, **facts: Any) -> None:
        """`facts` are the optional fields of its `Record`."""
        record = Record.of(f"{self._folder}/{key}{suffix}", key, data, **facts)
        path = self._root / record.path
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = stage(path, [data])
        # The journal goes first: a line without its file is harmless, but not the reverse.
        with self._lock, (path.parent / JOURNAL_FILE).open("ab") as journal:
            journal.writelines(json_lines([asdict(record)]))
            journal.flush()
            os.fsync(journal.fileno())
            self.bytes_written += len(data)
        partial.replace(path)
