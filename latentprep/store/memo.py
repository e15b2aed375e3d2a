"""Facts that are slow to learn, such as a file's hash, kept from one run to the next."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from latentprep.store.files import append_json_lines, json_lines, read_json_lines, write_atomically
from latentprep.store.scratch import DiskDict


class MemoFile(DiskDict[str, Any]):
    """A key or its value must cover all that the fact depends on. Losing it costs only time."""

    def __init__(self, file: Path) -> None:
        super().__init__()
        self._file = file
        self._used: set[int] = set()  # hashes, which are smaller; a collision only keeps too much
        self._changed = False
        for row in read_json_lines(file, skip_damaged=True):
            super().__setitem__(row["key"], row["value"])

    def __getitem__(self, key: str) -> Any:
        value = super().__getitem__(key)
        self._used.add(hash(key))
        return value

    def __setitem__(self, key: str, value: Any) -> None:
        self._used.add(hash(key))
        self._changed = True
        super().__setitem__(key, value)

    def __delitem__(self, key: str) -> None:
        self._changed = True
        super().__delitem__(key)

    def drop_unused(self) -> None:
        for key in self:
            if hash(key) not in self._used:
                del self[key]

    def append(self, keys: Iterable[str]) -> None:
        """Save these facts now, without writing all the others again."""
        append_json_lines(self._file, ({"key": key, "value": self[key]} for key in keys))

    def save(self) -> None:
        if self._changed:
            rows = ({"key": key, "value": value} for key, value in self.pairs())
            write_atomically(self._file, json_lines(rows))
            self._changed = False
