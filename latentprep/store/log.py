"""JSON Lines files that are only appended to, and searched without being held in memory."""

import json
import logging
import re
import threading
import weakref
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from latentprep.store.files import sync_folder, write_atomically

logger = logging.getLogger(__name__)

_VALUE = rb'(null|"[^"\\]*(?:\\.[^"\\]*)*")'
_HASH_MASK = 2**32 - 1
_MAX_OPEN_FILES = 64


class Log:
    """The lines of some files as they were at the start, numbered through. Threads may share it.

    Each line begins with the same fields of text, and is found by any of them. Only its offset and
    their hashes are kept, which is 16 to 24 bytes.
    """

    def __init__(self, files: Sequence[Path], fields: Sequence[str]) -> None:
        self._files, self._sizes = list(files), _sizes_of(files)
        self._offsets = array("q")
        self._first_numbers: list[int] = []  # of each file
        self._damaged: list[str] = []
        self._open: dict[int, BinaryIO] = {}
        self._lock = threading.Lock()
        weakref.finalize(self, _close_all, self._open)
        start = re.compile(rb"\{" + b", ".join(b'"%b": %b' % (f.encode(), _VALUE) for f in fields))
        hashes = array("I")
        for file in files:
            self._first_numbers.append(len(self._offsets))
            self._scan(file, start, hashes)
        columns = np.frombuffer(hashes, np.uint32).reshape(-1, len(fields)).T
        self._sorted = dict(zip(fields, map(_sorted_with_numbers, columns), strict=True))

    def __len__(self) -> int:
        return len(self._offsets)

    def __getitem__(self, number: int) -> dict[str, Any] | None:
        """Return None if the line is damaged."""
        try:
            return dict(json.loads(self.line(number).decode()))
        except ValueError:
            self._damaged.append(f"{self.file_of(number)}: a line")
            return None

    def line(self, number: int) -> bytes:
        place = bisect_right(self._first_numbers, number) - 1
        with self._lock:
            if place not in self._open:
                if len(self._open) == _MAX_OPEN_FILES:
                    _close_all(self._open)
                self._open[place] = self._files[place].open("rb", buffering=1024)
            self._open[place].seek(self._offsets[number])
            return self._open[place].readline()

    def file_of(self, number: int) -> Path:
        return self._files[bisect_right(self._first_numbers, number) - 1]

    def candidates(self, field: str, value: str) -> Sequence[int]:
        """Return the lines that may have this value, the newest first. Nearly all do."""
        hashes, numbers = self._sorted[field]
        wanted = hash(json.dumps(value).encode()) & _HASH_MASK
        start = bisect_left(hashes, wanted)
        return numbers[start : bisect_right(hashes, wanted, start)][::-1]

    def newest(self, field: str, value: str) -> dict[str, Any] | None:
        for number in self.candidates(field, value):
            if (fields := self[number]) and fields[field] == value:
                return fields
        return None

    def is_newest(self, number: int, field: str, value: str) -> bool:
        for other in self.candidates(field, value):
            if other == number or ((fields := self[other]) and fields[field] == value):
                return other == number
        return False

    def is_current(self, files: Sequence[Path]) -> bool:
        return (files, _sizes_of(files)) == (self._files, self._sizes)

    @property
    def is_damaged(self) -> bool:
        return bool(self._damaged)

    def compact(self, file: Path, numbers: Iterable[int]) -> None:
        """Replace a file by these lines. That is the end of this object's use."""

        def lines() -> Iterator[bytes]:
            yield from map(self.line, numbers)
            self.close()  # Windows replaces no open file

        write_atomically(file, lines())
        sync_folder(file.parent)
        for where in dict.fromkeys(self._damaged):
            logger.warning("%s is damaged, so its work is redone.", where)

    def close(self) -> None:
        _close_all(self._open)

    def _scan(self, file: Path, start: re.Pattern[bytes], hashes: "array[int]") -> None:
        if not file.exists():
            return
        offset = 0
        with file.open("rb") as lines:
            for number, line in enumerate(lines, 1):
                if (match := start.match(line)) and line.endswith((b"}\n", b"}\r\n", b"}")):
                    self._offsets.append(offset)
                    for value in match.groups():
                        hashes.append(hash(value) & _HASH_MASK)
                elif line.strip():
                    self._damaged.append(f"{file}: line {number}")
                offset += len(line)


def _sorted_with_numbers(hashes: "np.ndarray[Any, Any]") -> tuple[memoryview, memoryview]:
    """As views, which are far quicker than arrays to index one element at a time."""
    order = hashes.argsort(kind="stable").astype(np.uint32)
    return hashes[order].data, order.data


def _sizes_of(files: Iterable[Path]) -> list[int | None]:
    return [file.stat().st_size if file.exists() else None for file in files]


def _close_all(files: dict[int, BinaryIO]) -> None:
    while files:
        files.popitem()[1].close()
