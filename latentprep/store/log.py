"""JSON Lines files that are only appended to, and searched without being held in memory."""

import json
import logging
import os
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

_quoted = json.JSONEncoder().encode


class Log:
    """The lines of a file and of its journals, numbered through. Threads may share it to read.

    Each line begins with the same fields of text, and is found by any of them. Only its offset and
    their hashes are kept, which is 16 to 24 bytes.
    """

    def __init__(self, files: Sequence[Path], fields: Sequence[str]) -> None:
        pairs = (b'"%b": %b' % (field.encode(), _VALUE) for field in fields)
        self._start = re.compile(rb"\{" + b", ".join(pairs))
        self._files: list[Path] = []
        self._sizes: list[int] = []
        self._offsets = array("q")
        self._first_numbers = [0]  # of each file, and after the last
        self._sorted = {field: _sorted_with_numbers(np.empty(0, np.uint32)) for field in fields}
        self._damaged: list[str] = []
        self._open: dict[int, BinaryIO] = {}
        self._lock = threading.Lock()
        weakref.finalize(self, _close_all, self._open)
        self.catch_up(files)

    def catch_up(self, files: Sequence[Path]) -> None:
        """See the files as they are now. The first must be the same, and can only have grown."""
        sizes = list(map(_size_of, files))
        if (files, sizes) == (self._files, self._sizes):
            return
        self.close()
        num_kept, seen = (self._first_numbers[1], self._sizes[0]) if self._files else (0, 0)
        del self._offsets[num_kept:]
        self._files, self._sizes, self._first_numbers, hashes = list(files), sizes, [0], array("I")
        for place, file in enumerate(files):
            self._scan(file, 0 if place else seen, sizes[place], hashes)
            self._first_numbers.append(len(self._offsets))
        columns = np.frombuffer(hashes, np.uint32).reshape(-1, len(self._sorted)).T
        for field, new in zip(list(self._sorted), columns, strict=True):
            old = _unsorted(*self._sorted.pop(field))[:num_kept]
            self._sorted[field] = _sorted_with_numbers(np.concatenate([old, new]))

    def __len__(self) -> int:
        return len(self._offsets)

    def __getitem__(self, number: int) -> dict[str, Any] | None:
        """Return None if the line is damaged."""
        try:
            return dict(json.loads(self.line(number).decode()))
        except ValueError:
            self._damaged.append(
                f"{self.file_of(number)}: the line at byte {self._offsets[number]}"
            )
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
        wanted = _hash_of(value)
        end = bisect_right(hashes, wanted)
        is_shared = end > 1 and hashes[end - 2] == wanted
        start = bisect_left(hashes, wanted, 0 if is_shared else max(end - 1, 0), end)
        return numbers[start:end][::-1]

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

    def other_lines(self, field: str, values: Iterable[str]) -> list[int]:
        """Return the lines that have none of these values, each of which some line must have."""
        hashes, numbers = map(np.asarray, self._sorted[field])
        shared = set(hashes[1:][hashes[1:] == hashes[:-1]].tolist())
        is_other, own = np.ones(len(self), bool), array("I")
        for value in values:
            if (its_hash := _hash_of(value)) not in shared:  # so its one line needs no reading
                own.append(its_hash)
                continue
            for number in self.candidates(field, value):
                is_other[number] &= (self[number] or {}).get(field) != value
        is_other[numbers[np.isin(hashes, own)]] = False
        return np.flatnonzero(is_other).tolist()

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

    def _scan(self, file: Path, offset: int, end: int, hashes: "array[int]") -> None:
        if offset >= end:
            return
        with file.open("rb") as lines:
            lines.seek(offset)
            for line in lines:
                if offset >= end:  # another rank is appending
                    break
                if (match := self._start.match(line)) and line.endswith((b"}\n", b"}\r\n", b"}")):
                    self._offsets.append(offset)
                    for value in match.groups():
                        hashes.append(hash(value) & _HASH_MASK)
                elif line.strip() and file == self._files[0]:
                    self._damaged.append(f"{file}: the line at byte {offset}")
                offset += len(line)


def _size_of(file: Path) -> int:
    """On NFS, `stat` may not show what another node has appended, but opening the file does."""
    try:
        with file.open("rb", buffering=0) as opened:
            return opened.seek(0, os.SEEK_END)
    except FileNotFoundError:
        return 0


def _hash_of(value: str) -> int:
    """Of the value as a line spells it. It differs from one process to the next."""
    return hash(_quoted(value).encode()) & _HASH_MASK


def _sorted_with_numbers(hashes: "np.ndarray[Any, Any]") -> tuple[memoryview, memoryview]:
    """As views, which are far quicker than arrays to index one element at a time."""
    order = hashes.argsort(kind="stable").astype(np.uint32)
    return hashes[order].data, order.data


def _unsorted(hashes: memoryview, numbers: memoryview) -> "np.ndarray[Any, Any]":
    column = np.empty(len(hashes), np.uint32)
    column[np.asarray(numbers)] = hashes
    return column


def _close_all(files: dict[int, BinaryIO]) -> None:
    while files:
        files.popitem()[1].close()
