"""Resume for files in another tool's layout, which have no room for a key."""

import threading
from pathlib import Path

from latentprep.hashing import digest
from latentprep.store.files import json_lines, read_json_lines, write_atomically

_FOLDER = ".latentprep"


class Receipts:
    """Records that the file at a path, as it then stood, was written for a key."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._lock = threading.Lock()

    def read(self) -> set[str]:
        files = (self._root / _FOLDER).glob("*.jsonl")
        return {
            row["receipt"] for file in files for row in read_json_lines(file, skip_damaged=True)
        }

    def of(self, name: str, key: str) -> str | None:
        """Return the receipt that the file would have, or None if there is no file."""
        path = self._root / name
        return (
            digest(name, key, path.stat().st_size, path.stat().st_mtime_ns)
            if path.exists()
            else None
        )

    def write(self, name: str, key: str, rank: int, data: bytes) -> None:
        for folder in ((self._root / name).parent, self._root / _FOLDER):
            folder.mkdir(parents=True, exist_ok=True)
        write_atomically(self._root / name, [data])
        with self._lock, (self._root / _FOLDER / f"{rank}.jsonl").open("ab") as journal:
            journal.writelines(json_lines([{"receipt": self.of(name, key)}]))
