"""Facts that are slow to learn, such as a file's hash, kept from one run to the next."""

from collections import UserDict
from pathlib import Path
from typing import Any

from latentprep.store.files import json_lines, read_json_lines, write_atomically


class Memo(UserDict[str, Any]):
    """A key must cover all that its value depends on. Losing the file costs only time."""

    def __init__(self, file: Path) -> None:
        super().__init__()
        self._file = file
        self._used: set[str] = set()
        self._changed = False
        self.data = {row["key"]: row["value"] for row in read_json_lines(file, skip_damaged=True)}

    def __getitem__(self, key: str) -> Any:
        self._used.add(key)
        return self.data[key]

    def __setitem__(self, key: str, value: Any) -> None:
        self._used.add(key)
        self._changed = True
        self.data[key] = value

    def drop_unused(self) -> None:
        self.data = {key: value for key, value in self.data.items() if key in self._used}
        self._changed = True

    def save(self) -> None:
        if self._changed:
            rows = ({"key": key, "value": value} for key, value in self.data.items())
            write_atomically(self._file, json_lines(rows))
            self._changed = False
