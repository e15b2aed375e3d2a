"""A rank's own folder, where it writes files under their keys until they are published."""

import hashlib
import itertools
import json
import re
import secrets
import threading
from pathlib import Path
from typing import Any, NamedTuple

from latentprep.store.files import PARTIAL_SUFFIX, stage, synced

TMP_FOLDER = "tmp"
JOURNAL_FILE = "journal.jsonl"

_FILES_PER_FOLDER = 10_000
# Anything else under tmp/ is somebody else's.
_OUR_FOLDER = re.compile(r"\d+/[0-9a-f]{8}_\d+")
_OUR_PARTIAL_FILE = re.compile(rf"\.[0-9a-f]{{32}}\.\w+{re.escape(PARTIAL_SUFFIX)}")


class Record(NamedTuple):
    """A file that we wrote."""

    path: str  # relative to the output folder
    key: str | None  # None once it must not be reused
    size: int
    sha256: str
    num_tokens: int | None = None  # of an embedding's caption, before truncation
    statistics: dict[str, Any] | None = None  # of the pixels behind it

    @classmethod
    def of(cls, path: str, key: str, data: bytes, **facts: Any) -> "Record":
        return cls(path, key, len(data), hashlib.sha256(data).hexdigest(), **facts)

    def line(self) -> bytes:
        fields: dict[str, Any]  # spelt out, which is faster than `_asdict` for millions of files
        fields = {"key": self.key, "path": self.path, "size": self.size, "sha256": self.sha256}
        if self.num_tokens is not None:
            fields["num_tokens"] = self.num_tokens
        if self.statistics is not None:
            fields["statistics"] = self.statistics
        return json.dumps(fields).encode() + b"\n"


class Staging:
    """Safe to share among threads."""

    def __init__(self, root: Path, rank: int) -> None:
        self._root = root
        # Fresh for each attempt, since a rank of a dead job may write on for some seconds.
        self._prefix = f"{TMP_FOLDER}/{rank}/{secrets.token_hex(4)}"
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        self.bytes_written = 0

    def put(self, key: str, suffix: str, data: bytes, **facts: Any) -> None:
        """`facts` are the optional fields of its `Record`."""
        folder = f"{self._prefix}_{next(self._numbers) // _FILES_PER_FOLDER}"
        record = Record.of(f"{folder}/{key}{suffix}", key, data, **facts)
        path = self._root / record.path
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = stage(path, [data])
        # The journal goes first: a line without its file is harmless, but not the reverse.
        with self._lock, synced(path.parent / JOURNAL_FILE, "ab") as journal:
            journal.write(record.line())
            self.bytes_written += len(data)
        partial.replace(path)


def staging_folders(root: Path) -> list[Path]:
    """Return those of every rank and attempt."""
    found = (root / TMP_FOLDER).glob("[0-9]*/*")
    ours = (path for path in found if _OUR_FOLDER.fullmatch(f"{path.parent.name}/{path.name}"))
    return sorted(path for path in ours if path.is_dir() and not path.is_symlink())


def partial_files(root: Path) -> list[Path]:
    """Return the files that a rank was writing when it was killed."""
    files = (file for folder in staging_folders(root) for file in folder.iterdir())
    return [file for file in files if _OUR_PARTIAL_FILE.fullmatch(file.name)]
